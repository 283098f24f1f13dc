"""Recipe(update=), named optimizers and closures, with one replica."""

import asyncio
import io
import json
import math
import threading

import pytest
import torch
import torch.nn.functional as F
from algorithms import (
    ALGORITHMS,
    Gan,
    adam,
    by_hand,
    critic_loss,
    gan,
    generator_loss,
    lbfgs,
    mlp,
    regression,
    rows,
    sac,
    sam,
    squared_error,
)
from helpers import (
    Boom,
    assert_same,
    checkpoints_in,
    forever,
    messages,
    notes,
    scalar_recipe,
    values,
    weights,
)
from torch import nn
from torch.optim import SGD
from torch.utils.checkpoint import checkpoint
from torchmetrics import MeanAbsoluteError

from asynctrain import (
    CheckpointError,
    EpochEnded,
    GradientsReady,
    Latch,
    Loss,
    NonFiniteError,
    Orchestrator,
    PostUpdate,
    PreUpdate,
    Recipe,
    StateError,
    Trainer,
    Validation,
    hook,
    supervised,
)
from asynctrain.testing import Recorder
from asynctrain_plugins import (
    Checkpointer,
    MetricsLog,
    ParameterAveraging,
    Progress,
    ReduceOnPlateau,
    WeightAverage,
)

DATA = rows(*[6] * 11)


async def fit(recipe, data=DATA, *plugins, **options):
    return await Orchestrator(recipe, plugins=plugins, seed=0).fit(data, **options)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))


def both(model, batch):
    """Its gradients are the batch's mean for `a`, and twice that for `b`."""
    return Loss((model.a + 2 * model.b + 1) * batch.mean(), len(batch), {"mean": batch.mean()})


def pair(update=None, **changes):
    optimizers = {"a": lambda m: SGD([m.a], 1.0), "b": lambda m: SGD([m.b], 0.5)}
    fields = {"model": Pair, "optimizer": optimizers, "loss": both, "update": update}
    return Recipe(**fields | changes)


def in_turn(update):
    update.minimize(both, "a")
    update.minimize(both, "b")


def state_of(model):
    return model.a.item(), model.b.item()


@pytest.mark.parametrize("name", ALGORITHMS)
async def test_it_has_the_bits_of_a_loop_by_hand_in_a_run_and_in_a_trainer(name):
    recipe, one_step = ALGORITHMS[name]()
    expected, generator = by_hand(recipe, one_step, DATA), torch.get_rng_state()
    result = await fit(recipe)
    assert_same(result.model, expected)
    assert (result.steps, result.samples) == (11, 66)
    async with Trainer(recipe, seed=0) as trainer:
        for batch in DATA:
            await trainer.feed(batch)
        assert_same(await trainer.get_model(), expected)
    assert torch.equal(generator, torch.get_rng_state())


@pytest.mark.parametrize("name", ["GAN", "SAC", "L-BFGS"])
async def test_it_resumes_exactly_from_any_step(name, tmp_path):
    recipe = ALGORITHMS[name]()[0]
    unbroken = await fit(recipe, DATA, Checkpointer(tmp_path, every=1, keep=99))
    saved = await checkpoints_in(tmp_path)
    assert len(saved) >= 11
    for each in saved:
        assert_same((await fit(recipe, resume_from=each.path)).model, unbroken.model)


async def test_looking_and_isolation_change_nothing(orchestrate):
    recipe, one_step = sac(loss=squared_error)
    validation = Validation(DATA[:2], every=3)
    async with orchestrate(recipe, seed=0).open_run(DATA, validation, paused=True) as run:
        snapshot = await run.snapshot()
        as_taken = weights(snapshot.model)
        await run.resume()
        result = await run.wait()
    assert_same(result.model, by_hand(recipe, one_step, DATA))
    assert_same(snapshot.model, as_taken)
    assert not torch.equal(snapshot.model.target[0].weight, result.model.target[0].weight)


