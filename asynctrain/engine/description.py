"""A run's settings as plain values, for trackers."""

import math

from torch.nn.parameter import is_lazy

from ..events.types import Setting
from ..training.recipe import setting_for
from ..training.replica import Replica
from ..training.reports import with_prefix
from ..training.setup import Setup
from .plan import Plan


def describe_the_run(setup: Setup, plan: Plan, replica: Replica) -> dict[str, Setting]:
    """On the replica's thread. What has not been set is left out."""
    recipe, parameters = setup.recipe, [p for p in replica.model.parameters() if not is_lazy(p)]
    found: dict[str, object] = {
        "model": type(replica.model).__name__,
        "parameters": sum(p.numel() for p in parameters),
        "trainable_parameters": sum(p.numel() for p in parameters if p.requires_grad),
        "batch_size": getattr(plan.given[0], "batch_size", None),
        "accumulate": plan.accumulate,
        "epochs": plan.counts[0],
        "max_steps": plan.counts[1],
        "replicas": setup.replicas,
        "device": str(replica.worker.device.where),
        "seed": setup.seed,
        "autocast": recipe.autocast and str(recipe.autocast),
        "compile": recipe.compile or None,
    }
    for name, each in replica.optimizers.items():
        scheduler, group = each.schedule.scheduler, each.optimizer.param_groups[0]
        own = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        own |= {
            "lr": own.pop("initial_lr", own.get("lr")),
            "optimizer": type(each.optimizer).__name__,
        }
        own["scheduler"] = None if scheduler is None else type(scheduler).__name__
        found |= with_prefix(name, own | {"clip_norm": setting_for(recipe.clip_norm, name)})
    return {name: plain for name, value in found.items() if (plain := _plain(value)) is not None}


def _plain(value: object) -> Setting | None:
    if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    is_numbers = isinstance(value, tuple) and all(isinstance(v, int | float) for v in value)
    return str(value) if is_numbers or isinstance(value, float) else None
