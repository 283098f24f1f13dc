"""Jobs under the real torchrun."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from children import free_port
from helpers import assert_same, plain_loop, python
from nets import gathered
from torch import nn

from asynctrain import Arrays, Orchestrator, PostUpdate, TrainerEnded, hook
from asynctrain.testing import tiny_data, tiny_recipe
from asynctrain_plugins import Checkpointer, GradientAveraging, Sharding

LINEAR = tiny_recipe(model=lambda: nn.Sequential(nn.Linear(4, 3)).double())
SHARES = [
    [(x.double(), y) for n in sizes for x, y in tiny_data(1, batch_size=n, seed=n)]
    for sizes in ([3, 1, 4], [9, 2])
]


def torchrun(*arguments):
    job = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)  # For the tests' helpers.
    done = python("-m", "torch.distributed.run", *job, *arguments, env=environment)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("sync", ["sharded", pytest.param("whole", marks=pytest.mark.slow)])
def test_one_large_batch_and_an_exact_resume_after_a_killed_rank(tmp_path, sync):
    done = torchrun("--max-restarts=1", __file__, tmp_path, sync)
    assert done.stdout.count("killing") == 1
    rounds = [[batch for share in SHARES for batch in share[n : n + 1]] for n in range(3)]
    large = [tuple(map(torch.cat, zip(*batches, strict=True))) for batches in rounds]
    for rank in (0, 1):
        linear, unbroken, resumed, first_step = torch.load(tmp_path / f"{rank}.pt")
        assert_same(linear, plain_loop(LINEAR, large, epochs=2), 1e-12)
        assert_same(resumed, unbroken)
        assert first_step >= 7


async def one_rank(folder, rank, is_restarted, is_sharded):
    async def fit(recipe, source, *plugins, **options):
        sync, kept = Sharding(blocks=nn.Linear) if is_sharded else GradientAveraging(), {}
        keep = hook(TrainerEnded)(lambda event, ctx: kept.update(gathered(ctx.model)))
        orchestrator = Orchestrator(
            recipe, distributed=True, plugins=[sync, keep, *plugins], seed=0
        )
        await orchestrator.fit(source, **options)
        return kept

    steps = []

    @hook(PostUpdate)
    def watch(event, ctx):
        steps.append(event.step)
        if rank == 1 and event.step == 20 and not is_restarted:
            print("killing", flush=True)
            signal.raise_signal(signal.SIGKILL)

    rows = Arrays(*tiny_data(1, batch_size=68)[0], batch_size=8, shuffle=True)
    saving = [Checkpointer(folder / "checkpoints", every=6), watch]
    linear = await fit(LINEAR, SHARES[rank], epochs=2)
    unbroken = await fit(tiny_recipe(), rows, epochs=6)
    resumed = await fit(tiny_recipe(), rows, *saving, epochs=6, resume_from=folder / "checkpoints")
    torch.save([linear, unbroken, resumed, steps[0]], folder / f"{rank}.pt")


if __name__ == "__main__":
    restarts, rank = (int(os.environ[name]) for name in ("TORCHELASTIC_RESTART_COUNT", "RANK"))
    asyncio.run(one_rank(Path(sys.argv[1]), rank, restarts > 0, sys.argv[2] == "sharded"))