async def test_a_checkpoint_of_other_optimizers_is_refused(tmp_path):
    await fit(pair(in_turn), values(1), Checkpointer(tmp_path))
    one = pair(optimizer=lambda model: SGD(model.parameters(), 1.0))
    with pytest.raises(CheckpointError, match=r"optimizers \['a', 'b'\], not one optimizer"):
        await fit(one, values(1), resume_from=tmp_path)
    other = pair(optimizer={"a": lambda m: SGD([m.a]), "b": lambda m: torch.optim.Adam([m.b])})
    with pytest.raises(CheckpointError, match="for 'b', its optimizer is SGD, not Adam"):
        await fit(other, values(1), resume_from=tmp_path)


async def test_without_a_name_one_backward_pass_serves_every_optimizer():
    events = Recorder(GradientsReady)
    assert state_of((await fit(pair(), values(3), events)).model) == (-3, -3)
    assert [event.optimizer for event in events.events] == ["a", "b"]


async def test_gradients_are_the_named_optimizers_alone_and_stay_until_its_next_backward():
    seen = []

    def update(update):
        def look():
            seen.append([p.grad is not None and p.grad.item() for p in update.model.parameters()])

        look()
        update.backward(both, "a")
        update.backward(both, "a", [torch.tensor([10.0, 30.0]), torch.tensor([50.0])])
        look()
        update.minimize(both, "b")
        update.apply("a")
        look()

    await fit(pair(update), values(1, 2))
    assert seen == [[False, False], [31, False], [31, 2], [31, 2], [32, 2], [32, 4]]


@pytest.mark.parametrize("use_reentrant", [True, False])
async def test_a_named_optimizer_gets_its_gradients_from_inside_a_checkpoint(use_reentrant):
    def loss(model, batch):
        fake = model.fake(batch)
        return checkpoint(model.critic, fake, use_reentrant=use_reentrant).mean()

    recipe, one_step = gan(loss, every=99)
    model = (await fit(recipe)).model
    assert_same(model, by_hand(recipe, one_step, DATA))


async def test_the_report_of_an_update_and_of_an_epoch():
    outcomes = []

    def update(update):
        if update.step == 2:
            outcomes.append(update.minimize(both, "b", values(8)))
            outcomes.append(update.minimize(both, "a"))
        if update.step < 3:
            outcomes.append(update.minimize(both, "b", [torch.tensor([0.0, 0.0, 0.0])]))

    events = Recorder(PostUpdate, EpochEnded)
    await fit(pair(update), values(1, 2, 3), events)
    first, second, third, epoch = events.events
    assert (first.loss, first.weight, first.lr) == (0, 3, 0.5)
    assert first.metrics == {"b/loss": 0, "b/mean": 0}
    assert (second.loss, second.weight, second.lr, second.skipped) == (-30, 1, 1.0, False)
    assert second.metrics == {"a/loss": -30, "a/mean": 2, "b/loss": 2, "b/mean": 2}
    assert (third.weight, third.metrics, third.skipped) == (0, {}, False)
    assert epoch.metrics == {
        "loss": -30,
        "a/loss": -30,
        "a/mean": 2,
        "b/loss": 8 / 7,
        "b/mean": 8 / 7,
    }
    assert (outcomes[1].loss, outcomes[1].metrics, outcomes[1].skipped) == (8, {"mean": 8}, False)


async def test_a_metric_object_scores_an_optimizers_whole_epoch():
    loss = supervised(F.mse_loss, metrics={"mae": MeanAbsoluteError()})
    recipe = regression(
        optimizer={"all": lambda model: SGD(model.parameters(), 0.0)},
        update=lambda update: update.minimize(loss, "all"),
    )
    data, events = rows(2, 7), Recorder(EpochEnded)
    model = (await fit(recipe, data, events)).model
    x, y = map(torch.cat, zip(*data, strict=True))
    assert events.events[0].metrics["all/mae"] == pytest.approx(F.l1_loss(model(x), y).item())


