"""Updates from an `Inbox`, in which a bad sample fails alone and the rest are trained."""

import math
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..batch import Staged, copy_batch
from ..collating import ALONE, UNLIKE, NumberTypes, collate_samples
from ..distributed.team import RETRY, Retry
from ..errors import NonFiniteError, StateError, blame
from ..models.borrowing import back_up
from ..models.graph import LINKS, MANY, Graph
from ..models.losses import own_state
from ..models.members import BufferBackup, named_tensors
from ..models.memory import keep
from ..runtime.claims import live_models
from ..runtime.devices import check_alive
from ..runtime.indices import checking_indices
from .optimizers import Optimization
from .replica import DryRunOver, NotFinite, Replica
from .reports import Report

_Sample = tuple[int, Any]
_LONG_SERIES = 100
_BUFFERS_LEAP, _GRADIENTS_LEAP = 100.0, 1000.0
_SETTLED, _EARLY_SLACK = 16, 1e4  # The first few samples say little of how large others may be.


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

    If an update fails, all that it did is undone, in every replica that is in lock-step. Dry runs
    then find the samples to blame, and it is made without them.
    """

    def __init__(self, intake: Intake, replica: Replica) -> None:
        self._intake, self._replica = intake, replica
        self._stateful = own_state(replica.function, replica.model)
        self._batches: list[list[_Sample]] = []
        self._failed: list[tuple[int, Exception | str]] = []
        """Those that have a reason in place of an error go back to the inbox."""
        self._series = self._samples = 0
        self._before: tuple[Any, list[Any]] = (None, [])
        self.journal: Journal | None = None
        """Only an update function needs one, since it may fail after a step."""
        self._norms: dict[object, float] = {}
        self._largest: dict[object, float] = {}
        is_double = any(p.dtype is torch.float64 for p in replica.model.parameters())
        self._numbers = NumberTypes(torch.float64 if is_double else torch.float32)

    def collate(self, staged: Sequence[Staged]) -> tuple[Any, ...]:
        """The update's batches, without the samples that cannot be collated."""
        replica = self._replica
        self._batches, self._failed = [s.batch.samples for s in staged if s.batch.samples], []
        losses = [keep(part.state_dict()) for part in self._stateful]
        self._before = (replica.random.states, losses)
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
                return self._attempt()
            except Retry as retry:
                error = retry.error
            except Exception as caught:
                if replica.is_in_a_hook or (replica.is_committed and not self.journal):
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
            why = (
                f"update {report.step} was skipped: by a hook, for not being finite, or for having "
                "a weight of 0, as when all of its labels are ignored"
            )
            trained, failed = [], failed + [(number, StateError(why)) for number in trained]
        errors = [error for _, error in self._failed if isinstance(error, Exception)]
        before, self._series = self._series, 0 if trained else self._series + len(errors)
        if before < _LONG_SERIES <= self._series:
            self._replica.supervisor.log().error(
                f"{self._series} samples in a row were bad, so the fault may be in the loss, "
                f"collate or the model. The last one's error was {errors[-1]!r}"
            )
        if trained:
            self._numbers.settle()
            self._samples += len(trained)
            for key, norm in self._norms.items():
                self._largest[key] = max(norm, self._largest.get(key, 1.0))
        self._intake.add_a_verdict(self._replica, trained, failed)
        self._batches, self._before, self.journal = [], (None, []), None

    def why_too_large(self, optimization: Optimization | None, buffers: BufferBackup) -> str | None:
        """Call after a backward pass that is finite. One huge number is enough to ruin a model."""
        replica, seen = self._replica, self._samples
        slack = 1 if seen >= _SETTLED else _EARLY_SLACK if seen else math.inf
        if name := buffers.find_a_leap(_BUFFERS_LEAP * slack):
            return f"this sample makes the buffer {name} not finite, or far larger than it was"
        chosen = [optimization] if optimization else replica.optimizers.values()
        if all(each.clip_norm is not None for each in chosen):
            return None
        gradients = optimization.gradients if optimization else replica.gradients
        if not (values := gradients.values()):
            return None
        key = optimization and optimization.name
        norm = self._norms[key] = gradients.total_norm(values).item()
        if not norm < _GRADIENTS_LEAP * slack * self._largest.get(key, math.inf):
            return f"this sample makes the gradients' norm {norm:.3g}, far more than any before it"
        return None

    def _attempt(self) -> bool:
        self._norms = {}
        self.journal = Journal(self._replica) if self._replica.is_custom else None
        with checking_indices(self._replica.device.where):
            return self._replica.attempt(may_be_undone=False)

    def _undo(self, error: Exception | None) -> None:
        check_alive(self._replica.device.where)
        if not self._replica.undo():
            raise error or StateError("an update has gone too far to be made again")
        self._rewind()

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
        """Returns whether another try may go otherwise."""
        known, floats, kept = len(self._failed), self._numbers.floats, []
        for samples in self._batches:
            bad = find_bad_samples(samples, self._dry_runs, self._intake.batch_size - 1)
            self._failed += [(samples[place][0], why) for place, why in sorted(bad.items())]
            kept.append([sample for place, sample in enumerate(samples) if place not in bad])
        self._batches = list(filter(None, kept))
        return len(self._failed) > known or floats != self._numbers.floats

    def _dry_runs(self, samples: list[_Sample]) -> Exception | None:
        """If they fail, their whole numbers may have been meant as floats."""
        numbers, floats = self._numbers, self._numbers.floats
        if (error := self._dry_run(samples)) is not None:
            for reading in numbers.other_readings():
                numbers.floats = reading
                if self._dry_run(samples) is None:
                    return None
            numbers.floats = floats
        return error

    def _dry_run(self, samples: list[_Sample]) -> Exception | None:
        """Make the update, or the default one up to its step, with nobody else hearing of it."""
        replica = self._replica
        error: Exception | None = None
        self._rewind()
        before = replica.must_agree, replica.checks_each_pass, replica.is_skipped
        replica.must_agree = replica.is_skipped = False
        replica.checks_each_pass = replica.is_a_dry_run = True
        try:
            replica.batches = self._collate([samples])
            self._attempt()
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
        if collate is not collate_samples:  # It may change them, and may be given them again.
            lists = [list(map(copy_batch, samples)) for samples in lists]
        with self._replica.random if batches else nullcontext():
            collated = list(map(collate, lists))
        return self._replica.to_the_device(self._numbers(collated))

    def _rewind(self) -> None:
        replica, (random, losses) = self._replica, self._before
        if random is not None:
            replica.random.restore(random)
        for part, saved in zip(self._stateful, losses, strict=True):
            part.load_state_dict(keep(saved))


