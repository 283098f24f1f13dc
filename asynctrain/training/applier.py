"""What `update.apply` does: the hooks and so the sync, the finite check, and the step."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

from ..errors import NonFiniteError, blame
from ..events.types import GradientsReady
from ..loss import Means, Scored
from ..runtime.clock import SYNC
from .accumulator import Pending
from .announcer import Announcer
from .context import Peers
from .lockstep import Lockstep
from .optimization import Optimization
from .optimizers import Optimizers
from .passes import Passes
from .recipe import Name, Recipe
from .reports import Applied, Report
from .worker import UpdateInProgress, Worker

MAX_NONFINITE_SERIES = 50

_Entries = dict[str, tuple[float, float]]


class Outcome:
    """What `update.apply` and `update.minimize` return. In lock-step, every replica gets the same.

    Attributes:
        skipped: Whether the step was left out, by a hook or for not being finite.
    """

    def __init__(self, skipped: bool, read: Callable[[], list[_Entries]]) -> None:
        self.skipped = skipped
        self._read = read

    @property
    def loss(self) -> float:
        """The weighted mean of the losses behind the gradients, or 0 if they had no weight."""
        return self._means.get("loss", 0.0)

    @property
    def metrics(self) -> dict[str, float]:
        """The weighted means of the losses' metrics, by name."""
        return {name: value for name, value in self._means.items() if name != "loss"}

    @cached_property
    def _means(self) -> dict[str, float]:
        means = Means()
        for entries in self._read():
            means.merge(entries)
        return means.result()

    def __repr__(self) -> str:
        return f"Outcome(loss={self.loss}, metrics={self.metrics}, skipped={self.skipped})"


class Station(NamedTuple):
    """Where a replica works, and whom it works with."""

    peers: Peers
    worker: Worker
    current: UpdateInProgress
    announcer: Announcer
    lockstep: Lockstep


class _Skipped(BaseException):
    """Passes through an optimizer, from inside its closure."""


