"""Computing with a sharded model: when its weights may be gathered, and what its passes need."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from ..batch import leaves_of, map_tensors, tensors_in
from ..checkpoints.shards import Share
from ..distributed.channel import Channel, JobChannel
from ..errors import StateError
from ..models.sharded import from_rows, is_sharded
from ..runtime.native import Freed
from ..torch_compat import add_gradient_hooks, base_of, gradient_hooks

_NOTHING, _WEIGHTS, _WEIGHTS_AGAIN, _GRADIENTS = range(4)
_KINDS, _UNITS = 4, 2**20
_NOT_OURS = (
    "under Sharding, gradients can be computed only by update.backward and update.minimize, and "
    "not by torch.autograd.grad or a backward() of your own"
)


class Exchange:
    """`units` are the sharded modules by name, with the root last."""

    def __init__(self, channel: JobChannel, units: dict[str, Any]) -> None:
        self.channel = channel
        self.is_in_backward = False
        self.contributes = True
        """False in the backward pass of a batch that has no weight."""
        self.with_gradients: set[str] | None = None
        """The parameters that this pass has reached, where torch sums only those."""
        self._names, self._units = list(units), list(units.values())
        self._is_helping = False
        self._freed, self._autograd = Freed(), ModuleTracker()
        for index, unit in enumerate(self._units):
            unit.set_custom_all_gather(_Collective(self._all_gather, index))
            unit.set_custom_reduce_scatter(_Collective(self._reduce_scatter, index))

    def wait_for_the_others(self) -> None:
        """Send other processes the weights that they ask for, until none needs any."""
        self._ask(_NOTHING, 0)

    def _all_gather(self, unit: int, flat: Tensor, own: Tensor) -> None:
        if self._autograd.is_bw and not self.is_in_backward:
            raise StateError(_NOT_OURS)
        if not self._is_helping:
            self._ask(_WEIGHTS_AGAIN if self.is_in_backward else _WEIGHTS, unit)
        self._tidy_up(flat)
        self.channel.all_gather_into(flat, own)

    def _reduce_scatter(self, unit: int, own: Tensor, flat: Tensor) -> None:
        if not self.is_in_backward:
            raise StateError(_NOT_OURS)
        form = (len(flat), sorted(self.with_gradients or ()))
        self._ask(_GRADIENTS, unit, zlib.crc32(repr(form).encode()))
        self.channel.reduce_scatter(own, flat if self.contributes else flat.zero_())

    def _tidy_up(self, flat: Tensor) -> None:
        """The C library would keep the memory of every block that has been whole."""
        if flat.is_cpu:
            self._freed.add(flat.nbytes)

    def _ask(self, kind: int, unit: int, form: int = 0) -> None:
        """Return once every process is about to make that collective."""
        own = kind + _KINDS * (unit + _UNITS * form)
        while True:
            table = torch.zeros(self.channel.size, dtype=torch.int64, device="cpu")
            table[self.channel.rank] = own
            self.channel.all_reduce(table)
            needs = set(everyone := table.tolist())
            if needs == {own}:
                return
            if any(need % _KINDS > _WEIGHTS for need in needs):
                raise self._disagreement(everyone)
            # The root comes last, since whoever needs a block already has the root's weights.
            if (first := min(needs - {_NOTHING})) == own:
                return
            self._help_with(self._units[first // _KINDS])

    def _help_with(self, unit: Any) -> None:
        self._is_helping = True
        try:
            unit.unshard()
            unit.reshard()
        finally:
            self._is_helping = False

    def _disagreement(self, everyone: list[int]) -> StateError:
        rank = next(rank for rank, need in enumerate(everyone) if need != everyone[0])
        first, other = (self._describe(everyone[each]) for each in (0, rank))
        other = "there too, with gradients for other parameters" if first == other else other
        return StateError(
            f"in a backward pass, rank 0 is {first}, and rank {rank} is {other}. Under Sharding, "
            "every process's loss must pass through the same blocks. Decide on skipping one from "
            "the step, and not from the data or at random, or put the choice inside a block"
        )

    def _describe(self, need: int) -> str:
        if need % _KINDS == _NOTHING:
            return "at the end"
        name = self._names[need // _KINDS % _UNITS] or "the rest of the model"
        return f"leaving {name}" if need % _KINDS == _GRADIENTS else f"entering {name}"


class _Collective:
    """What `fully_shard` takes in place of its own all-gather or reduce-scatter."""

    def __init__(self, run: Callable[[int, Tensor, Tensor], None], unit: int) -> None:
        self._run, self._unit = run, unit

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> None:
        self._run(self._unit, output_tensor, input_tensor)


_ATTRIBUTE = "_asynctrain_shards"


class Root(nn.Module):
    """Holds the weights that are in no block, so that they are whole for all of a loss's call."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Tensor | None]) -> Tensor | None:
        return compute()


