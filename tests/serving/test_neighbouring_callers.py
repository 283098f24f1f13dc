"""One caller cannot harm another, and every call ends."""

import asyncio
import os
import signal
import traceback

import numpy as np
import pytest
import torch
from helpers import Boom, forever, messages, scalar_recipe, stream, turns, values
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from asynctrain import (
    Inbox,
    Orchestrator,
    PostUpdate,
    Rollouts,
    RunEnded,
    Validation,
    WorkerError,
    observer,
)
from asynctrain.isolation import host
from asynctrain.serving import predictor as predictors
from asynctrain.testing import Fail, Gate, Recorder, tiny_data, tiny_recipe

ROW = torch.ones(1, 4)


def computing(function):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(torch.zeros(()))

        def forward(self, x):
            return self.w * x if self.training else function(self.w, x)

    return Orchestrator(scalar_recipe(model=Model))


MIXING = {
    "the rows before": lambda w, x: x.cumsum(0),
    "the rows after": lambda w, x: x.flip(0).cumsum(0).flip(0),
    "a mean": lambda w, x: x - x.mean(),
    "positions": lambda w, x: x + torch.arange(len(x))[:, None],
    "an argmax": lambda w, x: {"label": x.cumsum(0).long().tolist()},
    "only once it has been trained": lambda w, x: x + w * x.mean(0),
    "beside a mask": lambda w, x: torch.cat([x.cumsum(0), x, x * 0 - 1e30], 1),
}


@pytest.mark.parametrize("callers", [2, 5])
@pytest.mark.parametrize("how", MIXING)
async def test_a_model_that_mixes_rows_answers_as_predict_would(how, callers, logs):
    inputs = [torch.full((1, 2), number + 1.0) for number in range(callers)]
    async with computing(MIXING[how]).open_run(inbox := Inbox(max_wait=0)) as run:
        predictor = run.predictor(max_lag=0)
        for _ in range(3):
            await asyncio.gather(*map(predictor, inputs[:1] * callers))
            joined = await asyncio.gather(*map(predictor, inputs))
            for x, answer in zip(inputs, joined, strict=True):
                torch.testing.assert_close(answer.output, (await run.predict(x)).output)
            await inbox.put_nowait(1.0).trained()
    (warning,) = messages(logs)
    assert "batch_first=True" in warning


async def test_padding_that_the_model_does_not_mask_reaches_nobody():
    async with computing(lambda w, x: x.mean(1)).open_run(Inbox()) as run:
        predictor = run.predictor(collate=lambda rows: pad_sequence(rows, batch_first=True))
        answers = await asyncio.gather(predictor(torch.ones(1)), predictor(torch.ones(4)))
    assert [each.output.item() for each in answers] == [1, 1]


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
async def test_rounding_is_not_taken_for_mixing(autocast, logs):
    def model():
        layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
        return nn.Sequential(layer, nn.Linear(32, 32), nn.LayerNorm(32))

    async with Orchestrator(tiny_recipe(model=model, autocast=autocast)).open_run(Inbox()) as run:
        predictor = run.predictor()
        for size in range(2, 20):
            await asyncio.gather(*(predictor(torch.randn(1, 5, 32)) for _ in range(size)))
            await run.edit(id)
    assert not messages(logs)


@pytest.mark.parametrize("split", [None, lambda output: list(output.numpy())])
async def test_an_answer_owns_its_memory(split):
    async with computing(lambda w, x: w.expand(len(x), 1)).open_run(Inbox()) as run:
        answers = await asyncio.gather(*map(run.predictor(split=split), [ROW] * 3))
        for answer in (*answers, await run.predict(ROW), await run.call(lambda m: m.w.data)):
            assert getattr(answer.output, "base", None) is None
            assert torch.as_tensor(answer.output).untyped_storage().nbytes() == 4
            assert (answer.output == 0).all()
            answer.output[...] = 7
        assert (await run.predict(ROW)).output == (await run.call(lambda m: m(ROW))).output == 0


