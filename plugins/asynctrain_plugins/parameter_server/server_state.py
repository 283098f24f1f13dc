"""The server's sessions, and the rules for when pushes are applied and pulls are answered."""

import copy
import math
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from asynctrain import StateError, get_logger

from ..compression import Compression, add_decoded
from ..tensors import Layout
from .messages import JoinReply, JoinRequest, Payload, Push, encode
from .store import OuterOptimizer, WeightStore

_PULL_WAIT_SECONDS = 0.1
_MAX_REMEMBERED_WORKERS = 4096
_LOCAL = "local run "  # Such a worker ends with this process, so it is not saved.


@dataclass(frozen=True)
class WorkerStats:
    """What a server knows of one worker, which is a run with all of its replicas.

    Attributes:
        connected: Whether it is there now.
        finished: Whether it has come to the end of its data.
        pushes: How many of its pushes have arrived, late ones included.
        missed_rounds: How many rounds have closed at their deadline without it.
        late_pushes: How many of its pushes were dropped for that.
    """

    connected: bool = False
    finished: bool = False
    pushes: int = 0
    missed_rounds: int = 0
    late_pushes: int = 0


@dataclass(frozen=True)
class Stats:
    """A parameter server's counters.

    Attributes:
        version: How many times the weights have been updated.
        max_staleness: The most syncs by which a replica has been ahead of the slowest one.
        bytes_pushed: The bytes of tensors received from replicas.
        bytes_pulled: The bytes of tensors sent to replicas.
        workers: By name, the last 4,096 workers that have joined.
    """

    version: int = 0
    max_staleness: int = 0
    bytes_pushed: int = 0
    bytes_pulled: int = 0
    workers: Mapping[str, WorkerStats] = field(default_factory=dict, compare=False)

    def counts(self) -> dict[str, int]:
        return {name: count for name, count in vars(self).items() if name != "workers"}


