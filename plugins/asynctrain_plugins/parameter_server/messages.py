"""What a replica and a server say to each other, in one process or across a network."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from ..compression import Compression


@dataclass(kw_only=True)
class Hello:
    """`forms` has the dtype and shape of each tensor, and `frozen` a digest of what is not sent."""

    run: str
    replica: int
    size: int
    """The bytes of the weights that would be sent."""
    forms: dict[str, str]
    frozen: dict[str, str]
    shapes: dict[str, list[int]]
    """The layout that the trainable parameters get, if this replica is the first."""
    is_returning: bool = False
    """Whether it has trained with this server, and lost its line."""


@dataclass(kw_only=True)
class Welcome:
    shapes: dict[str, list[int]]
    schedule_step: int
    applied: int
    """The number of this replica's last push that was applied, if it has been here before."""
    lineage: str
    """Changes when a server that has lost its weights takes those of a returning worker."""


@dataclass(kw_only=True)
class Parcel:
    """The flat parameters, or a change in them, or else nothing. Then what goes by its value."""

    dense: Tensor | None = None
    encoded: list[Tensor] | None = None
    values: dict[str, Tensor] = field(default_factory=dict)
    """Buffers that have changed, and parameters that were frozen at first. Never altered."""

    @property
    def nbytes(self) -> int:
        tensors = [self.dense, *(self.encoded or ()), *self.values.values()]
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)


@dataclass(kw_only=True)
class Push(Parcel):
    """What a replica has learned from `weight` samples or tokens."""

    weight: float = 0.0
    schedule_step: int = 0
    is_last: bool = False
    number: int = 0
    """Counts from 1 where a push may have to be sent again."""


class Session(Protocol):
    """One replica's line to a server. A pull follows the join and each push. All calls block."""

    def join(self, hello: Hello, initial: Callable[[], Parcel]) -> Welcome:
        """`initial` gives the replica's weights, for a server that has none."""

    def push(self, push: Push) -> None:
        """The server may overwrite `push.dense`, until the pull is answered."""

    def pull(self, urgent: bool) -> Parcel | None:
        """The weights, valid until the next push. None after a short wait in vain: ask again.

        An urgent pull waits for no other run.
        """

    def leave(self) -> None:
        """Any thread may call this, at any time."""


def decode(compression: Compression, payload: list[Tensor], like: Tensor) -> Tensor:
    values = compression.decode(payload, len(like))
    if not isinstance(values, Tensor) or values.shape != like.shape:
        raise ValueError(
            f"{type(compression).__name__}.decode must return a tensor of shape [{len(like)}]; "
            f"got {getattr(values, 'shape', values)!r}"
        )
    return values.to(like.dtype)


def encode(
    compression: Compression, values: Tensor, state: dict[str, Any]
) -> tuple[list[Tensor], Tensor]:
    """The payload, and what the receiver will make of it."""
    payload = compression.encode(values, state)
    if not (isinstance(payload, list | tuple) and all(isinstance(t, Tensor) for t in payload)):
        raise TypeError(
            f"{type(compression).__name__}.encode must return a list of tensors, whose bytes are "
            f"what is sent; got {type(payload).__name__}"
        )
    # Copies, since they may be views of `values`, which become the residual.
    payload = [tensor.clone() for tensor in payload]
    return payload, decode(compression, payload, values)