async def test_a_step_that_is_not_finite_is_skipped_alone(logs):
    def update(update):
        assert not update.minimize(both, "a").skipped
        assert update.minimize(both, "b", values(math.nan)).skipped

    events = Recorder(PostUpdate)
    assert state_of((await fit(pair(update), values(1, 2), events)).model) == (-3, 0)
    assert all(event.skipped for event in events.events)
    assert [entry["optimizer"] for entry in logs if entry["log_level"] == "warning"] == ["b"]
    with pytest.raises(NonFiniteError, match="of the optimizer 'b' were not finite in 50"):
        await fit(pair(update), values(*[1] * 60))


async def test_a_skip_puts_back_only_the_buffers_that_moved_since_the_last_step():
    def update(update):
        update.minimize(generator_loss, "generator")
        spoiled = [tuple(field * math.nan for field in update.batches[0])]
        update.model.generator(spoiled[0][1])
        assert update.minimize(critic_loss, "critic", spoiled).skipped

    norm = (await fit(gan(update=update)[0], DATA[:3])).model.generator[1]
    assert norm.num_batches_tracked == 3 and norm.running_mean.isfinite().all()


async def test_a_hook_skips_the_whole_function_or_one_step():
    calls = []

    @hook(PreUpdate, GradientsReady)
    def skip(event, ctx):
        if (event.step, getattr(event, "optimizer", None)) in [(1, None), (2, "a")]:
            ctx.skip_update()

    recipe = pair(lambda update: calls.append(update.step) or in_turn(update))
    result = await fit(recipe, values(1, 2), skip)
    assert state_of(result.model) == (0, -2) and calls == [2] and result.samples == 1


async def test_each_optimizer_has_a_loss_scale_of_its_own():
    def loss(size):
        return lambda model, batch: ((model.a + model.b).half() * size).float()

    skips = []

    def update(update):
        skips.append([update.minimize(loss(n), name).skipped for name, n in [("a", 8), ("b", 0.5)]])

    result = await fit(pair(update, autocast=torch.float16), values(*[1] * 6))
    assert skips == [[True, True]] + [[True, False]] * 3 + [[False, False]] * 2
    assert state_of(result.model) == (-16, -1.25)


async def test_rates_are_set_for_one_optimizer_or_for_all_in_their_ratio(orchestrate, tmp_path):
    async with orchestrate(pair(in_turn)).open_run(values(1), paused=True) as run:
        await run.set_learning_rate(2.0, optimizer="b")
        await run.set_learning_rate(0.25)
        with pytest.raises(ValueError, match=r"'c'\. Give optimizer='a' or optimizer='b'"):
            await run.set_learning_rate(1.0, optimizer="c")
        await run.save(tmp_path)
        await run.resume()
        assert state_of((await run.wait()).model) == (-0.25, -1)
    assert state_of((await fit(pair(in_turn), values(1), resume_from=tmp_path)).model) == (
        -0.25,
        -1,
    )


@pytest.mark.parametrize(("name", "expected"), [("b", [1, 0.25]), (None, [0.5, 0.25])])
async def test_reduce_on_plateau_takes_an_optimizer(name, expected):
    rates, look = [], hook(PreUpdate)(lambda event, ctx: rates.append(ctx.learning_rates))
    validation = Validation(values(0), every=1, background=False)
    plateau = ReduceOnPlateau(factor=0.5, patience=0, optimizer=name)
    await fit(pair(in_turn), values(1, 1, 1), plateau, look, validation=validation)
    assert rates[2] == dict(zip("ab", expected, strict=True))
    with pytest.raises(ValueError, match=r"Choose from \['a', 'b'\]"):
        await fit(pair(), values(1), ReduceOnPlateau(optimizer="c"), validation=validation)


async def test_the_loggers_and_the_average_follow_named_optimizers(tmp_path):
    screen, log = io.StringIO(), tmp_path / "log.jsonl"
    plugins = Progress(file=screen), MetricsLog(log), WeightAverage(0.5)
    assert state_of((await fit(pair(in_turn), values(2, 4), *plugins)).model) == (-4, -4)
    assert "a/loss" in screen.getvalue() and "b/loss" in screen.getvalue()
    assert json.loads(log.read_text().splitlines()[0])["metrics"]["b/loss"] == -2


