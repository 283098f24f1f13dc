"""Checkpoints without the frozen base, and what a base costs in a run."""

import asyncio
import copy
import io

import numpy as np
import pytest
import torch
from helpers import assert_same, checkpoints_in, forever, messages, stop_at, stream
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import GPT2Config, GPT2LMHeadModel, set_seed
from transformers.utils.logging import disable_progress_bar

from asynctrain import (
    CheckpointError,
    Orchestrator,
    PreUpdate,
    Trainer,
    TrainerEnded,
    Validation,
    hook,
    load_checkpoint,
)
from asynctrain.cli.inspection import main as inspect
from asynctrain.models import base
from asynctrain.testing import Gate, tiny_data, tiny_recipe
from asynctrain.torch_compat import address_of
from asynctrain_plugins import Checkpointer, GradientAveraging, ParameterAveraging

DATA, WIDE = tiny_data(6), 2**14


def adapted(seed=0):
    """Its frozen first layer is large enough to be shared, and lies in NumPy's memory."""
    model = nn.Sequential(nn.Linear(4, WIDE), nn.Dropout(0.1), nn.Linear(WIDE, 3))
    frozen = torch.randn(WIDE, 4, generator=torch.Generator().manual_seed(seed)) / 99
    model[0].weight = nn.Parameter(torch.from_numpy(frozen.numpy().copy()), requires_grad=False)
    nn.init.zeros_(model[0].bias.requires_grad_(False))
    return model


async def names_in(path):
    return set(await asyncio.to_thread(load_file, path / "model.safetensors"))


async def test_a_lora_run_resumes_exactly_and_its_best_weights_load(orchestrate, tmp_path):
    def lora():
        config = GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)
        adapter = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
        return get_peft_model(GPT2LMHeadModel(config), adapter)

    recipe = tiny_recipe(model=lora, loss=lambda model, ids: model(ids, labels=ids).loss)
    data = list(torch.arange(96).remainder(31).view(6, 2, 8))
    whole = await Orchestrator(recipe, seed=0).fit(data)
    plugins = [Checkpointer(tmp_path, best="loss", weights="trainable"), stop_at(3)]
    await Orchestrator(recipe, seed=0, plugins=plugins).fit(data, Validation(data, every=1))
    for checkpoint in await checkpoints_in(tmp_path):
        assert all("lora_" in name for name in await names_in(checkpoint.path))
    resumed = await orchestrate(recipe, seed=0).fit(data, resume_from=tmp_path)
    assert_same(resumed.model, whole.model)
    with pytest.raises(CheckpointError, match="another frozen base"):
        await Orchestrator(recipe, seed=1).fit(data, resume_from=tmp_path)


@pytest.mark.parametrize("step", [1, 4])
@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.data[5, 1].add_(1e-6),
        lambda weight: weight.data.neg_(),
        lambda weight: weight.data.copy_(weight.flip(0)),
        lambda weight: setattr(weight, "data", weight * 2),
        lambda weight: weight.requires_grad_(True),
    ],
)
async def test_a_frozen_tensor_that_has_changed_is_saved(change, step, tmp_path):
    def fit(*plugins, **options):
        changing = hook(PreUpdate)(lambda e, ctx: e.step == step and change(ctx.model[0].weight))
        orchestrator = Orchestrator(
            tiny_recipe(model=adapted), seed=0, plugins=[changing, *plugins]
        )
        return orchestrator.fit(DATA, Validation(DATA[:1], every=1), **options)

    await fit(Checkpointer(tmp_path, every=2, weights="trainable"), stop_at(5))
    newest = (await checkpoints_in(tmp_path))[-1]
    assert await names_in(newest.path) == {"0.weight", "2.weight", "2.bias"}
    assert_same((await fit(resume_from=tmp_path)).model, (await fit()).model)


@pytest.mark.parametrize("weights", ["all", "trainable"])
async def test_the_base_is_held_once_and_not_read_again(weights, tmp_path, monkeypatch):
    reads, places, hash_tensor = [], set(), base.hash_tensor
    monkeypatch.setattr(base, "hash_tensor", lambda t: reads.append(t.ndim) or hash_tensor(t))
    note = hook(TrainerEnded)(lambda event, ctx: places.add(address_of(ctx.model[0].weight)))
    for epochs in (2, 4):
        reads.clear(), places.clear()
        plugins = [GradientAveraging(), Checkpointer(tmp_path, every=1, weights=weights), note]
        orchestrator = Orchestrator(tiny_recipe(model=adapted), replicas=3, plugins=plugins)
        await orchestrator.fit(DATA, Validation(DATA, every=1), epochs=epochs, resume_from=tmp_path)
        assert len(places) == 1 and reads.count(2) == 2