def shards_of(model: nn.Module) -> "Shards | None":
    return vars(model).get(_ATTRIBUTE)


class Shards:
    """One thread uses it at a time. `root` and `blocks` have been through `fully_shard`."""

    def __init__(self, root: Root, blocks: dict[str, Any], mesh: Any, channel: JobChannel) -> None:
        self.exchange = Exchange(channel, blocks | {"": root})
        self.share = Share(channel.rank, channel.size, partial(from_rows, mesh))
        self.outputs: list[Tensor] = []
        """What the model has returned to the loss that is being called."""
        self.reached: set[str] = set()
        """The parameters that a batch with a weight has given a gradient."""
        self._root: Any = root
        self._parameters = dict(root.model.named_parameters())
        self._watched: set[str] = set()
        self._is_refused: Callable[[], bool] = lambda: True
        self._has_the_root = self._has_borrowed_the_root = False
        self._depth = 0
        vars(root.model)[_ATTRIBUTE] = self
        for parameter in filter(_can_learn, self._parameters.values()):
            add_gradient_hooks(parameter, [("register_hook", _refuse_a_direct_gradient)])
        self._set_up(list(blocks.values()), mesh.device_type)
        for name, module in _outside_the_blocks(root.model, set(blocks.values())):
            module.register_forward_pre_hook(self._enter, prepend=True)
            module.register_forward_hook(self._leave, always_call=True)
            if name in blocks:
                module.register_forward_pre_hook(partial(self._watch_the_gradients, name))
                module.register_forward_hook(
                    partial(_make_the_output_traceable, name), prepend=True
                )

    def connect(self, channel: Channel) -> None:
        """For another job of the same processes, once the run that sharded the model has ended."""
        if (channel.rank, channel.size) != self.share[:2]:
            raise StateError(
                f"this model is sharded over {self.share.size} processes, all of which have to "
                "evaluate it together. Use an Orchestrator that has distributed=True"
            )
        self.exchange.channel = cast(JobChannel, channel)

    @contextmanager
    def computing(self, is_refused: Callable[[], bool] = lambda: False) -> Iterator[None]:
        """Let the model be called. Whoever has finished must then `wait_for_the_others`."""
        before, self._is_refused = self._is_refused, is_refused
        try:
            yield
        finally:
            self._is_refused = before

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """All processes enter this together, and may then call the model as often as each likes."""
        with self.computing(), self._with_the_root():
            self._root.unshard()
            yield
            self.exchange.wait_for_the_others()

    @contextmanager
    def passing(self) -> Iterator[None]:
        """Wrap the forward and backward passes that all processes make together."""
        self.reached.clear()
        with self._with_the_root():
            yield

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        def with_the_root() -> Tensor:
            self._watch_the_gradients("", self._root.model)
            return compute()

        self._root.reshard()  # The last batch may have had no backward pass.
        try:
            value: Tensor = self._root(with_the_root)
        finally:
            self.outputs.clear()
        return value

    def backward(self, value: Tensor, contributes: bool) -> None:
        exchange = self.exchange
        exchange.is_in_backward, exchange.contributes = True, contributes
        if exchange.with_gradients:
            exchange.with_gradients.clear()
        try:
            value.backward()
            exchange.channel.finish()
        finally:
            exchange.is_in_backward = False

    def _set_up(self, blocks: list[Any], device_type: str) -> None:
        for index, block in enumerate(blocks):
            # torch would prefetch by the order of earlier calls, which differs between processes.
            # On a CPU nothing runs beside the pass, so a prefetch would only take memory.
            before = index if device_type == "cpu" else max(index - 1, 0)
            block.set_modules_to_backward_prefetch([blocks[before]])
        self._root.set_modules_to_backward_prefetch([self._root])
        for unit in (*blocks, self._root):
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        if hasattr(self._root, "set_reduce_scatter_unused_params"):
            self._root.set_reduce_scatter_unused_params(True)
        else:
            self.exchange.with_gradients = set()
        with torch.no_grad():  # The first module that is called becomes torch's root.
            self._root(lambda: None)
        self._root.reshard()

    @contextmanager
    def _with_the_root(self) -> Iterator[None]:
        self._has_the_root = True
        try:
            yield
        finally:
            self._has_the_root = False
            self._root.reshard()

    def _enter(self, module: nn.Module, args: object) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        if self._is_refused():
            raise StateError(
                "a sharded model can be called only by the loss, the update function, validation "
                "and evaluate, in which all processes take part. Elsewhere, save a checkpoint and "
                "load_checkpoint it into a plain model"
            )
        if not self._has_the_root:  # An update function has called it outside any loss.
            self._has_borrowed_the_root = True
            self._root.unshard()

    def _leave(self, module: nn.Module, args: object, output: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        if self._has_borrowed_the_root:
            self._has_borrowed_the_root = False
            self._root.reshard()
        elif torch.is_grad_enabled() and not self.exchange.is_in_backward:
            self.outputs += [each for each in tensors_in(output) if each.requires_grad]

    def _watch_the_gradients(self, prefix: str, unit: nn.Module, args: object = None) -> None:
        """A pass computes with whole parameters of torch's making, which lack the user's hooks."""
        if prefix in self._watched:
            return
        self._watched.add(prefix)
        for name, parameter in unit.named_parameters(prefix):
            if _can_learn(parameter) and not is_sharded(parameter):
                add_gradient_hooks(parameter, [("register_hook", partial(self._arrive, name))])

    def _arrive(self, name: str, gradient: Tensor) -> Tensor:
        if self.exchange.contributes:
            self.reached.add(name)
        if self.exchange.with_gradients is not None:
            self.exchange.with_gradients.add(name)
        for method, hook in gradient_hooks(self._parameters[name]):
            is_the_users = method == "register_hook" and hook is not _refuse_a_direct_gradient
            if is_the_users and (changed := hook(gradient)) is not None:
                gradient = changed
        return gradient


def _make_the_output_traceable(name: str, block: nn.Module, args: object, output: Any) -> Any:
    """torch gathers a block for its backward pass when a gradient reaches one of its outputs.

    It misses those in an object of the user's, and a view that is then changed in place.
    """
    if not torch.is_grad_enabled():
        return output
    is_hidden = not any(each.requires_grad for each in tensors_in(output))
    for leaf in leaves_of(output) if is_hidden else ():
        is_plain = isinstance(leaf, Tensor | int | float | str | None)
        if not is_plain and any(each.requires_grad for each in block.parameters()):
            raise TypeError(
                f"the block {name} cannot be sharded, since it returns a {type(leaf).__name__}, in "
                "which torch does not find tensors. Have it return a tensor, a tuple or a dict"
            )
    return map_tensors(output, _unless_a_view)


def _unless_a_view(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.requires_grad and base_of(tensor) is not None else tensor


def _can_learn(parameter: Tensor) -> bool:
    return parameter.is_floating_point() or parameter.is_complex()


def _refuse_a_direct_gradient(gradient: Tensor) -> None:
    """Such a gradient would never be summed over the processes."""
    raise StateError(
        "under Sharding, the loss can use a block's weights only by calling that block. For a "
        "penalty on the weights, use the optimizer's weight_decay"
    )


def _outside_the_blocks(model: nn.Module, blocks: set[nn.Module]) -> list[tuple[str, nn.Module]]:
    """The modules that a loss may call directly: all but what lies within a block."""
    within = {inner for block in blocks for inner in block.modules()} - blocks
    return [(name, each) for name, each in model.named_modules() if each not in within]
