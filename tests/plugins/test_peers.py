"""What a served server's token protects, and peers that do not behave."""

import asyncio
import json
import math
import socket
import ssl
import struct
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta

import pytest
import torch
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from helpers import Scalar, messages, scalar_recipe, values
from hypothesis import given, settings
from hypothesis import strategies as st

from asynctrain import Orchestrator, get_logger
from asynctrain.testing import tiny_data, tiny_recipe
from asynctrain_plugins import ParameterServer, ParameterServerHook, RemoteServer, TopK
from asynctrain_plugins.parameter_server.messages import JoinRequest, Payload, Push
from asynctrain_plugins.remote import handshake, service
from asynctrain_plugins.remote.client import RemoteSession
from asynctrain_plugins.remote.connection import read_message

TOKEN, NUMBER = "a-long-token-0123456789", 1234.5677


async def train(address, token=None, **options):
    sync = ParameterServerHook(RemoteServer(address, token, **options))
    return (await Orchestrator(scalar_recipe(), plugins=[sync]).fit(values(NUMBER))).model.w


def parts(address):
    host, _, port = address.rpartition(":")
    return host, int(port)


@asynccontextmanager
async def relay(address, recording, own_context=None):
    """A forwarded port. With a context, it ends the worker's TLS and begins its own."""

    async def pump(reader, writer):
        with suppress(OSError):
            while data := await reader.read(2**16):
                recording.extend(data)
                writer.write(data)
        writer.close()

    async def forward(reader, writer):
        tasks.append(asyncio.current_task())
        onward = own_context and handshake._trusting_context()
        their_reader, their_writer = await asyncio.open_connection(*parts(address), ssl=onward)
        await asyncio.gather(pump(reader, their_writer), pump(their_reader, writer))

    tasks = []
    async with await asyncio.start_server(forward, "127.0.0.1", ssl=own_context) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    await asyncio.gather(*tasks)


@pytest.mark.parametrize("token", [None, TOKEN])
async def test_a_recording_holds_neither_the_token_nor_a_weight(token):
    recording = bytearray()
    async with ParameterServer().serve(token=token) as address, relay(address, recording) as near:
        assert await train(near, token) == -NUMBER
    assert (struct.pack("f", -NUMBER) in recording) == (token is None)
    assert TOKEN.encode() not in recording


async def test_a_relay_with_another_certificate_is_refused_by_both_ends(logs, monkeypatch):
    def let_the_worker_in(fields, expected, check=handshake._check_proof):
        if "nonce" not in fields:
            check(fields, expected)

    context, seen = await asyncio.to_thread(handshake._self_signed_context), bytearray()
    async with (hub := ParameterServer()).serve(token=TOKEN) as address:
        for server_checks in (True, False):
            async with relay(address, seen, context) as near:
                with pytest.raises(PermissionError, match="its own certificate"):
                    await train(near, TOKEN)
            assert messages(logs) == ["refused a worker"], server_checks
            monkeypatch.setattr(handshake, "_check_proof", let_the_worker_in)
    assert not hub.stats.workers and TOKEN.encode() not in seen


async def test_a_worker_with_a_token_refuses_a_server_without():
    async with ParameterServer().serve() as address:
        with pytest.raises(PermissionError, match="does not use TLS"):
            await train(address, TOKEN)


@pytest.mark.parametrize("token", ["correct horse", "ab" * 20])
def test_a_weak_token_is_refused_beyond_loopback(token):
    handshake.check_strength(token, "127.0.0.1")
    handshake.check_strength(TOKEN, "192.0.2.1")
    with pytest.raises(ValueError, match="20 characters or more"):
        handshake.check_strength(token, "192.0.2.1")


async def test_certificates_of_ones_own_are_checked_besides_the_token(tmp_path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC) - timedelta(hours=1)
    name, pem = x509.Name.from_rfc4514_string("CN=localhost"), serialization.Encoding.PEM
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + timedelta(1))
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), False)
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(pem)
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (file := tmp_path / "own.pem").write_bytes(certificate + secret)
    own, trusting, wary = map(
        ssl.SSLContext, [ssl.PROTOCOL_TLS_SERVER, *[ssl.PROTOCOL_TLS_CLIENT] * 2]
    )
    with pytest.raises(ValueError, match="has a certificate"):
        async with ParameterServer().serve(ssl=own):
            pass
    own.load_cert_chain(file)
    trusting.load_verify_locations(cadata=certificate.decode())
    async with ParameterServer().serve(token=TOKEN, ssl=own) as address:
        address = address.replace("127.0.0.1", "localhost")
        with pytest.raises(PermissionError, match="certificate is not trusted"):
            await train(address, TOKEN, ssl=wary)
        with pytest.raises(PermissionError, match="token is wrong"):
            await train(address, ssl=trusting)
        assert await train(address, TOKEN, ssl=trusting) == -NUMBER
        assert await train(address, TOKEN) == -2 * NUMBER


UPGRADE = (
    "GET / HTTP/1.1\r\nHost: a\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n{}\r\n"
)
GREETINGS = {
    "did not finish its greeting": [b"", b"\x16\x03", b"GET / HT"],
    "no worker": [UPGRADE.format("Origin: http://a.example\r\n").encode()],
    "does not speak": [b"\x00" * 9 + b"\r\n\r\n"],
}


