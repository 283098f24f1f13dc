"""A model's frozen base: the tensors that its program would build again just as they are."""

import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, TypeAlias, TypeGuard, cast

import torch
from torch import Tensor, nn

from ..torch_compat import copy_on_write
from .members import fingerprint_of, named_tensors
from .memory import (
    LARGE,
    find_blocks,
    has_the_same_bits,
    hash_tensor,
    is_dense,
    is_same_memory,
    keep,
)
from .sharded import is_sharded, local, whole

Weights: TypeAlias = Literal["all", "trainable"]
"""Whether a checkpoint holds the base."""

LEFT_OUT = "__asynctrain_base__:"
"""In place of a tensor of the base, a checkpoint has this text and then the tensor's hash."""

# Each module keeps, under this name, the hashes that its tensors had when a run first saw them. So
# they go along into copies of it, and into later runs. A tensor that is in no base has no hash.
_AS_BUILT, _NO_HASH = "_asynctrain_as_built", ""


def check_weights(weights: object) -> None:
    if weights not in ("all", "trainable"):
        raise ValueError(f'weights must be "all" or "trainable"; got {weights!r}')


class Base:
    """Make it before anything trains the model. It reads each frozen tensor then.

    It reads it once more when it is first asked, and keeps a copy on write. From then on, a tensor
    of the model or of any copy is known to be unchanged if it still lies in that memory.

    The processes of a sharded job have to make it, and to ask what is `unchanged`, together.
    """

    def __init__(self, model: nn.Module) -> None:
        frozen = _note_as_built(model)
        members, new_heads = named_tensors(model), _originals_of_new_heads(model)
        if frozen:
            with suppress(Exception):  # That is for a save to report, if there ever is one.
                members |= model.state_dict(keep_vars=True)  # A wrapper may have other names there.
        self._hashes = {
            name: frozen[tensor]
            for name, tensor in members.items()
            if isinstance(tensor, Tensor) and tensor in frozen and tensor not in new_heads
        }
        self._known: dict[tuple[str, torch.device], Tensor] = {}

    def prepare(self, model: nn.Module) -> None:
        """Call before `state_dict()`. Memory that is mapped from a file cannot be watched."""
        if self._hashes and not self._known:
            find_blocks(set(named_tensors(model).values()))

    def unchanged(self, weights: Mapping[str, Any]) -> dict[str, str]:
        """The hashes of those entries of a state dict that belong to the base, by name."""
        return {
            name: expected
            for name, expected in self._hashes.items()
            if self._is_unchanged(name, weights.get(name))
        }

    def fingerprint(self, model: nn.Module, shown: Mapping[str, Tensor] | None) -> str:
        """Differs if the weights have been written to since it was last taken.

        If the run may show other weights, it is of those, and goes by their values alone.
        """
        self.prepare(model)
        members = named_tensors(model)
        unchanged = self.unchanged({n: t for n, t in members.items() if not is_sharded(t)})
        own = [tensor for name, tensor in members.items() if name not in unchanged]
        if shown is None:
            return fingerprint_of(own)
        values = {members[name]: value for name, value in shown.items()}
        return fingerprint_of(local(values.get(each, each)).data for each in own)

    def _is_unchanged(self, name: str, tensor: Any) -> bool:
        if is_sharded(tensor):
            return hash_tensor(whole(tensor)) == self._hashes[name]
        if not is_dense(tensor):
            return False
        key = (name, tensor.device)
        if (known := self._known.get(key)) is not None and is_same_memory(tensor, known):
            return True
        if hash_tensor(tensor) != self._hashes[name]:
            self._known.pop(key, None)  # It may be all that keeps the old values in memory.
            return False
        storage = tensor.untyped_storage()
        may_watch = tensor.nbytes >= LARGE and storage.resizable() and not tensor.requires_grad
        if may_watch and (copy := copy_on_write(tensor.detach())) is not None:
            self._known[key] = copy
        return True


