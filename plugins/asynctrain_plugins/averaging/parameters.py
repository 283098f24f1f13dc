"""Local SGD: replicas train on their own, and periodically average their weights."""

import copy
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from asynctrain import (
    Context,
    NonFiniteError,
    PostUpdate,
    Revised,
    TrainerEnded,
    TrainerStarted,
    hook,
)

from ..checks import check_count, refuse_schedule_free
from ..tensors import ModelTensors, all_finite, can_average, weight_behind
from .reducer import Averaging, Reducer, broadcast_counters, gather_first, split_buffers

_Entry = tuple[str | None, str, str]
"""An optimizer's name, a parameter's name, and a key in the state that it keeps for that."""


class ParameterAveraging(Averaging):
    """Averages the replicas' weights every `every` updates, and at the end.

    Each replica counts by the loss weight that it has trained on since the last average. A replica
    whose weights are not finite is left out, takes the others' average, and resets its optimizer.
    If that leaves no replica, the run fails with a NonFiniteError.

    Args:
        every: The number of updates between averages.
        optimizer_state: Whether to also average the optimizer's tensors, such as Adam's moments.

    Raises:
        ValueError: `every` is not a positive integer.
        TypeError: `optimizer_state` is not a bool.
    """

    def __init__(self, *, every: int = 1, optimizer_state: bool = False) -> None:
        super().__init__()
        self.every = check_count("every", every, 10)
        if not isinstance(optimizer_state, bool):
            raise TypeError(f"optimizer_state must be True or False; got {optimizer_state!r}")
        self.optimizer_state = optimizer_state
        self._restored: dict[int, float] = {}

    def restore(self, state: dict[str, Any], replica_states: list[dict[str, Any]]) -> None:
        self._restored = {n: own.get("weight", 0.0) for n, own in enumerate(replica_states)}

    @hook(TrainerStarted)
    def check_the_optimizers(self, event: TrainerStarted, ctx: Context) -> None:
        if ctx.replicas > 1 and not self.optimizer_state:
            refuse_schedule_free(ctx, self.name, "optimizer_state=True, or GradientAveraging()")

    @hook(Revised)
    def count_again(self, event: Revised, ctx: Context) -> None:
        """Each replica counts by what it had learned in the checkpoint, and not averaged yet."""
        if event.restored:
            ctx.state["weight"] = self._restored.pop(ctx.replica, 0.0)

    @hook(PostUpdate)
    def count(self, event: PostUpdate, ctx: Context) -> None:
        if ctx.replicas > 1:
            self._models[ctx.replica].refresh()
            ctx.state["weight"] = ctx.state.get("weight", 0.0) + weight_behind(event, ctx)

    @hook(PostUpdate, TrainerEnded, every=attrgetter("every"))
    def average(self, event: PostUpdate | TrainerEnded, ctx: Context) -> None:
        if ctx.replicas == 1:
            return
        reducer = self._reducer(ctx)
        model = reducer.model
        model.refresh()
        weight = ctx.state.pop("weight", 0.0)
        trained = {name: p for name, p in model.trained().items() if can_average(p)}
        if has_diverged := not all_finite(trained.values()) or model.has_nan_buffer():
            ctx.log.warning("left a replica out of this average: its weights are not finite")
            for optimizer in ctx.optimizers.values():
                optimizer.state.clear()
            weight = 0.0
        state = _optimizer_state(ctx, model) if self.optimizer_state and weight else {}
        moments = {_label(*key): value for key, value in state.items() if _has_mean(key[2], value)}
        reducer.all_reduce(trained | split_buffers(model)[0] | moments, weight)
        if has_diverged and not reducer.weight:
            raise NonFiniteError(
                "no replica that had data has finite weights; lower the learning rate, set "
                "clip_norm, or leave skip_nonfinite on"
            )
        for name, parameter in model.parameters.items():
            if name in reducer.weights:
                reducer.divide(name, reducer.weights[name], into=parameter)
        reducer.load_buffers()
        broadcast_counters(ctx, model, weight)
        if self.optimizer_state:
            _load_optimizer_state(ctx, model, reducer, state)


def _optimizer_state(ctx: Context, model: ModelTensors) -> dict[_Entry, Any]:
    return {
        (owner, name, key): value
        for owner, optimizer in ctx.optimizers.items()
        for name, parameter in model.parameters.items()
        for key, value in optimizer.state.get(parameter, {}).items()
    }


def _has_mean(key: str, value: object) -> bool:
    is_dense = isinstance(value, Tensor) and can_average(value) and not value.is_sparse
    return is_dense and not str(key).endswith("step")


def _label(optimizer: str | None, name: str, key: str) -> str:
    return f"the optimizer's {key} of {name}" + ("" if optimizer is None else f" in {optimizer!r}")


def _load_optimizer_state(
    ctx: Context, model: ModelTensors, reducer: Reducer, own: dict[_Entry, Any]
) -> None:
    """Load the averaged optimizer state, and copy the other entries from one replica.

    Entries are created where they are missing, as in a replica that has had no data yet.
    """
    local = {
        key: (value.shape, value.dtype) if _label(*key) in reducer.weights else copy.deepcopy(value)
        for key, value in own.items()
    }
    for (owner, name, key), first in gather_first(ctx, local).items():
        state, label = ctx.optimizers[owner].state[model.parameters[name]], _label(owner, name, key)
        if label not in reducer.weights:
            if isinstance(first, Tensor) and isinstance(state.get(key), Tensor):
                first = first.to(state[key].device)
            state[key] = copy.deepcopy(first)
            continue
        if state.get(key) is None:
            like, (shape, dtype) = model.parameters[name], first
            is_alike = shape == like.shape  # A fused optimizer needs the parameter's own strides.
            state[key] = (torch.empty_like(like) if is_alike else like.new_empty(shape)).to(dtype)
        reducer.divide(label, reducer.weights[label], into=state[key])
