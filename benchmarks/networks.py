"""inception_v1.

At batch 16 on all cores. Each round is `asynctrain perf --baseline` for 6 iterations, less 2 of
warm-up: a new process for the run, and then one for the plain loop. Memory is each process's peak.
`--tuned` chooses its changes once, and then such runs alternate with eager ones.
"""

import asyncio
import json
import subprocess
import sys
from statistics import median

from common import report

from asynctrain import Orchestrator
from asynctrain.perf import Settings
from asynctrain.perf.measurement import Stopwatch
from asynctrain.perf.workload import make_batch, make_recipe

BATCH, ITERATIONS, ROUNDS = 16, 6, 7


def perf(*flags):
    command = [sys.executable, "-m", "asynctrain", "perf", "--json", "-e", "1", *map(str, flags)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def seconds(tuning):
    settings = Settings(batch_size=BATCH)
    stopwatch, batch = Stopwatch(settings), make_batch(settings, BATCH, "cpu", tuning)
    orchestrator = Orchestrator(make_recipe(settings, tuning), device="cpu", plugins=[stopwatch])
    asyncio.run(orchestrator.fit([batch] * 4))
    return median(stopwatch.seconds[1:])


if __name__ == "__main__":
    flags = ("--device", "cpu", "-b", BATCH, "--records")
    rounds = [perf(*flags, BATCH * ITERATIONS, "--baseline") for _ in range(ROUNDS)]
    report("Records a second", [each["records_per_second"] for each in rounds], form="{:.1f}")
    report("Time against a plain loop", [1 / each["ratio"] for each in rounds], at_most=1.02)
    peaks = [each["peak_memory_bytes"] / each["baseline"]["peak_memory_bytes"] for each in rounds]
    report("Peak memory against a plain loop", peaks, at_most=1.05)
    tuning = perf(*flags, BATCH, "--tuned")["tuning"]
    gains = [seconds(set()) / seconds(set(tuning)) for _ in range(ROUNDS)]
    report(f"Throughput with `--tuned` ({', '.join(tuning)}), against eager", gains, at_least=1.4)
