"""The output of `Progress`, on a terminal or as plain lines."""

import time
from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

_BAR_SECONDS = 0.1
_LINE_SECONDS = 5.0


class Screen:
    """Draws a live bar on a terminal, and prints plain lines anywhere else."""

    def __init__(self, file: TextIO) -> None:
        self._console = Console(file=file, highlight=False, markup=False, emoji=False)
        self.is_terminal = self._console.is_terminal and not self._console.is_dumb_terminal
        # Leave the host program's stdout and stderr alone.
        self._live = Live(
            console=self._console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
        )
        self._shown = time.monotonic()

    def is_due(self) -> bool:
        """Return whether enough time has passed since the last output to show progress again."""
        interval = _BAR_SECONDS if self.is_terminal else _LINE_SECONDS
        return time.monotonic() - self._shown >= interval

    def show(self, line: str, done: int, total: int | None) -> None:
        if not self.is_terminal:
            self.print_line(line)
            return
        text = Text(line, no_wrap=True)
        width = max(5, min(40, self._console.width - len(text) - 2))
        row = Table.grid(padding=(0, 1))
        row.add_row(ProgressBar(total=total, completed=done, width=width), text)
        self._live.start()
        self._live.update(row, refresh=True)
        self._shown = time.monotonic()

    def print_line(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)
        self._shown = time.monotonic()

    def close(self) -> None:
        self._live.stop()
