"""How plugins are written: the `Plugin` base class, and the `hook` and `observer` decorators."""

import functools
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta
from os import PathLike
from typing import Any, Literal, TypeAlias, TypeVar, cast

from torch import Tensor, nn

from ..errors import check_count, check_positive, is_async
from .context import Context
from .types import ReplicaEvent, Span

F = TypeVar("F", bound=Callable[..., Any])
Every: TypeAlias = int | timedelta | Callable[[Any], int | timedelta | None]


@dataclass(frozen=True, kw_only=True)
class ShardPlan:
    """How a lock-step sync plugin wants the model divided among the processes of a job.

    The run then computes the gradients of all processes' batches together, so the plugin has only
    buffers left to keep equal.

    Attributes:
        is_block: Whether a module's weights are to be gathered on their own, when it is called.
        initialize: What gives values to a model on the `meta` device: a function of the model, or
            the path of a checkpoint.
    """

    is_block: Callable[[nn.Module], object]
    initialize: Callable[[Any], object] | str | PathLike[str] | None = None


class Plugin:
    """Subclass this, and decorate methods with `hook` and `observer`.

    An instance serves one run at a time. One that keeps replicas in agreement sets `sync`. One
    that writes what a distributed job needs only once sets `first_rank_only`.

    Attributes:
        sync: "lockstep" if it has every replica take every step, and "independent" if not. It is
            None for a plugin that does not keep replicas in agreement.
        first_rank_only: Whether only the first process of a job is to run it.
        shard_plan: For a sync plugin that shards the model, how it is to be sharded.
        needs_whole_weights: Whether it cannot work on shards, and so is refused beside such a one.
    """

    sync: Literal["lockstep", "independent"] | None = None
    first_rank_only = False
    shard_plan: ShardPlan | None = None
    needs_whole_weights = False

    @property
    def name(self) -> str:
        """What errors and logs call this plugin: its class's name, unless it is given another."""
        return str(vars(self).get("name", type(self).__name__))

    @name.setter
    def name(self, name: str) -> None:
        vars(self)["name"] = name

    @asynccontextmanager
    async def lifespan(self, ctx: Context) -> AsyncIterator[None]:
        """Entered before the first event and exited after the last, on every ending."""
        yield

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps for this plugin, under its name. Called on a worker thread.

        Returns:
            Tensors, arrays, numbers and strings, in plain dicts and lists.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called on a worker thread: on a resume, after `lifespan` is entered and before events."""

    def shown_weights(self, ctx: Context) -> Mapping[str, Tensor]:
        """Weights to show in place of those that train, such as an average of them.

        Validation, snapshots, predictions, checkpoints and the result then have these. It is called
        between two updates, and must change nothing.

        Args:
            ctx: As for a hook on a replica's event.

        Returns:
            Values for any of the model's parameters and buffers, by their names.
        """
        return {}

    def restore(self, state: dict[str, Any], replica_states: list[dict[str, Any]]) -> None:
        """For a sync plugin whose replicas differ between two exchanges. Called before `Revised`.

        If it overrides this, `run.restore` gives each replica the weights that it had. Otherwise,
        or if the checkpoint is of other replicas or another plugin, all get the mean.

        Args:
            state: What its `state_dict()` was in the checkpoint.
            replica_states: What its `ctx.state` was, for each replica.
        """


@dataclass(frozen=True)
class Interest:
    """What one use of a decorator asked for."""

    kinds: tuple[type, ...]
    waits: bool
    every: Every
    replica: int | None
    timeout: float | None = None
    lossless: bool = False


class Declared:
    """A decorated function. It can still be called, and bound, as the function it was."""

    def __init__(self, function: Callable[..., Any], interests: tuple[Interest, ...]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.interests = interests

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Declared":
        bind = getattr(self.function, "__get__", None)
        return self if bind is None else Declared(bind(instance, owner), self.interests)


def hook(
    *kinds: type, every: Every = 1, replica: int | None = None, timeout: float | None = None
) -> Callable[[F], F]:
    """Call a function `(event, ctx)` while training waits. An error in it fails the run.

    `every` counts steps for the events of a step, epochs for those of an epoch, and otherwise
    occurrences. It may be a function of the plugin, which returns None for never. On
    StepEnded it may be a `timedelta`: the hook is then called by the clock, even while the run is
    idle or paused, if the weights have changed since its last call.

    A plain function runs on the thread of the replica or worker, and an async one on the loop.

    Args:
        *kinds: The event types to be called for.
        every: Be called only for every so-manyth, as above.
        replica: Be called only for this replica's events.
        timeout: How many seconds an async hook may take before it fails the run.

    Returns:
        A decorator for a method of a `Plugin`, or for a function that goes in `plugins=`.

    Raises:
        TypeError: If no event type is given, or an option does not apply to the event.
    """
    seconds = None if timeout is None else check_positive("timeout", timeout)
    return _declare("hook", Interest(kinds, True, every, replica, seconds))


def observer(
    *kinds: type, every: Every = 1, replica: int | None = None, lossless: bool = False
) -> Callable[[F], F]:
    """Call a function `(event, ctx)` while training goes on. An error in it is only logged.

    One that falls far behind loses update events. With `lossless`, training waits for it instead.

    Args:
        *kinds: The event types to be called for.
        every: As for `hook`.
        replica: Be called only for this replica's events.
        lossless: Whether training is to wait when this observer falls behind.

    Returns:
        A decorator for a method of a `Plugin`, or for a function that goes in `plugins=`.

    Raises:
        TypeError: If no event type is given, or an option does not apply to the event.
    """
    return _declare("observer", Interest(kinds, False, every, replica, lossless=lossless))


def check_kinds(kinds: tuple[type, ...], example: str) -> None:
    if not kinds or not all(isinstance(kind, type) for kind in kinds):
        got = ", ".join(map(repr, kinds)) or "none"
        raise TypeError(f"name the event types, as in {example}; got {got}")


def _declare(decorator: str, interest: Interest) -> Callable[[F], F]:
    check_kinds(interest.kinds, f"@{decorator}(PostUpdate)")
    if interest.waits and Span in interest.kinds:
        raise TypeError("a Span is over when it is sent, so use @observer(Span), not a hook")
    if not (callable(interest.every) or isinstance(interest.every, timedelta)):
        check_count("every", interest.every)
    if interest.replica is not None:
        check_count("replica", interest.replica, least=0)
        for kind in interest.kinds:
            if not issubclass(kind, ReplicaEvent):
                raise TypeError(f"{kind.__name__} belongs to no one replica; leave out replica=")

    def decorate(function: F) -> F:
        inner: Any = function.function if isinstance(function, Declared) else function
        earlier = function.interests if isinstance(function, Declared) else ()
        if interest.timeout is not None and not is_async(inner):
            raise TypeError("timeout= needs an `async def` hook: a thread cannot be interrupted")
        return cast(F, Declared(inner, (interest, *earlier)))

    return decorate
