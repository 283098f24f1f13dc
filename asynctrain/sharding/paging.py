"""Giving values to a model on the `meta` device, with only a tensor or two whole at any time.

The user's function sees plain tensors of their full shapes, and so does what it would do to a plain
model. On sharded tensors, `weight[0].zero_()` would be lost, and every shard would draw the same
random numbers. A tensor has memory only while the function is using it.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..batch import tensors_in
from ..distributed.channel import Channel
from ..models.sharded import rows_of
from ..torch_compat import add_gradient_hooks, gradient_hooks

_READS_NO_VALUES = {
    *("__hash__", "__len__", "data", "device", "dim", "dtype", "grad", "is_floating_point"),
    *("is_meta", "is_sparse", "layout", "ndim", "numel", "requires_grad", "shape", "size"),
}


class _Page:
    """A tensor that was on the meta device. Unless it `stays`, its memory comes and goes."""

    def __init__(self, name: str, like: Tensor, device: torch.device, stays: bool) -> None:
        self.name, self.stays = name, stays
        self.tensor = torch.empty(like.shape, dtype=like.dtype, device=device)
        self.storage, self.nbytes = self.tensor.untyped_storage(), self.tensor.nbytes
        self.own: Tensor | None = None
        """This process's rows, while the whole has no memory."""
        self.is_touched = False
        self.blank() if stays else self.storage.resize_(0)

    def blank(self) -> None:
        is_inexact = self.tensor.is_floating_point() or self.tensor.is_complex()
        self.tensor.fill_(torch.nan if is_inexact else 0)


class Pager(TorchFunctionMode):
    """Replaces a model's meta tensors. Every process has to do the same things to them."""

    def __init__(self, model: nn.Module, device: torch.device, channel: Channel) -> None:
        super().__init__()
        self._model, self._channel = model, channel
        self._pages: dict[torch.UntypedStorage, _Page] = {}
        self._whole: list[_Page] = []
        made: dict[Tensor, Tensor] = {}
        for prefix, module in model.named_modules():
            members = (module.named_parameters, module.named_buffers)
            for name, old in [p for each in members for p in each("", False, False)]:
                if old.is_meta:
                    if old not in made:
                        made[old] = self._make(f"{prefix}.{name}".lstrip("."), old, device)
                    setattr(module, name, made[old])

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            name, is_set = getattr(function, "__self__").__name__, name == "__set__"  # noqa: B009
            if is_set and name == "data" and _form(args[0]) == _form(args[1]):
                name, function, args = "copy_", Tensor.copy_, (args[0].data, args[1].detach())
        if name not in _READS_NO_VALUES and (needed := self._pages_of(tensors_in((args, kwargs)))):
            self._keep_only(needed)
            for page in needed:
                if not (page.stays or page in self._whole):
                    self._gather(page)
                page.is_touched = True
        return function(*args, **kwargs or {})

    def without_values(self) -> list[str]:
        """The names of the model's tensors that have been left as they were, in whole or part."""
        self._keep_only([])
        pages = self._pages_of([*self._model.parameters(), *self._model.buffers()])
        own = [
            page.name
            for page in pages
            if page.nbytes
            if not page.is_touched or (page.tensor if page.own is None else page.own).isnan().any()
        ]
        return list(dict.fromkeys(n for each in self._channel.all_gather(own) for n in each))

    def give_memory(self, tensors: Iterable[Tensor]) -> None:
        """For good, but with values in this process's rows alone."""
        for page in self._pages_of(tensors):
            del self._pages[page.storage]
            page.storage.resize_(page.nbytes)
            if page.own is not None:
                self._rows(page, self._channel.rank).copy_(page.own)

    def _make(self, name: str, old: Tensor, device: torch.device) -> Tensor:
        is_parameter = isinstance(old, nn.Parameter)
        page = _Page(name, old, device, stays=not (is_parameter and old.ndim))
        self._pages[page.storage] = page
        if not is_parameter:
            return page.tensor
        new = nn.Parameter(page.tensor, old.requires_grad)
        vars(new).update(vars(old))
        add_gradient_hooks(new, gradient_hooks(old))
        return new

    def _pages_of(self, tensors: Iterable[Tensor]) -> list[_Page]:
        storages = (each.untyped_storage() for each in tensors if each.layout is torch.strided)
        return list(dict.fromkeys(self._pages[each] for each in storages if each in self._pages))

    def _keep_only(self, needed: list[_Page]) -> None:
        for page in [each for each in self._whole if each not in needed]:
            page.own = self._rows(page, self._channel.rank).clone()
            page.storage.resize_(0)
            self._whole.remove(page)

    def _gather(self, page: _Page) -> None:
        channel = self._channel
        if len(names := set(channel.all_gather(page.name))) > 1:
            raise ValueError(
                f"initialize= is at {' and '.join(sorted(names))} in different processes. It has "
                "to do the same in all of them"
            )
        page.storage.resize_(page.nbytes)
        self._whole.append(page)
        if page.own is None:
            page.blank()
            return
        self._rows(page, channel.rank).copy_(page.own)
        page.own = None
        for root in range(channel.size):
            channel.broadcast_tensor(self._rows(page, root), root)

    def _rows(self, page: _Page, rank: int) -> Tensor:
        return page.tensor[rows_of(rank, self._channel.size, len(page.tensor))]


def _form(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype
