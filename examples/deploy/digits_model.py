"""What the trainer and the web workers have in common."""

from torch import nn


def build() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
