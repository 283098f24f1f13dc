"""Connecting a worker to a server, under a deadline that holds even if the server hangs."""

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
from .connection import WORKER, Connection
from .handshake import GREETING_KEY, PROTOCOL, REQUESTS_KEY, SETUP_SECONDS, sanitize

T = TypeVar("T")


class Connector:
    """One attempt to reach a server, which is abandoned at `deadline` or when `closed` is set.

    `deadline` is a `time.monotonic` value, and `waited` is the seconds spent on earlier attempts. A
    server that cannot be reached raises ConnectionError. A refusal raises PermissionError if the
    token was wrong, and otherwise ValueError.
    """

    def __init__(
        self, host: str, port: int, deadline: float, closed: threading.Event, waited: float = 0
    ) -> None:
        self._host, self._port, self._deadline, self._closed = host, port, deadline, closed
        self._waited = waited
        self._store: Any = None

    def greeting(self) -> dict[str, Any]:
        """Return the settings that the server publishes, without asking to connect."""
        return self._call_with_deadline(self._read_greeting)

    def connect(self, token: str | None) -> tuple[dict[str, Any], Connection]:
        """Perform the handshake, and return the server's greeting and the new connection."""
        return self._call_with_deadline(lambda: self._handshake(token))

    def _read_greeting(self) -> dict[str, Any]:
        # Probe with a plain socket first. TCPStore's own retries cannot be interrupted, and they
        # flood standard error.
        left = max(self._deadline - time.monotonic(), 0.1)
        with socket.create_connection((self._host, self._port), min(left, 2.0)) as probe:
            self._local_ip, self._server_ip = probe.getsockname()[0], probe.getpeername()[0]
        # TCPStore does a reverse DNS lookup, so later attempts allow longer for a slow resolver.
        timeout = min(left, 2.0 + self._waited)
        self._store = dist.TCPStore(self._server_ip, self._port, timeout=timedelta(seconds=timeout))
        self._store.set_timeout(timedelta(seconds=SETUP_SECONDS))
        if not self._store.check([GREETING_KEY]):
            raise ConnectionError("what listens there is not a parameter server")
        return handshake.read_greeting(self._store.get(GREETING_KEY))

    def _handshake(self, token: str | None) -> tuple[dict[str, Any], Connection]:
        greeting, name = self._read_greeting(), secrets.token_hex(16)
        proof = handshake.sign(token, greeting["challenge"], name)
        request = {"protocol": PROTOCOL, "name": name, "proof": proof, "dialled": self._server_ip}
        self._store.queue_push(REQUESTS_KEY, json.dumps(request))
        while not self._store.check([f"{name}/answer"]):
            if self._closed.wait(0.005) or time.monotonic() > self._deadline:
                raise ConnectionError("it did not answer")
        answer = handshake.parse(self._store.get(f"{name}/answer"))
        if "error" in answer:
            self._store.delete_key(f"{name}/answer")
            raise _Refused(answer)
        store = dist.PrefixStore(name, self._store)
        timeout, max_bytes = greeting["timeout"], greeting["max_bytes"]
        return greeting, Connection(store, WORKER, self._local_ip, timeout, max_bytes)

    def _call_with_deadline(self, call: Callable[[], T]) -> T:
        """Run `call` on a thread, since TCPStore hangs on a peer that accepts and stays silent."""
        outcome: Future[T] = Future()

        def attempt() -> None:
            try:
                outcome.set_result(call())
            except _Refused as refused:
                kind = PermissionError if refused.args[0].get("is_token") else ValueError
                outcome.set_exception(kind(sanitize(refused.args[0]["error"])))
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
    """Carries the server's answer when it rejects a connection request."""
