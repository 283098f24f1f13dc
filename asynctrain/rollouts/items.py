"""Which of the items of `Rollouts` are left to be played in an epoch."""

import random
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data.source import Bookmark
from ..distributed.rendezvous import Rank


class Items(NamedTuple):
    """The items go by their numbers, so that they need not leave the process of their `play`."""

    total: int
    shuffle: bool

    def left(self, start: Bookmark, rank: Rank, seed: int | None) -> deque[int]:
        """This process's, in order. They are dealt anew once the number of processes changes."""
        gone = set(start.left_out["rows"].tolist() if start.left_out else ())
        own = [item for item in range(self.total) if item not in gone][rank.number :: rank.size]
        if self.shuffle:
            random.Random(seed).shuffle(own)
        done = set(done_at(start))
        return deque(item for item in own if item not in done)


class Done(NamedTuple):
    """The items that had been trained on or dropped at some moment: the first of a growing list."""

    items: list[int]
    length: int


def done_at(place: Bookmark) -> list[int]:
    state = place.state
    if isinstance(state, Done):
        return state.items[: state.length]
    return state["done"].tolist() if state else []


def saved(state: Any, total: int) -> dict[str, Any]:
    done = done_at(Bookmark(state=state))
    return {"done": torch.tensor(done, dtype=torch.int64, device="cpu"), "total": total}


def done_by_all(places: list[Bookmark]) -> Tensor:
    earlier = [places[0].left_out["rows"]] if places[0].left_out else []
    return torch.cat([*earlier, *(place.state["done"] for place in places)])
