"""Messages between a server and one worker, over a two-rank gloo group of their own.

A message is sent in three parts: a header of sizes, one buffer with the JSON fields and the small
tensors, and the flat weights. The sizes go first because gloo aborts a process that receives more
bytes than it expects.
"""

import json
import math
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..parameter_server.messages import Payload
from .handshake import SETUP_SECONDS, get_field, parse

SERVER, WORKER = 0, 1
_MIN_BYTES_PER_SECOND = 10e6  # A transfer's timeout is extended by its duration at this rate.
_MAX_JSON = 2**24
_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


class Connection:
    """One end of a connection. Only one thread may send or receive on it at a time.

    A network failure or a timeout raises ConnectionError. A message that is malformed or larger
    than `max_bytes` raises ValueError.
    """

    def __init__(
        self, store: "dist.Store", rank: int, host: str, timeout: float, max_bytes: int
    ) -> None:
        self.timeout, self.max_bytes = timeout, max_bytes
        self._peer = 1 - rank
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._timeout, options._threads = timedelta(seconds=SETUP_SECONDS), 1
        try:
            options._devices = [gloo.create_device(hostname=host)]
            self._group = gloo(store, rank, 2, options)
        except RuntimeError as error:
            raise ConnectionError(f"gloo could not connect by way of {host}") from error
        finally:
            del options  # Otherwise a traceback would keep the device's socket open.

    def send(self, fields: dict[str, Any], payload: Payload | None = None) -> None:
        """Send the JSON-serializable `fields` and the tensors of `payload` as one message."""
        payload = payload or Payload()
        small = [*(payload.encoded or ()), *payload.values.values()]
        contents = {
            "dense": None if payload.dense is None else _tensor_spec(payload.dense),
            "encoded": None
            if payload.encoded is None
            else [_tensor_spec(t) for t in payload.encoded],
            "values": {name: _tensor_spec(value) for name, value in payload.values.items()},
        }
        text = torch.frombuffer(
            bytearray(json.dumps(fields | contents), "ascii"), dtype=torch.uint8
        )
        body = torch.cat([text, *map(_as_bytes, small)])
        dense = body[:0] if payload.dense is None else _as_bytes(payload.dense)
        check_size("a message", len(body) + len(dense), self.max_bytes)
        sizes = torch.tensor([len(text), len(body) - len(text), len(dense)], device="cpu")
        for part in (sizes, body, dense):
            self._transfer("send", part)

    def receive(self) -> tuple[dict[str, Any], Payload]:
        """Wait for a complete message, and return its fields and payload.

        The payload's `dense` is a view of a reused buffer, so the next message that has dense
        weights may overwrite it.
        """
        sizes = self._transfer("recv", torch.zeros(3, dtype=torch.int64, device="cpu")).tolist()
        if min(sizes) < 0 or sizes[0] > _MAX_JSON:
            raise ValueError(f"a message declares sizes that cannot be right: {sizes}")
        check_size("a message", sum(sizes), self.max_bytes)
        body = self._transfer("recv", self._buffer.new_zeros(sizes[0] + sizes[1]))
        if sizes[2] not in (0, len(self._buffer)):
            self._buffer = self._buffer.new_empty(sizes[2])
        dense = self._transfer("recv", self._buffer[: sizes[2]])

        fields, rest = parse(body[: sizes[0]].numpy().tobytes()), body[sizes[0] :]

        def next_tensor(spec: object) -> Tensor:
            nonlocal rest
            dtype, shape, size = _read_spec(spec, len(rest))
            own, rest = rest[:size], rest[size:]
            return own.clone().view(dtype).view(shape)

        payload = Payload()
        if (specs := get_field(fields, "encoded", list | None)) is not None:
            payload.encoded = [next_tensor(spec) for spec in specs]
        payload.values = {
            n: next_tensor(spec) for n, spec in get_field(fields, "values", dict).items()
        }
        if fields.get("dense") is not None:
            dtype, shape, size = _read_spec(fields["dense"], len(dense))
            payload.dense = dense[:size].view(dtype).view(shape)
        return fields, payload

    def close(self) -> None:
        """Close the connection from any thread, and wake a thread that is waiting on it.

        Only a timeout wakes a thread that waits on a gloo group, so this provokes one.
        """
        group, self._group = self._group, None
        if group is not None:
            with suppress(RuntimeError):
                nothing = [torch.zeros(1, device="cpu")]
                group.recv(nothing, self._peer, 1).wait(timedelta(milliseconds=1))

    def _transfer(self, how: str, tensor: Tensor) -> Tensor:
        """Send or receive one tensor, where `how` is "send" or "recv"."""
        timeout = timedelta(seconds=self.timeout + tensor.nbytes / _MIN_BYTES_PER_SECOND)
        try:
            if tensor.numel():
                getattr(self._group, how)([tensor], self._peer, 0).wait(timeout)
        except (RuntimeError, AttributeError) as error:
            is_silent = "Timed out" in str(error)
            why = f"silent for {self.timeout:g} s" if is_silent else "the connection was closed"
            raise ConnectionError(why) from None
        return tensor


def check_size(what: str, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise ValueError(
            f"{what} of {size:,} bytes is past the server's limit of {max_bytes:,}; "
            "raise its max_bytes"
        )


def read_shapes(fields: dict[str, Any]) -> dict[str, list[int]]:
    return {name: _read_shape(s) for name, s in get_field(fields, "shapes", dict).items()}


def _read_shape(shape: object) -> list[int]:
    if not (isinstance(shape, list) and all(type(n) is int and 0 <= n < 2**40 for n in shape)):
        raise ValueError("a message has a shape that is not a list of sizes")
    return shape


def _tensor_spec(tensor: Tensor) -> dict[str, Any]:
    return {"dtype": str(tensor.dtype), "shape": list(tensor.shape)}


def _read_spec(spec: object, available: int) -> tuple[torch.dtype, list[int], int]:
    """Validate a peer's description of a tensor, and return its dtype, shape and byte count."""
    if not isinstance(spec, dict) or (dtype := _DTYPES.get(get_field(spec, "dtype", str))) is None:
        raise ValueError("a message has a tensor of an unknown dtype")
    shape = _read_shape(spec.get("shape"))
    if (size := math.prod(shape) * dtype.itemsize) > available:
        raise ValueError("a message declares more tensors than it holds")
    return dtype, shape, size


def _as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)
