"""The plugins that act when a validation metric no longer improves."""

import math
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, Literal, SupportsFloat, TypeAlias

from asynctrain import Context, Plugin, RunStarted, ValidationEnded, hook

from .checks import check_count, check_fraction

Mode: TypeAlias = Literal["min", "max"] | None

_HIGHER_IS_BETTER = (
    "acc|accuracy|ap|auc|auprc|auroc|bleu|chrf|corr|correlation|dice|em|exact match|f1|fbeta|hits|"
    "hit rate|jaccard|kappa|m?iou|map|mcc|meteor|mrr|ndcg|pass|pearson|precision|psnr|r2|recall|"
    "returns?|rewards?|rouge(l|lsum)?|sacrebleu|sensitivity|snr|spearman|specificity|ssim|success|"
    "win rate"
)
_LOWER_IS_BETTER = (
    "bpb|bpc|brier|cer|cost|cross entropy|ece|eer|err|[a-z]*errors?|fid|kl|[a-z]*loss(es)?|lpips|"
    "mae|mape|mse|msle|nll|perplexity|ppl|regret|rmse|smape|wer"
)
_REVERSING = (
    "change|decrease|delta|diff|drop|free|gain|gap|improvement|inv|inverse|minus|neg|negative|not|"
    "reduction|std|var|variance"
)


def infer_mode(metric: str) -> Mode:
    """Return "min" or "max" if the metric's name shows which is better, and otherwise None.

    The part after the last "/" decides, unless an earlier one says the opposite.
    """
    *earlier, last = map(_mode_of, metric.split("/"))
    return last if set(earlier) <= {last, None} else None


def _mode_of(name: str) -> Mode:
    """In a name such as "reward_loss", the last word decides."""
    words = re.sub(r"([a-z]{2}|\d)(?=[A-Z])", r"\1 ", name).lower()  # mAP stays one word.
    words = re.sub("[_-]", " ", words)

    def has(names: str, then: str = "(?![a-z])") -> bool:
        return bool(re.search(f"(?<![a-z])({names}){then}", words))

    if has(_REVERSING) or re.match(r"1? ", words):
        return None
    higher, lower = has(_HIGHER_IS_BETTER), has(_LOWER_IS_BETTER)
    if higher and lower:
        higher, lower = has(_HIGHER_IS_BETTER, "$"), has(_LOWER_IS_BETTER, "$")
    return None if higher == lower else "max" if higher else "min"


class BestScore:
    """The best value of a metric so far. A value that is not finite never counts as the best."""

    def __init__(self, metric: str, mode: Mode, min_delta: float = 0.0) -> None:
        if not isinstance(metric, str):
            raise TypeError(f'name a validation metric, such as "loss"; got {metric!r}')
        if mode not in ("min", "max", None):
            raise ValueError(f'mode must be "min" or "max"; got {mode!r}')
        if not min_delta >= 0:
            raise ValueError(f"min_delta must be at least 0, such as 0.001; got {min_delta!r}")
        self.metric, self._mode = metric, mode
        self.sign = 1 if (mode or infer_mode(metric)) == "max" else -1
        self.min_delta = min_delta
        self.best: float | None = None
        self._set: str | None = None

    def is_for_another_set(self, metrics: Mapping[str, float]) -> bool:
        """Return whether this metric's validation set was not among those that were scored."""
        return self._set is not None and not any(n.startswith(f"{self._set}/") for n in metrics)

    def update(self, metrics: Mapping[str, float]) -> bool:
        """Record a validation's metrics, and return whether they set a new best."""
        if self.is_for_another_set(metrics):
            return False
        if self.metric not in metrics:
            raise ValueError(f"validation gives no {self.metric!r}; choose from {list(metrics)}")
        score = metrics[self.metric]
        better = self.best is None or self.sign * (score - self.best) > self.min_delta
        if better := better and math.isfinite(score):
            self.best = score
        return better

    def check(self, event: RunStarted, plugin: Plugin) -> None:
        """Reject a run that has no such metric, and a metric whose direction is not certain."""
        if not event.validates:
            raise ValueError(
                f"{plugin.name} follows the validation metric {self.metric!r}, and this run has "
                "no validation; pass fit(train, validation=...)"
            )
        self._set = self.metric.partition("/")[0] if event.validation_sets else None
        if self._set is not None and (
            self._set not in event.validation_sets or self._set == self.metric
        ):
            choices = " or ".join(repr(f"{name}/{self.metric}") for name in event.validation_sets)
            raise ValueError(f"{plugin.name} must name the set of its metric, as in {choices}")
        # The name of a set, as in "errors/accuracy", says nothing about the metric.
        name = self.metric if self._set is None else self.metric.partition("/")[2]
        if (mode := self._mode or infer_mode(name)) is None:
            raise ValueError(
                f"{plugin.name} cannot tell from its name whether {self.metric!r} is better high "
                'or low. Say which, with mode="max" or mode="min"'
            )
        self.sign = 1 if mode == "max" else -1


class MetricMonitor(Plugin):
    """A base for plugins that count, in `waited`, the validations since a metric's best value."""

    def __init__(self, metric: str, mode: Mode, min_delta: float) -> None:
        self._best_score = BestScore(metric, mode, min_delta)
        self.waited = 0

    @property
    def best(self) -> float | None:
        """The best score so far, or None before the first finite one."""
        return self._best_score.best

    @asynccontextmanager
    async def lifespan(self, ctx: Context) -> AsyncIterator[None]:
        self._best_score.best, self.waited = None, 0
        yield

    @hook(RunStarted)
    def check(self, event: RunStarted, ctx: Context) -> None:
        self._best_score.check(event, self)

    def note(self, metrics: Mapping[str, float]) -> None:
        """Record one validation: reset the count on a new best, and otherwise add one to it.

        Args:
            metrics: The validation's metrics, by name.

        Raises:
            ValueError: The watched metric is not among them.
        """
        if not self._best_score.is_for_another_set(metrics):
            self.waited = 0 if self._best_score.update(metrics) else self.waited + 1

    def state_dict(self) -> dict[str, Any]:
        return {"metric": self._best_score.metric, "best": self.best, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["metric"] == self._best_score.metric:
            self._best_score.best, self.waited = state["best"], state["waited"]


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
