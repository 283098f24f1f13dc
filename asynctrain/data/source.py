"""The one protocol by which a run reads batches, whatever kind of thing the user has given."""

import copy
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import anyio
from torch import Tensor

from ..batch import copy_batch
from ..runtime.randomness import RandomStream
from ..runtime.supervisor import Supervisor
from .samplers import EpochSetter, restore_parts, save_parts

if TYPE_CHECKING:
    from ..engine.session import Session

Batches: TypeAlias = Iterable[Any] | AsyncIterable[Any]
Role: TypeAlias = Literal["training", "validation"]

END: Any = object()
"""What a pass gives in place of a batch when it has no more."""


@dataclass
class Bookmark:
    """A place in an epoch. It is replayed up to `batches`, unless the source has a state."""

    batches: int = 0
    random: Tensor | None = None
    """The generator's state just before the source was opened."""
    samplers: dict[str, Any] = field(default_factory=dict)
    """What its samplers and datasets kept for themselves, just before it was opened."""
    state: Any = None
    """The source's own state, after the last batch that was dispatched."""
    random_after: Tensor | None = None
    """The state of a seeded run's generator that goes with `state`."""
    last_batch: str | None = None
    """A digest of the last batch that was dispatched, which a replay has to arrive at."""
    trained: Any = None
    """The rows of this process's batches, in the source's own terms, if it can tell."""
    left_out: dict[str, Any] | None = None
    """The "rows" and "batches" that were done before the number of processes changed."""

    @property
    def own_batches(self) -> int:
        """Those since then, which a replay has to read."""
        return self.batches - (self.left_out["batches"] if self.left_out else 0)


class Position(NamedTuple):
    """Where a source that has a state was, after one of its batches."""

    state: Any
    random: Tensor | None = None


class Reading(NamedTuple):
    """What a run gives a source for one pass."""

    start: Bookmark
    make_stream: Callable[[], RandomStream]
    warn: Callable[[str], object]
    round_size: int
    """How many batches are dispatched together."""


class Pass:
    """One reading of a source, from a bookmark on. One thread or task uses it, but for `cancel`."""

    opening: Tensor | None = None
    """The generator's state just before the source was opened, once it has been."""
    replays = False
    """Whether it gets back to a bookmark by reading the batches before it again."""
    must_copy = False
    """Whether the source may write its next batch into the memory of its last."""
    has_positions = True
    """False if `position` is sure to give None."""

    def read(self) -> Any:
        """The next batch or END. For a source that is read in a task, an awaitable of that."""
        raise NotImplementedError

    def reading(self) -> AbstractContextManager[Iterable[Any]]:
        """For a thread: the batches that are left, as `keep` gives them. Take as many as wanted."""
        return nullcontext(self._one_by_one())

    def _one_by_one(self) -> Iterator[Any]:
        while (batch := self.read()) is not END:
            yield self.keep(batch)

    def keep(self, batch: Any) -> Any:
        """The batch that was just read, in a form that reading on will not change. Off the loop."""
        return copy_batch(batch) if self.must_copy else batch

    def position(self) -> Position | None:
        """Where it is now, or None if it would get back here by a replay."""
        return None

    def cancel(self) -> None:
        """Have a `read` that is under way return soon, if that can be done."""

    def close(self) -> None:
        """Let go of whatever was opened for this pass, on the thread that has read it."""

    async def aclose(self) -> None:
        """The same for one that is read in a task."""

    async def finish(self) -> list[Any]:
        """On the loop, however the pass has ended. Returns the batches that were made, not read."""
        return []


