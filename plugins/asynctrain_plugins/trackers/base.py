"""What all trackers have in common: the name of the tracked run, and what they are told."""

import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from importlib import import_module
from operator import attrgetter
from typing import Any

from asynctrain import (
    Context,
    EpochEnded,
    Plugin,
    PostUpdate,
    Recorded,
    RunEnded,
    RunStarted,
    ValidationEnded,
    observer,
)

from ..checks import check_count, check_json
from ..scalars import WithScalars, scalars_of

_live: dict[str, "Tracker"] = {}
"""By the keys of their tracked runs."""


class Tracker(Plugin):
    """Its observers run on the loop, so its subclasses only take note in them."""

    first_rank_only = True

    def __init__(self, every: int, settings: Mapping[str, Any] | None) -> None:
        self.every = check_count("every", every, 10)
        self._own_settings = dict(check_json("settings", settings) or {})
        self._key, self._reason = "", "finished"

    @asynccontextmanager
    async def _tracking(self, ctx: Context, package: str, extra: str) -> AsyncIterator[Any]:
        """Name a new tracked run, which a checkpoint may yet overrule. Gives the package."""
        self._key, self._reason, self._log = secrets.token_hex(8), "finished", ctx.log
        try:
            module = await ctx.run_sync(import_module, package)
        except ImportError as error:
            raise ImportError(
                f"the {self.name} plugin needs {package}: install asynctrain with the extra "
                f'{extra}, as in pip install ".[{extra}]" in its clone'
            ) from error
        _live[self._key] = self
        try:
            yield module
        finally:
            for key in [key for key, tracker in list(_live.items()) if tracker is self]:
                del _live[key]

    @observer(RunStarted)
    async def start(self, event: RunStarted, ctx: Context) -> None:
        self._note_settings(dict(event.settings) | self._own_settings)

    @observer(PostUpdate, every=attrgetter("every"))
    @observer(EpochEnded, ValidationEnded, Recorded)
    async def note(self, event: WithScalars, ctx: Context) -> None:
        self._note_scalars(event.step, *scalars_of(event))

    @observer(RunEnded)
    async def end(self, event: RunEnded, ctx: Context) -> None:
        self._reason = event.reason

    def state_dict(self) -> dict[str, Any]:
        return {"key": self._key}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if _live.setdefault(state["key"], self) is self:
            self._key = state["key"]
        else:
            self._log.warning(
                f"{self.name} begins a new tracked run, since another live run is going on with "
                "the checkpoint's"
            )

    def _note_settings(self, settings: dict[str, Any]) -> None:
        raise NotImplementedError

    def _note_scalars(self, step: int, group: str, scalars: dict[str, float]) -> None:
        raise NotImplementedError
