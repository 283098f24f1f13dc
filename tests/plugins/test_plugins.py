import asyncio
import json
import math
import random
import signal
from contextlib import asynccontextmanager
from importlib.metadata import entry_points

import pytest
import torch
from helpers import Boom, scalar_recipe, server, stop_at, values
from prometheus_client import CollectorRegistry
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import asynctrain_plugins
from asynctrain import (
    Orchestrator,
    Plugin,
    PostUpdate,
    RunEnded,
    StateError,
    Validation,
    hook,
    observer,
)
from asynctrain.testing import Fail, Recorder, check_plugin
from asynctrain_plugins import (
    Checkpointer,
    EarlyStopping,
    GradientAveraging,
    KeepState,
    MetricsLog,
    ParameterAveraging,
    Progress,
    Prometheus,
    ReduceOnPlateau,
    Sharding,
    StopOnSignal,
    TensorBoard,
    Timeline,
    WeightAverage,
)

BUNDLED = {
    "Checkpointer": lambda folder: Checkpointer(folder, every=3, best="loss"),
    "EarlyStopping": lambda folder: EarlyStopping("loss", mode="max", patience=4),
    "GradientAveraging": lambda folder: GradientAveraging(),
    "KeepState": lambda folder: KeepState(generator=random.Random(0)),
    "MetricsLog": lambda folder: MetricsLog(folder / "log.jsonl"),
    "ParameterAveraging": lambda folder: ParameterAveraging(every=3),
    "ParameterServerHook": lambda folder: server(every=3),
    "Progress": lambda folder: Progress(),
    "Prometheus": lambda folder: Prometheus(registry=CollectorRegistry()),
    "ReduceOnPlateau": lambda folder: ReduceOnPlateau("loss", mode="max", patience=1, factor=0.5),
    "Sharding": lambda folder: Sharding(blocks=nn.Linear),
    "StopOnSignal": lambda folder: StopOnSignal(),
    "TensorBoard": lambda folder: TensorBoard(folder),
    "Timeline": lambda folder: Timeline(folder / "trace.json"),
    "WeightAverage": lambda folder: WeightAverage(0.9),
}


@pytest.mark.parametrize("name", BUNDLED)
async def test_every_bundled_plugin_keeps_the_contract(name):
    replicas = 2 if name.startswith(("Parameter", "Gradient")) else 1
    await check_plugin(
        BUNDLED[name], replicas=replicas, compare_state=name not in ("MetricsLog", "Prometheus")
    )


def test_every_bundled_plugin_has_an_entry_point_and_is_checked():
    published = {point.load().__name__ for point in entry_points(group="asynctrain.plugins")}
    exported = [getattr(asynctrain_plugins, name) for name in asynctrain_plugins.__all__]
    assert (
        published
        == {*BUNDLED, "MLflow", "WandB"}
        == {c.__name__ for c in exported if issubclass(c, Plugin)}
    )


class Forgetful(Plugin):
    calls = 0

    @hook(PostUpdate)
    def decay(self, event, ctx):
        self.calls += 1
        ctx.set_learning_rate(0.01 / self.calls)


class Leaky(Plugin):
    @asynccontextmanager
    async def lifespan(self, ctx):
        Leaky.tasks.append(asyncio.create_task(asyncio.Event().wait(), name="forgotten"))
        yield


@pytest.mark.parametrize(
    ("make", "fault"),
    [
        (Forgetful, "the weights differed"),
        (Leaky, "left behind: task forgotten"),
        (lambda: observer(RunEnded)(lambda event, ctx: 1 / 0), "raised ZeroDivisionError"),
    ],
)
async def test_the_contract_check_can_fail(make, fault):
    Leaky.tasks = []
    with pytest.raises(AssertionError, match=fault):
        await check_plugin(lambda folder: make())
    for task in Leaky.tasks:
        task.cancel()
        await asyncio.wait([task])


def fit(*plugins, scores=None, steps=10, **options):
    if scores is not None:
        left = iter(scores)
        options["validation"] = Validation(
            values(1),
            every=1,
            background=False,
            score=lambda m, b: {"score": (s := next(left)), "auc": s},
        )
    return Orchestrator(scalar_recipe(), plugins=plugins).fit(values(1), max_steps=steps, **options)


@pytest.mark.parametrize(("metric", "best", "steps"), [("score", 0.5, 5), ("auc", 0.9, 4)])
async def test_early_stopping_counts_from_the_best_and_stays_stopped(metric, best, steps, tmp_path):
    stopper = EarlyStopping(metric, mode="min" if metric == "score" else None, patience=2)
    for scores in ([math.nan, 0.9, 0.5, math.nan, 0.7, 0.1], []):
        result = await fit(stopper, Checkpointer(tmp_path), scores=scores, resume_from=tmp_path)
        assert (result.reason, result.steps, stopper.best) == ("stopped", steps, best)
        assert result.message == f"{metric} has not improved on {best} in 2 validations"


