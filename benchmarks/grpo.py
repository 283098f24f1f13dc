"""GRPO with LoRA on SmolLM2-135M-Instruct.

The adapter, sampling and loss of `examples/grpo.py`, with two groups of 8 completions of 12 tokens
in each update. Each contender runs in a new process, and 6 updates are timed after 2 of warm-up.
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
from common import peak_mb, report

from asynctrain import Orchestrator, PostUpdate, Rollouts, Validation, hook, list_checkpoints
from asynctrain_plugins import Checkpointer

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import grpo

MODEL, WARM_UP, UPDATES, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 8, 1


def ours(task, note, folder, validation=None, plugins=()):
    plugins = [hook(PostUpdate)(lambda event, ctx: note()), *plugins]
    orchestrator = Orchestrator(task.recipe, device="cpu", plugins=plugins)
    rollouts = Rollouts(task.play, workers=2, max_staleness=1)
    return asyncio.run(orchestrator.fit(rollouts, validation, max_steps=UPDATES))


def ours_in_full(task, note, folder):
    validation = Validation(task.held_out[:1], every=4, score=task.score)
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

    task.tokenizer.pad_token = task.tokenizer.eos_token
    settings = GRPOConfig(
        str(folder),
        per_device_train_batch_size=grpo.GROUP,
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
    prompts = Dataset.from_dict({"prompt": grpo.PROMPTS * 2})
    options = {"processing_class": task.tokenizer, "callbacks": [Note()]}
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
    seconds = (times[-1] - times[WARM_UP - 1]) / (UPDATES - WARM_UP)
    print("\n" + json.dumps([seconds, peak_mb(), extra if isinstance(extra, float) else 0]))
elif __name__ == "__main__":
    rounds = []
    for _ in range(ROUNDS):
        plain, full = measure(by_hand, 0), measure(ours_in_full, 0)
        rounds.append([plain, full, measure(ours, plain[0]), measure(trl, plain[0])])
    plain, full, own, peer = np.array(rounds).transpose(1, 2, 0)
    report("A hand-written loop's sampling and training, in seconds", plain[0])
    report("Samples a second against TRL's", peer[0] / own[0], at_least=1.5)
    report("The hand-written loop's peak memory, in MB", plain[1], form="{:,.0f}")
    report("Against that: asynctrain, validating and saving", full[1] / plain[1], at_most=1.15)
    report("A checkpoint's size, against the adapter's", full[2], at_most=4)