@pytest.mark.both_loops
async def test_an_async_hook_is_awaited_from_inside_the_function():
    order = []

    def update(update):
        update.minimize(both, "a")
        order.append(threading.current_thread())
        update.minimize(both, "b")

    @hook(GradientsReady)
    async def double(event, ctx):
        (parameter,) = ctx.optimizer.param_groups[0]["params"]
        assert ctx.optimizer is ctx.optimizers[event.optimizer]
        await ctx.run_sync(parameter.grad.mul_, 2)
        order.append((event.optimizer, await ctx.run_sync(threading.current_thread)))

    assert state_of((await fit(pair(update), values(1), double)).model) == (-2, -2)
    assert order == [("a", order[1]), order[1], ("b", order[1])]


async def test_a_hook_that_waits_does_not_hold_the_generator():
    recipe, one_step = gan()
    neighbour = gan(every=1)

    @hook(GradientsReady)
    async def train_another(event, ctx):
        torch.rand(1)
        if event.step == 5:
            assert_same((await fit(neighbour[0])).model, by_hand(*neighbour, DATA))

    assert_same((await fit(recipe, DATA, train_another)).model, by_hand(recipe, one_step, DATA))


@pytest.mark.parametrize("cancellations", [1, 2])
async def test_cancelling_unwinds_the_function_and_hides_its_half_update(cancellations, tmp_path):
    waiting, unwound, runs = Latch(), [], []

    def update(update):
        try:
            in_turn(update)
        except Exception:
            unwound.append("caught")
        finally:
            unwound.append(update.step)

    @hook(GradientsReady)
    async def stall(event, ctx):
        if (event.step, event.optimizer) == (2, "b"):
            waiting.count_down()
            await forever()

    async def own():
        plugins = [stall, Checkpointer(tmp_path, every=1)]
        async with Orchestrator(pair(update), plugins=plugins, grace=0.05).open_run(
            values(1, 1)
        ) as run:
            runs.append(run)
            await run.wait()

    task = asyncio.create_task(own())
    await waiting.wait()
    for _ in range(cancellations):
        task.cancel()
        await asyncio.sleep(0)
    with pytest.raises(asyncio.CancelledError):
        await task
    assert unwound == [1, 2] and {each.step for each in await checkpoints_in(tmp_path)} == {1}
    with pytest.raises(StateError, match="update 2 was broken off half-way"):
        await runs[0].snapshot()


async def test_a_failure_after_one_step_is_in_no_checkpoint_and_no_copy(tmp_path):
    def update(update):
        update.minimize(both, "a")
        if update.step == 2:
            raise Boom
        update.minimize(both, "b")

    with pytest.raises(Boom) as caught:
        await fit(pair(update), values(1, 1), Checkpointer(tmp_path, every=1))
    assert "the update function (replica 0, step 2)" in notes(caught)
    assert [each.step for each in await checkpoints_in(tmp_path)] == [1]
    async with Trainer(pair(update)) as trainer:
        trainer.set_exception_handler(lambda trainer, error: None)
        await trainer.feed(*values(1))
        with pytest.raises(Boom):
            await trainer.feed(*values(1))
        assert not trainer.is_running
        with pytest.raises(StateError, match="broken off half-way"):
            await trainer.get_model()


async def test_a_trainer_outlives_a_failure_unless_weights_were_moved_by_hand():
    calls = []

    def fail_the_second(module, arguments):
        calls.append(None)
        if len(calls) == 4:
            raise Boom

    recipe = sam()[0]
    model = recipe.model()
    model.register_forward_pre_hook(fail_the_second)
    async with Trainer(regression(model=model, update=recipe.update)) as trainer:
        trainer.set_exception_handler(lambda trainer, error: None)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            await trainer.feed(DATA[0][::-1])
        assert (await trainer.feed(DATA[0])).step == 1
        calls[:] = [None] * 2
        with pytest.raises(Boom):
            await trainer.feed(DATA[0])
        assert not trainer.is_running


