import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, scalar_recipe, stop_at, values
from opacus import GradSampleModule
from opacus.accountants import RDPAccountant
from opacus.optimizers import DPOptimizer
from torch import nn

from asynctrain import Orchestrator, Recipe, supervised
from asynctrain.testing import tiny_data
from asynctrain_plugins import Checkpointer, KeepState

GENERATORS = {
    "random": lambda: (random, lambda g: g.gauss()),
    "Random": lambda: (random.Random(), lambda g: g.gauss()),
    "numpy.random": lambda: (np.random, lambda g: g.normal()),
    "RandomState": lambda: (np.random.RandomState(), lambda g: g.normal()),
    "numpy's Generator": lambda: (np.random.default_rng(), lambda g: g.normal()),
    "Philox": lambda: (np.random.Generator(np.random.Philox()), lambda g: g.normal()),
    "torch": lambda: (torch, lambda g: torch.rand(()).item()),
    "torch's Generator": lambda: (torch.Generator(), lambda g: torch.rand((), generator=g).item()),
}


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("kind", GENERATORS)
async def test_a_generator_goes_on_where_it_was(kind, seed, tmp_path):
    draws = []
    for plugins in ([Checkpointer(tmp_path)], []):
        generator, draw = GENERATORS[kind]()
        for _ in range(1 + 2 * len(plugins)):
            draw(generator)
        orchestrator = Orchestrator(
            scalar_recipe(), plugins=[KeepState(own=generator), *plugins], seed=seed
        )
        await orchestrator.fit(values(1), resume_from=tmp_path)
        draws.append([draw(generator) for _ in range(3)])
    assert draws[0] == draws[1]


async def train_privately(accountant, *plugins, **options):
    def optimizer(model):
        plain = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        private = DPOptimizer(plain, noise_multiplier=1.0, max_grad_norm=1.0, expected_batch_size=8)
        private.attach_step_hook(accountant.get_optimizer_hook_fn(sample_rate=1 / 8))
        return private

    recipe = Recipe(
        model=lambda: GradSampleModule(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))),
        optimizer=optimizer,
        loss=supervised(F.cross_entropy),
    )
    orchestrator = Orchestrator(
        recipe, plugins=[KeepState(accountant=accountant), *plugins], seed=0
    )
    return await orchestrator.fit(tiny_data(), tiny_data(2), epochs=3, **options)


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
async def test_a_private_run_that_was_resumed_has_spent_the_same_epsilon(tmp_path):
    whole = await train_privately(unbroken := RDPAccountant())
    await train_privately(first := RDPAccountant(), Checkpointer(tmp_path), stop_at(11))
    resumed = await train_privately(second := RDPAccountant(), resume_from=tmp_path)
    assert first.get_epsilon(1e-5) < second.get_epsilon(1e-5) == unbroken.get_epsilon(1e-5)
    assert second.history == [(1.0, 1 / 8, 24)]
    assert_same(resumed.model, whole.model)


async def test_what_it_cannot_keep_is_refused():
    with pytest.raises(TypeError, match="KeepState's count must have state_dict"):
        KeepState(count=3)
    orchestrator = Orchestrator(scalar_recipe(), plugins=[KeepState(g=random)], isolation="process")
    with pytest.raises(TypeError, match="cannot tell which process uses its objects"):
        await orchestrator.fit(values(1))
