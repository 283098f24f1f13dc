"""Deciding when one replica pushes and pulls."""

import copy
from concurrent.futures import Future, wait

from asynctrain import Context, StateError

from .messages import JoinRequest, Payload, Push, Session
from .replica_state import ReplicaState
from .server_state import ServerSession

_POLL_SECONDS, _GRACE_SECONDS = 0.05, 1.0


class SyncClient:
    """Runs one replica's exchanges with the server, on the replica's offload thread.

    An exchange is a push followed by a pull. At most one is in flight, so nothing queues up behind
    a slow server or replica.
    """

    def __init__(
        self, ctx: Context, replica: ReplicaState, session: Session, in_lockstep: bool
    ) -> None:
        self.replica = replica
        self._ctx, self.session, self._in_lockstep = ctx, session, in_lockstep
        self._pushed: Future[None] | None = None
        self._reply: Future[Payload] | None = None
        self._is_sync_overdue = self._is_ending = self.is_closed = False

    def join(self, request: JoinRequest) -> None:
        """Join the server and take its weights, unless both were resumed from one checkpoint."""
        ctx, replica, session = self._ctx, self.replica, self.session
        if replica.is_resumed and isinstance(session, ServerSession):
            replica.set_layout(session.resume(request, replica.state))
            return
        joined = ctx.wait_for(ctx.offload(session.join, request, replica.initial))
        replica.set_layout(joined)
        replica.apply_pull(ctx.wait_for(ctx.offload(self._pull)), keep_progress=False)
        ctx.schedule_step = joined.schedule_step

    def sync(self) -> None:
        """Start an exchange, or park the replica if the previous one is still in flight."""
        if self._reply is not None and not self._reply.done():
            self._is_sync_overdue = True
            self._ctx.park_until(self._reply)
            return
        self._apply_reply(keep_progress=True)
        self._start_exchange(is_last=False)
        if self._in_lockstep and self._wait_for_reply():
            self._apply_reply(keep_progress=False)

    def catch_up(self) -> None:
        """Before an update, make a sync that was postponed, or apply a reply that has arrived."""
        if self._is_sync_overdue:
            self.sync()
        elif self._reply is not None and self._reply.done():
            self._apply_reply(keep_progress=True)

    def finish(self) -> None:
        """Make the last exchange, and wait for the final weights."""
        self._is_ending = True
        self._apply_reply(keep_progress=True)
        self._start_exchange(is_last=True)
        self._apply_reply(keep_progress=False)

    def wait_until_pushed(self) -> None:
        """Wait for the push in flight, so that server and replica agree on what has been sent."""
        if self._pushed is not None:
            wait([self._pushed])

    def _start_exchange(self, is_last: bool) -> None:
        self._is_sync_overdue = False
        self._pushed = self._ctx.offload(self._push, self.replica.make_push(is_last))
        self._reply = self._ctx.offload(self._pull)

    def _wait_for_reply(self) -> bool:
        """Return whether to apply the lock-step reply within this update.

        If a pause or stop is requested while a remote server is not answering, park the replica and
        return False, so that the run can still pause or save its last checkpoint.
        """
        assert self._reply is not None
        if isinstance(self.session, ServerSession):
            return True
        while not wait([self._reply], _POLL_SECONDS).done:
            if self._ctx.interrupted and not wait([self._reply], _GRACE_SECONDS).done:
                self._ctx.park_until(self._reply)
                return False
        return True

    def _apply_reply(self, keep_progress: bool) -> None:
        if self._reply is not None:
            try:
                reply, self._reply = self._ctx.wait_for(self._reply), None
            except ConnectionError:
                # A Trainer can outlive this error. The session still has the push, so a new pull
                # delivers it.
                self._pushed = None
                self._reply = self._ctx.offload(self._pull)
                raise
            self.replica.apply_pull(reply, keep_progress)
            if isinstance(self.session, ServerSession) and reply.encoded is not None:
                self.replica.state["down"] = copy.deepcopy(self.session.codec_state)

    def _push(self, push: Push) -> None:
        self.session.push(self.replica.compress(push))

    def _pull(self) -> Payload:
        if self._pushed is not None:
            self._pushed.result()
        while not self.is_closed:
            # A replica that waits on the staleness bound already counts as parked, so only in
            # lock-step does a pause make the pull urgent.
            urgent = self._ctx.interrupted if self._in_lockstep else self._is_ending
            if (reply := self.session.pull(urgent)) is not None:
                return reply
        raise StateError("the run has ended")
