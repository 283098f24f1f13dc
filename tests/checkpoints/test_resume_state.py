"""A checkpoint keeps all that decides the next update, and a resume says what it overrides."""

import asyncio
import dataclasses
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, assert_same, messages, names_in, stop_at, weights
from safetensors.torch import load_file
from torch import nn
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import (
    CosineAnnealingLR,
    CyclicLR,
    LambdaLR,
    LRScheduler,
    SequentialLR,
)
from zoo import ExtraState, cross_entropy, merging_lora, plain

from asynctrain import (
    CheckpointError,
    EpochStarted,
    Orchestrator,
    Plugin,
    PostUpdate,
    PreUpdate,
    hook,
    list_checkpoints,
    load_checkpoint,
    supervised,
)
from asynctrain.testing import Recorder, tiny_data, tiny_recipe
from asynctrain_plugins import Checkpointer, WeightAverage

DATA = tiny_data(3)
FIXTURES = ROOT / "tests/fixtures"


def fit(recipe, *plugins, resume_from=None, validation=None, replicas=1):
    orchestrator = Orchestrator(recipe, seed=0, plugins=plugins, replicas=replicas)
    return orchestrator.fit(DATA * replicas, validation, epochs=5, resume_from=resume_from)


async def assert_resumes(make, folder, *plugins, second=None, stops=(7, 11)):
    """Twice, since a resumed run has to pass on what it was given."""
    whole = await fit(make(), *plugins)
    for step in stops:
        await fit(make(), *plugins, Checkpointer(folder), stop_at(step), resume_from=folder)
    resumed = await fit((second or make)(), *plugins, resume_from=folder)
    assert_same(resumed.model, whole.model)
    return resumed.model


def frozen_backbone():
    model = tiny_recipe().model()
    model[0].requires_grad_(False)
    return model


def at_step(step, change):
    return hook(PreUpdate)(lambda event, ctx: change(ctx) if event.step == step else None)


async def test_flags_and_modes_that_a_hook_has_changed_come_back(tmp_path, logs):
    @hook(EpochStarted)
    def change(event, ctx):
        if event.epoch == 2:
            ctx.model[0].requires_grad_()
            ctx.model[4].bias.requires_grad_(False)
            ctx.model[1].eval()

    await assert_resumes(lambda: tiny_recipe(model=frozen_backbone), tmp_path, change)
    assert not messages(logs)


async def test_a_layer_that_was_saved_merged_is_not_merged_again(tmp_path):
    merge = at_step(3, lambda ctx: ctx.model[0].eval())
    await assert_resumes(lambda: tiny_recipe(model=merging_lora), tmp_path, merge)


async def test_a_recipe_that_unfreezes_before_a_resume_wins(tmp_path):
    first = await fit(tiny_recipe(model=frozen_backbone), Checkpointer(tmp_path), stop_at(4))
    second = await fit(tiny_recipe(), resume_from=tmp_path)
    assert not torch.equal(second.model[0].weight, first.model[0].weight)


def add_the_backbone(ctx):
    ctx.optimizer.add_param_group({"params": ctx.model[0].parameters(), "lr": 0.1})


def extend_the_group(ctx):
    ctx.optimizer.param_groups[0]["params"].insert(0, ctx.model[0].weight)


def replace_the_head(ctx):
    ctx.model[4] = nn.Linear(8, 3)
    for parameter in ctx.model[4].parameters():
        nn.init.constant_(parameter, 0.1)
    ctx.optimizer.add_param_group({"params": ctx.model[4].parameters()})


@pytest.mark.parametrize("change", [add_the_backbone, extend_the_group, replace_the_head])
async def test_groups_that_changed_in_mid_run_come_back(change, tmp_path, logs):
    recipe = tiny_recipe(optimizer=lambda model: Adam(model[4].parameters(), 0.01))
    await assert_resumes(lambda: recipe, tmp_path, at_step(5, change))
    assert not messages(logs)


def twins():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3))


def over(*layers):
    def optimizer(model):
        return Adam([p for layer in layers for p in model[layer].parameters()], 0.01)

    return lambda: tiny_recipe(model=twins, optimizer=optimizer)


async def test_optimizer_state_is_matched_by_name(tmp_path):
    await assert_resumes(over(0, 1, 2), tmp_path, second=over(1, 0, 2))


async def test_an_optimizer_of_other_parameters_of_the_same_shapes_is_refused(tmp_path):
    await fit(over(0, 2)(), Checkpointer(tmp_path), stop_at(4))
    with pytest.raises(CheckpointError, match=r"group 0 holds 0\.weight.*does not hold 1\.bias"):
        await fit(over(1, 2)(), resume_from=tmp_path)


async def test_a_tensor_that_only_the_optimizer_holds_comes_back(tmp_path):
    def make():
        scale = torch.ones((), requires_grad=True)
        return tiny_recipe(
            optimizer=lambda model: Adam([*model.parameters(), scale], 0.1),
            loss=lambda model, batch: F.cross_entropy(scale * model(batch[0]), batch[1]),
        )

    await assert_resumes(make, tmp_path)


