"""One copy of the model in training. `Replica.update` is one update, from top to bottom."""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from ..batch import Staged, copy_batch, count_rows, describe, map_leaves, tensors_in
from ..distributed.lookalikes import from_plain, to_plain
from ..distributed.team import Retry, Team
from ..errors import CheckpointError, NonFiniteError, StateError, blame, blaming
from ..events.bus import Bus
from ..events.context import Context, Place, Scope
from ..events.plugin import Plugin
from ..events.plugin_set import Registered
from ..events.types import FREQUENT, GradientsReady, PostUpdate, PreUpdate, TrainerEnded
from ..loss import LossFunction, Means, Scalars, Scored, Totals, unpack
from ..models.base import WriteWatch
from ..models.borrowing import Shown, eval_weights, has_modes, show
from ..models.forms import Switches, enter_train_mode
from ..models.members import BufferBackup, Members, check_fits, fingerprint_of, named_tensors
from ..runtime.clock import COMPUTING, SYNC
from ..runtime.devices import Device, open_device, set_thread_count
from ..runtime.executor import await_on_loop
from ..runtime.randomness import Draws, RandomStream
from ..torch_compat import Backward, BatchNorm
from .compiling import Compiled
from .optimizers import Gradients, Optimization, Pace, saved_by_name
from .recipe import Name, Recipe, autocast, check_trains_the_model, make_optimizer
from .reports import Applied, Report, Reports, read_parts
from .schedule import Rates
from .update import Update, call_the_function

if TYPE_CHECKING:
    from .retry import SampleRetry

T = TypeVar("T")

MAX_NONFINITE_SERIES = 50


class Pending(NamedTuple):
    """What lies behind the gradients that an optimizer has not applied yet."""

    parts: list[Scored]
    weight: float
    total: float
    """The weight of all the replicas together, where they tell each other."""


_NOTHING = Pending([], 0.0, 0.0)


class NotFinite(NonFiniteError):
    """A pass was not finite, which may be a sample's fault or the loss scale's."""


class DryRunOver(BaseException):
    """Unwinds a dry run of the default update, which has come to its step."""


class _Skipped(BaseException):
    """Passes through an optimizer, from inside its closure."""


