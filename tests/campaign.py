"""A state machine that steers a run as it fails, and then checks the eight guarantees.

The oracle is an undisturbed run of the same seed, which nothing validates, copies or saves. It is
given the rates that the updates reported.
"""

import asyncio
import faulthandler
import gc
import os
import shutil
import signal
import tempfile
import threading
import weakref
from contextlib import AsyncExitStack, chdir
from pathlib import Path

import hypothesis
import torch
import torch.nn.functional as F
from helpers import Boom, assert_same, weights
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from scenarios import BATCHES, BLAMED, HALVES, PREFETCH, SAVE_EVERY, STEPS, X, decay, scenarios

from asynctrain import (
    PostUpdate,
    PreUpdate,
    StateError,
    StepEnded,
    ValidationEnded,
    hook,
    list_checkpoints,
)
from asynctrain.testing import Recorder, no_leaks
from asynctrain_plugins import Checkpointer

PATIENCE = 90
WAYS = st.sampled_from(["awaited", "left running", "cancelled"])


def host_state():
    return {
        "handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "generator": torch.get_rng_state().tolist(),
        "environment": dict(os.environ),
        "threads": torch.get_num_threads(),
        "files": os.listdir(),
    }


class Session:
    """One run and what was asked of it. All of it happens on the loop."""

    def __init__(self, scenario, folder):
        self.scenario, self.folder = scenario, folder
        self.model, self.updates = scenario.first_model(), Recorder(PostUpdate)
        self.scores, self.snapshots = Recorder(ValidationEnded), []
        self.calls, self.answers, self.saves = [], [], []
        self.cancelled, self.interrupted, self.stopped_at = 0, False, None
        self.stack = AsyncExitStack()

    async def begin(self, paused):
        self.host = host_state()
        await self.stack.enter_async_context(no_leaks())
        plugins = [Checkpointer(self.folder / "saved", every=SAVE_EVERY), self.updates, self.scores]
        orchestrator, self.arguments = self.scenario.make(self.folder, self.model, plugins)
        opened = asyncio.get_running_loop().create_future()

        async def own():
            options = {"max_steps": STEPS, "paused": paused}
            async with orchestrator.open_run(**self.arguments, **options) as run:
                opened.set_result(run)
                return await run.wait()

        self.owner, self.is_paused = asyncio.create_task(own()), paused
        await asyncio.wait([opened, self.owner], return_when=asyncio.FIRST_COMPLETED)
        self.run = opened.result() if opened.done() else await self.owner

    async def call(self, way, control):
        self.calls.append(task := asyncio.create_task(control()))
        await (asyncio.wait([task]) if way == "awaited" else asyncio.sleep(0))
        if way == "cancelled":
            task.cancel()

    async def advance(self, steps):
        if not self.is_paused:
            await self.call("awaited", lambda: self.run.wait_for_step(self.run.step + steps))

    async def pause(self):
        self.is_paused = True
        await self.run.pause()
        if self.run.state == "paused":
            step = self.run.step
            assert (await self.run.snapshot()).step == step or not self.is_paused

    async def resume(self):
        self.is_paused = False
        await self.run.resume()

    async def predict(self, lag):
        oldest = self.run.step - lag
        self.answers.append(answer := await self.run.predict(X[:4], max_lag=lag))
        assert answer.step >= oldest

    async def hold_a_snapshot(self):
        snapshot = await self.run.snapshot()
        self.snapshots.append((snapshot, weights(snapshot.model)))

    async def save(self):
        self.saves.append(await self.run.save(self.folder / "asked"))

    async def stop(self):
        is_at_rest = self.run.state == "paused" and all(call.done() for call in self.calls)
        if is_at_rest and self.scenario.isolation == "thread":
            self.stopped_at = self.run.step
        self.interrupted = True
        self.run.stop()

    async def cancel(self, times):
        for _ in range(times):
            self.cancelled += self.owner.cancel()
            await asyncio.sleep(0)

    async def end(self):
        await self.call("awaited", self.resume)
        (outcome,) = await asyncio.gather(self.owner, return_exceptions=True)
        self.final, self.steps = weights(self.model), self.run.step
        replies = await asyncio.gather(*self.calls, return_exceptions=True)
        (self.result,) = await asyncio.gather(self.run.wait(), return_exceptions=True)
        self.failed = isinstance(self.result, BaseException)
        await self.stack.aclose()  # 1: nothing of the run is left.
        self.check_the_errors(outcome, replies)
        changed = [part for part, now in host_state().items() if now != self.host[part]]
        assert not changed, changed  # 6
        self.check_the_steps()
        if self.scenario.repeats and self.steps:
            await self.check_the_arithmetic()
        for snapshot, as_taken in self.snapshots:  # 8: training has not changed it.
            assert_same(snapshot.model, as_taken)
        assert_same(self.model, self.final)  # 1: the weights have not moved since.
        assert all(tensor.isfinite().all() for tensor in self.final.values())

    def check_the_errors(self, outcome, replies):
        """2: the original error arrives, names its part, and wakes every waiter."""
        fault, fired = self.scenario.fault, (self.folder / "fired").exists()
        if self.failed:
            if not (
                fired and type(self.result) is (FileExistsError if fault == "writer" else Boom)
            ):
                raise self.result
            assert BLAMED[fault] in "".join(self.result.__notes__), self.result.__notes__
        elif not (self.cancelled or self.interrupted):
            # A window is loaded ahead, so its error may be at a batch that the run never needed.
            is_read_ahead = fault == "source" and self.scenario.source == "partitions"
            assert is_read_ahead or not fired
            assert (self.result.reason, self.steps) == ("finished", STEPS)
        if isinstance(outcome, asyncio.CancelledError):
            assert self.cancelled
        else:
            assert not self.cancelled and (outcome is self.result or not self.failed)
        for reply in replies:
            is_usual = isinstance(reply, StateError | asyncio.CancelledError | None)
            is_the_fault = self.failed and type(reply) is type(self.result)
            if not (is_usual or is_the_fault):
                raise reply

    def check_the_steps(self):
        scenario, events = self.scenario, self.updates.events
        own = [event.step for event in events if event.replica == 0]
        assert own == list(range(1, self.steps + 1))
        assert self.stopped_at in (None, self.steps)
        if not self.failed and self.cancelled < 2:  # 3: each batch that was begun is counted.
            assert self.result.samples == sum(event.weight for event in events)
            assert not scenario.repeats or len(events) == scenario.replicas * self.steps
            if scenario.source == "stream":  # 7: reading ahead is bounded, and loses nothing.
                left = len(self.result.unconsumed)
                assert self.arguments["train"].place == self.result.samples / 8 + left
                assert left <= PREFETCH + scenario.replicas * scenario.accumulate + 1

    async def check_the_arithmetic(self):
        rates = {event.step: event.lr for event in self.updates.of(PostUpdate, replica=0)}
        assert all(rates.get(event.step, event.lr) == event.lr for event in self.updates.events)
        states = {0: [weights(self.scenario.first_model())]}

        @hook(PreUpdate)
        def follow(event, ctx):
            for name in ctx.optimizers:
                ctx.set_learning_rate(rates[event.step], optimizer=name)

        @hook(StepEnded)
        def look(event, ctx):
            states[event.step] = [weights(ctx.model)]

        orchestrator, arguments = self.scenario.make(plugins=[follow, look])
        oracle = (await orchestrator.fit(**arguments, max_steps=self.steps)).model
        if not self.failed and self.cancelled < 2:
            assert_same(self.final, oracle)  # 4, and 8: looking has not changed what was trained.
        if (self.scenario.sync, self.scenario.source) == ("none", "list"):
            assert_same(oracle, self.by_hand(rates))  # 3
        is_whole = not self.scenario.is_custom or (not self.failed and self.cancelled < 2)
        states[self.steps] += [weights(oracle), *[self.final] * is_whole]
        self.check_what_was_seen(states)
        saved = [each.path for each in list_checkpoints(self.folder / "saved")]
        for path in self.saves[-1:] + saved[:1]:  # 5
            orchestrator, arguments = self.scenario.make(plugins=[follow])
            resumed = await orchestrator.fit(**arguments, max_steps=self.steps, resume_from=path)
            assert_same(resumed.model, oracle)

    @torch.no_grad()
    def check_what_was_seen(self, states):
        """8: each prediction, snapshot and score is that of the oracle's weights at its step."""

        def models(step):
            for state in states[step]:
                (model := self.scenario.first_model()).load_state_dict(state)
                yield model.eval()

        seen = [(answer.step, answer.output) for answer in self.answers]
        seen += [(snapshot.step, snapshot.model(X[:4])) for snapshot, _ in self.snapshots]
        for step, output in seen:
            assert any(torch.equal(output, model(X[:4])) for model in models(step))
        for event in self.scores.events:
            losses = [
                [F.cross_entropy(m(x), y).item() for x, y in BATCHES[:2]]
                for m in models(event.step)
            ]
            assert event.metrics["loss"] in [sum(each) / 2 for each in losses]

    def by_hand(self, rates):
        size = self.scenario.accumulate
        groups = [BATCHES[start : start + size] for start in range(0, len(BATCHES), size)]
        model = self.scenario.first_model()
        optimizers = [torch.optim.Adam(model.parameters())]
        if self.scenario.is_custom:
            optimizers = [make(model) for make in HALVES.values()]
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            for step, rate in rates.items():
                for optimizer in optimizers[: 1 + step % 2]:
                    optimizer.param_groups[0]["lr"] = rate
                    optimizer.zero_grad()
                    for x, y in (group := groups[(step - 1) % len(groups)]):
                        (F.cross_entropy(model(x), y) / len(group)).backward()
                    optimizer.step()
                if self.scenario.is_custom:
                    decay(model)
        return model


