"""Who gets in at a served ParameterServer, its checkpoint, and the command."""

import asyncio
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from children import free_port
from helpers import ROOT, names_in, scalar_recipe, tallies, tally_recipe, values
from torch import nn
from torch.utils.data import DataLoader

from asynctrain import CheckpointError, Orchestrator
from asynctrain_plugins import ParameterServer, ParameterServerHook, RemoteServer
from asynctrain_plugins.remote import handshake
from asynctrain_plugins.remote.command import main
from asynctrain_plugins.remote.connection import Connection

pytestmark = pytest.mark.usefixtures("children")
TOKEN = "correct horse"


async def train(address, recipe=None, data=None, compression=None, **remote):
    sync = ParameterServerHook(RemoteServer(address, **remote), compression=compression)
    orchestrator = Orchestrator(recipe or scalar_recipe(), plugins=[sync])
    return (await orchestrator.fit(data or values(1))).model


def listening():
    """The local addresses of this process's listening sockets, as the kernel writes them."""
    own = {str(each.resolve()).rpartition("[")[2][:-1] for each in Path("/proc/self/fd").iterdir()}
    tables = Path("/proc/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and row[9] in own}


async def test_by_default_everything_listens_on_loopback_alone():
    async with ParameterServer().serve() as address:
        orchestrator = Orchestrator(
            scalar_recipe(), plugins=[ParameterServerHook(RemoteServer(address))]
        )
        async with orchestrator.open_run(values(1), paused=True) as run:
            await run.snapshot()
            assert address.startswith("127.0.0.1:") and listening() == {"0100007F"}


async def test_any_other_host_demands_a_token():
    with pytest.raises(ValueError, match=r"needs a token\. Set ASYNCTRAIN_TOKEN"):
        async with ParameterServer().serve("0.0.0.0"):
            pass


async def test_a_wrong_token_is_refused_and_none_is_logged(logs, monkeypatch):
    async with (server := ParameterServer()).serve(token=TOKEN) as address:
        for token in (None, "battery staple"):
            with pytest.raises(PermissionError, match=f"{address} refused: the token is wrong"):
                await train(address, token=token)
        assert server.stats.bytes_pushed == 0
        monkeypatch.setenv("ASYNCTRAIN_TOKEN", TOKEN)
        assert (await train(address)).w == -1
        shown = repr(logs) + repr(RemoteServer(address))
    assert TOKEN not in shown and "staple" not in shown


@pytest.mark.parametrize("side", ["worker", "server"])
async def test_another_protocol_version_is_refused_by_either_side(monkeypatch, side):
    def send(line, fields, payload=None, plain=Connection.send):
        is_changed = "protocol" in fields and ("proof" in fields) == (side == "worker")
        plain(line, fields | {"protocol": 99} if is_changed else fields, payload)

    async with ParameterServer().serve() as address:
        with monkeypatch.context() as patched:
            patched.setattr(Connection, "send", send)
            with pytest.raises(ValueError, match=f"the {side} speaks protocol version 99"):
                await train(address)
        assert (await train(address)).w == -1


@pytest.mark.parametrize(
    ("model", "fault"),
    [
        (lambda: nn.Linear(64, 1), "bias is not on the server"),
        (lambda: nn.Linear(8, 1, bias=False), r"weight is float32\[1, 8\], not float32\[1, 64\]"),
        (lambda: nn.Linear(64, 1, bias=False).double(), "weight is float64"),
        (lambda: nn.Linear(9000, 1), "36,004 bytes is past the server's limit of 10,000"),
    ],
)
async def test_another_model_is_refused_before_any_weight_moves(model, fault):
    async with (server := ParameterServer()).serve(max_bytes=10_000) as address:
        await train(address, tally_recipe(), tallies(0))
        before = server.stats
        with pytest.raises(ValueError, match=fault):
            await train(address, tally_recipe(model=model), tallies(0))
        assert server.stats == before
        assert (await train(address, tally_recipe(), tallies(0))).weight.sum() == -2


class Halves:
    def encode(self, values, state):
        return [values.half()]

    def decode(self, payload, size):
        return payload[0]


async def test_a_compression_of_ones_own_has_to_be_given_to_the_server_too():
    async with ParameterServer().serve() as address:
        with pytest.raises(ValueError, match=r"'Halves'.*serve\(compressions="):
            await train(address, compression=Halves())
    async with ParameterServer().serve(compressions=[Halves()]) as address:
        assert (await train(address, data=values(1, 2), compression=Halves())).w == -3


@pytest.mark.parametrize(
    ("sizes", "text", "fault"),
    [
        ([2, 0, 2**50], b"", "past the server's limit"),
        ([-1, 0, 0], b"", "cannot be right"),
        ([4, 0, 0], b"\x80\x04K\x01", "not a JSON object"),
        (None, b'{"values": {"w": {"dtype": "torch.int8", "shape": [9]}}}', "more tensors"),
        (None, b'{"values": {}}', "no valid 'run'"),
    ],
)
async def test_a_damaged_message_is_refused_and_the_server_carries_on(sizes, text, fault):
    def say(address):
        host, _, port = address.rpartition(":")
        line = handshake.dial(host, int(port), 30)
        try:
            handshake.greet(line, host, None, None)
            line._transfer("send", torch.tensor(sizes or [len(text), 0, 0]))
            line._transfer("send", torch.tensor(list(text), dtype=torch.uint8))
            return line.receive()[0]["error"]
        finally:
            line.close()

    async with ParameterServer().serve() as address:
        assert fault in await asyncio.to_thread(say, address)
        assert (await train(address)).w == -1


async def test_an_unreachable_server_is_named_and_the_wait_can_be_cancelled():
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(ConnectionError, match=f"server at {address} in 0.2 s"):
        await train(address, timeout=0.2)
    sync = ParameterServerHook(RemoteServer(address, timeout=1000))
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.1):
            await Orchestrator(scalar_recipe(), plugins=[sync], grace=0.1).fit(values(1))


