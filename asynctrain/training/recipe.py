"""What to train, and how."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..distributed.rendezvous import Rank
from ..errors import check_count, check_positive, check_seed, is_async, is_plain, signature
from ..events.plugin_set import PluginEntry, check_plugins
from ..loss import LossFunction
from ..models.building import Building
from ..runtime.supervisor import GRACE

Name: TypeAlias = str | None
"""An optimizer's name. That of a recipe's one optimizer, given without a name, is None."""

Interval: TypeAlias = Literal["update", "epoch"]

_NAMED = 'optimizer={"critic": lambda model: Adam(model.critic.parameters()), ...}'
UPDATE = "def update(update): update.minimize(loss)"
_OPTIMIZER = "optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=1e-3)"
_SCHEDULER = "scheduler=lambda optimizer: StepLR(optimizer, step_size=1000)"
_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_PLATEAU = (
    "ReduceLROnPlateau needs a validation score, but a scheduler is stepped "
    "with none. Use plugins=[ReduceOnPlateau('loss')] from asynctrain_plugins instead"
)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A model, how to optimise it, and the loss. It holds no state of its own between runs.

    Args:
        model: A module, which is trained in place, or a function that makes one.
        optimizer: A function from the model to its optimizer, or several such functions by name.
            It is called once the model is on its device.
        loss: A function `(model, batch)` that returns a mean as a tensor, or a `Loss`. With
            `update`, only validation needs it.
        update: A function that is given an `Update`, and makes one update with it. The default
            calls `update.minimize(loss)`.
        validation_loss: The loss for validation, if it is to differ from `loss`.
        scheduler: A function from an optimizer to its scheduler, which is stepped after each step
            of that optimizer. Give one for all the optimizers, or a mapping by their names.
        scheduler_interval: "update", or "epoch" to step the schedulers at the end of each epoch
            instead. Give one for all the optimizers, or a mapping by their names.
        clip_norm: The largest norm that one optimizer's gradients together may have. Give one for
            all the optimizers, or a mapping by their names.
        autocast: `torch.bfloat16`, or `torch.float16`, which comes with loss scaling.
        compile: True, or a mode of torch.compile, such as "reduce-overhead" for CUDA graphs.
        skip_nonfinite: Whether to skip an update whose loss or gradients are not finite.

    Raises:
        TypeError: If an argument is of the wrong kind. The message shows the right call.
        ValueError: If an argument is out of range.
    """

    model: nn.Module | Callable[[], nn.Module]
    optimizer: Callable[[Any], Optimizer] | Mapping[str, Callable[[Any], Optimizer]]
    loss: LossFunction | None = None
    update: Callable[[Any], object] | None = None
    validation_loss: LossFunction | None = None
    scheduler: Callable[[Any], LRScheduler] | Mapping[str, Callable[[Any], LRScheduler]] | None = (
        None
    )
    scheduler_interval: Interval | Mapping[str, Interval] = "update"
    clip_norm: float | Mapping[str, float] | None = None
    autocast: torch.dtype | None = None
    compile: bool | str = False
    skip_nonfinite: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module) and not is_plain(self.model, 0):
            raise TypeError(
                "model must be an nn.Module, or a function without arguments that returns one, "
                f"as in model=lambda: Net(hidden=32); got {_show(self.model)}"
            )
        _check_the_names(self)
        for name in optimizer_names(self):
            _check_optimizer(setting_for(self.optimizer, name))
            if (scheduler := setting_for(self.scheduler, name)) is not None:
                _check_scheduler(scheduler)
            if (interval := setting_for(self.scheduler_interval, name)) not in (
                None,
                "update",
                "epoch",
            ):
                raise ValueError(
                    f'scheduler_interval must be "update" or "epoch"; got {interval!r}'
                )
            if (clip_norm := setting_for(self.clip_norm, name)) is not None:
                check_positive("clip_norm", clip_norm)
        if self.update is not None:
            _check_update(self.update)
        if self.loss is not None or self.update is None:
            _check_loss("loss", self.loss)
        if self.validation_loss is not None:
            _check_loss("validation_loss", self.validation_loss)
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


@dataclass(frozen=True)
class Setup:
    """How a recipe is to be run: the checked options of an `Orchestrator` or a `Trainer`."""

    recipe: Recipe
    devices: list[str]
    """One for each replica of this process."""
    threads: int | None = None
    plugins: Sequence[PluginEntry] = ()
    seed: int | None = None
    grace: float = GRACE
    rank: Rank = field(default_factory=Rank)

    def __post_init__(self) -> None:
        if not isinstance(self.recipe, Recipe):
            raise TypeError(
                "the first argument must be Recipe(model=..., optimizer=..., loss=...); "
                f"got {_show(self.recipe)}"
            )
        vars(self).update(
            threads=None if self.threads is None else check_count("threads", self.threads),
            plugins=check_plugins(self.plugins, self.replicas),
            seed=None if self.seed is None else check_seed(self.seed),
            grace=check_positive("grace", self.grace),
        )

    @property
    def replicas(self) -> int:
        """In all the processes."""
        return len(self.devices) * self.rank.size


def optimizer_names(recipe: Recipe) -> list[Name]:
    return list(recipe.optimizer) if isinstance(recipe.optimizer, Mapping) else [None]


