"""The digits as one job of several processes, which resumes if one of them is killed.

torchrun --nproc-per-node 2 --max-restarts 3 examples/digits_job.py digits-checkpoints
"""

import argparse
import asyncio
import os

from digits import RECIPE, load

from asynctrain import Orchestrator
from asynctrain_plugins import Checkpointer, GradientAveraging, Progress

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="for checkpoints; only rank 0 uses it")
    folder = parser.parse_args().folder
    plugins = [GradientAveraging(), Checkpointer(folder, every=100), Progress()]
    orchestrator = Orchestrator(RECIPE, distributed=True, plugins=plugins, seed=0)
    result = asyncio.run(orchestrator.fit(*load(), epochs=30, resume_from=folder))
    if os.environ["RANK"] == "0":
        print(f"held-out accuracy: {result.metrics['accuracy']:.4f}")
