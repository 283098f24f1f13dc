"""Lowering the learning rate when a run no longer improves."""

from asynctrain import Context, ValidationEnded, hook

from .checks import check_count, check_fraction
from .watching import Mode, Watcher


class ReduceOnPlateau(Watcher):
    """Multiplies the rate by `factor` after more than `patience` validations without a new best.

    That is how torch's ReduceLROnPlateau counts. It works on top of the recipe's scheduler.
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
    ) -> None:
        super().__init__(metric, mode, min_delta)
        self.factor = check_fraction("factor", factor, 0.5)
        self.patience = check_count("patience", patience, 2, least=0)
        self.min_lr = min_lr

    @hook(ValidationEnded)
    async def judge(self, event: ValidationEnded, ctx: Context) -> None:
        self.note(event.metrics)
        if self.waited > self.patience:
            self.waited, lr = 0, ctx.learning_rate
            if (lower := max(lr * self.factor, self.min_lr)) < lr:
                ctx.set_learning_rate(lower)
                if not ctx.rank:
                    ctx.log.info("lowered the learning rate", lr=lower)
