"""Serving a folder of checkpoints."""

import asyncio
import shutil
from asyncio import to_thread

import pytest
import torch
from helpers import Boom, Scalar, checkpoints_in, messages, scalar_recipe, turns, values
from torch import nn

from asynctrain import Inbox, Orchestrator, StateError, Validation, follow, following
from asynctrain.testing import tiny_data, tiny_recipe
from asynctrain_plugins import Checkpointer, WeightAverage

ONE = torch.ones(1)


async def train(folder, steps, start=None, **options):
    """The weight is minus the step."""
    orchestrator = Orchestrator(scalar_recipe(), plugins=[Checkpointer(folder, **options)])
    await orchestrator.fit(values(*[1] * 99), max_steps=steps, resume_from=start or folder)


@pytest.fixture
def look(monkeypatch):
    """Waits until the followers have begun and ended a look at their folders."""

    async def wait():
        for _ in "ab":
            looked.clear()
            await looked.wait()
        await turns()

    def noted(self, plain=following._Folder._look):
        loop.call_soon_threadsafe(looked.set)
        return plain(self)

    looked, loop = asyncio.Event(), asyncio.get_event_loop()
    monkeypatch.setattr(following._Folder, "_look", noted)
    return wait


def following_of(folder, **options):
    return follow(folder, **{"model": Scalar, "every": 0.005} | options)


@pytest.mark.parametrize("where", ["disk", "store"])
async def test_every_answer_is_of_one_checkpoint_and_steps_never_go_back(where, tmp_path, logs):
    async def ask(call):
        steps = [0]
        while steps[-1] < 30:
            steps.append((answer := await call(ONE)).step)
            assert answer.output == -answer.step
        assert steps == sorted(steps)

    async def by_a_policy(x):
        async with served.policy() as policy:
            return await policy.predict(x)

    folder = tmp_path / "new" if where == "disk" else f"memory://{tmp_path.name}/run"
    async with following_of(folder) as served:
        assert served.step == 0 and served.checkpoint is None
        calls = [served.predict, served.predictor(), lambda x: served.call(Scalar.forward, x)]
        await asyncio.gather(*map(ask, [*calls, by_a_policy]), train(folder, 30, every=1, keep=1))
        assert served.step == (await served.snapshot()).step == 30
    assert not messages(logs)


async def test_it_writes_nothing_and_spares_the_hosts_draws(tmp_path):
    def listing():
        return {path: path.stat().st_mtime_ns for path in (tmp_path, *tmp_path.rglob("*"))}

    plugins = [Checkpointer(tmp_path), WeightAverage(decay=0.5)]
    result = await Orchestrator(recipe := tiny_recipe(), plugins=plugins).fit(tiny_data())
    before, state, x = listing(), torch.get_rng_state(), torch.ones(2, 4)
    served = await follow(tmp_path, model=recipe.model)
    assert (await served.predict(x)).output.equal(result.model.eval()(x))
    await served.aclose()
    assert listing() == before and torch.get_rng_state().equal(state)


def damage(folder):
    (file := folder / "model.safetensors").write_bytes(file.read_bytes()[:-1] + b"\1")


async def save_another_model(folder, steps):
    plugins = [Checkpointer(folder)]
    await Orchestrator(tiny_recipe(), plugins=plugins).fit(tiny_data(), max_steps=steps)


HARMS = {
    "altered": damage,
    "cut short": lambda folder: (folder / "model.safetensors").write_bytes(b""),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
    "not JSON": lambda folder: (folder / "manifest.json").write_text("{"),
    "foreign": None,
}


@pytest.mark.parametrize("harm", HARMS)
async def test_a_bad_checkpoint_leaves_the_last_in_service(harm, tmp_path, look, logs):
    folder, other, name = tmp_path / "run", tmp_path / "other", "step-00000005"
    await train(folder, 2)
    await (train if HARMS[harm] else save_another_model)(other, 5)
    await to_thread(HARMS[harm] or id, other / name)
    async with following_of(folder) as served:
        (other / name).rename(folder / name)
        await look()
        await look()
        assert (await served.predict(ONE)).output == -2
        (warning,) = messages(logs)
        assert "step 2 stays in service" in warning and name in warning
        async with following_of(folder) as newcomer:
            assert newcomer.step == 2
        (folder / name).rename(other / name)
        await train(folder, 5)
        await served.wait_for_step(5)
        assert (await served.predict(ONE)).output == -5