class WriteWatch:
    """Finds the frozen parameters that an update function has moved.

    It keeps a copy on write of each, since a write through `.data` leaves no other trace. It begins
    to watch when `written` is first called, and costs nothing until then.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._untouched: dict[Tensor, Tensor | None] | None = None

    def written(self) -> dict[str, Tensor]:
        """The parameters by name, less those that have been frozen and unchanged all along."""
        if self._untouched is None:
            frozen = [p for p in self._model.parameters() if not p.requires_grad]
            find_blocks(frozen)  # Memory that is mapped from a file cannot be copied on write.
            self._untouched = {p: keep(p.detach()) if is_dense(p) else None for p in frozen}
        for parameter, kept in list(self._untouched.items()):
            if not parameter.requires_grad and (kept is None or is_same_memory(parameter, kept)):
                continue
            del self._untouched[parameter]
            # Some operators ask for the right to write, and then only read.
            if not parameter.requires_grad and has_the_same_bits(parameter, cast(Tensor, kept)):
                self._untouched[parameter] = keep(parameter.detach())
        return {name: p for name, p in self._model.named_parameters() if p not in self._untouched}


def is_left_out(value: object) -> bool:
    return isinstance(value, str) and value.startswith(LEFT_OUT)


def can_be_left_out(value: object) -> TypeGuard[Tensor]:
    return is_dense(value) or is_sharded(value)


def keep_out_of_the_base(model: nn.Module, names: Collection[str]) -> None:
    """Have these tensors saved in every checkpoint, by this run and by later ones."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for name in names:
        path, _, own_name = name.rpartition(".")
        own = vars(modules[path])
        own[_AS_BUILT] = own.get(_AS_BUILT, {}) | {own_name: _NO_HASH}


def read_as_built(model: nn.Module) -> dict[str, dict[str, str]]:
    return {name: vars(m)[_AS_BUILT] for name, m in model.named_modules() if _AS_BUILT in vars(m)}


def set_as_built(model: nn.Module, noted: Mapping[str, dict[str, str]]) -> None:
    """For a model that has been trained by way of a copy in another process."""
    for name, module in model.named_modules():
        if name in noted:
            vars(module)[_AS_BUILT] = noted[name]
            for own_name, parameter in module.named_parameters(recurse=False):
                if noted[name].get(own_name) == _NO_HASH:
                    vars(parameter)[_AS_BUILT] = _NO_HASH


def _note_as_built(model: nn.Module) -> dict[Tensor, str]:
    """The hashes of the frozen tensors, less those that any run may have trained."""
    hashes: dict[Tensor, str] = {}
    for module, name, tensor in _by_module(model):
        if tensor.requires_grad or _AS_BUILT in vars(tensor):  # It may move to another module.
            vars(tensor)[_AS_BUILT] = hashes[tensor] = _NO_HASH
        elif not _is_frozen(tensor):
            continue
        elif (noted := vars(module).get(_AS_BUILT, {}).get(name)) is not None:
            hashes[tensor] = hashes.get(tensor, noted) and noted
        elif tensor not in hashes:
            hashes[tensor] = hash_tensor(whole(tensor))
        vars(module)[_AS_BUILT] = vars(module).get(_AS_BUILT, {}) | {name: hashes[tensor]}
    return {tensor: each for tensor, each in hashes.items() if each}


def _originals_of_new_heads(model: nn.Module) -> set[Tensor]:
    """peft keeps a frozen original of each, which is random in every build."""
    kind: Any = getattr(sys.modules.get("peft.utils.other"), "ModulesToSaveWrapper", ())
    wrappers: list[Any] = [module for module in model.modules() if isinstance(module, kind)]
    return {tensor for each in wrappers for tensor in named_tensors(each.original_module).values()}


def _is_frozen(tensor: Tensor) -> bool:
    return can_be_left_out(tensor) and (isinstance(tensor, nn.Parameter) or tensor.nbytes >= LARGE)


def _by_module(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    for module in model.modules():
        for named in (module.named_parameters, module.named_buffers):
            yield from ((module, *each) for each in named(recurse=False, remove_duplicate=False))
