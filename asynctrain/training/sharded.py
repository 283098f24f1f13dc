"""What an update does differently when the model is sharded."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from ..errors import StateError
from ..loss import Loss, LossFunction, Scored, unpack
from ..models.members import Members
from ..models.sharded import is_sharded, local
from ..sharding.shards import Shards, shards_of
from .optimizers import Gradients
from .replica import Pending, Replica

T = TypeVar("T")

_NO_GRAPH = (
    "the loss gave a batch the weight 0 without calling the model. Under Sharding, every process "
    "takes part in every backward pass, so call the model for such a batch too"
)


class _ShardedGradients(Gradients):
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


class ShardedReplica(Replica):
    """Leaves in the shards the gradients of the weighted mean loss of all processes' batches."""

    _contributes = False

    @cached_property
    def _shards(self) -> Shards:
        return cast(Shards, shards_of(self.model))

    def attempt(self, may_be_undone: bool) -> bool:
        with self._shards.computing(lambda: self.is_in_a_hook):
            return super().attempt(may_be_undone)

    def agree(self, call: str, value: T) -> list[T]:
        """A process that waits here goes on sending weights to those that are not there yet."""
        self._shards.exchange.wait_for_the_others()
        return super().agree(call, value)

    def _gradients_of(self, members: Members | None, optimizers: list[Any]) -> Gradients:
        return _ShardedGradients(self._shards, members, optimizers)

    def _weight_behind(self, pending: Pending) -> float:
        return pending.total

    def _must_agree(self, branches: bool) -> bool:
        return super()._must_agree(branches=True)

    def _run_the_passes(
        self,
        loss: LossFunction,
        batches: tuple[Any, ...],
        scale: float,
        gradients: Gradients,
        backward: Callable[[Tensor], None] | None,
        is_the_only_one: bool,
    ) -> list[Scored]:
        """Every process makes as many passes as the one with the most batches, some at weight 0."""
        shards, parts = self._shards, list[Scored]()
        self._check_all_are_sharded(gradients)
        counts = self.agree("a backward pass", len(batches))
        stand_in = self._lend(batches[:1], [count > 0 for count in counts])
        are_real = iter([True] * len(batches))

        def share_of_the_loss(model: nn.Module, batch: Any) -> Loss:
            totals, is_real = list[float](), next(are_real, False)
            value = shards.forward(lambda: self._score(loss, batch, is_real, parts, totals))
            return Loss(value, totals[0])

        # torch's backward pass sees other parameters than the optimizers', so it reaches them all.
        others = {p: p.grad for p in set(self.model.parameters()).difference(gradients.parameters)}
        for parameter in others:
            parameter.grad = None
        padded = batches + stand_in * (max(counts) - len(batches))
        with shards.passing():
            super()._run_the_passes(
                share_of_the_loss, padded, scale, gradients, self._backward, False
            )
        everyone = self.agree("the end of a backward pass", sorted(shards.reached))
        reached = {name for names in everyone for name in names}
        for name, parameter in self.model.named_parameters():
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
        returned = loss(self.model, batch)
        value, scored = unpack(returned, batch, read=not self.device.is_async)
        weight = scored.weight if is_real else 0.0
        totals.append(total := sum(self.agree("the end of a loss", weight)))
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
                    each: name for name, each in self.model.named_parameters()
                }
                name = names.get(parameter, f"a tensor of shape {list(parameter.shape)}")
                raise ValueError(
                    f"{name} is trained and is not sharded, so each process would have its own. "
                    "Under Sharding, whatever is trained must be in the model when it is built"
                )
