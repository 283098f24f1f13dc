"""What an update does differently when the model is sharded."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..distributed.replica_group import ReplicaGroup
from ..errors import StateError
from ..loss import Loss, LossFunction, Scored, unpack
from ..models.sharded import is_sharded, local
from ..sharding.shards import Shards
from .gradients import Gradients
from .lockstep import Lockstep
from .passes import Passes
from .worker import Worker

T = TypeVar("T")

_NO_GRAPH = (
    "the loss gave a batch the weight 0 without calling the model. Under Sharding, every process "
    "takes part in every backward pass, so call the model for such a batch too"
)


class ShardedLockstep(Lockstep):
    """A process that waits at a meeting goes on sending weights to those that are not there yet."""

    def __init__(self, shards: Shards, group: ReplicaGroup, worker: Worker) -> None:
        super().__init__(group, worker, is_active=True)
        self._exchange = shards.exchange

    def meet(self, call: str, value: T) -> list[T]:
        self._exchange.wait_for_the_others()
        return super().meet(call, value)


class ShardedGradients(Gradients):
    def __init__(self, shards: Shards, *args: Any) -> None:
        super().__init__(*args)
        self._exchange = shards.exchange

    def values(self) -> list[Tensor]:
        return [local(p.grad) for p in self.parameters if p.grad is not None]

    def total_norm(self, values: list[Tensor]) -> Tensor:
        own = super().total_norm(values)
        squares = own.to(torch.promote_types(own.dtype, torch.float32)).square().reshape(1)
        self._exchange.channel.all_reduce(squares)
        return squares[0].sqrt().to(own.dtype)


class ShardedPasses(Passes):
    """Leaves in the shards the gradients of the weighted mean loss of all processes' batches."""

    def __init__(self, shards: Shards, lockstep: Lockstep, *args: Any) -> None:
        super().__init__(*args)
        self._shards, self._lockstep = shards, lockstep
        self._contributes = False

    def run(
        self,
        loss: LossFunction,
        batches: tuple[Any, ...],
        scale: float,
        gradients: Gradients,
        backward: Callable[[Tensor], None] | None,
        is_the_only_one: bool,
    ) -> list[Scored]:
        """Every process makes as many passes as the one with the most batches, some at weight 0."""
        shards, parts, lockstep = self._shards, list[Scored](), self._lockstep
        self._check_all_are_sharded(gradients)
        counts = lockstep.meet("a backward pass", len(batches))
        stand_in = batches[:1]
        if any(counts) and not all(counts):
            stand_in = lockstep.lend(stand_in, [count > 0 for count in counts])
        are_real = iter([True] * len(batches))

        def share_of_the_loss(model: nn.Module, batch: Any) -> Loss:
            totals, is_real = list[float](), next(are_real, False)
            value = shards.forward(lambda: self._score(loss, batch, is_real, parts, totals))
            return Loss(value, totals[0])

        # torch's backward pass sees other parameters than the optimizers', so it reaches them all.
        others = {p: p.grad for p in set(self._model.parameters()).difference(gradients.parameters)}
        for parameter in others:
            parameter.grad = None
        padded = batches + stand_in * (max(counts) - len(batches))
        with shards.passing():
            super().run(share_of_the_loss, padded, scale, gradients, self._backward, False)
        everyone = lockstep.meet("the end of a backward pass", sorted(shards.reached))
        reached = {name for names in everyone for name in names}
        for name, parameter in self._model.named_parameters():
            parameter.grad = others.get(parameter, parameter.grad if name in reached else None)
        if parts and (parts[0].observations or len(parts) > 1):
            self._score_together(parts)
        return parts

    def _score(
        self,
        loss: LossFunction,
        batch: Any,
        is_real: bool,
        parts: list[Scored],
        totals: list[float],
    ) -> Tensor:
        """This process's term in the mean over every process's batch, whose weight is a total."""
        returned = loss(self._model, batch)
        value, scored = unpack(returned, batch, self._warn, read=not self._device.is_async)
        weight = scored.weight if is_real else 0.0
        totals.append(total := sum(self._lockstep.meet("the end of a loss", weight)))
        self._contributes = bool(weight)
        if weight:
            parts.append(scored)
            return value * (weight / total)
        ends = [value] if value.requires_grad else self._shards.outputs
        if total and not ends:
            raise StateError(_NO_GRAPH)
        return sum((end.sum().real * 0 for end in ends), value.new_zeros(()))

    def _backward(self, value: Tensor) -> None:
        self._shards.backward(value, self._contributes)
        if not self._contributes:
            self._batch_buffers.restore()

    def _check_all_are_sharded(self, gradients: Gradients) -> None:
        for parameter in gradients.parameters:
            if parameter.requires_grad and parameter.numel() and not is_sharded(parameter):
                names: dict[Tensor, str] = {
                    each: name for name, each in self._model.named_parameters()
                }
                name = names.get(parameter, f"a tensor of shape {list(parameter.shape)}")
                raise ValueError(
                    f"{name} is trained and is not sharded, so each process would have its own. "
                    "Under Sharding, whatever is trained must be in the model when it is built"
                )