CHANGES = {
    "a weight": lambda model: model[0].weight.data.neg_(),
    "a large weight": lambda model: model.large.data.neg_(),
    "by NumPy": lambda model: model[0].weight.detach().numpy().fill(0),
    "a buffer": lambda model: model[1].running_mean.add_(1),
    "the mode": lambda model: model.train(),
    "a layer": lambda model: model.append(nn.Tanh()),
    "a hook": lambda model: model.register_forward_hook(lambda m, x, y: -y),
    "an attribute": lambda model: setattr(model[1], "eps", 9.0),
}


@pytest.mark.parametrize("change", CHANGES)
async def test_what_a_call_changes_nobody_else_sees(change):
    def model():
        (made := tiny_recipe().model()).large = nn.Parameter(torch.ones(2**17))
        return made

    def look(model):
        return model(ROW) + model.large[0]

    def change_and_fail(model):
        CHANGES[change](model)
        raise Boom

    async def play(policy):
        for asker in (run, policy):
            before = (await asker.call(look)).output
            with pytest.raises(Boom):
                await asker.call(change_and_fail)
            assert torch.equal((await asker.call(look)).output, before)
            assert torch.equal((await asker.predict(ROW)).output + 1, before)
        return tiny_data(1)[0]

    orchestrator = Orchestrator(tiny_recipe(model=model))
    async with orchestrator.open_run(Rollouts(play), max_steps=1, paused=True) as run:
        await run.resume()
        assert (await run.wait()).steps == 1


async def test_calls_that_change_nothing_share_a_copy_and_one_that_is_returned_is_given_away():
    async with Orchestrator(tiny_recipe()).open_run(Inbox()) as run:
        first, second = [(await run.call(id)).output for _ in "ab"]
        given = (await run.call(lambda model: model)).output
        assert first == second == id(given) != (await run.call(id)).output


async def test_an_idle_run_serves_its_last_step(monkeypatch):
    async with Orchestrator(scalar_recipe()).open_run(inbox := Inbox(max_wait=0)) as run:
        await (predictor := run.predictor())(ROW)
        await inbox.put_nowait(1.0).trained()
        monkeypatch.setattr("asynctrain.serving.server._IDLE", np.inf)
        assert (await predictor(ROW)).step == 0
        monkeypatch.setattr("asynctrain.serving.server._IDLE", 0)
        assert (await predictor(ROW)).step == 1


async def test_calls_wait_for_each_other_only_while_more_keep_coming(monkeypatch):
    async with computing(lambda w, x: sizes.append(len(x)) or x).open_run(Inbox()) as run:
        predictor, sizes = run.predictor(max_batch=2), []
        for name in ("_HOLD", "_SILENCE", "_PERIOD"):
            monkeypatch.setattr(predictors, name, np.inf)
        predictor._pace.holds = True
        first = asyncio.create_task(predictor(ROW))
        await turns()
        await asyncio.gather(first, predictor(ROW))
        monkeypatch.setattr(predictors, "_SILENCE", 0.001)
        await predictor(ROW)
        assert sizes[0] == 2 and not predictor._pace.holds


@pytest.mark.parametrize("error", [asyncio.CancelledError, SystemExit])
async def test_a_call_that_raises_no_exception_gives_its_caller_one(orchestrate, error):
    def gives_up(model):
        raise error

    async with orchestrate().open_run(Inbox()) as run:
        with pytest.raises(RuntimeError, match=f"raised {error.__name__}"):
            await run.call(gives_up)
        assert (await run.predict(ROW)).step == 0 and run.state == "running"


async def test_a_killed_childs_last_answers_are_still_served(monkeypatch):
    monkeypatch.setattr(host, "_TICK", 0.01)
    orchestrator = Orchestrator(scalar_recipe(), isolation="process")
    async with orchestrator.open_run(stream(values(2), forever)) as run:
        await run.wait_for_step(1)
        child = (await run.call(lambda model: os.getpid())).output
        while run._session._spare is None:
            await asyncio.sleep(0.01)
        os.kill(child, signal.SIGKILL)
        with pytest.raises(WorkerError):
            await run.wait()
        for predict in (run.predict, run.predictor()):
            assert torch.equal((await predict(ROW)).output, -2 * ROW)


