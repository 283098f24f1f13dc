"""The server's side of one worker's connection."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..compression import BUNDLED, Compression
from ..parameter_server.messages import JoinRequest, Payload, Push
from ..parameter_server.server_state import ServerSession, ServerState
from ..tensors import Layout
from .connection import Connection, check_size, read_shapes
from .handshake import get_field, sanitize


class WorkerHandler:
    """Passes one remote worker's requests to its `ServerSession`, and sends back the replies.

    A request is acted on only after all of it has arrived, so a worker that dies while sending
    leaves the weights unchanged.
    """

    def __init__(
        self, server: ServerState, connection: Connection, compressions: Sequence[Compression]
    ) -> None:
        self.session: ServerSession | None = None
        self._server, self._connection, self._compressions = server, connection, compressions

    def accept(self) -> ServerSession:
        """Check the worker's model, take its weights if the server has none, and register it."""
        fields, _ = self._connection.receive()
        request = JoinRequest(
            run=get_field(fields, "run", str),
            replica=get_field(fields, "replica", int),
            size=get_field(fields, "size", int),
            forms=_get_strings(fields, "forms"),
            frozen=_get_strings(fields, "frozen"),
            shapes=read_shapes(fields),
            is_returning=get_field(fields, "is_returning", bool),
        )
        check_size("a model", request.size, self._connection.max_bytes)
        compression = self._find_compression(get_field(fields, "compression", dict | None))
        self.session = ServerSession(self._server, compression)
        with self._server.condition:
            self._server.check_model(request)
        self._connection.send({"needs_weights": (is_first := self._server.store is None)})
        _, initial = self._connection.receive()
        dense = initial.dense
        if is_first and not (
            dense is not None
            and dense.is_floating_point()
            and dense.shape == (Layout(request.shapes).size,)
        ):
            raise ValueError("the first worker's weights are not of the shapes that it declared")
        self._connection.send(vars(self.session.join(request, lambda: initial)))
        return self.session

    def serve(self, session: ServerSession) -> None:
        """Answer requests until the connection fails or the same worker connects again.

        A heartbeat is neither a push nor a pull, and gets an empty reply.
        """
        while not session.has_left:
            fields, payload = self._connection.receive()
            reply = None
            match fields.get("request"):
                case "push":
                    session.push(self._read_push(fields, payload))
                case "pull":
                    reply = session.pull(get_field(fields, "urgent", bool))
            self._connection.send({"is_answered": reply is not None}, reply)

    @property
    def is_done(self) -> bool:
        """Whether the worker has sent its last push, so that a disconnect is expected."""
        return self.session is not None and self.session.is_done

    def refuse(self, error: Exception) -> None:
        """End the worker's session, and try to tell it why."""
        self.leave()
        # The worker may still be sending instead of listening, so do not wait long for it.
        self._connection.timeout = min(self._connection.timeout, 2.0)
        with suppress(ConnectionError, ValueError):
            self._connection.send({"error": sanitize(error)})

    def leave(self) -> None:
        if self.session is not None:
            self.session.leave()

    def _read_push(self, fields: dict[str, Any], payload: Payload) -> Push:
        assert self._server.store is not None
        flat, dense = self._server.store.flat, payload.dense
        push = Push(
            **vars(payload),
            weight=get_field(fields, "weight", int | float),
            schedule_step=get_field(fields, "schedule_step", int),
            is_last=get_field(fields, "is_last", bool),
            number=get_field(fields, "number", int),
        )
        fits = dense is None or (dense.shape, dense.dtype) == (flat.shape, flat.dtype)
        is_empty = dense is None and payload.encoded is None
        if not (fits and 0 <= push.weight < math.inf) or (push.weight and is_empty):
            raise ValueError("a push does not fit the server's weights")
        return push

    def _find_compression(self, wanted: dict[str, Any] | None) -> Compression | None:
        if wanted is None:
            return None
        name = get_field(wanted, "name", str)
        for custom in self._compressions:
            if type(custom).__name__ == name:
                return custom
        if name in BUNDLED:
            return BUNDLED[name](**get_field(wanted, "settings", dict))
        raise ValueError(
            f"the server has no compression named {name!r:.80}. Code is never sent, so give it one "
            "of its own, with serve(compressions=[...])"
        )


def _get_strings(fields: dict[str, Any], name: str) -> dict[str, str]:
    texts = get_field(fields, name, dict)
    return {key: get_field(texts, key, str) for key in texts}
