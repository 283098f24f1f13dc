"""The parameter server, as its users see it."""

from typing import Any

from ..checks import check_count
from ..compression import Compression
from .hub import Hub, Member, Stats
from .store import OuterOptimizer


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

    def _connect(self, compression: Compression | None) -> Member:
        return Member(self._hub, compression)
