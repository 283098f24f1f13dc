"""The versions of the model that have passed validation, and which of them is being served."""

import asyncio
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from asynctrain import (
    CheckpointSaved,
    Context,
    Orchestrator,
    Plugin,
    Predictor,
    Recipe,
    Run,
    Snapshot,
    ValidationEnded,
    hook,
    list_checkpoints,
    load_checkpoint,
    observer,
)

MARGIN = 0.02
"""A version passes if its accuracy is no further than this below the best version's."""


class Version(NamedTuple):
    name: str
    """That of its checkpoint."""
    step: int
    accuracy: float


class SaveScored(Plugin):
    """Saves whatever has been scored. It has a hook, so it goes where the training goes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @hook(ValidationEnded)
    async def save(self, event: ValidationEnded, ctx: Context) -> None:
        await ctx.save(self.folder)


class Versions(Plugin):
    """Judges those checkpoints. It only observes, so it stays in the service's own process."""

    served: Version
    _run: Run
    _predictor: Predictor

    def __init__(self, folder: Path, recipe: Recipe, keep: int) -> None:
        self.passed: list[Version] = []
        self.refused: Version | None = None
        """The newest version, if that did not pass."""
        self.ahead: list[str] = []
        """Those that were scored after the checkpoint from which a killed service has restarted."""
        self._folder, self._recipe, self._index = folder, recipe, folder / "index.json"
        self._keep, self._undone_up_to = keep, -math.inf
        self._rolling_back, self._writing = asyncio.Lock(), asyncio.Lock()

    async def start(self, run: Run, predictor: Predictor, held_out: Any) -> None:
        """Serve what was served before. The first version is what the paused run starts from."""
        self._run, self._predictor = run, predictor
        if await asyncio.to_thread(self._index.exists):
            index = json.loads(await asyncio.to_thread(self._index.read_bytes))
            self.passed = [Version(*each) for each in index["passed"]]
            self.ahead = [each.name for each in self.passed if each.step > run.step]
            version = Version(*index["served"])
            await self._serve(version, await asyncio.to_thread(self._load, version))
            return
        snapshot, path = await run.snapshot(), await run.save(self._folder)
        scores = await Orchestrator(self._recipe).evaluate(held_out, model=snapshot.model)
        self.passed = [Version(path.name, snapshot.step, scores["accuracy"])]
        await self._serve(self.passed[0], snapshot)

    @observer(CheckpointSaved, lossless=True)
    async def judge(self, event: CheckpointSaved, ctx: Context) -> None:
        if event.resumable:
            return
        found = {
            each.path.name: each for each in await ctx.run_sync(list_checkpoints, self._folder)
        }
        version = Version(event.path.name, event.step, found[event.path.name].metrics["accuracy"])
        snapshot = await ctx.run_sync(self._load, version)
        best = max(self.passed, key=lambda each: each.accuracy)
        if version.step <= self._undone_up_to:
            pass  # It was still being scored when it was rolled back.
        elif version.accuracy >= best.accuracy - MARGIN:
            newest = [*self.passed, version][-self._keep :]
            self.passed = newest if best in newest else [best, *newest[1:]]
            await self._serve(version, snapshot)
        else:
            self.refused = version
        kept = {each.name for each in self.passed}
        for name, checkpoint in found.items():  # Later ones have yet to be judged.
            if name not in kept and (checkpoint.step < event.step or name == version.name):
                await ctx.run_sync(checkpoint.delete)

    async def roll_back(self, name: str) -> None:
        """Serve that version, and have training go on from it. Raises KeyError if it is gone."""
        async with self._rolling_back:
            version = {each.name: each for each in self.passed}[name]
            self._undone_up_to = math.inf
            try:
                snapshot = await asyncio.to_thread(self._load, version)
                await self._run.restore(self._folder / name)
                await self._serve(version, snapshot)
            finally:
                self._undone_up_to = self._run.step

    def _load(self, version: Version) -> Snapshot:
        model = self._recipe.model()
        load_checkpoint(self._folder / version.name, model)
        return Snapshot(model=model.eval(), step=version.step)

    async def _serve(self, version: Version, snapshot: Snapshot) -> None:
        self._predictor.pin(snapshot)
        self.served, self.refused = version, None
        async with self._writing:
            await asyncio.to_thread(self._write, {"served": self.served, "passed": self.passed})

    def _write(self, index: dict[str, Any]) -> None:
        (new := self._index.with_suffix(".new")).write_text(json.dumps(index))
        new.replace(self._index)
