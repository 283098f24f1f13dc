"""The arithmetic of an update: the forward and backward passes over its batches."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from ..batch import count_rows, describe, tensors_in
from ..errors import blame
from ..loss import LossFunction, Scored, unpack
from ..metrics import Totals
from ..models.members import BufferBackup, Members
from ..runtime.devices import Device
from ..runtime.randomness import RandomStream
from .compiling import Compiled
from .gradients import Gradients
from .recipe import Recipe, autocast
from .reports import read_parts
from .stepping import Backward


class Passes:
    """Leaves in a model the gradients of the weighted mean loss of some batches."""

    def __init__(
        self,
        recipe: Recipe,
        model: nn.Module,
        loss: LossFunction,
        members: Members,
        gradients: Gradients,
        device: Device,
        random: RandomStream,
        warn: Callable[[str, str], object],
    ) -> None:
        self.random = random
        self.samples = 0
        self.buffers = BufferBackup(members)
        """As they were before the update."""
        self._batch_buffers = BufferBackup(members)
        self._model = model
        self._loss = autocast(recipe, device.where)(loss) if recipe.autocast else loss
        self._gradients = gradients
        self._device = device
        self._warn = warn
        self._compiled = Compiled(model, recipe.compile, device) if recipe.compile else None
        self._totals = Totals()
        self._run_backward = Backward()
        self._is_probed = False

    def run(self, batches: tuple[Any, ...], scale: float, where: Callable[[], str]) -> list[Scored]:
        """Return what each batch of a weight above 0 has scored.

        The loss is multiplied by `scale`, and the gradients are divided by it again. `where` says
        which replica and step this is, for an error.
        """
        parts: list[Scored] = []
        # The total weight is known only at the end. Guessing that all batches weigh as much as
        # the first gives equal ones the very bits of (loss / n).backward().
        guess = total = 0.0
        is_read = not self._device.is_async
        with self._with_the_generator(batches):
            model = self._model if self._compiled is None else self._compiled.for_an_update()
            for batch in batches:
                backup = self._batch_buffers if parts else self.buffers
                if parts:
                    backup.save()
                try:
                    value, scored = unpack(
                        self._loss(model, batch), batch, self._warn, read=is_read
                    )
                    self.samples += count_rows(batch) or int(scored.weight)
                    if not (weight := scored.weight):
                        backup.restore()
                        continue
                    guess, total = guess or weight * len(batches), total + weight
                    factor = scale * (weight / guess)
                    self._run_backward(value if factor == 1 else value * factor)
                    if self._compiled is not None:
                        self._compiled.keep(self._gradients, scored, not parts and len(batches) > 1)
                    parts.append(scored)
                except Exception as error:
                    part = f"the loss {where()} on {describe(batch)}{self._dtype_hint(batch)}"
                    raise blame(error, part)  # noqa: B904
        self._gradients.refresh()
        if total:
            self._gradients.scale(guess / total / scale)
            if parts[0].observations or len(parts) > 1:
                self._score_together(parts, where)
        return parts

    def are_finite(self, gradients: list[torch.Tensor], parts: list[Scored]) -> bool:
        """Whether the gradients and losses are. On a GPU, this is the update's only host sync."""
        finite = self._device.all_finite(gradients)
        if self._device.is_async:
            (finite,) = read_parts(self._device, parts, finite)
        return bool(finite) and math.isfinite(sum([part.scalars["loss"] for part in parts]))

    def state_dict(self) -> dict[str, Any]:
        return {"samples": self.samples, "random": self.random.states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.samples = state["samples"]
        if self.random.states is not None and state["random"] is not None:
            self.random.restore(state["random"])

    def _with_the_generator(self, batches: tuple[Any, ...]) -> AbstractContextManager[object]:
        if self._compiled is not None and self._compiled.must_be_alone(batches):
            return self.random.alone()
        if batches and not self._is_probed:
            self._is_probed = True
            return self.random.probing()
        return self.random

    def _score_together(self, parts: list[Scored], where: Callable[[], str]) -> None:
        """A metric object scores all the batches of an update as one."""
        try:
            for part in parts:
                self._totals.add(part.observations)
            scores = self._totals.scores({name for part in parts for name in part.observations})
        except Exception as error:
            raise blame(error, f"a metric of the loss {where()}")  # noqa: B904
        finally:
            self._totals.reset()
        for part in parts:
            part.scalars.update(scores)

    def _dtype_hint(self, batch: Any) -> str:
        is_double = any(tensor.dtype == torch.float64 for tensor in tensors_in(batch))
        if is_double and all(p.dtype != torch.float64 for p in self._model.parameters()):
            return '. The batch is float64 and the model is not: try x.astype("float32")'
        return ""
