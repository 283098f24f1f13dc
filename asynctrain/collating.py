"""Making a batch of an inbox's samples, which may have come as JSON."""

from collections.abc import Mapping, Sequence
from itertools import combinations, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from .batch import describe, map_leaves, parts_of, refuse_a_mask, with_parts

ALONE, UNLIKE = "it cannot make a batch by itself", "it does not fit the others of its batch"
"""Why a sample that is not bad goes back into its inbox."""

_NUMBERS = frozenset([bool, int, float])
_FIELD = "_asynctrain_field"  # A tensor that is made of Python's numbers has its field's name here.
_MOST_READINGS = 16


def collate_samples(samples: Sequence[Any], field: str = "a sample") -> Any:
    """Like `default_collate`, but a list of numbers is one tensor, and not a field for each."""
    first, are_numbers = samples[0], [_shape_of(each) is not None for each in samples]
    if all(are_numbers):
        tensor = torch.tensor(samples, device="cpu")
        if tensor.is_floating_point():
            tensor = torch.tensor(samples, dtype=torch.float64, device="cpu")
        vars(tensor)[_FIELD] = field
        return tensor
    for each in samples:
        refuse_a_mask(each)
    if any(are_numbers):
        return torch.stack([torch.as_tensor(each) for each in samples])
    if not isinstance(first, Mapping | tuple | list):
        return default_collate(samples)  # type: ignore[arg-type]
    parts = [dict(parts_of(each)) for each in samples]
    for sample, own in zip(samples, parts, strict=True):
        if own.keys() != parts[0].keys():
            raise TypeError(
                f"{field} is {describe(sample)}, and in another it is {describe(first)}"
            )
    kind = list if isinstance(first, Mapping) else tuple
    columns = {
        key: collate_samples(kind(own[key] for own in parts), f"{field}[{key!r}]")
        for key in parts[0]
    }
    return list(columns.values()) if type(first) is tuple else with_parts(first, columns)


def _shape_of(value: object) -> tuple[int, ...] | None:
    """That of a number, or of lists of them that make an array."""
    if type(value) in _NUMBERS:
        return ()
    if type(value) is not list or not value:
        return None
    if _NUMBERS.issuperset(map(type, value)):
        return (len(value),)
    inner, *others = set(map(_shape_of, value))
    return None if others or inner is None else (len(value), *inner)


class NumberTypes:
    """Gives a batch's plain numbers their dtypes. JSON does not tell 1 from 1.0.

    A field has floats if it had them when it was first trained on, or if the loss takes only those.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.floats = frozenset[str]()
        self._dtype, self._settled, self._last = dtype, set[str](), dict[str, bool]()

    def __call__(self, batches: list[Any]) -> list[Any]:
        self._last = {}
        return [map_leaves(batch, self._convert) for batch in batches]

    def other_readings(self) -> list[frozenset[str]]:
        """Other values for `floats`, while the last batches have fields that were never trained."""
        new = [name for name in self._last if name not in self._settled]
        known = self.floats.intersection(self._settled)
        choices = (chosen for size in range(len(new) + 1) for chosen in combinations(new, size))
        readings = map(known.union, islice(choices, _MOST_READINGS))
        return [each for each in readings if each != self.floats]

    def settle(self) -> None:
        """The last batches have been trained on."""
        new = self._last.keys() - self._settled
        self.floats |= {name for name in new if self._last[name]}
        self._settled.update(self._last)

    def _convert(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or (field := vars(leaf).pop(_FIELD, None)) is None:
            return leaf
        self._last[field] = leaf.is_floating_point() or field in self.floats
        return leaf.to(self._dtype) if self._last[field] else leaf
