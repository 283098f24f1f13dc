import asyncio
from contextlib import asynccontextmanager

import pytest
import torch
from helpers import (
    Boom,
    assert_same,
    mean_loss,
    notes,
    plain_loop,
    scalar_recipe,
    server,
    turns,
    values,
)
from torch import nn

from asynctrain import (
    GradientsReady,
    Plugin,
    PostUpdate,
    PreUpdate,
    StateError,
    Trainer,
    hook,
)
from asynctrain.testing import Fail, Gate, Recorder, failing, tiny_data, tiny_recipe

pytestmark = pytest.mark.both_loops
ONE = torch.ones(1)


@pytest.fixture
async def trainer():
    """pytest-asyncio leaves this block from another task than it entered by."""
    async with Trainer(scalar_recipe()) as trainer:
        yield trainer


async def test_the_life_cycle():
    recorder = Recorder()
    trainer = Trainer(scalar_recipe(), plugins=[recorder])
    with pytest.raises(StateError, match=r"trainer.start\(\)"):
        await trainer.feed(ONE)
    waiter = asyncio.create_task(trainer.wait_till_running())
    await turns()
    assert not waiter.done() and not trainer.is_running
    await trainer.start()
    await waiter
    assert trainer.is_running
    done = await trainer.feed(ONE)
    await trainer.shutdown()
    await trainer.shutdown()
    assert not trainer.is_running and trainer.step == 1
    assert (await trainer.get_model()).w.item() == -1
    names = [type(event).__name__ for event in recorder.events]
    assert names == ["TrainerStarted", "PreUpdate", "GradientsReady", "PostUpdate", "TrainerEnded"]
    assert recorder.of(PostUpdate) == [done]
    for call in (lambda: trainer.feed(ONE), trainer.start):
        with pytest.raises(StateError, match="make a new"):
            await call()


async def test_concurrent_feeds_give_the_bits_of_a_plain_loop_in_call_order():
    async with Trainer(tiny_recipe(), seed=3) as trainer:
        done = await asyncio.gather(*map(trainer.feed, tiny_data()))
        assert [event.step for event in done] == list(range(1, 9))
        assert_same(await trainer.get_model(), plain_loop(tiny_recipe(), tiny_data(), 3))


async def test_a_cancelled_feed_completes_if_begun_and_is_withdrawn_if_not():
    gate = Gate(PreUpdate, step=1)
    async with Trainer(scalar_recipe(), plugins=[gate]) as trainer:
        begun, waiting, kept = (asyncio.create_task(trainer.feed(x)) for x in values(1, 10, 100))
        await gate.reached()
        begun.cancel()
        waiting.cancel()
        drained = asyncio.create_task(trainer.drain())
        await turns()
        assert not drained.done()
        gate.open()
        await drained
        assert (await kept).step == 2
        assert (await trainer.get_model()).w.item() == -101


async def test_shutdown_finishes_the_feeds_already_made(trainer):
    feeds = [asyncio.create_task(trainer.feed(ONE)) for _ in range(5)]
    await asyncio.sleep(0)
    await trainer.shutdown()
    assert [(await feed).step for feed in feeds] == [1, 2, 3, 4, 5]


async def test_get_model_is_a_copy_and_update_model_is_all_or_nothing():
    async with Trainer(tiny_recipe()) as trainer:
        before = await trainer.get_model()
        await trainer.feed(tiny_data()[0])
        after = await trainer.get_model()
        assert not torch.equal(before[0].weight, after[0].weight)
        with pytest.raises(ValueError, match=r"4.bias is \[9\], not \[3\]"):
            await trainer.update_model(before.state_dict() | {"4.bias": torch.zeros(9)})
        assert_same(await trainer.get_model(), after)
        await trainer.update_model(before)
        assert_same(await trainer.get_model(), before)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
async def test_get_model_keeps_ties_and_copes_with_weight_norm():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.utils.weight_norm(nn.Linear(4, 3)))
    model[1].weight = model[0].weight
    async with Trainer(tiny_recipe(model=model)) as trainer:
        await trainer.feed(tiny_data()[0])
        copy = await trainer.get_model()
    assert copy[0].weight is copy[1].weight is not model[0].weight
    assert torch.equal(copy(torch.ones(4)), model(torch.ones(4)))