async def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(OSError, match=f"cannot listen on 127.0.0.1:{port}"):
            async with ParameterServer().serve(port=port):
                pass


def with_momentum():
    return ParameterServer(optimizer=lambda parameters: torch.optim.SGD(parameters, 1, 0.5))


async def test_a_cancelled_server_saves_and_the_next_goes_on_with_its_momentum(tmp_path):
    trained = asyncio.Event()

    async def host():
        async with with_momentum().serve(checkpoint=tmp_path) as address:
            with pytest.raises(CheckpointError, match="another server or run is writing"):
                async with ParameterServer().serve(checkpoint=tmp_path):
                    pass
            await train(address)
            trained.set()
            await asyncio.Event().wait()

    task = asyncio.create_task(host())
    await trained.wait()
    while task.cancel():
        await asyncio.sleep(0)
    assert names_in(tmp_path) == ["server.pt"]
    async with with_momentum().serve(checkpoint=tmp_path) as address:
        assert (await train(address)).w == -2.5


async def test_a_restarted_server_takes_the_outer_settings_that_it_is_given_now(tmp_path):
    for lr, expected in [(1.0, -1), (0.25, -1.25)]:
        server = ParameterServer(optimizer=lambda p, lr=lr: torch.optim.SGD(p, lr))
        async with server.serve(checkpoint=tmp_path) as address:
            assert (await train(address)).w == expected


async def test_a_forked_loader_keeps_neither_the_port_nor_the_folder(children, tmp_path):
    async def host(me, port):
        loader = DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
        async with ParameterServer().serve(port=port, checkpoint=tmp_path):
            held = iter(loader)
        async with ParameterServer().serve(port=port, checkpoint=tmp_path):
            me.send(len(list(held)))

    assert await children.start(host, free_port()).says() == 4


async def test_format_version_1_opens(tmp_path):
    shutil.copy(ROOT / "tests/fixtures/server-v1/server.pt", tmp_path)
    async with (server := with_momentum()).serve(checkpoint=tmp_path) as address:
        assert server.stats.version == 1 and (await train(address)).w == -2.5


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "foreign"])
async def test_a_damaged_checkpoint_is_refused_and_left_as_it_is(tmp_path, damage):
    whole = (ROOT / "tests/fixtures/server-v1/server.pt").read_bytes()
    foreign = (ROOT / "tests/fixtures/v1").rglob("state.pt")
    raw = {
        "empty": b"",
        "cut": whole[:-40],
        "flipped": whole.replace(b"schedule_step", b"schedule_stop"),
        "foreign": next(foreign).read_bytes(),
    }[damage]
    (tmp_path / "server.pt").write_bytes(raw)
    with pytest.raises(CheckpointError, match="is damaged, or is not a server's"):
        async with with_momentum().serve(checkpoint=tmp_path):
            pass
    assert (tmp_path / "server.pt").read_bytes() == raw


@pytest.mark.parametrize(
    ("make", "fix"),
    [
        (lambda: RemoteServer("localhost"), '"host:port"'),
        (lambda: RemoteServer("http://localhost:7000"), '"host:port"'),
        (lambda: RemoteServer("localhost:7000", timeout=0), "timeout"),
        (lambda: ParameterServerHook("localhost:7000"), r"RemoteServer\(address\)"),
        (lambda: ParameterServer().serve(port=70000), "below 65536"),
    ],
)
def test_settings_that_make_no_sense(make, fix):
    with pytest.raises((TypeError, ValueError), match=fix):
        make()


async def test_the_command_serves_until_a_signal_and_then_saves(tmp_path, monkeypatch):
    monkeypatch.setenv("ASYNCTRAIN_TOKEN", TOKEN)
    command = [Path(sys.executable).with_name("asynctrain"), "serve", "--staleness", "none"]
    command += ["--outer", "sgd", "--outer-lr", "0.5", "--checkpoint", tmp_path]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            address = process.stdout.readline().removeprefix("serving at ").strip()
            assert (await train(address)).w == -0.5
        finally:
            process.send_signal(signal.SIGTERM)
        said = process.communicate()[1]
    assert process.returncode == 0 and "a worker joined" in said and TOKEN not in said
    assert names_in(tmp_path) == ["server.pt"]


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [(["--host", "0.0.0.0"], "needs a token"), (["--outer-lr", "1"], "need --outer")],
)
def test_the_command_says_what_is_wrong(arguments, fix, capsys, logs):
    assert main(arguments) == 1 and fix in capsys.readouterr().err
