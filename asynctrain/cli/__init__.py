"""The `asynctrain` command."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from .inspection import inspect


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="asynctrain")
    commands = parser.add_subparsers(dest="command", required=True)
    inspecting = commands.add_parser(
        "inspect",
        help="verify checkpoints and say what they hold",
        description="Exits with 1 if any checkpoint is unusable, or there is none.",
    )
    inspecting.add_argument("path", type=Path, help="a checkpoint, or a folder of them")
    return inspect(parser.parse_args(arguments).path)
