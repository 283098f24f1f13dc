"""The folders that a run writes checkpoints to, and what it may do in each of them.

A run first takes a folder, so that it is the only writer. It then joins it: it makes sure that the
newest checkpoint there is in its lineage, so that what it saves undoes no other run's save.
"""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..distributed.coordinator import Coordinator
from ..errors import CheckpointError, StoreError
from ..runtime.logs import get_logger
from ..runtime.supervisor import Supervisor
from ..storage import Location, PathName, Url, entries, locate, patiently, with_its_password
from .drafts import (
    Claim,
    DiskClaim,
    Draft,
    LocalDraft,
    StoreClaim,
    StoreDraft,
    abandon,
    forget,
    unwritable,
)
from .files import newest_in
from .manifest import (
    NAME,
    PARTIAL,
    Checkpoint,
    checkpoint_names,
    is_committed,
    order_of,
    parse_manifest,
    unless_damaged,
)

_LONGEST = 1000
_MOST_HELD = 16  # Of the folders that no plugin has asked for. Each takes a file descriptor.


class Lineage:
    """A run, and each run before it with the number of `changes` at which the next one went on.

    A checkpoint that names no run is placed by its folder and its step.
    """

    def __init__(self, resume_from: Location | None) -> None:
        self.run = secrets.token_hex(8)
        self.resume_from = resume_from
        self.resumed: Checkpoint | None = None
        self._runs: dict[str, int] = {}

    def go_on_from(self, checkpoint: Checkpoint | None) -> None:
        self.resumed, self._runs = checkpoint, dict(checkpoint.lineage) if checkpoint else {}
        if checkpoint is not None and checkpoint.run is not None:
            self._runs[checkpoint.run] = checkpoint.changes

    def describe(self) -> dict[str, Any]:
        """For a manifest."""
        return {"run": self.run, "lineage": list(self._runs.items())[-_LONGEST:]}

    def includes(self, checkpoint: Checkpoint) -> bool:
        """Whether this run has everything that had been learned when `checkpoint` was saved."""
        if checkpoint.run is not None:
            reached = self._runs.get(checkpoint.run, -1)
            return checkpoint.run == self.run or checkpoint.changes <= reached
        if (resumed := self.resumed) is None:
            return False
        is_earlier = self._is_beside_the_resumed(checkpoint) and checkpoint.step <= resumed.step
        return is_earlier or checkpoint.files == resumed.files

    def is_related_to(self, checkpoint: Checkpoint) -> bool:
        """Whether this run and the one that wrote it began as the same run."""
        if checkpoint.run is None:
            return self._is_beside_the_resumed(checkpoint)
        return not {self.run, *self._runs}.isdisjoint([checkpoint.run, *checkpoint.lineage])

    def may_delete(self, checkpoint: Checkpoint) -> bool:
        if checkpoint.run is None:
            return self._is_beside_the_resumed(checkpoint) and self.includes(checkpoint)
        return checkpoint.by_checkpointer and checkpoint.run in (self.run, *self._runs)

    def _is_beside_the_resumed(self, checkpoint: Checkpoint) -> bool:
        resumed = self.resumed
        return bool(resumed and resumed.path.parent.resolve() == checkpoint.path.parent.resolve())


class CheckpointFolder:
    """What a run knows of a folder that it has taken. `ctx.lock_folder` returns one.

    It is for a plugin that keeps the run's checkpoints. Use it from `RunStarted` on, off the loop.
    """

    def __init__(self, lineage: Lineage) -> None:
        self._lineage = lineage
        self._known: dict[str, Checkpoint] = {}

    def checkpoints(self) -> list[Checkpoint]:
        """Those that are not set aside or discarded, oldest first. No file is read for this."""
        known = self._known.copy()
        return [known[n] for n in sorted(known, key=order_of) if not known[n].is_set_aside]

    def is_ancestor(self, checkpoint: Checkpoint) -> bool:
        """Whether it is this run's own, or one that this run descends from."""
        return self._lineage.includes(checkpoint)

    def is_related(self, checkpoint: Checkpoint) -> bool:
        """Whether this run and the one that wrote it go back to the same run."""
        return self._lineage.is_related_to(checkpoint)

    def discard(self, checkpoint: Checkpoint) -> bool:
        """Delete it if a `Checkpointer` wrote it, in this run or in one that this descends from.

        Returns:
            Whether it was deleted. Either way, `checkpoints` no longer lists it.
        """
        is_deleted = self._lineage.may_delete(checkpoint) and checkpoint.delete()
        self._known.pop(checkpoint.path.name, None)
        return is_deleted


