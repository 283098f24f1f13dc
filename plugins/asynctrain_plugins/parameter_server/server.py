"""The parameter server: it merges what the replicas push, a round at a time."""

import threading
from typing import NamedTuple

import torch
from torch import Tensor

from asynctrain import Election

from .weights import Push, Weights


class Member(NamedTuple):
    """A replica. Pushes are merged in this order, so that a result repeats bit for bit."""

    run: int
    replica: int


class ParameterServer:
    """Holds the weights that replicas agree on. The first to join brings them.

    It applies the weighted mean of a round's changes once every replica has pushed. It keeps its
    weights when a run ends, so a later run with the same server goes on from them.
    """

    def __init__(self, staleness: int = 0) -> None:
        if staleness != 0:
            raise ValueError(f"the server works in lock-step: use staleness=0; got {staleness!r}")
        self.staleness = staleness
        # The methods below compute under this lock, so they are called on worker threads.
        self._lock = threading.Lock()
        self._weights: Weights | None = None
        self._members: set[Member] = set()
        self._pushes: dict[Member, Push] = {}
        self._round: Election[Weights] = Election()

    def join(self, member: Member, initial: Weights) -> Weights:
        with self._lock:
            self._members.add(member)
            self._weights = self._weights or initial
            return self._weights

    def push(self, member: Member, push: Push, *, last: bool) -> Election[Weights]:
        """Add to the round, and return the signal of its result.

        A run's `last` pushes wait only for each other: another run may be paused for ever.
        """
        with self._lock:
            self._pushes[member], result = push, self._round
            awaited = {m for m in self._members if m.run == member.run} if last else self._members
            if awaited <= self._pushes.keys():
                self._close_round()
            return result

    def leave(self, run: int) -> None:
        with self._lock:
            self._members = {member for member in self._members if member.run != run}
            self._pushes = {m: push for m, push in self._pushes.items() if m.run != run}
            if self._pushes and self._members <= self._pushes.keys():
                self._close_round()

    def _close_round(self) -> None:
        assert self._weights is not None
        pushes = [push for _, push in sorted(self._pushes.items()) if push.weight]
        if pushes:
            self._weights = _merge(self._weights, pushes)
        result, self._round, self._pushes = self._round, Election(), {}
        result.nominate(self._weights)


def _merge(weights: Weights, pushes: list[Push]) -> Weights:
    counts = [push.weight for push in pushes]
    changes = _means([push.changes for push in pushes], counts)
    parameters = weights.parameters | {k: weights.parameters[k] + v for k, v in changes.items()}
    return Weights(
        parameters | _means([push.values.parameters for push in pushes], counts),
        weights.buffers | _means([push.values.buffers for push in pushes], counts),
    )


def _means(sets: list[dict[str, Tensor]], counts: list[float]) -> dict[str, Tensor]:
    """Weighted means by name. What cannot be averaged, such as a counter, is the first's."""
    means: dict[str, Tensor] = {}
    totals: dict[str, float] = {}
    for tensors, count in zip(sets, counts, strict=True):
        for name, tensor in tensors.items():
            totals[name] = totals.get(name, 0) + count
            mean = means.setdefault(name, tensor)
            if (tensor.is_floating_point() or tensor.is_complex()) and not torch.equal(
                mean, tensor
            ):
                means[name] = mean.lerp(tensor, count / totals[name])
    return means