def setting_for(setting: Any, name: Name) -> Any:
    """One optimizer's share of a setting that is either one value for all, or a mapping."""
    return setting.get(name) if isinstance(setting, Mapping) else setting


def steps_by_epoch(recipe: Recipe, name: Name) -> bool:
    has_one = setting_for(recipe.scheduler, name) is not None
    return has_one and setting_for(recipe.scheduler_interval, name) == "epoch"


def check_name(name: object, names: Collection[Name]) -> list[Name]:
    """The optimizers that an `optimizer=` argument means: the one that it names, or else all."""
    if name is None:
        return list(names)
    if isinstance(name, str) and name in names:
        return [name]
    fix = " or ".join(f"optimizer={each!r}" for each in names)
    if None in names:
        fix = f"no optimizer=, or name the recipe's optimizers, as in {_NAMED}"
    shown = repr(name) if isinstance(name, str) else _show(name)
    raise ValueError(f"the recipe has no optimizer whose name is {shown}. Give {fix}")


def training_function(recipe: Recipe) -> Callable[..., Any]:
    """The user's code that trains the model, and through which its losses can be found."""
    function = recipe.loss if recipe.update is None else recipe.update
    assert function is not None
    return function


def autocast(recipe: Recipe, device: torch.device, on: bool = True) -> AbstractContextManager[Any]:
    """A recipe without autocast also runs on a back end that has none."""
    return torch.autocast(device.type, recipe.autocast, on) if recipe.autocast else nullcontext()


def make_model(recipe: Recipe, gives_up: Callable[[], bool] = bool) -> nn.Module:
    if isinstance(recipe.model, nn.Module):
        return recipe.model
    with Building(gives_up):
        model = recipe.model()
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"the function given as model= must return an nn.Module; got {_show(model)}"
        )
    return model


def make_optimizer(recipe: Recipe, name: Name, model: nn.Module) -> Optimizer:
    optimizer = setting_for(recipe.optimizer, name)(model)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"write {_OPTIMIZER}; yours returned {_show(optimizer)}")
    return optimizer


def check_trains_the_model(optimizers: Collection[Optimizer], model: nn.Module) -> None:
    own = set(model.parameters())
    if not any(p in own for each in optimizers for g in each.param_groups for p in g["params"]):
        raise ValueError(
            "the optimizer holds none of the model's parameters. Make it from the function's "
            f"argument: {_OPTIMIZER}"
        )


def make_scheduler(recipe: Recipe, name: Name, optimizer: Optimizer) -> LRScheduler | None:
    if (make := setting_for(recipe.scheduler, name)) is None:
        return None
    scheduler = make(optimizer)
    if isinstance(scheduler, ReduceLROnPlateau):
        raise TypeError(_PLATEAU)
    if not isinstance(scheduler, LRScheduler) or scheduler.optimizer is not optimizer:
        raise TypeError(
            f"scheduler must return an LRScheduler of the optimizer it is given: {_SCHEDULER}; "
            f"yours returned {_show(scheduler)}"
        )
    return scheduler


def _check_the_names(recipe: Recipe) -> None:
    names = optimizer_names(recipe)
    if isinstance(recipe.optimizer, Mapping) and not (
        names and all(isinstance(name, str) and name for name in names)
    ):
        raise ValueError(f"give each optimizer a name, as in {_NAMED}; got the names {names}")
    for key in ("scheduler", "scheduler_interval", "clip_norm"):
        given = getattr(recipe, key)
        for name in given if isinstance(given, Mapping) else ():
            if name is None or name not in names:
                known = f"they are {names}" if None not in names else f"write {_NAMED}"
                raise ValueError(f"{key} names {name!r}, and no optimizer has that name: {known}")


def _check_optimizer(make: Any) -> None:
    if not is_plain(make, 1) or _is_subclass(getattr(make, "func", make), Optimizer):
        several = f". For several, write {_NAMED}" if isinstance(make, list | tuple) else ""
        raise TypeError(
            "optimizer must be a function of the model, since it is made once the model is "
            f"on its device: {_OPTIMIZER}; got {_show(make)}{several}"
        )


def _check_scheduler(make: Any) -> None:
    plateau = getattr(make, "func", make)
    if isinstance(plateau, ReduceLROnPlateau) or _is_subclass(plateau, ReduceLROnPlateau):
        raise TypeError(_PLATEAU)
    if not is_plain(make, 1):
        raise TypeError(
            f"scheduler must be a function of the optimizer: {_SCHEDULER}; got {_show(make)}"
        )


def _check_update(update: Any) -> None:
    if callable(update) and is_async(update):
        raise TypeError(
            f"update runs on the replica's thread, so it cannot be `async def`. Write `{UPDATE}`, "
            "and await what you need in the source or in an async hook"
        )
    if not is_plain(update, 1):
        raise TypeError(f"write update as `{UPDATE}`, with one argument; got {_show(update)}")


def _check_loss(name: str, loss: Any) -> None:
    if loss is None:
        raise TypeError(
            "a Recipe needs loss=, a function (model, batch) -> loss such as "
            "supervised(F.cross_entropy), or else update=, a function that makes the whole update"
        )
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
    names = list(signature(function).parameters)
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