async def test_a_run_and_a_trainer_save_restore_and_load_without_the_base(tmp_path, capsys):
    recipe = tiny_recipe(model=adapted)
    async with Orchestrator(recipe).open_run(stream(DATA, forever)) as run:
        await run.wait_for_step(6)
        path, saved = await run.save(tmp_path / "run", weights="trainable"), await run.snapshot()
        await run.edit(lambda ctx: ctx.model[2].bias.data.zero_())
        await run.restore(path)
        assert_same((await run.snapshot()).model, saved.model)
        with pytest.raises(ValueError, match='"all" or "trainable"'):
            await run.save(tmp_path, weights="lora")
    async with Trainer(recipe, resume_from=path) as trainer:
        path = await trainer.save(tmp_path / "trainer", weights="trainable")
    assert await names_in(path) == {"2.weight", "2.bias"}
    await asyncio.to_thread(load_checkpoint, path, model := adapted())
    assert_same(model, saved.model)
    bias = (other := adapted(seed=1))[2].bias.clone()
    with pytest.raises(CheckpointError, match=r"0\.weight is missing or differs"):
        await asyncio.to_thread(load_checkpoint, path, other)
    assert torch.equal(other[2].bias, bias)
    assert await asyncio.to_thread(inspect, [str(path)]) == 0
    assert "2 frozen tensors are left out" in capsys.readouterr().out


def test_a_job_saves_and_scores_without_the_base(children, tmp_path):
    async def rank(me):
        def fit(*plugins, **options):
            plugins = [ParameterAveraging(every=4), *plugins]
            job = Orchestrator(
                tiny_recipe(model=adapted), distributed=True, seed=0, plugins=plugins
            )
            return job.fit(tiny_data(6, seed=me.rank), Validation(DATA, every=1), **options)

        await fit(Checkpointer(tmp_path, weights="trainable"), stop_at(3))
        resumed, whole = await fit(resume_from=tmp_path), await fit()
        assert_same(resumed.model, whole.model)
        return resumed.history == whole.history

    assert children.job(rank) == [True, True]
    assert set(load_file(tmp_path / "step-00000003/model.safetensors")) == {"2.weight", "2.bias"}


async def test_a_new_head_is_saved_and_a_wrapped_base_is_not(tmp_path):
    def make():
        model = adapted()
        model[0] = checkpoint_wrapper(model[0])
        return get_peft_model(
            model.append(nn.Linear(3, 3)), LoraConfig(target_modules=["2"], modules_to_save=["3"])
        )

    def same_base():
        model = make()
        for parameter in model.base_model.model[2].base_layer.parameters():
            parameter.data.fill_(0.01)
        return model

    saver = Checkpointer(tmp_path, weights="trainable")
    result = await Orchestrator(tiny_recipe(model=same_base), plugins=[saver]).fit(DATA)
    (saved,) = await checkpoints_in(tmp_path)
    assert not any(".0." in name for name in await names_in(saved.path))
    await asyncio.to_thread(load_checkpoint, saved, model := same_base())
    assert_same(model, result.model)


def test_the_hash_tells_what_sums_of_bits_do_not():
    outer, inner = [1.0, 0, 0, 1], [0.0, 1, 1, 0]
    one, other = (torch.tensor(rows).repeat(32, 256) for rows in ([outer, inner], [inner, outer]))
    hashes = map(base.hash_tensor, (one, other, one.view(-1), one.view(torch.int32)))
    assert len(set(hashes)) == 4
    assert base.hash_tensor(one.T.contiguous().T) == base.hash_tensor(one)


@pytest.fixture(autouse=True)
def _no_progress_bars():
    """transformers would leave tqdm's thread behind."""
    disable_progress_bar()


def two_layers():
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))


async def saved_names(model, folder, **options):
    saver = Checkpointer(folder, weights="trainable")
    result = await Orchestrator(tiny_recipe(model=model), plugins=[saver], **options).fit(DATA)
    return await names_in((await checkpoints_in(folder))[-1].path), result.model


def in_a_new_module(trained):
    model = two_layers()
    model[0].weight, model[0].bias = trained[0].weight, trained[0].bias
    return model


@pytest.mark.parametrize("then", [lambda model: model, copy.deepcopy, in_a_new_module])
@pytest.mark.parametrize("is_a_factory", [False, True])
@pytest.mark.sampled(3)
async def test_what_an_earlier_run_trained_is_saved_once_it_is_frozen(
    orchestrate, isolation, then, is_a_factory, tmp_path
):
    first = two_layers if is_a_factory else two_layers()
    model = then((await orchestrate(tiny_recipe(model=first)).fit(DATA)).model)
    model[0].requires_grad_(False)
    _, trained = await saved_names(model, tmp_path, isolation=isolation)
    await asyncio.to_thread(load_checkpoint, tmp_path, fresh := two_layers())
    assert_same(fresh, trained)


async def test_only_what_an_earlier_run_changed_of_a_base_is_saved(orchestrate, tmp_path):
    nudge = hook(PreUpdate)(lambda event, ctx: ctx.model[0].bias.data.add_(1))
    await orchestrate(tiny_recipe(model=(model := adapted())), plugins=[nudge]).fit(DATA)
    assert (await saved_names(model, tmp_path))[0] == {"0.bias", "2.weight", "2.bias"}


def loaded(layer):
    layer.load_state_dict({"weight": torch.ones(8, 4), "bias": torch.ones(8)})


def seeded(layer):
    torch.manual_seed(0)
    layer.reset_parameters()
    nn.init.trunc_normal_(layer.weight)


def computed(layer):
    loaded(layer)
    layer.weight.data = (torch.linalg.qr(torch.randn(8, 4)).Q / 3).double().float()


def partly_loaded(layer):
    layer.weight.data[:4].fill_(1), layer.bias.data.zero_()


def assigned(layer):
    loaded(layer)
    layer.weight.data[0] = torch.rand(4)


def from_numpy(layer):
    layer.weight.data = torch.from_numpy(np.random.rand(8, 4)).float()


def through_numpy(layer):
    layer.weight.data = torch.tensor(layer.weight.detach().numpy())


def by_way_of_a_number(layer):
    loaded(layer)
    nn.init.constant_(layer.bias, torch.rand(()).item())


def by_way_of_a_file(layer):
    torch.save(layer.state_dict(), file := io.BytesIO())
    layer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


def mapped(layer):
    torch.func.vmap(layer)(torch.zeros(2, 4))


def compiled(layer):
    torch.compile(layer, backend="eager", fullgraph=True)(torch.zeros(2, 4))


def all_seeded(layer):
    set_seed(0)
    layer.reset_parameters()


def reseeded(layer):
    torch.seed()
    layer.reset_parameters()


@pytest.mark.parametrize(
    ("fill", "seed", "random"),
    [
        (id, None, {"weight", "bias"}),
        (id, 0, set()),
        (loaded, None, set()),
        (seeded, None, set()),
        (reseeded, None, {"weight", "bias"}),
        (computed, None, {"weight"}),
        (partly_loaded, None, {"weight"}),
        (assigned, None, {"weight"}),
        (through_numpy, None, {"weight", "bias"}),
        (by_way_of_a_number, None, {"weight", "bias"}),
        (by_way_of_a_file, None, {"weight", "bias"}),
        (mapped, None, {"weight", "bias"}),
        (compiled, None, {"weight", "bias"}),
        (all_seeded, None, set()),
        (from_numpy, 0, {"weight", "bias"}),
    ],
)
async def test_a_base_is_saved_just_where_it_is_random(fill, seed, random, tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
        fill(model[0].requires_grad_(False))
        return model

    names, trained = await saved_names(build, tmp_path, seed=seed)
    assert names == {"2.weight", "2.bias", *(f"0.{name}" for name in random)}
    again = Orchestrator(tiny_recipe(model=build), seed=seed)
    assert_same((await again.fit(DATA, resume_from=tmp_path)).model, trained)


async def test_a_pretrained_base_is_left_out_of_a_run_without_a_seed(tmp_path):
    def pretrain():
        config = GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)
        GPT2LMHeadModel(config).save_pretrained(tmp_path / "base")

    def build():
        adapter = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
        return get_peft_model(GPT2LMHeadModel.from_pretrained(tmp_path / "base"), adapter)

    await asyncio.to_thread(pretrain)
    recipe = tiny_recipe(model=build, loss=lambda model, ids: model(ids, labels=ids).loss)
    for epochs in (1, 2):
        plugins = [Checkpointer(tmp_path / "run", weights="trainable")]
        fit = Orchestrator(recipe, plugins=plugins).fit
        await fit([torch.arange(8)[None]], epochs=epochs, resume_from=tmp_path / "run")
    names = await names_in(tmp_path / "run/step-00000002")
    assert len(names) == 2 and all("lora_" in name for name in names)


@pytest.mark.parametrize("weights", ["all", "trainable"])
async def test_a_resume_does_not_write_to_a_base_that_is_right_already(weights, tmp_path):
    model = two_layers()
    shared = model[0].requires_grad_(False).weight
    pending = (torch.ones(4, requires_grad=True) @ shared.T).sum()  # Another run's, in mid-update.
    for epochs in (1, 2):
        saving = Orchestrator(
            tiny_recipe(model=model), plugins=[Checkpointer(tmp_path, weights=weights)]
        )
        await saving.fit(DATA, epochs=epochs, resume_from=tmp_path)
    await asyncio.to_thread(load_checkpoint, tmp_path, model)
    pending.backward()
    assert shared._version == two_layers()[0].weight._version


async def test_following_a_factorys_draws_does_not_wait_for_another_runs_pass():
    with Gate() as gate:
        held = tiny_recipe(loss=lambda model, batch: gate.hold() or model(batch[0]).sum())
        seeded_run = asyncio.create_task(Orchestrator(held, seed=0).fit(DATA))
        await gate.reached()
        async with Orchestrator(tiny_recipe()).open_run(DATA, paused=True) as run:
            assert run.step == 0
    await seeded_run


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
async def test_a_scripted_model_with_a_random_base_is_saved_whole_and_says_so(tmp_path, logs):
    def build():
        frozen = nn.Linear(4, 8).requires_grad_(False)
        return torch.jit.script(nn.Sequential(frozen, nn.Linear(8, 3)))

    assert len((await saved_names(build, tmp_path))[0]) == 4
    assert "leaves nothing out" in messages(logs)[0]
