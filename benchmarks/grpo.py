"""GRPO with LoRA on SmolLM2-135M-Instruct.

The adapter, sampling and loss of `examples/grpo.py`, with two groups of 8 completions of 12 tokens
in each update. Each contender runs in a new process, and 8 updates are timed after 4 of warm-up.
asynctrain has `max_staleness=3` and eight workers, and TRL's `GRPOTrainer` has no gradient
checkpointing. The reward that waits takes twice as long as TRL's update does without it. For
memory, the reward does not wait, and asynctrain also validates and saves every 4 updates.
"""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import peak_mb, report

from asynctrain import Orchestrator, PostUpdate, Rollouts, Validation, hook, list_checkpoints
from asynctrain_plugins import Checkpointer
from asynctrain_plugins.llm import Completion, pack

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import grpo

MODEL, WARM_UP, UPDATES, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 4, 12, 1


def by_hand(task, note, folder):
    optimizer = task.recipe.optimizer(model := task.recipe.model())
    tokenizer, rest = task.sampler.tokenizer, {"finish_reason": "stop", "step": 0, "id": ""}
    for update in range(UPDATES):
        optimizer.zero_grad()
        for prompt in (grpo.PROMPTS * 3)[2 * update : 2 * update + 2]:
            ids = torch.tensor([tokenizer(prompt).input_ids] * grpo.GROUP)
            options = {"do_sample": True, "top_k": 0, "max_new_tokens": grpo.TOKENS}
            new = model.generate(ids, attention_mask=torch.ones_like(ids), **options)[
                :, len(ids[0]) :
            ]
            group = [
                Completion(
                    prompt=ids[0].tolist(), tokens=row, log_probs=[0] * len(row), text="", **rest
                )
                for row in new.tolist()
            ]
            batch = pack(group, [grpo.reward(text) for text in tokenizer.batch_decode(new)])
            grpo.grpo_loss(model, batch).value.backward()
        optimizer.step()
        note()


def ours(task, note, folder, validation=None, plugins=()):
    @hook(PostUpdate)
    def count(event, ctx):
        note()
        if (
            event.step == UPDATES
        ):  # With max_steps, the last updates would have nothing beside them.
            ctx.stop()

    plugins = [count, *plugins]
    orchestrator = Orchestrator(task.recipe, device="cpu", plugins=plugins)
    rollouts = Rollouts(task.play, items=grpo.PROMPTS * 9, workers=8, max_staleness=3)
    return asyncio.run(orchestrator.fit(rollouts, validation, accumulate=2))


def ours_in_full(task, note, folder):
    validation = Validation(grpo.HELD_OUT[:1], every=4, score=task.score)
    saver = Checkpointer(folder / "saved", every=4, weights="trainable")
    ours(task, note, folder, validation, [saver]).model.save_pretrained(folder)
    size = sum(file.stat().st_size for file in list_checkpoints(saver.folder)[-1].path.iterdir())
    return size / (folder / "adapter_model.safetensors").stat().st_size


def trl(task, note, folder):
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class Note(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            note()

    def judge(completions, **rest):
        time.sleep(task.delay)
        return [float(grpo.reward(text)) for text in completions]

    settings = GRPOConfig(
        str(folder),
        per_device_train_batch_size=2 * grpo.GROUP,
        num_generations=grpo.GROUP,
        max_completion_length=grpo.TOKENS,
        learning_rate=grpo.RATE,
        max_steps=UPDATES,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
    )
    prompts = Dataset.from_dict({"prompt": grpo.PROMPTS * 3})
    options = {"processing_class": task.sampler.tokenizer, "callbacks": [Note()]}
    GRPOTrainer(task.recipe.model(), judge, settings, prompts, **options).train()


def measure(contender, delay):
    """The seconds for an update, the peak MB, and whatever the contender returns."""
    command = [sys.executable, __file__, contender.__name__, str(delay)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


if __name__ == "__main__" and sys.argv[1:]:
    times, task = [], grpo.Task(MODEL, float(sys.argv[2]))
    with tempfile.TemporaryDirectory() as name:
        extra = globals()[sys.argv[1]](task, lambda: times.append(time.perf_counter()), Path(name))
    seconds = (times[UPDATES - 1] - times[WARM_UP - 1]) / (UPDATES - WARM_UP)
    print("\n" + json.dumps([seconds, peak_mb(), extra if isinstance(extra, float) else 0]))
elif __name__ == "__main__":
    rounds = []
    for _ in range(ROUNDS):
        peer = measure(trl, 0)
        waiting = [measure(each, 2 * peer[0]) for each in (trl, ours)]
        others = [measure(each, 0) for each in (ours, by_hand, ours_in_full)]
        rounds.append([peer, *waiting, *others])
    peer, waiting_peer, waiting, own, plain, full = np.array(rounds).transpose(1, 2, 0)
    report("TRL's update with an instant reward, in seconds", peer[0])
    report("Samples a second against TRL's", peer[0] / own[0], at_least=1.2)
    report("The same with a reward that waits", waiting_peer[0] / waiting[0], at_least=2.5)
    report("The hand-written loop's peak memory, in MB", plain[1], form="{:,.0f}")
    report("Against that: asynctrain, validating and saving", full[1] / plain[1], at_most=1.15)
    report("A checkpoint's size, against the adapter's", full[2], at_most=4)
