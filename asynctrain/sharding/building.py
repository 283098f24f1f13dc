"""From the recipe's model to a sharded one that has its values.

`initialize=` sees plain tensors of their full shapes, and so does what it would do to a plain
model. On sharded tensors, `weight[0].zero_()` would be lost, and every shard would draw the same
random numbers. A tensor has memory only while the function is using it.
"""

import secrets
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from ..batch import tensors_in
from ..checkpoints.shards import Share
from ..checkpoints.weights import load_share
from ..distributed.channel import Channel, JobChannel
from ..distributed.coordinator import Coordinator
from ..events.plugin import ShardPlan
from ..models.members import check_is_whole
from ..models.sharded import rows_of
from ..runtime.native import Freed
from ..runtime.randomness import RandomStream
from ..torch_compat import add_gradient_hooks, gradient_hooks, without_its_group
from .shards import Root, Shards


def shard(
    model: nn.Module, plan: ShardPlan, coordinator: Coordinator, device: torch.device, seeded: bool
) -> Shards | None:
    """All processes call this together. One that is alone only gives the model its values."""
    blocks = _find_blocks(model, plan)
    if coordinator.needs_consensus:
        _check_can_be_sharded(model, blocks)
    coordinator.broadcast_model(model, device)
    pager = _initialize(model, plan, coordinator, device, seeded)
    shards = None
    if (mesh := coordinator.prepare_for_shards(device)) is None:
        pager.give_memory(model.parameters())
        model.to(device)
    else:
        root = _shard_each(model, blocks, mesh, pager)
        shards = Shards(root, blocks, mesh, cast(JobChannel, coordinator.replicas))
    if not (plan.initialize is None or callable(plan.initialize)):
        load_share(plan.initialize, model, shards.share if shards else Share(), coordinator.control)
    return shards


def _find_blocks(model: nn.Module, plan: ShardPlan) -> dict[str, nn.Module]:
    """Of blocks that lie within each other, the outermost."""
    check_is_whole(model)
    blocks: dict[str, nn.Module] = {}
    within = {model}
    for name, module in model.named_modules():
        if module not in within and plan.is_block(module):
            blocks[name] = module
            within.update(module.modules())
    if not blocks:
        kinds = sorted({type(module).__name__ for module in model.modules() if module is not model})
        raise ValueError(
            f"blocks= matches no module within the model, which has {', '.join(kinds) or 'none'}. "
            "Name the class of the layers that it repeats"
        )
    return blocks


def _check_can_be_sharded(model: nn.Module, blocks: dict[str, nn.Module]) -> None:
    def refuse(name: str, why: str, fix: str) -> None:
        raise ValueError(f"{name} cannot be sharded, since {why}. {fix}")

    owners: dict[nn.Parameter, tuple[str, nn.Module | None]] = {}
    dtypes: dict[nn.Module | None, tuple[str, torch.dtype]] = {}
    paths = dict(model.named_modules(remove_duplicate=False))
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if is_lazy(parameter):
            refuse(name, "it is lazy", "Give its layer the size of its input")
        if not parameter.ndim:
            refuse(name, "it has no dimension", "Give it the shape [1]")
        parts = name.split(".")
        above = (paths[".".join(parts[:length])] for length in range(1, len(parts)))
        unit = next((each for each in above if each in blocks.values()), None)
        first, owner = owners.setdefault(parameter, (name, unit))
        if owner is not unit:
            fix = "Choose blocks= so that both are in one block, or neither is in any"
            refuse(name, f"it is tied to {first}", fix)
        if parameter.requires_grad:
            other, dtype = dtypes.setdefault(unit, (name, parameter.dtype))
            if dtype != parameter.dtype:
                block = next((path for path, each in blocks.items() if each is unit), None)
                why = f"it trains {other} in {dtype}, and {name} in {parameter.dtype}"
                fix = "Give them one dtype, with autocast= for speed, or put them in other blocks"
                refuse(f"the block {block}" if block else "what is in no block", why, fix)
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            for option in ("sparse", "max_norm"):
                if getattr(module, option):
                    refuse(name, f"it has {option}=", "Leave that out")


def _initialize(
    model: nn.Module, plan: ShardPlan, coordinator: Coordinator, device: torch.device, seeded: bool
) -> "Pager":
    saved = model.state_dict().keys()
    blank = [n for n, t in (*model.named_parameters(), *model.named_buffers()) if t.is_meta]
    pager, function = Pager(model, device, coordinator.control), plan.initialize
    if callable(function):
        seed = None if seeded else coordinator.control.broadcast(secrets.randbits(56))
        alike = seed and RandomStream(seed, "", "initialize=", device=device).routed()
        with alike or nullcontext(), torch.no_grad(), pager:
            function(model)
        blank = pager.without_values()
        fix = "initialize= is called once, with the whole model, and has to fill every tensor"
    elif function is not None:
        blank = [name for name in blank if name not in saved]
        fix = "No checkpoint holds such a buffer, so build it on the CPU, or give a function"
    else:
        fix = "Give Sharding(initialize=) a function of the model, or a checkpoint"
    if blank:
        raise ValueError(
            f"{', '.join(blank[:3])}{' and more' * (len(blank) > 3)} came from the meta device, "
            f"and got no values. {fix}"
        )
    return pager


