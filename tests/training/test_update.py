"""The arithmetic is a hand-written loop's."""

import math
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import Scalar, assert_same, messages, notes, plain_loop, scalar_recipe, values
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR, StepLR

from asynctrain import (
    Batch,
    EpochEnded,
    GradientsReady,
    Loss,
    NonFiniteError,
    Orchestrator,
    PostUpdate,
    PreUpdate,
    Trainer,
    hook,
    supervised,
)
from asynctrain.testing import Recorder, tiny_data, tiny_recipe


class NoisySGD(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad += torch.randn_like(parameter)
        super().step()


def two_groups(model):
    parameters = list(model.parameters())
    return torch.optim.AdamW([{"params": parameters[2:]}, {"params": parameters[:2], "lr": 0.1}])


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"clip_norm": 0.1, "optimizer": two_groups},
        {"scheduler": lambda optimizer: OneCycleLR(optimizer, 0.1, total_steps=12)},
        {"autocast": torch.bfloat16},
        {"skip_nonfinite": False},
        {"optimizer": lambda model: NoisySGD(model.parameters(), 0.01)},
    ],
    ids=["plain", "clipped", "scheduled", "bf16", "unchecked", "noisy optimizer"],
)
async def test_one_replica_gives_the_very_bits_of_a_plain_loop(changes, accumulate):
    recipe, data = tiny_recipe(**changes), tiny_data(6)
    result = await Orchestrator(recipe, seed=7).fit(data, epochs=2, accumulate=accumulate)
    assert_same(result.model, plain_loop(recipe, data, 7, epochs=2, accumulate=accumulate))
    assert (result.steps, result.samples) == (12 // accumulate, 96)


async def test_float16_follows_grad_scaler_through_its_overflows():
    recipe = tiny_recipe(
        model=lambda: nn.Linear(4, 3),
        loss=lambda model, batch: 8 * F.cross_entropy(model(batch[0]), batch[1]),
        autocast=torch.float16,
    )
    recorder = Recorder(PostUpdate)
    result = await Orchestrator(recipe, seed=1, plugins=[recorder]).fit(tiny_data(12))
    assert {event.skipped for event in recorder.events} == {True, False}
    assert_same(result.model, plain_loop(recipe, tiny_data(12), 1))


async def test_clipping_sees_unscaled_gradients():
    norms = []

    @hook(GradientsReady)
    def look(event, ctx):
        norms.append(ctx.model.w.grad.item())

    recipe = scalar_recipe(autocast=torch.float16, clip_norm=1.0)
    result = await Orchestrator(recipe, plugins=[look]).fit(values(10))
    assert norms == [10.0]
    assert result.model.w.item() == pytest.approx(-1)


async def test_accumulation_weighs_by_tokens():
    async with Trainer(scalar_recipe()) as trainer:
        done = await trainer.feed(torch.tensor([10.0]), torch.zeros(9))
        assert (await trainer.get_model()).w.item() == pytest.approx(-1)
    assert done.weight == 10


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5))
async def test_uneven_batches_equal_one_large_batch(sizes):
    x, y = tiny_data(1, batch_size=sum(sizes))[0]
    recipe = tiny_recipe(
        model=lambda: nn.Linear(4, 3).double(),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 1.0),
    )
    async with Trainer(recipe, seed=0) as parts, Trainer(recipe, seed=0) as whole:
        one = await parts.feed(*zip(x.double().split(sizes), y.split(sizes), strict=True))
        other = await whole.feed((x.double(), y))
        assert_same(await parts.get_model(), await whole.get_model(), 1e-12)
    assert one.loss == pytest.approx(other.loss)
    assert one.metrics == pytest.approx(other.metrics)


async def test_a_fully_masked_batch_adds_nothing():
    real = Batch(torch.tensor([2.0]), torch.tensor([-1.0]))
    masked = Batch(torch.tensor([torch.nan]), torch.ones(1), labels_mask=torch.zeros(1))
    async with Trainer(scalar_recipe(loss=supervised(F.l1_loss))) as trainer:
        both, alone = await trainer.feed(masked, real), await trainer.feed(masked)
        assert (await trainer.get_model()).w.item() == -2
    assert (both.loss, both.weight, both.skipped) == (1, 1, False)
    assert (alone.loss, alone.weight, alone.skipped) == (0, 0, True)


