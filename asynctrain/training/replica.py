"""One copy of the model in training, and the order of what happens in one update of it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

from torch import nn

from ..batch import count_rows
from ..errors import StateError, blame
from ..events.context import Context
from ..events.plugin import Plugin
from ..events.registry import Registered
from ..events.scope import Scope
from ..events.types import PreUpdate, ReplicaEvent
from ..models.members import Members, fingerprint_of
from ..models.switches import Switches
from ..models.writes import WriteWatch
from ..runtime.clock import COMPUTING
from ..runtime.devices import Staged
from ..runtime.executor import await_on_loop
from ..runtime.randomness import RandomStream
from ..sharding.shards import shards_of
from .accumulator import Accumulator
from .announcer import Announcer
from .applier import Applier, Station
from .context import Peers, ReplicaContext
from .draws import Draws
from .function_state import load_state, save_state
from .gradients import Gradients
from .lockstep import Lockstep, TrialOver
from .optimization import Shared
from .optimizers import Optimizers
from .passes import Passes
from .recipe import Name, Recipe
from .reports import Report, Reports
from .screening import Intake, Screen
from .sharded import ShardedGradients, ShardedLockstep, ShardedPasses
from .update import Tools, Update, run_function
from .worker import UpdateInProgress, Worker

_EDIT = Registered("run.edit", Plugin(), [], key="run.edit")


class Replica:
    """Calls the update function between the hooks, on a `Worker`'s thread.

    It is made on that thread, and touched only there, or by a hook while that thread is parked.
    `function` is the recipe's `update` or else its `loss`, as it is to be called with this model.
    """

    def __init__(
        self,
        recipe: Recipe,
        model: nn.Module,
        function: Callable[..., Any],
        worker: Worker,
        random: RandomStream,
        peers: Peers,
        shared: Mapping[Name, Shared],
        intake: Intake | None,
    ) -> None:
        self.model, self.worker, self.steps, self._peers = model, worker, peers.steps, peers
        members, is_custom = Members(model), recipe.update is not None
        shards = self.shards = shards_of(model)
        make_gradients = Gradients if shards is None else partial(ShardedGradients, shards)
        optimizers = Optimizers(recipe, model, members, random, shared, make_gradients)
        current, warn = UpdateInProgress(worker.number), peers.bus.supervisor.warn_once
        must_agree = _must_agree(peers, optimizers, is_custom or bool(intake))
        for_passes = (recipe, model, members, worker.device, random, current, warn)
        if shards is None:
            lockstep, passes = Lockstep(peers.group, worker, must_agree), Passes(*for_passes)
        else:
            lockstep = ShardedLockstep(shards, peers.group, worker)
            passes = ShardedPasses(shards, lockstep, *for_passes)
        self.optimizers, self.passes = optimizers, passes
        self.reports = Reports(peers.bus, worker.device, worker.number)
        self._function = function if is_custom else partial(_minimize, function)
        if shards is not None:
            self._function = shards.computing(lambda: current.is_in_a_hook)(self._function)
        self._switches = Switches(model)
        self._writes = WriteWatch(model) if is_custom else None
        self._plugin_states: dict[str, dict[str, Any]] = {}
        in_context = (peers, worker, model, optimizers, current, self._writes, self._plugin_states)
        scope = Scope(worker.thread, worker.track, partial(ReplicaContext, *in_context))
        self._announcer = Announcer(peers, worker.index, scope, self.reports, current)
        averages = lockstep.is_active and peers.averages_gradients
        self._tools = Tools(
            model,
            worker.number,
            worker.device,
            {},
            current,
            passes,
            optimizers,
            Accumulator(
                passes,
                optimizers,
                lockstep,
                current,
                averages=averages,
                is_custom=is_custom,
                is_sharded=shards is not None,
            ),
            Applier(
                recipe,
                passes,
                optimizers,
                Station(peers, worker, current, self._announcer, lockstep),
            ),
            lockstep,
            peers.bus.supervisor,
            is_custom,
        )
        self._screen = intake and Screen(intake, self._tools, function)
        self._is_read = recipe.skip_nonfinite

    @property
    def step(self) -> int:
        return self.steps[self.worker.index]

    def look_again(self) -> None:
        """Call when others may have changed the model or its optimizers, as while it was parked."""
        self.optimizers.gradients.refresh()

    def update(
        self,
        staged: Sequence[Staged],
        epoch: int,
        notes: dict[str, float] | None = None,
        may_be_undone: bool = False,
    ) -> None:
        """Make one update from `staged`, which is empty for a replica without data.

        `notes` are added to its metrics.
        """
        worker, tools, bus = self.worker, self._tools, self._peers.bus
        current, step = tools.current, self.steps[worker.index] + 1
        if bus.congested:
            worker.track.switch(None)
            await_on_loop(bus.catch_up)
            self.look_again()
        worker.track.switch(COMPUTING)
        tools.accumulator.begin_an_update()
        tools.passes.buffers.save()
        current.step, current.epoch, current.is_skipped = step, epoch, False
        screen = self._screen
        if screen is None:
            current.batches = tuple(map(worker.device.receive, staged))
        else:
            current.batches = screen.open(staged, self)
        if PreUpdate in bus.delivery.wanted:
            self._announcer.emit(PreUpdate(replica=worker.number, step=step, epoch=epoch))
            self.look_again()
            tools.passes.buffers.save()

        report = self.call_the_function(may_be_undone) if screen is None else screen.run(self)
        is_read = not worker.device.is_async or (self._is_read and not report.skipped)
        if notes or current.recorded:
            report, current.recorded = report._replace(notes=current.recorded | (notes or {})), {}
            is_read &= all(type(value) is float for value in (report.notes or {}).values())
        if not current.is_skipped:
            for index, batch in enumerate(current.batches):
                self.passes.samples += count_rows(batch) or _weight_of(index, report)
        current.has_stepped, current.is_committed, current.is_torn = (
            current.is_committed,
            True,
            False,
        )

        self.steps[worker.index] = step
        if self._announcer.end_the_update(report, is_read) or tools.is_custom:
            self.look_again()
        current.batches, current.is_committed = (), False
        if screen is not None:
            screen.settle(report)

    def call_the_function(self, may_be_undone: bool) -> Report:
        """The part of an update between PreUpdate and PostUpdate."""
        tools, current = self._tools, self._tools.current
        if self._writes is None:
            current.is_torn = len(self.optimizers) > 1
            run_function(self._function, Update(tools, current.batches, None))
            return tools.applier.report(is_skipped=False)
        current.weights_before = self._fingerprint() if may_be_undone else None
        batches, is_skipped = tools.lockstep.begin(current.batches, current.is_skipped)
        is_skipped |= self._screen is not None and not batches  # Every sample was bad.
        if not is_skipped:
            current.is_torn = True
            draws = Draws(self.passes.random, probes=self.passes.is_new(self._function))
            run_function(self._function, Update(tools, batches, draws))
            self._writes.look()
        if current.is_a_trial:
            raise TrialOver
        current.weights_before = None
        return tools.applier.report(is_skipped)

    def end_an_epoch(self) -> None:
        try:
            for each in self.optimizers.values():
                each.schedule.end_an_epoch()
        except Exception as error:
            where = self._tools.current.where()
            raise blame(error, f"the scheduler, at the end of an epoch {where}")  # noqa: B904

    def undo(self) -> bool:
        """Forget an update that has failed, unless it has gone too far. Returns whether it has."""
        current = self._tools.current
        if current.is_committed or current.weights_before not in (None, self._fingerprint()):
            return False
        self.look_again()
        self.optimizers.gradients.clear()
        self._tools.accumulator.begin_an_update()
        self._tools.applier.forget()
        if current.batches:
            self.passes.buffers.restore()
        current.batches, current.is_torn, current.weights_before = (), False, None
        current.is_in_a_hook = False
        current.recorded.clear()
        return True

    def check_whole(self) -> None:
        """Refuse to show the model if an update has been broken off in the middle."""
        current = self._tools.current
        if current.is_torn and (current.is_committed or self._tools.is_custom):
            raise StateError(
                f"update {current.step} was broken off half-way, so the model has the weights of "
                "no step. Go on from a checkpoint, or from a copy that was made earlier"
            )

    async def emit(self, kind: Callable[..., ReplicaEvent]) -> None:
        event = kind(replica=self.worker.number, step=self.step)
        await self.worker.thread.run(self._announcer.emit, event)

    def context_for_an_edit(self) -> Context:
        return cast(Context, self._announcer.context_of(_EDIT))

    def state_dict(self, stand_in: nn.Module | None = None) -> dict[str, Any]:
        """All but the weights. It holds live tensors. `stand_in` is for a model being scored."""
        return {
            "step": self.step,
            "switches": self._switches.state_dict(stand_in),
            "plugins": self._plugin_states,
            "update": save_state(self._tools.state, self.model),
            **self.optimizers.state_dict(),
            **self.passes.state_dict(),
            **self.reports.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call before the weights are loaded."""
        for warning in self.optimizers.load_state_dict(state):
            if not self.worker.number:
                self._peers.bus.supervisor.log().warning(warning)
        self._switches.load_state_dict(state["switches"])
        self.passes.load_state_dict(state)
        self.reports.load_state_dict(state)
        self._plugin_states.update(state["plugins"])
        self._tools.state.update(load_state(state["update"], self.worker.device.where))
        self.steps[self.worker.index] = state["step"]

    def _fingerprint(self) -> str | None:
        return None if self._writes is None else fingerprint_of(self._writes.written().values())


def _minimize(loss: Callable[..., Any], update: Update) -> None:
    """The default update function."""
    update.minimize(loss)


def _weight_of(index: int, report: Report) -> int:
    """A batch that has no rows to count has as many samples as its loss gave it weight."""
    parts = report.applied[0].parts if report.applied else []
    return int(parts[index].weight) if index < len(parts) else 0


def _must_agree(peers: Peers, optimizers: Optimizers, branches: bool) -> bool:
    """Whether the replicas have to take the same branches within an update."""
    if peers.bus.services.replicas == 1:
        return False
    for each in optimizers.values():
        if each.needs_a_closure and not peers.averages_gradients:
            raise ValueError(
                f"{type(each.optimizer).__name__} decides from the loss how often to compute it, "
                "so replicas need the same loss and gradients. Use plugins=[GradientAveraging()]"
            )
    return peers.in_lockstep and (branches or any(o.needs_a_closure for o in optimizers.values()))