def find_bad_samples(
    samples: list[_Sample], dry_run: Callable[[list[_Sample]], Exception | None], room: int
) -> dict[int, Exception | str]:
    """By their places, the errors of the bad ones, and why others have to be tried again later.

    A sample is judged beside good ones, since a batch of one may fail for its size alone, as with
    batch norm, and since one of another shape may pass alone. The majority is trained first.
    Those that each lack a partner wait for one, but only the newest `room` of them.
    """

    def error_of(places: list[int]) -> Exception | None:
        return dry_run([samples[place] for place in sorted(places)])

    def fits_its_like(place: int) -> bool:
        """Batch norm would hide a huge value from a sample and its twin."""
        is_finite = not isinstance(bad[place], NonFiniteError)
        return error_of([place]) is None or (is_finite and error_of([place, place]) is None)

    everyone = list(range(len(samples)))
    if error_of(everyone) is None:
        return {}
    groups = sorted(_passing_groups(everyone, error_of), key=len, reverse=True)
    good = groups.pop(0) if groups else _largest_kind(everyone, error_of)
    for group in groups:
        if error_of(good + group) is None:
            good += group
    bad: dict[int, Exception | str] = {}
    for place in [place for place in everyone if place not in good]:
        if (error := error_of([*good, place])) is None:
            good.append(place)
        else:  # With none beside it, its error might be only that of a batch of one.
            bad[place] = (not good and error_of([place, place])) or error
    is_a_group = len(bad) > 1 and error_of(list(bad)) is None
    unlike = [place for place in bad if is_a_group or fits_its_like(place)]
    if len(good) == 1 and (error := error_of(good)) is not None:
        waiting = sorted(good + unlike, reverse=True)[:room]
        return bad | {good[0]: error} | dict.fromkeys(waiting, ALONE)
    return bad | dict.fromkeys(unlike, UNLIKE)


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


class Journal:
    """Make it at an update's start. Large tensors are copied only if they come to be written to.

    A table that is trained by sparse gradients is written to in every update, and only in a few
    rows. So of it, and of its optimizer's state, only those rows are kept, just before each step.
    """

    def __init__(self, replica: Replica) -> None:
        model, optimizations = replica.model, replica.optimizers.values()
        kinds = (nn.Embedding, nn.EmbeddingBag)
        tables: list[Any] = [m.weight for m in model.modules() if isinstance(m, kinds) and m.sparse]
        self._by_rows = {
            each: {table: [table, *_rows_of_the_state(each, table)] for table in tables}
            for each in optimizations
        }
        apart = {id(t) for own in self._by_rows.values() for group in own.values() for t in group}
        apart.update(map(id, (*live_models(), *model.modules())))

        def leads_on(node: Any) -> bool:
            is_long = isinstance(node, list | set) or hasattr(type(node), "maxlen")
            return not (
                id(node) in apart or isinstance(node, LINKS) or (is_long and len(node) > MANY)
            )

        roots: list[Any] = [replica.update_state, *named_tensors(model).values()]
        roots += [each.optimizer for each in optimizations]
        roots += [each.schedule.scheduler for each in optimizations]
        nodes = Graph(roots, leads_on).nodes
        back_up([node for key, node in nodes.items() if key not in apart], undo := ExitStack())
        for each in optimizations:
            undo.callback(setattr, each.schedule, "step", each.schedule.step)
            applies = each.rate.applies
            undo.callback(applies.__setitem__, replica.index, applies[replica.index])
        self._undo, self.rewind = undo, undo.close

    def before_a_step(self, optimization: Optimization) -> None:
        for table, tensors in self._by_rows[optimization].items():
            if table.grad is None:
                continue
            state = optimization.optimizer.state.get(table, {}).values()
            # A sparse momentum moves the rows of earlier updates too.
            is_local = table.grad.is_sparse and not any(getattr(e, "is_sparse", 0) for e in state)
            rows = table.grad.coalesce().indices()[0] if is_local else slice(None)
            for tensor in tensors:
                self._undo.callback(tensor.data.__setitem__, rows, tensor.data[rows].clone())


def _rows_of_the_state(optimization: Optimization, table: Tensor) -> list[Tensor]:
    state = optimization.optimizer.state.get(table, {}).values()
    return [
        e for e in state if isinstance(e, Tensor) and not e.is_sparse and e.shape == table.shape
    ]