async def test_the_function_may_catch_its_losss_error_but_not_a_hooks():
    def fussy(model, batch):
        if batch.item() < 0:
            raise Boom
        return both(model, batch)

    def update(update):
        update.backward(both, "a")
        with pytest.raises(Boom):
            update.backward(fussy, "a", values(5, -1))
        try:
            update.apply("a")
        except Boom:
            return

    assert state_of((await fit(pair(update), values(1))).model) == (-1, 0)

    @hook(GradientsReady)
    def refuse(event, ctx):
        raise Boom

    with pytest.raises(Boom) as caught:
        await fit(pair(update), values(1), refuse)
    assert "refuse on GradientsReady" in notes(caught)


async def test_a_closures_evaluation_that_is_not_finite_undoes_the_whole_step():
    recipe, one_step = lbfgs()
    evaluations = []

    @hook(GradientsReady)
    def spoil(event, ctx):
        evaluations.append(event.step)
        if evaluations.count(2) == 3 and event.step == 2:
            ctx.model[0].bias.grad[0] = math.inf

    events = Recorder(PostUpdate)
    result = await fit(recipe, DATA[:3], spoil, events)
    assert [event.skipped for event in events.events] == [False, True, False]
    assert_same(result.model, by_hand(recipe, one_step, DATA[:3:2]))
    first = squared_error(by_hand(recipe, one_step, []), DATA[0]).item()
    assert (events.events[0].loss, events.events[0].weight) == (first, 6)


async def test_optimizers_that_share_a_parameter_take_turns():
    shared = {"a": lambda m: SGD([m.a], 1.0), "b": lambda m: SGD([m.a, m.b], 1.0)}
    assert state_of((await fit(pair(in_turn, optimizer=shared), values(1))).model) == (-2, -2)

    def interleaved(update):
        update.backward(both, "a")
        update.backward(both, "b")

    with pytest.raises(StateError, match=r"hold the same parameter.*update.apply\('a'\) first"):
        await fit(pair(interleaved, optimizer=shared), values(1))


async def test_a_loss_that_misses_its_optimizer_is_warned_of(logs):
    await fit(gan(update=lambda update: update.minimize(critic_loss, "generator"))[0])
    (warning,) = messages(logs)
    assert "no gradient to any parameter of the optimizer 'generator'" in warning


async def wait_a_little():
    await asyncio.sleep(0)


def yielding(update):
    yield


@pytest.mark.parametrize(
    ("update", "error", "fix"),
    [
        (lambda u: u.minimize(both, "c"), ValueError, "Give optimizer='a' or optimizer='b'"),
        (lambda u: u.apply(u.optimizers["a"]), ValueError, "whose name is an object of type SGD"),
        (lambda u: u.apply("a"), StateError, r"Call update.backward\(loss, optimizer='a'\) before"),
        (lambda u: (u.minimize(both), u.apply()), StateError, "no gradients to apply"),
        (lambda u: u.backward(both, "b"), StateError, r"not applied. Call update.apply\('b'\)"),
        (lambda u: u.backward(u.model.a * 2), TypeError, r"must be a function \(model, batch\)"),
        (lambda u: u.backward(both, batches=u.batches[0]), TypeError, r"batches=\[batch\]"),
        (lambda u: u.backward(lambda m, b: u.apply()), StateError, "not by a loss or a hook"),
        (lambda u: wait_a_little(), TypeError, "returned a coroutine, and so has done nothing"),
        (yielding, TypeError, "without async or yield"),
    ],
)
async def test_a_wrong_call_is_shown_the_right_one(update, error, fix):
    with pytest.raises(error, match=fix):
        await fit(pair(update), values(1))


async def test_an_update_cannot_be_kept_and_a_closure_needs_minimize():
    kept = []
    await fit(pair(kept.append), values(1))
    with pytest.raises(StateError, match="not after it has returned"):
        kept[0].minimize(both)
    recipe = lbfgs(update=lambda update: (update.backward(squared_error), update.apply()))[0]
    with pytest.raises(StateError, match=r"LBFGS .* one update.minimize\(loss\) of its own"):
        await fit(recipe)


async def asynchronous(update):
    pass


