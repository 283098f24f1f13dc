"""inception_v1.

At batch 16 on all cores. Each round is 6 iterations, less 2 of warm-up, in a new process for
`asynctrain perf` and one for its plain loop, which go first in turn. Memory is each one's peak.
`--tuned` chooses its changes once, and then such runs alternate with eager ones.
"""

import asyncio
import json
import subprocess
import sys
from statistics import median

import numpy as np
from common import report

from asynctrain import Orchestrator
from asynctrain.perf import Settings
from asynctrain.perf.measurement import Stopwatch, speed_of
from asynctrain.perf.workload import make_batch, make_recipe

BATCH, ITERATIONS, ROUNDS = 16, 6, 8


def perf(*flags):
    command = [sys.executable, "-m", "asynctrain", "perf", "--json", "-e", "1", *map(str, flags)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def plain(device, **fields):
    command = [sys.executable, "-m", "asynctrain.perf.baseline", json.dumps(fields), device]
    seconds, peaks = np.loadtxt(subprocess.check_output(command, text=True).splitlines()).T
    return vars(speed_of(seconds, fields["batch_size"], peaks[-1]))


def against_plain(model, device, batch, iterations, rounds):
    """Our throughput in each round, and our throughput and peak by the plain loop's."""
    records, found = batch * iterations, {"ours": [], "plain": []}
    fields = {"model": model, "batch_size": batch, "records": records, "max_epoch": 1}
    contenders = [
        ("ours", lambda: perf("-m", model, "--device", device, "-b", batch, "--records", records)),
        ("plain", lambda: plain(device, **fields)),
    ]
    for turn in range(rounds):
        for name, measure in contenders[:: -1 if turn % 2 else 1]:
            summary = measure()
            found[name].append([summary["records_per_second"], summary["peak_memory_bytes"]])
    ours, theirs = map(np.array, found.values())
    return ours[:, 0], *(ours / theirs).T


def seconds(tuning):
    settings = Settings(batch_size=BATCH)
    stopwatch, batch = Stopwatch(settings), make_batch(settings, BATCH, "cpu", tuning)
    orchestrator = Orchestrator(make_recipe(settings, tuning), device="cpu", plugins=[stopwatch])
    asyncio.run(orchestrator.fit([batch] * 4))
    return median(stopwatch.seconds[1:])


if __name__ == "__main__":
    rates, speeds, peaks = against_plain("inception_v1", "cpu", BATCH, ITERATIONS, ROUNDS)
    report("Records a second", rates, form="{:.1f}")
    report("Time against a plain loop", 1 / speeds, at_most=1.02)
    report("Peak memory against a plain loop", peaks, at_most=1.05)
    tuning = perf("--device", "cpu", "-b", BATCH, "--records", BATCH, "--tuned")["tuning"]
    gains = [seconds(set()) / seconds(set(tuning)) for _ in range(ROUNDS)]
    report(f"Throughput with `--tuned` ({', '.join(tuning)}), against eager", gains, at_least=1.4)
