"""From the recipe's model to a sharded one that has its values."""

import secrets
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ..checkpoints.shards import Share
from ..checkpoints.weights import load_share
from ..distributed.channel import JobChannel
from ..distributed.coordinator import Coordinator
from ..events.plugin import ShardPlan
from ..models.sharded import is_sharded_model
from ..runtime.native import Freed
from ..runtime.randomness import RandomStream
from ..torch_compat import add_gradient_hooks, gradient_hooks, without_its_group
from .paging import Pager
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
    if is_sharded_model(model):
        raise ValueError(
            "this model has been sharded by an earlier run. Give model= a function that makes a "
            "new one, and go on from a checkpoint with resume_from= or Sharding(initialize=)"
        )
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
) -> Pager:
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


def _shard_each(model: nn.Module, blocks: dict[str, nn.Module], mesh: Any, pager: Pager) -> Root:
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
