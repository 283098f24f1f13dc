"""The server's sessions, and the rules for when pushes are applied and pulls are answered."""

import copy
import math
import secrets
import threading
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..compression import Compression, add_decoded
from ..tensors import Layout, can_average, working_dtype
from .messages import JoinReply, JoinRequest, Payload, Push, encode

OuterOptimizer: TypeAlias = Callable[[list[nn.Parameter]], Optimizer]


class WeightStore:
    """The trainable parameters in one vector, `flat`, and the other tensors in `values`.

    `flat` is updated in place. The tensors in `values` are replaced and never modified, so they can
    be handed out without a copy.
    """

    def __init__(
        self, layout: Layout, flat: Tensor, values: dict[str, Tensor], outer: OuterOptimizer | None
    ) -> None:
        self.layout, self.flat, self.values = layout, flat, dict(values)
        self._parameters = [nn.Parameter(view) for view in layout.views(flat).values()]
        self._optimizer = outer and outer(self._parameters)
        if outer is not None and not isinstance(self._optimizer, Optimizer):
            raise TypeError(
                "the server's optimizer= must return an optimizer, as `lambda parameters: "
                f"torch.optim.SGD(parameters, lr=0.7)` does; got {self._optimizer!r}"
            )

    @classmethod
    def from_state_dict(cls, state: dict[str, Any], outer: OuterOptimizer | None) -> "WeightStore":
        parameters, values = state["weights"]["parameters"], state["weights"]["buffers"]
        layout = Layout.of(parameters)
        flat = layout.flatten(parameters, working_dtype(parameters.values()))
        store = cls(layout, flat, {name: value.clone() for name, value in values.items()}, outer)
        if (saved := state.get("optimizer")) is not None:
            own = store._optimizer
            if own is None or saved["type"] != type(own).__name__:
                raise ValueError(
                    f"the server that was saved had an outer {saved['type']}; give this one the "
                    "same optimizer="
                )
            # A setting that the user has changed since the save overrides the saved value.
            before = saved.get("defaults", own.defaults)
            changed = {k: v for k, v in own.defaults.items() if k in before and before[k] != v}
            own.load_state_dict(copy.deepcopy(saved["state"]))
            for group in own.param_groups:
                group.update(changed)
        return store

    def state_dict(self) -> dict[str, Any]:
        """Return a copy, since another run may push while the state is being saved."""
        parameters = {name: view.clone() for name, view in self.layout.views(self.flat).items()}
        own = self._optimizer
        return {
            "weights": {"parameters": parameters, "buffers": dict(self.values)},
            "optimizer": own and _copied_state(own),
        }

    def copy_on_write(self) -> None:
        """Switch to a copy of `flat`, so that replicas can go on reading the old one."""
        self.flat = self.flat.clone()
        views = self.layout.views(self.flat).values()
        for parameter, view in zip(self._parameters, views, strict=True):
            parameter.data = view

    def apply(self, pushes: list[Push], share: float) -> None:
        """Apply `share` of the weighted mean of dense pushes. This overwrites the first push."""
        merged = {name: self._merge(name, pushes, share) for push in pushes for name in push.values}
        (change, weight), *others = [(p.dense, p.weight) for p in pushes if p.dense is not None]
        if others:
            change.mul_(weight)
            for other, its_weight in others:
                change.add_(other, alpha=its_weight)
            change.div_(sum(push.weight for push in pushes))
        if self._optimizer is None:
            self.flat.add_(change, alpha=share)
        else:
            gradients = self.layout.views(change.mul_(-share)).values()
            for parameter, gradient in zip(self._parameters, gradients, strict=True):
                parameter.grad = gradient
            self._optimizer.step()
            self._optimizer.zero_grad()
        self.values |= merged

    def _merge(self, name: str, pushes: list[Push], share: float) -> Tensor:
        """Return the new value of one tensor in `values`.

        It bypasses the outer optimizer, whose momentum could make a running variance negative.
        """
        old = self.values.get(name)
        mean, total = next(push.values[name] for push in pushes if name in push.values), 0.0
        if not can_average(mean):
            return mean
        for push in pushes:
            value = push.values.get(name, old)
            if value is not None and value.shape == mean.shape:
                total += push.weight
                mean = _lerp(mean, value, push.weight / total)
        return mean if old is None or old.shape != mean.shape else _lerp(old, mean, share)


def _lerp(start: Tensor, end: Tensor, fraction: float) -> Tensor:
    if fraction == 1:
        return end
    # lerp would turn two equal infinities into NaN.
    return start.where(start == end, torch.lerp(start, end, fraction))


