"""DeltaOptimizer and its stages: against torch.optim, in runs, and under one contract."""

import copy
import functools
import io
import math
import pickle
import runpy

import numpy as np
import pytest
import torch
from helpers import ROOT, Boom, assert_same, plain_loop, scalar_recipe, server, stop_at, values
from torch import nn, optim
from torch.optim import lr_scheduler

from asynctrain import (
    Arrays,
    CheckpointError,
    DeltaOptimizer,
    Orchestrator,
    PostUpdate,
    Stage,
    StateError,
    hook,
)
from asynctrain.testing import tiny_data, tiny_recipe
from asynctrain_plugins import Checkpointer
from asynctrain_plugins import stages as bundled
from asynctrain_plugins.stages import (
    L1,
    L2,
    Adagrad,
    Adam,
    ClipNorm,
    LearningRate,
    Momentum,
    Nesterov,
    RMSprop,
)

SHAPES = [(3, 4), (4,), (), (0, 2)]


def halve_in_place(weight, original_delta, delta):
    return delta.add_(original_delta.neg_(), alpha=0.5)


# Each stage, the same with other options, and those options as a group's keys.
CONTRACT = {
    "LearningRate": (LearningRate(0.5), LearningRate(0.25), {"lr": 0.25}),
    "L1": (L1(), L1(0.5), {"l1_decay": 0.5}),
    "L2": (L2(), L2(0.5), {"weight_decay": 0.5}),
    "Momentum": (Momentum(), Momentum(0.5, dampening=0.1), {"momentum": 0.5, "dampening": 0.1}),
    "Nesterov": (Nesterov(), Nesterov(0.5), {"momentum": 0.5}),
    "Adagrad": (Adagrad(), Adagrad(lr_decay=0.1), {"lr_decay": 0.1}),
    "RMSprop": (RMSprop(), RMSprop(0.5, centered=True), {"alpha": 0.5, "centered": True}),
    "Adam": (Adam(), Adam((0.5, 0.6), amsgrad=True), {"betas": (0.5, 0.6), "amsgrad": True}),
    "ClipNorm": (ClipNorm(1.0), ClipNorm(0.5), {"max_norm": 0.5}),
    "function": (halve_in_place, halve_in_place, {}),
}


@pytest.fixture(params=CONTRACT)
def stage(request):
    return CONTRACT[request.param][0]


def draw(seed, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, dtype=dtype, generator=generator) for shape in SHAPES]


def held(optimizer):
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def train(optimizer, steps=range(1, 6), scheduler=None, convert=lambda gradient: gradient):
    """Each step has gradients of its own. The second weight has none in every third step."""
    weights = held(optimizer)
    for step in steps:
        for index, weight in enumerate(weights):
            gradient = draw(step, weight.dtype)[index]
            weight.grad = None if index == 1 and step % 3 == 1 else convert(gradient)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return weights


def two_groups(dtype=torch.float64, **options):
    weights = draw(0, dtype)
    return [{"params": weights[:2]}, {"params": weights[2:], **options}]


def step_once(*stages, weight=(1.0, -2.0, 0.0), gradient=(3.0, 4.0, 0.0)):
    weight = torch.tensor(weight)
    weight.grad = torch.tensor(gradient)
    DeltaOptimizer([weight], *stages).step()
    return weight.tolist()


def test_the_contract_covers_every_bundled_stage():
    assert set(CONTRACT) == {*bundled.__all__, "function"}


def test_a_stage_changes_the_step(stage):
    ours, bare = (train(DeltaOptimizer(draw(0), *stages)) for stages in ([stage], []))
    assert not torch.allclose(ours[0], bare[0])


def test_a_stage_leaves_the_gradients_alone(stage):
    optimizer = DeltaOptimizer(draw(0), stage, L2(), LearningRate(0.1), L1())
    assert_same([weight.grad for weight in train(optimizer)], draw(5))


def test_a_stage_leaves_an_earlier_ones_state_alone(stage):
    alone, followed = (DeltaOptimizer(draw(0), Momentum(), *rest) for rest in ([], [stage, L2()]))
    for one, other in zip(train(alone), train(followed), strict=True):
        assert_same(alone.state[one]["0.velocity"], followed.state[other]["0.velocity"])


@pytest.mark.parametrize("name", bundled.__all__)
def test_a_stage_works_on_the_delta_so_far(name):
    stage = CONTRACT[name][0]
    scaled = train(DeltaOptimizer(draw(0), LearningRate(3.0), stage))
    assert_same(scaled, train(DeltaOptimizer(draw(0), stage), convert=lambda g: 3 * g), 1e-12)


