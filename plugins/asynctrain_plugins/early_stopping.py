"""Stopping a run that no longer improves."""

from asynctrain import Context, RunStarted, ValidationEnded, hook

from .checks import check_count
from .monitor import MetricMonitor, Mode


class EarlyStopping(MetricMonitor):
    """Stops the run when a validation metric no longer improves.

    A run that has no validation, or whose validation lacks the metric, fails with a ValueError.

    Args:
        metric: The name of the validation metric to watch.
        mode: "min" or "max", for whether the metric is better low or high. By default, names such
            as accuracy and reward are maximised, and names such as loss and rmse are minimised. Any
            other name is refused.
        patience: How many validations in a row without a new best stop the run. 0 acts as 1.
        min_delta: A score is a new best only if it beats the old one by more than this.

    Raises:
        ValueError: `mode` is invalid, `min_delta` is negative, or `patience` is not an integer of
            at least 0.
        TypeError: `metric` is not a string.
    """

    def __init__(
        self, metric: str = "loss", *, mode: Mode = None, patience: int = 3, min_delta: float = 0.0
    ) -> None:
        super().__init__(metric, mode, min_delta)
        self.patience = check_count("patience", patience, 3, least=0)

    # This also runs at the start, so that a run that stopped early stays stopped when resumed.
    @hook(ValidationEnded, RunStarted)
    async def judge(self, event: ValidationEnded | RunStarted, ctx: Context) -> None:
        if isinstance(event, ValidationEnded):
            self.note(event.metrics)
        if self.waited >= max(self.patience, 1):
            metric = self._best_score.metric
            ctx.stop(f"{metric} has not improved on {self.best} in {self.waited} validations")
