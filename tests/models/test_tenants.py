"""Several adapters on copies of one base."""

import asyncio
from functools import partial

import pytest
import torch
from helpers import Scalar, assert_same, scalar_recipe, weights
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel

from asynctrain import Inbox, Loss, Orchestrator, Recipe, StateError, copy_model
from asynctrain.models.memory import is_same_memory


async def test_tenants_share_a_base_and_each_ends_as_it_would_alone(tmp_path, monkeypatch):
    def adapted(base):
        lora = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=0.1)
        return get_peft_model(copy_model(base), lora)

    def fit(number):
        recipe = Recipe(
            model=partial(adapted, base),
            optimizer=lambda model: torch.optim.AdamW(model.parameters(), 0.01),
            loss=lambda model, ids: Loss(model(ids, labels=ids).loss, len(ids)),
        )
        batches = [torch.arange(8)[None] + number + step for step in range(3)]
        return Orchestrator(recipe, seed=number, threads=1).fit(batches)

    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)  # Its thread would count as a leak.
    config = GPT2Config(
        vocab_size=2**12, n_embd=32, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    GPT2LMHeadModel(config).save_pretrained(tmp_path)
    base = GPT2LMHeadModel.from_pretrained(tmp_path).requires_grad_(False)
    before = weights(base)
    together = await asyncio.gather(*map(fit, range(4)))
    for number, result in enumerate(together):
        assert is_same_memory(result.model.lm_head.weight, base.lm_head.weight)
        assert_same(result.model, (await fit(number)).model)
    together[0].model.merge_and_unload().lm_head.weight.zero_()
    assert_same(base, before)


async def test_a_model_in_a_live_run_is_refused():
    async with Orchestrator(scalar_recipe(model=(model := Scalar()))).open_run(Inbox()):
        with pytest.raises(StateError, match="snapshot"):
            copy_model(model)
