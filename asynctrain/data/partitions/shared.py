"""Where data-prep workers meet, to build one dataset from the parts that each has loaded."""

import threading
from collections.abc import Hashable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...batch import leaves_of
from ...errors import StateError, blame, check_count
from ...runtime.executor import run_once
from ...runtime.native import Freed
from ...signals import Election, Latch
from .part import Form, Part
from .rows import Rows

# For the training and the validation parts: the first to arrive, which the others must fit.
Forms: TypeAlias = tuple[Election[tuple[str, Form]], Election[tuple[str, Form]]]


class SharedState:
    """Each worker calls `add` for the parts that it has loaded, and then awaits `build`.

    Parts are numbered from 0, the validation parts after the training parts. A worker goes by the
    number of the part that won its election, and the winner is None where no part has rows.

    Args:
        parts: How many training parts there will be.
        validation_parts: How many validation parts there will be.

    Attributes:
        main_worker: Elects the worker that allocates the training dataset.
        validation_worker: Elects the one that allocates the validation dataset.
        is_sparse: Elects sparse or dense storage, by the first part to arrive.
        sizes_known: Opens when all parts are counted.
        helper_start: Opens when the datasets are allocated.
        data_prepared: Opens when all rows are in.
        dataset: The rows, with `len()`, `[indices]` and `batches(batch_size, shuffle=False)`.
        validation_dataset: The same for validation, or None.
        group_ids: The id of each group, by its key.
    """

    def __init__(self, parts: int = 1, validation_parts: int = 0) -> None:
        self._split = check_count("parts", parts, least=0)
        self._count = parts + check_count("validation_parts", validation_parts, least=0)
        self.main_worker: Election[int | None] = Election("the main worker")
        self.validation_worker: Election[int | None] = Election("the validation worker")
        self.is_sparse: Election[bool] = Election("the storage layout")
        self.sizes_known = Latch(self._count, "all parts to be counted")
        self.helper_start = Latch(2, "room to be made for the rows")
        self.data_prepared = Latch(self._count, "all rows to be in")
        self.dataset: Rows | None = None
        self.validation_dataset: Rows | None = None
        self.group_ids: dict[Hashable, int] = {}
        self._names: dict[int, tuple[str]] = {}
        self._parts: dict[int, Part] = {}
        self._forms: Forms = (Election(), Election())
        self._failed = False
        # One part is copied at a time, or all of them would be in memory twice.
        self._turn = threading.Lock()
        self._freed = Freed()

    def add(self, index: int, loaded: Any, *, name: str | None = None) -> None:
        """Count in `(features, labels)` or `(features, labels, groups)`, on a worker thread.

        Args:
            index: The part's number.
            loaded: The part's arrays. They are copied, unless they map a read-only file.
            name: What an error is to call the part.

        Raises:
            TypeError: If `loaded` has another form. Every waiter gets the error too.
            ValueError: If the part was added before, or does not fit the others.
        """
        claim = (name or f"part {index}",)
        try:
            if index not in range(self._count) or self._names.setdefault(index, claim) is not claim:
                raise ValueError(f"add each of the parts 0 to {self._count - 1} once; got {index}")
            with self._turn:
                part = loaded if isinstance(loaded, Part) else Part(loaded)
                self._freed.add(sum(getattr(each, "nbytes", 0) for each in leaves_of(part.data)))
            if part.rows:
                self._check(index, part)
                self._parts[index] = part
                self.is_sparse.nominate(part.is_sparse)
                (self.main_worker, self.validation_worker)[index >= self._split].nominate(index)
        except Exception as error:
            self.fail(blame(error, claim[0]))
            raise
        self.sizes_known.count_down()

    async def build(self, *indices: int) -> None:
        """Do the share of the worker that added these parts. Returns when all rows are in.

        Raises:
            Exception: Whatever another worker has failed with.
        """
        try:
            await self.sizes_known.wait()
            self.is_sparse.nominate(False)
            for election in (self.main_worker, self.validation_worker):
                if election.nominate(None):
                    self.helper_start.count_down()
                elif election.winner in indices:
                    await run_once(self._make_room, election is self.validation_worker)
                    self.helper_start.count_down()
            await self.helper_start.wait()
            if indices:
                await run_once(self._fill, indices)
            await self.data_prepared.wait()
        except BaseException as error:
            gone = StateError("a worker was cancelled before the data was prepared")
            self.fail(error if isinstance(error, Exception) else gone)
            raise

    def fail(self, error: BaseException) -> None:
        """Wake whoever waits for any of the members, now or later, with `error`. Any thread."""
        for latch in (self.data_prepared, self.helper_start, self.sizes_known):
            latch.fail(error)
        for election in (self.main_worker, self.validation_worker, self.is_sparse):
            election.fail(error)
        self._failed = True

    def _check(self, index: int, part: Part) -> None:
        (name,), own = self._names[index], self._forms[index >= self._split]
        own.nominate((name, part.form))
        for forms in self._forms:
            first, form = forms.winner if forms.is_decided else (name, part.form)
            # Validation may have a form of its own, but columns in another order are a mistake.
            if (forms is own and part.form != form) or part.form.reorders(form):
                raise ValueError(
                    f"{name} does not fit {first}: {part.form.misfit(form)}. Have load give every "
                    "part the same columns and dtypes"
                )

    def _make_room(self, validation: bool) -> None:
        with self._turn:
            # By the order of the parts, so the ids do not show which worker came first.
            for index in sorted(self._parts):
                for key in self._parts[index].keys:
                    self.group_ids.setdefault(key, len(self.group_ids))
            own = [index for index in sorted(self._parts) if (index >= self._split) == validation]
            parts = {index: self._parts.pop(index) for index in own}
            ids = [self._ids(part, part.codes) for part in parts.values() if part.codes is not None]
            data = {index - self._split * validation: part.data for index, part in parts.items()}
            rows = Rows(data, torch.cat(ids) if ids else None, self.is_sparse.winner)
            setattr(self, "validation_dataset" if validation else "dataset", rows)

    def _ids(self, part: Part, codes: Tensor) -> Tensor:
        return torch.tensor([self.group_ids[key] for key in part.keys])[codes]

    def _fill(self, indices: tuple[int, ...]) -> None:
        for index in indices:
            validation = index >= self._split
            rows = self.validation_dataset if validation else self.dataset
            with self._turn:
                if rows is not None and not self._failed:
                    self._freed.add(rows.put(index - self._split * validation))
            self.data_prepared.count_down()


class StateInRun(SharedState):
    """One of several in a run, whose parts must all fit the same `forms`."""

    def __init__(self, parts: int, validation_parts: int, forms: Forms, is_window: bool) -> None:
        super().__init__(parts, validation_parts)
        self._forms, self._is_window = forms, is_window
        self._owners: dict[Hashable, int] = {}

    def drop_the_rows(self) -> None:
        """After a failure, whose traceback would keep them until the next collection."""
        self.dataset = self.validation_dataset = None
        self._parts = {}

    def _check(self, index: int, part: Part) -> None:
        super()._check(index, part)
        for key in part.keys if self._is_window else ():
            if (owner := self._owners.setdefault(key, index)) != index:
                raise ValueError(
                    f"the group {key!r} is in {self._names[index][0]} and {self._names[owner][0]}, "
                    "but with window= a group must lie within one part. Split the data by group"
                )
