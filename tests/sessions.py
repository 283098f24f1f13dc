"""A run of the fault campaign, what was asked of it, and the checks of the eight guarantees.

The oracle is an undisturbed run of the same seed, which nothing validates, copies or saves. It is
given the rates that the updates reported.
"""

import asyncio
import os
import signal
from contextlib import AsyncExitStack

import helpers
import torch
import torch.nn.functional as F
from helpers import Boom, checkpoints_in, turns
from scenarios import BATCHES, BLAMED, HALVES, PREFETCH, SAVE_EVERY, STEPS, TALLIES, X, decay
from torch import nn

from asynctrain import (
    PostUpdate,
    PreUpdate,
    Revised,
    StateError,
    StepEnded,
    ValidationEnded,
    follow,
    hook,
    load_checkpoint,
)
from asynctrain.testing import Recorder, no_leaks
from asynctrain_plugins import Checkpointer, ParameterServer, WeightAverage


def weights(model):
    return {name: tensor.cpu() for name, tensor in helpers.weights(model).items()}


def assert_same(*two):
    helpers.assert_same(*(weights(each) if isinstance(each, nn.Module) else each for each in two))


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

    inputs, keep = X[:4], 2

    def __init__(self, scenario, folder):
        self.scenario, self.folder = scenario, folder
        self.model, self.updates = scenario.first_model(), Recorder(PostUpdate)
        self.scores, self.snapshots = Recorder(ValidationEnded), []
        self.calls, self.answers, self.followed, self.saves = [], [], [], []
        self.cancelled, self.interrupted, self.stopped_at = 0, False, None
        self.stack, self.plugins = AsyncExitStack(), [self.updates, self.scores]

    async def begin(self, paused):
        self.host = host_state()
        await self.stack.enter_async_context(no_leaks())
        plugins = [
            Checkpointer(self.folder / "saved", every=SAVE_EVERY, keep=self.keep),
            *self.plugins,
        ]
        address = None
        if self.scenario.sync == "served":
            address = await self.stack.enter_async_context(ParameterServer().serve())
        orchestrator, self.arguments = self.scenario.make(self.folder, self.model, plugins, address)
        opened = asyncio.get_running_loop().create_future()

        async def own():
            options = {"max_steps": STEPS, "paused": paused}
            async with orchestrator.open_run(**self.arguments, **options) as run:
                opened.set_result(run)
                return await run.wait()

        self.owner, self.is_paused = asyncio.create_task(own()), paused
        await asyncio.wait([opened, self.owner], return_when=asyncio.FIRST_COMPLETED)
        self.run = opened.result() if opened.done() else await self.owner
        self.follower = await follow(
            self.folder / "saved", model=self.scenario.first_model, every=0.02, device="cpu"
        )
        self.predictors = {lag: self.run.predictor(max_lag=lag) for lag in (0, 3)}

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

    async def predict(self, lag, how):
        run, inputs, device = self.run, self.inputs, self.scenario.device
        oldest, revision = run.step - lag, run.revision
        if how == "predict":
            answer = await run.predict(inputs, max_lag=lag)
        elif how == "call":  # It draws, as sampling does.
            answer = await run.call(
                lambda model: model(inputs.to(device)) + 0 * torch.rand(()), max_lag=lag
            )
        elif how == "policy":
            async with run.policy(max_lag=lag) as policy:
                answer = await policy.predict(inputs)
                assert (await policy.call(id)).step == answer.step == policy.step
        else:
            answer = await self.predictors[lag](inputs)
        self.answers.append(answer)
        assert (answer.step >= oldest and answer.revision >= revision) or run.state == "failed"

    async def ask_the_follower(self):
        if self.follower.checkpoint is not None and self.scenario.device == "cpu":
            self.followed.append(await self.follower.predict(self.inputs))

    async def edit(self):
        """It changes nothing, so the run must still equal the oracle."""
        await self.run.edit(lambda ctx: torch.rand(()))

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
        await self.ask_the_follower()
        await self.follower.aclose()
        assert (steps := [each.step for each in self.followed]) == sorted(steps)
        await self.stack.aclose()  # 1: nothing of the run is left.
        self.check_the_errors(outcome, replies)
        changed = [part for part, now in host_state().items() if now != self.host[part]]
        assert not changed, changed  # 6
        await self.check_the_results()
        for snapshot, as_taken in self.snapshots:  # 8: training has not changed it.
            assert_same(snapshot.model, as_taken)
        assert_same(self.model, self.final)  # 1: the weights have not moved since.
        assert all(tensor.isfinite().all() for tensor in self.final.values())

    async def check_the_results(self):
        self.check_the_steps()
        if self.scenario.repeats and self.steps:
            await self.check_the_arithmetic()

    def is_complete(self):
        return (self.result.reason, self.steps) == ("finished", STEPS)

    def check_the_errors(self, outcome, replies):
        """2: the original error arrives, names its part, and wakes every waiter."""
        fault, fired = self.scenario.fault, (self.folder / "fired").exists()
        if self.failed:
            if not (
                fired and type(self.result) is (FileExistsError if fault == "writer" else Boom)
            ):
                raise self.result
            is_a_play = fault == "source" and "rollouts" in self.scenario.source
            assert ("the play" if is_a_play else BLAMED[fault]) in "".join(self.result.__notes__), (
                self.result.__notes__
            )
        elif not (self.cancelled or self.interrupted):
            # These are made ahead, so an error may be at a batch that the run never needed.
            made_ahead = ("partitions", "stale rollouts")
            is_read_ahead = fault == "source" and self.scenario.source in made_ahead
            assert is_read_ahead or not fired
            assert self.is_complete()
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
        states, shown = {0: [weights(self.scenario.first_model())]}, {}

        @hook(PreUpdate)
        def set_the_rates(event, ctx):
            for name in ctx.optimizers:
                ctx.set_learning_rate(rates[event.step], optimizer=name)

        @hook(StepEnded)
        def look(event, ctx):
            states[event.step] = [weights(ctx.model) | shown]

        class Watched(WeightAverage):
            @hook(PostUpdate, replica=0)
            def note(self, event, ctx):
                shown.update({n: t.cpu().clone() for n, t in self.shown_weights(ctx).items()})

        orchestrator, arguments = self.scenario.make(plugins=[set_the_rates, look], average=Watched)
        undisturbed = await orchestrator.fit(**arguments, max_steps=self.steps)
        oracle = undisturbed.model
        # A source's error may cut the last update short, even if a stop comes before it is raised.
        may_be_short = self.scenario.fault == "source" and (self.folder / "fired").exists()
        if not (self.failed or may_be_short) and self.cancelled < 2:
            assert_same(self.final, oracle)  # 4, and 8: looking has not changed what was trained.
        if (self.scenario.sync, self.scenario.source) == ("none", "list") and not shown:
            assert_same(oracle, self.by_hand(rates))  # 3
        is_whole = not self.scenario.is_custom or (not self.failed and self.cancelled < 2)
        states[self.steps] += [weights(oracle), *[self.final] * is_whole]
        is_short = may_be_short and sum(e.weight for e in self.updates.events) < undisturbed.samples
        self.check_what_was_seen(states, short_step=self.steps if is_short else None)
        saved = [each.path for each in await checkpoints_in(self.folder / "saved")]
        for path in self.saves[-1:] + saved[:1]:  # 5
            if may_be_short and f"{self.steps:08d}" in path.name:
                continue
            orchestrator, arguments = self.scenario.make(plugins=[set_the_rates])
            resumed = await orchestrator.fit(**arguments, max_steps=self.steps, resume_from=path)
            assert_same(resumed.model, oracle)

    @torch.no_grad()
    def check_what_was_seen(self, states, short_step):
        """8: each prediction, snapshot and score is that of the oracle's weights at its step.

        The oracle never had the weights of a `short_step`, so that one cannot be compared.
        """

        def models(step):
            for state in states[step]:
                (model := self.scenario.first_model()).load_state_dict(state)
                yield model.eval()

        inputs, batches = X[:4].to(self.scenario.device), self.batches()
        seen = [(answer.step, answer.output) for answer in self.answers + self.followed]
        seen += [(snapshot.step, snapshot.model(inputs)) for snapshot, _ in self.snapshots]
        for step, output in (each for each in seen if each[0] != short_step):
            assert any(torch.equal(output.cpu(), model(inputs).cpu()) for model in models(step))
        for event in (each for each in self.scores.events if each.step != short_step):
            losses = [
                [F.cross_entropy(m(x), y).item() for x, y in batches[:2]]
                for m in models(event.step)
            ]
            assert event.metrics["loss"] in [sum(each) / 2 for each in losses]

    def batches(self):
        return [tuple(part.to(self.scenario.device) for part in batch) for batch in BATCHES]

    def by_hand(self, rates):
        size, batches = self.scenario.accumulate, self.batches()
        groups = [batches[start : start + size] for start in range(0, len(batches), size)]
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


