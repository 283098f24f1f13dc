"""Generated damage to what our own parsers read. Each runs in a child with little memory."""

import asyncio
import json
import re
import resource
import shutil
from contextlib import closing, contextmanager
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from helpers import ROOT, scalar_recipe, values
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from asynctrain import CheckpointError, Orchestrator, list_checkpoints
from asynctrain.checkpoints.files import read_newest
from asynctrain.checkpoints.manifest import _hash_fields
from asynctrain.cli import inspection
from asynctrain_plugins import ParameterServer, ParameterServerHook, RemoteServer
from asynctrain_plugins.remote import handshake
from asynctrain_plugins.remote.connection import Connection

ROOM, SECONDS, LONGEST = 512 * 2**20, 5, 1000
AMOUNTS = pytest.mark.parametrize(
    "scale", [1, pytest.param(20, marks=[pytest.mark.slow, pytest.mark.timeout(900)])]
)

ODDITIES = [10**400, -(2**63), 2**40, 1e308, "\ud800", "\x1b[2J", "../x", "\0", "a" * 3000]
VALUES = st.recursive(
    st.sampled_from(ODDITIES) | st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)
KEYS = st.sampled_from([each for each in ODDITIES if isinstance(each, str)] + ["a" * 300 + ".pt"])
JUNK = st.binary(max_size=8) | st.sampled_from([b"[" * 10**5, b"9" * 10**4, b"\0" * 2**21])


@st.composite
def altered(draw, value):
    """`value` with one part, at any depth, replaced, renamed or gone."""
    if not (isinstance(value, dict) and value) or not draw(st.integers(0, 9)):
        return draw(VALUES)
    rest = dict(value)
    part = rest.pop(key := draw(st.sampled_from(list(value))))
    how = draw(st.sampled_from(["replaced", "replaced", "replaced", "renamed", "gone"]))
    if how == "replaced":
        rest[key] = draw(altered(part))
    elif how == "renamed":
        rest[draw(KEYS)] = part
    return rest


@st.composite
def mangled(draw, raw):
    """In pieces, since hypothesis keeps what it drew, and would keep a copy of each long junk."""
    start = draw(st.integers(0, len(raw) - 1))
    return raw[:start], draw(JUNK), raw[start + draw(st.sampled_from([0, 1, 8, len(raw)])) :]


def damaged(fields, seal=lambda fields: fields):
    texts = altered(fields).map(lambda each: [json.dumps(seal(each)).encode()])
    return st.one_of(texts, texts, mangled(json.dumps(seal(fields)).encode()))


def try_all(strategy, examples, attempt):
    """`attempt` returns why it refused, or None. Some must be refused, all quickly and briefly."""
    used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (used + ROOM, used + ROOM))
    refusals = []

    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=timedelta(seconds=SECONDS),
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def check(pieces):
        if (why := attempt(b"".join(pieces))) is not None:
            assert 10 < len(why) < LONGEST and why.isprintable(), repr(why[:LONGEST])
            refusals.append(why)

    check()
    assert len(refusals) > examples / 3
    return "done"


async def read_manifests(parent, folder, examples):
    (manifest,) = folder.glob("step-*/manifest.json")
    fields = json.loads(manifest.read_text())
    del fields["sha256"]

    def seal(fields):
        """With a hash that fits, as a faulty writer would leave it, the parser has to go deeper."""
        return fields | {"sha256": _hash_fields(fields)} if isinstance(fields, dict) else fields

    def attempt(raw):
        manifest.write_bytes(raw)
        list_checkpoints(folder)
        try:
            _, contents = read_newest(manifest.parent, print)
        except CheckpointError as error:
            assert inspection.main([str(folder)]) == 1 or "weights alone" in str(error)
            assert manifest.parent.name in str(error)
            return str(error)
        assert inspection.main([str(folder)]) == 0
        assert all(type(n) is int and 0 <= n < 2**63 for n in (contents.step, contents.epoch))
        return None

    return await asyncio.to_thread(try_all, damaged(fields, seal), examples, attempt)


@AMOUNTS
def test_a_checkpoints_manifest(children, tmp_path, scale):
    fixture = sorted((ROOT / "tests/fixtures/v1").rglob("step-*"))[-1]
    shutil.copytree(fixture, tmp_path / fixture.name)
    assert children.start(read_manifests, tmp_path, 300 * scale).recv(30 + 30 * scale) == "done"


@contextmanager
def dialled(address):
    host, _, port = address.rpartition(":")
    with closing(handshake.dial(host, int(port), 30)) as line:
        yield line


def say(line, raw, small=b""):
    line._transfer("send", torch.tensor([len(raw), len(small), 0]))
    line._transfer("send", torch.tensor([*raw, *small], dtype=torch.uint8))


async def knock(parent, examples):
    def knock_at(address):
        fields = {
            "protocol": handshake.PROTOCOL,
            "nonce": "0" * 32,
            "proof": "0" * 64,
            "values": {},
        }

        def attempt(raw):
            with dialled(address) as line:
                line.send = lambda *message: say(line, raw)
                with pytest.raises((ValueError, PermissionError)) as caught:
                    handshake.greet(line, "localhost", "secret", None)
            assert parent.logs.pop()["event"] == "refused a worker"
            return str(caught.value)

        try_all(damaged(fields), examples, attempt)

    await serve_through(parent, knock_at, token="secret")


async def say_hello(parent, examples):
    def say_to(address):
        fields = {"run": "a", "replica": 0, "size": 4, "is_returning": False, "frozen": {}}
        fields |= {"name": "a", "lineage": "b", "version": 1, "unfilled": []}
        fields |= {"compression": {"name": "TopK", "settings": {"fraction": 0.1}}}
        fields |= {"forms": {"w": "float32[]"}, "shapes": {"w": []}, "encoded": None}
        fields |= {"values": {"b": {"dtype": "torch.float32", "shape": [1]}}, "dense": None}

        def attempt(raw):
            with dialled(address) as line:
                handshake.greet(line, "localhost", None, None)
                say(line, raw, bytes(4))
                return line.receive()[0].get("error")

        try_all(damaged(fields), examples, attempt)

    await serve_through(parent, say_to)


async def serve_through(parent, trouble, token=None):
    async with ParameterServer().serve(token=token) as address:
        await asyncio.to_thread(trouble, address)
        sync = ParameterServerHook(RemoteServer(address, token=token))
        assert (await Orchestrator(scalar_recipe(), plugins=[sync]).fit(values(1))).model.w == -1


async def hear_greetings(parent, examples):
    def hear_from(address):
        fields = {"timeout": 30, "staleness": 0, "max_bytes": 9999, "proof": "", "values": {}}

        def attempt(raw):
            def send(line, fields, payload=None):
                say(line, raw) if "timeout" in fields else plain(line, fields, payload)

            with dialled(address) as line, patch.object(Connection, "send", send):
                try:
                    settings = handshake.greet(line, "localhost", None, None)
                except ValueError as error:
                    return str(error)
            assert line.timeout > 0 and (settings.get("staleness") or 0) >= 0
            return None

        plain = Connection.send
        with patch.object(handshake, "_check_proof", lambda fields, expected: None):
            try_all(damaged(fields), examples, attempt)

    await serve_through(parent, hear_from)


@AMOUNTS
@pytest.mark.parametrize("message", [knock, say_hello, hear_greetings])
def test_the_servers_handshake(children, message, scale):
    children.start(message, 60 * scale).recv(30 + 30 * scale)