async def test_without_a_handler_a_failure_ends_the_trainer_and_is_raised_once():
    error = Boom()
    async with Trainer(scalar_recipe(loss=failing(mean_loss, error, call=2))) as trainer:
        feeds = [trainer.feed(ONE) for _ in range(3)]
        first, *rest = await asyncio.gather(*feeds, return_exceptions=True)
        assert first.step == 1 and rest == [error, error]
        assert not trainer.is_running


async def test_the_failure_of_a_feed_that_nobody_awaits_is_raised_on_exit():
    gate = Gate(PreUpdate)
    with pytest.raises(Boom) as caught:
        async with Trainer(scalar_recipe(), plugins=[gate, Fail(PreUpdate, Boom())]) as trainer:
            feed = asyncio.create_task(trainer.feed(ONE))
            await gate.reached()
            feed.cancel()
            gate.open()
    assert "PreUpdate (replica 0, step 1)" in notes(caught)


@pytest.mark.parametrize("is_async", [False, True])
async def test_with_a_handler_a_failed_update_leaves_no_trace(is_async):
    seen = []

    async def handle(trainer, error):
        seen.append((trainer, error))

    recipe = tiny_recipe(model=lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)))
    first, second, (x, y) = tiny_data(3)
    async with Trainer(recipe, seed=0) as trainer:
        trainer.set_exception_handler(handle if is_async else lambda *both: seen.append(both))
        await trainer.feed(first)
        with pytest.raises(IndexError) as caught:
            await trainer.feed((x, y), (x, y + 100))
        assert seen == [(trainer, caught.value)] and trainer.is_running
        assert (await trainer.feed(second)).step == 2
        assert_same(await trainer.get_model(), plain_loop(recipe, [first, second]))


@pytest.mark.parametrize(("kind", "lives"), [(GradientsReady, True), (PostUpdate, False)])
async def test_a_handler_saves_the_trainer_only_before_the_optimizer_step(kind, lives):
    async with Trainer(scalar_recipe(), plugins=[Fail(kind, Boom())]) as trainer:
        trainer.set_exception_handler(lambda trainer, error: None)
        with pytest.raises(Boom):
            await trainer.feed(ONE)
        assert trainer.is_running == lives


async def test_a_handler_may_roll_the_weights_back(trainer):
    async def roll_back(trainer, error):
        await trainer.update_model({"w": torch.tensor(5.0)})

    trainer.set_exception_handler(roll_back)
    with pytest.raises(TypeError):
        await trainer.feed("not a batch")
    assert (await trainer.get_model()).w.item() == 5


async def test_a_handler_that_raises_ends_the_trainer(trainer):
    trainer.set_exception_handler(failing(print, Boom(), call=1))
    with pytest.raises(Boom) as caught:
        await trainer.feed("not a batch")
    assert isinstance(caught.value.__cause__, TypeError) and not trainer.is_running


async def test_a_failed_start_reaches_every_waiter():
    class Broken(Plugin):
        @asynccontextmanager
        async def lifespan(self, ctx):
            raise Boom
            yield

    trainer = Trainer(scalar_recipe(), plugins=[Broken()])
    calls = trainer.wait_till_running(), trainer.start()
    assert [type(e) for e in await asyncio.gather(*calls, return_exceptions=True)] == [Boom, Boom]


async def test_a_control_awaited_in_a_hook_raises():
    @hook(PostUpdate)
    async def greedy(event, ctx):
        await trainer.get_model()

    async with Trainer(scalar_recipe(), plugins=[greedy]) as trainer:
        with pytest.raises(StateError, match="deadlock"):
            await trainer.feed(ONE)


async def test_a_hook_can_stop_the_trainer():
    stop = hook(PostUpdate)(lambda event, ctx: ctx.stop("enough"))
    async with Trainer(scalar_recipe(), plugins=[stop]) as trainer:
        done, refused = await asyncio.gather(*map(trainer.feed, [ONE] * 2), return_exceptions=True)
    assert done.step == 1 and isinstance(refused, StateError) and "enough" in str(refused)


async def test_trainers_can_share_a_server():
    one = server()
    other = type(one)(one.server)
    async with (
        Trainer(scalar_recipe(), plugins=[one]) as first,
        Trainer(scalar_recipe(), plugins=[other]) as second,
    ):
        await asyncio.gather(first.feed(ONE), second.feed(3 * ONE))
        assert [(await each.get_model()).w.item() for each in (first, second)] == [-2, -2]
