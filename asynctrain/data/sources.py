"""What kind of source the user gave, and what follows from that."""

from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Iterable,
    Iterator,
    Mapping,
)
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from ..batch import Batch, describe
from .arrays import Arrays
from .feed import Feed
from .reuse import ReuseCheck
from .samplers import EpochSetter

Batches: TypeAlias = Iterable[Any] | AsyncIterable[Any]


class Source:
    """A checked source of batches. `role` is "training" or "validation"."""

    def __init__(self, batches: Batches, role: str) -> None:
        _check(batches, role)
        self.batches = batches
        self.role, self.name = role, f"the {role} source"
        self.is_async = isinstance(batches, AsyncIterable)
        self.is_one_shot = isinstance(batches, Iterator | AsyncIterator)
        feed = self.feed = batches if isinstance(batches, Feed) else None
        whole = feed is not None and feed.partitions.window is None
        self.in_memory = whole or type(batches) in (list, tuple, Arrays)
        loader = batches if isinstance(batches, DataLoader) else None
        self.is_indexed = loader is not None and not isinstance(loader.dataset, IterableDataset)
        shuffles = (
            feed.partitions.shuffle if feed else isinstance(batches, Arrays) and batches.shuffle
        )
        self.draws_to_read = not (self.in_memory or feed)
        self.draws_to_open = self.draws_to_read or shuffles
        self.may_reuse_memory = self.draws_to_read and not (loader is not None and _stacks(loader))
        self.reuse = ReuseCheck()
        self.set_epoch = EpochSetter(batches)
        self.was_rewound = False
        """Whether it has been given a saved state, and has not finished a pass since."""
        methods = all(hasattr(batches, name) for name in ("state_dict", "load_state_dict"))
        self.has_state = methods and self.is_stream
        # Getting back to a place in the others would throw batches away.
        self.replays = not (self.has_state or self.is_one_shot or self.is_async)

    @property
    def is_stream(self) -> bool:
        """Whether a batch that was read and not trained on would be lost."""
        return not (self.in_memory or self.is_indexed or self.feed)

    def length(self) -> int | None:
        """Batches in an epoch, where that is certain. This may run the user's code."""
        if self.feed is not None:
            return self.feed.length()
        try:
            return None if self.is_stream else len(self.batches)  # type: ignore[arg-type]
        except TypeError:  # A sampler need not have a length.
            return None

    def emptiness(self) -> ValueError:
        if self.feed is not None:
            return ValueError(
                f"{self.name} is empty: there are no rows in its {len(self.feed.partitions.parts)} "
                "parts. Check the list of parts, and what load returns for them"
            )
        return ValueError(
            f"{self.name} is empty: it gave no batches. Check that it has data, that an earlier "
            "pass has not used it up, and that drop_last does not drop its only batch"
        )


async def close_pass(iterator: object, source: Source) -> None:
    """Close a generator that was made for one pass. One that the user gave stays open."""
    if isinstance(iterator, AsyncGenerator) and iterator is not source.batches:
        try:
            await iterator.aclose()
        except* GeneratorExit:  # A task group in the generator wraps even this.
            pass


def end_workers(iterator: Any) -> None:
    """End a DataLoader's workers and pipes now: an error's traceback would keep them alive."""
    if hasattr(iterator, "_shutdown_workers") and not iterator._persistent_workers:
        iterator._shutdown_workers()
        iterator._workers, iterator._index_queues, iterator._task_info = [], [], {}
        iterator._worker_result_queue = iterator._data_queue = None


def _stacks(loader: DataLoader[Any]) -> bool:
    """Whether each of its batches is sure to be in new memory."""
    collates = loader.batch_sampler is not None and loader.collate_fn is default_collate
    return type(loader).__iter__ is DataLoader.__iter__ and (collates or loader.num_workers > 0)


def _check(batches: object, role: str) -> None:
    if isinstance(batches, Dataset) and not isinstance(batches, IterableDataset):
        fix = "wrap it: DataLoader(dataset, batch_size=32)"
    elif isinstance(batches, Tensor | np.ndarray | Mapping | Batch) or (
        isinstance(batches, tuple)
        and batches
        and all(isinstance(b, Tensor | np.ndarray) for b in batches)
    ):
        fix = (
            "to cut arrays into batches use Arrays(x, y, batch_size=32), and for one batch, [batch]"
        )
    elif isinstance(batches, Iterable | AsyncIterable) and not isinstance(batches, str | bytes):
        return
    elif callable(batches):
        fix = "call it, and pass what it returns"
    else:
        fix = "for example Arrays(x, y, batch_size=32)"
    raise TypeError(
        f"the {role} source must be a DataLoader, Arrays, Partitions, or an iterable or async "
        f"iterable of batches; got {describe(batches)}: {fix}"
    )
