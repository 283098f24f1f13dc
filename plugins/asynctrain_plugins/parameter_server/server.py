"""The public `ParameterServer` class."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from os import PathLike
from ssl import SSLContext
from typing import Any

from ..checks import check_count, check_local, check_seconds
from ..compression import Compression, check_compression
from ..remote.handshake import check_context, find_token
from ..remote.service import ServeOptions, Service
from .server_state import ServerSession, ServerState, Stats
from .store import OuterOptimizer

MAX_BYTES = 2**32


class ParameterServer:
    """Holds the weights that replicas share, and applies the changes that they push.

    The first replica to join supplies the weights. The server keeps them when a run ends, so a
    later run that uses the same server starts from them.

    Args:
        staleness: How many syncs a replica may be ahead of the slowest, or None for no bound. With
            0, the server waits for a push from every replica and applies their weighted mean.
            Otherwise it applies each push on arrival, divided by the number of present workers that
            have contributed so far.
        optimizer: A function that takes a list of parameters and returns an outer optimizer, whose
            gradient is the negated change. Without one, the change is added to the weights.
        min_workers: No round closes before so many workers have pushed to it or finished their
            data. A worker is a run, with all of its replicas.
        deadline: How many seconds a round then waits for the others, whose pushes are dropped if
            they come later. With None, it waits for all that are connected.

    Raises:
        ValueError: `staleness` is neither None nor an integer of at least 0, or it is not 0 and
            there is a `min_workers` or a `deadline`.
        TypeError: `optimizer` is not callable.
    """

    def __init__(
        self,
        staleness: int | None = 0,
        *,
        optimizer: OuterOptimizer | None = None,
        min_workers: int = 1,
        deadline: float | None = None,
    ) -> None:
        if staleness is not None:
            staleness = check_count("staleness", staleness, 2, least=0)
        if optimizer is not None and not callable(optimizer):
            raise TypeError(
                "optimizer must be a function, as in `optimizer=lambda parameters: "
                f"torch.optim.SGD(parameters, lr=0.7)`; got a {type(optimizer).__name__}"
            )
        min_workers = check_count("min_workers", min_workers, 3)
        deadline = None if deadline is None else check_seconds("deadline", deadline)
        if staleness != 0 and (min_workers > 1 or deadline):
            raise ValueError("min_workers and deadline are for rounds, and so need staleness=0")
        self._state = ServerState(staleness, optimizer, min_workers, deadline)

    def __getstate__(self) -> tuple[Any, ...]:
        state = self._state
        return state.staleness, state.outer, state.min_workers, state.deadline, self.state_dict()

    def __setstate__(self, copied: tuple[Any, ...]) -> None:
        self._state = ServerState(*copied[:-1])
        self.load_state_dict(copied[-1])

    @property
    def staleness(self) -> int | None:
        """How many syncs a replica may be ahead of the slowest, or None for no bound."""
        return self._state.staleness

    @property
    def stats(self) -> Stats:
        """The current `version`, `max_staleness`, `bytes_pushed`, `bytes_pulled` and `workers`."""
        return replace(self._state.stats, workers=self._state.workers.copy())

    def state_dict(self) -> dict[str, Any]:
        """Copy the server's state. This blocks, so call it off the event loop.

        Returns:
            A dict for `load_state_dict`, with the weights, the outer optimizer's state and `stats`.
        """
        return self._state.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a saved state, unless replicas have joined, whose weights are then newer.

        Args:
            state: A result of `state_dict`.

        Raises:
            ValueError: The state has an outer optimizer, and this server has none or another type.
        """
        self._state.load_state_dict(state)

    def serve(
        self,
        host: str = "127.0.0.1",
        port: int = 0,
        token: str | None = None,
        *,
        ssl: SSLContext | None = None,
        timeout: float = 30.0,
        checkpoint: str | PathLike[str] | None = None,
        save_every: float = 60.0,
        max_bytes: int = MAX_BYTES,
        compressions: Sequence[Compression] = (),
    ) -> AbstractAsyncContextManager[str]:
        """Serve workers in other processes for the length of an `async with` block.

        With a token, traffic is encrypted by TLS, and each end proves that it has the token.

        Args:
            host: The address to listen on. Any but a loopback address needs a token.
            port: The port to listen on, or 0 for any free one.
            token: The secret that workers must have. Defaults to the environment variable
                ASYNCTRAIN_TOKEN. Beyond loopback it has to be random, of 20 characters or more.
            ssl: A server's context with a certificate of your own, in place of a self-signed one.
            timeout: The seconds of silence after which a worker is dropped.
            checkpoint: A folder to resume from, and to save to periodically and at the end.
            save_every: The seconds between saves.
            max_bytes: The size of the largest model or message that is accepted.
            compressions: Instances of the workers' custom codecs, which are matched by class name.

        Returns:
            An async context manager that yields the server's address as "host:port".

        Raises:
            ValueError: A number is out of range or, on entering, `host` needs a token and has none.
            TypeError: `token` is not a string, or one of `compressions` is not a codec instance.
            OSError: On entering, the server cannot listen on the address.
            CheckpointError: On entering, the checkpoint is unusable or its folder is in use.
        """
        if check_count("port", port, 7000, least=0) >= 2**16:
            raise ValueError(f"port must be below 65536; got {port}")
        options = ServeOptions(
            host=host,
            port=port,
            token=find_token(token),
            context=check_context(ssl),
            timeout=check_seconds("timeout", timeout),
            checkpoint=None if checkpoint is None else check_local("checkpoint", checkpoint),
            save_every=check_seconds("save_every", save_every),
            max_bytes=check_count("max_bytes", max_bytes, MAX_BYTES),
            compressions=[check_compression(each) for each in compressions],
        )
        return Service(self._state, options).running()

    def _go_back_to(self, saved: dict[str, Any]) -> bool:
        """Take a checkpoint's weights and optimizer, unless it has workers. Its counts go on."""
        with self._state.condition:
            if self._state.sessions:
                return False
            counts = {"stats": self.stats.counts(), "schedule_step": self._state.schedule_step}
            self._state.load_state_dict(saved | counts)
            self._state.add_stats(version=1)
        return True

    def _connect(self, compression: Compression | None) -> ServerSession:
        return ServerSession(self._state, compression)
