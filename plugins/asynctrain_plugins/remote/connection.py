"""Messages between a server and one worker, over a WebSocket.

A message is sent in three parts: a header of sizes, one buffer with the JSON fields and the small
tensors, and the flat weights. Each part goes in binary frames, which are full but for its last.
"""

import json
import math
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import torch
from torch import Tensor
from websockets.exceptions import WebSocketException
from websockets.frames import Frame, Opcode
from websockets.protocol import Protocol

from ..parameter_server.messages import Payload

T = TypeVar("T")

_types_of: Any = cache(get_type_hints)  # Each push needs them.
FRAME = 2**18
_GREETING_BYTES, _MAX_JSON, _MAX_ERROR_LENGTH = 4096, 2**24, 900
_DTYPES = {
    str(each): each
    for each in vars(torch).values()
    if isinstance(each, torch.dtype) and not str(each).startswith(("torch.q", "torch.bits"))
}


class Connection:
    """One end of a connection. Only one thread may send or receive on it at a time.

    A network failure, or a frame that takes over `timeout`, raises ConnectionError. A message that
    is malformed or larger than `max_bytes` raises ValueError. Until it is `open`, all that it does
    has to be over within one `timeout`, and messages have to be short.
    """

    def __init__(self, sock: socket.socket, protocol: Protocol, timeout: float) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock, self.protocol, self.timeout = sock, protocol, timeout
        self.max_bytes, self._deadline = _GREETING_BYTES, time.monotonic() + timeout
        self._handle, self._in_use = sock.dup(), threading.Lock()
        self._events: deque[Any] = deque()
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")

    def open(self, timeout: float, max_bytes: int) -> None:
        self.timeout, self.max_bytes, self._deadline = timeout, max_bytes, math.inf

    @property
    def is_open(self) -> bool:
        return self._deadline == math.inf

    def send(self, fields: dict[str, Any], payload: Payload | None = None) -> None:
        """Send the JSON-serializable `fields` and the tensors of `payload` as one message."""
        payload = payload or Payload()
        small = [*(payload.encoded or ()), *payload.values.values()]
        contents = {
            "dense": None if payload.dense is None else _tensor_spec(payload.dense),
            "encoded": None
            if payload.encoded is None
            else list(map(_tensor_spec, payload.encoded)),
            "values": {name: _tensor_spec(value) for name, value in payload.values.items()},
        }
        text = bytearray(json.dumps(fields | contents), "ascii")
        body = torch.cat([torch.frombuffer(text, dtype=torch.uint8), *map(_as_bytes, small)])
        dense = body[:0] if payload.dense is None else _as_bytes(payload.dense)
        check_size("a message", len(body) + len(dense), self.max_bytes)
        sizes = torch.tensor([len(text), len(body) - len(text), len(dense)], device="cpu")
        for part in (sizes, body, dense):
            self._transfer("send", part)

    def receive(self, may_be_dense: bool = True) -> tuple[dict[str, Any], Payload]:
        """Wait for a complete message, and return its fields and payload.

        The payload's `dense` is a view of a reused buffer, so the next message that has dense
        weights may overwrite it.
        """
        sizes = self._transfer("recv", torch.zeros(3, dtype=torch.int64, device="cpu")).tolist()
        if min(sizes) < 0 or sizes[0] > _MAX_JSON or (sizes[2] and not may_be_dense):
            raise ValueError(f"a message declares sizes that cannot be right: {sizes}")
        check_size("a message", sum(sizes), self.max_bytes)
        body = self._transfer("recv", self._buffer.new_empty(sizes[0] + sizes[1]))
        if sizes[2] not in (0, len(self._buffer)):
            self._buffer = self._buffer.new_empty(sizes[2])
        dense = self._transfer("recv", self._buffer[: sizes[2]])
        return read_message(body[: sizes[0]].numpy().tobytes(), body[sizes[0] :], dense)

    def flush(self) -> None:
        with self.waiting():
            for data in filter(None, self.protocol.data_to_send()):
                self.sock.sendall(data)

    def next_event(self) -> Any:
        """The peer's half of the WebSocket handshake, and then each of its frames."""
        deadline = time.monotonic() + self.timeout
        while not self._events:
            if fault := self.protocol.handshake_exc or self.protocol.parser_exc:
                raise ValueError(f"the peer does not speak asynctrain's protocol: {fault}")
            with self.waiting(deadline):
                if not (data := self.sock.recv(FRAME)):
                    raise EOFError
                self.protocol.receive_data(data)
            self._events += self.protocol.events_received()
        return self._events.popleft()

    @contextmanager
    def waiting(self, deadline: float = math.inf) -> Iterator[None]:
        """For one use of the socket."""
        try:
            with self._in_use:
                left = min(self.timeout, min(deadline, self._deadline) - time.monotonic())
                self.sock.settimeout(max(left, 0.001))
                if left <= 0:
                    raise TimeoutError
                yield
        except TimeoutError:
            what = "stalled for" if self.is_open else "did not finish its greeting in"
            raise ConnectionError(f"the peer {what} {self.timeout:g} s") from None
        except (OSError, EOFError, WebSocketException) as error:
            raise ConnectionError(str(error) or "the connection was closed") from error

    def interrupt(self) -> None:
        """Wake a thread that waits on it, and fail all later uses. This does not block.

        It works even if a forked process, such as a DataLoader's, holds a copy of the socket.
        """
        with suppress(OSError):
            self._handle.shutdown(socket.SHUT_RDWR)

    def close(self, last_words: dict[str, Any] | None = None) -> None:
        """Any thread may call this. With unread data, closing would destroy the `last_words`."""
        if last_words is not None:
            deadline = time.monotonic() + min(self.timeout, 2.0)
            with suppress(ConnectionError, ValueError):
                self.send(last_words)
            with suppress(ConnectionError):
                while True:
                    with self.waiting(deadline):
                        if not self.sock.recv(FRAME):
                            break
        self.interrupt()
        with self._in_use:
            self._handle.close()
            self.sock.close()

    def _transfer(self, how: str, tensor: Tensor) -> Tensor:
        """Send or receive one contiguous tensor, where `how` is "send" or "recv"."""
        whole = tensor.view(torch.uint8).numpy().data
        for piece in (whole[start : start + FRAME] for start in range(0, len(whole), FRAME)):
            if how == "send":
                with self.waiting():
                    self.protocol.send_binary(piece)
                self.flush()
                continue
            frame = self.next_event()
            if not (isinstance(frame, Frame) and frame.opcode is Opcode.BINARY):
                raise ValueError("a frame is not binary")
            if len(frame.data) != len(piece):
                raise ValueError("a frame does not have the size that its message declares")
            piece[:] = frame.data
        return tensor


