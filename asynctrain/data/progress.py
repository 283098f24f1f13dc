"""How far a run has come in its training source, and getting back there on a resume."""

from dataclasses import fields, replace
from functools import cached_property
from typing import Any

from ..distributed.coordinator import Coordinator
from ..errors import CheckpointError
from ..runtime.executor import Executor
from ..runtime.randomness import RandomStream, derive_seed
from ..runtime.supervisor import Supervisor
from .digests import digest_source
from .dispatcher import Dispatcher
from .source import Bookmark, Source, dealt_anew


class DataProgress:
    """Methods that may run the source's code are for a worker thread, while replicas are parked."""

    def __init__(
        self, source: Source, seed: int | None, accumulate: int, supervisor: Supervisor
    ) -> None:
        self.epoch = 0
        self.in_epoch = False
        self.length: int | None = None
        """The number of batches in this process's share of an epoch, where that is known."""
        self.dispatcher: Dispatcher | None = None
        """That of the epoch, once it has been opened."""
        self.unconsumed: list[Any] = []
        """The batches that the last pass took from a stream, and did not dispatch."""
        self._start: Bookmark | None = None
        self.source, self._seed, self._supervisor = source, seed, supervisor
        self._accumulate = accumulate

    @property
    def epochs_done(self) -> int:
        return self.epoch - self.in_epoch

    def wake(self) -> None:
        """Have the replicas look again at whether they may take batches. From any thread."""
        if (dispatcher := self.dispatcher) is not None:
            dispatcher.wake()

    def halt(self) -> None:
        """Begin no further update. From any thread."""
        if (dispatcher := self.dispatcher) is not None:
            dispatcher.halt()

    def begin_an_epoch(self) -> None:
        self.epoch, self.in_epoch, self.dispatcher, self._start = self.epoch + 1, True, None, None
        self.source.set_epoch(self.epoch - 1)

    def end_the_epoch(self) -> None:
        self.in_epoch, self._start, self.source.was_rewound = False, None, False

    def find_the_start(self) -> Bookmark:
        """Where the epoch is to be opened: at its top, or where it was broken off."""
        self._start = self._start or self._mark()
        return self._start

    def state_dict(self) -> dict[str, Any]:
        if self.in_epoch and self.dispatcher is not None:
            place = self.dispatcher.bookmark()
        else:
            place = self._start or self._mark()
        own: dict[str, Any] = {
            "epoch": self.epoch,
            "in_epoch": self.in_epoch,
            "length": self.length,
        }
        for name, value in place.samplers.items():
            if isinstance(value, Exception):
                raise CheckpointError(f"{self.source.name}'s {name} raised {value!r}")
        saved = {"state": self.source.to_save(place.state)}
        saved["trained"] = self.source.rows_trained(place)
        own |= {"rows": self._rows, "accumulate": self._accumulate, "cut": self._cut}
        return own | vars(place) | saved

    def resized(self, states: list[dict[str, Any]], rank: int, size: int) -> dict[str, Any]:
        """This process's state, from those of a job that had another number of processes."""
        source, places = self.source, [_place_in(state) for state in states]
        place = Bookmark(samplers=places[rank].samplers if rank < len(places) else {})
        if states[0]["in_epoch"] and any(each.batches for each in places):
            found = self._place_after_a_resize(places, states[0]["cut"], rank, size)
            if isinstance(found, Bookmark):
                place = found
            else:
                self._supervisor.warn_for_the_job(
                    f"{source.name} begins epoch {states[0]['epoch']} again, and so repeats rows, "
                    f"since {found}. Arrays, Partitions and a DataLoader with a "
                    "DistributedSampler go on where they were"
                )
        elif source.is_stream and any(each.state is not None for each in places):
            self._supervisor.warn_for_the_job(
                f"{source.name} is not given its saved state, since each process had one of its "
                "own. If it goes on from one epoch to the next, it begins again"
            )
        return states[0] | vars(place) | {"length": self.length}

    def describe_the_change(self, state: dict[str, Any], then: int, now: int, replicas: int) -> str:
        """Of the global batch, for a job that had `then` processes of so many `replicas`."""
        before = then * replicas * (state["accumulate"] or self._accumulate)
        after = now * replicas * self._accumulate
        old, new = state["cut"]["batch_size"] or self._cut["batch_size"], self._cut["batch_size"]
        rows = f" ({after * new} rows in place of {before * old})" if old and new else ""
        if before * (old or 1) == after * (new or 1):
            return "The global batch stays as it was"
        return (
            f"The global batch changes: an update has {after} batches in place of {before}{rows}. "
            "The learning rate and its schedule stay as they were; to keep the batch, change "
            "accumulate="
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        source, place = self.source, _place_in(state)
        self.epoch, self.in_epoch = state["epoch"], state["in_epoch"]
        if self.in_epoch:
            self._start = place
            source.set_epoch(self.epoch - 1)
        source.rewind(place, self.in_epoch)
        why = source.why_inexact()
        if self.in_epoch and source.has_a_fixed_length and self.length != state["length"]:
            why = f"it had {state['length']} batches, and has {self.length} now"
        elif self.in_epoch and self._rows and state["rows"] not in (None, self._rows):
            why = "its rows, or the way that they are cut into batches, have changed"
        if why is not None:
            place.last_batch = None  # One warning is enough.
            self._supervisor.log().warning(f"{source.name} may not resume exactly: {why}")

    @cached_property
    def _rows(self) -> str | None:
        return digest_source(self.source.batches)

    @property
    def _cut(self) -> dict[str, Any]:
        """How the source's rows are made into batches, as far as it says."""
        size, sampler = (getattr(self.source.batches, n, None) for n in ("batch_size", "sampler"))
        return {
            "batch_size": size if type(size) is int else None,
            "sampler": None if sampler is None else type(sampler).__name__,
        }

    def _place_after_a_resize(
        self, places: list[Bookmark], saved: dict[str, Any], rank: int, size: int
    ) -> Bookmark | str:
        source, cut, rest = self.source, self._cut, 0
        rows = source.rows_done(places)
        if (old := saved["batch_size"]) and (new := cut["batch_size"]) and old != new:
            done, rest = divmod(old * sum(place.batches for place in places), new)
            places = [replace(p, batches=0 if index else done) for index, p in enumerate(places)]
        if rows is not None:
            place = dealt_anew(places, rank, size)
            place.batches = max(place.batches, 1)  # The epoch is not empty, even if no row is left.
            # Processes share the random state only if they divide one order by it.
            random = place.random if source.read_by == "replica" else None
            return replace(place, random=random, left_out={"rows": rows, "batches": place.batches})
        if places[0].left_out or (saved["sampler"] != cut["sampler"] and not source.is_stream):
            return "its checkpoint was not made with the same kind of sampler and dataset"
        if rest and not isinstance(places[0].state, dict):
            self._supervisor.warn_for_the_job(
                f"{source.name} repeats {rest} rows, since its batch size has changed"
            )
        return source.after_a_resize(places, rank, size)

    def _mark(self) -> Bookmark:
        """A loader may draw random numbers when it is asked for its state."""
        source, supervisor = self.source, self._supervisor
        if source.read_by == "replica":
            return source.mark()
        seed = derive_seed(self._seed, "data's state", self.epoch)
        with RandomStream(seed, supervisor.name, source.name, supervisor.out_of_patience).routed():
            return source.mark()


def _place_in(state: dict[str, Any]) -> Bookmark:
    return Bookmark(**{each.name: state[each.name] for each in fields(Bookmark)})


async def measure(
    source: Source, coordinator: Coordinator, thread: Executor
) -> tuple[int | None, int | None]:
    """The batches of this process's share and of the longest, where known. One must have some."""
    own = await thread.run(source.length)
    lengths = await coordinator.all_gather(own)
    known = [length for length in lengths if length is not None]
    if len(known) < len(lengths):
        return own, None
    if not max(known):
        raise source.emptiness()
    return own, max(known)
