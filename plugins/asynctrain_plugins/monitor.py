"""Tracking the best value of one validation metric."""

import math
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, Literal, TypeAlias

from asynctrain import Context, Plugin, RunStarted, hook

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
