"""Importing.

Each round is a new process that imports torch and then times the rest, with bytecode cached.
"""

import subprocess
import sys

from common import report

PROGRAM = "import time, torch; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"

if __name__ == "__main__":
    for name, target in (("asynctrain", 0.15), ("asynctrain_plugins", None)):
        command = [sys.executable, "-c", PROGRAM.format(name)]
        seconds = [float(subprocess.check_output(command)) for _ in range(8)][1:]
        report(f"`import {name}` beyond torch, in seconds", seconds, at_most=target, form="{:.3f}")
