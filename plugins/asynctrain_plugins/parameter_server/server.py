"""The parameter server: it merges what the replicas push, a round at a time."""

import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asynctrain import Election, StateError

from .weights import Push, Weights


class Member(NamedTuple):
    """A replica. Pushes are merged in this order, so that a result repeats bit for bit."""

    run: int
    replica: int


class ParameterServer:
    """Holds the weights that replicas agree on. The first to join brings them.

    It applies the weighted mean of a round's changes once every replica has pushed. It keeps its
    weights when a run ends, so a later run with the same server goes on from them.
    It serves one Orchestrator run at a time, or any number of Trainers.
    """

    def __init__(self, staleness: int = 0) -> None:
        if staleness != 0:
            raise ValueError(f"the server works in lock-step: use staleness=0; got {staleness!r}")
        self.staleness = staleness
        # The methods below compute under this lock, so they are called on worker threads.
        self._lock = threading.Lock()
        self._weights: Weights | None = None
        self._members: set[Member] = set()
        self._reserved_by: int | None = None
        self._pushes: dict[Member, Push] = {}
        self._round: Election[Weights] = Election()

    def __getstate__(self) -> dict[str, Any]:
        return {"staleness": self.staleness, "state": self.state_dict()}

    def __setstate__(self, copied: dict[str, Any]) -> None:
        ParameterServer.__init__(self, copied["staleness"])
        self.load_state_dict(copied["state"])

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self._weights and vars(self._weights)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self._lock:
            self._weights = state["weights"] and Weights(**state["weights"])

    def join(self, member: Member, initial: Weights) -> Weights:
        with self._lock:
            self._check_alone(self._reserved_by, joining=member.run)
            self._members.add(member)
            self._weights = self._weights or initial
            return self._weights

    def reserve(self, run: int) -> None:
        """For an Orchestrator's run, which could neither pause nor stop while another idles."""
        with self._lock:
            for member in self._members:
                self._check_alone(member.run, joining=run)
            self._reserved_by = run

    def push(self, member: Member, push: Push, *, last: bool) -> Election[Weights]:
        """Add to the round, and return the signal of its result.

        A Trainer's `last` push waits for no other Trainer, which may never be fed again.
        """
        with self._lock:
            self._pushes[member], result = push, self._round
            if (last and self._reserved_by is None) or self._members <= self._pushes.keys():
                self._close_round()
            return result

    def leave(self, run: int) -> None:
        with self._lock:
            self._reserved_by = None if self._reserved_by == run else self._reserved_by
            self._members = {member for member in self._members if member.run != run}
            self._pushes = {m: push for m, push in self._pushes.items() if m.run != run}
            if self._pushes and self._members <= self._pushes.keys():
                self._close_round()

    def _check_alone(self, present: int | None, joining: int) -> None:
        if present not in (None, joining):
            raise StateError(
                "this ParameterServer is serving another live run, and only Trainers can share "
                "one. Use replicas= in one run, or give each run a server of its own"
            )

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
                means[name] = mean.where(mean == tensor, mean.lerp(tensor, count / totals[name]))
    return means
