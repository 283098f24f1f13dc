"""Taking a run's checkpoints at a moment when all of its state agrees."""

from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from ..checkpoints.encoding import check_savable
from ..checkpoints.files import Contents
from ..checkpoints.weights import without_the_base
from ..errors import CheckpointError
from ..events.context import SaveOptions
from ..models.base import Weights, is_left_out
from ..runtime.clock import SAVING
from ..signals import Election
from ..storage import Location, PathName, locate, with_its_password
from ..torch_compat import module_versions

if TYPE_CHECKING:
    from .session import Session

Outcome: TypeAlias = Election[tuple[Location, Election[Exception | None]]]
"""Where a checkpoint will be, and the signal of its write's end."""


class Saver:
    """For use while every replica is parked. It looks into no part's state.

    In a job, every process takes part in a save that any has asked for, so all saves are `put_off`
    until `catch_up`. It does not keep its session, which could then not be freed at once.
    """

    def __init__(self, session: "Session") -> None:
        self.last_saved: tuple[int, ...] | None = None
        self.put_off: list[tuple[Location, SaveOptions]] = []
        self._callers: list[tuple[Location, Outcome]] = []
        self._replicas, self._progress = session.replicas, session.progress
        self._validator, self._writer = session.validator, session.writer
        self._bus, self._coordinator = session.bus, session.coordinator
        self._elsewhere, self._parts = session.plugins_elsewhere, session.stateful_parts()

    async def from_a_hook(
        self, folder: PathName, options: SaveOptions, after_hooks: bool
    ) -> Location:
        step = self._replicas.step
        path = await self._writer.new_path(folder, "step", step, options.by_checkpointer)
        if after_hooks or self._coordinator.needs_consensus:
            self.put_off.append((path, options))
        else:
            await self._save(path, options)
        return path

    async def from_outside(self, folder: PathName, weights: Weights) -> Outcome:
        outcome: Outcome = Election()
        options = SaveOptions(weights, is_fatal=False, is_awaited=True)
        path = await self._writer.new_path(folder, "step", self._replicas.step)
        if self._coordinator.needs_consensus:
            self.put_off.append((path, options))
            self._callers.append((path.parent, outcome))
        else:
            outcome.nominate((path, await self._save(path, options)))
        return outcome

    async def catch_up(self) -> None:
        """Make the saves that have been put off. All the processes of a job have to call it."""
        coordinator = self._coordinator
        while self.put_off and not coordinator.needs_consensus:
            await self._save(*self.put_off.pop(0))
        asked, callers, self.put_off, self._callers = self.put_off, self._callers, [], []
        if not (await coordinator.any_of(asked))[0]:
            return
        async for path, options in self._writer.agree_on(asked, "step", self._replicas.step):
            written = await self._save(path, options)
            if options.is_awaited:
                error = await written.wait()
                own = with_its_password(path), error and repr(error)
                name, why = (await coordinator.all_gather(own))[0]
                ended: Election[Exception | None] = Election()
                ended.nominate(error or (CheckpointError(f"on rank 0, {why}") if why else None))
                for outcome in (each for folder, each in callers if folder == path.parent):
                    outcome.nominate((locate(name), ended))

    # These are for replica 0's thread.

    def check_savable(self) -> None:
        """Raise now what the first save would."""
        contents = self._collect({}, SaveOptions())
        check_savable(contents.weights, "weights")
        check_savable(contents.state, "state")

    def restore(self, state: dict[str, Any], weights: dict[str, Any]) -> None:
        """The weights go last, so that whatever is refused leaves them as they were."""
        for key, part in self._parts.items():
            if key in state:  # A Trainer's checkpoint has no data and no validation.
                part.load_state_dict(state[key])
        self._replicas.load_weights(weights)
        self._validator.load_weights(weights)

    def _collect(self, plugins_elsewhere: dict[str, Any], options: SaveOptions) -> Contents:
        replicas, validator = self._replicas, self._validator
        if options.weights == "trainable":
            replicas.base.prepare(replicas.model)
        files = replicas.weights() | validator.weights()
        state = {key: part.state_dict() for key, part in self._parts.items()}
        state["plugins"] |= plugins_elsewhere
        state["module_versions"] = module_versions(files["model"])
        if options.weights == "trainable":
            files = {name: without_the_base(each, replicas.base) for name, each in files.items()}
            is_frozen = not all(each.requires_grad for each in replicas.model.parameters())
            if is_frozen and not any(map(is_left_out, files["model"].values())):
                self._bus.supervisor.warn_once(
                    'weights="trainable" leaves nothing out, since the frozen tensors have been '
                    "trained, or may have been drawn at random while the model was built"
                )
        where = (replicas.step, self._progress.epoch, validator.metrics)
        contents = Contents(*where, files, state, replicas.revision, sum(replicas.version))
        return contents._replace(metadata=options.metadata, by_checkpointer=options.by_checkpointer)

    async def _save(self, path: Location, options: SaveOptions) -> Election[Exception | None]:
        replicas, tell = self._replicas, self._progress.source.tell
        with replicas.track.doing(SAVING):
            await self._writer.make_room("step")
            # A save waits until the hooks on a validation result have finished.
            async with self._validator.reporting:
                await self._bus.settle()
                plugins = await self._elsewhere() if self._elsewhere else {}
                collect = partial(self._collect, plugins, options)
                save = partial(self._writer.save, path, replicas.thread, collect)
                if not options.by_checkpointer:
                    return await save(fatal=options.is_fatal)
                self.last_saved = replicas.version
                tell("checkpoint_taken", path)
                return await save(fatal=True, then=partial(tell, "checkpoint_saved", path))
