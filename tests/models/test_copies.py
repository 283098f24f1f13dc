"""Copies of a model: what they share, what they do not, and what a change to a model reaches."""

import sysconfig
import threading
import warnings

import numpy as np
import pytest
import torch
from helpers import assert_same, messages, plain_loop, scalar_recipe, server, values, weights
from torch import nn
from zoo import ZOO, cross_entropy, plain

from asynctrain import (
    GradientsReady,
    Orchestrator,
    PostUpdate,
    PreUpdate,
    RunStarted,
    Trainer,
    Validation,
    hook,
    torch_compat,
)
from asynctrain.models.borrowing import borrowed
from asynctrain.models.copying import copy_model
from asynctrain.testing import Gate, tiny_data, tiny_recipe
from asynctrain_plugins import GradientAveraging, ParameterAveraging, WeightAverage

DATA = tiny_data(6)
TWICE = [batch for batch in DATA for _ in range(2)]


def recipe(model=plain, loss=cross_entropy, **changes):
    return scalar_recipe(model=model, loss=loss, **changes)


def address(tensor):
    """`data_ptr()` counts as a write."""
    return torch._C._data_address(tensor)


def frozen_base(make=lambda: torch.randn(300, 300)):
    model = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 300))
    model[0].weight = nn.Parameter(make(), requires_grad=False)
    return model


@pytest.mark.parametrize("origin", ["torch", "NumPy", "a file"])
def test_a_large_frozen_tensor_is_shared_until_either_side_writes_to_it(origin, tmp_path):
    torch.save(torch.randn(300, 300), tmp_path / "base.pt")
    makers = {
        "torch": lambda: torch.randn(300, 300),
        "NumPy": lambda: torch.from_numpy(np.ones((300, 300), np.float32)),
        "a file": lambda: torch.load(tmp_path / "base.pt", mmap=True),
    }
    model = frozen_base(makers[origin])
    before, trained = weights(model), address(model[1].weight)
    one, other = copy_model(model).model, copy_model(model).model
    for each in (model, one):
        each(torch.ones(2, 300)).sum().backward()
    assert len({address(each[0].weight) for each in (model, one, other)}) == 1
    model[0].weight.data += 1
    one[0].weight.data += 2
    model[1].weight.data += 1
    assert_same(other, before)
    assert torch.equal(model[0].weight, before["0.weight"] + 1)
    assert torch.equal(one[0].weight, before["0.weight"] + 2)
    assert address(model[1].weight) == trained


@pytest.mark.parametrize("elsewhere", ["another tensor", "another process"])
def test_memory_that_others_may_write_to_is_copied_and_stays_where_it_is(elsewhere):
    outside = torch.from_numpy(np.zeros((300, 300), np.float32))
    outside = outside.share_memory_() if elsewhere == "another process" else outside
    model = frozen_base(lambda: outside)
    copy = copy_model(model).model
    outside += 1
    assert model[0].weight.all() and not copy[0].weight.any()


def test_a_borrowed_model_that_is_only_read_is_not_copied():
    model = frozen_base()
    before = [address(parameter) for parameter in model.parameters()]
    with borrowed(model), torch.no_grad():
        model.eval()(torch.ones(2, 300))
    model[1].weight.data += 1
    assert [address(parameter) for parameter in model.parameters()] == before


def test_the_private_names_are_there():
    tensor = torch.ones(3)
    assert torch_compat.copy_on_write(tensor) is not None
    other = tensor.detach()
    assert torch_compat.count_tensors_on(other.untyped_storage()) == 2
    assert torch_compat.is_unwritten_copy(tensor) and not torch_compat.is_unwritten_copy(
        other.add_(1)
    )


def test_a_borrowed_model_gets_its_modes_back_through_train():
    calls = []

    class Listening(nn.Identity):
        def train(self, mode=True):
            calls.append(mode)
            super().train(mode)

    model = nn.Sequential(Listening(), nn.Dropout().eval())
    with borrowed(model):
        model.eval()
    assert calls == [False, True] and [each.training for each in model] == [True, False]


def test_a_lazy_model_that_is_borrowed_before_its_first_batch_stays_lazy():
    model = ZOO["lazy"].model()
    with borrowed(model):
        model.eval()(DATA[0][0])
    assert all(each.has_uninitialized_params() for each in model)
    assert model(DATA[0][0]).shape == (8, 3)


