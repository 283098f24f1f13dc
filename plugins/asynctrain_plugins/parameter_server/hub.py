"""Who is at the server, when their pushes are applied, and when they are answered."""

import copy
import math
import secrets
import threading
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..compression import Compression
from ..tensors import Layout
from .messages import Hello, Parcel, Push, Welcome, decode, encode
from .store import OuterOptimizer, Store

_PATIENCE = 0.1
_REMEMBERED = 4096


@dataclass(frozen=True)
class Stats:
    """`version` counts changes to the weights. `max_staleness` is the greatest lead, in syncs."""

    version: int = 0
    max_staleness: int = 0
    bytes_pushed: int = 0
    bytes_pulled: int = 0


class Hub:
    """The methods compute under `changed`, so they are for worker threads."""

    def __init__(self, staleness: int | None, outer: OuterOptimizer | None) -> None:
        self.staleness, self.outer = staleness, outer
        self.changed = threading.Condition()
        self.members: list[Member] = []
        self.stats = Stats()
        self.store: Store | None = None
        self.schedule_step = 0
        self.lineage = ""
        self.applied: dict[str, int] = {}
        """For the workers that were heard from last, the number of the last push applied."""
        self._forms: dict[str, str] = {}
        self._frozen: dict[str, str] = {}

    def state_dict(self) -> dict[str, Any]:
        with self.changed:
            return (self.store.state_dict() if self.store else {"weights": None}) | {
                "stats": asdict(self.stats),
                "schedule_step": self.schedule_step,
                "lineage": self.lineage,
                "applied": dict(self.applied),
                "forms": self._forms,
                "frozen": self._frozen,
            }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self.changed:
            if self.members:  # Their weights are newer than any that were saved.
                return
            self.store = state["weights"] and Store.restored(state, self.outer)
            self.stats = Stats(**state.get("stats", {}))
            self.schedule_step = state.get("schedule_step", 0)
            self.applied, self.lineage = dict(state.get("applied", {})), state.get("lineage", "")
            self._forms, self._frozen = state.get("forms", {}), state.get("frozen", {})

    def check(self, hello: Hello) -> None:
        """Refuse another model than that of the first to join."""
        ours, theirs = self._forms or hello.forms, hello.forms
        faults = [f"{name} is only on the server" for name in ours if name not in theirs]
        faults += [f"{name} is not on the server" for name in theirs if name not in ours]
        faults += [f"{n} is {f}, not {ours[n]}" for n, f in theirs.items() if ours.get(n, f) != f]
        if faults:
            raise ValueError(
                f"the server holds the weights of another model: {'; '.join(faults[:5])}. Use the "
                "same model, or give this run a server of its own"
            )
        sent = self.store.values if self.store else {}
        for name, digest in hello.frozen.items():
            if name not in sent and self._frozen.get(name, digest) != digest:
                raise ValueError(
                    f"{name} is frozen, so it is never sent, and it differs from that of the "
                    "server's first worker. Load the same weights in each, or use the same seed"
                )

    def found(self, hello: Hello, initial: Parcel) -> None:
        assert initial.dense is not None
        self.store = Store(Layout(hello.shapes), initial.dense.clone(), initial.values, self.outer)
        self._forms, self._frozen = hello.forms, hello.frozen
        self.lineage = secrets.token_hex(8) if hello.is_returning else ""
        self.count(bytes_pushed=initial.nbytes)

    def count(self, **more: int) -> None:
        self.stats = replace(self.stats, **{k: getattr(self.stats, k) + n for k, n in more.items()})

    def slowest(self) -> int | None:
        """The fewest syncs that a member has made who still has data."""
        return min((member.syncs for member in self.members if not member.is_done), default=None)

    def settle(self, urgent_run: str | None = None) -> None:
        """Apply what is due: each push on arrival or, in lock-step, a round that is whole."""
        waiting = [member for member in self.members if member.pending is not None]
        if self.staleness == 0 and not (waiting := self._round(urgent_run)):
            return
        # In a fixed order, so that a result repeats bit for bit.
        waiting.sort(key=lambda member: (member.run, member.replica))
        pushes = [m.pending for m in waiting if m.pending is not None and m.pending.weight]
        numbers = {m.name: m.pending.number for m in waiting if m.pending and m.pending.number}
        for member in waiting:
            member.pending = None
        if pushes and self.store is not None:
            if any(member.is_reading for member in self.members):
                self.store.move()
                for member in self.members:
                    member.is_reading = False
            workers = sum(member.has_contributed for member in self.members)
            self.store.apply(pushes, 1 if self.staleness == 0 else 1 / workers)
            self.count(version=1)
        for name, number in numbers.items():
            self.applied.pop(name, None)
            self.applied[name] = number
            if len(self.applied) > _REMEMBERED:
                del self.applied[next(iter(self.applied))]
        self.changed.notify_all()

    def _round(self, urgent_run: str | None) -> list["Member"]:
        """Whose pushes make a round, if it is whole. A run's replicas give one and the same sync.

        After a lost line one of them may be a sync ahead, and parked: it must not be waited for.
        """
        runs: dict[str, list[Member]] = {}
        for member in self.members:
            runs.setdefault(member.run, []).append(member)
        taken = []
        for run, members in runs.items():
            due = min((m.pushes for m in members if m.pending), default=math.inf)
            if all(m.is_done or m.pushes >= due for m in members):
                taken += [m for m in members if m.pending and m.pushes == due]
            elif urgent_run in (None, run):
                return []
        return taken


