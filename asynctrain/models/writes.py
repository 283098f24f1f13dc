"""Finding out which frozen parameters have been written to, without reading all of them."""

from torch import Tensor, nn

from ..runtime.torch_compat import is_unwritten_copy
from .memory import find_blocks, has_the_same_bits, is_dense, keep


class WriteWatch:
    """It keeps a copy on write of each, since a write through `.data` leaves no other trace.

    It begins to watch when `written` is first called, and costs nothing until then.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._untouched: dict[Tensor, tuple[object, Tensor] | None] | None = None

    def written(self) -> dict[str, Tensor]:
        """The parameters by name, less those that have been frozen and unchanged all along."""
        if self._untouched is None:
            frozen = [p for p in self._model.parameters() if not p.requires_grad]
            find_blocks(frozen)  # Memory that is mapped from a file cannot be copied on write.
            self._untouched = {p: _note(p) if is_dense(p) else None for p in frozen}
        self.look()
        return {name: p for name, p in self._model.named_parameters() if p not in self._untouched}

    def look(self) -> None:
        """Call before each snapshot, which would make a written parameter look untouched again."""
        if not (untouched := self._untouched):
            return
        for parameter, noted in list(untouched.items()):
            if parameter.requires_grad:
                del untouched[parameter]
            elif noted and not (
                parameter.untyped_storage() is noted[0] and is_unwritten_copy(parameter)
            ):
                # Some operators ask for the right to write, and then only read.
                if has_the_same_bits(parameter.detach(), noted[1]):
                    untouched[parameter] = _note(parameter)
                else:
                    del untouched[parameter]


def _note(parameter: Tensor) -> tuple[object, Tensor]:
    return parameter.untyped_storage(), keep(parameter.detach())
