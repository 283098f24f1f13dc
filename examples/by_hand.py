"""A Trainer fed by hand, on a model with two inputs, two outputs, and masks.

The input is a padded series of readings, and a threshold. One output says which readings are above
the threshold. The other is the series' mean, whose label is known for only some of the rows.
"""

import asyncio

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asynctrain import Batch, Orchestrator, Recipe, Trainer, accuracy, supervised


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 32), nn.ReLU())
        self.tags, self.mean = nn.Linear(32, 2), nn.Linear(32, 1)

    def forward(self, series: Tensor, threshold: Tensor, features_mask) -> tuple[Tensor, Tensor]:
        real = features_mask[0].unsqueeze(2)
        hidden = self.body(torch.stack([series, threshold.expand_as(series)], 2))
        return self.tags(hidden), self.mean((hidden * real).sum(1) / real.sum(1)).squeeze(1)


def make_batch(rows: int) -> Batch:
    """What a mask hides may hold anything, even NaN."""
    real = torch.arange(12) < torch.randint(3, 13, (rows, 1))
    series, threshold = torch.randn(rows, 12).where(real, torch.nan), torch.randn(rows, 1)
    is_known = torch.rand(rows) < 0.5
    return Batch(
        features=(series, threshold),
        labels=((series > threshold).long(), series.nanmean(1).where(is_known, torch.nan)),
        features_mask=(real, None),
        labels_mask=(real, is_known),
    )


RECIPE = Recipe(
    model=Tagger,
    optimizer=lambda model: torch.optim.Adam(model.parameters(), 0.01),
    loss=supervised([F.cross_entropy, F.mse_loss], metrics={"accuracy": accuracy}),
)


async def main() -> None:
    async with Trainer(RECIPE) as trainer:
        for _ in range(300):
            done = await trainer.feed(make_batch(8), make_batch(24))  # One update from both.
            if done.step % 100 == 0:
                print(f"step {done.step}  loss {done.loss:.4f}")
        model = await trainer.get_model()
    scores = await Orchestrator(RECIPE).evaluate([make_batch(1000)], model=model)
    print(f"on new rows: loss {scores['loss']:.4f}, accuracy {scores['accuracy']:.4f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    asyncio.run(main())
