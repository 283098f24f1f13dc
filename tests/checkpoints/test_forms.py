"""A resume gives back each tensor's dtype and form, and pruned and quantized layers."""

import asyncio
import warnings

import pytest
import torch
from helpers import ROOT, assert_same, checkpoints_in, messages, weights
from test_resume_state import DATA, assert_resumes, fit
from torch import nn
from torch.nn.utils import prune
from torch.testing._internal.two_tensor import TwoTensor

from asynctrain import (
    CheckpointError,
    Orchestrator,
    PostUpdate,
    PreUpdate,
    Validation,
    hook,
    load_checkpoint,
)
from asynctrain.testing import Recorder, tiny_recipe
from asynctrain_plugins import Checkpointer, GradientAveraging


def plain(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 3))


def after(step, change):
    return hook(PostUpdate)(lambda event, ctx: event.step == step and change(ctx.model))


def prune_one(model):
    prune.l1_unstructured(model[0], "weight", 0.5)


def prune_all(model):
    every = [(model[2], "bias"), (model[2], "weight"), (model[0], "weight")]
    prune.global_unstructured(every, prune.L1Unstructured, amount=0.3)


def make_it_last(model):
    prune.remove(model[0], "weight")


@pytest.mark.parametrize(
    "changes",
    [{2: prune_one}, {2: prune_all, 9: prune_one}, {2: prune_one, 9: make_it_last}],
)
async def test_a_run_that_prunes_resumes_as_an_unbroken_one(changes, tmp_path):
    hooks = [after(*each) for each in changes.items()]
    await assert_resumes(lambda: tiny_recipe(model=plain), tmp_path, *hooks)


async def test_pruned_weights_load_come_back_from_a_child_and_can_be_restored(
    orchestrate, tmp_path
):
    model, saver = plain(), Checkpointer(tmp_path, every=1, keep=9, best="loss", mode="max")
    plugins = [GradientAveraging(), after(1, prune_one), saver]
    orchestrator = orchestrate(tiny_recipe(model=model), replicas=2, plugins=plugins)
    options = {"validation": Validation(DATA, every=1), "paused": True}
    async with orchestrator.open_run(DATA * 2, **options) as run:
        unpruned, before = await run.save(tmp_path / "start"), (await run.snapshot()).model
        await run.resume()
        await run.wait()
    assert prune.is_pruned(model)
    for checkpoint in await checkpoints_in(tmp_path):
        await asyncio.to_thread(load_checkpoint, checkpoint, fresh := plain())
        assert fresh[0].weight.count_nonzero() == 16
    assert_same(fresh, model)
    again = orchestrate(tiny_recipe(model=plain), replicas=2, plugins=[GradientAveraging()])
    async with again.open_run(DATA * 2, epochs=2, resume_from=tmp_path, paused=True) as run:
        await run.restore(unpruned)
        assert_same((await run.snapshot()).model, before)
        await run.resume()
        assert (await run.wait()).steps == 6


async def test_a_refused_checkpoint_leaves_the_model_in_its_form(tmp_path):
    await fit(tiny_recipe(model=plain), after(2, prune_one), Checkpointer(tmp_path))
    before = weights(other := plain(9))
    with pytest.raises(CheckpointError, match="another model"):
        await fit(tiny_recipe(model=other), resume_from=tmp_path)
    with pytest.raises(CheckpointError, match="another model"):
        await asyncio.to_thread(load_checkpoint, tmp_path, other)
    assert_same(other, before)
    assert not prune.is_pruned(other)


class Remembering(nn.Linear):
    """Its buffers grow, get a wider dtype, appear and go."""

    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("means", torch.zeros(0))
        self.register_buffer("total", torch.zeros(()))
        self.register_buffer("first", None)
        self.register_buffer("warm", torch.ones(()))

    def forward(self, x):
        self.means = torch.cat([self.means, x.mean()[None]])
        self.total = self.total + x.double().mean()
        self.first = x[0].clone() if self.first is None else self.first
        self.warm = None if len(self.means) > 2 else self.warm
        shift = self.means.sum() + self.total + (self.warm or 0)
        return super().forward((x - self.first - shift).to(self.weight.dtype))


async def test_buffers_and_dtypes_come_back_as_the_run_had_made_them(tmp_path):
    def make():
        return tiny_recipe(
            model=Remembering, optimizer=lambda m: torch.optim.SGD(m.parameters(), 0.1)
        )

    model = await assert_resumes(make, tmp_path, after(9, nn.Module.double))
    assert model.weight.dtype == torch.float64


