"""Several runs in one process: one that waits holds up no other, and each keeps its bits."""

import asyncio
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import Augmented, assert_same, messages, names_in, plain_loop, scalar_recipe, server
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from asynctrain import Orchestrator, Trainer, Validation
from asynctrain.runtime import randomness
from asynctrain.runtime.randomness import RandomStream
from asynctrain.testing import Gate, Recorder, tiny_data, tiny_recipe
from asynctrain_plugins import Checkpointer, WeightAverage

DATA = tiny_data(6)
X = DATA[0][0]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(randomness, "_PATIENCE", 0.05)


class Recomputing(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def recomputing():
    return Recomputing(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 3))


class Waiting(Augmented):
    """It draws before it waits and afterwards."""

    def __init__(self, gate):
        super().__init__()
        self.gate = gate

    def __getitem__(self, index):
        noise = torch.randn(4)
        self.gate.hold()
        x, y = super().__getitem__(index)
        return x + noise, y


async def blocked_in(place, gate, seed):
    """A run that waits at `gate`. Returns its weights, and a prediction."""

    class Sampling(nn.Sequential):
        def forward(self, x):
            if place == "prediction" and not self.training:
                gate.hold()
            return super().forward(x) + torch.randn(3)

    def model():
        first = nn.Linear(4, 4)
        if place == "model function":
            gate.hold()
        return Sampling(first, nn.Linear(4, 3))

    source = DataLoader(Waiting(gate) if place == "dataset" else Augmented(), 8, shuffle=True)
    async with Orchestrator(tiny_recipe(model=model), seed=seed).open_run(
        source, paused=True
    ) as run:
        answer = await run.predict(X)
        await run.resume()
        return (await run.wait()).model, answer.output


@pytest.mark.parametrize("seeds", [(1, None), (1, 2), (None, 2)])
@pytest.mark.parametrize("place", ["dataset", "model function", "prediction"])
async def test_a_run_that_waits_holds_up_no_other(place, seeds, tmp_path, logs, monkeypatch):
    monkeypatch.setattr("asynctrain.models.building._IDLE", 0.01)
    theirs, ours = seeds
    neighbour, before = tiny_recipe(model=recomputing), torch.get_rng_state()
    with Gate() as gate:
        blocked = asyncio.create_task(blocked_in(place, gate, theirs))
        await gate.reached()
        assert theirs is None or torch.equal(torch.get_rng_state(), before)
        torch.manual_seed(2)
        result = await Orchestrator(neighbour, seed=ours).fit(DATA)
        assert_same(result.model, plain_loop(neighbour, DATA, 2))
        orchestrator = Orchestrator(tiny_recipe(), seed=ours, plugins=[Checkpointer(tmp_path)])
        async with orchestrator.open_run(DataLoader(Augmented(), 8), DATA, max_steps=10**9) as run:
            await run.wait_for_step(2)
            assert (await run.predict(X)).step >= 2
        assert f"step-{run.step:08d}" in names_in(tmp_path)[-1]
    model, answer = await blocked
    if theirs is not None:
        alone, expected = await blocked_in(place, gate, theirs)
        assert_same(model, alone)
        assert torch.equal(answer, expected)
    assert not messages(logs)


async def test_a_seeded_run_trains_on_while_its_validation_reads(logs):
    with Gate() as gate:
        validation = Validation(DataLoader(Waiting(gate), 8), every=3)
        async with Orchestrator(tiny_recipe(), seed=0).open_run(DATA, validation) as run:
            await gate.reached()
            await run.wait_for_step(6)
            gate.open()
            assert_same((await run.wait()).model, plain_loop(tiny_recipe(), DATA))
    assert not messages(logs)


@pytest.mark.parametrize("teacher_seed", [None, 1])
@pytest.mark.parametrize("is_training", [False, True])
async def test_a_seeded_students_loss_may_wait_for_a_teacher(is_training, teacher_seed, impatient):
    loop, plain = asyncio.get_running_loop(), tiny_recipe()
    teacher = Orchestrator(tiny_recipe(), seed=teacher_seed)
    async with teacher.open_run(DATA, max_steps=10**9, paused=not is_training) as run:

        def loss(model, batch):
            value = plain.loss(model, batch).value
            taught = asyncio.run_coroutine_threadsafe(run.predict(batch[0]), loop).result(30)
            return value + 0 * taught.output.sum()

        student = await Orchestrator(tiny_recipe(loss=loss), seed=0).fit(DATA)
    assert_same(student.model, plain_loop(plain, DATA))


def held_in_the_loss(gate, **changes):
    plain = tiny_recipe()
    return tiny_recipe(loss=lambda *args: (plain.loss(*args), gate.hold())[0], **changes)


@pytest.mark.parametrize("seed", [None, 2])
@pytest.mark.parametrize("needs", [{}, {"model": recomputing}, {"autocast": torch.bfloat16}])
async def test_a_stalled_pass_holds_up_no_other_run(needs, seed, impatient, logs):
    torch.manual_seed(2)
    with Gate() as gate:
        async with Orchestrator(held_in_the_loss(gate), seed=1).open_run(DATA) as stalled:
            await gate.reached()
            result = await Orchestrator(tiny_recipe(**needs), seed=seed).fit(DATA)
            gate.open()
            assert_same((await stalled.wait()).model, plain_loop(tiny_recipe(), DATA, 1))
    assert_same(result.model, plain_loop(tiny_recipe(**needs), DATA, 2))
    assert not messages(logs)


