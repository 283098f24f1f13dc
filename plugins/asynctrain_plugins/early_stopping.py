"""Stopping a run that no longer improves."""

from asynctrain import Context, RunStarted, ValidationEnded, hook

from .checks import check_count
from .watching import Mode, Watcher


class EarlyStopping(Watcher):
    """Stops after `patience` validations in a row that do not beat the best by `min_delta`.

    Without `mode`, names such as accuracy and reward are maximised, and such as loss and rmse
    minimised. A name that is not known is minimised, with a warning.
    """

    def __init__(
        self, metric: str = "loss", *, mode: Mode = None, patience: int = 3, min_delta: float = 0.0
    ) -> None:
        super().__init__(metric, mode, min_delta)
        self.patience = check_count("patience", patience, 3, least=0)

    # Also at the start, so that a run that has stopped early stays stopped when it is resumed.
    @hook(ValidationEnded, RunStarted)
    async def judge(self, event: ValidationEnded | RunStarted, ctx: Context) -> None:
        if isinstance(event, ValidationEnded):
            self.note(event.metrics)
        if self.waited >= max(self.patience, 1):
            metric = self._record.metric
            ctx.stop(f"{metric} has not improved on {self.best} in {self.waited} validations")
