"""Models as libraries hand them over, each beside the loop that its library documents."""

import asyncio
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import assert_same, values
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

from asynctrain import Orchestrator, Recipe, Trainer, Validation
from asynctrain.testing import Gate, tiny_data, tiny_recipe
from asynctrain_plugins import Checkpointer

IDS = [torch.randint(2, 16, (4, 6), generator=torch.Generator().manual_seed(n)) for n in range(4)]
SIZES = {"vocab_size": 16, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    transformers.logging.disable_progress_bar()  # Its thread would count as a leak.
    folder, sizes = tmp_path_factory.mktemp("pretrained"), SIZES | {"intermediate_size": 8}
    configs = {
        "gpt2": transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0, use_cache=False),
        "llama": transformers.LlamaConfig(**sizes, attention_dropout=0.3, use_cache=False),
    }
    for name, config in configs.items():
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
    transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained(folder / "bert")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(folder / "resnet")
    tokenizer = Tokenizer(models.WordLevel({str(n): n for n in range(16)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="0")
    fast.save_pretrained(folder / "bert")
    return folder


def causal(name, folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder / name)


def with_lora(folder):
    (base := causal("gpt2", folder)).gradient_checkpointing_enable({"use_reentrant": False})
    lora = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=0.2)
    return get_peft_model(base, lora)


def with_frozen_layers(folder):
    (model := causal("gpt2", folder)).transformer.h[0].requires_grad_(False)
    return model


def with_a_head(folder):
    return nn.ModuleList([transformers.AutoModel.from_pretrained(folder / "bert"), nn.Linear(8, 2)])


def resnet(folder):
    return transformers.AutoModelForImageClassification.from_pretrained(folder / "resnet")


def sentences(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder / "bert"), device="cpu", local_files_only=True)


def next_token(model, ids):
    return model(ids, labels=ids).loss


def of_the_head(model, ids):
    return F.cross_entropy(model[1](model[0](ids).pooler_output), ids[:, 0] % 2)


def of_images(model, ids):
    return model(ids[:, None, None].expand(4, 3, 6, 6) / 9, labels=ids[:, 0] % 2).loss


def of_pairs(model, ids):
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    halves = [{"input_ids": half, "attention_mask": half > 0} for half in ids.chunk(2, 1)]
    return MultipleNegativesRankingLoss(model)(halves, None)


LIBRARIES = {
    "peft with checkpointing": (with_lora, next_token),
    "GPT-2": (partial(causal, "gpt2"), next_token),
    "Llama": (partial(causal, "llama"), next_token),
    "frozen layers": (with_frozen_layers, next_token),
    "BERT under a head": (with_a_head, of_the_head),
    "ResNet": (resnet, of_images),
    "sentence-transformers": (sentences, of_pairs),
}


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("name", LIBRARIES)
async def test_it_trains_scores_and_resumes_as_in_its_librarys_loop(name, saved, tmp_path):
    def by_hand():
        torch.manual_seed(0)
        optimizer = adamw(model := build(saved).train())
        for ids in IDS:
            loss(model, ids).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.eval()

    def fit(**options):
        orchestrator = Orchestrator(recipe, seed=0, plugins=[Checkpointer(tmp_path)])
        return orchestrator.fit(IDS, Validation(IDS[:1], every=1), resume_from=tmp_path, **options)

    build, loss = LIBRARIES[name]
    recipe = Recipe(model=partial(build, saved), optimizer=adamw, loss=loss)
    expected = await asyncio.to_thread(by_hand)
    await fit(max_steps=2)
    assert_same((result := await fit()).model, expected)
    with torch.no_grad():
        assert result.metrics["loss"] == loss(expected, IDS[0]).item()


async def modes_in_training(parts, root_trains=True, held=None, used=("student",)):
    def loss(model, batch):
        modes.update({name: each.training for name, each in model.named_modules()})
        return sum(p.sum() for name in used for p in model[name].parameters())

    def optimizer(model):
        return adamw(model if held is None else model[held])

    model, modes = nn.ModuleDict(parts), {}
    recipe = Recipe(model=model if root_trains else model.eval(), optimizer=optimizer, loss=loss)
    await Orchestrator(recipe).fit(values(1))
    return modes


def network():
    return tiny_recipe().model()


@pytest.mark.parametrize("root_trains", [True, False])
async def test_what_is_frozen_keeps_its_mode(root_trains, saved):
    def parts():
        (student := network().eval())[1].requires_grad_(False)
        teachers = {"plain": network(), "loaded": causal("gpt2", saved)}
        return {"student": student} | {
            n: t.requires_grad_(False).eval() for n, t in teachers.items()
        }

    modes = await modes_in_training(await asyncio.to_thread(parts), root_trains)
    trains = {name for name, is_training in modes.items() if is_training}
    assert trains == {"", "student", "student.0", "student.2", "student.3", "student.4"}


async def test_a_layer_that_was_put_in_eval_mode_by_itself_stays_in_it():
    student = network()
    student[1].eval()
    student[3].eval()
    modes = await modes_in_training({"student": student})
    assert [name for name, is_training in modes.items() if not is_training] == [
        "student.1",
        "student.3",
    ]


async def test_a_part_that_no_optimizer_holds_counts_as_frozen():
    modes = await modes_in_training(
        {"student": network(), "other": network().eval()}, held="student"
    )
    assert modes["student"] and not modes["other"]


async def test_a_teacher_that_is_in_eval_mode_and_not_frozen_is_asked_about():
    with pytest.raises(ValueError, match=r"teacher.requires_grad_\(False\).*teacher.train\(\)"):
        await modes_in_training({"student": network(), "teacher": network().eval()})


async def test_a_class_that_overrides_train_has_the_last_word():
    class Calm(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval()
            return self

    modes = await modes_in_training({"student": Calm(network(), nn.Linear(3, 3)).eval()})
    assert modes["student.1"] and not modes["student.0.3"]


def fit(model):
    orchestrator = Orchestrator(tiny_recipe(model=model), grace=0.01)
    return asyncio.create_task(orchestrator.fit(tiny_data(1)))


async def test_no_model_is_built_while_another_has_changed_the_default_dtype(monkeypatch):
    def held():
        torch.set_default_dtype(torch.float64)
        gate.hold()
        torch.set_default_dtype(torch.float32)
        return network()

    monkeypatch.setattr("asynctrain.models.building._IDLE", 0)
    is_built = threading.Event()
    with Gate() as gate:
        first = fit(held)
        await gate.reached()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(fit(lambda: is_built.set() or network()), 0.2)
        assert not is_built.is_set()
    assert (await first).steps == 1


async def test_a_function_that_has_lost_its_turn_waits_for_another(monkeypatch):
    def downloading():
        download.hold()
        return network()

    def loading():
        torch.set_default_dtype(torch.float64)
        download.open()
        load.hold()
        torch.set_default_dtype(torch.float32)
        return network()

    monkeypatch.setattr("asynctrain.models.building._IDLE", 0)
    with Gate() as download, Gate() as load:
        first = fit(downloading)
        await download.reached()
        second = fit(loading)
        await load.reached()
        assert not (await asyncio.wait([first], timeout=0.1))[0]
    assert (await first).model[0].weight.dtype is torch.float32 and (await second).steps == 1


async def test_a_models_function_may_itself_make_a_run():
    def pretrained():
        return asyncio.run(Orchestrator(tiny_recipe()).fit(tiny_data(1))).model

    assert (await Orchestrator(tiny_recipe(model=pretrained)).fit(tiny_data(1))).steps == 1


async def test_runs_that_load_at_once_get_the_dtypes_that_they_ask_for(saved):
    async def dtypes(dtype):
        load = partial(transformers.GPT2LMHeadModel.from_pretrained, saved / "gpt2", dtype=dtype)
        async with Trainer(Recipe(model=load, optimizer=adamw, loss=next_token)) as trainer:
            return {each.dtype for each in (await trainer.get_model()).parameters()}

    wanted = [torch.bfloat16, torch.float32] * 2
    assert await asyncio.gather(*map(dtypes, wanted)) == [{each} for each in wanted]
    assert torch.get_default_dtype() is torch.float32
