"""A small conditional GAN learns to draw scikit-learn's handwritten digits.

It has two optimizers and an update function, and writes a picture of its samples.
"""

import argparse
import asyncio

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asynctrain import Arrays, Orchestrator, Recipe, Update
from asynctrain_plugins import Progress, WeightAverage

try:
    from matplotlib.image import imsave
    from sklearn.datasets import load_digits
    from sklearn.svm import SVC
except ImportError as error:
    raise SystemExit(f'{error}. In the clone, run: pip install ".[examples]"') from None

NOISE = 16


def mlp(inputs: int, outputs: int) -> nn.Module:
    hidden = [nn.Linear(inputs, 128), nn.LeakyReLU(0.2), nn.Linear(128, 128), nn.LeakyReLU(0.2)]
    return nn.Sequential(*hidden, nn.Linear(128, outputs))


class Gan(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.generator, self.critic = mlp(NOISE + 10, 64), mlp(64 + 10, 1)

    def forward(self, digits: Tensor) -> Tensor:
        """Draw an 8x8 image of each digit, with pixels from 0 to 1."""
        noise = torch.randn(len(digits), NOISE, device=digits.device)
        return self.generator(torch.cat([noise, F.one_hot(digits, 10)], 1)).sigmoid()

    def realness(self, images: Tensor, digits: Tensor) -> Tensor:
        return self.critic(torch.cat([images, F.one_hot(digits, 10)], 1))


def critic_loss(model: Gan, batch: tuple[Tensor, Tensor]) -> Tensor:
    real, digits = batch
    of_real, of_fake = model.realness(real, digits), model.realness(model(digits), digits)
    return F.softplus(-of_real).mean() + F.softplus(of_fake).mean()


def generator_loss(model: Gan, batch: tuple[Tensor, Tensor]) -> Tensor:
    _, digits = batch
    return F.softplus(-model.realness(model(digits), digits)).mean()


def train_gan(update: Update) -> None:
    # Each call gives gradients to its own optimizer alone, so nothing has to be detached.
    update.minimize(critic_loss, optimizer="critic")
    update.minimize(generator_loss, optimizer="generator")


RECIPE = Recipe(
    model=Gan,
    optimizer={
        "critic": lambda gan: torch.optim.Adam(gan.critic.parameters(), 1e-3, (0.5, 0.99)),
        "generator": lambda gan: torch.optim.Adam(gan.generator.parameters(), 1e-3, (0.5, 0.99)),
    },
    update=train_gan,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--picture", default="gan.png")
    options = parser.parse_args()

    pixels, labels = load_digits(return_X_y=True)
    images = pixels.astype("float32") / 16
    orchestrator = Orchestrator(RECIPE, plugins=[WeightAverage(0.99), Progress()], seed=0)
    data = Arrays(images, labels, batch_size=64, shuffle=True)
    gan = asyncio.run(orchestrator.fit(data, max_steps=options.steps)).model.cpu()

    digits = torch.arange(10).repeat_interleave(20)
    with torch.no_grad():
        samples = gan(digits)
    sheet = F.pad(samples.view(10, 20, 8, 8), (1, 1, 1, 1)).transpose(1, 2).reshape(100, 200)
    imsave(options.picture, sheet.kron(torch.ones(4, 4)).numpy(), cmap="gray_r")
    recognised = SVC().fit(images, labels).score(samples.numpy(), digits.numpy())
    print(f"wrote {options.picture}; share that a classifier reads as intended: {recognised:.2f}")


if __name__ == "__main__":
    main()