class Applier:
    def __init__(
        self, recipe: Recipe, passes: Passes, optimizers: Optimizers, station: Station
    ) -> None:
        self._passes, self._optimizers = passes, optimizers
        self._peers, self._worker, self._current, self._announcer, self._lockstep = station
        self._skips_nonfinite = recipe.skip_nonfinite
        self._applied: list[Applied] = []
        self._rates: dict[Name, float] = {}
        self._first_measured = len(optimizers)

    def forget(self) -> None:
        """Drop what has been noted of an update that failed. Its rates hold for the next try."""
        self._applied, self._first_measured = [], len(self._optimizers)

    def apply(self, call: str, optimization: Optimization, pending: Pending) -> Outcome:
        outcome, is_finite = self._check(call, optimization, pending)
        if optimization.nonfinite_series or optimization.loss_scale or not is_finite:
            self._note_finite(optimization, is_finite)
        self._count(optimization)
        if not outcome.skipped:
            self._current.is_committed = True
            try:
                optimization.step()
            except Exception as error:
                raise self._blame(error, optimization)  # noqa: B904
        self._applied.append(Applied(optimization.name, pending.parts, outcome.skipped))
        return outcome

    def apply_with_a_closure(
        self, call: str, optimization: Optimization, evaluate: Callable[[], Pending]
    ) -> Outcome:
        """It reports the first evaluation. If any is skipped, the whole step is undone."""
        evaluations: list[tuple[list[Scored], Outcome, bool | None]] = []

        def closure() -> float:
            pending = evaluate()
            outcome, is_finite = self._check(call, optimization, pending)
            evaluations[1:] = [(pending.parts, outcome, is_finite)]
            if outcome.skipped:
                raise _Skipped
            return outcome.loss

        self._count(optimization)
        try:
            optimization.step_with(closure)
        except _Skipped:
            del evaluations[:-1]
        except Exception as error:
            raise self._blame(error, optimization)  # noqa: B904
        else:
            self._current.is_committed = True
        if not evaluations:
            raise TypeError(f"{type(optimization.optimizer).__name__} did not call its closure")
        self._note_finite(optimization, evaluations[-1][2])
        parts, outcome, _ = evaluations[0]
        self._applied.append(Applied(optimization.name, parts, outcome.skipped))
        return outcome

    def report(self, is_skipped: bool) -> Report:
        """Call once at the end of each update. It `is_skipped` if its function was not called."""
        current, applied, rates = self._current, self._applied, self._rates
        self._applied, self._rates, self._first_measured = [], {}, len(self._optimizers)
        if len(rates) < len(self._optimizers):
            unused = [each for name, each in self._optimizers.items() if name not in rates]
            rates |= {each.name: each.shared.rate.advance(each.shared.replica) for each in unused}
        if len(applied) > 1:
            order = list(self._optimizers)
            applied.sort(key=lambda each: order.index(each.optimizer))
        lr = rates[applied[0].optimizer if applied else self._optimizers.first.name]
        for each in applied:
            is_skipped |= each.skipped
        return Report(current.step, current.epoch, applied, lr, is_skipped)

    def _check(
        self, call: str, optimization: Optimization, pending: Pending
    ) -> tuple[Outcome, bool | None]:
        """Send GradientsReady. Return the outcome and, if it was checked, whether all is finite."""
        current, worker, peers = self._current, self._worker, self._peers
        gradients, parts, was_skipped = optimization.gradients, pending.parts, current.is_skipped
        if self._lockstep.is_active:
            self._lockstep.meet(call, None)
        current.skips_together = False
        if GradientsReady in peers.bus.delivery.wanted:
            self._announcer.emit(
                GradientsReady(
                    replica=worker.number,
                    step=current.step,
                    epoch=current.epoch,
                    weight=pending.weight,
                    optimizer=optimization.name,
                )
            )
            gradients.refresh()
        if optimization.clip_norm is not None:
            self._measure(optimization)
        values = gradients.values()
        # Beside others, a replica with nothing to learn from keeps its place in the schedule.
        skipped = current.is_skipped or (peers.bus.services.replicas == 1 and not (parts or values))
        current.is_skipped = was_skipped
        checked = self._skips_nonfinite and not skipped
        nonfinite = checked and not self._passes.are_finite(values, parts)
        read = partial(self._read, parts)
        if self._lockstep.is_active:
            everyone = self._lockstep.meet(call, (skipped, nonfinite, read()[0]))
            skips, faults, entries = zip(*everyone, strict=True)
            skipped, nonfinite, read = any(skips), any(faults), partial(list, entries)
            current.skips_together = True
        elif current.skips_together:
            with worker.track.doing(SYNC):
                skipped, nonfinite = peers.group.any_of(worker.index, skipped, nonfinite)
        counts = self._skips_nonfinite and not skipped and (values or nonfinite)
        if parts and not values and not skipped and optimization.name is not None:
            peers.bus.supervisor.warn_once(
                f"the loss gave no gradient to any parameter of {_named(optimization)}. "
                "Check that it is the right one, and that the loss does not detach what it trains"
            )
        return Outcome(skipped or nonfinite, read), not nonfinite if counts else None

    def _measure(self, optimization: Optimization) -> None:
        """Ahead of the finite check, so that on a GPU the two share one read."""
        norm = optimization.norm = optimization.gradients.norm()
        place = list(self._optimizers).index(optimization.name)
        if norm is not None and place < self._first_measured:
            self._first_measured = place
            self._current.recorded["grad_norm"] = norm.item() if norm.is_cpu else norm

    def _read(self, parts: list[Scored]) -> list[_Entries]:
        return [self._passes.means_of(parts).entries]

    def _count(self, optimization: Optimization) -> None:
        """A rate is advanced once in each update, however often its optimizer steps."""
        replica, rate, applies, _ = optimization.shared
        applies[replica] += 1
        if optimization.name not in self._rates:
            self._rates[optimization.name] = rate.advance(replica)

    def _blame(self, error: Exception, optimization: Optimization) -> BaseException:
        return blame(error, f"{_named(optimization)} or scheduler {self._current.where()}")

    def _note_finite(self, optimization: Optimization, is_finite: bool | None) -> None:
        if is_finite is None:
            return
        optimization.note_finite(is_finite)
        series, number, current = optimization.nonfinite_series, self._worker.number, self._current
        if series == 1 and not (current.skips_together and number):
            named = {} if optimization.name is None else {"optimizer": optimization.name}
            log = self._peers.bus.supervisor.log(replica=number, step=current.step, **named)
            # In float16, an overflow now and then is how the loss scale is found.
            say = log.warning if optimization.loss_scale is None else log.info
            say("skipped an update whose loss or gradients are not finite")
        elif series >= MAX_NONFINITE_SERIES:
            whose = "" if optimization.name is None else f" of {_named(optimization)}"
            error = NonFiniteError(
                f"the loss or gradients{whose} were not finite in {series} updates in a row; lower "
                "the learning rate, set clip_norm, or look for NaN in the data"
            )
            raise blame(error, f"the finite check {current.where()}")


def _named(optimization: Optimization) -> str:
    return "the optimizer" + ("" if optimization.name is None else f" {optimization.name!r}")
