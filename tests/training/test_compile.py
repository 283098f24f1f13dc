import functools

import pytest
import torch
from helpers import assert_same, python, server

from asynctrain import Orchestrator
from asynctrain.testing import tiny_data, tiny_recipe


async def test_replicas_train_through_the_compiled_model_and_return_the_plain_one(monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    data = tiny_data(6) + tiny_data(1, batch_size=3)

    async def train(compile, seed):
        recipe = tiny_recipe(compile=compile)
        orchestrator = Orchestrator(recipe, replicas=2, seed=seed, plugins=[server()])
        return (await orchestrator.fit(data, data, epochs=2)).model

    assert type(await train(True, None)) is torch.nn.Sequential and graphs
    assert_same(await train(True, 0), await train(False, 0))


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_inductor_gives_the_bits_of_a_compiled_plain_loop():
    done = python(
        timeout=580,
        source="""
        import asyncio, torch
        from asynctrain import Orchestrator
        from asynctrain.testing import tiny_data, tiny_recipe

        recipe, data = tiny_recipe(compile=True), tiny_data()
        ours = asyncio.run(Orchestrator(recipe, device="cpu", seed=0).fit(data)).model
        torch.manual_seed(0)
        model = recipe.model()
        optimizer, compiled = recipe.optimizer(model), torch.compile(model)
        for batch in data:
            optimizer.zero_grad()
            recipe.loss(compiled, batch).value.backward()
            optimizer.step()
        torch.testing.assert_close(ours.state_dict(), model.state_dict(), rtol=0, atol=0)
        """,
    )
    assert done.returncode == 0, done.stderr
