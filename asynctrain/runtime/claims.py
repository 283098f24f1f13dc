"""Which models and plugins are in a live run, so that no two runs change the same one."""

from collections.abc import Iterable

from ..errors import StateError

_owners: dict[int, "Claims"] = {}


def refuse_if_claimed(model: object) -> None:
    if id(model) in _owners:
        raise StateError(
            "this model is in a live run, so it may be in mid-update; use that run's snapshot()"
        )


class Claims:
    """What one run holds."""

    def __init__(self) -> None:
        self._held: list[object] = []

    def take(self, things: Iterable[object], refusal: str) -> None:
        for thing in things:
            if _owners.setdefault(id(thing), self) is not self:
                raise StateError(refusal)
            self._held.append(thing)

    def release(self) -> None:
        while self._held:
            _owners.pop(id(self._held.pop()), None)
