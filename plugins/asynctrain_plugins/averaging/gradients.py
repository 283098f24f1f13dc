"""The weighted mean of the replicas' gradients, at every step."""

import torch
from torch import Tensor, nn

from asynctrain import Context, GradientsReady, TrainerStarted, hook

from ..tensors import ModelTensors
from .base import Averaging
from .pool import share_counters, split_buffers


class GradientAveraging(Averaging):
    """The replicas make the update of one large batch, and so stay equal.

    Buffers are averaged along with the gradients. If one replica skips an update, all do.
    """

    @hook(TrainerStarted)
    def check(self, event: TrainerStarted, ctx: Context) -> None:
        for name, module in ctx.model.named_modules() if ctx.replicas > 1 else ():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
                raise ValueError(
                    f"{self.name} cannot keep {name or 'the embedding'} equal in all replicas: "
                    "max_norm rewrites the rows that each of them looks up. Leave out max_norm, "
                    "or use ParameterAveraging(every=1)"
                )

    @hook(GradientsReady)
    def average(self, event: GradientsReady, ctx: Context) -> None:
        if ctx.replicas == 1:
            return
        model, pool = self._replicas[ctx.replica]
        new = model.follow()
        gradients = {n: p.grad for n, p in model.parameters.items() if p.grad is not None}
        sparse = {name: gradients.pop(name) for name, g in list(gradients.items()) if g.is_sparse}
        dense = gradients | split_buffers(model)[0]
        is_unusual = pool.add_up(dense, event.weight, flag=bool(sparse or new))
        for name, parameter in model.parameters.items():
            if name not in pool.weights:
                parameter.grad = None
                continue
            if name not in gradients:
                parameter.grad = torch.empty_like(parameter)
            assert parameter.grad is not None
            pool.divide(name, pool.weight, into=parameter.grad)
        if is_unusual:
            _share_new_parameters(ctx, model, new)
            _add_sparse(ctx, model, sparse, event.weight / (pool.weight or 1))
        pool.load_buffers()
        if not pool.weight:
            ctx.skip_update()
        elif pool.is_anyone_idle:
            share_counters(ctx, model, event.weight)
        ctx.skip_together()


def _share_new_parameters(ctx: Context, model: ModelTensors, new: list[str]) -> None:
    """A layer that a hook has made in each replica would have other initial weights in each."""
    first, *others = ctx.all_gather({name: model.parameters[name].detach().clone() for name in new})
    if any(theirs.keys() != first.keys() for theirs in others):
        names = sorted({name for theirs in (first, *others) for name in theirs})
        raise ValueError(
            f"only some of the replicas have new parameters ({', '.join(names[:5])}). Change the "
            "model in a hook that runs in all of them, such as one on PreUpdate without replica="
        )
    for name, value in first.items():
        model.load(name, value)


def _add_sparse(ctx: Context, model: ModelTensors, own: dict[str, Tensor], share: float) -> None:
    """These stay sparse, as SparseAdam demands, and cost only the rows that were looked up."""
    for theirs in ctx.all_gather({name: g.coalesce() * share for name, g in own.items() if share}):
        for name, gradient in theirs.items():
            parameter = model.parameters[name]
            part = gradient.to(parameter.device, copy=True)
            parameter.grad = part if parameter.grad is None else parameter.grad + part