def run_campaign(make_loop, isolation, sequences, seed=None):
    """Returns how many sequences were run. Without a `seed`, they are always the same ones."""
    loop, checked, complaints = make_loop(), [], []
    loop.set_exception_handler(lambda loop, context: complaints.append(context))

    def on_the_loop(coroutine):
        try:
            return asyncio.run_coroutine_threadsafe(coroutine, loop).result(PATIENCE)
        except TimeoutError:
            faulthandler.dump_traceback()
            for task in asyncio.all_tasks(loop):
                task.print_stack()
            raise AssertionError("it hangs") from None

    class Campaign(RuleBasedStateMachine):
        session = None

        @initialize(scenario=scenarios(isolation), paused=st.booleans())
        def begin(self, scenario, paused):
            session = Session(scenario, Path(tempfile.mkdtemp()))
            on_the_loop(session.begin(paused))
            self.session = session

        @rule(steps=st.integers(1, 5), resume=st.booleans())
        def advance(self, steps, resume):
            if resume:
                self.resume()
            on_the_loop(self.session.advance(steps))

        @rule(way=WAYS)
        def pause(self, way):
            on_the_loop(self.session.call(way, self.session.pause))

        @rule()
        def resume(self):
            on_the_loop(self.session.call("awaited", self.session.resume))

        @rule(way=WAYS, lag=st.sampled_from([0, 3]))
        def predict(self, way, lag):
            on_the_loop(self.session.call(way, lambda: self.session.predict(lag)))

        @rule(way=WAYS)
        def snapshot(self, way):
            on_the_loop(self.session.call(way, self.session.hold_a_snapshot))

        @rule(way=WAYS)
        def save(self, way):
            on_the_loop(self.session.call(way, self.session.save))

        @rule(way=WAYS, lr=st.sampled_from([0.001, 0.03]))
        def set_the_rate(self, way, lr):
            on_the_loop(self.session.call(way, lambda: self.session.run.set_learning_rate(lr)))

        @rule(steps=st.integers(0, 6), cancellations=st.integers(0, 3))
        def stop_or_cancel(self, steps, cancellations):
            session = self.session
            on_the_loop(session.advance(steps))
            on_the_loop(session.cancel(cancellations) if cancellations else session.stop())

        def teardown(self):
            if (session := self.session) is not None:
                try:
                    on_the_loop(session.end())
                finally:
                    shutil.rmtree(session.folder)
                model, self.session = weakref.ref(session.model), None
                del session
                on_the_loop(asyncio.sleep(0))
                gc.collect()
                assert model() is None, "something holds on to the run"  # 7
                assert not complaints
                checked.append(True)

    options = settings(
        max_examples=sequences,
        stateful_step_count=10,
        derandomize=seed is None,
        phases=[Phase.generate],  # Threads do not repeat themselves, so shrinking would not work.
        suppress_health_check=list(HealthCheck),
        deadline=None,
        database=None,
    )
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # The hand-written loop has to round as the replicas do.
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    torch.optim.Adam([torch.zeros(1)])  # Its imports set environment variables.
    gc.freeze()  # Or each sequence's collection would take longer than the sequence.
    try:
        machine = Campaign if seed is None else hypothesis.seed(seed)(Campaign)
        with tempfile.TemporaryDirectory() as empty, chdir(empty):  # Nobody else writes there.
            run_state_machine_as_test(machine, settings=options)
    finally:
        gc.unfreeze()
        torch.set_num_threads(threads)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
    return len(checked)
