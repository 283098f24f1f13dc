"""What the scripts here have in common: scikit-learn's digits, and the networks."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

uri = "sqlite:///runs.db"
x, y = map(torch.tensor, load_digits(return_X_y=True))
x = (x / 16).float()
noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(1))


def loader(features, labels, **options):
    """With a generator of its own, so that both libraries draw the same numbers."""
    generator = torch.Generator().manual_seed(0)
    return DataLoader(TensorDataset(features, labels), 64, generator=generator, **options)


train = loader(x[:1400], y[:1400], shuffle=True)
clean, noisy = loader(x[1400:], y[1400:]), loader((x + noise / 4)[1400:], y[1400:])


def make_net(inputs=64, outputs=10):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, outputs))


def distance(generator):
    """Between the mean of its pictures and that of the real ones."""
    return (generator.eval()(noise[:, :16]).mean(0) - x.mean(0)).norm().item()
