"""Local steps, and now and then the weighted mean of the replicas' weights."""

import copy
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from asynctrain import Context, NonFiniteError, PostUpdate, TrainerEnded, hook

from ..checks import check_count
from ..tensors import ModelTensors, all_finite, can_average
from .base import Averaging
from .pool import Pool, first_offers, share_counters, split_buffers


class ParameterAveraging(Averaging):
    """Averages every `every` updates, and at the end, by the loss weight behind each replica.

    With `optimizer_state`, such tensors as momentum and Adam's moments are averaged too.
    """

    def __init__(self, *, every: int = 1, optimizer_state: bool = False) -> None:
        super().__init__()
        self.every = check_count("every", every, 10)
        if not isinstance(optimizer_state, bool):
            raise TypeError(f"optimizer_state must be True or False; got {optimizer_state!r}")
        self.optimizer_state = optimizer_state

    @hook(PostUpdate)
    def count(self, event: PostUpdate, ctx: Context) -> None:
        if ctx.replicas > 1 and not event.skipped:
            self._replicas[ctx.replica][0].follow()
            ctx.state["weight"] = ctx.state.get("weight", 0.0) + event.weight

    @hook(PostUpdate, TrainerEnded, every=attrgetter("every"))
    def average(self, event: PostUpdate | TrainerEnded, ctx: Context) -> None:
        if ctx.replicas == 1:
            return
        model, pool = self._replicas[ctx.replica]
        model.follow()
        weight, trained = ctx.state.pop("weight", 0.0), model.trained()
        if is_lost := not all_finite(trained.values()) or model.has_nan_buffer():
            ctx.log.warning("left a replica out of this average: its weights are not finite")
            ctx.optimizer.state.clear()
            weight = 0.0
        state = _optimizer_state(ctx, model) if self.optimizer_state and weight else {}
        moments = {_label(*key): value for key, value in state.items() if _has_mean(key[1], value)}
        pool.add_up(trained | split_buffers(model)[0] | moments, weight)
        if is_lost and not pool.weight:
            raise NonFiniteError(
                "no replica that had data has finite weights; lower the learning rate, set "
                "clip_norm, or leave skip_nonfinite on"
            )
        for name, parameter in model.parameters.items():
            if name in pool.weights:
                pool.divide(name, pool.weights[name], into=parameter)
        pool.load_buffers()
        share_counters(ctx, model, weight)
        if self.optimizer_state:
            _load_optimizer_state(ctx, model, pool, state)


def _optimizer_state(ctx: Context, model: ModelTensors) -> dict[tuple[str, str], Any]:
    return {
        (name, key): value
        for name, parameter in model.parameters.items()
        for key, value in ctx.optimizer.state.get(parameter, {}).items()
    }


def _has_mean(key: str, value: object) -> bool:
    is_dense = isinstance(value, Tensor) and can_average(value) and not value.is_sparse
    return is_dense and not str(key).endswith("step")


def _label(name: str, key: str) -> str:
    return f"the optimizer's {key} of {name}"


def _load_optimizer_state(
    ctx: Context, model: ModelTensors, pool: Pool, own: dict[tuple[str, str], Any]
) -> None:
    """A replica may lack an entry, as one does that has had no data yet."""
    offer = {
        key: (value.shape, value.dtype) if _label(*key) in pool.weights else copy.deepcopy(value)
        for key, value in own.items()
    }
    for (name, key), first in first_offers(ctx, offer).items():
        state, label = ctx.optimizer.state[model.parameters[name]], _label(name, key)
        if label not in pool.weights:
            if isinstance(first, Tensor) and isinstance(state.get(key), Tensor):
                first = first.to(state[key].device)
            state[key] = copy.deepcopy(first)
            continue
        if state.get(key) is None:
            like, (shape, dtype) = model.parameters[name], first
            is_alike = shape == like.shape  # A fused optimizer counts on equal strides.
            state[key] = (torch.empty_like(like) if is_alike else like.new_empty(shape)).to(dtype)
        pool.divide(label, pool.weights[label], into=state[key])