class LiveSession(Session):
    """A run on an Inbox, with edits and restores. Its weights show what they have learned from.

    Sample n lowers weight n, and each edit lowers weight 0 by 1.
    """

    inputs, keep = torch.eye(TALLIES), 10**6

    def __init__(self, scenario, folder):
        super().__init__(scenario, folder)
        self.tickets, self.revisions = {}, Recorder(Revised)
        self.plugins.append(self.revisions)

    async def put(self, are_bad, how):
        for is_bad in are_bad:
            number = len(self.tickets) + 1
            number += TALLIES * is_bad
            self.tickets[number] = ticket = self.arguments["train"].put_nowait(number)
        if how and not self.is_paused:
            await asyncio.gather(getattr(ticket, how)(), return_exceptions=True)

    async def advance(self, steps):
        for _ in range(steps):
            await self.call("awaited", lambda: self.put([False], "trained"))

    async def edit(self):
        await self.run.edit(lambda ctx: ctx.model.weight.data[0, 0].sub_(1))

    async def restore(self):
        if not self.saves:
            await self.save()
        await self.run.restore(self.saves[0])

    async def end(self):
        self.arguments["train"].close()
        await super().end()

    def is_complete(self):
        return self.result.reason == "finished"

    async def check_the_results(self):
        ends = {}
        for number, ticket in self.tickets.items():
            waits = [asyncio.create_task(ticket.trained()), asyncio.create_task(ticket.saved())]
            await turns(5)
            assert all(each.done() for each in waits), "a ticket was left open"
            ends[number] = [each.exception() or each.result() for each in waits]
        trained = {number: step for number, (step, _) in ends.items() if type(step) is int}
        restores = [e.step for e in self.revisions.of(Revised, replica=0) if e.restored]
        is_calm = not self.failed and self.cancelled < 2
        for number, (step, path) in ends.items():
            if number not in trained:
                assert not is_calm or isinstance(
                    step, (StateError, IndexError)[: 1 + (number > TALLIES)]
                )
                assert not is_calm or number > TALLIES or "ended before" in str(step)
            elif isinstance(path, BaseException):
                assert not is_calm or (restores and "restore has undone" in str(path))
            elif self.scenario.is_exact:
                # A second save of the same step and revision replaces the first.
                alike = sorted(path.parent.glob(f"{path.stem}*"))
                assert number in learned(load(next(each for each in alike if each >= path)))[1]
        assert not any(number > TALLIES for number in trained)
        if not (is_calm and self.scenario.is_exact):
            return

        def expected(step, revision):
            (edits, samples), since = (0, set()), 0
            for event in self.revisions.of(Revised, replica=0)[:revision]:
                edits += 1
                if event.restored:
                    (edits, samples), since = learned(load(self.saves[0])), event.step
            return edits, samples | {n for n, at in trained.items() if since < at <= step}

        for answer in self.answers:
            assert learned(answer.output) == expected(answer.step, answer.revision)
        for snapshot, _ in self.snapshots:
            assert learned(snapshot.model.weight) == expected(snapshot.step, snapshot.revision)
        assert learned(self.model.weight) == expected(self.steps, self.run.revision)


def load(path):
    load_checkpoint(path, model := nn.utils.skip_init(nn.Linear, TALLIES, 1, bias=False))
    return model.weight


def learned(tallies):
    """How many edits, and which samples, those weights have seen."""
    edits, *rest = tallies.flatten().tolist()
    return round(-edits), {number for number, value in enumerate(rest, 1) if value < -1e-4}
