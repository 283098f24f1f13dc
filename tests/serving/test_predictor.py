"""Calls that share a forward pass."""

import asyncio
import math
import random
from typing import NamedTuple

import numpy as np
import pytest
import torch
from helpers import Boom, forever, scalar_recipe, stream, turns, values
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from asynctrain import Orchestrator, Overloaded
from asynctrain.testing import Gate

ONE = torch.ones(1)


def serving(function, **options):
    """A paused run whose model, in eval mode, is `function(w, *inputs)`."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(torch.zeros(()))

        def forward(self, *args, **kwargs):
            return self.w * args[0] if self.training else function(self.w, *args, **kwargs)

    orchestrator = Orchestrator(scalar_recipe(model=Model), **options)
    return orchestrator.open_run(values(1), max_steps=10**9, paused=True)


def fussy(w, x):
    if (x < 0).any():
        raise Boom(x.min().item())
    return {"shifted": x + w, "sum": x.flatten(1).sum(1)}


@pytest.mark.parametrize(
    ("isolation", "seed"), [*(("thread", seed) for seed in range(8)), ("process", 0)]
)
async def test_each_caller_gets_what_it_would_have_got_alone(isolation, seed):
    draw = random.Random(seed)
    lag = draw.choice([0, 3, 50])

    async def caller(number):
        await asyncio.sleep(draw.choice([0, 0, 0.001, 0.02]) * draw.random())
        is_bad = draw.random() < 0.1
        x = torch.full(
            (draw.choice([0, 1, 1, 2, 9]) + is_bad, draw.choice([2, 3])), number * (-1.0) ** is_bad
        )
        oldest, call = run.step - lag, asyncio.ensure_future(predictor(x))
        if draw.random() < 0.15:
            await turns(draw.randrange(4))
            call.cancel()
            await asyncio.gather(call, return_exceptions=True)
        elif is_bad:
            with pytest.raises(Boom, match=f"-{number}"):
                await call
        else:
            answer = await call
            torch.testing.assert_close(answer.output, fussy(-answer.step, x), rtol=0, atol=0)
            assert answer.step >= oldest

    async with serving(fussy, isolation=isolation) as run:
        options = {"max_batch": draw.choice([1, 8, 64]), "max_wait": draw.choice([0, 0.003])}
        predictor = run.predictor(max_lag=lag, **options)
        await run.resume()
        await asyncio.gather(*map(caller, range(1, 201)))


async def test_waiting_calls_share_a_pass_of_at_most_max_batch_rows():
    shapes = []
    async with serving(lambda w, x: shapes.append(tuple(x.shape)) or x) as run:
        inputs = [torch.zeros(shape) for shape in [(2, 1), (1, 5), (2, 1), (1, 1), (9, 1), (1, 5)]]
        await asyncio.gather(*map(run.predictor(max_batch=4), inputs))
    # Two callers are tried alone, and then in the other order.
    checked = [(4, 1), (2, 1), (2, 1), (4, 1), (2, 5), (1, 5), (1, 5), (2, 5)]
    assert shapes == [*checked, (1, 1), (9, 1)]


@pytest.mark.parametrize(
    "first", [[1, 1e12], [1, math.nan, 1], [math.nan, math.nan], [math.nan, 1, 1]], ids=str
)
async def test_extreme_values_do_not_hide_that_a_model_mixes_rows(first):
    async with serving(lambda w, x: x.cumsum(0)) as run:
        predictor = run.predictor()
        for numbers in (first, [1, 2], [1, 1]):
            answers = await asyncio.gather(*(predictor(ONE * each) for each in numbers))
            got = torch.cat([each.output for each in answers])
            torch.testing.assert_close(got, torch.tensor(numbers).float(), equal_nan=True)


async def test_outputs_with_masked_entries_still_share_passes():
    sizes, row = [], torch.tensor([[1, -math.inf]])
    async with serving(lambda w, x: sizes.append(len(x)) or x) as run:
        await asyncio.gather(*map(run.predictor(), [row] * 8))
    assert sizes == [8, 1, 1, 2]


async def test_a_call_waits_for_others_until_the_batch_is_full():
    sizes = []
    async with serving(lambda w, x: sizes.append(len(x)) or x) as run:
        predictor = run.predictor(max_batch=2, max_wait=60)
        first = asyncio.create_task(predictor(ONE))
        await turns()
        await asyncio.gather(first, predictor(ONE))
        await run.predictor(max_wait=0.01)(ONE)
        cancelled = asyncio.create_task(predictor(ONE))
        await turns()
        cancelled.cancel()
        await turns()
    assert sizes == [2, 1, 1, 2, 1]


class Output(NamedTuple):
    scores: torch.Tensor
    names: list
    extra: None


async def test_any_nest_is_joined_and_split():
    passes = []

    def nested(w, x, pair, scale, mask=None):
        passes.append(len(x))
        return Output(scale * (x + pair[0] + pair[1]), [str(int(row)) for row in x], None)

    def inputs(value, scale):
        x = torch.full((value,), float(value))
        return {"x": x, "pair": (x.numpy(), x), "scale": scale, "mask": None}

    async with serving(nested) as run:
        answers = await asyncio.gather(
            *map(run.predictor(), [inputs(1, 1), inputs(2, 1), inputs(1, 10)])
        )
    assert [each.output.scores.tolist() for each in answers] == [[3], [6, 6], [30]]
    assert [each.output.names for each in answers] == [["1"], ["2", "2"], ["1"]]
    assert passes == [3, 1, 2, 3, 1]


async def test_inputs_without_rows_are_served_alone():
    async with serving(lambda w, x, *more: x) as run:
        inputs = [
            "text",
            (["a"],),
            torch.tensor(1.0),
            (torch.ones(2), torch.ones(3)),
            np.array(["b"]),
        ]
        answers = await asyncio.gather(*map(run.predictor(), inputs * 2))
    assert [str(each.output) for each in answers[5:]] == [
        "text",
        "['a']",
        "tensor(1.)",
        "tensor([1., 1.])",
        "['b']",
    ]


async def test_collate_and_split_join_inputs_of_other_lengths(orchestrate):
    sizes = []

    def collate(inputs):
        sizes.append(len(inputs))
        return pad_sequence(inputs, batch_first=True)

    def split(output, inputs):
        return [row[: len(own)] for row, own in zip(output, inputs, strict=True)]

    async with orchestrate().open_run(stream(values(1), forever)) as run:
        await run.wait_for_step(1)
        predictor = run.predictor(collate=collate, split=split, max_batch=2)
        answers = await asyncio.gather(predictor(torch.ones(2)), predictor(torch.ones(3)))
        assert [each.output.tolist() for each in answers] == [[-1] * 2, [-1] * 3]
        assert sizes == [2, 1, 1, 2]
        with pytest.raises(ValueError, match="one output for each of the 1 input"):
            await run.predictor(split=lambda output: [])(ONE)


@pytest.mark.parametrize("callers", [1, 2, 3])
@pytest.mark.parametrize("field", [torch.zeros(()), torch.zeros(2, 7), 0.5])
async def test_an_output_that_cannot_be_split_names_its_field(callers, field):
    async with serving(lambda w, x: {"logits": x, "state": [field, None]}) as run:
        calls = map(run.predictor(), [ONE] * callers)
        for error in await asyncio.gather(*calls, return_exceptions=True):
            assert "the output['state']" in str(error) and "split=" in str(error)


async def test_a_full_queue_answers_at_once():
    with Gate() as gate:
        async with serving(lambda w, x: gate.hold() or x) as run:
            predictor = run.predictor(max_queue=2)
            calls = [asyncio.create_task(predictor(ONE))]
            await gate.reached()
            calls += [asyncio.create_task(predictor(ONE)) for _ in "ab"]
            await turns()
            with pytest.raises(Overloaded, match="2 calls are waiting"):
                await predictor(ONE)
            calls.pop().cancel()
            await turns()
            calls.append(asyncio.create_task(predictor(ONE)))
            gate.open()
            assert len(await asyncio.gather(*calls)) == 3


@pytest.mark.parametrize(
    "options", [{"max_batch": 0}, {"max_wait": -1}, {"max_lag": -1}, {"max_queue": 0}, {"split": 1}]
)
async def test_wrong_options_are_named(options):
    async with serving(id) as run:
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            run.predictor(**options)


@pytest.mark.parametrize(
    "form", [lambda rows: [{"label": str(n)} for n in rows], lambda rows: tuple(map(str, rows))]
)
async def test_a_sequence_without_tensors_is_divided_by_rows(form):
    async with serving(lambda w, x: form(x.tolist())) as run:
        answers = await asyncio.gather(*map(run.predictor(), torch.arange(3).split(1)))
    assert [each.output for each in answers] == [form([n]) for n in range(3)]


async def test_a_slow_call_does_not_take_the_snapshot_that_is_pinned():
    async with serving(lambda w, x: x) as run:
        (predictor := run.predictor()).pin(await run.snapshot())
        with Gate() as gate:
            call = asyncio.create_task(run.call(lambda model: gate.hold()))
            await gate.reached()
            await predictor(ONE)
        await call