class ServerState:
    """The weights and sessions of one server, which are guarded by `condition`.

    `state_dict` and `load_state_dict` take the lock themselves, and callers of the other methods
    must hold it. Tensor work is done under the lock, so never take it on the event loop.
    """

    def __init__(
        self,
        staleness: int | None,
        outer: OuterOptimizer | None,
        min_workers: int,
        deadline: float | None,
    ) -> None:
        self.staleness, self.outer = staleness, outer
        self.min_workers, self.deadline = min_workers, deadline
        self.workers: dict[str, WorkerStats] = {}
        self.changes = 0
        """It grows whenever there is something new to save."""
        self._closes_at = math.inf
        self.condition = threading.Condition()
        self.sessions: list[ServerSession] = []
        self.stats = Stats()
        self.store: WeightStore | None = None
        self.schedule_step = 0
        self.lineage, self.is_resumed = "", False
        self.applied: dict[str, int] = {}
        """The number of the last applied push, for each of the most recently active workers."""
        self.forms: dict[str, str] = {}
        self._frozen: dict[str, str] = {}
        self.unfilled: list[str] = []

    def state_dict(self) -> dict[str, Any]:
        with self.condition:
            return (self.store.state_dict() if self.store else {"weights": None}) | {
                "stats": self.stats.counts(),
                "workers": {
                    n: dict(vars(w)) for n, w in self.workers.items() if not n.startswith(_LOCAL)
                },
                "schedule_step": self.schedule_step,
                "lineage": self.lineage,
                "applied": dict(self.applied),
                "forms": self.forms,
                "frozen": self._frozen,
                "unfilled": self.unfilled,
            }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self.condition:
            if self.sessions:  # A server that is in use has newer weights than any saved ones.
                return
            self.store = state["weights"] and WeightStore.from_state_dict(state, self.outer)
            self.is_resumed, self.unfilled = bool(self.store), state.get("unfilled", [])
            self.stats = Stats(**state.get("stats", {}))
            saved = state.get("workers", {}).items()
            self.workers = {name: WorkerStats(**own | {"connected": False}) for name, own in saved}
            self.schedule_step = state.get("schedule_step", 0)
            self.applied, self.lineage = dict(state.get("applied", {})), state.get("lineage", "")
            self.forms, self._frozen = state.get("forms", {}), state.get("frozen", {})

    def check_model(self, request: JoinRequest) -> None:
        """Raise ValueError if the replica's model differs from that of the first one to join."""
        ours, theirs = self.forms or request.forms, request.forms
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

    def needs_weights_of(self, request: JoinRequest) -> bool:
        """It does if it has none, or if it has lost those with which that worker had come further.

        Raises StateError if the worker and the server have each come some way from other weights.
        """
        if self.store is None:
            return True
        is_known = request.lineage in (None, self.lineage) or (self.is_resumed and not self.lineage)
        if is_known or not request.version:
            return False
        is_related = str(request.lineage).partition(".")[0] == self.lineage.partition(".")[0]
        is_ahead = (
            request.version > self.stats.version and request.shapes == self.store.layout.shapes
        )
        if not is_related and (self.is_resumed or not is_ahead):
            raise StateError(
                "its weights have been trained apart from this worker's, which would lose its "
                f"weights of {request.version} rounds. Start a server that has no checkpoint with "
                "this worker first. To give the weights up, start a new run"
            )
        return is_ahead

    def take_weights_of(self, request: JoinRequest, initial: Payload) -> None:
        """What the other workers have pushed, or are about to, was learned from other weights."""
        if self.store is not None:
            get_logger().warning("took the weights of a worker that was ahead", worker=request.name)
        self.initialize(request, initial)
        if request.name:  # Only a remote worker can outlive its server.
            origin = [] if request.lineage is None else [request.lineage.partition(".")[0]]
            self.lineage = ".".join([*origin, secrets.token_hex(8)])
            self.stats = replace(self.stats, version=request.version)
        for session in self.sessions:
            session.pending, session.view, session.is_late = None, None, True
            session.forget_its_version()
        self.condition.notify_all()

    def initialize(self, request: JoinRequest, initial: Payload) -> None:
        assert initial.dense is not None
        self.store = WeightStore(
            Layout(request.shapes), initial.dense.clone(), initial.values, self.outer
        )
        self.forms, self._frozen, self.unfilled = request.forms, request.frozen, request.unfilled
        self.add_stats(bytes_pushed=initial.nbytes)

    def add_stats(self, **more: int) -> None:
        self.stats = replace(self.stats, **{k: getattr(self.stats, k) + n for k, n in more.items()})
        self.changes += 1

    def note(self, worker: str, **changes: int) -> None:
        """Add to a worker's counts, and set its flags."""
        old = self.workers.get(worker, WorkerStats())
        new: Any = {k: n if type(n) is bool else getattr(old, k) + n for k, n in changes.items()}
        self.workers[worker] = replace(old, **new)
        if len(self.workers) > _MAX_REMEMBERED_WORKERS:
            gone = (name for name, each in self.workers.items() if not each.connected)
            del self.workers[next(gone, worker)]

    def lacking(self, sessions: list["ServerSession"]) -> int:
        """How many workers a round would need besides these, and those that have finished."""
        names = {session.worker for session in sessions}
        if len(names) < self.min_workers:
            names.update(name for name, each in self.workers.items() if each.finished)
        return max(self.min_workers - len(names), 0)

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
        for session in waiting:
            self.settle(session)
        if pushes and self.store is not None:
            if any(session.is_borrowing for session in self.sessions):
                self.store.copy_on_write()
                for session in self.sessions:
                    session.is_borrowing = False
            workers = sum(session.has_contributed for session in self.sessions)
            self.store.apply(pushes, 1 if self.staleness == 0 else 1 / workers)
            self.add_stats(version=1)
        self.condition.notify_all()

    def settle(self, session: "ServerSession", is_dropped: bool = False) -> None:
        """Its pending push is over and done with, so it will not be sent again."""
        push, session.pending = session.pending, None
        if push is not None and is_dropped:
            session.forget_its_version()
            self.note(session.worker, late_pushes=1)
        if push is not None and push.number:
            self.applied.pop(session.name, None)
            self.applied[session.name] = push.number
            if len(self.applied) > _MAX_REMEMBERED_WORKERS:
                del self.applied[next(iter(self.applied))]

    def _complete_round(self, urgent_run: str | None) -> list["ServerSession"]:
        """Return the sessions whose pushes form the next round, or none if a push is missing.

        Each run contributes the pushes of its earliest pending sync. After a reconnect, one of its
        replicas may already be a sync ahead and parked, so the round does not wait for that one.
        """
        runs: dict[str, list[ServerSession]] = {}
        for session in self.sessions:
            runs.setdefault(session.run, []).append(session)
        taken, behind = list[ServerSession](), list[ServerSession]()
        for sessions in runs.values():
            due = min((s.pushes for s in sessions if s.pending), default=math.inf)
            if all(s.is_done or s.pushes >= due for s in sessions):
                taken += [s for s in sessions if s.pending and s.pushes == due]
            else:
                behind += sessions
        if not taken or self.lacking(taken):
            self._closes_at = math.inf
            return []
        now = time.monotonic()
        self._closes_at = min(self._closes_at, now + (self.deadline or math.inf))
        if now >= self._closes_at:
            for worker in {session.worker for session in behind}:
                self.note(worker, missed_rounds=1)
            for session in behind:
                session.is_late = session.pending is None
                self.settle(session, is_dropped=True)
        elif any(urgent_run in (None, session.run) for session in behind):
            return []
        self._closes_at = math.inf
        return taken

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() >= self._closes_at


