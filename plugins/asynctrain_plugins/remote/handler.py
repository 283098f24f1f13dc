"""The server's side of one worker's connection. Nothing that the worker sends is trusted."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compression import BUNDLED, Compression
from ..parameter_server.messages import JoinRequest, Payload, Push, form_of
from ..parameter_server.server_state import ServerSession, ServerState
from ..tensors import Layout, as_real, can_average
from .connection import Connection, check_size, get_field, is_a_name, read_as

_HEADROOM = 1e6  # So that no sum of pushes overflows.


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
        """Check the worker's model, take its weights if the server needs them, and register it."""
        fields, _ = self._connection.receive()
        request = read_as(JoinRequest, fields)
        if not all(map(is_a_name, (request.run, request.name, request.lineage or ""))):
            raise ValueError("a message has no valid 'name', 'run' or 'lineage'")
        check_size("a model", request.size, self._connection.max_bytes)
        compression = self._find_compression(get_field(fields, "compression", dict | None))
        self.session = ServerSession(self._server, compression)
        self._is_bundled = type(compression) in BUNDLED.values()
        with self._server.condition:
            self._server.check_model(request)
            is_needed = self._server.needs_weights_of(request)
        self._connection.send({"needs_weights": is_needed})
        _, sent = self._connection.receive()

        def initial() -> Payload:
            if not is_needed:  # It will be asked when it tries again.
                raise ConnectionError("the server's weights were replaced while it joined")
            dense, size = sent.dense, Layout(request.shapes).size
            if dense is None or dense.dtype.itemsize < 4 or dense.shape != (size,):
                raise ValueError("a worker's weights are not of the shapes that it declared")
            _check_numbers(dense, 1)
            return sent

        self._connection.send(vars(self.session.join(request, initial)))
        return self.session

    def serve(self, session: ServerSession) -> None:
        """Answer requests until the connection fails or the same worker connects again.

        A heartbeat is neither a push nor a pull, and gets an empty reply.
        """
        while not session.has_left:
            # A push that is waiting for its round still lies in the connection's buffer.
            fields, payload = self._connection.receive(may_be_dense=session.pending is None)
            reply = None
            match fields.get("request"):
                case "push":
                    if self._is_bundled and any(each.ndim > 1 for each in payload.encoded or ()):
                        raise ValueError("a compressed push does not fit its compression")
                    session.push(read_as(Push, fields, **vars(payload)), self._check)
                case "pull":
                    flags = (get_field(fields, name, bool) for name in ("urgent", "is_leaving"))
                    reply = session.pull(*flags)
            news = {"is_answered": reply is not None, "missing": session.missing}
            self._connection.send(news | session.seen, reply)

    def _check(self, push: Push) -> None:
        """Once it has been decoded."""
        dense, store, forms = push.dense, self._server.store, self._server.forms
        assert store is not None
        if dense is not None or push.weight:
            if dense is None or (dense.shape, dense.dtype) != (store.flat.shape, store.flat.dtype):
                raise ValueError("a push does not fit the server's weights")
            _check_numbers(dense, push.weight)
        for name, value in push.values.items():
            old, form = store.values.get(name), forms.get(name, "")
            # Some buffers, such as a quantization observer's, get their size from the first batch.
            is_small = form.endswith(("[]", "[1]")) and value.is_floating_point()
            has_its_dtype = form.partition("[")[0] == form_of(value).partition("[")[0]
            may_grow = has_its_dtype and (is_small or form.endswith("[0]"))
            if not (form_of(value) == form or may_grow or name in self._server.unfilled):
                raise ValueError(f"a push has a {name} that does not fit the server's model")
            if can_average(value):
                is_as_it_was = old is not None and old.shape == value.shape and value == old
                if not (value.isfinite() | is_as_it_was).all():  # A mask may hold infinities.
                    raise ValueError(f"a push has a {name} that is not finite")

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


def _check_numbers(dense: Tensor, weight: float) -> None:
    most = torch.finfo(dense.dtype).max / _HEADROOM if dense.is_floating_point() else -math.inf
    for end in as_real(dense).aminmax() if dense.numel() else ():
        if not abs(end.item()) * max(weight, 1) < most:
            raise ValueError("a worker has sent weights that are not finite, or would overflow")
