"""Updates from an `Inbox`, in which a bad sample fails alone and the rest are trained."""

import copy
import math
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol, cast

from torch.utils.data import default_collate

from ..batch import copy_batch
from ..errors import NonFiniteError, StateError, blame
from ..models.losses import own_state
from ..models.memory import keep
from ..runtime.devices import Staged
from .lockstep import NotFinite, Retry, TrialOver
from .reports import Report
from .sifting import Sifter
from .update import Tools

_Sample = tuple[int, Any]
_LONG_SERIES = 100


class Verdicts:
    """Tells the inbox what became of its samples, once `run.step` has come that far."""

    def __init__(
        self, tell: Callable[[int, list[int], list[Any]], None], in_lockstep: bool
    ) -> None:
        self._tell, self._in_lockstep = tell, in_lockstep
        self._mutex = threading.Lock()
        self._held: list[tuple[int, list[int], list[Any]]] = []
        self._reached = 0

    def add(self, replica: int, step: int, trained: list[int], failed: list[Any]) -> None:
        with self._mutex:
            self._held.append((step, trained, failed))
            self._reached = step if replica == 0 else self._reached
            most = self._reached if self._in_lockstep else math.inf
            for verdict in self._held:
                if verdict[0] <= most and (verdict[1] or verdict[2]):
                    self._tell(*verdict)
            self._held = [verdict for verdict in self._held if verdict[0] > most]


class Intake(NamedTuple):
    """What the replicas of a run are told about its inbox."""

    collate: Callable[[list[Any]], Any]
    batch_size: int
    verdicts: Verdicts


class Updater(Protocol):
    def call_the_function(self, may_be_undone: bool) -> Report: ...

    def undo(self) -> bool: ...