class Master(torch.optim.Optimizer):
    """Keeps float32 weights, and counts in integers, for parameters in bfloat16."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.001})

    @torch.no_grad()
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            state.setdefault("seen", [torch.tensor(1001)])[0].add_(1)
            rate = 0.001 * (state["seen"][0].item() % 3)
            p.copy_(state.setdefault("master", p.float()).sub_(p.grad.float(), alpha=rate))


class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner = inner

    def step(self, closure=None):
        self.inner.step()

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


def in_bfloat16(wrap=lambda optimizer: optimizer):
    return tiny_recipe(
        model=lambda: plain().bfloat16(),
        optimizer=lambda model: wrap(Master(model.parameters())),
        loss=lambda model, batch: model(batch[0].bfloat16()).float().square().mean(),
    )


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, Wrapper])
async def test_an_optimizers_state_keeps_its_dtypes(wrap, tmp_path):
    await assert_resumes(lambda: in_bfloat16(wrap), tmp_path)


async def test_a_restore_keeps_them_too(tmp_path):
    await fit(in_bfloat16(), Checkpointer(tmp_path))
    states = []
    async with Orchestrator(in_bfloat16()).open_run(DATA, paused=True) as run:
        await run.restore(tmp_path)
        await run.edit(lambda ctx: states.extend(ctx.optimizer.state.values()))
    assert {(s["master"].dtype, s["seen"][0].item()) for s in states} == {(torch.float32, 1016)}


class Holding(nn.Linear):
    def __init__(self, make):
        super().__init__(4, 3)
        self.register_buffer("held", make())


@pytest.fixture
def _quantization():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*(quantiz|TypedStorage|ComplexHalf)")
        yield


@pytest.mark.usefixtures("_quantization")
@pytest.mark.parametrize("layer", [nn.Linear, nn.Embedding])
async def test_a_quantized_layer_comes_back(layer, tmp_path):
    from torch.ao import quantization

    def build():
        is_linear = layer is nn.Linear
        config = quantization.float_qparams_weight_only_qconfig
        config = quantization.default_dynamic_qconfig if is_linear else config
        frozen = quantization.quantize_dynamic(nn.Sequential(layer(4, 8)), {layer: config})
        return nn.Sequential(frozen, nn.Linear(8, 3))

    inputs = DATA[0][0] if layer is nn.Linear else DATA[0][1]
    saving = Orchestrator(tiny_recipe(model=build), plugins=[Checkpointer(tmp_path)])
    first = await saving.fit([(inputs, DATA[0][1])])
    resumed = await saving.fit([(inputs, DATA[0][1])], resume_from=tmp_path)
    assert torch.equal(resumed.model(inputs), first.model(inputs))


@pytest.mark.usefixtures("_quantization")
@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda: torch.quantize_per_tensor(torch.randn(9), 0.1, 0, torch.qint8), torch.dequantize),
        (lambda: torch.randn(9).to(torch.float8_e4m3fn), torch.Tensor.float),
        (lambda: torch.randn(9, dtype=torch.complex128), torch.view_as_real),
        (lambda: torch.randn(9, dtype=torch.complex64).chalf(), torch.view_as_real),
    ],
)
async def test_a_buffer_of_an_unusual_dtype_comes_back(make, read, tmp_path):
    result = await fit(tiny_recipe(model=lambda: Holding(make)), Checkpointer(tmp_path))
    await asyncio.to_thread(load_checkpoint, tmp_path, model := Holding(make))
    assert torch.equal(read(model.held), read(result.model.held))


async def test_a_tensor_of_a_class_of_its_own_comes_back_or_is_refused_at_the_start(tmp_path):
    def build():
        return Holding(lambda: TwoTensor(torch.randn(2), torch.randn(2)))

    with pytest.raises(CheckpointError, match=r"\['held'\] is a TwoTensor.*add_safe_globals"):
        await fit(tiny_recipe(model=build), Checkpointer(tmp_path), updates := Recorder(PreUpdate))
    assert not updates.events
    with torch.serialization.safe_globals([TwoTensor]):
        result = await fit(tiny_recipe(model=build), Checkpointer(tmp_path))
        await asyncio.to_thread(load_checkpoint, tmp_path, model := build())
    assert torch.equal(model.held.b, result.model.held.b)


def fixture_run(folder, *plugins, base=0.5):
    """Stopped at step 2, it made v3-trainable. Stopped at 2 and then 3, it made both of v4."""

    def build():
        frozen = nn.Parameter(torch.full([3], base), requires_grad=False)
        return nn.ParameterList([torch.zeros(3), frozen])

    recipe = tiny_recipe(
        model=build,
        optimizer=lambda model: torch.optim.SGD([model[0]], 1.0, momentum=0.5),
        loss=lambda model, batch: (model[0] * model[1] * batch).sum(),
    )
    batches = list(torch.arange(12.0).view(4, 3))
    return Orchestrator(recipe, seed=0, plugins=plugins).fit(batches, resume_from=folder)


@pytest.mark.parametrize(("name", "step"), [("v3-trainable", 2), ("v4-trainable", 3), ("v4", 3)])
async def test_the_fixture_resumes_as_an_unbroken_run(name, step, logs):
    folder, recorder = ROOT / "tests/fixtures" / name, Recorder(PostUpdate)
    resumed = await fixture_run(folder, recorder)
    assert recorder.events[0].step == step + 1 and not messages(logs)
    assert_same(resumed.model, (await fixture_run(None)).model)
    if "trainable" in name:
        with pytest.raises(CheckpointError, match="another frozen base"):
            await fixture_run(folder, base=0.25)


async def test_a_buffer_that_is_not_saved_gets_its_dtype_back(tmp_path):
    def build():
        (model := plain()).register_buffer("table", torch.ones(2), persistent=False)
        return model

    convert = after(2, lambda model: setattr(model, "table", model.table.half()))
    resumed = await assert_resumes(lambda: tiny_recipe(model=build), tmp_path, convert)
    assert resumed.table.dtype == torch.float16


async def test_a_module_that_goes_through_two_runs_passes_its_changes_on(tmp_path):
    def build():
        (model := plain()).register_buffer("seen", torch.zeros(0))
        return model

    grow, model = after(2, lambda model: setattr(model, "seen", torch.ones(4))), build()
    for epochs, each in enumerate([model, model, build()], 1):
        orchestrator = Orchestrator(tiny_recipe(model=each), plugins=[grow, Checkpointer(tmp_path)])
        await orchestrator.fit(DATA, epochs=epochs, resume_from=tmp_path)
    assert each.seen.tolist() == [1] * 4


async def test_a_parameter_that_the_recipe_would_lack_is_named_at_the_save(tmp_path, logs):
    wrap = after(2, lambda model: nn.utils.parametrizations.spectral_norm(model[0]))
    await fit(tiny_recipe(model=plain), wrap, Checkpointer(tmp_path))
    assert "0.parametrizations.weight.original has been added" in messages(logs)[0]