@pytest.mark.parametrize("how", ["script", "compile", "compiled forward", "fx"])
def test_models_that_torch_has_transformed_are_copied(how):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))
    if how == "compiled forward":
        model.forward = torch.compile(model.forward, backend="eager")
    elif how == "script":
        skip_without_torchscript()
        with pytest.warns(DeprecationWarning):
            model = torch.jit.script(model)
    else:
        model = (
            torch.fx.symbolic_trace(model) if how == "fx" else torch.compile(model, backend="eager")
        )
    before, copy = weights(model), copy_model(model).model
    answer = copy(DATA[0][0])
    assert_same(model, before)
    assert torch.equal(answer, model(DATA[0][0]))


class Extractor:
    def __init__(self, layer):
        layer.register_forward_hook(self.keep)

    def keep(self, module, inputs, output):
        self.hidden = output


def capturing(how):
    """A recipe whose loss reads what a forward hook has put aside."""
    torch.manual_seed(0)
    model, kept, hidden = plain(), {}, None

    def assign(module, inputs, output):
        nonlocal hidden
        hidden = output

    if how == "object":
        extractor = Extractor(model[0])
        return recipe(model, lambda m, batch: cross_entropy(m, batch) + extractor.hidden.std())
    if how == "list of objects":
        taps = [Extractor(layer) for layer in model[:2]]
        return recipe(model, lambda m, b: cross_entropy(m, b) + sum(t.hidden.std() for t in taps))
    if how == "dict":
        model[0].register_forward_hook(lambda module, inputs, output: kept.update(hidden=output))
        return recipe(model, lambda m, batch: cross_entropy(m, batch) + kept["hidden"].std())
    model[0].register_forward_hook(assign)
    return recipe(model, lambda m, batch: cross_entropy(m, batch) + hidden.std())


@pytest.mark.parametrize("how", ["dict", "object", "list of objects", "variable"])
async def test_a_loss_reads_the_activations_of_the_copy_that_it_is_given(how, logs):
    both = threading.Barrier(2, timeout=20)
    held_out = tiny_data(2, seed=1)
    expected = await Orchestrator(capturing(how), threads=1).fit(
        DATA, Validation(held_out, every=1, background=False)
    )
    scored = await Orchestrator(capturing(how), threads=1).fit(DATA, Validation(held_out, every=1))
    assert scored.history == expected.history
    racing = capturing(how)
    racing.model[2].register_forward_hook(lambda *_: [both.wait(), None][1])
    replicated = await Orchestrator(racing, replicas=2, plugins=[GradientAveraging()]).fit(TWICE)
    for result in (scored, replicated):
        assert_same(result.model, expected.model)
    assert not messages(logs)


async def test_replicas_follow_the_programs_settings_and_a_snapshot_keeps_its_own():
    settings, model = {"scale": 1.0}, scalar_recipe().model()
    model.register_forward_hook(lambda module, inputs, output: output * settings["scale"])
    orchestrator = Orchestrator(
        scalar_recipe(model=model), replicas=2, plugins=[GradientAveraging()]
    )
    async with orchestrator.open_run(values(1, 1), paused=True) as run:
        snapshot = await run.snapshot()
        settings["scale"] = 5.0
        await run.resume()
        assert (await run.wait()).model.w.item() == -5
    snapshot.model.w.data += 1
    assert snapshot.model(torch.ones(())).item() == 1


async def test_a_loss_that_goes_past_its_argument_gets_one_warning(logs):
    net = plain()
    orchestrator = Orchestrator(recipe(net, lambda model, batch: cross_entropy(net, batch)))
    await orchestrator.fit(DATA, Validation(DATA, every=1, background=False))
    assert not messages(logs)
    await orchestrator.evaluate(DATA)
    (warning,) = messages(logs)
    assert "the variable 'net'" in warning and "first argument" in warning


async def test_a_hook_that_the_optimizers_function_adds_is_there_once_in_each_replica():
    def optimizer(model):
        model.w.register_hook(lambda gradient: 2 * gradient)
        return torch.optim.SGD(model.parameters(), lr=1.0)

    orchestrator = Orchestrator(
        scalar_recipe(optimizer=optimizer), replicas=2, plugins=[GradientAveraging()]
    )
    assert (await orchestrator.fit(values(1, 1))).model.w.item() == -2