def tuned(lr=0.1, period=20):
    return lambda: tiny_recipe(
        optimizer=lambda model: SGD(model.parameters(), lr),
        scheduler=lambda optimizer: CosineAnnealingLR(optimizer, period),
    )


async def test_the_checkpoints_settings_win_with_a_warning_that_names_each(tmp_path, logs):
    await assert_resumes(tuned(), tmp_path, second=tuned(0.001, 40))
    (warning,) = messages(logs)
    assert "lr of group 0 is 0.1 in the checkpoint, and 0.001 in the recipe" in warning
    assert "T_max is 20 in the checkpoint, and 40 in the recipe" in warning
    assert warning.count("in the recipe") == 2 and "set_learning_rate" in warning


async def test_a_rate_that_a_hook_has_changed_is_no_difference(tmp_path, logs):
    lower = at_step(2, lambda ctx: ctx.optimizer.param_groups[0].update(lr=0.001))
    await assert_resumes(tiny_recipe, tmp_path, lower)
    assert not messages(logs)


class WarmUp(LRScheduler):
    def __init__(self, optimizer, then):
        self.then = then
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch <= 3:
            return [lr * (self.last_epoch + 1) / 4 for lr in self.base_lrs]
        self.then.step()
        return self.then.get_last_lr()


@pytest.mark.parametrize(
    "scheduler",
    [
        lambda optimizer: WarmUp(optimizer, CosineAnnealingLR(optimizer, 12)),
        lambda optimizer: SequentialLR(
            optimizer,
            [
                LambdaLR(optimizer, lambda step: 0.5),
                CyclicLR(optimizer, 0.01, 0.1, 3, scale_fn=lambda cycle: 1 / cycle),
            ],
            [4],
        ),
    ],
)
async def test_a_scheduler_that_holds_others_resumes(scheduler, tmp_path, logs):
    await assert_resumes(lambda: tiny_recipe(scheduler=scheduler), tmp_path)
    assert not messages(logs)


