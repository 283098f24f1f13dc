"""Calls between a host and its child, in both directions and in order."""

import asyncio
import itertools
import pickle
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from ...errors import StateError, as_an_error
from ...signals import Election, call_soon
from ..executor import Executor
from ..supervisor import is_being_cancelled
from .packing import pack, unpack

_SIZES = struct.Struct("<QQ")


class ConnectionEnded(StateError):
    """The other process is gone, or the connection was closed."""


class Proxy(NamedTuple):
    """An object in the other process, which has offered it under the name `target`."""

    connection: "Connection"
    target: str

    def tell(self, news: str, *args: object) -> None:
        self.connection.tell(f"{self.target}/{news}", *args)

    async def ask(self, method: str, *args: object) -> Any:
        return await self.connection.ask(f"{self.target}/{method}", *args)


class Connection:
    """`tell(news)` calls `on_<news>` of the other side's `owner`, and `ask(method)` awaits that.

    Packing, sending and receiving are done on threads. `lost` is called when the connection
    ends, and `fail` when a `tell` goes wrong. `refusal` makes the error for what cannot be copied.
    """

    def __init__(
        self,
        sock: socket.socket,
        owner: object,
        lost: Callable[[], object],
        fail: Callable[[BaseException], object],
        refusal: Callable[[str, Exception], TypeError],
    ) -> None:
        self._sock = sock
        self.offered: WeakValueDictionary[str, Any] = WeakValueDictionary({"": owner})
        """What the other side can call, by name. Whoever offers an object must keep it alive."""
        self._lost = lost
        self._fail = fail
        self._refusal = refusal
        self._loop = asyncio.get_running_loop()
        self.spawn: Callable[[Any], asyncio.Task[None]] = self._loop.create_task
        self._numbers = itertools.count(1)
        self._asked: dict[int, Election[Any]] = {}
        self._serving: dict[int, asyncio.Task[None]] = {}
        self._ended = False
        self._sender = Executor("asynctrain-sender")
        self._receiver = Executor("asynctrain-receiver")
        self._sender.submit(int)  # Started now, since any thread may be the first to `tell`.
        self._receiver.submit(self._receive)

    def tell(self, name: str, *args: object) -> None:
        """From any thread. A failure on the way is the run's."""
        self._send("tell", 0, name, args)

    async def ask(self, name: str, *args: object) -> Any:
        """Raises ConnectionEnded if need be. Cancelling this cancels the other side's call."""
        if self._ended:
            raise ConnectionEnded("the other process is gone")
        number = next(self._numbers)
        answer = self._asked[number] = Election()
        self._send("ask", number, name, args)
        try:
            return await answer.wait()
        finally:
            del self._asked[number]
            if not answer.is_decided:
                self._send("cancel", number, name, ())

    async def close(self, patience: float | None = None) -> None:
        """Send what is queued, and end the connection and every call on it."""
        self._end_calls()
        if self._serving:
            await asyncio.wait(self._serving.values(), timeout=patience)
        await self._sender.close()
        with suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)
        await self._receiver.close()
        self._sock.close()
        self.offered.clear()
        self._lost = lambda: None  # It refers back to this.

    def _send(self, kind: str, number: int, name: str, value: object) -> None:
        if not self._sender.closed:
            self._sender.submit(self._write, kind, number, name, value)

    def _write(self, kind: str, number: int, name: str, value: Any) -> None:
        try:
            body = pack(value)
        except Exception as cause:
            error = self._refuse(kind, name, cause)
            if kind == "answer":
                self._write("error", number, name, error)
            else:
                call_soon(self._loop, self._dispatch, "error", number, name, error)
            return
        head = pickle.dumps((kind, number, name))
        with suppress(OSError):  # The receiver finds that the connection has ended.
            self._sock.sendall(_SIZES.pack(len(head), len(body)) + head)
            self._sock.sendall(body)

    def _receive(self) -> None:
        with suppress(OSError), self._sock.makefile("rb") as file:
            while len(sizes := file.read(_SIZES.size)) == _SIZES.size:
                head, body = map(file.read, expected := _SIZES.unpack(sizes))
                if (len(head), len(body)) != expected:
                    break
                kind, number, name = pickle.loads(head)
                self._take(kind, number, name, body)
                del body  # It may be a whole part of the data.
        call_soon(self._loop, self._end_calls)
        self._lost()

    def _take(self, kind: str, number: int, name: str, body: bytes) -> None:
        try:
            value = unpack(body)
        except Exception as cause:
            error = self._refuse(kind, name, cause)
            if kind == "ask":
                self._send("error", number, name, error)
            else:
                call_soon(self._loop, self._dispatch, "error", number, name, error)
        else:
            call_soon(self._loop, self._dispatch, kind, number, name, value)

    def _dispatch(self, kind: str, number: int, name: str, value: Any) -> None:
        if kind in ("tell", "cancel"):
            # In a task, as an `ask` is, or it would overtake one whose task has not begun.
            self.spawn(self._hear(kind, number, name, value))
        elif kind == "error" and not number:  # Nobody waits for the answer to a `tell`.
            self._fail(value)
        elif kind == "ask" and not self._ended:
            task = self._serving[number] = self.spawn(self._answer(number, name, value))
            task.add_done_callback(partial(self._serving.pop, number))
        elif kind in ("answer", "error") and (answer := self._asked.get(number)) is not None:
            answer.fail(value) if kind == "error" else answer.nominate(value)

    async def _hear(self, kind: str, number: int, name: str, args: Any) -> None:
        if kind == "cancel" and number in self._serving:
            self._cancel(self._serving[number])
        elif kind == "tell" and self.offered:
            try:
                self._find(name, "on_")(*args)
            except Exception as error:
                self._fail(error)

    async def _answer(self, number: int, name: str, args: Any) -> None:
        try:
            self._send("answer", number, name, await self._find(name)(*args))
        except Exception as error:
            self._send("error", number, name, error)
        except asyncio.CancelledError as cause:
            if is_being_cancelled():
                raise
            self._send("error", number, name, as_an_error(cause, name.rpartition("/")[2]))

    def _find(self, name: str, prefix: str = "") -> Any:
        target, _, method = name.rpartition("/")
        return getattr(self.offered[target], prefix + method)

    def _end_calls(self) -> None:
        self._ended = True
        for answer in self._asked.values():
            answer.fail(ConnectionEnded("the other process is gone"))
        for task in self._serving.values():
            self._cancel(task)

    def _cancel(self, task: asyncio.Task[None]) -> None:
        if not task.cancelling():  # A second time would cut a stream's clean-up short.
            task.cancel()

    def _refuse(self, kind: str, name: str, cause: Exception) -> TypeError:
        what = "result" if kind == "answer" else "arguments"
        error = self._refusal(f"the {what} of {name.rpartition('/')[2]}", cause)
        error.__cause__ = cause
        return error