async def test_a_last_short_group_is_a_whole_update():
    result = await Orchestrator(scalar_recipe()).fit(iter(values(1, 1, 1, 1, 1)), accumulate=4)
    assert (result.steps, result.model.w.item()) == (2, -2)


async def test_a_nonfinite_update_advances_the_step_and_nothing_else(logs):
    recorder = Recorder(PostUpdate, EpochEnded)
    recipe = scalar_recipe(scheduler=lambda optimizer: StepLR(optimizer, 1, 0.5))
    result = await Orchestrator(recipe, plugins=[recorder]).fit(values(1, 1, math.inf, 1, 1))
    updates = recorder.of(PostUpdate)
    assert [event.skipped for event in updates] == [False, False, True, False, False]
    assert [event.lr for event in updates] == [1, 0.5, 0.25, 0.25, 0.125]
    assert (result.steps, result.model.w.item()) == (5, -1.875)
    assert recorder.of(EpochEnded)[0].metrics == {"loss": (0 - 1 - 1.5 - 1.75) / 4}
    (warning,) = (entry for entry in logs if entry["log_level"] == "warning")
    assert (warning["replica"], warning["step"]) == (0, 3) and warning["run"]


@pytest.mark.parametrize(
    "loss",
    [lambda m, x: m(x).sum().sqrt(), lambda m, x: m(x).sum() + math.inf],
    ids=["only the gradient", "only the loss"],
)
async def test_either_a_bad_loss_or_a_bad_gradient_skips(loss):
    async with Trainer(scalar_recipe(loss=loss)) as trainer:
        assert (await trainer.feed(torch.ones(1))).skipped


async def test_large_finite_gradients_are_not_mistaken_for_infinite_ones():
    recipe = scalar_recipe(model=lambda: nn.Linear(4, 1, bias=False))
    async with Trainer(recipe) as trainer:
        await trainer.update_model({"weight": torch.zeros(1, 4)})
        assert not (await trainer.feed(torch.full((1, 4), 3e38))).skipped


async def test_a_nan_batch_leaves_no_trace_in_batch_norm():
    good, (x, y) = tiny_data(2)
    async with Trainer(tiny_recipe()) as trainer:
        await trainer.feed(good)
        before = await trainer.get_model()
        assert (await trainer.feed((x * math.nan, y))).skipped
        assert_same(await trainer.get_model(), before)


@pytest.mark.parametrize("place", [0, 1])
async def test_a_fully_masked_batch_leaves_no_trace_in_batch_norm(place):
    batches = tiny_data(1)
    recipe = tiny_recipe(model=lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)))
    expected = plain_loop(recipe, batches)
    x, y = batches[0]
    batches.insert(place, Batch(x * math.nan, y, labels_mask=torch.zeros(8)))
    assert_same((await Orchestrator(recipe, seed=0).fit(batches, accumulate=2)).model, expected)


async def test_only_an_unbroken_series_of_nonfinite_updates_fails_the_run(logs):
    nearly = [math.nan] * 49
    assert (await Orchestrator(scalar_recipe()).fit(values(*nearly, 1, *nearly))).steps == 99
    assert len(messages(logs)) == 2
    with pytest.raises(NonFiniteError, match="50 updates in a row") as caught:
        await Orchestrator(scalar_recipe()).fit(values(math.nan), max_steps=1000)
    assert "step 50" in notes(caught)


@pytest.mark.parametrize("kind", [PreUpdate, GradientsReady])
async def test_a_hook_can_skip_an_update(kind):
    @hook(kind, every=2)
    async def skip(event, ctx):
        ctx.skip_update()

    result = await Orchestrator(scalar_recipe(), plugins=[skip]).fit(values(1, 10, 100))
    assert (result.steps, result.model.w.item()) == (3, -101)