def _copied_state(optimizer: Optimizer) -> dict[str, Any]:
    state = {"state": optimizer.state_dict(), "defaults": optimizer.defaults}
    return {"type": type(optimizer).__name__, **copy.deepcopy(state)}


_PULL_WAIT_SECONDS = 0.1
_MAX_REMEMBERED_WORKERS = 4096


@dataclass(frozen=True)
class Stats:
    """A parameter server's counters.

    Attributes:
        version: How many times the weights have been updated.
        max_staleness: The most syncs by which a replica has been ahead of the slowest one.
        bytes_pushed: The bytes of tensors received from replicas.
        bytes_pulled: The bytes of tensors sent to replicas.
    """

    version: int = 0
    max_staleness: int = 0
    bytes_pushed: int = 0
    bytes_pulled: int = 0


class ServerState:
    """The weights and sessions of one server, which are guarded by `condition`.

    `state_dict` and `load_state_dict` take the lock themselves, and callers of the other methods
    must hold it. Tensor work is done under the lock, so never take it on the event loop.
    """

    def __init__(self, staleness: int | None, outer: OuterOptimizer | None) -> None:
        self.staleness, self.outer = staleness, outer
        self.condition = threading.Condition()
        self.sessions: list[ServerSession] = []
        self.stats = Stats()
        self.store: WeightStore | None = None
        self.schedule_step = 0
        self.lineage = ""
        self.applied: dict[str, int] = {}
        """The number of the last applied push, for each of the most recently active workers."""
        self._forms: dict[str, str] = {}
        self._frozen: dict[str, str] = {}

    def state_dict(self) -> dict[str, Any]:
        with self.condition:
            return (self.store.state_dict() if self.store else {"weights": None}) | {
                "stats": asdict(self.stats),
                "schedule_step": self.schedule_step,
                "lineage": self.lineage,
                "applied": dict(self.applied),
                "forms": self._forms,
                "frozen": self._frozen,
            }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self.condition:
            if self.sessions:  # A server that is in use has newer weights than any saved ones.
                return
            self.store = state["weights"] and WeightStore.from_state_dict(state, self.outer)
            self.stats = Stats(**state.get("stats", {}))
            self.schedule_step = state.get("schedule_step", 0)
            self.applied, self.lineage = dict(state.get("applied", {})), state.get("lineage", "")
            self._forms, self._frozen = state.get("forms", {}), state.get("frozen", {})

    def check_model(self, request: JoinRequest) -> None:
        """Raise ValueError if the replica's model differs from that of the first one to join."""
        ours, theirs = self._forms or request.forms, request.forms
        mismatches = [f"{name} is only on the server" for name in ours if name not in theirs]
        mismatches += [f"{name} is not on the server" for name in theirs if name not in ours]
        mismatches += [
            f"{n} is {f}, not {ours[n]}" for n, f in theirs.items() if ours.get(n, f) != f
        ]
        if mismatches:
            raise ValueError(
                f"the server holds the weights of another model: {'; '.join(mismatches[:5])}. "
                "Use the same model, or give this run a server of its own"
            )
        sent = self.store.values if self.store else {}
        for name, digest in request.frozen.items():
            if name not in sent and self._frozen.get(name, digest) != digest:
                raise ValueError(
                    f"{name} is frozen, so it is never sent, and it differs from that of the "
                    "server's first worker. Load the same weights in each, or use the same seed"
                )

    def initialize(self, request: JoinRequest, initial: Payload) -> None:
        """Take the first replica's weights as the server's."""
        assert initial.dense is not None
        self.store = WeightStore(
            Layout(request.shapes), initial.dense.clone(), initial.values, self.outer
        )
        self._forms, self._frozen = request.forms, request.frozen
        self.lineage = secrets.token_hex(8) if request.is_returning else ""
        self.add_stats(bytes_pushed=initial.nbytes)

    def add_stats(self, **more: int) -> None:
        self.stats = replace(self.stats, **{k: getattr(self.stats, k) + n for k, n in more.items()})

    def min_syncs(self) -> int | None:
        """Return the sync count of the slowest replica that is still training, if there is one."""
        return min((s.syncs for s in self.sessions if not s.is_done), default=None)

    def apply_pending(self, urgent_run: str | None = None) -> None:
        """Apply the waiting pushes: at once, or in lock-step only when they complete a round.

        With `urgent_run`, a round is complete as soon as that run's replicas have pushed.
        """
        waiting = [session for session in self.sessions if session.pending is not None]
        if self.staleness == 0 and not (waiting := self._complete_round(urgent_run)):
            return
        # A fixed order of summation makes the result repeat bit for bit.
        waiting.sort(key=lambda session: (session.run, session.replica))
        pushes = [s.pending for s in waiting if s.pending is not None and s.pending.weight]
        numbers = {s.name: s.pending.number for s in waiting if s.pending and s.pending.number}
        for session in waiting:
            session.pending = None
        if pushes and self.store is not None:
            if any(session.is_borrowing for session in self.sessions):
                self.store.copy_on_write()
                for session in self.sessions:
                    session.is_borrowing = False
            workers = sum(session.has_contributed for session in self.sessions)
            self.store.apply(pushes, 1 if self.staleness == 0 else 1 / workers)
            self.add_stats(version=1)
        for name, number in numbers.items():
            self.applied.pop(name, None)
            self.applied[name] = number
            if len(self.applied) > _MAX_REMEMBERED_WORKERS:
                del self.applied[next(iter(self.applied))]
        self.condition.notify_all()

    def _complete_round(self, urgent_run: str | None) -> list["ServerSession"]:
        """Return the sessions whose pushes form the next round, or none if a push is missing.

        Each run contributes the pushes of its earliest pending sync. After a reconnect, one of its
        replicas may already be a sync ahead and parked, so the round does not wait for that one.
        """
        runs: dict[str, list[ServerSession]] = {}
        for session in self.sessions:
            runs.setdefault(session.run, []).append(session)
        taken = []
        for run, sessions in runs.items():
            due = min((s.pushes for s in sessions if s.pending), default=math.inf)
            if all(s.is_done or s.pushes >= due for s in sessions):
                taken += [s for s in sessions if s.pending and s.pushes == due]
            elif urgent_run in (None, run):
                return []
        return taken