@pytest.mark.parametrize("background", [True, False])
async def test_validation_leaves_the_state_of_the_loss_alone(background):
    class Normalized(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.ones(()))

        def forward(self, model, batch):
            loss = cross_entropy(model, batch)
            return loss / self.scale.lerp_(loss.detach(), 0.5).clone()

    validation = Validation(tiny_data(seed=1), every=1, background=background)
    result = await Orchestrator(recipe(loss=Normalized()), seed=0).fit(DATA, validation)
    assert_same(result.model, plain_loop(recipe(loss=Normalized()), DATA))


def replace_the_head(how, classes=3):
    @hook(PreUpdate)
    def replace(event, ctx):
        if event.step == 2:
            ctx.model[2] = nn.Linear(8, classes)
            if how == "replaced":
                ctx.optimizer.param_groups[0]["params"] = list(ctx.model.parameters())
            else:
                ctx.optimizer.add_param_group({"params": ctx.model[2].parameters()})

    return replace


@pytest.mark.parametrize("how", ["replaced", "added"])
async def test_a_head_that_a_hook_replaces_is_cleared_and_clipped_from_its_first_update(how):
    norms = []

    @hook(PostUpdate)
    def measure(event, ctx):
        norms.append(nn.utils.get_total_norm([p.grad for p in ctx.model.parameters()]).item())

    @hook(PreUpdate)
    def check(event, ctx):
        assert all(parameter.grad is None for parameter in ctx.model.parameters())

    plugins = [replace_the_head(how), check, measure]
    await Orchestrator(recipe(clip_norm=0.01), seed=0, plugins=plugins).fit(DATA)
    assert norms == pytest.approx([0.01] * 6, rel=1e-3)


@pytest.mark.parametrize("how", ["replaced", "added"])
@pytest.mark.parametrize("sync", ["gradients", "parameters", "server"])
async def test_replicas_stay_equal_when_each_makes_a_new_head(sync, how):
    make = {"gradients": GradientAveraging, "parameters": ParameterAveraging, "server": server}[
        sync
    ]
    seen = {}
    keep = hook(PostUpdate)(lambda e, ctx: seen.update({(e.replica, e.step): weights(ctx.model)}))
    plugins = [replace_the_head(how, 3 if sync == "server" else 5), make(), keep, WeightAverage()]
    await Orchestrator(recipe(), replicas=2, plugins=plugins).fit(DATA)
    for step in (2, 3):
        assert_same(seen[0, step], seen[1, step])
    assert not torch.equal(seen[0, 2]["2.weight"], seen[0, 3]["2.weight"])


async def test_a_server_refuses_a_head_of_another_shape_by_name():
    with pytest.raises(ValueError, match=r"2\.weight has been removed .* or given another shape"):
        await Orchestrator(recipe(), plugins=[replace_the_head("replaced", 5), server()]).fit(DATA)


async def test_a_skipped_update_restores_the_buffers_of_a_layer_that_was_added():
    add = hook(PreUpdate)(lambda e, ctx: e.step == 2 and ctx.model.append(nn.BatchNorm1d(3)))
    skip = hook(GradientsReady)(lambda event, ctx: ctx.skip_update())
    result = await Orchestrator(recipe(), plugins=[add, skip]).fit(DATA)
    assert_same(result.model[3], nn.BatchNorm1d(3))


async def test_an_optimizers_own_zero_grad_is_called():
    class Decaying(torch.optim.SGD):
        def zero_grad(self, set_to_none=True):
            for parameter in self.param_groups[0]["params"]:
                if parameter.grad is not None:
                    parameter.grad *= 0.5

    decaying = tiny_recipe(optimizer=lambda model: Decaying(model.parameters(), lr=0.1))
    assert_same((await Orchestrator(decaying, seed=0).fit(DATA)).model, plain_loop(decaying, DATA))


async def test_the_average_of_a_layer_that_is_unfrozen_starts_from_its_frozen_value():
    model = nn.ParameterList([torch.zeros(()), torch.zeros(())])
    model[1].requires_grad_(False)
    unfreeze = hook(PreUpdate)(lambda event, ctx: ctx.model[1].requires_grad_(event.step == 2))
    adding = scalar_recipe(model=model, loss=lambda model, x: (model[0] + model[1]) * x.mean())
    await Orchestrator(adding, plugins=[unfreeze, WeightAverage(0.5)]).fit(values(1, 1, 1))
    assert model[1].item() == -0.75


