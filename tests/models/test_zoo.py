"""Looking changes nothing: each awkward model, with each feature that copies or inspects it.

The oracle is a hand-written loop. It never copies a model: to score one, it trains another.
"""

import asyncio
import functools

import pytest
import torch
from helpers import assert_same, messages, server, stop_at, turns
from zoo import ZOO

from asynctrain import (
    Latch,
    Orchestrator,
    PostUpdate,
    Trainer,
    Validation,
    hook,
    list_checkpoints,
    load_checkpoint,
)
from asynctrain.testing import Gate, tiny_data
from asynctrain_plugins import Checkpointer, GradientAveraging, ParameterAveraging, WeightAverage

DATA = tiny_data(6)
HELD_OUT = [(x + 3, y) for x, y in tiny_data(2, seed=1)]
X = HELD_OUT[0][0]


@pytest.fixture(scope="module", autouse=True)
def _import_the_libraries():
    ZOO["peft LoRA"].model()


@pytest.fixture(params=ZOO)
def specimen(request):
    return ZOO[request.param]


def built(specimen):
    torch.manual_seed(0)
    return specimen.model()


def by_hand(specimen, steps=6, after=lambda model: None):
    with torch.random.fork_rng([]):
        model = built(specimen)
        optimizer = specimen.recipe().optimizer(model)
        for batch in DATA[:steps]:
            optimizer.zero_grad()
            specimen.loss(model, batch).backward()
            optimizer.step()
            if specimen.after_each_step:
                specimen.after_each_step(model)
            after(model)
    return model


@torch.no_grad()
def score(specimen, model):
    model.eval()
    return sum(specimen.loss(model, batch).item() for batch in HELD_OUT) / len(HELD_OUT)


@torch.no_grad()
def output(model):
    model.eval()
    return model(X)


def hooks_of(specimen):
    after = specimen.after_each_step
    return [hook(PostUpdate)(lambda event, ctx: after(ctx.model))] if after else []


def orchestrator(specimen, *plugins, model=None, **options):
    recipe = specimen.recipe(model=model or specimen.model)
    options = {"seed": 0, "threads": torch.get_num_threads()} | options
    return Orchestrator(recipe, plugins=[*hooks_of(specimen), *plugins], **options)


def assert_alike(model, expected):
    """The same state dict, modes and flags, and the same output, which shows any other state."""
    assert_same(model, expected)
    for one, other in zip(model.modules(), expected.modules(), strict=True):
        assert one.training == other.training
    for one, other in zip(model.parameters(), expected.parameters(), strict=True):
        assert one.requires_grad == other.requires_grad
    assert torch.equal(output(model), output(expected))


def assert_warned_of_no_copy(logs, is_expected):
    found = ["no independent copy" in message for message in messages(logs)]
    assert found == [True] * is_expected, messages(logs)


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.sampled(3)
async def test_validation(specimen, background, logs):
    validation = Validation(HELD_OUT, every=2, background=background)
    result = await orchestrator(specimen).fit(DATA, validation)
    assert_alike(result.model, by_hand(specimen))
    assert [(event.step, event.metrics["loss"]) for event in result.history] == [
        (step, score(specimen, by_hand(specimen, step))) for step in (2, 4, 6)
    ]
    assert_warned_of_no_copy(logs, background and "copies" in specimen.lacks)


@pytest.mark.sampled(2)
async def test_evaluate(specimen, logs):
    model = by_hand(specimen, 3)
    scores = await orchestrator(specimen).evaluate(HELD_OUT, model=model)
    assert scores == {"loss": score(specimen, by_hand(specimen, 3))}
    assert_alike(model, by_hand(specimen, 3))
    assert_warned_of_no_copy(logs, "copies" in specimen.lacks)


async def looking_at_step_3(orchestrator, look):
    """The run's result, and what `look(run)` gave while the run waited for its fourth batch."""
    looked = Latch()

    async def batches():
        for index, batch in enumerate(DATA):
            if index == 3:
                await looked.wait()
            yield batch

    async with orchestrator().open_run(batches()) as run:
        await run.wait_for_step(3)
        seen = await look(run)
        looked.count_down()
        return await run.wait(), seen


async def test_predict(specimen, logs):
    make = functools.partial(orchestrator, specimen)
    result, answer = await looking_at_step_3(make, lambda run: run.predict(X))
    assert answer.step == 3 and torch.equal(answer.output, output(by_hand(specimen, 3)))
    assert_alike(result.model, by_hand(specimen))
    assert_warned_of_no_copy(logs, "copies" in specimen.lacks)


async def test_snapshot(specimen):
    make = functools.partial(orchestrator, specimen)
    if "copies" in specimen.lacks:
        with pytest.raises(TypeError, match=r"a snapshot is a copy.*(lock|Closed.forward)"):
            await looking_at_step_3(make, lambda run: run.snapshot())
        return
    result, snapshot = await looking_at_step_3(make, lambda run: run.snapshot())
    expected = by_hand(specimen, 3)
    expected.eval()
    assert_alike(snapshot.model, expected)
    assert_alike(result.model, by_hand(specimen))


@pytest.mark.sampled(2)
async def test_a_trainers_copy(specimen):
    async with Trainer(specimen.recipe(), seed=0, plugins=hooks_of(specimen)) as trainer:
        for batch in DATA[:3]:
            await trainer.feed(batch)
        if "copies" in specimen.lacks:
            with pytest.raises(TypeError, match="get_model makes a copy"):
                await trainer.get_model()
            return
        copy = await trainer.get_model()
        await trainer.feed(DATA[3])
    assert_alike(copy, by_hand(specimen, 3))


