"""The messages between a replica and a server, in one process or across a network.

The field names are sent on the wire, so renaming one changes the protocol.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from ..compression import Compression


@dataclass(kw_only=True)
class JoinRequest:
    """A replica's description of itself and its model."""

    run: str
    replica: int
    size: int
    """The bytes of the weights that would be sent."""
    forms: dict[str, str]
    """The dtype and shape of each parameter and buffer, such as "float32[8, 4]"."""
    frozen: dict[str, str]
    """A digest of each frozen parameter, since those are never sent."""
    shapes: dict[str, list[int]]
    """The trainable parameters' shapes. The first replica's become the server's layout."""
    unfilled: list[str] = field(default_factory=list)
    """The buffers that are None so far."""
    is_returning: bool = False
    """Whether the replica has joined before, and is reconnecting."""
    name: str = ""
    """The worker's, if it has been given one."""
    lineage: str | None = None
    version: int = 0
    """With `lineage`, which weights a remote replica had last pulled, if any."""


@dataclass(kw_only=True)
class JoinReply:
    """The server's layout, and the point from which the replica should continue."""

    shapes: dict[str, list[int]]
    schedule_step: int
    applied: int
    """The number of this replica's last push that was applied, if it has been here before."""
    lineage: str
    """Changes when the server takes a worker's weights. Up to its dot, it names the first ones."""


@dataclass(kw_only=True)
class Payload:
    """The tensors of a push or a pull.

    `dense` is the flat weights, or in a push the change in them. `encoded` is a compressed change.
    At most one of the two is set.
    """

    dense: Tensor | None = None
    encoded: list[Tensor] | None = None
    values: dict[str, Tensor] = field(default_factory=dict)
    """Changed buffers, and parameters outside the flat weights. Never modify them in place."""

    @property
    def nbytes(self) -> int:
        tensors = [self.dense, *(self.encoded or ()), *self.values.values()]
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)


@dataclass(kw_only=True)
class Push(Payload):
    """A replica's change in its weights, learned from `weight` samples or tokens."""

    weight: float = 0.0
    schedule_step: int = 0
    is_last: bool = False
    is_finished: bool = False
    """Whether it is the last because the data has ended, and not because of a stop."""
    number: int = 0
    """A sequence number from 1, in remote sessions, where a push may have to be sent again."""


class Session(Protocol):
    """One replica's session with a server.

    The join and each push are followed by a pull. All of the methods block.
    """

    missing: int
    """How many more workers the server needs for a round, as of the last pull."""

    def join(self, request: JoinRequest, initial: Callable[[], Payload]) -> JoinReply:
        """Register the replica. `initial` is called for its weights if the server has none."""

    def push(self, push: Push) -> None:
        """Deliver a push. The server may overwrite `push.dense` until the next pull returns."""

    def pull(self, urgent: bool, is_leaving: bool = False) -> Payload | None:
        """Return the server's weights, which stay valid until the next push.

        Returns None if they are not ready after a short wait, and the caller should then ask again.
        An urgent pull does not wait for other runs, unless there are too few for a round. Then one
        that `is_leaving` takes its push back, and gets no weights.
        """

    def leave(self) -> None:
        """End the session. Any thread may call this at any time."""


def form_of(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}".partition(".")[2]


def encode(compression: Compression, values: Tensor, state: dict[str, Any]) -> list[Tensor]:
    """Call a codec's `encode`, and check its result."""
    encoded = compression.encode(values, state)
    if not (isinstance(encoded, list | tuple) and all(isinstance(t, Tensor) for t in encoded)):
        raise TypeError(
            f"{type(compression).__name__}.encode must return a list of tensors, whose bytes are "
            f"what is sent; got {type(encoded).__name__}"
        )
    # Copy them, since they may be views of `values`, which the caller goes on to modify.
    return [tensor.clone() for tensor in encoded]