class Smoothed(nn.Module):
    """A criterion that divides by a running mean of itself."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.ones(()))

    def forward(self, output, labels):
        loss = F.cross_entropy(output, labels)
        return loss / self.mean.lerp_(loss.detach(), 0.3).clone()


class Annealed:
    def __init__(self):
        self.calls = 0

    def __call__(self, model, batch):
        self.calls += 1
        return cross_entropy(model, batch) / self.calls

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def closing_over(criterion):
    return lambda model, batch: criterion(model(batch[0]), batch[1])


@pytest.mark.parametrize(
    "loss",
    [
        Annealed,
        lambda: Annealed().__call__,
        lambda: supervised(Smoothed()),
        lambda: closing_over(Smoothed()),
        lambda: (lambda held: lambda m, b: held["main"](m(b[0]), b[1]))({"main": Smoothed()}),
    ],
)
async def test_the_state_of_a_loss_comes_back(loss, tmp_path, logs):
    await assert_resumes(lambda: tiny_recipe(loss=loss()), tmp_path)
    assert not messages(logs)


async def test_a_teacher_that_the_loss_only_reads_is_not_saved(tmp_path):
    teacher = nn.Linear(4, 100_000)
    recipe = tiny_recipe(loss=lambda m, batch: F.mse_loss(m(batch[0]), teacher(batch[0])[:, :3]))
    await fit(recipe, Checkpointer(tmp_path), stop_at(2))
    (saved,) = await asyncio.to_thread(list_checkpoints, tmp_path)
    assert saved.files["state.pt"]["bytes"] < 100_000


async def test_a_loss_whose_state_cannot_be_saved_is_refused_before_the_first_update(tmp_path):
    class Locked(Annealed):
        def state_dict(self):
            return {"lock": threading.Lock()}

    with pytest.raises(CheckpointError, match=r"\['Locked'\]\['lock'\] is a lock"):
        await fit(tiny_recipe(loss=Locked()), Checkpointer(tmp_path))
    assert not names_in(tmp_path)


@dataclasses.dataclass
class Unsavable:
    pass


class OddPlugin(Plugin):
    def state_dict(self):
        return {"odd": Unsavable()}


class OddModule(ExtraState):
    def get_extra_state(self):
        return {"odd": Unsavable()}


def odd_scheduler(optimizer):
    scheduler = CosineAnnealingLR(optimizer, 5)
    scheduler.odd = Unsavable()
    return scheduler


@pytest.mark.parametrize(
    ("changes", "plugins"),
    [({"model": OddModule}, []), ({"scheduler": odd_scheduler}, []), ({}, [OddPlugin])],
)
async def test_state_that_cannot_be_saved_is_found_before_the_first_update(
    changes, plugins, tmp_path
):
    recorder = Recorder(PreUpdate)
    with pytest.raises(CheckpointError, match=r"\['odd'\] is a Unsavable"):
        await fit(tiny_recipe(**changes), *plugins, recorder, Checkpointer(tmp_path))
    assert not recorder.events
    assert (await fit(tiny_recipe(**changes), *plugins)).steps == 15


async def test_a_folder_that_cannot_be_written_to_is_refused_before_the_first_update():
    recorder = Recorder(PreUpdate)
    with pytest.raises(CheckpointError, match="cannot write checkpoints to /proc/self/fd"):
        await fit(tiny_recipe(), recorder, Checkpointer("/proc/self/fd"))  # Not even by root.
    assert not recorder.events


async def test_the_best_weights_keep_their_extra_state(tmp_path):
    result = await fit(
        tiny_recipe(model=ExtraState), Checkpointer(tmp_path, best="loss"), validation=DATA
    )
    (best,) = tmp_path.glob("best-*")
    await asyncio.to_thread(load_checkpoint, best, model := ExtraState())
    step = min(result.history, key=lambda event: event.metrics["loss"]).step
    assert model.seen == {"rows": 8 * step}


async def test_a_module_that_resizes_its_buffers_as_it_loads_resumes(tmp_path):
    class Growing(nn.Linear):
        def __init__(self):
            super().__init__(4, 3)
            self.register_buffer("means", torch.zeros(0))

        def forward(self, x):
            self.means = torch.cat([self.means, x.mean()[None]])
            return super().forward(x - self.means.sum())

        def _load_from_state_dict(self, state, prefix, *rest):
            self.means = torch.empty_like(state[prefix + "means"])
            super()._load_from_state_dict(state, prefix, *rest)

    await assert_resumes(lambda: tiny_recipe(model=Growing), tmp_path)


def compiled():
    return torch.compile(tiny_recipe().model(), backend="eager")


@pytest.mark.parametrize("is_compiled_first", [True, False])
async def test_a_compiled_model_resumes_as_the_plain_one(is_compiled_first, tmp_path, logs):
    first, second = (tiny_recipe(model=compiled), tiny_recipe())[:: 1 if is_compiled_first else -1]
    whole = await fit(second, WeightAverage(0.9))
    await fit(first, WeightAverage(0.9), Checkpointer(tmp_path), stop_at(6))
    assert_same((await fit(second, WeightAverage(0.9), resume_from=tmp_path)).model, whole.model)
    keys = load_file(tmp_path / "step-00000006" / "model.safetensors")
    assert {key.startswith("_orig_mod.") for key in keys} == {is_compiled_first}
    assert not messages(logs)


async def test_load_checkpoint_takes_a_folder_and_refuses_another_model(tmp_path):
    result = await fit(tiny_recipe(model=plain), Checkpointer(tmp_path))
    await asyncio.to_thread(load_checkpoint, tmp_path, model := plain())
    assert_same(model, result.model)
    before = weights(other := plain(9))
    with pytest.raises(CheckpointError, match=r"another model: 0.weight is \[8, 4\], not \[9, 4\]"):
        await asyncio.to_thread(load_checkpoint, tmp_path, other)
    assert_same(other, before)
    with pytest.raises(CheckpointError, match="there is no checkpoint at"):
        await asyncio.to_thread(load_checkpoint, tmp_path / "absent", model)


def fixture_run(folder, *plugins):
    """The run that made fixtures/v2, when it was stopped at step 5. It rounds alike anywhere."""

    def model():
        return nn.ParameterList([torch.zeros(()), nn.Parameter(torch.zeros(()), False)])

    class Counted(Annealed):
        def __call__(self, model, batch):
            self.calls += 1
            return (model[0] + model[1]) * batch.mean() * self.calls

    def unfreeze(ctx):
        ctx.optimizer.add_param_group({"params": [ctx.model[1].requires_grad_()], "lr": 0.5})

    recipe = tiny_recipe(
        model=model, loss=Counted(), optimizer=lambda model: SGD([model[0]], 1.0, momentum=0.5)
    )
    orchestrator = Orchestrator(recipe, seed=0, plugins=[at_step(2, unfreeze), *plugins])
    return orchestrator.fit(list(torch.arange(3.0).split(1)), epochs=3, resume_from=folder)


async def test_the_version_2_fixture_resumes_as_an_unbroken_run(logs):
    recorder = Recorder(PostUpdate)
    whole, resumed = await fixture_run(None), await fixture_run(FIXTURES / "v2", recorder)
    assert recorder.events[0].step == 6 and not messages(logs)
    assert_same(resumed.model, whole.model)


@pytest.mark.parametrize("length", [sys.maxsize, 10**9, NotImplemented])
async def test_a_virtual_dataset_makes_a_small_checkpoint(length, tmp_path):
    class Virtual(torch.utils.data.Dataset):
        def __len__(self):
            if length is NotImplemented:
                raise NotImplementedError
            return length

        def __getitem__(self, index):
            return torch.ones(4), index % 3

    loader = torch.utils.data.DataLoader(Virtual(), batch_size=4, sampler=range(16))
    await Orchestrator(tiny_recipe(), plugins=[Checkpointer(tmp_path)]).fit(loader, max_steps=3)
    assert 0 < sum(file.stat().st_size for file in tmp_path.glob("step*/*")) < 10**5
