"""Finding the samples that are to blame when a batch fails."""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Sifter(Generic[T]):
    """`trial` returns the error that a batch of those samples meets, if any.

    A sample is judged beside good ones, since a batch of one may fail for its size alone, as with
    batch norm, and since one of another shape may pass alone. The majority counts as good.
    """

    def __init__(self, samples: list[T], trial: Callable[[list[T]], Exception | None]) -> None:
        self._samples, self._trial = samples, trial
        self.lonely: int | None = None
        """The place of a good sample that has failed only for having no other beside it."""

    def find(self) -> dict[int, Exception]:
        """The bad samples' errors, by their places."""
        everyone = list(range(len(self._samples)))
        if self._try(everyone) is None:
            return {}
        groups = sorted(self._passing_groups(everyone), key=len, reverse=True)
        good = groups.pop(0) if groups else self._largest_kind(everyone)
        for group in groups:
            if self._try(good + group) is None:
                good += group
        bad = {}
        for place in [place for place in everyone if place not in good]:
            if (error := self._try([*good, place])) is None:
                good.append(place)
            else:
                bad[place] = error
        if len(good) == 1 and (error := self._try(good)) is not None:
            bad[good[0]], self.lonely = error, good[0]
        return bad

    def _passing_groups(self, failing: list[int]) -> list[list[int]]:
        groups = []
        for half in (failing[: len(failing) // 2], failing[len(failing) // 2 :]):
            if len(half) > 1:
                groups += [half] if self._try(half) is None else self._passing_groups(half)
        return groups

    def _largest_kind(self, places: list[int]) -> list[int]:
        """Where every group that was tried has failed: the most that pass beside each other."""
        kinds: list[list[int]] = []
        for place in places:
            if self._try([place]) is None or self._try([place, place]) is None:
                kind = next((each for each in kinds if self._try([*each, place]) is None), None)
                if kind is None:
                    kinds.append(kind := [])
                kind.append(place)
        return max(kinds, key=len, default=[])

    def _try(self, places: list[int]) -> Exception | None:
        return self._trial([self._samples[place] for place in sorted(places)])
