"""What the host sends to start a run, and what the child sends when it has ended."""

import dataclasses
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from torch import nn

from ..checkpoints.weights import fitted, load_weights, weights_of
from ..data.inbox.source import InboxSource
from ..data.source import Source
from ..engine.plan import Plan
from ..engine.result import Result
from ..events.registry import Registered
from ..models.base import read_as_built, set_as_built
from ..models.forms import every_form, take_the_forms
from ..models.switches import read_switches, set_switches
from ..rollouts.source import RolloutSource
from ..runtime.children.connection import Connection
from ..runtime.children.packing import pack, unpack
from ..runtime.randomness import RandomStream
from ..storage import Location
from ..training.recipe import Name, Recipe, make_model
from ..training.setup import Setup
from ..validation.options import Validation
from .inbox import InboxHandle
from .rollouts import RolloutsHandle
from .settings import apply_settings, read_settings
from .streams import Handle, Inlet, OneShotInlet, Outlet

Status = tuple[int, int, Mapping[Name, float], str | None]
"""The child's step, revision and learning rates, and why it is stopping if it is."""


class Request(NamedTuple):
    parts: tuple[str, bytes]
    counts: tuple[int | None, int | None, int, int]
    resume_from: Location | None
    paused: bool
    host_has_state: bool
    settings: dict[str, Any]


class Outcome(NamedTuple):
    error: tuple[str, bytes | None] | None
    result: dict[str, Any] | None
    """What `pack_result` made, or None if the model was never built."""
    plugins: dict[str, Any]
    received: int
    last_snapshot: bytes | None = None
    """Packed, for the host to serve if the run has failed."""
    torn: str | None = None
    """Why the model has the weights of no step, if an update was broken off."""


def pack_request(
    setup: Setup,
    plan: Plan,
    plugins: list[Registered],
    outlets: dict[str, Outlet],
    paused: bool,
    host_has_state: bool,
) -> Request:
    def what_to_send(source: Source, given: object) -> object:
        if isinstance(source, InboxSource):
            return InboxHandle(source.collate, source.batch_size)
        if isinstance(source, RolloutSource):
            return RolloutsHandle(source.workers, source.max_staleness)
        if source.name in outlets:
            return outlets[source.name].handle()
        if source.is_one_shot:
            raise TypeError(
                f'{source.name} is a {type(source.batches).__name__}, which isolation="process" '
                "cannot copy. Pass an iterable that can be read again, or an async stream"
            )
        return given

    train, *held_out = map(what_to_send, plan.sources, plan.given)
    options = {
        name: {k: v for k, v in vars(each).items() if k != "source"}
        for name, each in plan.validations.items()
    }
    copied = dataclasses.replace(setup, plugins=tuple(owner.entry for owner in plugins))
    try:
        # In one piece, so that what they share, such as a model, is still shared there.
        parts = ("the recipe, a source or a plugin", pack((copied, train, held_out, options)))
    except Exception:
        named = {f"the recipe's {name}": part for name, part in vars(setup.recipe).items()}
        named |= {f"the plugin {owner.name}": owner.entry for owner in plugins}
        named |= zip([each.name for each in plan.sources], [train, *held_out], strict=True)
        for name, part in (named | {"the validation's score": options}).items():
            pack_named(name, part)
        raise
    return Request(parts, plan.counts, plan.resume_from, paused, host_has_state, read_settings())


def unpack_request(request: Request, connection: Connection) -> tuple[Setup, Plan]:
    apply_settings(request.settings)

    def source(sent: Any) -> Any:
        if isinstance(sent, InboxHandle | RolloutsHandle):
            return sent.open(connection)
        if not isinstance(sent, Handle):
            return sent
        return (OneShotInlet if sent.is_one_shot else Inlet)(connection, sent)

    setup, train, held_out, options = unpack_named(*request.parts)
    sets = {
        name: Validation(source(sent), **own)
        for sent, (name, own) in zip(held_out, options.items(), strict=True)
    }
    validation = sets.get(None, sets or None)
    return setup, Plan(setup.rank, source(train), validation, *request.counts, request.resume_from)


def pack_result(result: Result, recipe: Recipe) -> dict[str, Any]:
    """With the model whole, or just its weights if the host has one or it cannot be pickled."""
    if not isinstance(recipe.model, nn.Module):
        with suppress(Exception):
            return vars(result) | {"model": pack(result.model)}
    (weights := weights_of(model := result.model)).update(every_form(model))
    return vars(result) | {"model": (weights, read_switches(model), read_as_built(model))}


def unpack_result(fields: dict[str, Any], recipe: Recipe, run: str) -> Result:
    if isinstance(fields["model"], bytes):
        model = unpack(fields["model"])
    else:
        # Any seed will do: building a model must only leave the host's generator alone.
        with RandomStream(0, run, "the result's model").aside():
            model = make_model(recipe)
        weights, switches, as_built = fields["model"]
        take_the_forms(model, weights, ExitStack())
        set_as_built(model, as_built)
        set_switches(model, switches)
        load_weights(model, fitted(model, weights, getattr(weights, "_metadata", None)))
    return Result(**fields | {"model": model})


def pack_named(name: str, value: object) -> tuple[str, bytes]:
    try:
        return name, pack(value)
    except Exception as error:
        raise refusal(name, error) from error


def unpack_named(name: str, packed: bytes) -> Any:
    try:
        return unpack(packed)
    except Exception as error:
        raise refusal(name, error) from error


def refusal(name: str, error: Exception) -> TypeError:
    return TypeError(
        f'{name} cannot be copied between processes, as isolation="process" needs: {error}. Make '
        "locks, files and connections where they are used, such as in a plugin's lifespan, or "
        'use isolation="thread"'
    )
