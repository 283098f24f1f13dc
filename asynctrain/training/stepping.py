"""The backward pass and the optimizer's step, without the wrappers that nobody is using."""

import torch
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler
from torch.overrides import has_torch_function_unary

from ..runtime.torch_compat import count_writes, is_step_watched, run_backward, unwrap_step


class Backward:
    """Calls `value.backward()`, less its checks of arguments that are the same every time."""

    def __init__(self) -> None:
        self._one = torch.ones(())

    def __call__(self, value: Tensor) -> None:
        one = self._one
        is_usual = (value.dtype, value.ndim, value.device) == (one.dtype, 0, one.device)
        if is_usual and not (has_torch_function_unary(value) or count_writes(one)):
            run_backward(value, one)
        else:
            value.backward()
            self._one = torch.ones((), dtype=value.dtype, device=value.device)


class Stepper:
    """Calls `optimizer.step()`, less the wrapper that labels it for the profiler and runs hooks.

    That wrapper is a tenth of a small model's step. It is kept whenever it has a use: a profiler
    is on, a step hook is registered, or anyone but a scheduler has wrapped the method.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._override = override = vars(optimizer).get("step")
        by_scheduler = (
            getattr(override, "__wrapped__", None) is type(optimizer).step
            and getattr(getattr(override, "__code__", None), "co_filename", "")
            == lr_scheduler.__file__
        )
        self._bare = unwrap_step(optimizer) if override is None or by_scheduler else None
        self._has_stepped = False

    def __call__(self) -> None:
        optimizer = self._optimizer
        if (
            self._bare is None
            or not self._has_stepped  # A scheduler has to see one step, or it warns.
            or is_step_watched(optimizer)
            or vars(optimizer).get("step") is not self._override
        ):
            optimizer.step()
            self._has_stepped = True
        else:
            self._bare(optimizer)
