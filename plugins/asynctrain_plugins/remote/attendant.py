"""The server's end of one worker's line."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..compression import BUNDLED, Compression
from ..parameter_server.hub import Hub, Member
from ..parameter_server.messages import Hello, Parcel, Push
from ..tensors import Layout
from .handshake import explain, take
from .line import Line, check_size, read_shapes


class Attendant:
    """Answers each request. A message is acted on only once the whole of it has arrived."""

    def __init__(self, hub: Hub, line: Line, limit: int, customs: Sequence[Compression]) -> None:
        self.member: Member | None = None
        self._hub, self._line, self._limit, self._customs = hub, line, limit, customs

    def admit(self) -> Member:
        fields, _ = self._line.receive()
        hello = Hello(
            run=take(fields, "run", str),
            replica=take(fields, "replica", int),
            size=take(fields, "size", int),
            forms=_texts(fields, "forms"),
            frozen=_texts(fields, "frozen"),
            shapes=read_shapes(fields),
            is_returning=take(fields, "is_returning", bool),
        )
        check_size("a model", hello.size, self._limit)
        self.member = Member(self._hub, self._find(take(fields, "compression", dict | None)))
        with self._hub.changed:
            self._hub.check(hello)
        self._line.send({"needs_weights": (is_first := self._hub.store is None)})
        _, initial = self._line.receive()
        dense = initial.dense
        if is_first and not (
            dense is not None
            and dense.is_floating_point()
            and dense.shape == (Layout(hello.shapes).size,)
        ):
            raise ValueError("the first worker's weights are not of the shapes that it declared")
        self._line.send(vars(self.member.join(hello, lambda: initial)))
        return self.member

    def serve(self, member: Member) -> None:
        """Until the line is lost, or another of the same worker takes its place."""
        while not member.has_left:
            fields, parcel = self._line.receive()
            reply = None
            match fields.get("request"):
                case "push":
                    member.push(self._read_push(fields, parcel))
                case "pull":
                    reply = member.pull(take(fields, "urgent", bool))
            self._line.send({"is_answered": reply is not None}, reply)

    @property
    def is_done(self) -> bool:
        return self.member is not None and self.member.is_done

    def refuse(self, error: Exception) -> None:
        self.leave()
        self._line.timeout = min(self._line.timeout, 2.0)  # It may be sending, and not listening.
        with suppress(ConnectionError, ValueError):
            self._line.send({"error": explain(error)})

    def leave(self) -> None:
        if self.member is not None:
            self.member.leave()

    def _read_push(self, fields: dict[str, Any], parcel: Parcel) -> Push:
        assert self._hub.store is not None
        flat, dense = self._hub.store.flat, parcel.dense
        push = Push(
            **vars(parcel),
            weight=take(fields, "weight", int | float),
            schedule_step=take(fields, "schedule_step", int),
            is_last=take(fields, "is_last", bool),
            number=take(fields, "number", int),
        )
        fits = dense is None or (dense.shape, dense.dtype) == (flat.shape, flat.dtype)
        is_empty = dense is None and parcel.encoded is None
        if not (fits and 0 <= push.weight < math.inf) or (push.weight and is_empty):
            raise ValueError("a push does not fit the server's weights")
        return push

    def _find(self, wanted: dict[str, Any] | None) -> Compression | None:
        if wanted is None:
            return None
        name = take(wanted, "name", str)
        for custom in self._customs:
            if type(custom).__name__ == name:
                return custom
        if name in BUNDLED:
            return BUNDLED[name](**take(wanted, "settings", dict))
        raise ValueError(
            f"the server has no compression named {name!r:.80}. Code is never sent, so give it one "
            "of its own, with serve(compressions=[...])"
        )


def _texts(fields: dict[str, Any], name: str) -> dict[str, str]:
    texts = take(fields, name, dict)
    return {key: take(texts, key, str) for key in texts}
