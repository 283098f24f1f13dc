"""What the host sends to start a run, and what the child sends when it has ended."""

import dataclasses
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ...data.sources import Source
from ...events.registry import Registered
from ...runtime.children.packing import pack, pack_named, unpack, unpack_named
from ...runtime.randomness import RandomStream
from ...training.recipe import Recipe, make_model
from ...training.switches import read_switches, set_switches
from ..checkpoints.weights import fitted, weights_of
from ..plan import Plan, Setup, Validation
from ..result import Result
from .peer import Peer
from .streams import Handle, Inlet, OneShotInlet, Outlet


class Job(NamedTuple):
    parts: tuple[str, bytes]
    counts: tuple[int | None, int | None, int, int]
    resume_from: Path | None
    paused: bool
    host_has_state: bool
    torch_settings: tuple[torch.dtype, int, bool, bool, str]


class Outcome(NamedTuple):
    error: tuple[str, bytes | None] | None
    result: dict[str, Any] | None
    """What `pack_result` made, or None if the model was never built."""
    plugins: dict[str, Any]
    received: int


def pack_job(
    setup: Setup,
    plan: Plan,
    plugins: list[Registered],
    outlets: dict[str, Outlet],
    paused: bool,
    host_has_state: bool,
) -> Job:
    def stand_in(role: str, source: Source) -> object:
        if source.is_one_shot and not source.is_async:
            raise TypeError(
                f'{source.name} is a {type(source.batches).__name__}, which isolation="process" '
                "cannot copy. Pass an iterable that can be read again, or an async stream"
            )
        if source.feed is not None:
            return source.feed.partitions
        return outlets[role].handle(role) if role in outlets else source.batches

    validation = plan.validation
    train = stand_in("training", plan.source)
    held_out = validation and stand_in("validation", plan.sources[1])
    options = validation and {k: v for k, v in vars(validation).items() if k != "source"}
    copied = dataclasses.replace(setup, plugins=tuple(owner.entry for owner in plugins))
    try:
        # In one piece, so that what they share, such as a model, is still shared there.
        parts = ("the recipe, a source or a plugin", pack((copied, train, held_out, options)))
    except Exception:
        named = {f"the recipe's {name}": part for name, part in vars(setup.recipe).items()}
        named |= {f"the plugin {owner.name}": owner.entry for owner in plugins}
        named |= {"the training source": train, "the validation source": held_out}
        for name, part in (named | {"the validation's score": options}).items():
            pack_named(name, part)
        raise
    settings = (
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.get_float32_matmul_precision(),
    )
    return Job(parts, plan.counts, plan.resume_from, paused, host_has_state, settings)


def unpack_job(job: Job, peer: Peer) -> tuple[Setup, Plan]:
    dtype, threads, deterministic, warn_only, precision = job.torch_settings
    torch.set_default_dtype(dtype)
    torch.set_num_threads(threads)
    torch.set_float32_matmul_precision(precision)
    if deterministic:
        torch.use_deterministic_algorithms(True, warn_only=warn_only)

    def source(sent: Any) -> Any:
        if not isinstance(sent, Handle):
            return sent
        return (OneShotInlet if sent.is_one_shot else Inlet)(peer, sent)

    setup, train, held_out, options = unpack_named(*job.parts)
    validation = None if options is None else Validation(source(held_out), **options)
    return setup, Plan(setup.seat, source(train), validation, *job.counts, job.resume_from)


def pack_result(result: Result, recipe: Recipe) -> dict[str, Any]:
    """With the model whole, or just its weights if the host has one or it cannot be pickled."""
    if not isinstance(recipe.model, nn.Module):
        with suppress(Exception):
            return vars(result) | {"model": pack(result.model)}
    return vars(result) | {"model": (weights_of(result.model), read_switches(result.model))}


def unpack_result(fields: dict[str, Any], recipe: Recipe, run: str) -> Result:
    if isinstance(fields["model"], bytes):
        model = unpack(fields["model"])
    else:
        # Any seed will do: building a model must only leave the host's generator alone.
        with RandomStream(0, run, "the result's model").aside():
            model = make_model(recipe)
        weights, switches = fields["model"]
        set_switches(model, switches)
        model.load_state_dict(fitted(model, weights, getattr(weights, "_metadata", None)))
    return Result(**fields | {"model": model})
