"""The `asynctrain` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import entry_points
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
    commands.add_parser("serve", help="run a parameter server for workers elsewhere")
    arguments = sys.argv[1:] if arguments is None else arguments
    if list(arguments[:1]) == ["serve"]:  # The server is a plugin, and so is its command.
        return int(entry_points(group="asynctrain.commands")["serve"].load()(arguments[1:]))
    return inspect(parser.parse_args(arguments).path)