@pytest.mark.parametrize("is_cancelled", [pytest.param(False, marks=pytest.mark.fresh_child), True])
async def test_a_frozen_child_is_killed(is_cancelled, monkeypatch):
    async def own():
        orchestrator = Orchestrator(scalar_recipe(), isolation="process", grace=0.05)
        async with orchestrator.open_run(Inbox()) as run:
            monkeypatch.setattr(host, "_CANCELLED" if is_cancelled else "_STOPPED", 0)
            os.kill((await run.call(lambda model: os.getpid())).output, signal.SIGSTOP)
            if is_cancelled:
                asyncio.current_task().cancel()
            await run.predict(ROW)
            await run.wait()

    monkeypatch.setattr(host, "_TICK", 0.02)
    (outcome,) = await asyncio.gather(own(), return_exceptions=True)
    assert isinstance(outcome, asyncio.CancelledError) if is_cancelled else "frozen" in str(outcome)


async def test_a_failures_traceback_does_not_grow_with_its_callers():
    async def depth(call):
        with pytest.raises(Boom) as caught:
            await call()
        return len(list(traceback.walk_tb(caught.value.__traceback__)))

    ticket = (inbox := Inbox(max_wait=0)).put_nowait(1.0)
    async with Orchestrator(scalar_recipe(), plugins=[Fail(PostUpdate, Boom())]).open_run(
        inbox
    ) as run:
        predictor = run.predictor()
        for call in (run.wait, run.pause, run.snapshot, lambda: predictor(ROW), ticket.trained):
            assert len({await depth(call) for _ in range(4)}) == 1


async def test_an_observer_that_is_far_behind_still_hears_of_a_failure():
    @observer(PostUpdate, RunEnded)
    async def slow(event, ctx):
        seen.append(event)
        await asyncio.sleep(0.01)

    seen, plugins = [], [slow, Fail(PostUpdate, Boom(), step=1000)]
    with pytest.raises(Boom):
        await Orchestrator(scalar_recipe(), plugins=plugins, grace=0.3).fit(values(*[0] * 1000))
    assert seen[-1].reason == "failed" and len(seen) < 1000


async def test_a_run_says_that_its_plays_give_nothing(monkeypatch, logs):
    async def play(policy):
        return values(1)[0] if messages(logs) else None

    monkeypatch.setattr("asynctrain.rollouts.source._LONG", 0.05)
    await Orchestrator(scalar_recipe()).fit(Rollouts(play), max_steps=1)
    assert "plays have returned None" in messages(logs)[0]


async def test_a_trace_on_another_thread_fails_no_prediction_and_no_update():
    class Traced(nn.Sequential):
        def forward(self, x):
            gate.hold()
            return super().forward(x)

    orchestrator = Orchestrator(tiny_recipe(), plugins=[Recorder()])
    validation = Validation(tiny_data(1), every=2)
    with Gate() as gate:
        async with orchestrator.open_run(tiny_data(), validation, paused=True) as run:
            trace = asyncio.to_thread(torch.fx.symbolic_trace, Traced(nn.Linear(2, 2)))
            tracing = asyncio.create_task(trace)
            await gate.reached()
            assert (await run.predict(ROW)).output.shape == (1, 3)
            await run.resume()
            assert len((await run.wait()).history) == 4
    assert [node.op for node in (await tracing).graph.nodes][1] == "call_module"


async def test_a_snapshot_has_a_large_table_of_its_own():
    (model := tiny_recipe().model()).words = {str(number): number for number in range(999)}
    model.arrays = dict.fromkeys(range(999), np.zeros(1))
    async with Orchestrator(tiny_recipe(model=model)).open_run(Inbox()) as run:
        copy = (await run.snapshot()).model
    assert copy.words == model.words and copy.words is not model.words
    assert copy.arrays[0] is not model.arrays[0]
