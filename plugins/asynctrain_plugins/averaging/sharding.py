"""Dividing a model's weights, gradients and optimizer state among the processes of a job."""

from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any

from torch import nn

from asynctrain import Context, GradientsReady, ShardPlan, hook, locate

from .reducer import Averaging, broadcast_counters, split_buffers

Blocks = type[nn.Module] | Sequence[type[nn.Module]] | Callable[[nn.Module], object]


class Sharding(Averaging):
    """Shards the model over a job's processes with FSDP2, for one that is too large for a device.

    An update equals that of one large batch, as under `GradientAveraging`. Each process saves its
    own shards, so checkpoints need a folder that all of them see, or a URL. No process has the
    whole model, so snapshots and predictions are refused. In a single process, nothing is sharded.

    Args:
        blocks: The modules whose weights are gathered one at a time, such as a transformer's
            layers: a class, several classes, or a function that says whether a module is one.
        initialize: For a model that is built on the `meta` device. Either a function, which is
            called once with the whole model and fills its tensors in place, or a checkpoint.

    Raises:
        TypeError: `blocks` or `initialize` is none of these.
    """

    def __init__(
        self,
        *,
        blocks: Blocks,
        initialize: Callable[[Any], object] | str | PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        if not (callable(initialize) or isinstance(initialize, str | PathLike | None)):
            raise TypeError(
                "initialize must be a function of the model, or the path of a checkpoint; got "
                f"{type(initialize).__name__}"
            )
        if isinstance(initialize, str | PathLike):
            initialize = locate(initialize)
        self.shard_plan = ShardPlan(is_block=_as_a_test(blocks), initialize=initialize)

    @hook(GradientsReady)
    def average_buffers(self, event: GradientsReady, ctx: Context) -> None:
        if ctx.replicas == 1:
            return
        reducer = self._reducer(ctx, "buffers")
        reducer.model.refresh()
        reducer.all_reduce(split_buffers(reducer.model)[0], event.weight)
        reducer.load_buffers()
        if not reducer.weight:
            ctx.skip_update()
        elif reducer.is_anyone_idle:
            broadcast_counters(ctx, reducer.model, event.weight)


def _as_a_test(blocks: Any) -> Callable[[nn.Module], object]:
    if callable(blocks) and not isinstance(blocks, type | nn.Module):
        return blocks  # type: ignore[no-any-return]
    kinds = tuple(blocks) if isinstance(blocks, list | tuple | set | frozenset) else (blocks,)
    if not kinds or not all(isinstance(k, type) and issubclass(k, nn.Module) for k in kinds):
        got = type(blocks).__name__ if isinstance(blocks, nn.Module) else repr(blocks)
        raise TypeError(
            "blocks must be a module class, as in blocks=TransformerBlock, several of them, or a "
            f"function of a module; got {got}"
        )
    return lambda module: isinstance(module, kinds)
