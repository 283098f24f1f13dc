"""Lowering the learning rate when a run no longer improves."""

from typing import SupportsFloat

from asynctrain import Context, RunStarted, ValidationEnded, hook

from .checks import check_count, check_fraction
from .monitor import MetricMonitor, Mode


class ReduceOnPlateau(MetricMonitor):
    """Lowers the learning rate when a validation metric no longer improves.

    It works on top of the recipe's scheduler. A run that has no validation, or whose validation
    lacks the metric, fails with a ValueError.

    Args:
        metric: The name of the validation metric to watch.
        mode: "min" or "max", for whether the metric is better low or high. By default the metric's
            name decides, as in `EarlyStopping`.
        factor: What to multiply the learning rate by.
        patience: How many validations in a row without a new best to tolerate. The next one lowers
            the rate, as in torch's ReduceLROnPlateau.
        min_delta: A score is a new best only if it beats the old one by more than this.
        min_lr: This plugin never lowers the first parameter group's rate below this.
        optimizer: The name of the one whose rate to lower. By default all are, by the same factor.

    Raises:
        ValueError: `mode` is invalid, `factor` is not strictly between 0 and 1, `min_delta` is
            negative, or `patience` is not an integer of at least 0.
        TypeError: `metric` is not a string, or `min_lr` is not a number.
    """

    def __init__(
        self,
        metric: str = "loss",
        *,
        mode: Mode = None,
        factor: float = 0.1,
        patience: int = 2,
        min_delta: float = 0.0,
        min_lr: float = 0.0,
        optimizer: str | None = None,
    ) -> None:
        super().__init__(metric, mode, min_delta)
        self.factor = check_fraction("factor", factor, 0.5)
        self.patience = check_count("patience", patience, 2, least=0)
        if not isinstance(min_lr, SupportsFloat):  # YAML reads 1e-6 as a string.
            raise TypeError(f"min_lr must be a number, such as min_lr=1e-6; got {min_lr!r}")
        self.min_lr = min_lr
        self.optimizer = optimizer

    @hook(RunStarted)
    def check_the_options(self, event: RunStarted, ctx: Context) -> None:
        if self.optimizer is not None and self.optimizer not in ctx.learning_rates:
            names = [name for name in ctx.learning_rates if name is not None]
            fix = f"Choose from {names}" if names else "Leave out optimizer="
            raise ValueError(f"the recipe has no optimizer whose name is {self.optimizer!r}. {fix}")

    @hook(ValidationEnded)
    async def judge(self, event: ValidationEnded, ctx: Context) -> None:
        self.note(event.metrics)
        if self.waited > self.patience:
            self.waited, lr = 0, ctx.learning_rates.get(self.optimizer, ctx.learning_rate)
            if (lower := max(lr * self.factor, self.min_lr)) < lr:
                ctx.set_learning_rate(lower, optimizer=self.optimizer)
                if not ctx.rank:
                    ctx.log.info("lowered the learning rate", lr=lower)