class _Folder(CheckpointFolder):
    """The run's own side of it."""

    def __init__(self, path: Location, lineage: Lineage) -> None:
        super().__init__(lineage)
        self.path = path
        self.is_kept = False
        """Whether a plugin keeps the run's checkpoints here."""
        self.claim: Claim | None = None
        self._is_taken = self._has_joined = False
        self._names: set[str] = set()
        """Those that are in use, whether or not they show in a listing."""
        self._abandoned: list[Url] = []
        self._is_a_guest = self._has_rivals = False

    def try_out(self) -> None:
        """Fail early if it cannot be had. This displaces nobody."""
        if isinstance(self.path, Path):
            self.claim = self.claim or DiskClaim(self.path)
            return
        trial = self.path / (PARTIAL + self._lineage.run)
        try:
            trial.write_bytes(b"")
            trial.unlink()
        except OSError as error:
            raise unwritable(self.path, error) from error

    def check_before_taking(self) -> None:
        """Refuse now, where taking the folder would displace its owner."""
        if isinstance(self.path, Url) and not self._is_taken:
            self._refuse_a_rival()

    def take(self, refuses_a_rival: bool) -> None:
        path = self.path
        if self.claim is not None and self.claim.has_lapsed():
            self.release()
        if self._is_taken:
            return
        claim = self.claim = self.claim or (
            DiskClaim(path) if isinstance(path, Path) else StoreClaim(path, self._lineage.run)
        )
        try:
            listings = {name: entries(path / name) for name in checkpoint_names(path)}
            claim.check()  # So whatever is unfinished in those is a displaced run's.
            if refuses_a_rival:
                self._refuse_a_rival()
        except CheckpointError:
            self.release()
            raise
        self._survey(listings)
        self._is_taken = True

    def is_resumed_from(self) -> bool:
        """Whether `resume_from` is the folder itself, and not one checkpoint in it."""
        asked = self._lineage.resume_from
        return asked is not None and asked.resolve() == self.path.resolve()

    def has_moved_on(self) -> bool:
        """Whether its newest checkpoint is no longer the one that this run has read."""
        newest, resumed = self._find_the_newest(), self._lineage.resumed
        return (newest and newest.path.name) != (resumed and resumed.path.name)

    def join(self) -> None:
        """Make sure that this run's resumable saves may come after those that are here."""
        if self._has_joined:
            return
        if (named := self._find_the_named()) is not None:
            self._set_aside(named, False)
            if self._find_a_rival() is not None:
                self._set_aside_after(named, self.checkpoints())
        elif self.is_kept or self.is_resumed_from():
            self._refuse_a_rival()
        elif self._find_a_rival() is not None:
            resumable = [each for each in self.checkpoints() if each.resumable]
            self._is_a_guest = any(c.by_checkpointer or c.run is None for c in resumable)
            self._has_rivals = not self._is_a_guest
        self._has_joined = True

    def new_path(self, kind: str, step: int) -> Location:
        """A step that is saved again gets a number, since nothing is ever overwritten."""
        stem = f"{kind}-{step:08d}"
        if isinstance(self.path, Path):  # Training must not wait for a store that is down.
            self._names.update(checkpoint_names(self.path))
        taken = [order_of(n)[1] for n in self._names if n.partition(".")[0] == stem]
        name = f"{stem}.{max(taken) + 1}" if taken else stem
        # Steps only rise, so a long run need not remember the names of the earlier ones.
        self._names -= {n for n in self._names if n.startswith(kind) and order_of(n)[0] < step}
        self._names.add(name)
        return self.path / name

    def draft(self, path: Location) -> Draft[Any]:
        is_aside = self._is_a_guest and path.name.startswith("step")
        return _draft_at(path, self._lineage.describe(), self._confirmed().check, is_aside)

    def add(self, draft: Draft[Any]) -> None:
        """Call this once `draft` is committed, and before that is reported."""
        saved = parse_manifest(draft.path, draft.manifest.encode(), draft.is_set_aside)
        if saved.by_checkpointer:
            self._known[saved.path.name] = saved
        if saved.is_set_aside:
            get_logger().warning(
                f"{saved.path} is set aside, since its folder has the checkpoints of another "
                "run's Checkpointer. To use it, give its own path"
            )
        elif saved.resumable:
            if self._has_rivals:
                self._set_aside_after(saved, [c for c in self.checkpoints() if c.resumable])
            while self._abandoned and order_of(self._abandoned[0].name) < order_of(draft.path.name):
                forget(self._abandoned.pop(0))

    def release(self) -> None:
        if self.claim is not None:
            self.claim.release()
        self.claim, self._is_taken, self._has_joined = None, False, False
        self._is_a_guest = self._has_rivals = False

    def _confirmed(self) -> Claim:
        """Call this before changing anything. Until then, the folder can be given back."""
        assert self.claim is not None
        self.claim.confirm()
        return self.claim

    def _survey(self, listings: dict[str, dict[str, int | None]]) -> None:
        """Read the manifests, and clear away what earlier owners did not finish."""
        self._known.clear()
        self._names.update(listings)
        for name, inside in listings.items():
            if isinstance(path := self.path / name, Url) and not is_committed(path, inside):
                self._confirmed()
                abandon(path, inside)
                self._abandoned.append(path)
            elif (checkpoint := unless_damaged(path, inside)) is not None:
                self._known[name] = checkpoint
        for leftover in self.path.glob(PARTIAL + "*") if isinstance(self.path, Path) else ():
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()

    def _find_the_newest(self) -> Checkpoint | None:
        """The one that a resume would choose."""

        def verify(checkpoint: Checkpoint) -> None:
            if not self._lineage.includes(checkpoint):
                checkpoint.verify()

        found = newest_in(self.path, verify, faults=[])
        return None if found is None else found[0]

    def _find_the_named(self) -> Checkpoint | None:
        """The checkpoint here that `resume_from` names, if it does."""
        resumed = self._lineage.resumed
        if resumed is None or self.is_resumed_from():
            return None
        is_here = resumed.path.parent.resolve() == self.path.resolve()
        is_listed = is_here and NAME.fullmatch(resumed.path.name)
        return self._known.get(resumed.path.name, resumed) if is_listed else None

    def _find_a_rival(self) -> Checkpoint | None:
        newest = self._find_the_newest()
        return None if newest is None or self._lineage.includes(newest) else newest

    def _refuse_a_rival(self) -> None:
        if self._find_the_named() is None and (rival := self._find_a_rival()) is not None:
            raise CheckpointError(
                f"{self.path} holds {rival.path.name} of an earlier run, which this one does not "
                "descend from. Start with resume_from= that folder, or use another"
            )

    def _set_aside_after(self, chosen: Checkpoint, others: list[Checkpoint]) -> None:
        """The newest goes last, so that a crash in between changes nothing for a resume."""
        for each in others:
            if order_of(each.path.name) > order_of(chosen.path.name):
                self._set_aside(each, True)
                get_logger().warning(f"{each.path} is set aside in favour of {chosen.path.name}")

    def _set_aside(self, checkpoint: Checkpoint, aside: bool) -> None:
        if checkpoint.is_set_aside != aside:
            self._confirmed()
            checkpoint.set_aside(aside)
            self._known[checkpoint.path.name] = replace(checkpoint, is_set_aside=aside)