class Replica:
    """It is touched only on its own `thread`, or by a hook while that thread is parked.

    `index` is its place in this process, and `number` its place in the whole job. It is made on the
    loop. `open` and `build` then follow on its thread.
    """

    device: Device
    model: nn.Module
    random: RandomStream
    function: Callable[..., Any]
    """The recipe's `update` or else its `loss`, as it is to be called with this model."""

    def __init__(
        self, recipe: Recipe, bus: Bus, team: Team, index: int, wake: Callable[[], None]
    ) -> None:
        self.index, self.number = index, team.coordinator.rank * len(team.steps) + index
        self.bus, self.team, self.supervisor = bus, team, bus.supervisor
        self.recipe, self._wake, self.is_custom = recipe, wake, recipe.update is not None
        self.thread = bus.supervisor.executor(f"replica-{self.number}")
        self.track = bus.supervisor.clock[f"replica {self.number}"]
        self._second_thread = bus.supervisor.executor(f"replica-{self.number}-offload", last=True)
        self.awaited: set[Future[Any]] = set()
        """It gets no batches until these are done."""
        self.samples, self.stepped_at = 0, 0.0
        self.update_state: dict[str, Any] = {}
        self.plugin_states: dict[str, dict[str, Any]] = {}
        self.retry: SampleRetry | None = None
        self.before_last_backward: Callable[[float, float], object] | None = None
        """A sync plugin's function, of the update's weight and the factor that gradients lack."""

        # The update that is under way.
        self.updating = self.epoch = 0
        self.batches: tuple[Any, ...] = ()
        self.pending: dict[Name, Pending] = {}
        self.applied: list[Applied] = []
        self.recorded: Scalars = {}
        """What has been recorded for its metrics, and the "grad_norm"."""
        self.is_skipped = self.skips_together = self.has_stepped = False
        self.is_in_a_hook = self.is_stepping = self.is_a_dry_run = False
        self.is_committed = False
        """Whether it has gone too far to be undone."""
        self.checks_each_pass = False
        """Whether a pass that is not finite is to be retried without its bad samples."""
        self.overflowed: list[Name] = []
        """The optimizers of the pass that was not finite."""
        self._is_partly_applied = self._is_clear = False
        self._weights_before: str | None = None
        """A fingerprint from before the update function, to tell whether that has moved any."""
        self._rates: dict[Name, float] = {}
        self._first_measured = math.inf

    def open(self, device: str, threads: int | None) -> None:
        sharers = len(self.team.steps)
        set_thread_count(threads, sharers)
        self.torch_threads = torch.get_num_threads()
        self.device = open_device(device, self.team.coordinator.local_rank * sharers + self.index)
        self.thread.around, self.thread.keeps_openmp_threads = self.device.working, True

    def build(
        self, rates: Rates, pace: Pace | None, has_an_inbox: bool, showers: list[Registered]
    ) -> None:
        """Call this once it has its `model`, its `function` and its `random` stream."""
        recipe, model, members = self.recipe, self.model, Members(self.model)
        bare = self.bare_optimizers = {name: make_optimizer(recipe, name, model) for name in rates}
        check_trains_the_model(bare.values(), model)
        held = {p for each in bare.values() for group in each.param_groups for p in group["params"]}
        self._woken = enter_train_mode(model, {p for p in held if p.requires_grad})
        """The parts that it has put in train mode, until they are seen to get gradients."""
        self._with_modes: list[Any] = list(filter(has_modes, bare.values()))
        for optimizer in self._with_modes:
            optimizer.train()
        self._showers, self.may_show_others = showers, bool(showers or self._with_modes)
        self.gradients = self._gradients_of(members, list(bare.values()))
        """Those of the model, and of whatever else any optimizer holds."""
        if len(self.team.steps) > 1:
            self.gradients.on_a_change = self._check_what_is_new
            self.gradients.refresh()
        self.optimizers: dict[Name, Optimization] = {}
        for name, rate in rates.items():
            own = self.gradients if name is None else self._gradients_of(None, [bare[name]])
            self.optimizers[name] = Optimization(self, name, own, rate, pace)
        self.first_optimizer = next(iter(self.optimizers.values()))
        self.must_agree = self._must_agree(self.is_custom or has_an_inbox)
        """Whether the replicas have to take the same branches within an update."""
        self.reports = Reports(self.bus, self.device, self.number)
        is_lone = self.team.size == 1 and list(rates) == [None]
        if self.device.is_async and is_lone and not (self.is_custom or has_an_inbox):
            self.reports.on_a_late_check = self._note_a_late_check
        self.scope = Scope(Place(self.bus, self.thread, model, replica=self), self.track)
        self.writes = WriteWatch(model) if self.is_custom else None
        # The first has the buffers from before the update or its last step, and the second a batch.
        self._buffers, self._batch_buffers = BufferBackup(members), BufferBackup(members)
        self._switches, self._totals, self._run_backward = Switches(model), Totals(), Backward()
        self._autocast = autocast(recipe, self.device.where) if recipe.autocast else None
        self._compiled = Compiled(model, recipe.compile, self.device) if recipe.compile else None
        self._probed: set[object] = set()
        self._known_loss: object = None

    def close(self) -> None:
        """Let go of the device, and of all that refers back to this."""
        if hasattr(self, "scope"):
            self.gradients.drop()
            self.gradients.on_a_change = self.reports.on_a_late_check = None
            del self.scope
        self.retry = self.before_last_backward = None
        if hasattr(self, "random"):
            self.random.evict()
        self.device.close()

    @property
    def step(self) -> int:
        return self.team.steps[self.index]

    def update(
        self,
        staged: Sequence[Staged],
        epoch: int,
        notes: dict[str, float] | None = None,
        may_be_undone: bool = False,
    ) -> None:
        """Make one update. `staged` is empty for a replica without data. `notes` are metrics."""
        delivery, retry, steps = self.bus.delivery, self.retry, self.team.steps
        if delivery.is_congested():
            self.track.switch(None)
            await_on_loop(self.bus.catch_up)
            self.gradients.refresh()
        self.track.switch(COMPUTING)
        step = self.updating = steps[self.index] + 1
        self.epoch, self.is_skipped = epoch, False
        self._clear_the_gradients()
        self._buffers.save()
        self.batches = retry.collate(staged) if retry else tuple(map(self.device.receive, staged))
        if PreUpdate in delivery.wanted:
            self.emit(PreUpdate(replica=self.number, step=step, epoch=epoch))
            self.gradients.refresh()
            self._buffers.save()

        is_skipped = retry.attempt_until_good() if retry else self.attempt(may_be_undone)

        report = self._conclude(is_skipped, notes)
        steps[self.index], self.stepped_at = step, monotonic()
        is_read = not self.device.is_async or (
            self.recipe.skip_nonfinite
            and not report.skipped
            and all(each.is_nonfinite is None for each in report.applied)
            and all(type(value) is float for value in (report.notes or {}).values())
        )
        self.reports.add(report, is_read)  # Numbers on a GPU are read only when they are needed.
        if PostUpdate in delivery.hooked and self.bus.hooks.are_due(PostUpdate, step):
            self.reports.settle()  # That tells the observers.
            self.emit(self.reports.last, observed=False)
            self.gradients.refresh()
        elif self.is_custom:
            self.gradients.refresh()
        self.batches, self.is_committed = (), False
        if retry:
            retry.settle(report)

    def attempt(self, may_be_undone: bool) -> bool:
        """The part between PreUpdate and PostUpdate. Returns whether all of it was skipped."""
        try:
            if self.is_custom:
                return self._call_the_function(may_be_undone)
            self._is_partly_applied = len(self.optimizers) > 1
            batches = () if self.is_skipped else self.batches
            self.minimize("update.minimize()", self.function, None, batches)
        except Exception as error:
            raise blame(error, f"the update function {self.where()}")  # noqa: B904
        return False

    def minimize(
        self, call: str, loss: LossFunction, only: Optimization | None, batches: tuple[Any, ...]
    ) -> None:
        """These three serve the methods of `Update`, for `only` one optimizer or for all."""
        alone = only or (self.first_optimizer if len(self.optimizers) == 1 else None)
        takes_steps = self.is_custom or not self.is_a_dry_run
        if alone is not None and alone.needs_a_closure and takes_steps:
            self._step_with_a_closure(
                call, alone, partial(self.backward, call, loss, only, batches)
            )
        else:
            self.backward(call, loss, only, batches)
            self.apply(call, only)

    def backward(
        self, call: str, loss: LossFunction, only: Optimization | None, batches: tuple[Any, ...]
    ) -> None:
        """Add the gradients of a mean loss to those that are `pending`."""
        chosen = [only] if only else list(self.optimizers.values())
        gradients, pending = only.gradients if only else self.gradients, self.pending
        is_fresh, self._is_clear = self._is_clear, False
        earlier = self._take_the_earlier(call, chosen) if pending else {}
        if not is_fresh:
            gradients.refresh()
            gradients.clear()
        scale = 1.0
        if chosen[0].loss_scale and not self.is_a_dry_run:
            scale = min(each.loss_scale.value for each in chosen if each.loss_scale)
        backward = partial(gradients.backward_for_these, self.gradients) if only else None
        try:
            parts = self._run_the_passes(loss, batches, scale, gradients, backward, is_fresh)
        except BaseException:
            gradients.drop()
            _add(earlier)
            raise
        # Before any hook or sync sees the gradients, which could not be undone.
        if self.checks_each_pass and self.retry and (self.is_custom or not self.is_committed):
            if not self._are_finite(gradients.values(), parts):
                self.overflowed = [each.name for each in chosen]
                raise Retry(NotFinite("the loss or its gradients are not finite with this sample"))
            if why := self.retry.why_too_large(only, self._buffers):
                raise Retry(NotFinite(why))
        weight = 0.0
        for part in parts:
            weight += part.weight
        new = Pending(parts, weight, sum(self.agree(call, weight)) if self.must_agree else weight)
        if pending:
            if self.must_agree and self.team.averages_gradients:
                self._weigh(chosen, earlier, new)
            _add(earlier)
        for each in chosen:
            old = pending.get(each.name)
            now = pending[each.name] = (
                Pending(old.parts + parts, old.weight + weight, old.total + new.total)
                if old
                else new
            )
            if only is None and each.name is not None:
                each.gradients.refresh()
            if self.is_custom and not self._weight_behind(now):  # The function may read them.
                each.gradients.fill_with_zeros()

    def apply(self, call: str, only: Optimization | None) -> None:
        """For each optimizer that has gradients: the hooks, and so the sync, and then the step."""
        if self.is_a_dry_run and not self.is_custom:
            raise DryRunOver
        done, has_stepped = len(self.applied), False
        for each in (only,) if only else self.optimizers.values():
            if each.name not in self.pending:
                continue
            if each.needs_a_closure:
                raise _needs_a_closure(each)
            pending, self.is_stepping = self._take(each), True
            shared = self._copy_the_shared(each) if self.pending else ()
            applied, is_finite = self._check(call, each, pending)
            if each.nonfinite_series or each.loss_scale or not is_finite:
                self._note_finite(each, is_finite, self.updating)
            self._count(each)
            if not applied.skipped:
                self.is_committed = has_stepped = True
                if self.retry and self.retry.journal:
                    self.retry.journal.before_a_step(each)
                try:
                    if applied.is_nonfinite is None:
                        each.step()
                    else:
                        each.step_unless(applied.is_nonfinite)
                        self._buffers.restore_if(applied.is_nonfinite)
                except Exception as error:
                    raise blame(error, f"{each} or scheduler {self.where()}")  # noqa: B904
            self.applied.append(applied)
            self.is_stepping = False
            for parameter, gradient in shared:
                parameter.grad = gradient
        if len(self.applied) == done:
            name = f", optimizer={only.name!r}" if only else ""
            raise StateError(
                f"{call} has no gradients to apply. Call update.backward(loss{name}) before it, or "
                f"update.minimize(loss{name}) for both"
            )
        if self.is_custom or not has_stepped:
            self._settle_the_buffers(has_stepped)

    def undo(self) -> bool:
        """Forget an update that has failed, unless it has gone too far. Returns whether it has."""
        journal, before = self.retry and self.retry.journal, self._weights_before
        if not journal and (self.is_committed or (before and before != self._fingerprint())):
            return False
        self.gradients.refresh()
        self.gradients.clear()
        self._clear_the_gradients()
        if self.batches:
            self._buffers.restore()
        if self.retry and journal:
            journal.rewind()
            self.retry.journal, self.is_committed = None, False
            self._buffers.save()
        # The rates that it has taken up hold for the next try.
        self.batches, self.applied, self.recorded = (), [], {}
        self._weights_before, self._first_measured = None, math.inf
        self._is_partly_applied = self.is_in_a_hook = self.is_stepping = False
        return True

    def shown(self) -> Shown:
        """The weights that everyone but training and its plays is to see in place of its own."""
        model, shown = self.model, dict[str, Tensor]()
        for optimizer in self._with_modes:
            shown |= eval_weights(optimizer, model)
        for owner in self._showers:
            with blaming(f"{owner.name}.shown_weights"):
                ctx = Context(owner, Place(self.bus, self.thread, model, replica=self))
                own, members = cast(Plugin, owner.entry).shown_weights(ctx), named_tensors(model)
                if faults := check_fits({n: members[n] for n in own if n in members}, own):
                    raise ValueError(f"these weights are for another model: {'; '.join(faults)}")
            shown |= {name: each.detach().to(members[name]) for name, each in own.items()}
        return shown

    def end(self, reason: Literal["finished", "stopped"]) -> None:
        """After the last sync, the model takes the shown weights. The other hooks then see them."""
        event = TrainerEnded(replica=self.number, step=self.step, reason=reason)
        hooks = self.bus.hooks.on(TrainerEnded)
        self.reports.settle()
        self.bus.emit(event, None)
        self.bus.hooks.dispatch(event, self.scope, [each for each in hooks if each[0].sync])
        self.take_the_shown()
        self.bus.hooks.dispatch(event, self.scope, [each for each in hooks if not each[0].sync])
        self.team.events_passed[self.index] += bool(hooks)

    def take_the_shown(self) -> None:
        """For good, so that nobody who looks at the model after the run has to write to it."""
        if self.supervisor.failure is None and self._is_whole():
            show(self.model, self.shown())
            self._showers, self._with_modes = [], []

    def emit(self, event: object, observed: bool = True) -> None:
        observed &= type(event) in self.bus.delivery.observed or not isinstance(event, FREQUENT)
        if observed:
            self.reports.settle()  # Those of earlier updates come first.
        self.is_in_a_hook = True
        self.bus.emit(event, self.scope, observed=observed)
        self.is_in_a_hook = False  # It stays set if one has failed.
        if self.bus.hooks.on(type(event)):
            self.team.events_passed[self.index] += 1

    def agree(self, call: str, value: T) -> list[T]:
        """Every replica's value at this `call` if they `must_agree`, and otherwise its own."""
        if not self.must_agree:
            return [value]
        with self.track.doing(SYNC):
            return self.team.agree(self.index, call, value)

    def to_the_device(self, batches: Iterable[Any]) -> tuple[Any, ...]:
        return tuple([self.device.receive(self.device.stage(batch)) for batch in batches])

    def where(self) -> str:
        return f"(replica {self.number}, step {self.updating})"

    def _is_whole(self) -> bool:
        return not (self._is_partly_applied and (self.is_committed or self.is_custom))

    def check_whole(self) -> None:
        """Refuse to show the model if an update has been broken off in the middle."""
        if not self._is_whole():
            raise StateError(
                f"update {self.updating} was broken off half-way, so the model has the weights of "
                "no step. Go on from a checkpoint, or from a copy that was made earlier"
            )

    def end_an_epoch(self) -> None:
        with blaming(f"the scheduler, at the end of an epoch {self.where()}"):
            for each in self.optimizers.values():
                each.schedule.end_an_epoch()

    def park_until(self, future: Future[Any]) -> None:
        self.awaited.add(future)
        future.add_done_callback(self.awaited.discard)
        future.add_done_callback(lambda future: self._wake())

    def offload(self, name: str, function: Callable[[], T]) -> Future[T]:
        """Call `function` on the second thread, and count its time under `name`."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def job() -> None:
            set_thread_count(self.torch_threads, 1)
            try:
                with self.supervisor.clock[f"replica {self.number} offload"].doing(name):
                    result = function()
                future.set_result(result)
            except BaseException as error:
                future.set_exception(error)

        self._second_thread.submit(job)
        return future

    def state_dict(self, stand_in: nn.Module | None = None) -> dict[str, Any]:
        """All but the weights. It holds live tensors. `stand_in` is for a model being scored."""
        optimizers = {name: each.state_dict() for name, each in self.optimizers.items()}
        return {
            "step": self.step,
            "samples": self.samples,
            "random": self.random.states,
            "switches": self._switches.state_dict(stand_in),
            "plugins": self.plugin_states,
            "update": _save_update_state(self.update_state, self.model),
            **(optimizers.get(None) or {"optimizers": optimizers}),
            **self.reports.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call before the weights are loaded."""
        for name, own in saved_by_name(state).items():
            if (warning := self.optimizers[name].load_state_dict(own)) and not self.number:
                self.supervisor.log().warning(warning)
        self._switches.load_state_dict(state["switches"])
        if self.random.states is not None and state["random"] is not None:
            self.random.restore(state["random"])
        self.reports.load_state_dict(state)
        self.plugin_states.update(state["plugins"])
        self.update_state.update(_load_update_state(state["update"], self.device.where))
        self.team.steps[self.index], self.samples = state["step"], state["samples"]

    # The parts of `update`.

    def _check_what_is_new(self) -> None:
        """A hook or an edit may have given several replicas the very same layer."""
        norms = [each for each in self.model.modules() if isinstance(each, BatchNorm)]
        own = {p for p in self.gradients.parameters if p.requires_grad}
        own.update(buffer for each in norms if each.training for buffer in each.buffers())
        changing = self.team.changing
        before, changing[self.index] = changing.get(self.index, own), own
        if any(each & (own - before) for each in changing.copy().values() if each is not own):
            raise StateError(
                f"replica {self.number} has been given a layer or a parameter that another replica "
                "has too, and both would change it at once. Make it inside the hook or the edit, "
                "or give each replica a copy.deepcopy of it"
            )

    def _clear_the_gradients(self) -> None:
        """A user's function keeps each optimizer's gradients until its next backward pass."""
        self.pending.clear()
        if not self.is_custom:
            self.gradients.clear()
            self._is_clear = True

    def _call_the_function(self, may_be_undone: bool) -> bool:
        """A replica without data gets a copy of another's, so that it makes the same calls."""
        self._weights_before = self._fingerprint() if may_be_undone else None
        everyone = self.agree("the start of an update", (bool(self.batches), self.is_skipped))
        has_data, skips = zip(*everyone, strict=True)
        is_skipped = any(skips) or (self.retry is not None and not any(has_data))
        if not is_skipped:
            batches = self._lend(self.batches, has_data)
            self._is_partly_applied = True
            draws = Draws(self.random, probes=self._is_new(self.function))
            call_the_function(self.function, Update(self, batches, draws))
            self.agree("the end of the function", None)
        self._weights_before = None
        return is_skipped

    def _conclude(self, is_skipped: bool, notes: dict[str, float] | None) -> Report:
        applied, rates, self.applied, self._rates = self.applied, self._rates, [], {}
        if len(rates) < len(self.optimizers):
            unused = [each for name, each in self.optimizers.items() if name not in rates]
            rates |= {each.name: each.rate.advance(self.index) for each in unused}
        if len(applied) > 1:
            applied.sort(key=lambda each: list(self.optimizers).index(each.optimizer))
        for each in applied:
            is_skipped |= each.skipped
        if not self.is_skipped:
            # A batch that has no rows to count has as many samples as its loss gave it weight.
            parts = applied[0].parts if applied else []
            for place, batch in enumerate(self.batches):
                self.samples += count_rows(batch) or int(place < len(parts) and parts[place].weight)
        recorded = None
        if notes or self.recorded:
            recorded, self.recorded = self.recorded | (notes or {}), {}
        self.has_stepped, self.is_committed = self.is_committed, True
        self._is_partly_applied, self._first_measured = False, math.inf
        lr = rates[applied[0].optimizer if applied else self.first_optimizer.name]
        return Report(self.updating, self.epoch, applied, lr, is_skipped, recorded)

    def _fingerprint(self) -> str | None:
        return None if self.writes is None else fingerprint_of(self.writes.written().values())

    def _lend(self, batches: tuple[Any, ...], has_data: Sequence[bool]) -> tuple[Any, ...]:
        """These `batches` or, if there are none, copies of the first replica's that has some."""
        if all(has_data) or not any(has_data):
            return batches
        lender, is_a_job = has_data.index(True), self.team.coordinator.size > 1
        lent = copy_batch(batches) if lender == self.number else None
        lent = self.agree("a stand-in batch", to_plain(lent) if is_a_job else lent)[lender]
        return batches or self.to_the_device(copy_batch(from_plain(lent) if is_a_job else lent))

    # The parts of `backward`.

    def _run_the_passes(
        self,
        loss: LossFunction,
        batches: tuple[Any, ...],
        scale: float,
        gradients: Gradients,
        backward: Callable[[Tensor], None] | None,
        is_the_only_one: bool,
    ) -> list[Scored]:
        """Leave the gradients of the weighted mean loss, and return each batch's scores.

        The loss is multiplied by `scale`, and the `gradients` are divided by it again. `backward`
        is for a pass that is not to reach every parameter. The default update's call
        `is_the_only_one`: nothing has run since the buffers were saved, and no other follows.
        """
        parts: list[Scored] = []
        # The total weight is known only at the end. Guessing that all batches weigh as much as
        # the first gives equal ones the very bits of (loss / n).backward().
        guess = total = 0.0
        is_read, backward = not self.device.is_async, backward or self._run_backward
        compiled = self._compiled
        is_usual = loss is self._known_loss and compiled is None
        with self.random if is_usual else self._take_the_generator(loss, batches, is_the_only_one):
            model = self.model if compiled is None else compiled.for_an_update()
            for number, batch in enumerate(batches, 1):
                backup = self._buffers if is_the_only_one and not parts else self._batch_buffers
                if backup is self._batch_buffers:
                    backup.save()
                try:
                    if self._autocast is None:
                        returned = loss(model, batch)
                    else:
                        with self._autocast:
                            returned = loss(model, batch)
                    value, scored = unpack(returned, batch, read=is_read)
                    if not (weight := scored.weight):
                        backup.restore()
                        continue
                    guess, total = guess or weight * len(batches), total + weight
                    factor = scale * (weight / guess)
                    if self.before_last_backward is not None and number == len(batches):
                        self.before_last_backward(total, guess / total / scale)
                    backward(value if factor == 1 else value * factor)
                    if compiled is not None:
                        compiled.keep(gradients, scored, not parts)
                    parts.append(scored)
                except Exception as error:
                    where = f"{self.where()} on {describe(batch)}{_dtype_hint(self.model, batch)}"
                    raise blame(error, f"the loss {where}")  # noqa: B904
        gradients.refresh()
        if total:
            if (factor := guess / total / scale) != 1:
                gradients.scale(factor)
            if parts[0].observations or len(parts) > 1:
                self._score_together(parts)
        return parts

    def _take_the_generator(
        self, loss: LossFunction, batches: tuple[Any, ...], is_the_only_one: bool
    ) -> AbstractContextManager[object]:
        """A loss that is new is watched, to find out whether it needs the generators' lock."""
        if self._compiled is not None and self._compiled.must_be_alone(_code_of(loss), batches):
            return self.random.alone()
        if not batches or not self._is_new(loss):
            return self.random
        self._known_loss = loss if is_the_only_one else None
        return self.random.probing()

    def _is_new(self, function: Callable[..., Any]) -> bool:
        known = len(self._probed)
        self._probed.add(_code_of(function))
        return len(self._probed) > known

    def _score_together(self, parts: list[Scored]) -> None:
        """A metric object scores all the batches of a pass as one."""
        try:
            for part in parts:
                self._totals.add(part.observations)
            scores = self._totals.scores({name for part in parts for name in part.observations})
        except Exception as error:
            raise blame(error, f"a metric of the loss {self.where()}")  # noqa: B904
        finally:
            self._totals.reset()
        for part in parts:
            part.scalars.update(scores)

    def _take_the_earlier(self, call: str, chosen: list[Optimization]) -> dict[Tensor, Tensor]:
        """Take away the gradients that are to be added to, since the new ones get scaled."""
        for each in self.optimizers.values():
            each.gradients.refresh()
        for waiting in (self.optimizers[name] for name in self.pending):
            held = set(waiting.gradients.parameters)
            for each in chosen:
                are_both_added_to = waiting in chosen and each.name in self.pending
                if not (are_both_added_to or held.isdisjoint(each.gradients.parameters)):
                    raise StateError(
                        f"{each.name!r} and {waiting.name!r} hold the same parameter, and {call} "
                        f"would mix their gradients. Call update.apply({waiting.name!r}) first, "
                        "or give one update.backward(loss) the sum of both losses"
                    )
        adding = [o for o in chosen if self._weight_behind(self.pending.get(o.name, _NOTHING))]
        return {p: grad for each in adding for p, grad in each.gradients.take().items()}

    def _weigh(
        self, chosen: list[Optimization], earlier: dict[Tensor, Tensor], new: Pending
    ) -> None:
        """One average will serve two losses, of which this replica may have had unequal shares.

        So each is scaled from its own share to their joint one, and the average is exact.
        """
        factors: dict[Tensor, tuple[float, float]] = {}
        for each in chosen:
            old = self.pending.get(each.name, _NOTHING)
            if old.total and new.total and old.weight + new.weight:
                joint = (old.weight + new.weight) / (old.total + new.total)
                both = old.weight / old.total / joint, new.weight / new.total / joint
                each.gradients.refresh()
                factors |= dict.fromkeys(each.gradients.parameters, both)
        for parameter, both in factors.items():
            for gradient, factor in zip(
                (earlier.get(parameter), parameter.grad), both, strict=True
            ):
                if gradient is not None and not math.isclose(factor, 1, rel_tol=1e-14):
                    gradient.mul_(factor)

    # The parts of `apply`.

    def _take(self, optimization: Optimization) -> Pending:
        pending = self.pending.pop(optimization.name)
        if self.is_custom or optimization.name is not None:
            optimization.gradients.refresh()
        if self.is_custom and not self._weight_behind(pending):
            optimization.gradients.drop()  # With zeros, momentum would still move the weights.
        return pending

    def _copy_the_shared(self, applying: Optimization) -> list[tuple[Tensor, Tensor]]:
        """Its gradients that another optimizer is yet to apply, and that clipping would alter."""
        waiting = {p for name in self.pending for p in self.optimizers[name].gradients.parameters}
        shared = waiting.intersection(applying.gradients.parameters)
        return [(p, p.grad.clone()) for p in shared if p.grad is not None]

    def _check(
        self, call: str, optimization: Optimization, pending: Pending
    ) -> tuple[Applied, bool | None]:
        """Send GradientsReady, decide on a skip, and say whether all is finite, if it checks."""
        name, gradients, parts = optimization.name, optimization.gradients, pending.parts
        was_skipped, checks = self.is_skipped, self.recipe.skip_nonfinite
        if self._woken and parts:
            self._check_the_woken()
        if self.must_agree:
            self.agree(call, None)
        self.skips_together = False
        if GradientsReady in self.bus.delivery.wanted and not self.is_a_dry_run:
            where = {"replica": self.number, "step": self.updating, "epoch": self.epoch}
            self.emit(GradientsReady(**where, weight=pending.weight, optimizer=name))
            gradients.refresh()
        if optimization.clip_norm is not None:
            self._measure(optimization)
        values, everyones = gradients.values(), None
        # Beside others, a replica with nothing to learn from keeps its place in the schedule.
        skipped = self.is_skipped or (self.team.size == 1 and not (parts or values))
        self.is_skipped = was_skipped
        if self.reports.on_a_late_check is not None and checks:
            if parts and values and not skipped and self._can_skip_on_the_device(optimization):
                losses = [
                    cast(Tensor, part.scalars["loss"]).to(self.device.where) for part in parts
                ]
                is_finite = cast(Tensor, self.device.all_finite([*values, *losses]))
                return Applied(name, parts, False, None, ~is_finite), None
            self.reports.settle()  # The earlier checks count first.
        nonfinite = checks and not skipped and not self._are_finite(values, parts)
        if self.must_agree:
            (own,) = Applied(name, parts, skipped).read(self.device)
            skips, faults, entries = zip(*self.agree(call, (skipped, nonfinite, own)), strict=True)
            skipped, nonfinite, everyones = any(skips), any(faults), list(entries)
            self.skips_together = True
        elif self.skips_together:  # Between processes, flags alone are far cheaper.
            with self.track.doing(SYNC):
                skipped, nonfinite = self.team.any_of(self.index, skipped, nonfinite)
        if parts and not values and not skipped and name is not None:
            self.supervisor.warn_once(
                f"the loss gave no gradient to any parameter of {optimization}. Check that it is "
                "the right one, and that the loss does not detach what it trains"
            )
        counts = checks and not skipped and (values or nonfinite)
        return Applied(
            name, parts, skipped or nonfinite, everyones
        ), not nonfinite if counts else None

    def _check_the_woken(self) -> None:
        """One that gets no gradient may be a teacher, which was in eval mode for a reason."""
        woken, self._woken = self._woken, {}
        for name, part in () if self.is_custom else woken.items():
            if name and all(parameter.grad is None for parameter in part.parameters()):
                raise ValueError(
                    f"the model's {name} was in eval mode and has trainable parameters, but got no "
                    f"gradient. To keep it in eval mode, call {name}.requires_grad_(False). To "
                    f"train it, call {name}.train()"
                )

    def _measure(self, optimization: Optimization) -> None:
        """Ahead of the finite check, so that on a GPU the two share one read."""
        norm = optimization.norm = optimization.gradients.norm()
        place = list(self.optimizers).index(optimization.name)
        if norm is not None and place < self._first_measured:
            self._first_measured = place
            self.recorded["grad_norm"] = norm.item() if norm.is_cpu else norm

    def _are_finite(self, gradients: list[Tensor], parts: list[Scored]) -> bool:
        """Whether the gradients and losses are. On a GPU, this is the update's only host sync."""
        finite = self.device.all_finite(gradients)
        if self.device.is_async:
            (finite,) = read_parts(self.device, [*parts, Scored(0.0, self.recorded, {})], finite)
        total: Any = 0.0
        for part in parts:
            total += part.scalars["loss"]
        return bool(finite) and math.isfinite(total)

    def _can_skip_on_the_device(self, optimization: Optimization) -> bool:
        where = self.device.where
        return optimization.can_skip_on_the_device() and self._buffers.can_restore_on(where)

    def _note_a_late_check(self, step: int, is_finite: bool) -> None:
        self.first_optimizer.schedule.step -= not is_finite
        self._note_finite(self.first_optimizer, is_finite, step)

    def _note_finite(self, optimization: Optimization, is_finite: bool | None, step: int) -> None:
        if is_finite is None or self.is_a_dry_run:
            return
        if optimization.loss_scale is not None:
            optimization.loss_scale.update(is_finite)
        series = optimization.nonfinite_series = (
            0 if is_finite else optimization.nonfinite_series + 1
        )
        if series == 1 and not (self.skips_together and self.number):
            named = {} if optimization.name is None else {"optimizer": optimization.name}
            log = self.supervisor.log(replica=self.number, step=step, **named)
            # In float16, an overflow now and then is how the loss scale is found.
            say = log.warning if optimization.loss_scale is None else log.info
            say("skipped an update whose loss or gradients are not finite")
        elif series >= MAX_NONFINITE_SERIES:
            whose = "" if optimization.name is None else f" of {optimization}"
            error = NonFiniteError(
                f"the loss or gradients{whose} were not finite in {series} updates in a row; lower "
                "the learning rate, set clip_norm, or look for NaN in the data"
            )
            raise blame(error, f"the finite check {self.where()}")

    def _count(self, optimization: Optimization) -> None:
        """A rate is advanced once in each update, however often its optimizer steps."""
        optimization.rate.applies[self.index] += 1
        if optimization.name not in self._rates:
            self._rates[optimization.name] = optimization.rate.advance(self.index)

    def _step_with_a_closure(
        self, call: str, optimization: Optimization, backward: Callable[[], None]
    ) -> None:
        """It reports the first evaluation. If any is skipped, the whole step is undone."""
        if optimization.name in self.pending:
            raise _needs_a_closure(optimization)
        evaluations: list[tuple[Applied, bool | None]] = []

        def closure() -> float:
            backward()
            applied, _ = checked = self._check(call, optimization, self._take(optimization))
            evaluations[1:] = [checked]
            if applied.skipped:
                raise _Skipped
            return Means.of(applied.read(self.device)).result().get("loss", 0.0)

        self.is_stepping = True
        self._count(optimization)
        if self.retry and self.retry.journal:
            self.retry.journal.before_a_step(optimization)
        try:
            optimization.step_with(closure)
        except _Skipped:
            del evaluations[:-1]
        except Exception as error:
            raise blame(error, f"{optimization} or scheduler {self.where()}")  # noqa: B904
        else:
            self.is_committed = True
        if not evaluations:
            raise TypeError(f"{type(optimization.optimizer).__name__} did not call its closure")
        self._note_finite(optimization, evaluations[-1][1], self.updating)
        self.applied.append(evaluations[0][0])
        self.is_stepping = False
        self._settle_the_buffers(not self.applied[-1].skipped)

    def _settle_the_buffers(self, has_stepped: bool) -> None:
        if not has_stepped:
            self._buffers.restore()
        elif self.is_custom and not self.pending:
            self._buffers.save()  # A later skip is to undo only what comes after this step.

    # A sharded replica has its own of these, and of `_run_the_passes`.

    def _gradients_of(self, members: Members | None, optimizers: list[Any]) -> Gradients:
        return Gradients(members, optimizers)

    def _weight_behind(self, pending: Pending) -> float:
        return pending.weight

    def _must_agree(self, branches: bool) -> bool:
        closures = [each.optimizer for each in self.optimizers.values() if each.needs_a_closure]
        if self.team.size > 1 and closures and not self.team.averages_gradients:
            raise ValueError(
                f"{type(closures[0]).__name__} decides from the loss how often to compute it, so "
                "replicas need the same loss and gradients. Use plugins=[GradientAveraging()]"
            )
        return self.team.size > 1 and self.team.in_lockstep and bool(branches or closures)


