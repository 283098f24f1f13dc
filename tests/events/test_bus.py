import asyncio
import contextvars
import dataclasses
import threading
from contextlib import asynccontextmanager

import anyio
import pytest
from helpers import Boom, forever, messages, notes, scalar_recipe, server, values

from asynctrain import (
    EpochEnded,
    GradientsReady,
    Latch,
    Orchestrator,
    Plugin,
    PostUpdate,
    PreUpdate,
    RunEnded,
    RunStarted,
    StateError,
    StepEnded,
    hook,
    load_plugin,
    observer,
)
from asynctrain.events.delivery import CAPACITY
from asynctrain.testing import Fail, Gate, Recorder
from asynctrain_plugins import Progress


@dataclasses.dataclass(frozen=True)
class Milestone:
    step: int


def fit(*plugins, steps=4, replicas=1, grace=2, **options):
    orchestrator = Orchestrator(scalar_recipe(), replicas=replicas, plugins=plugins, grace=grace)
    return orchestrator.fit(values(*[1] * steps * replicas), **options)


async def test_the_order_of_a_run_is_the_same_for_hooks_and_observers():
    recorder, hooked = Recorder(), []
    await fit(
        recorder, hook(object)(lambda e, ctx: hooked.append(e)), steps=1, validation=values(1)
    )
    assert hooked == recorder.events
    assert " ".join(type(event).__name__ for event in hooked) == (
        "TrainerStarted RunStarted EpochStarted PreUpdate GradientsReady PostUpdate StepEnded "
        "EpochEnded RunEnding TrainerEnded ValidationEnded RunEnded"
    )
    assert recorder.of(PostUpdate) == [
        PostUpdate(replica=0, step=1, epoch=1, loss=0, weight=1, metrics={}, lr=1, skipped=False)
    ]
    with pytest.raises(dataclasses.FrozenInstanceError):
        hooked[0].step = 9


async def test_hooks_run_in_list_order_each_on_its_proper_thread():
    calls, request = [], contextvars.ContextVar("request")

    def where(label):
        calls.append(
            (label, threading.current_thread().name.partition("-replica")[2], request.get())
        )

    class Both(Plugin):
        @hook(PostUpdate)
        async def z_first(self, event, ctx):
            where("async")
            await ctx.run_sync(where, "run_sync")

        @hook(PostUpdate)
        def a_second(self, event, ctx):
            where("plain")

    request.set("mine")
    await fit(hook(PostUpdate)(lambda e, ctx: where("function")), Both(), steps=1)
    assert calls == [
        ("function", "-0", "mine"),
        ("async", "", "mine"),
        ("run_sync", "-0", "mine"),
        ("plain", "-0", "mine"),
    ]


async def test_updates_are_offloaded_in_bursts(monkeypatch):
    from asynctrain.runtime.executor import Executor

    hops = []
    for name in ("run", "wait_for"):  # To a thread, and from one to the loop.
        hop = getattr(Executor, name)
        monkeypatch.setattr(Executor, name, lambda *job, hop=hop: hops.append(1) or hop(*job))
    counts = []
    for steps in (5, 500):
        hops.clear()
        await fit(hook(PostUpdate)(lambda event, ctx: None), Recorder(), steps=steps)
        counts.append(len(hops))
    assert 0 < counts[1] <= counts[0] + 2

    async def on_the_loop(event, ctx):
        pass

    hops.clear()
    await fit(hook(PostUpdate)(on_the_loop), steps=500)
    assert len(hops) > 500


@pytest.mark.parametrize("decorator", [hook, observer])
async def test_every_and_replica_filter(decorator):
    class Sometimes(Plugin):
        interval = 3

        def __init__(self):
            self.seen = []

        @decorator(PostUpdate, every=lambda self: self.interval, replica=1)
        @decorator(StepEnded, every=4)
        @decorator(EpochEnded, every=2)
        @decorator(PreUpdate, every=lambda self: None)
        async def note(self, event, ctx):
            self.seen.append((type(event), event.step))

    plugin = Sometimes()
    await fit(server(), plugin, steps=2, replicas=2, epochs=3)
    assert plugin.seen == [(PostUpdate, 3), (StepEnded, 4), (EpochEnded, 4), (PostUpdate, 6)]


async def test_an_override_inherits_its_hook():
    class Base(Plugin):
        @hook(RunEnded)
        def end(self, event, ctx):
            self.by = ["base"]

    class Derived(Base):
        def end(self, event, ctx):
            super().end(event, ctx)
            self.by.append("derived")

    await fit(plugin := Derived())
    assert plugin.by == ["base", "derived"]