class Folders:
    """All the folders of one run. In a job, only the process that `writes` takes any."""

    def __init__(self, supervisor: Supervisor, resume_from: Location | None, writes: bool) -> None:
        self.lineage = Lineage(resume_from)
        self.reserved: list[_Folder] = []
        """Those that plugins have asked for, as one does that is going to save."""
        self._writes, self._has_started = writes, False
        self._held: dict[Location, _Folder] = {}
        """By their real paths, with the one that was used last at the end."""
        self._unwritten: dict[Location, _Folder] = {}
        """By the paths that have been handed out, until those are written."""
        self._thread = supervisor.executor("folders")
        supervisor.defer(lambda: self._thread.submit(self._release))

    async def reserve(self, path: PathName, is_kept: bool) -> CheckpointFolder:
        """Have a folder taken ahead of the first save, and until the run ends."""
        return await self._thread.run(self._reserve, locate(path), is_kept)

    def take_the_reserved(self, resumed: Checkpoint | None) -> bool:
        """Returns whether the run has to read again what it resumes from."""
        self.lineage.go_on_from(resumed)
        folders = self.reserved if self._writes else []
        # In the folder that it resumes from, the run takes up whatever has become the newest.
        strict = [folder for folder in folders if folder.is_kept and not folder.is_resumed_from()]
        for folder in strict:
            folder.check_before_taking()
        for folder in folders:
            folder.take(refuses_a_rival=folder in strict)
        return any(folder.is_resumed_from() and folder.has_moved_on() for folder in folders)

    def start(self, resumed: Checkpoint | None) -> None:
        """Call this once the run has the state of what it has `resumed` from."""
        self.lineage.go_on_from(resumed)
        self._has_started = True
        for folder in self.reserved:
            if folder.is_kept and self._writes:
                folder.join()

    async def check_shared(self, coordinator: Coordinator) -> None:
        """Refuse, in every process, a reserved folder that any of them does not see."""
        await self._thread.run(self._check_shared, coordinator)

    async def new_path(
        self, folder: PathName, kind: str, step: int, is_kept: bool = False
    ) -> Location:
        """The path of the next checkpoint of that `kind`, "step" or "best"."""
        if not self._writes:
            return locate(folder) / f"{kind}-{step:08d}"
        return await self._thread.run(self._new_path, locate(folder), kind, step, is_kept)

    @contextmanager
    def drafting(self, path: Location) -> Iterator[Draft[Any]]:
        """The block writes and commits the draft. `path` is from rank 0's `new_path`."""
        if not self._writes:
            yield _draft_at(path)
            return
        try:
            yield (draft := self._unwritten[path].draft(path))
            self._unwritten[path].add(draft)
        finally:
            del self._unwritten[path]

    def _find(self, path: Location, is_kept: bool) -> _Folder:
        real = path.resolve()
        folder = self._held.pop(real) if real in self._held else _Folder(path, self.lineage)
        self._held[real] = folder
        folder.is_kept |= is_kept
        in_use = [folder, *self.reserved, *self._unwritten.copy().values()]
        idle = [key for key, each in self._held.items() if not (each.is_kept or each in in_use)]
        for key in idle[:-_MOST_HELD]:
            self._held.pop(key).release()
        return folder

    def _take(self, folder: _Folder, is_resumable: bool) -> None:
        if is_strict := is_resumable and (folder.is_kept or folder.is_resumed_from()):
            folder.check_before_taking()
        folder.take(refuses_a_rival=is_strict)
        if is_resumable:
            folder.join()

    def _reserve(self, path: Location, is_kept: bool) -> _Folder:
        if (folder := self._find(path, is_kept)) not in self.reserved:
            self.reserved.append(folder)
        if self._writes and self._has_started:
            self._take(folder, is_resumable=is_kept)
        elif self._writes:
            folder.try_out()
        return folder

    def _new_path(self, where: Location, kind: str, step: int, is_kept: bool) -> Location:
        folder = self._find(where, is_kept)
        with patiently():
            self._take(folder, is_resumable=kind == "step")
        self._unwritten[path := where / folder.new_path(kind, step).name] = folder
        return path

    def _check_shared(self, coordinator: Coordinator) -> None:
        channel, own = coordinator.control, [with_its_password(f.path) for f in self.reserved]
        folders, run = channel.broadcast((own, self.lineage.run))
        for folder in map(locate, folders):
            trial = folder / (PARTIAL + run)
            if self._writes:
                trial.write_bytes(b"")
            channel.any_of(True)
            try:
                sees_it = trial.name in entries(folder)
            except (OSError, StoreError):
                sees_it = False
            seen = channel.all_gather(sees_it)
            if self._writes:
                trial.unlink()
            if not all(seen):
                raise CheckpointError(
                    f"each process of a sharded job writes its own shards, and rank "
                    f"{seen.index(False)} does not see rank 0's {folder}. Use a folder that all "
                    "machines share, or a URL such as s3://bucket/checkpoints"
                )

    def _release(self) -> None:
        while self._held:
            self._held.popitem()[1].release()


def _draft_at(path: Location, *details: Any) -> Draft[Any]:
    return StoreDraft(path, *details) if isinstance(path, Url) else LocalDraft(path, *details)