class Screen:
    """One replica's. An update is first tried whole, so samples cost nothing until one is bad.

    If it fails before any weight has changed, all that it did is undone, in every replica that is
    in lock-step. Dry runs then find the samples to blame, and the update is made without them.
    """

    def __init__(self, intake: Intake, tools: Tools, function: Callable[..., Any]) -> None:
        self._intake, self._tools = intake, tools
        self._stateful = own_state(function, tools.model)
        self._parcels: list[list[_Sample]] = []
        self._failed: list[tuple[int, Exception | None]] = []
        """Those without an error go back to the inbox."""
        self._series = 0
        self._before: tuple[Any, dict[str, Any], list[Any]] = (None, {}, [])

    def open(self, staged: Sequence[Staged], replica: Updater) -> tuple[Any, ...]:
        """Collate the update's batches, without the samples that keep that from working."""
        tools = self._tools
        self._parcels, self._failed = [s.batch.samples for s in staged if s.batch.samples], []
        losses = [keep(part.state_dict()) for part in self._stateful]
        self._before = (tools.passes.random.states, _one_level_deep(tools.state), losses)
        if losses:  # The replicas share these, and none may have begun to change them.
            tools.lockstep.meet("the start of an update", None)
        try:
            return self._collate(self._parcels)
        except Exception as error:
            if not self._drop_the_bad(replica):
                raise blame(error, f"the Inbox's collate {tools.current.where()}")  # noqa: B904
        self._rewind()
        return self._collate(self._parcels)

    def run(self, replica: Updater) -> Report:
        tools, current = self._tools, self._tools.current
        current.screens = True
        while True:
            error = None
            try:
                return replica.call_the_function(may_be_undone=True)
            except Retry as retry:
                error = retry.error
            except Exception as caught:
                if current.is_in_a_hook or current.is_committed:
                    raise
                error = caught
            if error is not None:
                tools.lockstep.call_for_a_retry()
            if not replica.undo():
                raise error or StateError(
                    "an update has moved weights by hand, and cannot be retried"
                )
            self._prepare_a_retry(replica, error)

    def settle(self, report: Report) -> None:
        """Call once the update is over, hooks and all."""
        current, samples = self._tools.current, [n for parcel in self._parcels for n, _ in parcel]
        trained, failed = samples, self._failed
        if report.skipped and not current.has_stepped:
            why = f"update {report.step} was skipped, by a hook or for not being finite"
            trained, failed = [], failed + [(number, StateError(why)) for number in samples]
        errors = [error for _, error in self._failed if error is not None]
        self._series = 0 if trained else self._series + len(errors)
        self._intake.verdicts.add(self._tools.number, report.step, trained, failed)
        self._parcels, self._before = [], (None, {}, [])
        if self._series >= max(_LONG_SERIES, 2 * self._intake.batch_size + 1):
            cause = errors[-1]
            kind = NonFiniteError if isinstance(cause, NonFiniteError) else RuntimeError
            error = kind(
                f"{self._series} samples in a row were bad, so the fault is likely to be in the "
                f"loss, collate or the model. The last one's error was {cause!r}"
            )
            raise blame(error, f"the Inbox {current.where()}") from cause

    def _prepare_a_retry(self, replica: Updater, error: Exception | None) -> None:
        tools, current = self._tools, self._tools.current
        overflowed, current.overflowed = current.overflowed, []
        is_found = error is not None and self._drop_the_bad(replica)
        found, names = zip(*tools.lockstep.meet("a retry", (is_found, overflowed)), strict=True)
        if not any(found):
            if error is not None and not isinstance(error, NotFinite):
                raise error  # No sample is to blame.
            scales = [
                tools.optimizers[name].loss_scale for name in {n for each in names for n in each}
            ]
            current.screens = any(scale is not None and scale.value > 1 for scale in scales)
            for scale in filter(None, scales):
                scale.update(finite=False)
        self._rewind()
        if self._stateful:
            tools.lockstep.meet("a retry", None)
        current.batches = self._collate(self._parcels)

    def _drop_the_bad(self, replica: Updater) -> bool:
        known, kept = len(self._failed), []
        for parcel in self._parcels:
            sifter = Sifter(parcel, lambda samples: self._trial(replica, samples))
            for place, error in (bad := sifter.find()).items():
                can_wait = place == sifter.lonely and self._intake.batch_size > 1
                self._failed.append((parcel[place][0], None if can_wait else error))
            kept.append([sample for place, sample in enumerate(parcel) if place not in bad])
        self._parcels = list(filter(None, kept))
        return len(self._failed) > known

    def _trial(self, replica: Updater, samples: list[_Sample]) -> Exception | None:
        """Run the function up to its first step, with nobody else hearing of it."""
        current = self._tools.current
        error: Exception | None = None
        self._rewind()
        try:
            with self._alone():
                current.batches = self._collate([samples])
                replica.call_the_function(may_be_undone=True)
        except TrialOver:
            pass
        except Retry as retry:
            error = NonFiniteError(*retry.error.args) if retry.error else None
        except Exception as caught:
            error = cast(Exception, blame(caught, f"the Inbox's collate {current.where()}"))
        current.overflowed = []
        if not replica.undo():
            raise error or StateError("an update has moved weights by hand, and cannot be retried")
        return error and _without_frames(error)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        lockstep, current = self._tools.lockstep, self._tools.current
        before = lockstep.is_active, current.screens, current.is_skipped
        lockstep.is_active, current.screens, current.is_skipped = False, True, False
        current.is_a_trial = True
        try:
            yield
        finally:
            lockstep.is_active, current.screens, current.is_skipped = before
            current.is_a_trial = False

    def _collate(self, parcels: list[list[_Sample]]) -> tuple[Any, ...]:
        collate, device = self._intake.collate, self._tools.device
        lists = [[value for _, value in parcel] for parcel in parcels]
        if collate is not default_collate:  # It may change them, and may be given them again.
            lists = [list(map(copy_batch, samples)) for samples in lists]
        with self._tools.passes.random if parcels else nullcontext():
            batches = list(map(collate, lists))
        return tuple(device.receive(device.stage(batch)) for batch in batches)

    def _rewind(self) -> None:
        tools, (random, state, losses) = self._tools, self._before
        if random is not None:
            tools.passes.random.restore(random)
        tools.state.clear()
        tools.state.update(_one_level_deep(state))
        for part, saved in zip(self._stateful, losses, strict=True):
            part.load_state_dict(keep(saved))


def _one_level_deep(state: dict[str, Any]) -> dict[str, Any]:
    return {
        name: copy.copy(value) if isinstance(value, list | dict | set | deque) else value
        for name, value in state.items()
    }


def _without_frames(error: Exception) -> Exception:
    """A ticket may be kept for long, and the frames of its error would keep the whole run."""
    traceback.clear_frames(error.__traceback__)
    error.__context__ = None
    return error
