"""Run the benchmarks, or those named, and write their figures into docs/figures.md.

Each script prints rows of the table, and its docstring is their title and method.
"""

import argparse
import ast
import os
import platform
import re
import subprocess
import sys
import textwrap
from importlib.metadata import version
from pathlib import Path

from common import MISSED

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "figures.md"
START, END = "<!-- make bench writes from here -->\n", "<!-- to here -->\n"
SCRIPTS = [
    *("steps", "gan", "job", "overlap", "networks", "gpu", "importing", "memory", "scale"),
    *("snapshots", "tenants", "isolation", "responsiveness", "partitions", "stages", "averaging"),
    *(
        "staleness",
        "strategies",
        "sharding",
        "slow_link",
        "wire",
        "deployed",
        "churn",
        "serving",
        "service",
    ),
    *("saving", "rollouts", "cartpole", "sampling", "grpo"),
]


def machine():
    (cpu,) = set(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())) or {"CPU"}
    packages = [f"{name} {version(name)}" for name in ("torch", "pytorch-ignite", "lightning")]
    return (
        f"Measured on {len(os.sched_getaffinity(0))} cores of an {cpu}, with {platform.system()}, "
        f"Python {platform.python_version()},\n{', '.join(packages)}.\n"
    )


def described(script):
    source = (HERE / f"{script}.py").read_text()
    title, _, method = ast.get_docstring(ast.parse(source)).partition("\n\n")
    return title.removesuffix("."), method


def measure(script):
    print(f"\n{script}.py", flush=True)
    command = [sys.executable, HERE / f"{script}.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        lines = [line for line in process.stdout if not print(line, end="", flush=True)]
    if process.returncode:
        sys.exit(f"{script}.py failed; the figures before it have been written")
    return "".join(line for line in lines if line.startswith("| "))


def read(written):
    found = re.findall(r"^\| \*\*.*`(\w+)\.py`.*\n((?:\| [^*].*\n)*)", written, re.MULTILINE)
    return dict(found)


def render(rows):
    table = ["| What | Median | Quartiles | Rounds | Target |\n|---|---|---|---|---|\n"]
    methods = []
    for script in filter(rows.get, SCRIPTS):
        title, method = described(script)
        table += [f"| **{title}** (`{script}.py`) | | | | |\n", rows[script]]
        indents = {"initial_indent": "- ", "subsequent_indent": "  ", "break_on_hyphens": False}
        methods.append(textwrap.fill(f"**{title}.** {method}", 105, **indents) + "\n")
    parts = [machine(), table, "## Methods\n", methods]
    return "\n".join(map("".join, parts))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="*", help=f"any of {', '.join(SCRIPTS)}; by default, all")
    chosen = parser.parse_args().scripts or SCRIPTS
    if not set(chosen) <= set(SCRIPTS):
        parser.error(f"choose from {', '.join(SCRIPTS)}")
    rows = {}
    for script in chosen:
        rows[script] = measure(script)
        before, written, after = re.split(f"{START}|{END}", PAGE.read_text())
        kept = read(written) if written.startswith(machine()) else {}  # One table, one machine.
        PAGE.write_text(f"{before}{START}{render(kept | rows)}{END}{after}")
    return any(MISSED in each for each in rows.values())


if __name__ == "__main__":
    sys.exit(main())
