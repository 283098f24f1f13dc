"""Messages between a server and one worker, over a two-rank gloo group of their own.

A message is its sizes, then JSON and the small tensors in one buffer, then the flat weights.
Sizes go first because gloo ends a process that is sent more than it expects.
"""

import json
import math
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..parameter_server.messages import Parcel
from .handshake import SECONDS, parse, take

SERVER, WORKER = 0, 1
_SLOWEST = 10e6  # Bytes a second. A payload gets that much longer than the timeout.
_MAX_JSON = 2**24
_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


class Line:
    """One thread talks on it at a time. A fault of the connection is a ConnectionError."""

    def __init__(
        self, store: "dist.Store", rank: int, host: str, timeout: float, limit: int
    ) -> None:
        self.timeout = timeout
        self._peer, self._limit = 1 - rank, limit
        self._room = torch.empty(0, dtype=torch.uint8, device="cpu")
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._timeout, options._threads = timedelta(seconds=SECONDS), 1
        try:
            options._devices = [gloo.create_device(hostname=host)]
            self._group = gloo(store, rank, 2, options)
        except RuntimeError as error:
            raise ConnectionError(f"gloo could not connect by way of {host}") from error
        finally:
            del options  # A traceback would keep its socket open.

    def send(self, fields: dict[str, Any], parcel: Parcel | None = None) -> None:
        parcel = parcel or Parcel()
        small = [*(parcel.encoded or ()), *parcel.values.values()]
        contents = {
            "dense": None if parcel.dense is None else _form(parcel.dense),
            "encoded": None if parcel.encoded is None else [_form(t) for t in parcel.encoded],
            "values": {name: _form(value) for name, value in parcel.values.items()},
        }
        text = torch.frombuffer(
            bytearray(json.dumps(fields | contents), "ascii"), dtype=torch.uint8
        )
        body = torch.cat([text, *map(_as_bytes, small)])
        dense = body[:0] if parcel.dense is None else _as_bytes(parcel.dense)
        check_size("a message", len(body) + len(dense), self._limit)
        sizes = torch.tensor([len(text), len(body) - len(text), len(dense)], device="cpu")
        for part in (sizes, body, dense):
            self._move("send", part)

    def receive(self) -> tuple[dict[str, Any], Parcel]:
        """Whole or not at all. The parcel's `dense` is overwritten by the next that has one."""
        sizes = self._move("recv", torch.zeros(3, dtype=torch.int64, device="cpu")).tolist()
        if min(sizes) < 0 or sizes[0] > _MAX_JSON:
            raise ValueError(f"a message declares sizes that cannot be right: {sizes}")
        check_size("a message", sum(sizes), self._limit)
        body = self._move("recv", self._room.new_zeros(sizes[0] + sizes[1]))
        if sizes[2] not in (0, len(self._room)):
            self._room = self._room.new_empty(sizes[2])
        dense = self._move("recv", self._room[: sizes[2]])

        fields, rest = parse(body[: sizes[0]].numpy().tobytes()), body[sizes[0] :]

        def next_tensor(form: object) -> Tensor:
            nonlocal rest
            dtype, shape, size = _read_form(form, len(rest))
            own, rest = rest[:size], rest[size:]
            return own.clone().view(dtype).view(shape)

        parcel = Parcel()
        if (forms := take(fields, "encoded", list | None)) is not None:
            parcel.encoded = [next_tensor(form) for form in forms]
        parcel.values = {n: next_tensor(form) for n, form in take(fields, "values", dict).items()}
        if fields.get("dense") is not None:
            dtype, shape, size = _read_form(fields["dense"], len(dense))
            parcel.dense = dense[:size].view(dtype).view(shape)
        return fields, parcel

    def close(self) -> None:
        """From any thread. Only a timeout wakes one that is waiting on a group."""
        group, self._group = self._group, None
        if group is not None:
            with suppress(RuntimeError):
                nothing = [torch.zeros(1, device="cpu")]
                group.recv(nothing, self._peer, 1).wait(timedelta(milliseconds=1))

    def _move(self, how: str, tensor: Tensor) -> Tensor:
        patience = timedelta(seconds=self.timeout + tensor.nbytes / _SLOWEST)
        try:
            if tensor.numel():
                getattr(self._group, how)([tensor], self._peer, 0).wait(patience)
        except (RuntimeError, AttributeError) as error:
            is_silent = "Timed out" in str(error)
            why = f"silent for {self.timeout:g} s" if is_silent else "the connection was closed"
            raise ConnectionError(why) from None
        return tensor


def check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(
            f"{what} of {size:,} bytes is past the server's limit of {limit:,}; raise its max_bytes"
        )


def read_shapes(fields: dict[str, Any]) -> dict[str, list[int]]:
    return {name: _read_shape(s) for name, s in take(fields, "shapes", dict).items()}


def _read_shape(shape: object) -> list[int]:
    if not (isinstance(shape, list) and all(type(n) is int and 0 <= n < 2**40 for n in shape)):
        raise ValueError("a message has a shape that is not a list of sizes")
    return shape


def _form(tensor: Tensor) -> dict[str, Any]:
    return {"dtype": str(tensor.dtype), "shape": list(tensor.shape)}


def _read_form(form: object, available: int) -> tuple[torch.dtype, list[int], int]:
    if not isinstance(form, dict) or (dtype := _DTYPES.get(take(form, "dtype", str))) is None:
        raise ValueError("a message has a tensor of an unknown dtype")
    shape = _read_shape(form.get("shape"))
    if (size := math.prod(shape) * dtype.itemsize) > available:
        raise ValueError("a message declares more tensors than it holds")
    return dtype, shape, size


def _as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)