async def test_seeded_passes_under_autocast_take_turns_and_say_for_whom(impatient, logs):
    recipe = tiny_recipe(autocast=torch.bfloat16)
    with Gate() as gate:
        held = held_in_the_loss(gate, autocast=torch.bfloat16)
        async with Orchestrator(held, seed=1).open_run(DATA) as stalled:
            await gate.reached()
            async with Orchestrator(recipe, seed=2).open_run(DATA) as run:
                while not messages(logs):
                    await asyncio.sleep(0.01)
                name = next(entry["run"] for entry in logs if entry["event"] == "run started")
                assert run.step == 0 and f"replica 0 of run {name}" in messages(logs)[0]
                gate.open()
                first, second = await stalled.wait(), await run.wait()
    assert_same(first.model, plain_loop(recipe, DATA, 1))
    assert_same(second.model, plain_loop(recipe, DATA, 2))


async def test_a_prediction_that_samples_after_one_that_did_not_leaves_the_run_alone():
    class Optional(nn.Sequential):
        def forward(self, x, sample=False):
            return super().forward(x) + (torch.randn(3) if sample else 0)

    recipe = tiny_recipe(model=lambda: Optional(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 3)))
    data, before = tiny_data(200), torch.get_rng_state()
    async with Orchestrator(recipe, seed=0).open_run(data) as run:
        greedy = await run.predict(X)
        sampled = [await run.predict((X, True), max_lag=200) for _ in range(30)]
        assert_same((await run.wait()).model, plain_loop(recipe, data))
    assert torch.equal(torch.get_rng_state(), before)
    assert len({each.output.sum().item() for each in (greedy, *sampled)}) == 31


async def test_a_prediction_under_autocast_leaves_the_cache_of_a_pass_alone():
    class Twice(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            if self.training and not waited:
                waited.append(gate.hold())
            return super().forward(hidden)[:, :3]

    waited = []
    recipe = scalar_recipe(
        model=lambda: Twice(4, 4), loss=tiny_recipe().loss, autocast=torch.bfloat16
    )
    with Gate() as gate:
        async with Orchestrator(recipe, seed=0).open_run(DATA, paused=True) as run:
            await run.snapshot()
            await run.resume()
            await gate.reached()
            await run.predict(X, max_lag=9)
            gate.open()
            assert_same((await run.wait()).model, plain_loop(recipe, DATA))


def draw_in_every_way():
    x = torch.ones(5, 3)
    drawn = [
        nn.Linear(3, 3).weight,
        torch.randn(40),
        torch.randint(2**62, ()),
        torch.randperm(9),
        torch.rand_like(x),
        F.dropout(x),
        torch.native_dropout(x, 0.5, True)[0],
        F.rrelu(-x, training=True),
        F.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=0.5),
        torch.multinomial(x, 2),
        torch.poisson(x),
        torch.distributions.Beta(x, x).rsample(),
        torch.vmap(lambda row: row + torch.randn(()), randomness="different")(x),
        torch.rand(3, generator=torch.default_generator),
        torch.poisson(x, torch.default_generator),
        torch.rand(3, generator=torch.Generator().manual_seed(1)),
    ]
    with torch.inference_mode():
        drawn.append(F.dropout(x))
    with FlopCounterMode(display=False):
        drawn.append(torch.randn(3))
    with torch.random.fork_rng([]):
        torch.manual_seed(4)
        drawn.append(torch.rand(3))
    return [*drawn, torch.rand(2), torch.tensor(torch.initial_seed()), torch.get_rng_state()]


@pytest.mark.parametrize("has_a_router", [True, False])
def test_work_aside_draws_what_it_would_after_manual_seed(has_a_router, monkeypatch):
    assert randomness._router() is not None
    if not has_a_router:
        monkeypatch.setattr(randomness, "_router", lambda: None)
    torch.manual_seed(0)
    expected, before = draw_in_every_way(), torch.manual_seed(77).get_state()
    with RandomStream(0, "a run", "a test").routed():
        drawn = draw_in_every_way()
    torch.testing.assert_close(drawn, expected, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), before)


async def test_a_stream_that_draws_is_part_of_the_seeded_run():
    def noisy():
        for x, y in DATA * 5:
            yield x + torch.randn(4), y

    before = torch.get_rng_state()
    one, other = [await Orchestrator(tiny_recipe(), seed=0).fit(noisy()) for _ in range(2)]
    assert_same(one.model, other.model)
    assert torch.equal(torch.get_rng_state(), before)


async def fit_with_everything(recipe, folder):
    plugins = [server(), Checkpointer(folder), WeightAverage(), Recorder()]
    await Orchestrator(recipe, replicas=2, plugins=plugins).fit(DATA, DataLoader(Augmented(), 8))


async def steer(recipe, folder):
    async with Orchestrator(recipe, seed=0).open_run(DATA, max_steps=10**9) as run:
        await run.predict(X)
        await run.save(folder)
    await run.predict(X)


async def feed(recipe, folder):
    async with Trainer(recipe) as trainer:
        await trainer.feed(DATA[0])


async def isolate(recipe, folder):
    await Orchestrator(recipe, isolation="process").fit(DATA)


@pytest.mark.parametrize("use", [fit_with_everything, steer, feed, isolate])
async def test_a_run_is_freed_as_it_ends_without_a_collection(use, tmp_path):
    recipe = tiny_recipe(model=tiny_recipe().model())
    model = weakref.ref(recipe.model)
    gc.disable()
    try:
        await use(recipe, tmp_path)
        del recipe
        await asyncio.sleep(0)
        assert model() is None
    finally:
        gc.enable()
