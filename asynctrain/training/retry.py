"""Updates from an `Inbox`, in which a bad sample fails alone and the rest are trained."""

import copy
import math
import threading
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, cast

from torch.utils.data import default_collate

from ..batch import Staged, copy_batch, leaves_of, refuse_a_mask
from ..distributed.team import RETRY, Retry
from ..errors import NonFiniteError, StateError, blame
from ..models.losses import own_state
from ..models.memory import keep
from .replica import DryRunOver, NotFinite, Replica
from .reports import Report

_Sample = tuple[int, Any]
_LONG_SERIES = 100


class Intake:
    """What the replicas are told of an inbox. It is given the verdict on each update's samples."""

    def __init__(
        self, collate: Callable[[list[Any]], Any], batch_size: int, tell: Callable[..., None]
    ) -> None:
        self.collate, self.batch_size, self._tell = collate, batch_size, tell
        self._mutex = threading.Lock()
        self._held: list[tuple[int, list[int], list[Any]]] = []
        self._reached = 0

    def add_a_verdict(self, replica: Replica, trained: list[int], failed: list[Any]) -> None:
        """It is passed on once `run.step` has come that far."""
        with self._mutex:
            self._held.append((replica.step, trained, failed))
            self._reached = replica.step if replica.number == 0 else self._reached
            most = self._reached if replica.team.in_lockstep else math.inf
            for verdict in self._held:
                if verdict[0] <= most and (verdict[1] or verdict[2]):
                    self._tell("verdict", *verdict)
            self._held = [verdict for verdict in self._held if verdict[0] > most]


class SampleRetry:
    """Each replica tries the full batch, and searches for bad samples only after a failure.

    If an update fails before any weight has changed, all that it did is undone, in every replica
    that is in lock-step. Dry runs then find the samples to blame, and it is made without them.
    """

    def __init__(self, intake: Intake, replica: Replica) -> None:
        self._intake, self._replica = intake, replica
        self._stateful = own_state(replica.function, replica.model)
        self._batches: list[list[_Sample]] = []
        self._failed: list[tuple[int, Exception | None]] = []
        """Those without an error go back to the inbox."""
        self._series = 0
        self._before: tuple[Any, dict[str, Any], list[Any]] = (None, {}, [])

    def collate(self, staged: Sequence[Staged]) -> tuple[Any, ...]:
        """The update's batches, without the samples that cannot be collated."""
        replica = self._replica
        self._batches, self._failed = [s.batch.samples for s in staged if s.batch.samples], []
        losses = [keep(part.state_dict()) for part in self._stateful]
        self._before = (replica.random.states, _one_level_deep(replica.update_state), losses)
        if losses:  # The replicas share these, and none may have begun to change them.
            replica.agree("the start of an update", None)
        try:
            return self._collate(self._batches)
        except Exception as error:
            if not self._drop_the_bad():
                raise blame(error, f"the Inbox's collate {replica.where()}")  # noqa: B904
        self._rewind()
        return self._collate(self._batches)

    def attempt_until_good(self) -> bool:
        replica = self._replica
        replica.checks_each_pass = True
        while True:
            try:
                return replica.attempt(may_be_undone=True)
            except Retry as retry:
                error = retry.error
            except Exception as caught:
                if replica.is_in_a_hook or replica.is_committed:
                    raise
                error = caught
            if error is not None:
                replica.agree(RETRY, None)
            self._undo(error)
            self._prepare_a_retry(error)

    def settle(self, report: Report) -> None:
        """Call once the update is over, hooks and all."""
        trained, failed = [n for samples in self._batches for n, _ in samples], self._failed
        if report.skipped and not self._replica.has_stepped:
            why = f"update {report.step} was skipped, by a hook or for not being finite"
            trained, failed = [], failed + [(number, StateError(why)) for number in trained]
        errors = [error for _, error in self._failed if error is not None]
        self._series = 0 if trained else self._series + len(errors)
        self._intake.add_a_verdict(self._replica, trained, failed)
        self._batches, self._before = [], (None, {}, [])
        if self._series >= max(_LONG_SERIES, 2 * self._intake.batch_size + 1):
            cause = errors[-1]
            kind = NonFiniteError if isinstance(cause, NonFiniteError) else RuntimeError
            error = kind(
                f"{self._series} samples in a row were bad, so the fault is likely to be in the "
                f"loss, collate or the model. The last one's error was {cause!r}"
            )
            raise blame(error, f"the Inbox {self._replica.where()}") from cause

    def _undo(self, error: Exception | None) -> None:
        if not self._replica.undo():
            raise error or StateError("an update has moved weights by hand, and cannot be retried")

    def _prepare_a_retry(self, error: Exception | None) -> None:
        replica = self._replica
        overflowed, replica.overflowed = replica.overflowed, []
        is_found = error is not None and self._drop_the_bad()
        found, names = zip(*replica.agree("a retry", (is_found, overflowed)), strict=True)
        if not any(found):
            if error is not None and not isinstance(error, NotFinite):
                raise error  # No sample is to blame.
            scales = [replica.optimizers[name].loss_scale for name in set().union(*names)]
            replica.checks_each_pass = any(scale and scale.value > 1 for scale in scales)
            for scale in filter(None, scales):
                scale.update(finite=False)
        self._rewind()
        if self._stateful:
            replica.agree("a retry", None)
        replica.batches = self._collate(self._batches)

    def _drop_the_bad(self) -> bool:
        known, kept = len(self._failed), []
        for samples in self._batches:
            bad, lonely = find_bad_samples(samples, self._dry_run)
            for place, error in bad.items():
                can_wait = place == lonely and self._intake.batch_size > 1
                self._failed.append((samples[place][0], None if can_wait else error))
            kept.append([sample for place, sample in enumerate(samples) if place not in bad])
        self._batches = list(filter(None, kept))
        return len(self._failed) > known

    def _dry_run(self, samples: list[_Sample]) -> Exception | None:
        """Make the update up to its first step, with nobody else hearing of it."""
        replica = self._replica
        error: Exception | None = None
        self._rewind()
        before = replica.must_agree, replica.checks_each_pass, replica.is_skipped
        replica.must_agree = replica.is_skipped = False
        replica.checks_each_pass = replica.is_a_dry_run = True
        try:
            replica.batches = self._collate([samples])
            replica.attempt(may_be_undone=True)
        except DryRunOver:
            pass
        except Retry as retry:
            error = NonFiniteError(*retry.error.args) if retry.error else None
        except Exception as caught:
            error = cast(Exception, blame(caught, f"the Inbox's collate {replica.where()}"))
        replica.must_agree, replica.checks_each_pass, replica.is_skipped = before
        replica.is_a_dry_run, replica.overflowed = False, []
        self._undo(error)
        if error is not None:  # A ticket may be kept for long, and these would keep the whole run.
            traceback.clear_frames(error.__traceback__)
            error.__context__ = None
        return error

    def _collate(self, batches: list[list[_Sample]]) -> tuple[Any, ...]:
        collate = self._intake.collate
        lists = [[value for _, value in samples] for samples in batches]
        if collate is not default_collate:  # It may change them, and may be given them again.
            lists = [list(map(copy_batch, samples)) for samples in lists]
        else:
            for leaf in leaves_of(lists):
                refuse_a_mask(leaf)
        with self._replica.random if batches else nullcontext():
            collated = list(map(collate, lists))
        return self._replica.to_the_device(collated)

    def _rewind(self) -> None:
        replica, (random, state, losses) = self._replica, self._before
        if random is not None:
            replica.random.restore(random)
        replica.update_state.clear()
        replica.update_state.update(_one_level_deep(state))
        for part, saved in zip(self._stateful, losses, strict=True):
            part.load_state_dict(keep(saved))