class ServerSession:
    """The server's record of one replica, which implements `Session`.

    A replica in the same process calls it directly, and a `WorkerHandler` calls it for a remote
    one.
    """

    def __init__(self, server: ServerState, compression: Compression | None) -> None:
        self.run, self.replica, self.worker = "", 0, ""
        self.is_late = False
        """Whether a round has closed without it since its last pull, so that its push is stale."""
        self.missing = 0
        self.seen: dict[str, Any] = {}
        """The server's lineage and version at its last pull."""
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
        self._has_withdrawn = False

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

    @property
    def never_holds_up(self) -> bool:
        """Whether an urgent pull is sure to be answered."""
        return self._server.min_workers == 1

    def join(self, request: JoinRequest, initial: Callable[[], Payload]) -> JoinReply:
        server = self._server
        with server.condition:
            server.check_model(request)
            if is_first := server.needs_weights_of(request):
                server.take_weights_of(request, initial())
            if is_first and not request.is_returning:
                # The server now holds this replica's weights, so its first pull can be empty. A
                # returning worker's weights differ from its last pull, so it needs a full one.
                self.view, self._version = self._store.flat.clone(), server.stats.version
                self._values = dict(self._store.values)
            return self._register(request)

    def forget_its_version(self) -> None:
        self._version, self._values = None, {}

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

    def push(self, push: Push, check: Callable[[Push], object] = id) -> None:
        server, size = self._server, push.nbytes
        if push.encoded is not None:
            if self._compression is None:
                raise ValueError("a push is compressed, and its worker named no compression")
            add_decoded(self._compression, push.encoded, change := self._room().zero_())
            push = replace(push, dense=change, encoded=None)
        check(push)
        with server.condition:
            if self.has_left or self._has_withdrawn:
                self.is_done = True
                return
            self._values |= push.values
            self.has_contributed |= push.weight > 0
            self.syncs += not push.is_last
            self.pushes = push.number or self.pushes + 1
            self.is_done, self.is_borrowing = push.is_last, False
            # A last push that adds nothing does not have to wait for a round.
            self.pending = push if push.weight or not push.is_last else None
            server.note(
                self.worker, pushes=int(self.pending is not None), finished=push.is_finished
            )
            if self.is_late:
                server.settle(self, is_dropped=True)
            server.schedule_step = max(server.schedule_step, push.schedule_step)
            server.add_stats(bytes_pushed=size)
            if server.staleness != 0 and not push.is_last:
                lead = max(self._lead, server.stats.max_staleness)
                server.stats = replace(server.stats, max_staleness=lead)
            server.apply_pending()

    def pull(self, urgent: bool, is_leaving: bool = False) -> Payload | None:
        server, compression = self._server, self._compression
        with server.condition:
            if urgent and any(s.pending for s in server.sessions if s.run == self.run):
                server.apply_pending(self.run)
            if server.is_overdue:
                server.apply_pending()
            here = [each for each in server.sessions if each.pending or not each.is_done]
            self.missing = server.lacking(here) if self.pending else 0
            # The last push of a worker that has finished waits for those that are here.
            is_given_up = (
                is_leaving and self.pending and (self.missing or not self.pending.is_finished)
            )
            if is_given_up and server.lacking([each for each in here if each.pending]):
                server.settle(self)
                server.note(self.worker, finished=False)
                self._has_withdrawn = True
                server.apply_pending()
            if self._has_withdrawn:  # Its own weights are further on than the server's.
                return Payload()
            if not server.condition.wait_for(lambda: self._may_pull(urgent), _PULL_WAIT_SECONDS):
                return None
            self.is_late, self.missing = False, 0
            self.seen = {"lineage": server.lineage, "version": server.stats.version}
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
                is_there = any(each.worker == self.worker for each in server.sessions)
                server.note(self.worker, connected=is_there)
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
        self.worker = request.name or _LOCAL + request.run
        if request.name and not (server.lineage or server.is_resumed):  # A local run was first.
            server.lineage = secrets.token_hex(8)
        self.seen = {"lineage": server.lineage, "version": request.version}
        is_behind = request.is_returning and request.version < server.stats.version
        self.is_late = is_behind and server.deadline is not None
        previous = [session for session in server.sessions if session.name == self.name]
        if not self.has_left:
            server.sessions.append(self)
            server.note(self.worker, connected=True, finished=False)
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
