"""A worker's way to a line, with a deadline that holds even if the server has frozen."""

import json
import secrets
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from . import handshake
from .handshake import GREETING, KNOCKS, PROTOCOL, SECONDS, explain
from .line import WORKER, Line

T = TypeVar("T")


class Dialler:
    """Makes one attempt, which is given up at `deadline` or once `closed` is set."""

    def __init__(
        self, host: str, port: int, deadline: float, closed: threading.Event, waited: float = 0
    ) -> None:
        self._host, self._port, self._deadline, self._closed = host, port, deadline, closed
        self._waited = waited
        self._store: Any = None

    def greeting(self) -> dict[str, Any]:
        return self._in_time(self._greet)

    def line(self, token: str | None) -> tuple[dict[str, Any], Line]:
        return self._in_time(lambda: self._knock(token))

    def _greet(self) -> dict[str, Any]:
        # The store's own retries cannot be interrupted, and fill standard error.
        left = max(self._deadline - time.monotonic(), 0.1)
        with socket.create_connection((self._host, self._port), min(left, 2.0)) as probe:
            self._ours, self._theirs = probe.getsockname()[0], probe.getpeername()[0]
        # The store looks up the address's name, so a slow resolver needs longer on a later try.
        patience = min(left, 2.0 + self._waited)
        self._store = dist.TCPStore(self._theirs, self._port, timeout=timedelta(seconds=patience))
        self._store.set_timeout(timedelta(seconds=SECONDS))
        if not self._store.check([GREETING]):
            raise ConnectionError("what listens there is not a parameter server")
        return handshake.read_greeting(self._store.get(GREETING))

    def _knock(self, token: str | None) -> tuple[dict[str, Any], Line]:
        greeting, name = self._greet(), secrets.token_hex(16)
        proof = handshake.prove(token, greeting["challenge"], name)
        knock = {"protocol": PROTOCOL, "name": name, "proof": proof, "dialled": self._theirs}
        self._store.queue_push(KNOCKS, json.dumps(knock))
        while not self._store.check([f"{name}/answer"]):
            if self._closed.wait(0.005) or time.monotonic() > self._deadline:
                raise ConnectionError("it did not answer")
        answer = handshake.parse(self._store.get(f"{name}/answer"))
        if "error" in answer:
            self._store.delete_key(f"{name}/answer")
            raise _Refused(answer)
        own = dist.PrefixStore(name, self._store)
        return greeting, Line(own, WORKER, self._ours, greeting["timeout"], greeting["max_bytes"])

    def _in_time(self, call: Callable[[], T]) -> T:
        """The store waits for ever on a peer that accepts and is then silent, so use a thread."""
        outcome: Future[T] = Future()

        def attempt() -> None:
            try:
                outcome.set_result(call())
            except _Refused as refused:
                kind = PermissionError if refused.args[0].get("is_token") else ValueError
                outcome.set_exception(kind(explain(refused.args[0]["error"])))
            except (OSError, RuntimeError) as error:
                outcome.set_exception(ConnectionError(str(error).partition("\n")[0]))
            except Exception as error:
                outcome.set_exception(error)
            finally:
                self._store = None

        thread = threading.Thread(target=attempt, name="asynctrain-dial", daemon=True)
        thread.start()
        while not (self._closed.is_set() or time.monotonic() > self._deadline or outcome.done()):
            wait([outcome], 0.05)
        thread.join(0.5)
        if not outcome.done():
            raise ConnectionError("it did not answer")
        return outcome.result()


class _Refused(Exception):
    pass