def find_bad_samples(
    samples: list[_Sample], dry_run: Callable[[list[_Sample]], Exception | None]
) -> tuple[dict[int, Exception], int | None]:
    """Their errors by their places, and the place of a good one that fails only for being alone.

    A sample is judged beside good ones, since a batch of one may fail for its size alone, as with
    batch norm, and since one of another shape may pass alone. The majority counts as good.
    """

    def error_of(places: list[int]) -> Exception | None:
        return dry_run([samples[place] for place in sorted(places)])

    everyone = list(range(len(samples)))
    if error_of(everyone) is None:
        return {}, None
    groups = sorted(_passing_groups(everyone, error_of), key=len, reverse=True)
    good = groups.pop(0) if groups else _largest_kind(everyone, error_of)
    for group in groups:
        if error_of(good + group) is None:
            good += group
    bad = {}
    for place in [place for place in everyone if place not in good]:
        if (error := error_of([*good, place])) is None:
            good.append(place)
        else:
            bad[place] = error
    if len(good) == 1 and (error := error_of(good)) is not None:
        return bad | {good[0]: error}, good[0]
    return bad, None


def _passing_groups(failing: list[int], error_of: Callable[..., object]) -> list[list[int]]:
    groups = []
    for half in (failing[: len(failing) // 2], failing[len(failing) // 2 :]):
        if len(half) > 1:
            groups += [half] if error_of(half) is None else _passing_groups(half, error_of)
    return groups


def _largest_kind(places: list[int], error_of: Callable[..., object]) -> list[int]:
    """Where every group that was tried has failed: the most that pass beside each other."""
    kinds: list[list[int]] = []
    for place in places:
        if error_of([place]) is None or error_of([place, place]) is None:
            kind = next((each for each in kinds if error_of([*each, place]) is None), None)
            if kind is None:
                kinds.append(kind := [])
            kind.append(place)
    return max(kinds, key=len, default=[])


def _one_level_deep(state: dict[str, Any]) -> dict[str, Any]:
    return {
        name: copy.copy(value) if isinstance(value, list | dict | set | deque) else value
        for name, value in state.items()
    }