def test_a_weight_without_a_gradient_is_left_out(stage):
    optimizer = DeltaOptimizer(weights := draw(0), stage)
    optimizer.step()
    assert_same(weights, draw(0))
    train(optimizer, [1])
    assert torch.equal(weights[1], draw(0)[1]) and weights[1] not in optimizer.state


@pytest.mark.parametrize("name", CONTRACT)
def test_a_group_has_options_of_its_own(name):
    stage, other, options = CONTRACT[name]
    mixed = train(DeltaOptimizer(two_groups(**options), stage))
    assert_same(mixed[:2], train(DeltaOptimizer(draw(0), stage))[:2], 1e-12)
    assert_same(mixed[2:], train(DeltaOptimizer(draw(0), other))[2:], 1e-12)


def test_one_instance_serves_several_optimizers(stage):
    before = pickle.dumps(stage)
    one, other = DeltaOptimizer(draw(0), stage), DeltaOptimizer(draw(1), stage)
    for step in range(1, 6):
        train(one, [step])
        train(other, [step + 10])
    assert_same(held(one), train(DeltaOptimizer(draw(0), stage)))
    assert pickle.dumps(stage) == before


def test_a_stage_twice_keeps_two_states(stage):
    optimizer = DeltaOptimizer(draw(0), stage, stage)
    once = DeltaOptimizer(draw(0), stage)
    train(optimizer, [2]), train(once, [2])
    twice, single = (
        {t.data_ptr() for t in each.state[held(each)[0]].values() if torch.is_tensor(t)}
        for each in (optimizer, once)
    )
    assert len(twice) == 2 * len(single)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.complex64], ids=str)
def test_a_saved_state_resumes_exactly(stage, dtype):
    weights = train(first := DeltaOptimizer(draw(0, dtype), stage), range(1, 4))
    torch.save(first.state_dict(), file := io.BytesIO())
    file.seek(0)
    second = DeltaOptimizer([weight.clone() for weight in weights], stage)
    second.load_state_dict(torch.load(file, weights_only=True))
    assert_same(train(second, range(4, 9)), train(first, range(4, 9)))


def test_a_copy_goes_on_by_itself(stage):
    weights = train(first := DeltaOptimizer(draw(0), stage))
    loaded = DeltaOptimizer([weight.clone() for weight in weights], stage)
    loaded.load_state_dict(first.state_dict())
    copies = [loaded, copy.deepcopy(first), pickle.loads(pickle.dumps(first))]
    train(first)
    for each in copies:
        assert_same(train(each), weights)


def test_sparse_gradients_equal_their_dense_twins(stage):
    def uncoalesced(gradient):
        return (gradient / 2).to_sparse() + (gradient / 2).to_sparse()

    sparse = train(DeltaOptimizer(draw(0), stage), convert=uncoalesced)
    assert_same(sparse, train(DeltaOptimizer(draw(0), stage)))
    assert sparse[0].grad.is_sparse


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_mixed_dtypes_get_a_float32_step_rounded_once(stage, half):
    results = []
    for dtype in (half, torch.float32):
        weights = [torch.tensor([0.0, 1.0, -0.5]).to(each) for each in (dtype, torch.float64)]
        for weight in weights:  # In float16, the square of the first is 0, and so is eps.
            weight.grad = torch.tensor([2.0**-14, 0.0, 0.25]).to(weight)
        DeltaOptimizer(weights, stage, LearningRate(0.3)).step()
        results.append([weights[0].to(half), weights[1]])
    assert_same(*results)


TWINS = {
    "SGD": (optim.SGD, {}, []),
    "momentum": (optim.SGD, {"momentum": 0.9}, [Momentum()]),
    "dampening": (optim.SGD, {"momentum": 0.8, "dampening": 0.3}, [Momentum(0.8, dampening=0.3)]),
    "no momentum": (optim.SGD, {"dampening": 0.3}, [Momentum(0, dampening=0.3)]),
    "Nesterov": (optim.SGD, {"momentum": 0.9, "nesterov": True}, [Nesterov()]),
    "weight decay": (optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}, [L2(0.1), Momentum()]),
    "Adagrad": (optim.Adagrad, {}, [Adagrad()]),
    "Adagrad's options": (
        optim.Adagrad,
        {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 0.01},
        [Adagrad(lr_decay=0.1, initial_accumulator_value=0.5, eps=0.01)],
    ),
    "RMSprop": (optim.RMSprop, {}, [RMSprop()]),
    "RMSprop's options": (
        optim.RMSprop,
        {"alpha": 0.9, "eps": 0.01, "centered": True, "momentum": 0.5},
        [RMSprop(0.9, eps=0.01, centered=True), Momentum(0.5)],
    ),
    "Adam": (optim.Adam, {}, [Adam()]),
    "Adam's options": (
        optim.Adam,
        {"betas": (0.5, 0.8), "eps": 0.01, "amsgrad": True, "weight_decay": 0.1},
        [L2(0.1), Adam((0.5, 0.8), eps=0.01, amsgrad=True)],
    ),
    "AdamW": (optim.AdamW, {}, [Adam(), L2()]),
}


