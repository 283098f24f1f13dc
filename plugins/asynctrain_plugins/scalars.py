"""The scalars that loggers and trackers write for each event, under the same names in all."""

import math

from asynctrain import EpochEnded, PostUpdate, Recorded, ValidationEnded

WithScalars = PostUpdate | Recorded | EpochEnded | ValidationEnded


def scalars_of(event: WithScalars) -> tuple[str, dict[str, float]]:
    """Return the group that they belong to, and the scalars by name."""
    if isinstance(event, EpochEnded | ValidationEnded):
        return "epoch" if isinstance(event, EpochEnded) else "validation", dict(event.metrics)
    group = f"replica-{event.replica}" if event.replica else "train"
    if isinstance(event, Recorded):
        return group, dict(event.metrics)
    scalars = dict(event.metrics) | {"lr": event.lr}
    if event.grad_norm is not None:
        scalars["grad_norm"] = event.grad_norm
    if event.weight and not event.skipped:
        return group, {"loss": event.loss} | scalars
    return group, {name: value for name, value in scalars.items() if math.isfinite(value)}
