"""Importing.

Each round is a new process that imports torch and then times the rest, with bytecode cached. Python
may start a full garbage collection of torch's objects meanwhile, so one row has that done first.
"""

import compileall
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from common import report

PROGRAM = """
import gc, time, torch
{}
started = time.perf_counter()
import {}
print(time.perf_counter() - started)
"""
ROWS = [
    ("`import asynctrain` beyond torch, in seconds", "", "asynctrain", 0.10),
    ("The same after a full collection", "gc.collect()", "asynctrain", None),
    ("`import asynctrain_plugins` beyond torch, in seconds", "", "asynctrain_plugins", None),
]

if __name__ == "__main__":
    for package in ("asynctrain", "asynctrain_plugins"):
        compileall.compile_dir(Path(find_spec(package).origin).parent, quiet=1)
    for title, first, name, target in ROWS:
        command = [sys.executable, "-c", PROGRAM.format(first, name)]
        seconds = [float(subprocess.check_output(command)) for _ in range(8)][1:]
        report(title, seconds, at_most=target, form="{:.3f}")