class Member:
    """A `Session` at a hub: what the server knows of one replica."""

    def __init__(self, hub: Hub, compression: Compression | None) -> None:
        self.run, self.replica, self.syncs = "", 0, 0
        self.pushes = 0
        """By its own run's count. `syncs` is by the server's, and starts at the slowest's."""
        self.pending: Push | None = None
        self.is_reading = False
        """Whether it was lent the server's very weights, which then must not change."""
        self.is_done = self.has_contributed = self.has_left = False
        self.view: Tensor | None = None
        """The weights as the replica has them. The rest is the residual of the way down."""
        self.state: dict[str, Any] = {}
        self._hub, self._compression = hub, compression
        self._version: int | None = None
        self._values: dict[str, Tensor] = {}

    def resume(self, hello: Hello, saved: dict[str, Any]) -> Welcome:
        """Join with a ledger's state that was saved with the hub's, so that nothing is sent."""
        with self._hub.changed:
            # The first format had no anchor: a replica's was always the server's weights.
            anchor = saved.setdefault("anchor", self._store.flat.clone())
            self.view = saved.get("view", anchor).clone()
            self.state = copy.deepcopy(saved.get("down", {}))
            if torch.equal(self.view, self._store.flat):
                self._version = self._hub.stats.version
            sent = saved.setdefault("sent", dict(self._store.values))
            values = self._store.values.items()
            self._values = {n: v for n, v in values if n in sent and torch.equal(v, sent[n])}
            return self._enter(hello)

    @property
    def name(self) -> str:
        return f"{self.run}/{self.replica}"

    def join(self, hello: Hello, initial: Callable[[], Parcel]) -> Welcome:
        hub = self._hub
        with hub.changed:
            hub.check(hello)
            if is_first := hub.store is None:
                hub.found(hello, initial())
            if is_first and not hello.is_returning:  # Or they are not those of its last pull.
                self.view, self._version = self._store.flat.clone(), hub.stats.version
                self._values = dict(self._store.values)
            return self._enter(hello)

    def push(self, push: Push) -> None:
        hub, size = self._hub, push.nbytes
        if push.encoded is not None:
            if self._compression is None:
                raise ValueError("a push is compressed, and its worker named no compression")
            change = decode(self._compression, push.encoded, self._store.flat)
            push = replace(push, dense=change, encoded=None)
        with hub.changed:
            if self.has_left:
                return
            self._values |= push.values
            self.has_contributed |= push.weight > 0
            self.syncs += not push.is_last
            self.pushes = push.number or self.pushes + 1
            self.is_done, self.is_reading = push.is_last, False
            # One who ends with nothing to add need not wait for a round.
            self.pending = push if push.weight or not push.is_last else None
            hub.schedule_step = max(hub.schedule_step, push.schedule_step)
            hub.count(bytes_pushed=size)
            if hub.staleness != 0 and not push.is_last and self._lead > hub.stats.max_staleness:
                hub.stats = replace(hub.stats, max_staleness=self._lead)
            hub.settle()

    def pull(self, urgent: bool) -> Parcel | None:
        hub, compression = self._hub, self._compression
        with hub.changed:
            if urgent and any(m.pending for m in hub.members if m.run == self.run):
                hub.settle(self.run)
            if not hub.changed.wait_for(lambda: self._may_pull(urgent), _PATIENCE):
                return None
            store, missed = self._store, None
            reply = Parcel(
                values={n: v for n, v in store.values.items() if v is not self._values.get(n)}
            )
            self._values |= reply.values
            if compression is not None and self.view is not None and not self.is_done:
                missed = None if self._version == hub.stats.version else store.flat - self.view
            elif self._version != hub.stats.version and hub.staleness == 0 and compression is None:
                # In lock-step they seldom change before its next push, so it needs no copy.
                reply.dense, self._version = store.flat, hub.stats.version
                self.view, self.is_reading = None, True
            elif self._version != hub.stats.version:
                self.view = torch.empty_like(store.flat) if self.view is None else self.view
                reply.dense, self._version = self.view.copy_(store.flat), hub.stats.version
        if compression is not None and missed is not None and self.view is not None:
            reply.encoded, received = encode(compression, missed, self.state)
            self.view += received
        with hub.changed:
            hub.count(bytes_pulled=reply.nbytes)
        return reply

    def leave(self) -> None:
        hub = self._hub
        with hub.changed:
            self.has_left = True
            if self in hub.members:
                hub.members.remove(self)
                hub.changed.notify_all()
                hub.settle()

    @property
    def _store(self) -> Store:
        assert self._hub.store is not None
        return self._hub.store

    @property
    def _lead(self) -> int:
        slowest = self._hub.slowest()
        return 0 if slowest is None else self.syncs - slowest

    def _enter(self, hello: Hello) -> Welcome:
        hub = self._hub
        self.run, self.replica, self.syncs = hello.run, hello.replica, hub.slowest() or 0
        former = [member for member in hub.members if member.name == self.name]
        if not self.has_left:
            hub.members.append(self)
        for member in former:  # Its old line, which may yet deliver a push that is sent again.
            member.leave()
        self.pushes = hub.applied.get(self.name, 0)
        return Welcome(
            shapes=self._store.layout.shapes,
            schedule_step=hub.schedule_step,
            applied=self.pushes,
            lineage=hub.lineage,
        )

    def _may_pull(self, urgent: bool) -> bool:
        hub = self._hub
        if self.is_done:  # The result of a run holds the last updates of all of its replicas.
            return all(m.is_done and not m.pending for m in hub.members if m.run == self.run)
        if hub.staleness == 0:
            return self.pending is None
        # The replica goes on meanwhile, so the answer is what allows its next push.
        return urgent or hub.staleness is None or self._lead < hub.staleness
