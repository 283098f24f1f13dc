"""Which models and plugins are in a live run, so that no two runs change the same one."""

from collections.abc import Iterable

from torch import nn

from ..errors import StateError

_owners: dict[int, "Claims"] = {}


def refuse_if_claimed(model: object) -> None:
    if id(model) in _owners:
        raise StateError(
            "this model is in a live run, so it may be in mid-update; use that run's snapshot()"
        )


def live_models() -> list[nn.Module]:
    held = [thing for claims in set(_owners.copy().values()) for thing in claims.held]
    return [thing for thing in held if isinstance(thing, nn.Module)]


class Claims:
    """What one run holds."""

    def __init__(self) -> None:
        self.held: list[object] = []

    def take(self, things: Iterable[object], refusal: str) -> None:
        for thing in things:
            if _owners.setdefault(id(thing), self) is not self:
                raise StateError(refusal)
            self.held.append(thing)

    def release(self) -> None:
        while self.held:
            _owners.pop(id(self.held.pop()), None)
