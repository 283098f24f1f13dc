"""Generated damage to what our own parsers read. Each runs in a child with little memory."""

import asyncio
import json
import re
import resource
import shutil
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from children import host_a_store
from helpers import ROOT, scalar_recipe, values
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from asynctrain import CheckpointError, Orchestrator, list_checkpoints
from asynctrain.checkpoints.files import read_newest
from asynctrain.checkpoints.manifest import _hash_fields
from asynctrain.cli import inspection
from asynctrain_plugins import ParameterServer, ParameterServerHook, RemoteServer
from asynctrain_plugins.remote import handshake
from asynctrain_plugins.remote.client import Connector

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


async def knock(parent, examples):
    def knock_at(address):
        host, _, port = address.rpartition(":")
        store = torch.distributed.TCPStore(host, int(port))
        fields = {"protocol": 1, "name": "0" * 32, "proof": "0" * 64, "dialled": host}

        def attempt(raw):
            parent.logs.clear()
            store.queue_push(handshake.REQUESTS_KEY, raw)
            while not parent.logs:
                time.sleep(0.002)
            assert parent.logs[0]["event"] == "refused a worker", parent.logs
            return parent.logs[0]["why"]

        try_all(damaged(fields), examples, attempt)

    await serve_through(parent, knock_at, token="secret")


async def say_hello(parent, examples):
    def say_to(address):
        host, _, port = address.rpartition(":")
        fields = {"run": "a", "replica": 0, "size": 4, "is_returning": False, "frozen": {}}
        fields |= {"compression": {"name": "TopK", "settings": {"fraction": 0.1}}}
        fields |= {"forms": {"w": "float32[]"}, "shapes": {"w": []}, "encoded": None}
        fields |= {"values": {"b": {"dtype": "torch.float32", "shape": [1]}}, "dense": None}

        def attempt(raw):
            _, line = Connector(host, int(port), time.monotonic() + 30, threading.Event()).connect(
                None
            )
            try:
                line._transfer("send", torch.tensor([len(raw), 4, 0]))
                line._transfer(
                    "send", torch.frombuffer(bytearray(raw + bytes(4)), dtype=torch.uint8)
                )
                return line.receive()[0].get("error")
            finally:
                line.close()

        try_all(damaged(fields), examples, attempt)

    await serve_through(parent, say_to)


async def serve_through(parent, trouble, token=None):
    async with ParameterServer().serve(token=token) as address:
        await asyncio.to_thread(trouble, address)
        sync = ParameterServerHook(RemoteServer(address, token=token))
        assert (await Orchestrator(scalar_recipe(), plugins=[sync]).fit(values(1))).model.w == -1
    parent.send("done")  # Before the check for leaks: the first store opens a pipe for good.


async def hear_greetings(parent, examples):
    store = host_a_store()
    fields = {"protocol": 1, "challenge": "0" * 32, "timeout": 30, "staleness": 0, "max_bytes": 99}

    def attempt(raw):
        store.set(handshake.GREETING_KEY, raw)
        try:
            connector = Connector("127.0.0.1", store.port, time.monotonic() + 30, threading.Event())
            greeting = connector.greeting()
        except ValueError as error:
            return str(error)
        assert timedelta(seconds=greeting["timeout"]) and greeting["max_bytes"] > 0
        assert handshake.sign(None, greeting["challenge"], "name")
        assert greeting["staleness"] is None or greeting["staleness"] >= 0
        return None

    parent.send(await asyncio.to_thread(try_all, damaged(fields), examples, attempt))


@AMOUNTS
@pytest.mark.parametrize("message", [knock, say_hello, hear_greetings])
def test_the_servers_handshake(children, message, scale):
    # torch asks for the address's name at each connection, and resolvers throttle such a burst.
    child = children.start(message, 60 * scale, RES_OPTIONS="attempts:0")
    assert child.recv(30 + 30 * scale) == "done"
