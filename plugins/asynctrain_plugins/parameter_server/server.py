"""The parameter server, as its users see it."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from os import PathLike
from pathlib import Path
from typing import Any

from ..checks import check_count, check_seconds
from ..compression import Compression, check_compression
from ..remote.handshake import find_token
from ..remote.service import Service
from .hub import Hub, Member, Stats
from .store import OuterOptimizer

MAX_BYTES = 2**32


class ParameterServer:
    """Holds the weights that replicas agree on. The first to join brings them.

    With `staleness=0` it applies the weighted mean of each round. Otherwise it applies each push
    on arrival, divided by the number of workers, and a replica may be that many syncs ahead of
    the slowest; None sets no bound. `optimizer` is a function from parameters to an outer
    optimizer, whose gradient is the negated change. A later run goes on from the weights.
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
        self._hub = Hub(staleness, optimizer)

    def __getstate__(self) -> tuple[Any, ...]:
        return self.staleness, self._hub.outer, self.state_dict()

    def __setstate__(self, copied: tuple[Any, ...]) -> None:
        self._hub = Hub(*copied[:2])
        self.load_state_dict(copied[2])

    @property
    def staleness(self) -> int | None:
        return self._hub.staleness

    @property
    def stats(self) -> Stats:
        """`version`, `max_staleness`, `bytes_pushed` and `bytes_pulled`, as they stand now."""
        return self._hub.stats

    def state_dict(self) -> dict[str, Any]:
        """A copy of the weights, the outer optimizer's state and `stats`. Call it off the loop."""
        return self._hub.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up a saved state, unless the server is in use: then its own is the newer."""
        self._hub.load_state_dict(state)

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
        """Serve workers in other processes during an `async with` block, which gets "host:port".

        Any host but loopback needs `token`, or ASYNCTRAIN_TOKEN. A worker that is silent for
        `timeout` seconds is dropped. The folder `checkpoint` is resumed from, and saved to every
        `save_every` seconds and at the end. `compressions` are the workers' own codecs.
        """
        if check_count("port", port, 7000, least=0) >= 2**16:
            raise ValueError(f"port must be below 65536; got {port}")
        return Service(
            hub=self._hub,
            host=host,
            port=port,
            token=find_token(token),
            timeout=check_seconds("timeout", timeout),
            checkpoint=None if checkpoint is None else Path(checkpoint).absolute(),
            save_every=check_seconds("save_every", save_every),
            max_bytes=check_count("max_bytes", max_bytes, MAX_BYTES),
            compressions=[check_compression(each) for each in compressions],
        ).running()

    def _connect(self, compression: Compression | None) -> Member:
        return Member(self._hub, compression)
