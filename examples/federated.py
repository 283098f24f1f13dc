"""Three sites that each have mostly their own digits train one model, through one encrypted port.

No image leaves its site. The third joins late, and the second leaves early. Each site could be on a
machine of its own, with only the server's address and the token.
"""

import asyncio
import secrets

import torch
from torch import nn

from asynctrain import Arrays, Orchestrator, Recipe, accuracy, supervised
from asynctrain_plugins import ParameterServer, ParameterServerHook, RemoteServer

try:
    from sklearn.datasets import load_digits
except ImportError as error:
    raise SystemExit(f'{error}. In the clone, run: pip install ".[examples]"') from None

SITES = {"north": [0, 1, 2, 3, 4, 5, 6], "south": [3, 4, 5, 6, 7, 8], "east": [0, 1, 2, 7, 8, 9]}
STEPS, EVERY = 600, 5
RECIPE = Recipe(
    model=lambda: nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)),
    optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.2),
    loss=supervised(nn.CrossEntropyLoss(), metrics={"accuracy": accuracy}),
)
PIXELS, LABELS = map(torch.as_tensor, load_digits(return_X_y=True))
PIXELS = PIXELS.float() / 16


def data_of(site: str) -> Arrays:
    rows = torch.arange(list(SITES).index(site), 1500, len(SITES))
    rows = rows[torch.isin(LABELS[rows], torch.tensor(SITES[site]))]
    return Arrays(PIXELS[rows], LABELS[rows], batch_size=32, shuffle=True)


async def report(name: str, model: nn.Module) -> None:
    held_out = Arrays(PIXELS[1500:], LABELS[1500:], batch_size=300)
    scores = await Orchestrator(RECIPE).evaluate(held_out, model=model)
    print(f"{name}: held-out accuracy {scores['accuracy']:.3f}")


async def main() -> None:
    for site in SITES:
        alone = await Orchestrator(RECIPE, seed=0).fit(data_of(site), max_steps=STEPS)
        await report(f"{site} alone", alone.model)

    server, token = ParameterServer(min_workers=2, deadline=5.0), secrets.token_urlsafe()
    async with server.serve(token=token) as address:

        def join(site: str, steps: int):
            sync = ParameterServerHook(RemoteServer(address, token, name=site), every=EVERY)
            orchestrator = Orchestrator(RECIPE, plugins=[sync], threads=1, seed=0)
            return orchestrator.open_run(data_of(site), max_steps=steps)

        async with join("north", STEPS) as north, join("south", STEPS) as south:
            await north.wait_for_step(100)
            async with join("east", STEPS):
                await south.wait_for_step(400)
                south.stop()
                shared = (await north.wait()).model
    await report("the shared model", shared)
    for name, worker in server.stats.workers.items():
        print(f"{name}: {worker.pushes} pushes, {worker.missed_rounds} missed rounds")


if __name__ == "__main__":
    asyncio.run(main())
