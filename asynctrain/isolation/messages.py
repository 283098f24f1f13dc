"""What the host sends to start a run, and what the child sends when it has ended."""

import copy
import dataclasses
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import nn

from ..checkpoints.weights import fitted, load_weights, weights_of
from ..data.source import Source
from ..engine.lifecycle import Result
from ..engine.plan import Plan
from ..events.plugin_set import Registered
from ..models.base import read_as_built, set_as_built
from ..models.forms import every_form, read_switches, set_switches, take_the_forms
from ..runtime.children.connection import Connection, Proxy
from ..runtime.children.packing import pack, unpack
from ..runtime.randomness import RandomStream
from ..storage import Location
from ..torch_compat import module_versions
from ..training.recipe import Name, Recipe, Setup, make_model
from ..validation.scorer import Validation
from .sources import StandIn, stand_in_for

Status = tuple[int, int, Mapping[Name, float], dict[str, float], str | None]
"""The child's step, revision and learning rates, and why it is stopping if it is."""
# The older names for precision come first, since setting one of them also sets the newer ones.
_FLAGS = [
    *(f"cudnn.{flag}" for flag in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    *(f"mkldnn.{flag}" for flag in ("enabled", "deterministic")),
    *(f"cuda.matmul.allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")),
    "cuda.matmul.allow_fp16_accumulation",
    "quantized.engine",
    "fp32_precision",
    *(f"{owner}.fp32_precision" for owner in ("cudnn", "cudnn.conv", "cudnn.rnn", "cuda.matmul")),
    *(f"mkldnn{part}.fp32_precision" for part in ("", ".matmul", ".conv", ".rnn")),
]
_ATTENTIONS = ("flash", "mem_efficient", "math", "cudnn")


class Request(NamedTuple):
    parts: bytes
    counts: tuple[int | None, int | None, int, int]
    resume_from: Location | None
    paused: bool
    host_has_state: bool
    settings: dict[str, Any]


class Outcome(NamedTuple):
    error: BaseException | None
    result: dict[str, Any] | None = None
    """What `pack_result` made, or None if the model was never built."""
    plugins: Mapping[str, Any] = {}
    received: int = 0
    last_snapshot: bytes | None = None
    """Packed, for the host to serve if the run has failed."""
    partly_applied: str | None = None
    """Why the model has the weights of no step, if an update was broken off."""


def pack_request(
    setup: Setup,
    plan: Plan,
    plugins: list[Registered],
    paused: bool,
    host_has_state: bool,
) -> Request:
    def what_to_send(source: Source, given: object) -> object:
        if (stand_in := stand_in_for(source)) is not None:
            return stand_in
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
        parts = pack((copied, train, held_out, options))
    except Exception:
        named = {f"the recipe's {name}": part for name, part in vars(setup.recipe).items()}
        named |= {f"the plugin {owner.name}": owner.entry for owner in plugins}
        named |= zip([each.name for each in plan.sources], [train, *held_out], strict=True)
        for name, part in (named | {"the validation's score": options}).items():
            try:
                pack(part)
            except Exception as error:
                raise refusal(name, error) from error
        raise
    return Request(parts, plan.counts, plan.resume_from, paused, host_has_state, read_settings())


def unpack_request(request: Request, connection: Connection) -> tuple[Setup, Plan]:
    apply_settings(request.settings)

    def source(sent: Any) -> Any:
        return sent.make(Proxy(connection, sent.name)) if isinstance(sent, StandIn) else sent

    try:
        setup, train, held_out, options = unpack(request.parts)
    except Exception as error:
        raise refusal("the recipe, a source or a plugin", error) from error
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
        with RandomStream(0, run, "the result's model").routed():
            model = make_model(recipe)
        weights, switches, as_built = fields["model"]
        take_the_forms(model, weights, ExitStack())
        set_as_built(model, as_built)
        set_switches(model, switches)
        load_weights(model, fitted(model, weights, module_versions(weights)))
    return Result(**fields | {"model": model})


def refusal(name: str, error: Exception) -> TypeError:
    return TypeError(
        f'{name} cannot be copied between processes, as isolation="process" needs: {error}. Make '
        "locks, files and connections where they are used, such as in a plugin's lifespan, or "
        'use isolation="thread"'
    )


def read_settings() -> dict[str, Any]:
    settings: dict[str, Any] = {
        "dtype": torch.get_default_dtype(),
        "threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "attentions": [getattr(torch.backends.cuda, f"{k}_sdp_enabled")() for k in _ATTENTIONS],
        "flags": {path: value for path in _FLAGS if (value := _get(path)) is not None},
    }
    with suppress(RuntimeError):  # torch refuses the older question once a newer name has been set.
        settings["matmul"] = torch.get_float32_matmul_precision()
    if "fsspec.config" in sys.modules:
        settings["fsspec"] = copy.deepcopy(sys.modules["fsspec.config"].conf)
    return settings


def apply_settings(settings: dict[str, Any]) -> None:
    torch.set_default_dtype(settings["dtype"])
    torch.set_num_threads(settings["threads"])
    if settings["deterministic"]:
        torch.use_deterministic_algorithms(True, warn_only=settings["warn_only"])
    for kind, is_enabled in zip(_ATTENTIONS, settings["attentions"], strict=True):
        getattr(torch.backends.cuda, f"enable_{kind}_sdp")(is_enabled)
    if settings.get("matmul", "highest") != "highest":
        torch.set_float32_matmul_precision(settings["matmul"])
    for path, value in settings["flags"].items():
        if _get(path) != value:
            *owners, name = path.split(".")
            setattr(reduce(getattr, owners, torch.backends), name, value)
    if settings.get("fsspec"):
        from fsspec.config import conf

        conf.update(settings["fsspec"])


def _get(path: str) -> Any:
    try:
        return reduce(getattr, path.split("."), torch.backends)
    except (AttributeError, RuntimeError):
        return None