def _add(earlier: dict[Tensor, Tensor]) -> None:
    for parameter, old in earlier.items():
        if (new := parameter.grad) is None:
            parameter.grad = old
        else:
            parameter.grad = new + old if old.is_sparse else old.add_(new)


def _code_of(function: Any) -> object:
    """What stays the same when an update function makes its losses anew each time."""
    function = getattr(function, "func", function)
    return getattr(function, "__code__", None) or type(function)


def _dtype_hint(model: nn.Module, batch: Any) -> str:
    is_double = any(tensor.dtype == torch.float64 for tensor in tensors_in(batch))
    if is_double and all(p.dtype != torch.float64 for p in model.parameters()):
        return '. The batch is float64 and the model is not: try x.astype("float32")'
    return ""


def _needs_a_closure(optimization: Optimization) -> StateError:
    name = "" if optimization.name is None else f", optimizer={optimization.name!r}"
    return StateError(
        f"{type(optimization.optimizer).__name__} computes the loss several times in a step. Give "
        f"it one update.minimize(loss{name}) of its own, without backward or apply"
    )


def _save_update_state(state: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """With where each tensor was and whether it had gradients, which a checkpoint would lose."""
    if not state:
        return {}
    tensors = list(tensors_in(state))
    held = set(tensors)
    for name, member in (*model.named_parameters(), *model.named_buffers()):
        if member in held:
            raise CheckpointError(
                f"update.state holds the model's {name}, which a resume would bring back as a "
                "copy. Look it up in update.model each time"
            )
    return {"state": state, "flags": [(each.is_cpu, each.requires_grad) for each in tensors]}


def _load_update_state(saved: dict[str, Any], device: torch.device) -> dict[str, Any]:
    flags = iter(saved.get("flags", ()))

    def place(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        is_cpu, requires_grad = next(flags)
        return (leaf if is_cpu else leaf.to(device)).requires_grad_(requires_grad)

    state: dict[str, Any] = map_leaves(saved.get("state", {}), place)
    return state
