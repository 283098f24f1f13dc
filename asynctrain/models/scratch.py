"""A copy of a snapshot for users' functions, which may do anything to the model that they get."""

from collections.abc import Collection
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor, nn

from ..batch import leaves_of
from .copying import copy_model
from .graph import Graph
from .memory import has_the_same_bits, is_dense, keep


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
