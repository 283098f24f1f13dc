import asyncio
import warnings

import pytest
import torch
from helpers import assert_same, plain_loop, scalar_recipe, server, stream, values
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from asynctrain import Arrays, Inbox, Orchestrator, PostUpdate, Trainer, hook
from asynctrain.checkpoints.encoding import StateCopier
from asynctrain.runtime.devices import Device, open_device
from asynctrain.testing import Recorder, tiny_data, tiny_recipe


@pytest.fixture
def reads(monkeypatch):
    """Makes the CPU take a GPU's paths (staging ahead, late reads), and counts its reads."""
    counted, read = [], Device.read
    monkeypatch.setattr(Device, "is_async", True)
    monkeypatch.setattr(Device, "read", lambda self, s: counted.append(len(s)) or read(self, s))
    monkeypatch.setattr("asynctrain.training.reports._GROUP_SECONDS", 1000)
    return counted


@pytest.mark.parametrize("source", [list, stream])
async def test_the_finite_check_and_the_losses_share_one_read(reads, source):
    plugins = [Recorder(), hook(PostUpdate)(lambda event, ctx: None)]
    orchestrator = Orchestrator(tiny_recipe(), seed=0, plugins=plugins)
    result = await orchestrator.fit(source(tiny_data(6)), accumulate=2)
    assert reads == [5, 5, 5]
    assert_same(result.model, plain_loop(tiny_recipe(), tiny_data(6), accumulate=2))


async def test_unchecked_losses_are_read_in_groups_or_when_a_hook_asks(reads):
    recorder, asked = Recorder(PostUpdate), []
    plugins = [recorder, hook(PostUpdate, every=150)(lambda event, ctx: asked.append(event.loss))]
    orchestrator = Orchestrator(scalar_recipe(skip_nonfinite=False), plugins=plugins)
    await orchestrator.fit(values(*[1] * 200), prefetch=500)
    assert [event.loss for event in recorder.events] == [-n for n in range(200)]
    assert asked == [-149] and len(reads) < 50 and sum(reads) == 200


@pytest.mark.gpu
class TestOnCuda:
    @pytest.fixture(autouse=True)
    def _neither_blocks_nor_leaks(self):
        """CUDA opens descriptors of its own, and keeps them."""

    @pytest.mark.parametrize("autocast", [None, torch.bfloat16])
    async def test_it_equals_a_plain_loop_and_leaves_the_generators_alone(self, autocast):
        recipe, data = tiny_recipe(autocast=autocast), tiny_data()
        torch.manual_seed(0)
        model = recipe.model().cuda()
        optimizer = recipe.optimizer(model)
        for x, y in data:
            optimizer.zero_grad()
            with torch.autocast("cuda", autocast, enabled=autocast is not None):
                loss = recipe.loss(model, (x.cuda(), y.cuda()))
            loss.value.backward()
            optimizer.step()
        before = torch.get_rng_state(), torch.cuda.get_rng_state()
        result = await Orchestrator(recipe, device="cuda", seed=0).fit(data, data)
        assert_same(result.model, model, 1e-6)
        assert all(map(torch.equal, before, (torch.get_rng_state(), torch.cuda.get_rng_state())))

    @pytest.mark.parametrize("kind", ["Arrays", "DataLoader", "stream"])
    async def test_replicas_have_streams_of_their_own_and_match_the_cpu(self, kind):
        x, y = tiny_data(1, batch_size=256)[0]
        streams = set()

        def source():
            if kind == "DataLoader":
                return DataLoader(TensorDataset(x, y), 8)
            return (stream if kind == "stream" else list)(Arrays(x, y, batch_size=8))

        look = hook(PostUpdate)(lambda e, ctx: streams.add(torch.cuda.current_stream()))
        recipe = tiny_recipe(model=lambda: nn.Linear(4, 3))
        gpu = Orchestrator(recipe, replicas=2, device="cuda", seed=0, plugins=[server(2), look])
        cpu = Orchestrator(recipe, replicas=2, device="cpu", seed=0, plugins=[server(2)])
        assert_same((await gpu.fit(source())).model.cpu(), (await cpu.fit(source())).model, 1e-4)
        assert len(streams - {torch.cuda.default_stream()}) == 2

    @pytest.mark.parametrize(("checked", "most"), [(True, 210), (False, 50)])
    async def test_the_finite_check_is_a_steps_only_sync(self, checked, most):
        orchestrator = Orchestrator(tiny_recipe(skip_nonfinite=checked), device="cuda")
        data = tiny_data(200)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                await orchestrator.fit(data)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        assert 0 < sum("synchroniz" in str(each.message) for each in caught) <= most

    async def test_float16_finds_its_scale_and_a_nan_is_skipped(self):
        async with Trainer(tiny_recipe(autocast=torch.float16), device="cuda") as trainer:
            done = [await trainer.feed(batch) for batch in tiny_data(20)]
            x, y = tiny_data(1)[0]
            assert not done[-1].skipped and (await trainer.feed((x * torch.nan, y))).skipped
            assert all(
                t.isfinite().all() for t in (await trainer.get_model()).state_dict().values()
            )

    async def test_a_bad_index_fails_alone_and_a_call_has_its_own_stream(self):
        recipe = tiny_recipe(model=lambda: nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 3)))
        async with Orchestrator(recipe, device="cuda").open_run(inbox := Inbox()) as run:
            asked = [inbox.put_nowait(each).trained() for each in [(1, 0), (5, 0), (2, 3)]]
            asked += map(run.predictor(), torch.tensor([[4], [7]]))
            outcomes = await asyncio.gather(*asked, return_exceptions=True)
            own = (await run.call(lambda model: torch.cuda.current_stream())).output
        assert [isinstance(each, IndexError) for each in outcomes] == [
            False,
            True,
            True,
            False,
            True,
        ]
        assert own != torch.cuda.default_stream()

    def test_pinned_batches_are_not_copied_and_checkpoints_are_pinned(self):
        device, batch = open_device("cuda"), torch.ones(2**20).pin_memory()
        before = torch.cuda.host_memory_stats()["allocated_bytes.allocated"]
        device.stage(batch)
        assert torch.cuda.host_memory_stats()["allocated_bytes.allocated"] == before
        copy = StateCopier().freeze({"weight": batch.cuda()})["weight"]
        assert copy.is_pinned() and copy.equal(batch)

    async def test_a_fused_optimizers_step_does_not_wait(self):
        recipe = tiny_recipe(
            optimizer=lambda model: torch.optim.AdamW(model.parameters(), fused=True)
        )
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                await Orchestrator(recipe, device="cuda").fit(tiny_data(200))
            finally:
                torch.cuda.set_sync_debug_mode("default")
        assert sum("synchroniz" in str(each.message) for each in caught) <= 50