def read_message(text: bytes, small: Tensor, dense: Tensor) -> tuple[dict[str, Any], Payload]:
    """From a peer's three parts. Whatever is wrong with them raises ValueError."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise ValueError("a message is not a JSON object")

    def next_tensor(spec: object) -> Tensor:
        nonlocal small
        dtype, shape, size = _read_spec(spec, len(small))
        own, small = small[:size], small[size:]
        return own.clone().view(dtype).view(shape)

    payload = Payload()
    try:
        if (specs := get_field(fields, "encoded", list | None)) is not None:
            payload.encoded = list(map(next_tensor, specs))
        payload.values = {n: next_tensor(s) for n, s in get_field(fields, "values", dict).items()}
        if fields.get("dense") is not None:
            dtype, shape, size = _read_spec(fields["dense"], len(dense))
            payload.dense = dense[:size].view(dtype).view(shape)
    except RuntimeError:
        raise ValueError("a message has a tensor that cannot be made") from None
    return fields, payload


def get_field(fields: dict[str, Any], name: str, kind: Any) -> Any:
    """Return a peer's field, or raise ValueError if it is not of the type `kind`."""
    if not _is_a(value := fields.get(name), kind):
        raise ValueError(f"a message has no valid {name!r}")
    return value


def read_as(kind: type[T], fields: dict[str, Any], **known: Any) -> T:
    """A message's dataclass, from what is `known` and a peer's fields of the declared types."""
    wanted = _types_of(kind).items()
    return kind(**known, **{n: get_field(fields, n, its) for n, its in wanted if n not in known})


def _is_a(value: Any, kind: Any, limit: int = 2**62) -> bool:
    """The only numbers in a container are the sizes of a shape, which have a lower limit."""
    if (container := get_origin(kind)) in (list, dict):
        parts = value.values() if isinstance(value, dict) else value
        inner = get_args(kind)[-1]
        return type(value) is container and all(_is_a(part, inner, 2**40) for part in parts)
    if isinstance(value, int | float) and kind is not bool:
        is_right = kind is float or isinstance(value, kind)
        return is_right and type(value) is not bool and 0 <= value < limit
    return isinstance(value, kind)


def is_a_name(text: object) -> bool:
    return isinstance(text, str) and len(text) <= 200 and text.isprintable()


def sanitize(error: object) -> str:
    """Shorten an error and escape its control characters, since it may quote a peer."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(error)[:_MAX_ERROR_LENGTH])
    return text[:_MAX_ERROR_LENGTH]


def check_size(what: str, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise ValueError(
            f"{what} of {size:,} bytes is past the server's limit of {max_bytes:,}; "
            "raise its max_bytes"
        )


def _tensor_spec(tensor: Tensor) -> dict[str, Any]:
    return {"dtype": str(tensor.dtype), "shape": list(tensor.shape)}


def _read_spec(spec: object, available: int) -> tuple[torch.dtype, list[int], int]:
    """Validate a peer's description of a tensor, and return its dtype, shape and byte count."""
    if not isinstance(spec, dict) or (dtype := _DTYPES.get(get_field(spec, "dtype", str))) is None:
        raise ValueError("a message has a tensor of an unknown dtype")
    shape = get_field(spec, "shape", list[int])
    if (size := math.prod(shape) * dtype.itemsize) > available:
        raise ValueError("a message declares more tensors than it holds")
    return dtype, shape, size


def _as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)