@pytest.mark.sampled(2)
async def test_looking_while_the_parked_model_is_scored(specimen, tmp_path):
    gate = Gate()

    def held(model, batch):
        loss = specimen.loss(model, batch)
        gate.hold()
        return loss

    validation = Validation(HELD_OUT, every=3, background=False)
    recipe = specimen.recipe(validation_loss=held)
    hooks = hooks_of(specimen)
    async with Orchestrator(recipe, seed=0, plugins=hooks).open_run(DATA, validation) as run:
        await gate.reached()
        looking = asyncio.gather(run.predict(X), run.save(tmp_path))
        await (turns() if "copies" in specimen.lacks else looking)  # Without a copy, they wait.
        gate.open()
        answer, path = await looking
        assert_alike((await run.wait()).model, by_hand(specimen))
    assert torch.equal(answer.output, output(by_hand(specimen, 3)))
    if "resume" not in specimen.lacks:
        resumed = await orchestrator(specimen).fit(DATA, resume_from=path)
        assert_alike(resumed.model, by_hand(specimen))


SYNCS = {
    "gradients": GradientAveraging,
    "parameters": lambda: ParameterAveraging(every=2),
    "server": lambda: server(2),
}


@pytest.mark.parametrize("sync", SYNCS)
@pytest.mark.sampled(4)
async def test_two_replicas(specimen, sync):
    """Given the same batches, each has to do what one model does alone."""
    models = {}
    keep = hook(PostUpdate)(lambda event, ctx: models.update({event.replica: ctx.model}))
    twice = [batch for batch in DATA for _ in range(2)]
    fit = orchestrator(specimen, SYNCS[sync](), keep, replicas=2).fit(twice)
    if "replicas" in specimen.lacks:
        with pytest.raises((TypeError, ValueError), match=r"each replica needs a copy|is lazy"):
            await fit
        assert not models
        return
    await fit
    for replica in (0, 1):
        expected = by_hand(specimen)
        assert_same(models[replica], expected, tolerance=1e-5 * (sync == "server"))
        torch.testing.assert_close(output(models[replica]), output(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.sampled(2)
async def test_weight_average(specimen):
    averages, trained = {}, set()

    def average(model):
        trained.update(name for name, p in model.named_parameters() if p.grad is not None)
        saved = model.state_dict()
        buffers = {n: b for n, b in model.named_buffers() if n in saved and b.is_floating_point()}
        for name, tensor in (dict(model.named_parameters()) | buffers).items():
            averages.setdefault(name, tensor.detach().clone()).lerp_(tensor.detach(), 0.5)
        trained.update(buffers)

    expected = by_hand(specimen, after=average)
    tensors = dict(expected.named_parameters()) | dict(expected.named_buffers())
    for name in trained:
        tensors[name].detach().copy_(averages[name])
    result = await orchestrator(specimen, WeightAverage(0.5)).fit(DATA, HELD_OUT)
    assert_same(result.model, expected)
    assert result.metrics == {"loss": score(specimen, expected)}


@pytest.mark.sampled(4)
async def test_resume_and_the_best_weights(specimen, tmp_path):
    def fit(*more):
        saver = Checkpointer(tmp_path, every=1, best="loss")
        validation = Validation(HELD_OUT, every=2)
        return orchestrator(specimen, saver, *more).fit(DATA, validation, resume_from=tmp_path)

    await fit(stop_at(3))
    result = await fit()
    if "resume" in specimen.lacks:
        assert result.steps == 6
        return
    assert_alike(result.model, by_hand(specimen))
    scores = {step: score(specimen, by_hand(specimen, step)) for step in (2, 4, 6)}
    assert {event.step: event.metrics["loss"] for event in result.history} == scores
    found = await asyncio.to_thread(list_checkpoints, tmp_path)
    (best,) = (each for each in found if not each.resumable)
    await asyncio.to_thread(load_checkpoint, best, model := specimen.model())
    assert best.step == min(scores, key=scores.get)
    assert_same(model, by_hand(specimen, best.step))


async def check_isolation(specimen, as_a_module):
    with torch.random.fork_rng([]):
        given = built(specimen) if as_a_module else None
    make = functools.partial(orchestrator, specimen, model=given, isolation="process")
    if as_a_module and "pickling" in specimen.lacks:
        with pytest.raises(TypeError, match="the recipe's model cannot be copied between"):
            await make().fit(DATA)
        return

    async def look(run):
        can_cross = not {"copies", "pickling"} & specimen.lacks
        return await run.predict(X), await run.snapshot() if can_cross else None

    result, (answer, snapshot) = await looking_at_step_3(make, look)
    assert_same(result.model, by_hand(specimen))
    assert torch.equal(answer.output, output(by_hand(specimen, 3)))
    if snapshot is not None and "resume" not in specimen.lacks:
        assert torch.equal(output(snapshot.model), answer.output)


@pytest.mark.parametrize("name", ["gradient hooks", "spectral norm", "keeps a view"])
async def test_isolation_sample(name):
    await check_isolation(ZOO[name], as_a_module=True)


@pytest.mark.slow
@pytest.mark.parametrize("as_a_module", [False, True])
async def test_isolation(specimen, as_a_module):
    await check_isolation(specimen, as_a_module and specimen is not ZOO["lazy"])
