"""When one replica pushes and pulls. The exchanges run on its second thread."""

import copy
from concurrent.futures import Future, wait

from asynctrain import Context, StateError

from .hub import Member
from .ledger import Ledger
from .messages import Hello, Parcel, Push, Session

_PULSE, _LAST_CHANCE = 0.05, 1.0


class Link:
    """At most one exchange is under way, so nothing piles up behind a slow server or replica."""

    def __init__(self, ctx: Context, ledger: Ledger, session: Session, in_lockstep: bool) -> None:
        self.ledger = ledger
        self._ctx, self.session, self._in_lockstep = ctx, session, in_lockstep
        self._pushed: Future[None] | None = None
        self._reply: Future[Parcel] | None = None
        self._is_owed = self._is_ending = self.is_closed = False

    def join(self, hello: Hello) -> None:
        ctx, ledger, session = self._ctx, self.ledger, self.session
        if ledger.is_resumed and isinstance(session, Member):
            ledger.open(session.resume(hello, ledger.state))
            return
        welcome = ctx.wait_for(ctx.offload(session.join, hello, ledger.initial))
        ledger.open(welcome)
        ledger.take_up(ctx.wait_for(ctx.offload(self._pull)), keep_progress=False)
        ctx.schedule_step = welcome.schedule_step

    def sync(self) -> None:
        """Push now or, if the last exchange is still under way, park until it is over."""
        if self._reply is not None and not self._reply.done():
            self._is_owed = True
            self._ctx.park_until(self._reply)
            return
        self._take_up(keep_progress=True)
        self._begin(is_last=False)
        if self._in_lockstep and self._stays_for_the_answer():
            self._take_up(keep_progress=False)

    def catch_up(self) -> None:
        if self._is_owed:
            self.sync()
        elif self._reply is not None and self._reply.done():
            self._take_up(keep_progress=True)

    def finish(self) -> None:
        self._is_ending = True
        self._take_up(keep_progress=True)
        self._begin(is_last=True)
        self._take_up(keep_progress=False)

    def wait_until_pushed(self) -> None:
        """Then the server and the ledger agree on what has been sent."""
        if self._pushed is not None:
            wait([self._pushed])

    def _begin(self, is_last: bool) -> None:
        self._is_owed = False
        self._pushed = self._ctx.offload(self._push, self.ledger.measure(is_last))
        self._reply = self._ctx.offload(self._pull)

    def _stays_for_the_answer(self) -> bool:
        """A remote server that is away must not keep a run from its pause or last checkpoint."""
        assert self._reply is not None
        while not (isinstance(self.session, Member) or wait([self._reply], _PULSE).done):
            if self._ctx.interrupted and not wait([self._reply], _LAST_CHANCE).done:
                self._ctx.park_until(self._reply)
                return False
        return True

    def _take_up(self, keep_progress: bool) -> None:
        if self._reply is not None:
            try:
                reply, self._reply = self._ctx.wait_for(self._reply), None
            except ConnectionError:  # A Trainer may live on. The session still has the push.
                self._pushed = None
                self._reply = self._ctx.offload(self._pull)
                raise
            self.ledger.take_up(reply, keep_progress)
            if isinstance(self.session, Member) and reply.encoded is not None:
                self.ledger.state["down"] = copy.deepcopy(self.session.state)

    def _push(self, push: Push) -> None:
        self.session.push(self.ledger.compress(push))

    def _pull(self) -> Parcel:
        if self._pushed is not None:
            self._pushed.result()
        while not self.is_closed:
            # A replica that waits on the bound counts as parked, so a pause need not hurry it.
            urgent = self._ctx.interrupted if self._in_lockstep else self._is_ending
            if (reply := self.session.pull(urgent)) is not None:
                return reply
        raise StateError("the run has ended")
