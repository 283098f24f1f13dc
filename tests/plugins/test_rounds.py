"""Rounds with `min_workers` and a `deadline`, and a server that has lost its weights."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from children import free_port
from helpers import counted, messages, scalar_recipe, tallies, tally_recipe, values

from asynctrain import Orchestrator, PreUpdate, StateError, Trainer, TrainerStarted
from asynctrain.testing import Gate, Recorder
from asynctrain_plugins import Checkpointer, ParameterServer, ParameterServerHook, RemoteServer


@pytest.fixture(params=["local", "remote"])
def reach(request):
    """Gives a function from a worker's name and plugins to its orchestrator."""

    @asynccontextmanager
    async def reach(hub):
        def worker(name, *plugins, **options):
            server = hub if request.param == "local" else RemoteServer(address, name=name)
            plugins = [ParameterServerHook(server), *plugins]
            return Orchestrator(tally_recipe(), plugins=plugins, **options)

        async with hub.serve() as address:
            yield worker

    return reach


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def test_no_round_closes_below_min_workers_and_one_that_has_finished_counts(reach, logs):
    async with reach(hub := ParameterServer(min_workers=2)) as worker:
        first = asyncio.create_task(worker("a", replicas=2).fit(tallies(0, 0, 1, 1, 2, 2)))
        await until(lambda: messages(logs))
        assert hub.stats.version == 0 and "needs 1 more to join" in messages(logs)[0]
        await worker("b").fit(tallies(9))
        weight = (await first).model.weight[0]
    assert weight[[0, 9, 1, 2]].tolist() == pytest.approx([-2 / 3, -1 / 3, -1, -1])
    a, b = hub.stats.workers.values()
    assert (a.pushes, b.pushes, a.finished, a.connected) == (6, 1, True, False)


async def test_a_worker_that_waits_can_be_paused_and_stopped_and_then_does_not_count(reach):
    async with reach(hub := ParameterServer(min_workers=2)) as worker:
        for name in "ab":
            orchestrator = worker(name, updates := Recorder(PreUpdate))
            async with orchestrator.open_run(tallies(0, 1)) as run:
                await updates.wait_for(PreUpdate)
                await run.pause()
                await run.resume()
            assert counted((await run.wait()).model) == [0]
    assert hub.stats.version == 0


@pytest.mark.parametrize("replicas", [1, 2])
async def test_a_round_closes_at_its_deadline_and_a_late_push_is_dropped(reach, replicas):
    gate = Gate(PreUpdate, step=1, replica=0)
    async with reach(hub := ParameterServer(deadline=0.2)) as worker:
        batches = tallies(*[8] * replicas, *[9] * replicas)
        slow = asyncio.create_task(worker("slow", gate, replicas=replicas).fit(batches))
        with gate:
            await gate.reached()
            assert counted((await worker("quick").fit(tallies(0, 1))).model) == [0, 1]
        assert counted((await slow).model) == [0, 1, 9]
    late, quick = hub.stats.workers.values()
    assert late.missed_rounds == 2 and replicas <= late.late_pushes < 2 * replicas
    assert (quick.missed_rounds, quick.late_pushes, quick.pushes) == (0, 0, 2)


async def test_workers_have_their_names_also_after_a_restart(tmp_path):
    async with ParameterServer().serve(checkpoint=tmp_path) as address:
        sync = ParameterServerHook(RemoteServer(address, name="clinic-7"))
        await Orchestrator(scalar_recipe(), plugins=[sync]).fit(values(1, 1))
    async with (hub := ParameterServer()).serve(checkpoint=tmp_path):
        assert hub.stats.workers["clinic-7"].pushes == 2


@pytest.mark.parametrize("options", [{"min_workers": 2}, {"deadline": 1}])
def test_rounds_need_a_staleness_of_0(options):
    with pytest.raises(ValueError, match="staleness=0"):
        ParameterServer(1, **options)


def remote(port):
    return ParameterServerHook(RemoteServer(f"127.0.0.1:{port}"))


@pytest.mark.parametrize("newcomers_rounds", [0, 1, 5])
async def test_a_veteran_gives_its_weights_to_a_server_that_lost_them_or_fails(newcomers_rounds):
    port = free_port()
    async with ParameterServer().serve(port=port):
        await (veteran := Trainer(scalar_recipe(), plugins=[remote(port)])).start()
        for batch in values(100, 100, 100):
            await veteran.feed(batch)
    async with (
        (hub := ParameterServer()).serve(port=port),
        Trainer(scalar_recipe(), plugins=[remote(port)]) as newcomer,
    ):
        for batch in values(*[1] * newcomers_rounds):
            await newcomer.feed(batch)
        fed = asyncio.create_task(veteran.feed(*values(100)))
        if newcomers_rounds > 3:
            with pytest.raises(StateError, match="would lose its weights of 3 rounds"):
                await fed
            await asyncio.gather(veteran.shutdown(), return_exceptions=True)
        else:
            await until(lambda: hub.stats.version >= 3)
            await newcomer.feed(*values(7))  # It learns this from weights that are gone.
            assert (await newcomer.get_model()).w == -400
            await newcomer.shutdown()
            await fed
            await veteran.shutdown()
            assert (await veteran.get_model()).w == -400


async def test_so_does_one_that_resumes_from_its_own_checkpoint(tmp_path):
    def fit(batches, *plugins, **options):
        return Orchestrator(scalar_recipe(), plugins=[remote(port), *plugins]).fit(
            batches, **options
        )

    port, data = free_port(), values(100, 100, 100)
    async with ParameterServer().serve(port=port):
        await fit(data, Checkpointer(tmp_path), max_steps=2)
    async with ParameterServer().serve(port=port):
        await fit(values(1), started := Recorder(TrainerStarted))
        assert started.events and (await fit(data, resume_from=tmp_path)).model.w == -300


@pytest.mark.parametrize("is_resumed", [False, True])
async def test_only_a_server_that_has_lost_its_weights_takes_a_strangers(is_resumed, tmp_path):
    def fit(sync, *plugins, **options):
        return Orchestrator(scalar_recipe(), plugins=[sync, *plugins]).fit(
            values(9, 9, 9), **options
        )

    port, own, servers = free_port(), tmp_path / "own", tmp_path / "server" if is_resumed else None
    async with (hub := ParameterServer()).serve(port=port):
        await fit(ParameterServerHook(hub), max_steps=1)
        await fit(remote(port), Checkpointer(own), max_steps=2)
    async with ParameterServer().serve(port=port, checkpoint=servers):
        await fit(remote(port), max_steps=1)
    async with (hub := ParameterServer()).serve(port=port, checkpoint=servers):
        await fit(ParameterServerHook(hub), max_steps=1)
        (outcome,) = await asyncio.gather(
            fit(remote(port), resume_from=own), return_exceptions=True
        )
    assert isinstance(outcome, StateError) if is_resumed else outcome.model.w == -36