async def test_a_given_module_is_trained_in_place_and_keeps_its_settings():
    model = tiny_recipe().model().double()
    model[1].eval()
    frozen = model[0].weight.requires_grad_(False).clone()
    data = [(x.double(), y) for x, y in tiny_data()]
    result = await Orchestrator(tiny_recipe(model=model)).fit(data, data, epochs=2)
    assert result.model is model and torch.equal(model[0].weight, frozen)
    assert [part.training for part in model] == [True, False, True, True, True]
    assert all(p.dtype == torch.float64 and p.grad is None for p in model.parameters())
    await Orchestrator(tiny_recipe(model=model.eval())).fit(data)
    assert [part.training for part in model] == [False, True, True, True, True]


async def test_an_optimizers_own_hooks_and_wrappers_are_honoured_whenever_they_are_added():
    calls = []

    @hook(PreUpdate)
    def instrument(event, ctx):
        if event.step == 3:
            ctx.state["handle"] = ctx.optimizer.register_step_post_hook(lambda *_: calls.append(3))
        if event.step == 4:
            ctx.state["handle"].remove()
        if event.step == 5:
            ctx.optimizer.step = lambda: calls.append(5)

    result = await Orchestrator(scalar_recipe(), plugins=[instrument]).fit(values(1, 1, 1, 1, 1))
    assert calls == [3, 5] and result.model.w.item() == -4


async def test_a_loss_that_is_a_parameter_itself_gets_the_right_gradient_every_time():
    recipe = scalar_recipe(loss=lambda model, batch: model.w, clip_norm=0.5)
    result = await Orchestrator(recipe).fit(values(1, 1, 1, 1))
    assert_same(result.model, plain_loop(recipe, values(1, 1, 1, 1)))


async def test_a_lazy_model_trains():
    recipe = tiny_recipe(model=lambda: nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()))
    result = await Orchestrator(recipe, seed=0).fit(tiny_data(), tiny_data())
    assert_same(result.model, plain_loop(recipe, tiny_data()))


@pytest.mark.parametrize(
    ("loss", "advice"),
    [
        (lambda m, x: None, "was given labels"),
        (lambda m, x: m(x).sum().item(), r"without \.item\(\)"),
        (lambda m, x: m(x), r"got float32\[2\].*\.mean\(\)"),
        (lambda m, x: Loss(m(x).sum(), -1), "cannot be -1"),
        (lambda m, x: Loss(m(x).sum(), 1, {"each": x}), "metric 'each' must be one number"),
    ],
)
async def test_a_loss_that_returns_the_wrong_thing_is_told_so(loss, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        await Orchestrator(scalar_recipe(loss=loss)).fit([torch.ones(2)])


async def test_float64_data_for_a_float32_model_gets_a_hint():
    with pytest.raises(RuntimeError) as caught:
        await Orchestrator(tiny_recipe()).fit([(x.double().numpy(), y) for x, y in tiny_data()])
    assert "float64[8, 4]" in notes(caught) and 'astype("float32")' in notes(caught)


async def test_a_loss_that_raises_stop_iteration_is_not_the_end_of_the_data():
    recipe = scalar_recipe(model=Scalar(), loss=lambda model, batch: next(iter([])))
    with pytest.raises(RuntimeError, match=r"the loss \(replica 0, step 1\).*StopIteration"):
        await Orchestrator(recipe).fit(values(1, 2))


@pytest.mark.parametrize("register", ["own pre", "own post", "global pre", "global post"])
async def test_each_kind_of_step_hook_is_called_on_every_step(register):
    calls, whose, when = [], *register.split()

    def optimizer(model):
        made = torch.optim.SGD(model.parameters(), lr=1.0)
        owner, name = (made, "step") if whose == "own" else (optimizers, "optimizer_step")
        handles.append(getattr(owner, f"register_{name}_{when}_hook")(lambda *_: calls.append(1)))
        return made

    handles, optimizers = [], sys.modules["torch.optim.optimizer"]
    try:
        await Orchestrator(scalar_recipe(optimizer=optimizer)).fit(values(1, 1, 1))
    finally:
        handles[0].remove()
    assert len(calls) == 3
