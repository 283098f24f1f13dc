"""One copy of the model with its optimizer and thread, and the one update function."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from ..batch import count_rows, describe, tensors_in
from ..errors import NonFiniteError, blame
from ..events.bus import Bus
from ..events.hooks import Steps, drive
from ..events.place import Place
from ..events.types import FREQUENT, GradientsReady, PostUpdate, PreUpdate, ReplicaEvent
from ..loss import LossFunction, Scored, unpack
from ..metrics import Totals
from ..runtime.clock import COMPUTING, SYNC
from ..runtime.devices import Device, Staged
from ..runtime.executor import Executor
from ..runtime.randomness import RandomStream
from .compiling import Compiled
from .context import ReplicaContext
from .gather import Gather
from .gradients import Gradients, LossScale
from .groups import Groups
from .models import BufferBackup, Members
from .rate import Rate
from .recipe import Recipe, make_optimizer
from .reports import Report, Reports, read_parts
from .schedule import Schedule
from .settings import infer_settings, override_warning, read_settings
from .stepping import Backward, Stepper
from .switches import Switches

MAX_NONFINITE_SERIES = 50


def autocast(recipe: Recipe, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, recipe.autocast, enabled=recipe.autocast is not None)


class Replica:
    """Made on its own thread, and touched only there, or by a hook while that thread is parked."""

    rate: Rate

    def __init__(
        self,
        *,
        index: int,
        number: int,
        recipe: Recipe,
        model: nn.Module,
        loss: LossFunction,
        device: Device,
        thread: Executor,
        second_thread: Executor,
        random: RandomStream,
        bus: Bus,
        gather: Gather,
    ) -> None:
        self.index, self.number = index, number
        """Its place in this process, and in the whole job."""
        self.recipe = recipe
        self.model = model
        self.device = device
        self.thread = thread
        self.second_thread = second_thread
        self.torch_threads = torch.get_num_threads()
        self.random = random
        self.gather = gather
        self.optimizer, scheduler = make_optimizer(recipe, model)
        self.schedule = Schedule(scheduler)
        self.loss_scale = LossScale() if recipe.autocast is torch.float16 else None
        members = Members(model)
        self.gradients = Gradients(members, self.optimizer)
        self.reports = Reports(bus, device, self.number)
        self.track = bus.supervisor.clock[f"replica {number}"]
        self.place = Place(thread, self.track, lambda owner: ReplicaContext(bus, owner, self))
        self.plugin_states: dict[str, dict[str, Any]] = {}
        self.step = 0
        self.samples = 0
        self.nonfinite_series = 0
        self.batches: tuple[Any, ...] = ()
        self.skip_requested = self.skips_together = False
        self.wake: Callable[[], None] = lambda: None
        """Called when a hold ends."""
        self.committed = False
        """Whether an update is in progress, and has gone too far to be undone."""
        self._bus = bus
        self._holds: set[Future[Any]] = set()
        self._buffers, self._batch_buffers = BufferBackup(members), BufferBackup(members)
        self._switches, self._groups = Switches(model), Groups(model, self.optimizer)
        scheduled = self.schedule.state_dict()["scheduler"]
        self._settings = read_settings(self.optimizer.param_groups, scheduled)
        self._totals = Totals()
        self._compiled = Compiled(model, recipe.compile, device) if recipe.compile else None
        self._loss = autocast(recipe, device.where)(loss) if recipe.autocast else loss
        self._probed = False
        self._run_backward, self._step_optimizer = Backward(), Stepper(self.optimizer)
        # torch's own optimizers draw no random numbers, so they need not wait for a turn.
        own = type(self.optimizer).__module__.startswith("torch.optim.")
        self._optimizer_turn = nullcontext() if own else random

    def update(self, staged: Sequence[Staged], epoch: int) -> Steps:
        """Make one update from `staged`, which is empty for a replica without data."""
        bus, recipe, step = self._bus, self.recipe, self.step + 1
        if bus.congested:
            self.track.switch(None)
            yield bus.catch_up
        self.track.switch(COMPUTING)
        self.gradients.refresh()
        self.gradients.clear()
        self._buffers.save()
        self.batches = tuple([self.device.receive(each) for each in staged])
        self.skip_requested = self.skips_together = False
        if PreUpdate in bus.mail.wanted:
            yield from self._emit(PreUpdate(replica=self.number, step=step, epoch=epoch))
            self.gradients.refresh()
            self._buffers.save()

        parts = [] if self.skip_requested else self._backward(step)
        if GradientsReady in bus.mail.wanted:
            weight = sum([part.weight for part in parts], 0.0)
            yield from self._emit(
                GradientsReady(replica=self.number, step=step, epoch=epoch, weight=weight)
            )
            self.gradients.refresh()

        gradients = self.gradients.values()
        # Beside others, a replica with nothing to learn from keeps its place in the schedule.
        skipped = self.skip_requested or (bus.replicas == 1 and not parts and not gradients)
        checked = recipe.skip_nonfinite and not skipped
        nonfinite = checked and not self._is_finite(gradients, parts)
        if self.skips_together:
            with self.track.doing(SYNC):
                skipped, nonfinite = self.gather.any_of(self.index, skipped, nonfinite)
        if recipe.skip_nonfinite and not skipped and (gradients or nonfinite):
            self._count_nonfinite(nonfinite, step)
        skipped |= nonfinite

        lr = self.rate.advance(self.index)
        self.committed = True
        if skipped:
            self._buffers.restore()
        else:
            try:
                if recipe.clip_norm is not None:
                    self.gradients.clip(recipe.clip_norm)
                with self._optimizer_turn:
                    self.rate.step(self.index, self._step_optimizer)
                self.schedule.advance()
            except Exception as error:
                raise blame(error, self._name("the optimizer or scheduler", step))  # noqa: B904

        self.step = step
        self.reports.add(
            Report(step, epoch, parts, lr, skipped), is_read=checked or not self.device.is_async
        )
        hooks = bus.hooks.on(PostUpdate)
        if hooks and any(handler.is_due_at(step) for _, handler in hooks):
            self.reports.settle()
            yield from self._call_hooks(self.reports.last)
        self.batches, self.committed = (), False

    def hold(self, until: Future[Any]) -> None:
        """Whoever gives this replica its batches is to give it none `until` that is done."""
        self._holds.add(until)
        until.add_done_callback(self._holds.discard)
        until.add_done_callback(lambda future: self.wake())

    def is_held(self) -> bool:
        return bool(self._holds)

    def undo(self) -> None:
        """Forget an update that failed before it reached the optimizer."""
        self.gradients.refresh()
        self.gradients.clear()
        if self.batches:
            self._buffers.restore()
        self.batches = ()

    def close(self) -> None:
        """Drop the gradients, and the references that would keep the model until a collection."""
        self.gradients.drop()
        self.place.close()
        self.wake = lambda: None

    def form(self) -> dict[str, str]:
        """What has to be the same for another replica's state to fit this one."""
        stages = getattr(self.optimizer, "defaults", {}).get("stages")
        kind = type(self.optimizer).__name__ + (f"({stages})" if stages else "")
        sizes = [len(group["params"]) for group in self.optimizer.param_groups]
        scheduler = self.schedule.scheduler
        return {
            "optimizer": f"{kind} with groups of {sizes} parameters",
            "scheduler": type(scheduler).__name__ if scheduler else "absent",
        }

    def misfits(self, state: dict[str, Any]) -> list[str]:
        """Why a saved state is not for this replica's optimizer and scheduler."""
        theirs, ours = dict(state["form"]), self.form()
        if "groups" in state:  # Their names say more than their sizes.
            for form in (theirs, ours):
                form["optimizer"] = form["optimizer"].rpartition(" with groups")[0]
        faults = [f"its {k} is {theirs[k]}, not {ours[k]}" for k in ours if theirs[k] != ours[k]]
        return faults or (
            self._groups.misfits(state["groups"], state["optimizer"]) if "groups" in state else []
        )

    def state_dict(self, stand_in: nn.Module | None = None) -> dict[str, Any]:
        """All but the weights. It holds live tensors. `stand_in` is for a model being scored."""
        return {
            "form": self.form(),
            "step": self.step,
            "samples": self.samples,
            "nonfinite_series": self.nonfinite_series,
            "optimizer": self.optimizer.state_dict(),
            "groups": self._groups.state_dict(),
            "settings": self._settings,
            "switches": self._switches.state_dict(stand_in),
            **self.schedule.state_dict(),
            "loss_scale": self.loss_scale and vars(self.loss_scale),
            "random": self.random.states,
            **(self.reports.epoch.state_dict() if self.reports.epoch else {}),
            "plugins": self.plugin_states,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call before the weights are loaded. A state of version 1 lacks some of the keys."""
        settings = state.get("settings") or infer_settings(state, self.schedule.scheduler)
        if not self.number and (warning := override_warning(settings, self._settings)):
            self._bus.supervisor.log().warning(warning)
        self._settings |= settings
        if "groups" in state:
            self._groups.load_state_dict(state["groups"], state["optimizer"])
        else:
            self.optimizer.load_state_dict(state["optimizer"])
        self.schedule.load_state_dict(state)
        self._switches.load_state_dict(state.get("switches", {}))
        if self.loss_scale is not None and state["loss_scale"] is not None:
            self.loss_scale = LossScale(**state["loss_scale"])
        if self.random.states is not None and state["random"] is not None:
            self.random.restore(state["random"])
        self.step, self.samples = state["step"], state["samples"]
        self.nonfinite_series, self.plugin_states = state["nonfinite_series"], state["plugins"]
        if self.reports.epoch is not None:
            self.reports.epoch.load_state_dict(state)

    async def emit(self, kind: type[ReplicaEvent]) -> None:
        await drive(self.thread, self._emit(kind(replica=self.number, step=self.step)))

    def _backward(self, step: int) -> list[Scored]:
        """Leave the gradients of the batches' weighted mean loss, and return what each scored."""
        parts: list[Scored] = []
        scale = 1.0 if self.loss_scale is None else self.loss_scale.value
        # The total weight is known only at the end. Guessing that all batches weigh as much as
        # the first gives equal ones the very bits of (loss / n).backward().
        guess = total = 0.0
        warn = self._bus.supervisor.warn_once
        with self._turn():
            model = self.model if self._compiled is None else self._compiled.for_an_update()
            for batch in self.batches:
                backup = self._batch_buffers if parts else self._buffers
                if parts:
                    backup.save()
                try:
                    returned = self._loss(model, batch)
                    value, scored = unpack(returned, batch, warn, read=not self.device.is_async)
                    self.samples += count_rows(batch) or int(scored.weight)
                    if weight := scored.weight:
                        guess, total = guess or weight * len(self.batches), total + weight
                        factor = scale * (weight / guess)
                        self._run_backward(value if factor == 1 else value * factor)
                        if self._compiled is not None:
                            is_first_of_many = not parts and len(self.batches) > 1
                            self.gradients.refresh()
                            self._compiled.keep(self.gradients, scored, is_first_of_many)
                        parts.append(scored)
                    else:
                        backup.restore()
                except Exception as error:
                    where = f"{self._name('the loss', step)} on {describe(batch)}"
                    raise blame(error, where + self._dtype_hint(batch))  # noqa: B904
        self.gradients.refresh()
        if total:
            self.gradients.scale(guess / total / scale)
            if parts[0].observations or len(parts) > 1:
                self._score_together(parts, step)
        return parts

    def _score_together(self, parts: list[Scored], step: int) -> None:
        """A metric object scores all the batches of an update as one."""
        try:
            for part in parts:
                self._totals.add(part.observations)
            scores = self._totals.scores({name for part in parts for name in part.observations})
        except Exception as error:
            raise blame(error, self._name("a metric of the loss", step))  # noqa: B904
        finally:
            self._totals.reset()
        for part in parts:
            part.scalars.update(scores)

    def _is_finite(self, gradients: list[torch.Tensor], parts: list[Scored]) -> bool:
        finite = self.device.all_finite(gradients)
        if self.device.is_async:
            (finite,) = read_parts(self.device, parts, finite)
        return bool(finite) and math.isfinite(sum([part.scalars["loss"] for part in parts]))

    def _turn(self) -> AbstractContextManager[object]:
        if self._compiled is not None and self._compiled.must_be_alone(self.batches):
            return self.random.alone()
        if self.batches and not self._probed:
            self._probed = True
            return self.random.probing()
        return self.random

    def _emit(self, event: ReplicaEvent) -> Steps:
        if type(event) in self._bus.mail.observed or not isinstance(event, FREQUENT):
            self.reports.settle()
            self._bus.mail.post(event)
        yield from self._call_hooks(event)

    def _call_hooks(self, event: object) -> Steps:
        if self._bus.hooks.on(type(event)):
            yield from self._bus.hooks.dispatch(event, self.place)
            self.gather.events_passed[self.index] += 1

    def _count_nonfinite(self, nonfinite: bool, step: int) -> None:
        if self.loss_scale is not None:
            self.loss_scale.update(not nonfinite)
        self.nonfinite_series = self.nonfinite_series + 1 if nonfinite else 0
        if self.nonfinite_series == 1 and not (self.skips_together and self.number):
            log = self._bus.supervisor.log(replica=self.number, step=step)
            # In float16, an overflow now and then is how the loss scale is found.
            say = log.warning if self.loss_scale is None else log.info
            say("skipped an update whose loss or gradients are not finite")
        elif self.nonfinite_series >= MAX_NONFINITE_SERIES:
            error = NonFiniteError(
                f"the loss or gradients were not finite in {self.nonfinite_series} updates in a "
                "row; lower the learning rate, set clip_norm, or look for NaN in the data"
            )
            raise blame(error, self._name("the finite check", step))

    def _name(self, part: str, step: int) -> str:
        return f"{part} (replica {self.number}, step {step})"

    def _dtype_hint(self, batch: Any) -> str:
        given = {tensor.dtype for tensor in tensors_in(batch)}
        if torch.float64 in given and all(
            p.dtype != torch.float64 for p in self.model.parameters()
        ):
            return '. The batch is float64 and the model is not: try x.astype("float32")'
        return ""
