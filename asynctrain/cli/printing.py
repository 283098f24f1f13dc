"""Printing text that comes from files and from other packages."""

import sys


def say(line: str, error: bool = False) -> None:
    """None of its characters may steer the terminal."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)
    print(shown, file=sys.stderr if error else sys.stdout, flush=True)