SCRIPT = """
def keep(module, inputs, output):
    global hidden
    hidden = output

def loss(model, batch):
    return criterion(model(batch[0]), batch[1]) + hidden.std()

def score(model, batches):
    global scores
    scores += 1
    return {"loss": criterion(*(lambda x, y: (model(x), y))(*next(batches)))}

scores, criterion = 0, nn.CrossEntropyLoss()
model[0].register_forward_hook(keep)
"""


def run_the_script():
    """As part of an installed package, which is to make no difference."""
    torch.manual_seed(0)
    code = compile(SCRIPT, f"{sysconfig.get_path('purelib')}/app.py", "exec")
    exec(code, space := {"model": plain(), "nn": nn, "__name__": "app"})
    return space, recipe(space["model"], space["loss"])


async def test_a_hook_that_assigns_a_global_has_its_own_in_a_copy(logs):
    space, scripted = run_the_script()
    with torch.no_grad():
        expected = scripted.loss(scripted.model, DATA[0]).item()
    scripted.model(DATA[1][0])
    before = space["hidden"]
    async with Orchestrator(scripted).open_run(DATA, paused=True) as run:
        await run.predict(DATA[2][0])
    assert await Orchestrator(scripted).evaluate(DATA[:1]) == {"loss": expected}
    assert space["hidden"] is before and not messages(logs)
    alone = await Orchestrator(scripted, threads=1).fit(DATA)
    twice = Orchestrator(run_the_script()[1], replicas=2, plugins=[GradientAveraging()])
    assert_same((await twice.fit(TWICE)).model, alone.model)


@pytest.mark.parametrize("background", [True, False])
async def test_what_a_score_does_to_the_programs_own_things_stays(background):
    space, scripted = run_the_script()
    keeper = plain()

    def score(model, batches):
        keeper.load_state_dict(model.state_dict())
        return space["score"](model, batches)

    validation = Validation(DATA, every=2, background=background, score=score)
    result = await Orchestrator(scripted).fit(DATA, validation)
    assert space["scores"] == 3
    assert_same(keeper, result.model)


async def test_putting_a_model_back_spares_its_settings_and_another_runs_model():
    gate, settings, model, teacher = Gate(), {"scale": 1}, plain(), scalar_recipe().model()
    model.settings = settings

    class Taught(nn.Module):
        def __init__(self):
            super().__init__()
            self.teacher = teacher

        def forward(self, model, batch):
            if not model.training:
                gate.hold()
            return cross_entropy(model, batch)

    async with (
        Trainer(scalar_recipe(model=teacher)) as other,
        Orchestrator(recipe(model, Taught())).open_run(DATA, DATA) as run,
    ):
        await run.wait_for_step(6)
        await gate.reached()
        await other.feed(*values(1))
        settings["scale"] = 5
        gate.open()
        await run.wait()
    assert (teacher.w.item(), settings) == (-1, {"scale": 5})


async def test_a_class_that_reads_what_a_hook_has_kept_is_scored_on_the_model_itself(logs):
    kept = {}

    class Reading(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * kept["hidden"].mean()

    model = Reading(*plain())
    model[0].register_forward_hook(lambda module, inputs, output: kept.update(hidden=output))
    expected = cross_entropy(model, DATA[0]).item()
    model(DATA[1][0])
    assert await Orchestrator(recipe(model)).evaluate(DATA[:1]) == {"loss": expected}
    (warning,) = messages(logs)
    assert "Reading.forward refers to a dict" in warning


async def test_replicas_follow_settings_that_the_model_has_as_an_attribute():
    settings, model = {"scale": 1.0}, scalar_recipe().model()
    model.settings = settings
    scaled = scalar_recipe(model=model, loss=lambda m, x: m(x).mean() * m.settings["scale"])
    change = hook(RunStarted)(lambda event, ctx: settings.update(scale=5.0))
    await Orchestrator(scaled, replicas=2, plugins=[GradientAveraging(), change]).fit(values(1, 1))
    assert model.w.item() == -5


async def test_a_scripted_model_trains_and_is_scored():
    skip_without_torchscript()

    def scripted():
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return torch.jit.script(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)))

    model = scripted()
    (twin := scripted()).load_state_dict(model.state_dict())
    await Orchestrator(recipe(model)).fit(DATA, Validation(DATA, every=2))
    assert_same(model, plain_loop(recipe(lambda: twin), DATA))


def skip_without_torchscript():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
