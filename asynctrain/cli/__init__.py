"""The `asynctrain` command. Each subcommand is an entry point, as `serve` belongs to a plugin."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.metadata import entry_points, version

_COMMANDS = {
    "perf": "measure how fast this machine trains",
    "inspect": "verify checkpoints and say what they hold",
    "plugins": "list the plugins that are installed",
    "serve": "run a parameter server for workers elsewhere",
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="asynctrain")
    parser.add_argument("--version", action="version", version=version("asynctrain"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in _COMMANDS.items():
        commands.add_parser(name, help=purpose, add_help=False)
    arguments = sys.argv[1:] if arguments is None else arguments
    command = entry_points(group="asynctrain.commands")[parser.parse_args(arguments[:1]).command]
    try:
        return int(command.load()(arguments[1:]))
    except BrokenPipeError:  # As under `head`. Python would try the pipe again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def say(line: str, error: bool = False) -> None:
    """None of its characters may steer the terminal."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)
    print(shown, file=sys.stderr if error else sys.stdout, flush=True)