def _shard_each(model: nn.Module, blocks: dict[str, nn.Module], mesh: Any, pager: "Pager") -> Root:
    from torch.distributed.fsdp import fully_shard

    hooks = {name: gradient_hooks(parameter) for name, parameter in model.named_parameters()}
    root, freed = Root(model), Freed()
    for unit in (*blocks.values(), root):
        pager.give_memory(p for p in unit.parameters() if type(p) is nn.Parameter)
        size = sum(p.nbytes for p in unit.parameters())
        with without_its_group(mesh):
            fully_shard(unit, mesh=mesh, reshard_after_forward=unit is not root)
        freed.add(size)
    for name, parameter in model.named_parameters():
        add_gradient_hooks(parameter, hooks[name])
    return root


_READS_NO_VALUES = {
    *("__hash__", "__len__", "data", "device", "dim", "dtype", "grad", "is_floating_point"),
    *("is_meta", "is_sparse", "layout", "ndim", "numel", "requires_grad", "shape", "size"),
}


class _Page:
    """A tensor that was on the meta device. Unless it `stays`, its memory comes and goes."""

    def __init__(self, name: str, like: Tensor, device: torch.device, stays: bool) -> None:
        self.name, self.stays = name, stays
        self.tensor = torch.empty(like.shape, dtype=like.dtype, device=device)
        self.storage, self.nbytes = self.tensor.untyped_storage(), self.tensor.nbytes
        self.own: Tensor | None = None
        """This process's rows, while the whole has no memory."""
        self.is_touched = False
        self.blank() if stays else self.storage.resize_(0)

    def blank(self) -> None:
        is_inexact = self.tensor.is_floating_point() or self.tensor.is_complex()
        self.tensor.fill_(torch.nan if is_inexact else 0)


class Pager(TorchFunctionMode):
    """Replaces a model's meta tensors. Every process has to do the same things to them."""

    def __init__(self, model: nn.Module, device: torch.device, channel: Channel) -> None:
        super().__init__()
        self._model, self._channel = model, channel
        self._pages: dict[torch.UntypedStorage, _Page] = {}
        self._whole: list[_Page] = []
        made: dict[Tensor, Tensor] = {}
        for prefix, module in model.named_modules():
            members = (module.named_parameters, module.named_buffers)
            for name, old in [p for each in members for p in each("", False, False)]:
                if old.is_meta:
                    if old not in made:
                        made[old] = self._make(f"{prefix}.{name}".lstrip("."), old, device)
                    setattr(module, name, made[old])

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            name, is_set = getattr(function, "__self__").__name__, name == "__set__"  # noqa: B009
            if is_set and name == "data" and _form(args[0]) == _form(args[1]):
                name, function, args = "copy_", Tensor.copy_, (args[0].data, args[1].detach())
        if name not in _READS_NO_VALUES and (needed := self._pages_of(tensors_in((args, kwargs)))):
            self._keep_only(needed)
            for page in needed:
                if not (page.stays or page in self._whole):
                    self._gather(page)
                page.is_touched = True
        return function(*args, **kwargs or {})

    def without_values(self) -> list[str]:
        """The names of the model's tensors that have been left as they were, in whole or part."""
        self._keep_only([])
        pages = self._pages_of([*self._model.parameters(), *self._model.buffers()])
        own = [
            page.name
            for page in pages
            if page.nbytes
            if not page.is_touched or (page.tensor if page.own is None else page.own).isnan().any()
        ]
        return list(dict.fromkeys(n for each in self._channel.all_gather(own) for n in each))

    def give_memory(self, tensors: Iterable[Tensor]) -> None:
        """For good, but with values in this process's rows alone."""
        for page in self._pages_of(tensors):
            del self._pages[page.storage]
            page.storage.resize_(page.nbytes)
            if page.own is not None:
                self._rows(page, self._channel.rank).copy_(page.own)

    def _make(self, name: str, old: Tensor, device: torch.device) -> Tensor:
        is_parameter = isinstance(old, nn.Parameter)
        page = _Page(name, old, device, stays=not (is_parameter and old.ndim))
        self._pages[page.storage] = page
        if not is_parameter:
            return page.tensor
        new = nn.Parameter(page.tensor, old.requires_grad)
        vars(new).update(vars(old))
        add_gradient_hooks(new, gradient_hooks(old))
        return new

    def _pages_of(self, tensors: Iterable[Tensor]) -> list[_Page]:
        storages = (each.untyped_storage() for each in tensors if each.layout is torch.strided)
        return list(dict.fromkeys(self._pages[each] for each in storages if each in self._pages))

    def _keep_only(self, needed: list[_Page]) -> None:
        for page in [each for each in self._whole if each not in needed]:
            page.own = self._rows(page, self._channel.rank).clone()
            page.storage.resize_(0)
            self._whole.remove(page)

    def _gather(self, page: _Page) -> None:
        channel = self._channel
        if len(names := set(channel.all_gather(page.name))) > 1:
            raise ValueError(
                f"initialize= is at {' and '.join(sorted(names))} in different processes. It has "
                "to do the same in all of them"
            )
        page.storage.resize_(page.nbytes)
        self._whole.append(page)
        if page.own is None:
            page.blank()
            return
        self._rows(page, channel.rank).copy_(page.own)
        page.own = None
        for root in range(channel.size):
            channel.broadcast_tensor(self._rows(page, root), root)

    def _rows(self, page: _Page, rank: int) -> Tensor:
        return page.tensor[rows_of(rank, self._channel.size, len(page.tensor))]


def _form(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype
