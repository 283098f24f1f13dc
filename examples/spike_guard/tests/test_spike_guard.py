from spike_guard import Spike, SpikeGuard
from torch import nn

from asynctrain import Orchestrator, PostUpdate, load_plugin
from asynctrain.testing import Recorder, check_plugin, no_leaks, tiny_data, tiny_recipe


async def test_found_by_its_name_it_skips_the_one_bad_batch():
    data, recorder = tiny_data(8), Recorder(PostUpdate, Spike)
    data[4] = (data[4][0] * 1000, data[4][1].flip(0))
    recipe = tiny_recipe(model=lambda: nn.Linear(4, 3))
    async with no_leaks():
        await Orchestrator(recipe, plugins=["spike_guard", recorder], seed=0).fit(data)
    assert [event.step for event in recorder.of(PostUpdate, skipped=True)] == [5]
    assert [event.step for event in recorder.of(Spike)] == [5]
    assert load_plugin("spike_guard") is SpikeGuard


async def test_it_survives_a_stop_a_failure_and_a_resume():
    await check_plugin(lambda folder: SpikeGuard(factor=1.1))