async def test_strangers_are_sent_away_by_name_while_a_worker_trains(logs):
    async def greet(words):
        reader, writer = await asyncio.open_connection(*parts(address))
        writer.write(words)
        with suppress(OSError):
            await reader.read()
        writer.close()

    async with ParameterServer().serve(token=TOKEN, timeout=1) as address:
        strangers = [greet(words) for group in GREETINGS.values() for words in group]
        assert (await asyncio.gather(train(address, TOKEN), *strangers))[0] == -NUMBER
    reasons = [each["why"] for each in logs if each["event"] == "refused a worker"]
    for reason, group in GREETINGS.items():
        assert sum(reason in each for each in reasons) == len(group), reasons


async def test_a_crowd_of_silent_strangers_does_not_keep_a_worker_out(monkeypatch, logs):
    monkeypatch.setattr(service, "_MAX_STRANGERS", 3)
    async with ParameterServer().serve() as address:
        crowd = [socket.create_connection(parts(address)) for _ in range(9)]
        assert await train(address) == -NUMBER
        assert crowd[0].recv(1) == b""
        for each in crowd:
            each.close()


SIZE = sum(each.numel() for each in tiny_recipe().model().parameters())
FLAT, ONE = torch.zeros(SIZE), torch.ones(1, dtype=torch.int32)
PUSHES = {
    "NaN": (Push(dense=FLAT + math.nan, weight=1), "not finite"),
    "overflowing": (Push(dense=FLAT + 1e30, weight=1e9), "would overflow"),
    "encoded": (Push(encoded=[ONE, ONE.short(), ONE * math.inf], weight=1), "not finite"),
    "shape": (Push(dense=FLAT[1:], weight=1), "does not fit"),
    "weight": (Push(dense=FLAT, weight=math.nan), "no valid 'weight'"),
    "buffer": (Push(dense=FLAT, values={"1.running_var": FLAT[:8] + math.inf}), "not finite"),
    "buffer's shape": (Push(dense=FLAT, values={"1.running_var": FLAT[:9]}), "does not fit"),
    "counter": (Push(dense=FLAT, values={"1.num_batches_tracked": FLAT.long()}), "does not fit"),
    "broadcast": (Push(encoded=[ONE, ONE.short()[None], ONE * 1.0], weight=1), "does not fit"),
    "unknown name": (Push(dense=FLAT, values={"other": FLAT}), "does not fit"),
    "index": (Push(encoded=[ONE, ONE.short() * 9999, ONE * 1.0], weight=1), "out of bounds"),
}


async def test_a_bad_push_is_refused_by_name_and_changes_nothing(logs):
    def attack():
        before = hub.state_dict()
        shapes = {name: list(each.shape) for name, each in before["weights"]["parameters"].items()}
        hello = {"replica": 0, "size": 4, "forms": before["forms"], "frozen": {}, "shapes": shapes}
        for name, (push, reason) in PUSHES.items():
            session = RemoteSession(RemoteServer(address), TopK(0.5), get_logger())
            session.join(JoinRequest(run=name, name=name, **hello), Payload)
            with pytest.raises(ValueError, match=reason):
                session.push(push)
            session.leave()
        torch.testing.assert_close(hub.state_dict()["weights"], before["weights"])

    async with (hub := ParameterServer(None)).serve() as address:
        honest = Orchestrator(tiny_recipe(), plugins=[ParameterServerHook(RemoteServer(address))])
        await honest.fit(tiny_data())
        await asyncio.to_thread(attack)
        assert all(p.isfinite().all() for p in (await honest.fit(tiny_data())).model.parameters())


async def test_a_push_that_waits_for_its_round_cannot_be_overwritten(logs):
    def attack():
        session = RemoteSession(RemoteServer(address), None, get_logger())
        hello = {"replica": 0, "size": 4, "forms": {}, "frozen": {}, "shapes": {"w": [SIZE]}}
        session.join(JoinRequest(run="a", name="a", **hello), lambda: Payload(dense=FLAT))
        session.push(Push(dense=FLAT, weight=1))
        with session._lock, pytest.raises(ValueError, match="cannot be right"):
            handshake.call(session._connection, {"request": "beat"}, Payload(dense=FLAT + math.nan))
        session.leave()

    async with ParameterServer(min_workers=2).serve() as address:
        await asyncio.to_thread(attack)


async def test_a_buffer_that_is_filled_late_is_welcome():
    class Late(Scalar):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", None)

        def forward(self, x):
            self.seen = x.clone()
            return super().forward(x)

    async with (hub := ParameterServer()).serve() as address:
        sync = ParameterServerHook(RemoteServer(address))
        await Orchestrator(scalar_recipe(model=Late), plugins=[sync]).fit(values(3))
    assert (await asyncio.to_thread(hub.state_dict))["weights"]["buffers"] == {"seen": 3}


DTYPES = st.sampled_from([str(v) for v in vars(torch).values() if isinstance(v, torch.dtype)])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | DTYPES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
)
SHAPES = st.lists(st.sampled_from([0, 1, 2, 3, 2**39]), max_size=4) | JSON
SPECS = st.fixed_dictionaries({"dtype": DTYPES | JSON, "shape": SHAPES}) | JSON
FIELDS = {"dense": SPECS, "encoded": st.lists(SPECS, max_size=3) | JSON}
MESSAGES = st.fixed_dictionaries({"values": st.dictionaries(st.text(), SPECS)}, optional=FIELDS)


@settings(max_examples=300)
@given(
    (MESSAGES | JSON).map(lambda each: json.dumps(each).encode()) | st.binary(), st.integers(0, 40)
)
def test_any_message_is_read_within_its_bytes_or_refused(text, size):
    with suppress(ValueError):
        _, payload = read_message(text, *torch.zeros(2, size, dtype=torch.uint8))
        assert payload.nbytes <= 2 * size