def twins(name, dtype=torch.float64):
    kind, options, stages = TWINS[name]
    ours = DeltaOptimizer(two_groups(dtype, lr=0.02), *stages, LearningRate(0.05))
    return ours, kind(two_groups(dtype, lr=0.02), lr=0.05, **options)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("name", TWINS)
def test_a_chain_equals_torchs_optimizer(name, dtype):
    assert_same(*(train(optimizer, range(1, 51)) for optimizer in twins(name, dtype)), 1e-9)


SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 3, 0.5),
    "from 0": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 10),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [0.1, 0.2], total_steps=20),
    "cyclic": lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, step_size_up=4),
}


@pytest.mark.parametrize("schedule", SCHEDULERS)
@pytest.mark.parametrize("name", ["momentum", "Nesterov", "AdamW"])
def test_a_scheduler_has_the_effect_that_it_has_on_torch(name, schedule):
    assert_same(*(train(o, range(1, 16), SCHEDULERS[schedule](o)) for o in twins(name)), 1e-9)


def test_a_cycle_without_momentum_names_the_option():
    optimizer = DeltaOptimizer(draw(0), LearningRate())
    with pytest.raises(ValueError, match="cycle_momentum"):
        lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)
    lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20, cycle_momentum=False)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.1 / 25)


@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_a_scheduler_says_that_the_rate_is_missing(schedule):
    optimizer, loaded = (DeltaOptimizer(two_groups(), Adam()) for _ in range(2))
    loaded.load_state_dict(optimizer.state_dict())
    for each in (copy.deepcopy(optimizer), optimizer, loaded):
        with pytest.raises(ValueError, match=r"\(Adam\) have no learning rate.*LearningRate"):
            SCHEDULERS[schedule](each)


def test_a_group_added_later_counts_its_own_steps():
    weights = draw(0), draw(0)
    pair = DeltaOptimizer(weights[0][:2], Adam(), LearningRate()), optim.Adam(weights[1][:2])
    for optimizer, own in zip(pair, weights, strict=True):
        train(optimizer)
        optimizer.add_param_group({"params": own[2:], "lr": 0.1, "betas": (0.5, 0.6)})
        train(optimizer)
    assert_same(*weights, 1e-9)


@pytest.mark.parametrize(("limit", "kind"), [(1.0, 2), (100.0, 2), (1.0, 1), (0.5, math.inf)])
def test_clip_norm_equals_torchs_over_all_groups(limit, kind):
    ours, theirs = draw(0)[:3], draw(0)[:3]

    def clip(*_):
        nn.utils.clip_grad_norm_(theirs, limit, kind)

    clipped = optim.SGD(theirs, lr=1)
    clipped.register_step_pre_hook(clip)
    chain = DeltaOptimizer([{"params": w} for w in ours], ClipNorm(limit, norm_type=kind))
    assert_same(train(chain), train(clipped), 1e-12)


def test_l1_adds_the_weights_sign():
    assert step_once(L1(0.5)) == [-2.5, -5.5, 0.0]


def test_centered_rmsprop_survives_a_constant_gradient():
    weight = torch.zeros(100)
    weight.grad = torch.linspace(0.1, 10, 100)
    optimizer = DeltaOptimizer([weight], RMSprop(0.3, centered=True), LearningRate())
    for _ in range(30):
        optimizer.step()
    assert weight.isfinite().all()


def test_a_repeated_option_gets_a_numbered_key():
    optimizer = DeltaOptimizer(two_groups(lr_2=0.25), LearningRate(0.1), LearningRate(0.5))
    assert [(g["lr"], g["lr_2"]) for g in optimizer.param_groups] == [(0.1, 0.5), (0.1, 0.25)]
    assert_same(train(optimizer), train(optim.SGD(two_groups(lr=0.025), lr=0.05)), 1e-12)


