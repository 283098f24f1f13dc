"""The public `ParameterServer` class."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import asdict
from os import PathLike
from typing import Any

from ..checks import check_count, check_local, check_seconds
from ..compression import Compression, check_compression
from ..remote.handshake import find_token
from ..remote.service import ServeOptions, Service
from .server_state import OuterOptimizer, ServerSession, ServerState, Stats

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

    Raises:
        ValueError: `staleness` is neither None nor an integer of at least 0.
        TypeError: `optimizer` is not callable.
    """

    def __init__(
        self, staleness: int | None = 0, *, optimizer: OuterOptimizer | None = None
    ) -> None:
        if staleness is not None:
            staleness = check_count("staleness", staleness, 2, least=0)
        if optimizer is not None and not callable(optimizer):
            raise TypeError(
                "optimizer must be a function, as in `optimizer=lambda parameters: "
                f"torch.optim.SGD(parameters, lr=0.7)`; got a {type(optimizer).__name__}"
            )
        self._state = ServerState(staleness, optimizer)

    def __getstate__(self) -> tuple[Any, ...]:
        return self.staleness, self._state.outer, self.state_dict()

    def __setstate__(self, copied: tuple[Any, ...]) -> None:
        self._state = ServerState(*copied[:2])
        self.load_state_dict(copied[2])

    @property
    def staleness(self) -> int | None:
        """How many syncs a replica may be ahead of the slowest, or None for no bound."""
        return self._state.staleness

    @property
    def stats(self) -> Stats:
        """The current `version`, `max_staleness`, `bytes_pushed` and `bytes_pulled`."""
        return self._state.stats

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
        timeout: float = 30.0,
        checkpoint: str | PathLike[str] | None = None,
        save_every: float = 60.0,
        max_bytes: int = MAX_BYTES,
        compressions: Sequence[Compression] = (),
    ) -> AbstractAsyncContextManager[str]:
        """Serve workers in other processes for the length of an `async with` block.

        Nothing is encrypted, so use it only on a network that you trust.

        Args:
            host: The address to listen on. Any but a loopback address needs a token.
            port: The port to listen on, or 0 for any free one.
            token: The secret that workers must have. Defaults to the environment variable
                ASYNCTRAIN_TOKEN.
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
            counts = {"stats": asdict(self.stats), "schedule_step": self._state.schedule_step}
            self._state.load_state_dict(saved | counts)
            self._state.add_stats(version=1)
        return True

    def _connect(self, compression: Compression | None) -> ServerSession:
        return ServerSession(self._state, compression)