class Source:
    """The base of the kinds of source in `kinds.py`. Its methods may run the user's code."""

    read_by: Literal["replica", "thread", "task"] = "thread"
    """Who reads it: a replica that needs a batch, a thread that reads ahead, or a task."""
    is_stream = False
    """Whether a batch that was read and not trained on would be lost."""
    is_one_shot = False
    """Whether it is used up after one pass."""
    has_state = False
    """Whether the user's object has a `state_dict()` that says where it is."""
    may_be_empty = False
    """Whether it is no error if it gives no batch at all."""
    may_drop_all = False
    """Whether an epoch that gives no batch is an epoch like any other."""
    most_rounds_ahead: int | None = None
    """A limit on reading ahead, besides the run's `prefetch`."""
    has_a_fixed_length = True
    """Whether `length` gives the same before a run has started as afterwards."""
    collate: Callable[[list[Any]], Any] | None = None
    """If it gives lists of samples, what a replica makes into a batch of at most `batch_size`."""
    batch_size = 1

    def __init__(self, batches: Any, role: Role) -> None:
        self.batches = batches
        self.role, self.name = role, f"the {role} source"
        self.set_epoch = EpochSetter(batches)
        self.was_rewound = False
        """Whether it has been given a saved state, and has not finished a pass since."""
        self.notes: dict[int, dict[str, float]] = {}
        """What it adds to the metrics of the updates that are to come, by their steps."""

    def begin(self, supervisor: Supervisor) -> None:
        """Called on the loop, before anything else of a run."""

    def check(self, session: "Session") -> None:
        """Refuse a run that it does not work with, once the plugins are known."""

    def attach(self, session: "Session") -> "Source":
        """What is to be opened, once the run has been built. This must not keep the session."""
        return self

    def tell(self, news: str, *args: Any) -> None:
        """Tell it which batches were trained or saved, so that it can acknowledge them.

        Any thread may call this.
        """

    async def until_a_save_is_wanted(self, if_idle: float, if_busy: float) -> None:
        """It lets at least so many seconds pass, by whether the run has anything to train on."""
        await anyio.sleep_forever()

    def open(self, reading: Reading) -> Pass:
        """Called on the loop, so it leaves the user's code to the first `read`."""
        raise NotImplementedError

    def iterable(self, start: Bookmark) -> Iterable[Any]:
        """The epoch's batches, less the rows that `start` leaves out."""
        return self.batches  # type: ignore[no-any-return]

    def length(self) -> int | None:
        """The number of batches in an epoch, where that is certain."""
        return None

    def why_inexact(self) -> str | None:
        """What may keep a resumed run from seeing the batches of an unbroken one."""
        return None

    def saved_state(self) -> Any:
        return copy.deepcopy(self.batches.state_dict()) if self.has_state else None

    def mark(self) -> Bookmark:
        """Its place while it is not being read."""
        return Bookmark(samplers=save_parts(self.batches), state=self.saved_state())

    def rewind(self, bookmark: Bookmark, in_epoch: bool) -> None:
        restore_parts(self.batches, bookmark.samplers, in_epoch)
        self.was_rewound = True
        if self.has_state and bookmark.state is not None:
            self.batches.load_state_dict(copy.deepcopy(bookmark.state))

    def to_save(self, state: Any) -> Any:
        """A position's state as a checkpoint is to hold it."""
        return state

    def rows_trained(self, place: Bookmark) -> Any:
        """What a checkpoint keeps as `place.trained`."""
        return None

    def rows_done(self, places: list[Bookmark]) -> Any:
        """The rows that all those processes have done, if it can leave them out, or None."""
        return None

    def after_a_resize(self, places: list[Bookmark], rank: int, size: int) -> Bookmark | str:
        """Where one of `size` processes goes on, in an epoch that others have come so far in.

        If there is no such place, it says why.
        """
        return "each process reads a share of its own, and those shares have changed"

    def emptiness(self) -> ValueError:
        """The error for when it gives no batch."""
        return ValueError(
            f"{self.name} is empty: it gave no batches. Check that it has data, that an earlier "
            "pass has not used it up, and that drop_last does not drop its only batch"
        )


def dealt_anew(places: list[Bookmark], rank: int, size: int) -> Bookmark:
    """For batches that are dealt to the processes in turn: those that were trained come first."""
    done = sum(place.batches for place in places)
    return Bookmark(len(range(rank, done, size)), places[0].random, places[0].samplers)