def test_a_closure_runs_with_gradients_on():
    weight = torch.tensor(3.0, requires_grad=True)

    def closure():
        (loss := weight.square()).backward()
        return loss

    with torch.no_grad():
        loss = DeltaOptimizer([weight], LearningRate(0.25)).step(closure)
    assert (loss.item(), weight.item()) == (9.0, 1.5)


def test_a_function_gets_the_weight_and_both_deltas():
    seen = []

    def note(*tensors):
        seen.extend(tensor.tolist() for tensor in tensors)
        return tensors[2]

    assert step_once(LearningRate(2.0), note) == [-5.0, -10.0, 0.0]
    assert seen == [[1.0, -2.0, 0.0], [3.0, 4.0, 0.0], [6.0, 8.0, 0.0]]


def test_a_function_may_return_the_weight_or_another_dtype():
    assert step_once(lambda w, g, d: w, LearningRate(0.25), L2(0.25)) == [0.5, -1.0, 0.0]
    assert step_once(lambda w, g, d: d > 3, Momentum()) == [1.0, -3.0, 0.0]


class Returning(Stage):
    def apply(self, groups):
        return groups[0].deltas


class Dropping(Stage):
    def apply(self, groups):
        groups[0].replace(groups[0].deltas[1:])


def explode(weight, original_delta, delta):
    if weight.ndim == 0:
        raise Boom("in the second group")
    return delta


@pytest.mark.parametrize(
    ("stage", "error", "message"),
    [
        (lambda w, g, d: None, TypeError, "<lambda> must return the new delta.*NoneType"),
        (lambda w, g, d: d[0], ValueError, r"<lambda> .* shape, \(3, 4\); got \(4,\)"),
        (Returning(), TypeError, r"Returning.apply .* group.replace"),
        (Dropping(), ValueError, "Dropping must give one delta for each"),
        (explode, Boom, "second group"),
    ],
)
def test_a_faulty_stage_is_named_and_moves_no_weight(stage, error, message):
    optimizer = DeltaOptimizer(two_groups(), stage)
    with pytest.raises(error, match=message):
        train(optimizer)
    assert_same(held(optimizer), draw(0))


async def waiting(weight, original_delta, delta):
    return delta


@pytest.mark.parametrize("stage", [Adam, [Adam()], 1e-3, None, lambda delta: delta, waiting])
def test_what_is_not_a_stage_is_refused(stage):
    with pytest.raises(TypeError, match=r"\(weight, original_delta, delta\) -> delta"):
        DeltaOptimizer(draw(0), stage)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LearningRate(-1), "in LearningRate, lr must be"),
        (lambda: LearningRate("1e-3"), "lr must be a finite number"),
        (lambda: L2(math.nan), "weight_decay must be"),
        (lambda: Momentum(1.5), "momentum must be .* below 1"),
        (lambda: Adam(1e-3), r"betas must be a pair, such as"),
        (lambda: Adam((0.9, 1.0)), "each of betas must be"),
        (lambda: RMSprop(centered="yes"), "True or False"),
        (lambda: ClipNorm(0), "max_norm must be"),
        (lambda: ClipNorm(1, norm_type=-1), "norm_type must be"),
        (lambda: DeltaOptimizer(two_groups(lr=-1), LearningRate()), "lr must be"),
        (lambda: DeltaOptimizer(two_groups(lr=0.0), Adam()), "Add the stage LearningRate"),
        (lambda: DeltaOptimizer(two_groups(weight_decay=0.1), Adam()), "Add the stage L2"),
        (lambda: DeltaOptimizer(two_groups(stages=[L1()]), Adam()), "share one chain"),
    ],
)
def test_a_bad_option_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_rate_set_by_hand_needs_its_stage():
    optimizer = DeltaOptimizer(two_groups(weight_decay=0.0, name="biases"), Adam())
    optimizer.param_groups[0]["lr"] = 0.1
    with pytest.raises(ValueError, match="Add the stage LearningRate"):
        optimizer.step()


def test_numpy_and_tensor_options_are_kept_as_floats():
    optimizer = DeltaOptimizer(two_groups(lr=torch.tensor(0.25)), LearningRate(np.float32(0.5)))
    assert [repr(group["lr"]) for group in optimizer.param_groups] == ["0.5", "0.25"]


def test_a_sparse_parameter_is_refused():
    weight = torch.eye(2).to_sparse()
    weight.grad = weight.clone()
    with pytest.raises(TypeError, match=r"dense parameters.*sparse_coo"):
        DeltaOptimizer([weight]).step()