class ServerSession:
    """The server's record of one replica, which implements `Session`.

    A replica in the same process calls it directly, and a `WorkerHandler` calls it for a remote
    one.
    """

    def __init__(self, server: ServerState, compression: Compression | None) -> None:
        self.run, self.replica = "", 0
        self.syncs = 0
        """The count that staleness is measured by. It starts at the slowest replica's."""
        self.pushes = 0
        """The replica's own count of its pushes, which lock-step rounds are matched by."""
        self.pending: Push | None = None
        self.is_borrowing = False
        """Whether the replica holds the server's own weight tensor, which must then not change."""
        self.is_done = self.has_contributed = self.has_left = False
        self.view: Tensor | None = None
        """The server's weights as the replica knows them. Compressed pulls send the difference."""
        self.codec_state: dict[str, Any] = {}
        self._server, self._compression = server, compression
        self._version: int | None = None
        self._values: dict[str, Tensor] = {}
        self._scratch: Tensor | None = None

    def resume(self, request: JoinRequest, saved: dict[str, Any]) -> JoinReply:
        """Rejoin without a transfer, given a `ReplicaState.state` saved along with the server."""
        with self._server.condition:
            # Older checkpoints have no anchor, which then equals the server's weights.
            anchor = saved.setdefault("anchor", self._store.flat.clone())
            self.view = saved.get("view", anchor).clone()
            self.codec_state = copy.deepcopy(saved.get("down", {}))
            if torch.equal(self.view, self._store.flat):
                self._version = self._server.stats.version
            sent = saved.setdefault("sent", dict(self._store.values))
            values = self._store.values.items()
            self._values = {n: v for n, v in values if n in sent and torch.equal(v, sent[n])}
            return self._register(request)

    @property
    def name(self) -> str:
        return f"{self.run}/{self.replica}"

    def join(self, request: JoinRequest, initial: Callable[[], Payload]) -> JoinReply:
        server = self._server
        with server.condition:
            server.check_model(request)
            if is_first := server.store is None:
                server.initialize(request, initial())
            if is_first and not request.is_returning:
                # The server now holds this replica's weights, so its first pull can be empty. A
                # returning worker's weights differ from its last pull, so it needs a full one.
                self.view, self._version = self._store.flat.clone(), server.stats.version
                self._values = dict(self._store.values)
            return self._register(request)

    def reset_the_server(self, request: JoinRequest, initial: Payload) -> None:
        """Replace its weights and clear its optimizer. Other runs' workers pull the new weights."""
        server = self._server
        with server.condition:
            if server.sessions and request.shapes != self._store.layout.shapes:
                raise ValueError(
                    "this run now trains other parameters than the server's other workers, so the "
                    "server cannot follow it. Give it a server of its own"
                )
            server.initialize(request, initial)
            server.add_stats(version=1)

    def push(self, push: Push) -> None:
        server, size = self._server, push.nbytes
        if push.encoded is not None:
            if self._compression is None:
                raise ValueError("a push is compressed, and its worker named no compression")
            add_decoded(self._compression, push.encoded, change := self._room().zero_())
            push = replace(push, dense=change, encoded=None)
        with server.condition:
            if self.has_left:
                return
            self._values |= push.values
            self.has_contributed |= push.weight > 0
            self.syncs += not push.is_last
            self.pushes = push.number or self.pushes + 1
            self.is_done, self.is_borrowing = push.is_last, False
            # A last push that adds nothing does not have to wait for a round.
            self.pending = push if push.weight or not push.is_last else None
            server.schedule_step = max(server.schedule_step, push.schedule_step)
            server.add_stats(bytes_pushed=size)
            if server.staleness != 0 and not push.is_last:
                lead = max(self._lead, server.stats.max_staleness)
                server.stats = replace(server.stats, max_staleness=lead)
            server.apply_pending()

    def pull(self, urgent: bool) -> Payload | None:
        server, compression = self._server, self._compression
        with server.condition:
            if urgent and any(s.pending for s in server.sessions if s.run == self.run):
                server.apply_pending(self.run)
            if not server.condition.wait_for(lambda: self._may_pull(urgent), _PULL_WAIT_SECONDS):
                return None
            store, missed = self._store, None
            reply = Payload(
                values={n: v for n, v in store.values.items() if v is not self._values.get(n)}
            )
            self._values |= reply.values
            is_behind = self._version != server.stats.version
            if compression is not None and self.view is not None and not self.is_done:
                missed = torch.sub(store.flat, self.view, out=self._room()) if is_behind else None
            elif is_behind and server.staleness == 0 and compression is None:
                # Lend the weights without a copy. In lock-step they seldom change before this
                # replica's next push, and `apply_pending` copies them if they must.
                reply.dense, self._version = store.flat, server.stats.version
                self.view, self.is_borrowing = None, True
            elif is_behind:
                self.view = torch.empty_like(store.flat) if self.view is None else self.view
                reply.dense, self._version = self.view.copy_(store.flat), server.stats.version
        if compression is not None and missed is not None and self.view is not None:
            reply.encoded = encode(compression, missed, self.codec_state)
            add_decoded(compression, reply.encoded, self.view)
        with server.condition:
            server.add_stats(bytes_pulled=reply.nbytes)
        return reply

    def leave(self) -> None:
        server = self._server
        with server.condition:
            self.has_left = True
            if self in server.sessions:
                server.sessions.remove(self)
                server.condition.notify_all()
                server.apply_pending()

    @property
    def _store(self) -> WeightStore:
        assert self._server.store is not None
        return self._server.store

    @property
    def _lead(self) -> int:
        """How many syncs this replica is ahead of the slowest."""
        min_syncs = self._server.min_syncs()
        return 0 if min_syncs is None else self.syncs - min_syncs

    def _room(self) -> Tensor:
        """A vector for one push or pull. Writing to fresh memory would take five times as long."""
        flat, old = self._store.flat, self._scratch
        is_free = self.pending is None or self.pending.dense is not old
        if old is None or not is_free or (old.shape, old.dtype) != (flat.shape, flat.dtype):
            old = self._scratch = torch.empty_like(flat)
        return old

    def _register(self, request: JoinRequest) -> JoinReply:
        server = self._server
        self.run, self.replica, self.syncs = request.run, request.replica, server.min_syncs() or 0
        previous = [session for session in server.sessions if session.name == self.name]
        if not self.has_left:
            server.sessions.append(self)
        for session in previous:
            # End the replica's old session, which could still deliver a push that is about to be
            # sent again.
            session.leave()
        self.pushes = server.applied.get(self.name, 0)
        return JoinReply(
            shapes=self._store.layout.shapes,
            schedule_step=server.schedule_step,
            applied=self.pushes,
            lineage=server.lineage,
        )

    def _may_pull(self, urgent: bool) -> bool:
        server = self._server
        if self.is_done:
            # Wait for the run's other replicas, so that the result includes their last updates.
            return all(s.is_done and not s.pending for s in server.sessions if s.run == self.run)
        if server.staleness == 0:
            return self.pending is None
        # The replica keeps training and cannot push again until it is answered, so delaying the
        # answer enforces the staleness bound.
        return urgent or server.staleness is None or self._lead < server.staleness
