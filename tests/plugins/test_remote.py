"""A served ParameterServer and its workers: arithmetic, and what happens when either side fails."""

import asyncio
import itertools
import signal
import threading
from contextlib import AsyncExitStack, suppress

import pytest
import torch
from children import free_port
from helpers import (
    assert_same,
    counted,
    forever,
    messages,
    plain_loop,
    scalar_recipe,
    server,
    stream,
    tallies,
    tally_recipe,
    values,
)
from torch.optim.lr_scheduler import LambdaLR, StepLR

from asynctrain import (
    DeltaOptimizer,
    Orchestrator,
    PostUpdate,
    PreUpdate,
    Trainer,
    TrainerStarted,
    get_logger,
    hook,
    list_checkpoints,
)
from asynctrain.testing import Gate, Recorder, tiny_data, tiny_recipe
from asynctrain_plugins import (
    Checkpointer,
    ParameterServer,
    ParameterServerHook,
    Quantize,
    RemoteServer,
    Threshold,
    TopK,
)
from asynctrain_plugins.parameter_server.messages import JoinRequest, Payload, Push
from asynctrain_plugins.remote.client import RemoteSession
from asynctrain_plugins.remote.connection import Connection
from asynctrain_plugins.stages import LearningRate, Nesterov

pytestmark = pytest.mark.usefixtures("children")


def worker(address, recipe=None, *plugins, every=1, compression=None, timeout=30, **options):
    remote = RemoteServer(address, timeout=timeout)
    sync = ParameterServerHook(remote, every=every, compression=compression)
    return Orchestrator(recipe or scalar_recipe(), plugins=[sync, *plugins], **options)


def served(server):
    return server.state_dict()["weights"]["parameters"]


async def off_loop(function, *args):
    return await asyncio.to_thread(function, *args)


def nesterov(parameters):
    return DeltaOptimizer(parameters, Nesterov(0.5), LearningRate(0.7))


@pytest.mark.parametrize("compression", [None, TopK(0.1), Threshold(), Quantize(4)])
@pytest.mark.parametrize("outer", [None, nesterov])
async def test_a_remote_server_has_the_bits_and_the_bytes_of_a_local_one(compression, outer):
    local, data = server(2, compression, optimizer=outer), tiny_data(13)
    options = {"replicas": 2, "seed": 0}
    expected = await Orchestrator(tiny_recipe(), plugins=[local], **options).fit(data)
    async with (remote := ParameterServer(optimizer=outer)).serve() as address:
        orchestrator = worker(address, tiny_recipe(), every=2, compression=compression, **options)
        assert_same((await orchestrator.fit(data)).model, expected.model)
    assert remote.stats == local.server.stats


@pytest.mark.parametrize(
    ("staleness", "isolation"), [(0, "thread"), (2, "process"), (None, "thread")]
)
async def test_one_worker_equals_plain_training(staleness, isolation):
    async with ParameterServer(staleness).serve() as address:
        orchestrator = worker(address, tiny_recipe(), every=3, seed=0, isolation=isolation)
        result = await orchestrator.fit(tiny_data())
    assert_same(result.model, plain_loop(tiny_recipe(), tiny_data()), 1e-6)


@pytest.mark.parametrize("staleness", [0, 1, None])
async def test_workers_in_three_processes_hold_0_3_and_5_batches(children, staleness):
    async def work(me, address, share):
        wait = hook(TrainerStarted)(lambda event, ctx: (me.send("joined"), me.recv()))
        source = stream(share, then=None if share else forever)
        async with worker(address, tally_recipe(), wait, every=2).open_run(source) as run:
            if not share:
                await run.pause()
                run.stop()
            return (await run.wait()).steps

    async with (hub := ParameterServer(staleness)).serve() as address:
        shares = [[], tallies(0, 1, 2), tallies(3, 4, 5, 6, 7)]
        workers = [children.start(work, address, share) for share in shares]
        assert [await each.says() for each in workers] == ["joined"] * 3
        for each in workers:
            each.send("go")
        assert [await each.says() for each in workers] == [0, 3, 5]
    weight = (await off_loop(served, hub))["weight"][0]
    assert weight.nonzero().flatten().tolist() == list(range(8))
    if staleness == 0:
        assert weight[:8].tolist() == pytest.approx(
            [-0.5, -0.5, -1 / 3, -0.5, -0.5, -2 / 3, -2 / 3, -1]
        )