async def test_a_metric_that_will_never_come_is_an_error(tmp_path):
    for plugin in (EarlyStopping("f1"), ReduceOnPlateau("f1"), Checkpointer(tmp_path, best="f1")):
        with pytest.raises(ValueError, match="no validation"):
            await fit(plugin)
        with pytest.raises(ValueError, match=r"no 'f1'; choose from \['score', 'auc'\]"):
            await fit(plugin, scores=[1] * 10)


async def test_reduce_on_plateau_follows_torch():
    scores, recorder = [5, 4, 4, 4, 3, 3, 3, 3, 3, 3, 3, 3], Recorder(PostUpdate)
    options = {"factor": 0.5, "patience": 1, "min_lr": 0.1}
    await fit(ReduceOnPlateau("score", mode="min", **options), recorder, scores=scores, steps=12)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler, expected = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, **options), []
    for score in scores:
        expected.append(optimizer.param_groups[0]["lr"])
        scheduler.step(score)
    assert [event.lr for event in recorder.events] == expected and expected[-1] == 0.1


def test_a_least_rate_that_is_no_number_is_refused():
    with pytest.raises(TypeError, match="got '1e-6'"):
        ReduceOnPlateau(min_lr="1e-6")


async def test_the_result_and_the_last_score_are_of_the_weight_average():
    result = await fit(WeightAverage(0.5), steps=3, validation=Validation(values(1), every=3))
    assert result.model.w.item() == result.metrics["loss"] == -2.25


async def test_the_logs_lose_nothing_and_repeat_nothing_after_a_crash(tmp_path):
    path = tmp_path / "logs" / "run.jsonl"

    def part(*more):
        plugins = Checkpointer(tmp_path, every=2000), MetricsLog(path), TensorBoard(tmp_path / "tb")
        return Orchestrator(scalar_recipe(), plugins=[*plugins, *more]).fit(
            values(*[1] * 4999, math.inf), Validation(values(1), every=2500), resume_from=tmp_path
        )

    with pytest.raises(Boom):
        await part(Fail(PostUpdate, Boom(), step=2700))
    with path.open("a") as file:
        file.write('{"event": "PostUp')
    await part()

    lines = [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]
    updates = [line for line in lines if line["event"] == "PostUpdate"]
    assert [line["step"] for line in updates] == list(range(1, 5001))
    assert (updates[1]["loss"], updates[-1]["loss"], updates[-1]["skipped"]) == (-1, None, True)
    scored = [line["metrics"] for line in lines if line["event"] == "ValidationEnded"]
    assert scored == [{"loss": -2500}, {"loss": -4999}]

    board = EventAccumulator(str(tmp_path / "tb"), {"scalars": 0}).Reload()
    points = [(point.step, point.value) for point in board.Scalars("train/loss")]
    assert points == [(step, 1 - step) for step in range(1, 5000)]
    assert [point.value for point in board.Scalars("validation/loss")] == [-2500, -4999]


async def test_a_metrics_log_never_cuts_a_file_that_is_not_its_own(tmp_path):
    other = tmp_path / "other.jsonl"
    other.write_text(text := "somebody's notes\n" * 500)
    await fit(Checkpointer(tmp_path), MetricsLog(tmp_path / "run.jsonl"), stop_at(2))
    await fit(MetricsLog(other), resume_from=tmp_path)
    assert other.read_text().startswith(text)


async def test_a_signal_stops_every_run_that_asked_and_the_next_goes_to_the_host(orchestrate):
    heard = []
    previous = signal.signal(signal.SIGTERM, own := lambda number, frame: heard.append(number))
    try:
        async with (
            orchestrate(plugins=[StopOnSignal()]).open_run(values(1), paused=True) as one,
            Orchestrator(scalar_recipe(), plugins=[StopOnSignal]).open_run(
                values(1), paused=True
            ) as two,
        ):
            signal.raise_signal(signal.SIGTERM)
            assert not heard
            signal.raise_signal(signal.SIGTERM)
            assert [(await run.wait()).message for run in (one, two)] == ["received SIGTERM"] * 2
        assert heard == [signal.SIGTERM] and signal.getsignal(signal.SIGTERM) is own
    finally:
        signal.signal(signal.SIGTERM, previous)


async def test_stop_on_signal_says_why_it_cannot_work_off_the_main_thread():
    with pytest.raises(StateError, match="main thread"):
        await asyncio.to_thread(asyncio.run, fit(StopOnSignal()))


@pytest.mark.parametrize(
    ("best", "metrics"),
    [
        (0.9, ["val/acc", "BinaryAccuracy", "MulticlassF1Score", "mAP", "mIoU", "dice", "r2"]),
        (0.1, ["loss", "dice_loss", "DiceLoss", "mape", "recall_error", "perplexity"]),
    ],
)
def test_the_mode_is_guessed_from_the_words_of_a_name(best, metrics):
    for metric in metrics:
        stopping = EarlyStopping(metric)
        for score in (0.1, 0.9):
            stopping.note({metric: score})
        assert stopping.best == best, metric


async def test_check_plugin_says_how_to_make_the_plugin():
    with pytest.raises(TypeError, match="lambda folder: MyPlugin"):
        await check_plugin(lambda: WeightAverage())
