"""The backward pass and the optimizer's step, without the wrappers that nobody is using."""

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import (
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
    _use_grad_for_differentiable,
)
from torch.overrides import has_torch_function_unary

_ANNOTATING = Optimizer.profile_hook_step(print).__code__
_SETTING_GRAD_MODE = _use_grad_for_differentiable(print).__code__


class Backward:
    """Calls `value.backward()`, less its checks of arguments that are the same every time."""

    def __init__(self) -> None:
        self._one = torch.ones(())

    def __call__(self, value: Tensor) -> None:
        one = self._one
        form = (value.dtype, value.ndim, value.device)
        if form == (one.dtype, 0, one.device) and not (
            has_torch_function_unary(value) or one._version
        ):
            _engine_run_backward(
                (value,), (one,), False, False, (), allow_unreachable=True, accumulate_grad=True
            )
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
        self._method = type(optimizer).step
        self._override = override = vars(optimizer).get("step")
        by_scheduler = (
            getattr(override, "__wrapped__", None) is self._method
            and getattr(getattr(override, "__code__", None), "co_filename", "")
            == lr_scheduler.__file__
        )
        is_plain = getattr(self._method, "__code__", None) is _ANNOTATING
        is_plain = is_plain and (override is None or by_scheduler)
        self._bare = getattr(self._method, "__wrapped__", None) if is_plain else None
        self._core = None
        if getattr(self._bare, "__code__", None) is _SETTING_GRAD_MODE:
            self._core = getattr(self._bare, "__wrapped__", None)
        self._stepped = False

    def __call__(self) -> None:
        optimizer = self._optimizer
        if (
            self._bare is None
            or not self._stepped  # A scheduler has to see one step, or it warns.
            or torch._C._autograd._profiler_enabled()
            or optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or vars(optimizer).get("step") is not self._override
        ):
            optimizer.step()
            self._stepped = True
        elif self._core is None:
            self._bare(optimizer)
        else:  # The second wrapper is mostly there for torch.compile.
            before = torch.is_grad_enabled()
            torch._C._set_grad_enabled(optimizer.defaults["differentiable"])
            try:
                self._core(optimizer)
            finally:
                torch._C._set_grad_enabled(before)
