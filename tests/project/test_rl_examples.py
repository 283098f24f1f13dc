"""examples/ppo.py and examples/grpo.py."""

import re

import pytest
import torch
from children import forked_script
from helpers import ROOT, last_number, python
from peft import PeftModel
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

PPO, GRPO = ROOT / "examples" / "ppo.py", ROOT / "examples" / "grpo.py"


def test_ppo_begins_to_learn_and_plots_its_returns(tmp_path):
    assert last_number(forked_script(PPO, "--updates", "30", cwd=tmp_path), r"[\d.]+") > 40
    assert (tmp_path / "ppo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("seed", range(3))
def test_ppo_solves_cartpole(seed, tmp_path):
    print((done := python(PPO, "--seed", str(seed), cwd=tmp_path, timeout=290)).stdout)
    assert last_number(done, r"[\d.]+") >= 475


def rewards(*options, cwd):
    """On the held-out prompts, by step."""
    done = python(GRPO, *options, cwd=cwd, timeout=590)
    assert done.returncode == 0, done.stderr
    found = re.findall(r"reward (?:as pretrained|at step (\d+)): (.*)", done.stdout)
    return {int(step or 0): float(reward) for step, reward in found}


def test_grpo_resumes_and_writes_an_adapter_that_peft_opens(tmp_path, monkeypatch):
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)  # Its thread would count as a leak.
    words = ["end", "good", "great", "nice", *"abcdefghijkl"]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(base := tmp_path / "base")
    config = GPT2Config(
        vocab_size=16, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    GPT2LMHeadModel(config).save_pretrained(base)
    options = ["--model", base, "--delay", "0", "--steps"]
    assert list(rewards(*options, "2", cwd=tmp_path)) == [0, 2]
    assert list(rewards(*options, "5", cwd=tmp_path)) == [0, 5]
    assert (tmp_path / "grpo-checkpoints/checkpoints/step-00000002").exists()
    model = AutoModelForCausalLM.from_pretrained(base)
    before = model(tokens := torch.tensor([[1, 2, 3]])).logits
    adapted = PeftModel.from_pretrained(model, tmp_path / "grpo-checkpoints/adapter")
    assert not torch.equal(adapted(tokens).logits, before)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_grpo_raises_its_held_out_reward_well_past_the_spread_of_seeds(tmp_path):
    runs = [rewards("--seed", seed, "--folder", seed, cwd=tmp_path) for seed in "012"]
    print(runs)
    before, after = ([run[step] for run in runs] for step in (0, 40))
    spread = max(max(each) - min(each) for each in (before, after))
    assert min(after) - max(before) > max(spread, 0.5)
