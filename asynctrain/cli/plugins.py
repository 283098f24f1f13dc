"""`asynctrain plugins`."""

import argparse
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.metadata import EntryPoint, entry_points
from io import StringIO

from ..events.plugin_set import GROUP
from . import say


def main(arguments: Sequence[str]) -> int:
    argparse.ArgumentParser(
        prog="asynctrain plugins",
        description="List the names for plugins= and load_plugin, and check that each loads.",
    ).parse_args(arguments)
    installed = sorted(entry_points(group=GROUP), key=lambda each: each.name)
    rows = [(each.name, _package(each), _describe(each)) for each in installed]
    widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
    for name, package, about in rows:
        say(f"{name:<{widths[0]}}  {package:<{widths[1]}}  {about}")
    return 0


def _package(entry: EntryPoint) -> str:
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else ""


def _describe(entry: EntryPoint) -> str:
    try:
        with redirect_stdout(StringIO()):
            plugin = entry.load()
    except (Exception, SystemExit) as error:
        return f"FAILED to load {entry.value}: {type(error).__name__}: {error}"
    return str(plugin.__doc__ or entry.value).strip().partition("\n")[0]
