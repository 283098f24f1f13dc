"""The collectives of a sharded model, and making sure that all processes mean the same one.

Left alone, a process that calls one block while the others call another would silently be given
the wrong weights, and one that calls none would hang them. So before each collective, every process
says what it needs. In a forward pass they may differ, and then take turns. In a backward pass they
must agree.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from ..distributed.channel import JobChannel
from ..errors import StateError
from ..runtime.heap import Freed

_NOTHING, _WEIGHTS, _WEIGHTS_AGAIN, _GRADIENTS = range(4)
_KINDS, _UNITS = 4, 2**20
_NOT_OURS = (
    "under Sharding, gradients can be computed only by update.backward and update.minimize, and "
    "not by torch.autograd.grad or a backward() of your own"
)


class Exchange:
    """`units` are the sharded modules by name, with the root last."""

    def __init__(self, channel: JobChannel, units: dict[str, Any]) -> None:
        self.channel = channel
        self.is_in_backward = False
        self.contributes = True
        """False in the backward pass of a batch that has no weight."""
        self.with_gradients: set[str] | None = None
        """The parameters that this pass has reached, where torch sums only those."""
        self._names, self._units = list(units), list(units.values())
        self._is_helping = False
        self._freed, self._autograd = Freed(), ModuleTracker()
        for index, unit in enumerate(self._units):
            unit.set_custom_all_gather(_Collective(self._all_gather, index))
            unit.set_custom_reduce_scatter(_Collective(self._reduce_scatter, index))

    def wait_for_the_others(self) -> None:
        """Send other processes the weights that they ask for, until none needs any."""
        self._ask(_NOTHING, 0)

    def _all_gather(self, unit: int, flat: Tensor, own: Tensor) -> None:
        if self._autograd.is_bw and not self.is_in_backward:
            raise StateError(_NOT_OURS)
        if not self._is_helping:
            self._ask(_WEIGHTS_AGAIN if self.is_in_backward else _WEIGHTS, unit)
        self._tidy_up(flat)
        self.channel.all_gather_into(flat, own)

    def _reduce_scatter(self, unit: int, own: Tensor, flat: Tensor) -> None:
        if not self.is_in_backward:
            raise StateError(_NOT_OURS)
        form = (len(flat), sorted(self.with_gradients or ()))
        self._ask(_GRADIENTS, unit, zlib.crc32(repr(form).encode()))
        self.channel.reduce_scatter(own, flat if self.contributes else flat.zero_())

    def _tidy_up(self, flat: Tensor) -> None:
        """The C library would keep the memory of every block that has been whole."""
        if flat.is_cpu:
            self._freed.add(flat.nbytes)

    def _ask(self, kind: int, unit: int, form: int = 0) -> None:
        """Return once every process is about to make that collective."""
        own = kind + _KINDS * (unit + _UNITS * form)
        while True:
            table = torch.zeros(self.channel.size, dtype=torch.int64, device="cpu")
            table[self.channel.rank] = own
            self.channel.all_reduce(table)
            needs = set(everyone := table.tolist())
            if needs == {own}:
                return
            if any(need % _KINDS > _WEIGHTS for need in needs):
                raise self._disagreement(everyone)
            # The root comes last, since whoever needs a block already has the root's weights.
            if (first := min(needs - {_NOTHING})) == own:
                return
            self._help_with(self._units[first // _KINDS])

    def _help_with(self, unit: Any) -> None:
        self._is_helping = True
        try:
            unit.unshard()
            unit.reshard()
        finally:
            self._is_helping = False

    def _disagreement(self, everyone: list[int]) -> StateError:
        rank = next(rank for rank, need in enumerate(everyone) if need != everyone[0])
        first, other = (self._describe(everyone[each]) for each in (0, rank))
        other = "there too, with gradients for other parameters" if first == other else other
        return StateError(
            f"in a backward pass, rank 0 is {first}, and rank {rank} is {other}. Under Sharding, "
            "every process's loss must pass through the same blocks. Decide on skipping one from "
            "the step, and not from the data or at random, or put the choice inside a block"
        )

    def _describe(self, need: int) -> str:
        if need % _KINDS == _NOTHING:
            return "at the end"
        name = self._names[need // _KINDS % _UNITS] or "the rest of the model"
        return f"leaving {name}" if need % _KINDS == _GRADIENTS else f"entering {name}"


class _Collective:
    """What `fully_shard` takes in place of its own all-gather or reduce-scatter."""

    def __init__(self, run: Callable[[int, Tensor, Tensor], None], unit: int) -> None:
        self._run, self._unit = run, unit

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> None:
        self._run(self._unit, output_tensor, input_tensor)
