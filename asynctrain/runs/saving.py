"""Taking a run's checkpoints at a moment when all of its state agrees."""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from ..events.bus import Bus
from ..signals import Election
from .checkpoints.manifest import PathName
from .checkpoints.writer import Writer
from .state import RunState


async def _no_states() -> dict[str, Any]:
    return {}


class Saver:
    """For use while every replica is parked."""

    def __init__(self, bus: Bus, state: RunState) -> None:
        self.writer = Writer(bus)
        self.plugins_elsewhere: Callable[[], Awaitable[dict[str, Any]]] = _no_states
        self._bus = bus
        self._state = state
        self._put_off: list[Path] = []

    async def from_a_hook(self, folder: PathName, after_hooks: bool) -> Path:
        path = await self.writer.new_path(folder, "step", self._state.replicas[0].step)
        if after_hooks:
            self._put_off.append(path)
        else:
            await self._save(path, fatal=True)
        return path

    async def after_hooks(self) -> None:
        while self._put_off:
            await self._save(self._put_off.pop(0), fatal=True)

    async def from_outside(self, folder: PathName) -> tuple[Path, Election[Exception | None]]:
        path = await self.writer.new_path(folder, "step", self._state.replicas[0].step)
        return path, await self._save(path, fatal=False)

    async def _save(self, path: Path, *, fatal: bool) -> Election[Exception | None]:
        state = self._state
        await self.writer.make_room("step")
        # A score is either still owed, or has been seen by every plugin: never half of each.
        async with nullcontext() if state.validator is None else state.validator.reporting:
            await self._bus.settle()
            collect = partial(state.collect, await self.plugins_elsewhere())
            return await self.writer.save(path, state.replicas[0].thread, collect, fatal=fatal)