@pytest.mark.parametrize(
    ("make", "error", "fix"),
    [
        (lambda: pair(asynchronous), TypeError, "cannot be `async def`. Write `def update"),
        (lambda: pair(both), TypeError, "with one argument"),
        (lambda: pair(loss=None), TypeError, "needs loss=.* or else update="),
        (lambda: pair(optimizer={}), ValueError, "give each optimizer a name"),
        (lambda: pair(optimizer=[SGD, SGD]), TypeError, 'For several, write optimizer={"critic"'),
        (lambda: pair(optimizer={"a": SGD}), TypeError, "must be a function of the model"),
        (lambda: pair(clip_norm={"c": 1}), ValueError, r"clip_norm names 'c'.* are \['a', 'b'\]"),
        (lambda: pair(clip_norm={"a": 0}), ValueError, "clip_norm must be a finite number"),
        (lambda: scalar_recipe(scheduler={"a": id}), ValueError, "scheduler names 'a'"),
    ],
)
def test_a_wrong_recipe_is_shown_the_right_one(make, error, fix):
    with pytest.raises(error, match=fix):
        make()


async def test_validation_needs_a_loss_or_a_score():
    recipe = Recipe(model=Gan, optimizer=adam("critic"), update=lambda u: u.minimize(critic_loss))
    with pytest.raises(ValueError, match=r"Give Recipe\(loss=...\), or Validation"):
        await fit(recipe, validation=DATA)
    scored = await fit(recipe, validation=Validation(DATA, score=lambda model, batches: {"fid": 1}))
    assert scored.metrics == {"fid": 1}


async def test_the_function_is_under_autocast_only_in_its_losses():
    kinds = []

    def loss(model, batch):
        kinds.append((output := model(batch[0])).dtype)
        return output.float().mean()

    def update(update):
        kinds.append(update.model(update.batches[0][0]).dtype)
        update.minimize(loss)

    await fit(regression(model=lambda: mlp(4, 2), update=update, autocast=torch.bfloat16), DATA[:1])
    assert kinds == [torch.float32, torch.bfloat16]


skip_b = hook(GradientsReady)(lambda event, ctx: event.optimizer == "b" and ctx.skip_update())


async def test_an_update_in_which_one_optimizer_stepped_counts():
    result = await fit(pair(), values(2, 4), skip_b, WeightAverage(0.5))
    assert state_of(result.model) == (-4, 0)
    orchestrator = Orchestrator(pair(), replicas=2, plugins=[skip_b, ParameterAveraging()])
    assert state_of((await orchestrator.fit(values(2, 4))).model) == (-3, 0)
    halves = {"b": lambda m: SGD(m[0].parameters()), "a": lambda m: SGD(m[1:].parameters())}
    recipe = regression(model=lambda: mlp(4, 2, nn.BatchNorm1d(8)), optimizer=halves)
    assert (await fit(recipe, DATA, skip_b)).model[1].num_batches_tracked == len(DATA)


async def test_one_optimizers_clipping_leaves_a_shared_gradient_to_the_other():
    shared = {"a": lambda m: SGD([m.a], 0.0), "b": lambda m: SGD([m.a, m.b], 1.0)}
    recipe = pair(optimizer=shared, clip_norm={"a": 0.01})
    assert state_of((await fit(recipe, values(1))).model) == (-1, -2)


async def test_a_teardown_ends_a_function_that_loops():
    looping = Latch()

    def update(update):
        while True:
            update.minimize(both, "a", values(0))
            looping.count_down()

    task = asyncio.create_task(fit(pair(update), values(1)))
    await looping.wait()
    while task.cancel():
        await asyncio.sleep(0)
    assert task.cancelled()


async def test_state_keeps_its_flags_and_may_not_hold_the_models_tensors(tmp_path):
    def update(update):
        update.state.setdefault("own", torch.ones((), requires_grad=True)).backward()

    await fit(pair(update), values(1), Checkpointer(tmp_path / "one"))
    assert (await fit(pair(update), values(1), resume_from=tmp_path / "one", epochs=2)).steps == 2
    with pytest.raises(CheckpointError, match=r"holds the model's a, .* update\.model"):
        await fit(pair(lambda u: u.state.update(a=[u.model.a])), values(1), Checkpointer(tmp_path))