async def test_a_replica_hook_sees_the_live_parts_and_a_state_of_its_own():
    seen = {}

    @hook(GradientsReady)
    def look(event, ctx):
        ctx.state["calls"] = ctx.state.get("calls", 0) + 1
        assert ctx.optimizer.param_groups[0]["params"] == [ctx.model.w] and ctx.scheduler is None
        seen[ctx.replica] = (ctx.state["calls"], len(ctx.batches), ctx.all_gather(ctx.replica * 10))

    await fit(server(), look, replicas=2, accumulate=2)
    assert seen == {0: (2, 2, [0, 10]), 1: (2, 2, [0, 10])}


async def test_a_run_wide_hook_sees_the_step_of_every_replica():
    seen = []
    await fit(server(), hook(StepEnded, every=2)(lambda e, ctx: seen.append(ctx.steps)), replicas=2)
    assert seen == [(2, 2), (4, 4)]
    await fit(observer(EpochEnded)(lambda e, ctx: seen.append(ctx)))
    with pytest.raises(StateError, match="@hook in place of @observer"):
        _ = seen[-1].steps


async def gather_on_the_loop(event, ctx):
    ctx.all_gather(1)


@pytest.mark.parametrize(
    ("plugin", "advice"),
    [
        (hook(EpochEnded)(lambda e, ctx: ctx.optimizer), "replica's event"),
        (hook(PostUpdate)(lambda e, ctx: ctx.skip_update()), "no update left"),
        (hook(PostUpdate)(gather_on_the_loop), "plain `def`"),
        (hook(PreUpdate, replica=1)(lambda e, ctx: ctx.all_gather(1)), "every replica must"),
        (hook(PostUpdate)(lambda e, ctx: ctx.publish(e)), "a type of your own"),
        (hook(PostUpdate)(lambda e, ctx: forever()), "returned a coroutine"),
    ],
)
async def test_a_context_that_is_misused_says_so(plugin, advice):
    with pytest.raises((StateError, TypeError), match=advice):
        await fit(server(), plugin, replicas=2)


async def test_own_events_reach_observers_and_hooks_before_the_next_update():
    order, recorder = [], Recorder(Milestone)
    publish = hook(PostUpdate, every=2)(lambda event, ctx: ctx.publish(Milestone(event.step)))
    await fit(publish, recorder, hook(PreUpdate, Milestone)(lambda e, ctx: order.append(e)))
    assert recorder.events == [Milestone(2), Milestone(4)]
    assert [type(e) for e in order] == [PreUpdate, PreUpdate, Milestone] * 2
    with pytest.raises(Boom):
        await fit(publish, Fail(Milestone, Boom(), step=4))


async def test_events_published_at_either_end_of_a_run_arrive():
    class Announcer(Plugin):
        @asynccontextmanager
        async def lifespan(self, ctx):
            ctx.publish(Milestone(0))
            yield

        @observer(RunEnded)
        async def last_word(self, event, ctx):
            await ctx.run_sync(ctx.publish, Milestone(event.step))

    await fit(Announcer(), recorder := Recorder(Milestone))
    assert recorder.events == [Milestone(0), Milestone(4)]


async def test_a_new_subscriber_does_not_upset_replicas_that_gather():
    gate, meet = Gate(PostUpdate, replica=1), hook(GradientsReady)(lambda e, ctx: ctx.all_gather(0))
    passed = Latch(3)
    count = hook(GradientsReady)(lambda event, ctx: passed.count_down())
    orchestrator = Orchestrator(scalar_recipe(), replicas=2, plugins=[server(9), count, meet, gate])
    async with orchestrator.open_run(values(*[1] * 8)) as run:
        await passed.wait()
        events = run.events(PreUpdate)
        gate.open()
        assert len([event async for event in events]) == 5


async def test_a_hook_that_passes_its_timeout_fails_the_run():
    @hook(PostUpdate, timeout=0.01)
    async def slow(event, ctx):
        try:
            await forever()
        finally:
            await asyncio.sleep(0)
            cleaned.count_down()

    cleaned = Latch()
    with pytest.raises(TimeoutError, match=r"the hook slow did not return within 0\.01 s"):
        await fit(slow)
    assert cleaned.is_open


async def test_a_hook_that_awaits_something_cancelled_fails_the_run():
    @hook(PostUpdate)
    async def careless(event, ctx):
        future = asyncio.Future()
        future.cancel()
        await future

    with pytest.raises(RuntimeError, match="was cancelled") as caught:
        await fit(careless)
    assert "careless" in notes(caught)


async def test_observers_that_raise_or_never_return_are_reported_and_contained(logs):
    class Mixed(Plugin):
        ended = False

        @observer(PostUpdate)
        def raises(self, event, ctx):
            raise Boom

        @observer(PostUpdate)
        async def hangs(self, event, ctx):
            await forever()

        @observer(RunEnded)
        async def end(self, event, ctx):
            self.ended = True

    recorder, mixed = Recorder(PostUpdate), Mixed()
    assert (await fit(mixed, recorder, grace=0.3)).reason == "finished"
    assert len(recorder.events) == 4 and mixed.ended
    assert messages(logs) == ["the observer Mixed.hangs did not return, and was abandoned"]
    assert messages(logs, "error") == [
        "the observer Mixed.raises raised; training goes on",
        "the observer Mixed.raises raised 4 times in all",
    ]