def test_another_chains_state_is_refused():
    optimizer = DeltaOptimizer(draw(0), Adam(), L2(), functools.partial(halve_in_place))
    with pytest.raises(ValueError, match=r"\(L2, Adam\).*\(Adam, L2, halve_in_place\)"):
        optimizer.load_state_dict(DeltaOptimizer(draw(0), L2(0.5), Adam()).state_dict())
    with pytest.raises(ValueError, match="another optimizer's"):
        optimizer.load_state_dict(optim.Adam(draw(0)).state_dict())
    assert optimizer.param_groups[0]["weight_decay"] == 0.01


def test_load_hooks_keep_their_effect():
    train(source := DeltaOptimizer(draw(0), Momentum()))
    optimizer = DeltaOptimizer(weights := draw(0), Momentum())
    optimizer.register_load_state_dict_pre_hook(
        lambda _, saved: saved | {"state": {0: saved["state"][0]}}
    )
    optimizer.register_load_state_dict_post_hook(lambda o: o.state[weights[0]].update(step=1))
    optimizer.load_state_dict(source.state_dict())
    assert [state["step"] for state in optimizer.state.values()] == [1]


def test_it_serves_as_an_outer_optimizer():
    """A server hands it plain tensors, and each round's negated change as their gradient."""
    chain = DeltaOptimizer(draw(0), Nesterov(), LearningRate(0.7))
    assert not any(weight.requires_grad for weight in held(chain))
    assert_same(train(chain), train(optim.SGD(draw(0), 0.7, momentum=0.9, nesterov=True)), 1e-9)


EVERY_STAGE = [other for _, other, _ in CONTRACT.values()]


def chained_recipe(stages=EVERY_STAGE):
    return tiny_recipe(
        optimizer=lambda model: DeltaOptimizer(model.parameters(), *stages),
        scheduler=SCHEDULERS["cyclic"],
    )


async def test_a_run_has_the_bits_of_a_plain_loop():
    result = await Orchestrator(chained_recipe(), seed=0).fit(tiny_data())
    assert_same(result.model, plain_loop(chained_recipe(), tiny_data()))


async def test_replicas_that_share_stages_resume_exactly(tmp_path):
    def fit(recipe, *plugins, **options):
        data = Arrays(*tiny_data(1, batch_size=64)[0], batch_size=4, shuffle=True)
        orchestrator = Orchestrator(recipe, replicas=2, seed=0, plugins=[server(), *plugins])
        return orchestrator.fit(data, **options)

    whole = await fit(chained_recipe())
    assert 3 <= (await fit(chained_recipe(), Checkpointer(tmp_path), stop_at(3))).steps < 8
    assert_same((await fit(chained_recipe(), resume_from=tmp_path)).model, whole.model)
    with pytest.raises(CheckpointError, match=r"not DeltaOptimizer\(Adam, LearningRate\)"):
        await fit(chained_recipe([Adam(), LearningRate()]), resume_from=tmp_path)


async def test_set_learning_rate_reaches_the_stage():
    lower = hook(PostUpdate)(lambda event, ctx: ctx.set_learning_rate(0.25))
    stages = [lambda weight, original_delta, delta: 2 * delta, LearningRate(1.0)]
    recipe = scalar_recipe(optimizer=lambda model: DeltaOptimizer(model.parameters(), *stages))
    result = await Orchestrator(recipe, plugins=[lower]).fit(values(1, 1, 1))
    assert result.model.w.item() == -2 * (1 + 0.25 + 0.25)


def rateless_recipe(**changes):
    return scalar_recipe(
        optimizer=lambda model: DeltaOptimizer(model.parameters(), ClipNorm(9.0)), **changes
    )


async def test_a_chain_without_a_rate_trains_but_takes_no_scheduler():
    result = await Orchestrator(rateless_recipe()).fit(values(1, 2))
    assert result.model.w.item() == -3
    with pytest.raises(ValueError, match="Add a LearningRate stage"):
        await Orchestrator(rateless_recipe(scheduler=SCHEDULERS["step"])).fit(values(1))


async def test_a_chain_without_a_rate_refuses_one_from_outside_and_trains_on():
    async with Orchestrator(rateless_recipe()).open_run(values(1, 2), paused=True) as run:
        with pytest.raises(StateError, match=r"no learning rate to set.* add a LearningRate stage"):
            await run.set_learning_rate(0.1)
        await run.resume()
        assert (await run.wait()).model.w.item() == -3


async def test_the_example_learns(capsys):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        await runpy.run_path(str(ROOT / "examples/custom_stage.py"))["main"]()
    assert float(capsys.readouterr().out.split()[-1]) > 0.95
