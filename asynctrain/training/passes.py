"""The arithmetic of an update: the forward and backward passes over its batches."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from ..batch import describe, tensors_in
from ..errors import blame
from ..loss import LossFunction, Means, Scored, unpack
from ..metrics import Totals
from ..models.members import BufferBackup, Members
from ..runtime.devices import Device
from ..runtime.randomness import RandomStream
from .compiling import Compiled
from .draws import SideBySide
from .gradients import Gradients
from .recipe import Recipe, autocast
from .reports import means_of, read_parts
from .stepping import Backward
from .worker import UpdateInProgress


class Passes:
    """Leaves in a model the gradients of the weighted mean loss of some batches."""

    def __init__(
        self,
        recipe: Recipe,
        model: nn.Module,
        members: Members,
        device: Device,
        random: RandomStream,
        current: UpdateInProgress,
        warn: Callable[[str, str], object],
    ) -> None:
        self.random = random
        self.samples = 0
        self.buffers = BufferBackup(members)
        """As they were before the update, or after its last step."""
        self._batch_buffers = BufferBackup(members)
        self._model = model
        self._autocast = autocast(recipe, device.where) if recipe.autocast else None
        self._device = device
        self._current = current
        self._warn = warn
        self._compiled = Compiled(model, recipe.compile, device) if recipe.compile else None
        self._totals = Totals()
        self._run_backward = Backward()
        self._probed: set[object] = set()
        self._known: object = None
        self._drawing = SideBySide(random, warn) if random.may_go_aside else random

    def run(
        self,
        loss: LossFunction,
        batches: tuple[Any, ...],
        scale: float,
        gradients: Gradients,
        backward: Callable[[torch.Tensor], None] | None,
        is_the_only_one: bool,
    ) -> list[Scored]:
        """Return what each batch of a weight above 0 has scored.

        The loss is multiplied by `scale`, and the `gradients` are divided by it again. `backward`
        is for a pass that is not to reach every parameter. The default update's pass
        `is_the_only_one`: nothing has run since the buffers were saved, and no other follows.
        """
        parts: list[Scored] = []
        # The total weight is known only at the end. Guessing that all batches weigh as much as
        # the first gives equal ones the very bits of (loss / n).backward().
        guess = total = 0.0
        is_read, backward = not self._device.is_async, backward or self._run_backward
        with self._with_the_generator(loss, batches, is_the_only_one):
            model = self._model if self._compiled is None else self._compiled.for_an_update()
            for number, batch in enumerate(batches, 1):
                backup = self.buffers if is_the_only_one and not parts else self._batch_buffers
                if backup is self._batch_buffers:
                    backup.save()
                try:
                    if self._autocast is None:
                        returned = loss(model, batch)
                    else:
                        with self._autocast:
                            returned = loss(model, batch)
                    value, scored = unpack(returned, batch, self._warn, read=is_read)
                    if not (weight := scored.weight):
                        backup.restore()
                        continue
                    guess, total = guess or weight * len(batches), total + weight
                    factor = scale * (weight / guess)
                    if self._current.before_last_backward is not None and number == len(batches):
                        self._current.before_last_backward(total, guess / total / scale)
                    backward(value if factor == 1 else value * factor)
                    if self._compiled is not None:
                        self._compiled.keep(gradients, scored, not parts)
                    parts.append(scored)
                except Exception as error:
                    where = f"{self._current.where()} on {describe(batch)}{self._dtype_hint(batch)}"
                    raise blame(error, f"the loss {where}")  # noqa: B904
        gradients.refresh()
        if total:
            if (factor := guess / total / scale) != 1:
                gradients.scale(factor)
            if parts[0].observations or len(parts) > 1:
                self._score_together(parts)
        return parts

    def is_new(self, function: Callable[..., Any]) -> bool:
        """Whether this is the first time that its code is asked about."""
        known = len(self._probed)
        self._probed.add(_code_of(function))
        return len(self._probed) > known

    def means_of(self, parts: list[Scored]) -> Means:
        """On a GPU, this reads whatever has not been read yet."""
        read_parts(self._device, parts)
        return means_of(parts)

    def are_finite(self, gradients: list[torch.Tensor], parts: list[Scored]) -> bool:
        """Whether the gradients and losses are. On a GPU, this is the update's only host sync."""
        finite = self._device.all_finite(gradients)
        if self._device.is_async:
            recorded = Scored(0.0, self._current.recorded, {})
            (finite,) = read_parts(self._device, [*parts, recorded], finite)
        return bool(finite) and math.isfinite(sum([part.scalars["loss"] for part in parts]))

    def state_dict(self) -> dict[str, Any]:
        return {"samples": self.samples, "random": self.random.states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.samples = state["samples"]
        if self.random.states is not None and state["random"] is not None:
            self.random.restore(state["random"])

    def _with_the_generator(
        self, loss: LossFunction, batches: tuple[Any, ...], is_the_only_one: bool
    ) -> AbstractContextManager[object]:
        if self._compiled is not None and self._compiled.must_be_alone(_code_of(loss), batches):
            return self.random.alone()
        if loss is self._known or not batches or not self.is_new(loss):
            return self._drawing
        self._known = loss if is_the_only_one else None  # That spares later updates the question.
        return self.random.probing()

    def _score_together(self, parts: list[Scored]) -> None:
        """A metric object scores all the batches of a pass as one."""
        try:
            for part in parts:
                self._totals.add(part.observations)
            scores = self._totals.scores({name for part in parts for name in part.observations})
        except Exception as error:
            raise blame(error, f"a metric of the loss {self._current.where()}")  # noqa: B904
        finally:
            self._totals.reset()
        for part in parts:
            part.scalars.update(scores)

    def _dtype_hint(self, batch: Any) -> str:
        is_double = any(tensor.dtype == torch.float64 for tensor in tensors_in(batch))
        if is_double and all(p.dtype != torch.float64 for p in self._model.parameters()):
            return '. The batch is float64 and the model is not: try x.astype("float32")'
        return ""


def _code_of(function: Any) -> object:
    """What stays the same when an update function makes its losses anew each time."""
    function = getattr(function, "func", function)
    return getattr(function, "__code__", None) or type(function)
