"""Following one validation metric for its best value."""

import math
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, Literal, TypeAlias

from asynctrain import Context, Plugin, RunStarted, hook

Mode: TypeAlias = Literal["min", "max"] | None

# A word that names a fault outweighs the others, as in "reward_loss" or "top1_error".
_FAULTS = "loss|error"
_HIGHER_IS_BETTER = (
    "acc|accuracy|ap|auc|auprc|auroc|bleu|chrf|corr|correlation|dice|em|exact match|f1|fbeta|hits|"
    "hit rate|jaccard|kappa|m?iou|map|mcc|meteor|mrr|ndcg|pass|pearson|precision|psnr|r2|recall|"
    "returns?|rewards?|rouge(l|lsum)?|sacrebleu|sensitivity|snr|spearman|specificity|ssim|success|"
    "win rate"
)
_LOWER_IS_BETTER = (
    "bpb|bpc|brier|cer|cost|cross entropy|ece|eer|err|fid|kl|lpips|mae|mape|mse|msle|nll|"
    "perplexity|ppl|regret|rmse|smape|wer"
)


def infer_mode(metric: str) -> Mode:
    """Which way a metric of this name gets better, if the name says so."""
    words = re.sub(r"([a-z]{2}|\d)(?=[A-Z])", r"\1 ", metric).lower()  # mAP stays one word.
    words = re.sub("[_-]", " ", words)
    if re.search(_FAULTS, words):
        return "min"
    higher, lower = (
        bool(re.search(f"(?<![a-z])({names})(?![a-z])", words))
        for names in (_HIGHER_IS_BETTER, _LOWER_IS_BETTER)
    )
    return None if higher == lower else "max" if higher else "min"


class Record:
    """The best score so far. One that is not finite is never the best."""

    def __init__(self, metric: str, mode: Mode, min_delta: float = 0.0) -> None:
        if not isinstance(metric, str):
            raise TypeError(f'name a validation metric, such as "loss"; got {metric!r}')
        if mode not in ("min", "max", None):
            raise ValueError(f'mode must be "min" or "max"; got {mode!r}')
        if not min_delta >= 0:
            raise ValueError(f"min_delta must be at least 0, such as 0.001; got {min_delta!r}")
        known = mode or infer_mode(metric)
        self.metric = metric
        self.mode, self._is_a_guess = known or "min", known is None
        self.min_delta = min_delta
        self.best: float | None = None

    def beaten_by(self, metrics: Mapping[str, float]) -> bool:
        """Take note of a validation's scores, and return whether they are a new best."""
        if self.metric not in metrics:
            raise ValueError(f"validation gives no {self.metric!r}; choose from {list(metrics)}")
        score, sign = metrics[self.metric], 1 if self.mode == "max" else -1
        better = self.best is None or sign * (score - self.best) > self.min_delta
        if better := better and math.isfinite(score):
            self.best = score
        return better

    def check(self, event: RunStarted, ctx: Context, plugin: Plugin) -> None:
        if not event.validates:
            raise ValueError(
                f"{plugin.name} follows the validation metric {self.metric!r}, and this run has "
                "no validation; pass fit(train, validation=...)"
            )
        if self._is_a_guess and not ctx.rank:
            ctx.log.warning(
                f"{plugin.name} cannot tell from its name whether {self.metric!r} is better high "
                'or low, and takes lower to be better. Say which, with mode="max" or mode="min"'
            )


class Watcher(Plugin):
    """Counts the validations since a metric's best."""

    def __init__(self, metric: str, mode: Mode, min_delta: float) -> None:
        self._record = Record(metric, mode, min_delta)
        self.waited = 0

    @property
    def best(self) -> float | None:
        return self._record.best

    @asynccontextmanager
    async def lifespan(self, ctx: Context) -> AsyncIterator[None]:
        self._record.best, self.waited = None, 0
        yield

    @hook(RunStarted)
    def check(self, event: RunStarted, ctx: Context) -> None:
        self._record.check(event, ctx, self)

    def note(self, metrics: Mapping[str, float]) -> None:
        self.waited = 0 if self._record.beaten_by(metrics) else self.waited + 1

    def state_dict(self) -> dict[str, Any]:
        return {"metric": self._record.metric, "best": self.best, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["metric"] == self._record.metric:
            self._record.best, self.waited = state["best"], state["waited"]