async def doomed(me, address, fate):
    """Makes two pushes of +1, and then meets its fate."""

    def end(*args):
        me.send("ending")
        signal.raise_signal(fate)

    move = Connection._transfer

    def cut_short(line, how, tensor):
        """All but the weights of the third push have been sent."""
        if how == "send" and tensor.nbytes == 4 and next(payloads) == 3:
            end()
        return move(line, how, tensor)

    payloads = itertools.count(1)
    Connection._transfer = cut_short
    wait = hook(TrainerStarted)(lambda event, ctx: (me.send("joined"), me.recv()))
    return (await worker(address, None, wait).fit(values(-1, -1, -1000))).steps


@pytest.mark.parametrize("staleness", [0, 1])
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
async def test_those_who_wait_for_a_lost_worker_go_on_without_its_last_push(
    children, fate, staleness, logs
):
    async with (
        ParameterServer(staleness).serve(timeout=1.5) as address,
        worker(address).open_run(values(*[0] * 10), paused=True) as run,
    ):
        await run.snapshot()
        other = children.start(doomed, address, fate)
        assert await other.says() == "joined"
        other.send("go")
        await run.resume()
        assert await other.says() == "ending"
        result = await run.wait()
    assert result.steps == 10 and 1 <= result.model.w.item() <= (2 if staleness else 1)
    assert messages(logs) == ["dropped a worker"]


async def test_a_push_of_which_half_has_arrived_changes_nothing(children, logs):
    """The worker is killed 2 ms into sending 32 MB."""
    size = 2**23

    async def work(me, address):
        recipe = tally_recipe(size, loss=lambda model, batch: model.weight.sum() * batch.mean())
        move, payloads = Connection._transfer, itertools.count()

        def die_while_sending(line, how, tensor):
            if how == "send" and tensor.nbytes == 4 * size and next(payloads) == 2:
                threading.Timer(0.002, signal.raise_signal, [signal.SIGKILL]).start()
            return move(line, how, tensor)

        Connection._transfer = die_while_sending
        await worker(address, recipe).fit(values(1, 1))

    async with (hub := ParameterServer()).serve(timeout=1) as address:
        other = children.start(work, address)
        await off_loop(other.process.join)
        model = (await worker(address, tally_recipe(size)).fit(tallies(0))).model
    assert model.weight[0, 1:].unique().tolist() in ([-1], [-2]) and hub.stats.version >= 2
    assert messages(logs) == ["dropped a worker"]


async def test_a_frozen_worker_that_wakes_comes_back_and_its_push_counts_once(children):
    async with (hub := ParameterServer()).serve(timeout=0.5) as address:
        await worker(address).fit(values(0))
        other = children.start(doomed, address, signal.SIGSTOP)
        assert await other.says() == "joined"
        other.send("go")
        assert await other.says() == "ending"
        assert (await worker(address).fit(values(0))).model.w.item() == 2  # Waits for the drop.
        other.signal(signal.SIGCONT)
        assert await other.says() == 3
    assert (await off_loop(served, hub))["w"].item() == 1002


@pytest.mark.parametrize("staleness", [0, None])
@pytest.mark.parametrize("compression", [None, TopK(0.5)])
@pytest.mark.sampled(2)
async def test_wherever_the_line_breaks_each_push_is_applied_once(
    monkeypatch, staleness, compression, logs
):
    move = Connection._transfer

    async def train(breaking_at):
        moves = itertools.count()

        def fragile(line, how, tensor):
            if "offload" in threading.current_thread().name and next(moves) == breaking_at:
                line.interrupt()
            return move(line, how, tensor)

        monkeypatch.setattr(Connection, "_transfer", fragile)
        orchestrator = worker(address, tally_recipe(4), compression=compression)
        return (await orchestrator.fit(tallies(0, 1))).model.weight[0].tolist(), next(moves)

    async with ParameterServer(staleness).serve() as address:
        _, count = await train(None)
        for run, point in enumerate(range(0, count, 3), 2):
            assert (await train(point + run % 3))[0] == [-run, -run, 0, 0]
    assert messages(logs).count("lost the server, and will try again") >= 10