async def test_a_plain_observer_that_never_returns_is_abandoned(logs):
    threads = []
    with Gate() as gate:

        @observer(PostUpdate)
        def stuck(event, ctx):
            threads.append(threading.current_thread())
            gate.hold()

        assert (await fit(stuck, grace=0.3)).steps == 4
    threads[0].join()
    assert len(threads) == 1
    assert messages(logs) == ["the observer stuck did not return, and was abandoned"]


async def test_an_observer_that_falls_behind_loses_update_events_first_and_counts_them(logs):
    seen, ended = [], Latch()

    @observer(PreUpdate, PostUpdate, EpochEnded)
    async def slow(event, ctx):
        await ended.wait()
        seen.append(event)

    await fit(slow, hook(RunEnded)(lambda e, ctx: ended.count_down()), steps=300, epochs=10)
    assert [event.epoch for event in seen if isinstance(event, EpochEnded)] == list(range(1, 11))
    assert [event.step for event in seen] == sorted(event.step for event in seen)
    (lost,) = (entry["lost"] for entry in logs if "lost" in entry)
    assert len(seen) + lost == 6010 and lost > 0


async def test_training_waits_for_a_lossless_observer():
    seen, released = [], Latch()

    @observer(PreUpdate, GradientsReady, PostUpdate, lossless=True)
    async def slow(event, ctx):
        await released.wait()
        seen.append(event)

    orchestrator = Orchestrator(scalar_recipe(), plugins=[slow])
    async with orchestrator.open_run(values(*[1] * 2500)) as run:
        await run.wait_for_step(CAPACITY // 3)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(run.wait_for_step(2000), 0.5)
        released.count_down()
        await run.wait()
    assert len(seen) == 7500


class Resource(Plugin):
    def __init__(self, name, log):
        self.name, self.log = name, log

    @asynccontextmanager
    async def lifespan(self, ctx):
        self.log.append(f"enter {self.name}")
        try:
            yield
        finally:
            await asyncio.sleep(0)
            self.log.append(f"exit {self.name}")

    @observer(RunEnded)
    async def end(self, event, ctx):
        self.log.append(event.reason)


@pytest.mark.parametrize("ending", ["finished", "stopped", "failed", "cancelled"])
async def test_lifespans_are_exited_in_reverse_after_the_last_event(ending):
    log = []
    cause = {
        "finished": Plugin(),
        "stopped": hook(PostUpdate)(lambda event, ctx: ctx.stop()),
        "failed": Fail(PostUpdate, Boom()),
        "cancelled": hook(PostUpdate)(lambda event, ctx: loop.call_soon_threadsafe(task.cancel)),
    }[ending]
    loop, steps = asyncio.get_running_loop(), 4 if ending == "finished" else 10**9
    task = asyncio.create_task(fit(Resource("a", log), Resource("b", log), cause, max_steps=steps))
    await asyncio.gather(task, return_exceptions=True)
    reason = ending.replace("cancelled", "stopped")
    assert log == ["enter a", "enter b", reason, reason, "exit b", "exit a"]


async def test_a_crash_in_a_lifespans_task_group_fails_the_run_with_that_error():
    class Background(Plugin):
        started = Latch()

        @asynccontextmanager
        async def lifespan(self, ctx):
            async with anyio.create_task_group() as group:
                group.start_soon(self.crash)
                yield

        async def crash(self):
            await self.started.wait()
            raise Boom

    start = hook(RunStarted)(lambda event, ctx: Background.started.count_down())
    with pytest.raises(Boom) as caught:
        await fit(Background(), start, max_steps=10**9)
    assert "lifespan of Background" in notes(caught)


async def test_an_instance_serves_one_run_at_a_time_and_a_factory_many():
    plugin, made = Plugin(), []
    async with Orchestrator(scalar_recipe(), plugins=[plugin]).open_run(values(1), paused=True):
        with pytest.raises(StateError, match="in a live run"):
            await fit(plugin)
    await fit(plugin)
    orchestrator = Orchestrator(scalar_recipe(), plugins=[lambda: made.append(1) or Plugin()])
    await asyncio.gather(orchestrator.fit(values(1)), orchestrator.fit(values(1)))
    assert len(made) == 2


async def test_a_plugin_is_found_by_its_entry_point(capsys):
    assert await asyncio.to_thread(load_plugin, "progress") is Progress
    await fit("progress")
    assert "finished at step 4" in capsys.readouterr().err