async def test_it_goes_back_only_with_a_run_that_has(tmp_path, look):
    await train(tmp_path, 6, every=2, keep=9)
    first, _, last = await checkpoints_in(tmp_path)
    async with following_of(tmp_path) as served:
        await to_thread(last.delete)
        await look()
        assert served.step == 6
        await train(tmp_path, 3, start=first)
        await look()
        assert (await served.predict(ONE)).output == -3
        await to_thread(shutil.rmtree, tmp_path)
        await look()
        assert (await served.predict(ONE)).output == -3


async def test_it_follows_a_restore(tmp_path, look):
    orchestrator = Orchestrator(scalar_recipe(), plugins=[Checkpointer(tmp_path / "run")])
    async with (
        orchestrator.open_run(inbox := Inbox(max_wait=0)) as run,
        following_of(tmp_path / "run") as served,
    ):
        untrained = await run.save(tmp_path / "untrained")
        await inbox.put_nowait(1.0).saved()
        assert (await served.predict(ONE)).output == -1
        await run.restore(untrained)
        await look()
        answer = await served.predict(ONE, max_lag=99)
    assert (answer.output, answer.step, answer.revision) == (0, 1, 1)


async def test_an_unreachable_store_does_not_end_it(tmp_path, look, logs, monkeypatch):
    def fail(*args):
        raise OSError("no route")

    await train(tmp_path, 1)
    async with following_of(tmp_path) as served:
        with monkeypatch.context() as patch:
            patch.setattr(following, "newest_name", fail)
            await train(tmp_path, 2)
            await look()
            assert (await served.predict(ONE)).step == 1
        await served.wait_for_step(2)
    assert messages(logs) == ["step 1 stays in service, since no route"]


async def test_the_best_is_served(tmp_path):
    validation = Validation([0], every=1, score=lambda model, _: {"loss": (model.w + 3).abs()})
    orchestrator = Orchestrator(scalar_recipe(), plugins=[Checkpointer(tmp_path, best="loss")])
    await orchestrator.fit(values(*[1] * 6), validation)
    async with following_of(tmp_path, best=True, model=(given := Scalar())) as served:
        assert (await served.predict(ONE)).output == -3 and served.checkpoint.metrics["loss"] == 0
    assert given.w == 0 and given.w.requires_grad


async def test_a_checkpoint_of_trainable_weights_is_put_on_its_base(tmp_path):
    def build():
        torch.manual_seed(1)
        return nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 3))

    plugins = [Checkpointer(tmp_path, weights="trainable")]
    result = await Orchestrator(tiny_recipe(model=build), plugins=plugins, seed=0).fit(tiny_data())
    async with follow(tmp_path, model=build) as served:
        assert (await served.predict(x := torch.ones(1, 4))).output.equal(result.model(x))


async def test_calls_that_wait_for_a_first_checkpoint_end_with_the_follower(tmp_path):
    async with following_of(tmp_path) as served:
        waiting = asyncio.gather(
            served.predict(ONE),
            served.predictor()(ONE),
            served.wait_for_step(0),
            return_exceptions=True,
        )
        await turns()
    assert all(isinstance(each, StateError) for each in await waiting)


async def test_a_mistake_in_its_arguments_is_raised_at_once(tmp_path):
    def broken():
        raise Boom

    await train(tmp_path, 1)
    with pytest.raises(Boom):
        await follow(tmp_path, model=broken)
    with pytest.raises(ValueError, match="follow the folder that holds it"):
        await follow(tmp_path / "step-00000001", model=Scalar)
    with pytest.raises(ValueError, match="every"):
        follow(tmp_path, model=Scalar, every=0)