async def test_a_slow_or_paused_worker_is_not_taken_for_a_frozen_one(logs, monkeypatch):
    beats, send = asyncio.Queue(), Connection.send
    loop = asyncio.get_running_loop()

    def counting(line, fields, parcel=None):
        if fields.get("request") == "beat":
            loop.call_soon_threadsafe(beats.put_nowait, None)
        send(line, fields, parcel)

    monkeypatch.setattr(Connection, "send", counting)
    gate = Gate(PreUpdate, step=2)
    async with (
        ParameterServer().serve(timeout=1) as address,
        worker(address, None, gate).open_run(values(1, 1, 1)) as run,
    ):
        with gate:
            await gate.reached()
            for _ in range(7):  # Four to a timeout.
                await beats.get()
        assert (await run.wait()).model.w.item() == -3
    assert not messages(logs)


async def test_a_late_joiner_starts_from_the_servers_weights_and_place_in_the_schedule(children):
    recipe = scalar_recipe(scheduler=lambda optimizer: StepLR(optimizer, 1, 0.5))

    async def work(me, address):
        updates = Recorder(PostUpdate)
        await worker(address, recipe, updates).fit(values(1))
        return updates.events[0].loss, updates.events[0].lr

    async with ParameterServer(None).serve() as address:
        await worker(address, recipe).fit(values(*[1] * 5))
        assert await children.start(work, address).says() == (-(2 - 1 / 16), 1 / 32)


async def serving(me, port, folder):
    hub = ParameterServer(optimizer=lambda parameters: torch.optim.SGD(parameters, 1.0))
    async with hub.serve(port=port, checkpoint=folder, save_every=0.05):
        me.send(hub.stats.version)
        while (version := await me.says()) is not None:
            while not any(entry.get("version") == version for entry in me.logs):
                await asyncio.sleep(0.01)
            me.send("saved")


@pytest.mark.parametrize("saves", [True, False])
async def test_workers_outlast_a_server_that_is_killed_and_restarted(children, tmp_path, saves):
    port, folder, gate = free_port(), tmp_path if saves else None, Gate(PreUpdate, step=4)
    orchestrator = worker(f"127.0.0.1:{port}", tally_recipe(8), gate)
    training = asyncio.create_task(orchestrator.fit(tallies(*range(8))))  # Before any server.
    first = children.start(serving, port, folder)
    with gate:
        await gate.reached()
        assert await first.says() == 0
        if saves:
            first.send(3)
            assert await first.says() == "saved"
        first.signal(signal.SIGKILL)
        await off_loop(first.process.join)
    assert await children.start(serving, port, folder).says() == (3 if saves else 0)
    assert (await training).model.weight[0].tolist() == [-1] * 8


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
async def test_a_worker_whose_server_stays_away_fails_with_its_address(children, fate):
    async def host(me):
        async with ParameterServer().serve(timeout=0.5) as address:
            me.send(address)
            await forever()

    async def work(me, address):
        tell = hook(PostUpdate)(lambda event, ctx: event.step == 2 and me.send("training"))
        try:
            await worker(address, None, tell, timeout=0.5).fit(values(1), max_steps=10**9)
        except ConnectionError as error:
            me.send(str(error))

    address = await (hub := children.start(host)).says()
    other = children.start(work, address)
    assert await other.says() == "training"
    hub.signal(fate)
    assert f"could not reach the server at {address} in 0.5 s" in await other.says()


async def test_a_worker_that_waits_for_another_can_be_paused_stopped_and_cancelled():
    async with (
        ParameterServer().serve() as address,
        worker(address).open_run(values(1), paused=True) as idle,
    ):
        await idle.snapshot()
        async with worker(address).open_run(values(1, 1, 1)) as run:
            await run.wait_for_step(1)
            await run.pause()
        assert (await run.wait()).model.w.item() == -1
        updates = Recorder(PreUpdate)
        task = asyncio.create_task(worker(address, None, updates).fit(values(1, 1, 1)))
        await updates.wait_for(PreUpdate)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()


async def test_a_resumed_worker_goes_on_with_its_data_from_the_servers_weights(tmp_path):
    async with ParameterServer().serve() as address:
        for steps in (3, 8):
            orchestrator = worker(address, tally_recipe(), Checkpointer(tmp_path), every=2)
            fit = orchestrator.fit(tallies(*range(8)), max_steps=steps, resume_from=tmp_path)
            model = (await fit).model
    assert counted(model) == list(range(8)) and model.weight.sum() == -8


async def test_a_late_joiner_does_not_run_a_linear_decay_below_zero():
    recipe = scalar_recipe(scheduler=lambda optimizer: LambdaLR(optimizer, lambda n: 1 - n / 4))
    updates = Recorder(PostUpdate)
    async with ParameterServer().serve() as address:
        await worker(address, recipe).fit(values(1, 1))
        await worker(address, recipe, updates).fit(values(1, 1, 1, 1))
    assert [event.lr for event in updates.events] == [0.5, 0.25, 0, 0]


