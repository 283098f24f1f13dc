"""Stages for `asynctrain.DeltaOptimizer`. Their options have torch.optim's names."""

from .adaptive import Adagrad, Adam, RMSprop
from .momentum import Momentum, Nesterov
from .penalties import L1, L2
from .scaling import ClipNorm, LearningRate

__all__ = [
    "L1",
    "L2",
    "Adagrad",
    "Adam",
    "ClipNorm",
    "LearningRate",
    "Momentum",
    "Nesterov",
    "RMSprop",
]
