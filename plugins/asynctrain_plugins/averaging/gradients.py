"""Averaging the replicas' gradients at every step."""

from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from asynctrain import Context, GradientsReady, PostUpdate, TrainerStarted, hook

from ..tensors import ModelTensors, as_real, can_average, weight_behind
from .reducer import Averaging, BucketReducer, Reducer, broadcast_counters, split_buffers

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class GradientAveraging(Averaging):
    """Averages the replicas' gradients at every step, so that their weights stay equal.

    Each replica's gradients count by the loss weight behind them, so the update equals that of one
    large batch. Floating-point buffers are averaged too. If one replica skips an update, all do.
    Whatever an update function has moved by hand is averaged after it, if the replicas' differ.

    In a job with one replica in each process, the exchange begins during the backward pass, if the
    recipe has no update function, the model has no `SyncBatchNorm`, and no other hook on
    GradientsReady comes before this plugin.

    With several replicas, an embedding that has `max_norm` fails the run with a ValueError.
    """

    @hook(TrainerStarted)
    def check(self, event: TrainerStarted, ctx: Context) -> None:
        if ctx.replicas == 1:
            return
        for name, module in ctx.model.named_modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
                raise ValueError(
                    f"{self.name} cannot keep {name or 'the embedding'} equal in all replicas: "
                    "max_norm rewrites the rows that each of them looks up. Leave out max_norm, "
                    "or use ParameterAveraging(every=1)"
                )

        # Its own collectives in the backward pass would have no fixed order with the buckets'.
        has_its_own = any(isinstance(each, nn.SyncBatchNorm) for each in ctx.model.modules())
        if _kind_for(ctx) is BucketReducer and not has_its_own:
            ctx.before_last_backward(partial(self._begin_early, ctx))

    def _begin_early(self, ctx: Context, weight: float, factor: float) -> None:
        cast(BucketReducer, self._reducer(ctx, None, BucketReducer)).begin(weight, factor)

    @hook(GradientsReady)
    def average(self, event: GradientsReady, ctx: Context) -> None:
        if ctx.replicas == 1:
            return
        reducer = self._reducer(ctx, event.optimizer and repr(event.optimizer), _kind_for(ctx))
        model = reducer.model
        new = model.refresh()
        parameters = model.parameters
        if event.optimizer is not None:
            held = {p for group in ctx.optimizer.param_groups for p in group["params"]}
            parameters = {name: p for name, p in parameters.items() if p in held}
        gradients = {name: p.grad for name, p in parameters.items() if p.grad is not None}
        sparse = {name: gradients.pop(name) for name, g in list(gradients.items()) if g.is_sparse}
        dense = gradients | split_buffers(model)[0]
        has_sparse_or_new = reducer.all_reduce(dense, event.weight, flag=bool(sparse or new))
        for name, parameter in parameters.items():
            if name not in reducer.weights:
                parameter.grad = None
                continue
            if name not in gradients:
                parameter.grad = torch.empty_like(parameter)
            assert parameter.grad is not None
            reducer.divide(name, reducer.weight, into=parameter.grad)
        if has_sparse_or_new:
            _broadcast_new_parameters(ctx, model, new)
            _reduce_sparse(ctx, model, sparse, event.weight / (reducer.weight or 1))
        reducer.load_buffers()
        if not reducer.weight:
            ctx.skip_update()
        elif reducer.is_anyone_idle:
            broadcast_counters(ctx, model, event.weight)
        ctx.skip_together()

    @hook(PostUpdate)
    def equalize(self, event: PostUpdate, ctx: Context) -> None:
        """Average what a function has moved by each replica's own data, or rounded its own way."""
        if ctx.replicas == 1 or (moved := ctx.moved_by_hand) is None:
            return
        reducer = self._reducer(ctx, "moves by hand")
        model = reducer.model
        model.refresh()
        buffers, counters = split_buffers(model)
        floats = {n: p for n, p in model.parameters.items() if can_average(p)} | buffers
        own = _checksums({n: t for n, t in floats.items() if n in moved or n in buffers} | counters)
        weight = weight_behind(event, ctx)
        sums, weights = zip(*ctx.all_gather((own, weight)), strict=True)
        weight = weight if any(weights) else 1.0
        unequal = {
            n for each in sums for n in each if any(each[n] != other.get(n) for other in sums)
        }
        if averaged := {name: tensor for name, tensor in floats.items() if name in unequal}:
            reducer.all_reduce(averaged, weight)
            for name, tensor in averaged.items():
                reducer.divide(name, reducer.weight, into=tensor)
        if unequal - averaged.keys():
            broadcast_counters(ctx, model, weight)


def _kind_for(ctx: Context) -> type[Reducer]:
    """Replicas that share a process already keep its cores busy during a backward pass."""
    return BucketReducer if ctx.replicas == ctx.world_size else Reducer


def _checksums(tensors: dict[str, Tensor]) -> dict[str, int]:
    """A number for each that depends on all of its bits and their order, read in one transfer."""
    sums = []
    for tensor in tensors.values():
        flat = as_real(tensor).contiguous().view(-1)
        running = flat.view(_INTEGERS[min(flat.element_size(), 4)]).cumsum(0)
        sums.append(running.mul_(running + 1).sum())
    return dict(zip(tensors, torch.stack(sums).tolist(), strict=True)) if sums else {}


def _broadcast_new_parameters(ctx: Context, model: ModelTensors, new: list[str]) -> None:
    """Give all replicas replica 0's values for parameters that a hook has just created."""
    first, *others = ctx.all_gather({name: model.parameters[name].detach().clone() for name in new})
    if any(theirs.keys() != first.keys() for theirs in others):
        names = sorted({name for theirs in (first, *others) for name in theirs})
        raise ValueError(
            f"only some of the replicas have new parameters ({', '.join(names[:5])}). Change the "
            "model in a hook that runs in all of them, such as one on PreUpdate without replica="
        )
    for name, value in first.items():
        model.load(name, value)


def _reduce_sparse(ctx: Context, model: ModelTensors, own: dict[str, Tensor], share: float) -> None:
    """Sum sparse gradients without making them dense, which SparseAdam would reject."""
    for theirs in ctx.all_gather({name: g.coalesce() * share for name, g in own.items() if share}):
        for name, gradient in theirs.items():
            parameter = model.parameters[name]
            part = gradient.to(parameter.device, copy=True)
            parameter.grad = part if parameter.grad is None else parameter.grad + part