async def test_replicas_that_come_back_one_by_one_fall_into_step_again(tmp_path):
    port, gates = free_port(), [Gate(PreUpdate, step=2, replica=n) for n in (0, 1)]
    updates = Recorder(PreUpdate)
    orchestrator = worker(f"127.0.0.1:{port}", tally_recipe(), *gates, updates, replicas=2)
    async with ParameterServer().serve(port=port, checkpoint=tmp_path):
        training = asyncio.create_task(orchestrator.fit(tallies(*range(40))))
        for gate in gates:
            await gate.reached()
    async with ParameterServer().serve(port=port, checkpoint=tmp_path):
        gates[0].open()
        await updates.wait_for(PreUpdate, step=3)
        gates[1].open()
        model = (await training).model
    assert counted(model) == list(range(40)) and model.weight[0, 38:40].tolist() == [-0.5] * 2


@pytest.mark.parametrize("compression", [None, TopK(0.5)])
async def test_a_server_without_a_checkpoint_starts_again_from_a_workers_weights(compression):
    port = free_port()
    sync = ParameterServerHook(RemoteServer(f"127.0.0.1:{port}"), compression=compression)
    async with AsyncExitStack() as later:
        async with ParameterServer().serve(port=port):
            trainer = await later.enter_async_context(Trainer(scalar_recipe(), plugins=[sync]))
            await trainer.feed(*values(1))
        async with (hub := ParameterServer()).serve(port=port):
            for number in (10, 100):
                await trainer.feed(*values(number))
            assert (await trainer.get_model()).w == (await off_loop(served, hub))["w"] == -111
            await later.aclose()


async def test_a_push_that_another_worker_brings_back_is_not_sent_again():
    """The first is ahead and waits on the bound, while the second has pulled its push."""
    port, log = free_port(), get_logger()
    sessions = [RemoteSession(RemoteServer(f"127.0.0.1:{port}"), None, log) for _ in range(2)]
    pulled = Payload(dense=torch.zeros(1))

    def begin():
        for run, session in zip("ab", sessions, strict=True):
            hello = JoinRequest(
                run=run, name=run, replica=0, size=4, forms={}, frozen={}, shapes={"w": [1]}
            )
            session.join(hello, lambda: pulled)
        sessions[0].push(Push(dense=torch.tensor([1000.0]), weight=1))
        pulled.dense = sessions[1].pull(True).dense.clone()

    def go_on():
        try:
            return [session.pull(True).dense.item() for session in reversed(sessions)]
        finally:
            for session in sessions:
                session.leave()

    async with ParameterServer(1).serve(port=port):
        await off_loop(begin)
    async with ParameterServer(1).serve(port=port):
        assert await off_loop(go_on) == [1000, 1000]


async def test_a_run_that_is_stopped_while_its_server_is_away_still_saves(tmp_path):
    gate = Gate(PreUpdate, step=3)
    async with ParameterServer().serve() as address:
        stop = hook(PreUpdate, every=3)(lambda event, ctx: ctx.stop())
        orchestrator = worker(address, None, gate, stop, Checkpointer(tmp_path), timeout=2)
        task = asyncio.create_task(orchestrator.fit(values(*[1] * 9)))
        await gate.reached()
    gate.open()
    with pytest.raises(ConnectionError):
        await task
    assert [each.step for each in await off_loop(list_checkpoints, tmp_path)] == [3]


async def test_a_trainer_with_a_handler_outlives_an_outage():
    port, errors = free_port(), []
    sync = ParameterServerHook(RemoteServer(f"127.0.0.1:{port}", timeout=0.5))
    async with AsyncExitStack() as later:
        async with ParameterServer(None).serve(port=port):
            trainer = await later.enter_async_context(Trainer(scalar_recipe(), plugins=[sync]))
            trainer.set_exception_handler(lambda trainer, error: errors.append(error))
        fed = 0
        while not errors:
            fed += await succeeds(trainer)
        async with (hub := ParameterServer(None)).serve(port=port):
            while not await succeeds(trainer):
                assert len(errors) < 10
            await later.aclose()
    assert (await off_loop(served, hub))["w"] == -(fed + 1)


async def succeeds(trainer):
    with suppress(ConnectionError):
        return bool(await trainer.feed(*values(1)))
    return False
