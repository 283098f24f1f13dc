"""Calling a function on a model that is not being trained."""

import asyncio
import threading
import weakref
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain
from operator import is_
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..batch import leaves_of, map_leaves, map_tensors
from ..criteria import call_model
from ..errors import WorkerError, as_an_error
from ..models.copying import copy_model
from ..models.graph import Graph
from ..models.memory import has_the_same_bits, is_dense, keep
from ..runtime.devices import check_alive, on_a_stream_of_its_own, set_thread_count
from ..runtime.indices import checking_indices
from ..runtime.randomness import RandomStream, derive_seed, sparing_the_autocast_cache
from ..runtime.supervisor import Supervisor
from ..training.recipe import Setup, autocast

T = TypeVar("T")


_locks: weakref.WeakKeyDictionary[nn.Module, threading.Lock] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """What the model or a function returned, and which weights it had.

    Attributes:
        output: The return value, computed in eval mode and without gradients.
        step: How many updates the model had made.
        revision: How many edits and restores there had been.
    """

    output: Any
    step: int
    revision: int = 0


Caller: TypeAlias = Callable[..., Prediction]
"""Calls `function(model, *args)` on some snapshot, and blocks until that has returned."""
Job: TypeAlias = Callable[[Caller], T]


def predict(model: nn.Module, inputs: Any) -> Any:
    """The function that a prediction calls."""
    return call_model(model, inputs)


def with_its_own_memory(output: Any) -> Any:
    """A view would let its holder see, or change, the weights or another caller's rows."""
    return output.detach().clone() if type(output) is Tensor else map_leaves(output, _copy_of)


def _copy_of(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach().clone()
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


class Forward:
    """Use it off the loop. Calls draw from a random stream of their own, whose `name` this is."""

    def __init__(self, setup: Setup, supervisor: Supervisor, name: str) -> None:
        self.setup = setup
        self._supervisor, self.name = supervisor, name
        self._random: RandomStream | None = None

    def enter_eval_mode(self, model: nn.Module, step: int) -> None:
        device = next(model.parameters()).device
        with self._stream(device, "snapshot", step).routed():  # It may draw.
            model.eval()

    def __call__(self, model: nn.Module, function: Callable[..., Any], *args: Any) -> Any:
        """`function(model, *args)`, without gradients, while nothing else calls that model."""
        setup, device = self.setup, next(model.parameters()).device
        set_thread_count(setup.threads, len(setup.devices))
        random = self._random = self._random or self._stream(device, self.name)
        try:
            with (
                _locks.setdefault(model, threading.Lock()),
                nullcontext() if device.type == "cpu" else on_a_stream_of_its_own(device),
                sparing_the_autocast_cache(),
                torch.no_grad(),
                autocast(setup.recipe, device),
                random.routed(),
                checking_indices(device),
            ):
                if function is not predict:
                    return function(model, *args)
                inputs = map_tensors(args[0], lambda tensor: tensor.to(device))
                return with_its_own_memory(predict(model, inputs))
        except (asyncio.CancelledError, KeyboardInterrupt, SystemExit) as cause:
            raise as_an_error(cause, "a call of the model") from cause
        except Exception:
            self._fail_if_dead(device)
            raise

    def _fail_if_dead(self, device: torch.device) -> None:
        try:
            check_alive(device)
        except WorkerError as error:
            self._supervisor.fail(error)
            raise

    def _stream(self, device: torch.device, *labels: object) -> RandomStream:
        supervisor = self._supervisor
        return RandomStream(
            derive_seed(self.setup.seed, *labels),
            supervisor.name,
            "a prediction",
            lambda: supervisor.out_of_patience() and not supervisor.ended,
            device,
        )


class Scratch:
    """It shares the snapshot's large tensors until they are written to. One thread uses it."""

    def __init__(self, snapshot: nn.Module) -> None:
        self.model = copy_model(snapshot, "stand-in").model
        graph = Graph([self.model])
        self._views: list[Collection[object]] = []
        for node in graph.of_type((dict, list, set)):
            if id(node) not in graph.tables:
                self._views += [node, node.values()] if isinstance(node, dict) else [node]
        self._seen = list(chain.from_iterable(self._views))
        self._tensors = list(filter(is_dense, graph.of_type(Tensor)))
        self._kept = [keep(tensor.detach()) for tensor in self._tensors]
        self._flags = [tensor.requires_grad for tensor in self._tensors]

    def is_unchanged(self) -> bool:
        now = list(chain.from_iterable(self._views))
        if len(now) != len(self._seen) or not all(map(is_, now, self._seen)):
            return False
        flags = [tensor.requires_grad for tensor in self._tensors]
        return flags == self._flags and all(map(has_the_same_bits, self._tensors, self._kept))

    def is_part_of(self, output: Any) -> bool:
        """Whether a function has returned the model, one of its layers, or a view of a weight."""
        leaves = list(leaves_of(output))
        if any(isinstance(leaf, nn.Module) for leaf in leaves):
            return True
        given = {leaf.untyped_storage() for leaf in leaves if is_dense(leaf)}
        return bool(given) and any(each.untyped_storage() in given for each in self._tensors)
