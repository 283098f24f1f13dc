"""One copy of the model in training, and the one function that updates it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import nn

from ..errors import NonFiniteError, blame
from ..events.hooks import Steps, drive
from ..events.scope import Scope
from ..events.types import FREQUENT, GradientsReady, PostUpdate, PreUpdate, ReplicaEvent
from ..loss import LossFunction
from ..models.members import Members
from ..models.switches import Switches
from ..runtime.clock import COMPUTING, SYNC
from ..runtime.devices import Staged
from ..runtime.randomness import RandomStream
from .context import Peers, ReplicaContext
from .optimization import Optimization
from .passes import Passes
from .recipe import Recipe
from .reports import Report, Reports
from .worker import UpdateInProgress, Worker

MAX_NONFINITE_SERIES = 50


class Replica:
    """Puts `Passes`, `Optimization` and the hooks in their order, on a `Worker`'s thread.

    It is made on that thread, and touched only there, or by a hook while that thread is parked.
    """

    def __init__(
        self,
        recipe: Recipe,
        model: nn.Module,
        loss: LossFunction,
        worker: Worker,
        random: RandomStream,
        peers: Peers,
        pace: Callable[[], int] | None,
    ) -> None:
        members, warn = Members(model), peers.bus.supervisor.warn_once
        self.model, self.worker = model, worker
        self.optimization = Optimization(recipe, model, members, random, pace)
        gradients = self.optimization.gradients
        self.passes = Passes(recipe, model, loss, members, gradients, worker.device, random, warn)
        self.reports = Reports(peers.bus, worker.device, worker.number)
        self.current = UpdateInProgress()
        self.steps = peers.steps
        self._peers = peers
        self._skips_nonfinite = recipe.skip_nonfinite
        self._switches = Switches(model)
        self._plugin_states: dict[str, dict[str, Any]] = {}
        shared = (peers, worker, model, self.optimization, self.current, self._plugin_states)
        self._scope = Scope(worker.thread, worker.track, partial(ReplicaContext, *shared))
        self._at_the_right_rate = partial(peers.rate.step, worker.index)

    @property
    def step(self) -> int:
        return self.steps[self.worker.index]

    def update(self, staged: Sequence[Staged], epoch: int) -> Steps:
        """Make one update from `staged`, which is empty for a replica without data."""
        peers, worker, current = self._peers, self.worker, self.current
        passes, optimization, gradients = (
            self.passes,
            self.optimization,
            self.optimization.gradients,
        )
        bus, number, step = peers.bus, worker.number, self.step + 1
        if bus.congested:
            worker.track.switch(None)
            yield bus.catch_up
        worker.track.switch(COMPUTING)
        gradients.refresh()
        gradients.clear()
        passes.buffers.save()
        current.batches = tuple([worker.device.receive(each) for each in staged])
        current.is_skipped = current.skips_together = False
        if PreUpdate in bus.delivery.wanted:
            yield from self._emit(PreUpdate(replica=number, step=step, epoch=epoch))
            gradients.refresh()
            passes.buffers.save()

        scale = 1.0 if optimization.loss_scale is None else optimization.loss_scale.value
        parts = [] if current.is_skipped else passes.run(current.batches, scale, self._where)
        if GradientsReady in bus.delivery.wanted:
            weight = sum([part.weight for part in parts], 0.0)
            yield from self._emit(
                GradientsReady(replica=number, step=step, epoch=epoch, weight=weight)
            )
            gradients.refresh()

        values = gradients.values()
        # Beside others, a replica with nothing to learn from keeps its place in the schedule.
        skipped = current.is_skipped or (bus.services.replicas == 1 and not parts and not values)
        checked = self._skips_nonfinite and not skipped
        nonfinite = checked and not passes.are_finite(values, parts)
        if current.skips_together:
            with worker.track.doing(SYNC):
                skipped, nonfinite = peers.group.any_of(worker.index, skipped, nonfinite)
        if self._skips_nonfinite and not skipped and (values or nonfinite):
            optimization.note_finite(not nonfinite)
            if nonfinite:
                self._report_nonfinite()
        skipped |= nonfinite

        lr = peers.rate.advance(worker.index)
        current.is_committed = True
        if skipped:
            passes.buffers.restore()
        else:
            try:
                optimization.step(self._at_the_right_rate)
            except Exception as error:
                raise blame(error, f"the optimizer or scheduler {self._where()}")  # noqa: B904

        peers.steps[worker.index] = step
        is_read = checked or not worker.device.is_async
        self.reports.add(Report(step, epoch, parts, lr, skipped), is_read=is_read)
        hooks = bus.hooks.on(PostUpdate)
        if hooks and any(handler.is_due_at(step) for _, handler in hooks):
            self.reports.settle()  # That tells the observers.
            yield from self._emit(self.reports.last, observed=False)
        current.batches, current.is_committed = (), False

    def undo(self) -> None:
        """Forget an update that failed before it reached the optimizer."""
        self.optimization.gradients.refresh()
        self.optimization.gradients.clear()
        if self.current.batches:
            self.passes.buffers.restore()
        self.current.batches = ()

    async def emit(self, kind: type[ReplicaEvent]) -> None:
        await drive(
            self.worker.thread, self._emit(kind(replica=self.worker.number, step=self.step))
        )

    def state_dict(self, stand_in: nn.Module | None = None) -> dict[str, Any]:
        """All but the weights. It holds live tensors. `stand_in` is for a model being scored."""
        return {
            "step": self.step,
            "switches": self._switches.state_dict(stand_in),
            "plugins": self._plugin_states,
            **self.optimization.state_dict(),
            **self.passes.state_dict(),
            **self.reports.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call before the weights are loaded."""
        if (warning := self.optimization.load_state_dict(state)) and not self.worker.number:
            self._peers.bus.supervisor.log().warning(warning)
        self._switches.load_state_dict(state["switches"])
        self.passes.load_state_dict(state)
        self.reports.load_state_dict(state)
        self._plugin_states.update(state["plugins"])
        self.steps[self.worker.index] = state["step"]

    def _emit(self, event: object, observed: bool = True) -> Steps:
        bus = self._peers.bus
        observed &= type(event) in bus.delivery.observed or not isinstance(event, FREQUENT)
        if observed:
            self.reports.settle()  # Those of earlier updates come first.
        yield from bus.emit(event, self._scope, observed=observed)
        if bus.hooks.on(type(event)):
            self._peers.group.events_passed[self.worker.index] += 1

    def _report_nonfinite(self) -> None:
        series, number = self.optimization.nonfinite_series, self.worker.number
        if series == 1 and not (self.current.skips_together and number):
            log = self._peers.bus.supervisor.log(replica=number, step=self.step + 1)
            # In float16, an overflow now and then is how the loss scale is found.
            say = log.warning if self.optimization.loss_scale is None else log.info
            say("skipped an update whose loss or gradients are not finite")
        elif series >= MAX_NONFINITE_SERIES:
            error = NonFiniteError(
                f"the loss or gradients were not finite in {series} updates in a row; lower the "
                "learning rate, set clip_norm, or look for NaN in the data"
            )
            raise blame(error, f"the finite check {self._where()}")

    def _where(self) -> str:
        return f"(replica {self.worker.number}, step {self.step + 1})"
