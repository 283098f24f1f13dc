"""What to train."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..callables import accepts, is_plain
from ..errors import check_positive
from ..loss import LossFunction

_OPTIMIZER = "optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=1e-3)"
_SCHEDULER = "scheduler=lambda optimizer: StepLR(optimizer, step_size=1000)"
_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_PLATEAU = (
    "ReduceLROnPlateau needs a validation score, but a scheduler is stepped once per update "
    "with none. Use plugins=[ReduceOnPlateau('loss')] from asynctrain_plugins instead"
)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A model, how to optimise it, and the loss. It holds no state of its own between runs.

    Args:
        model: A module, which is trained in place, or a function that makes one.
        optimizer: A function from the model to its optimizer. It is called once the model is on
            its device.
        loss: A function `(model, batch)` that returns a mean as a tensor, or a `Loss`.
        validation_loss: The same for validation, if it is to differ from `loss`.
        scheduler: A function from the optimizer to a scheduler, which is stepped once for each
            update that is applied.
        clip_norm: The largest norm that all the gradients together may have.
        autocast: `torch.bfloat16`, or `torch.float16`, which comes with loss scaling.
        compile: True, or a mode of torch.compile, such as "reduce-overhead" for CUDA graphs.
        skip_nonfinite: Whether to skip an update whose loss or gradients are not finite.

    Raises:
        TypeError: If an argument is of the wrong kind. The message shows the right call.
        ValueError: If an argument is out of range.
    """

    model: nn.Module | Callable[[], nn.Module]
    optimizer: Callable[[Any], Optimizer]
    loss: LossFunction
    validation_loss: LossFunction | None = None
    scheduler: Callable[[Any], LRScheduler] | None = None
    clip_norm: float | None = None
    autocast: torch.dtype | None = None
    compile: bool | str = False
    skip_nonfinite: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module) and not is_plain(self.model, 0):
            raise TypeError(
                "model must be an nn.Module, or a function without arguments that returns one, "
                f"as in model=lambda: Net(hidden=32); got {_show(self.model)}"
            )
        made_by = getattr(self.optimizer, "func", self.optimizer)
        if not is_plain(self.optimizer, 1) or _is_subclass(made_by, Optimizer):
            raise TypeError(
                "optimizer must be a function of the model, since it is made once the model is "
                f"on its device: {_OPTIMIZER}; got {_show(self.optimizer)}"
            )
        _check_loss("loss", self.loss)
        if self.validation_loss is not None:
            _check_loss("validation_loss", self.validation_loss)
        plateau = getattr(self.scheduler, "func", self.scheduler)
        if isinstance(plateau, ReduceLROnPlateau) or _is_subclass(plateau, ReduceLROnPlateau):
            raise TypeError(_PLATEAU)
        if self.scheduler is not None and not is_plain(self.scheduler, 1):
            raise TypeError(
                f"scheduler must be a function of the optimizer: {_SCHEDULER}; "
                f"got {_show(self.scheduler)}"
            )
        if self.clip_norm is not None:
            check_positive("clip_norm", self.clip_norm)
        if self.autocast not in (None, torch.bfloat16, torch.float16):
            raise ValueError(
                f"autocast must be None, torch.bfloat16 or torch.float16; got {self.autocast!r}"
            )
        if not isinstance(self.compile, bool) and self.compile not in _MODES:
            raise TypeError(f"compile must be True, False or one of {_MODES}; got {self.compile!r}")
        if not isinstance(self.skip_nonfinite, bool):
            raise TypeError(f"skip_nonfinite must be True or False; got {self.skip_nonfinite!r}")
        if self.autocast is torch.float16 and not self.skip_nonfinite:
            raise ValueError(
                "float16 finds its loss scale by skipping the updates that overflow; keep "
                "skip_nonfinite=True, or use autocast=torch.bfloat16"
            )


def autocast(recipe: Recipe, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, recipe.autocast, enabled=recipe.autocast is not None)


def check_recipe(recipe: object) -> Recipe:
    if not isinstance(recipe, Recipe):
        raise TypeError(
            "the first argument must be Recipe(model=..., optimizer=..., loss=...); "
            f"got {_show(recipe)}"
        )
    return recipe


def make_model(recipe: Recipe) -> nn.Module:
    model = recipe.model if isinstance(recipe.model, nn.Module) else recipe.model()
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"the function given as model= must return an nn.Module; got {_show(model)}"
        )
    return model


def make_optimizer(recipe: Recipe, model: nn.Module) -> tuple[Optimizer, LRScheduler | None]:
    optimizer = recipe.optimizer(model)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"write {_OPTIMIZER}; yours returned {_show(optimizer)}")
    if not accepts(type(optimizer).step, optimizer):
        raise TypeError(
            f"{type(optimizer).__name__} needs a closure that runs the model again, and an update "
            f"runs it once. Use another, as in {_OPTIMIZER}"
        )
    own = set(model.parameters())
    if not any(p in own for group in optimizer.param_groups for p in group["params"]):
        raise ValueError(
            "the optimizer holds none of the model's parameters. Make it from the function's "
            f"argument: {_OPTIMIZER}"
        )
    if recipe.scheduler is None:
        return optimizer, None
    scheduler = recipe.scheduler(optimizer)
    if isinstance(scheduler, ReduceLROnPlateau):
        raise TypeError(_PLATEAU)
    if not isinstance(scheduler, LRScheduler) or scheduler.optimizer is not optimizer:
        raise TypeError(
            f"scheduler must return an LRScheduler of the optimizer it is given: {_SCHEDULER}; "
            f"yours returned {_show(scheduler)}"
        )
    return optimizer, scheduler


def _check_loss(name: str, loss: Any) -> None:
    function = loss.forward if isinstance(loss, nn.Module) else loss
    if _wants_batch_idx(function):
        raise TypeError(
            f"{name} is called with (model, batch), and {_show(loss)} takes batch_idx. Drop that "
            f"argument, and give the method unbound, as in {name}=Net.training_step"
        )
    if not is_plain(function, 2) or _is_criterion(function):
        raise TypeError(
            f"{name} must be a plain function (model, batch) -> loss; got {_show(loss)}. For a "
            f"criterion of (output, labels), write {name}=supervised(F.cross_entropy)"
        )


def _wants_batch_idx(function: Any) -> bool:
    """A step method from Lightning, which would get no index, or the batch for one."""
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return False
    names = list(inspect.signature(function).parameters)
    return "batch_idx" in (names[:2] if is_plain(function, 2) else names)


def _is_criterion(function: Any) -> bool:
    function = getattr(function, "func", function)
    if (getattr(function, "__module__", None) or "").startswith("torch.nn."):
        return True
    return inspect.isfunction(function) and function.__code__.co_varnames[:2] == ("input", "target")


def _is_subclass(value: object, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base)


def _show(value: object) -> str:
    return getattr(value, "__qualname__", None) or f"an object of type {type(value).__name__}"
