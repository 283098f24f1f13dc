"""The four benchmark networks, which classify N x 3 x 224 x 224 images into 1,000 classes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

_CLASSES = 1000

# Each block's channels: 1x1; 3x3 reduce and out; 5x5 reduce and out; pool projection.
_V1 = {
    "3a": (64, 96, 128, 16, 32, 32),
    "3b": (128, 128, 192, 32, 96, 64),
    "4a": (192, 96, 208, 16, 48, 64),
    "4b": (160, 112, 224, 24, 64, 64),
    "4c": (128, 128, 256, 24, 64, 64),
    "4d": (112, 144, 288, 32, 64, 64),
    "4e": (256, 160, 320, 32, 128, 128),
    "5a": (256, 160, 320, 32, 128, 128),
    "5b": (384, 192, 384, 48, 128, 128),
}
# Two 3x3 convolutions replace the 5x5. A block with no 1x1 and no projection has stride 2.
_V2 = {
    "3a": (64, 64, 64, 64, 96, 32),
    "3b": (64, 64, 96, 64, 96, 64),
    "3c": (0, 128, 160, 64, 96, 0),
    "4a": (224, 64, 96, 96, 128, 128),
    "4b": (192, 96, 128, 96, 128, 128),
    "4c": (160, 128, 160, 128, 160, 96),
    "4d": (96, 128, 192, 160, 192, 96),
    "4e": (0, 128, 192, 192, 256, 0),
    "5a": (352, 192, 320, 160, 224, 128),
    "5b": (352, 192, 320, 192, 224, 128),
}


class _Block(nn.Module):
    def __init__(self, *branches: nn.Module) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.branches], 1)


class _Inception(nn.Module):
    """A trunk in sections, each ending in a head. The outputs are concatenated, main head first."""

    def __init__(self, stretches: list[nn.Sequential], heads: list[nn.Module]) -> None:
        super().__init__()
        self.stretches, self.heads = nn.ModuleList(stretches), nn.ModuleList(heads)

    def forward(self, x: Tensor) -> Tensor:
        outputs = []
        for stretch, head in zip(self.stretches, self.heads, strict=True):
            x = stretch(x)
            outputs.append(head(x))
        return torch.cat(outputs[::-1], 1)


def _conv(inputs: int, outputs: int, size: int, stride: int = 1, norm: bool = False) -> nn.Module:
    between = [nn.BatchNorm2d(outputs, eps=1e-3)] if norm else []
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2)
    return nn.Sequential(convolution, *between, nn.ReLU(inplace=True))


def _halve() -> nn.Module:
    return nn.MaxPool2d(3, 2, ceil_mode=True)


def _dense(inputs: int, outputs: int, dropout: float) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs), nn.ReLU(inplace=True), nn.Dropout(dropout)]


def _classify(inputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, _CLASSES), nn.LogSoftmax(1)]


def _side_head(width: int, flat: int, dropout: float, norm: bool = False) -> nn.Module:
    pooled = [nn.AvgPool2d(5, 3, ceil_mode=True), _conv(width, 128, 1, norm=norm), nn.Flatten()]
    return nn.Sequential(*pooled, *_dense(flat, 1024, dropout), *_classify(1024))


def _main_head(dropout: float) -> nn.Module:
    pooled = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout)]
    return nn.Sequential(*pooled, *_classify(1024))


def _inception_v1() -> nn.Module:
    first = [_conv(3, 64, 7, 2), _halve(), nn.LocalResponseNorm(5)]
    second = [_conv(64, 64, 1), _conv(64, 192, 3), nn.LocalResponseNorm(5), _halve()]
    stretches, heads, width = [nn.Sequential(*first, *second)], [], 192
    for name, (one, before_three, three, before_five, five, projected) in _V1.items():
        block = _Block(
            _conv(width, one, 1),
            nn.Sequential(_conv(width, before_three, 1), _conv(before_three, three, 3)),
            nn.Sequential(_conv(width, before_five, 1), _conv(before_five, five, 5)),
            nn.Sequential(nn.MaxPool2d(3, 1, 1), _conv(width, projected, 1)),
        )
        stretches[-1].extend([block, _halve()] if name in ("3b", "4e") else [block])
        width = one + three + five + projected
        if name in ("4a", "4d"):
            heads.append(_side_head(width, 2048, dropout=0.7))
            stretches.append(nn.Sequential())
    return _Inception(stretches, [*heads, _main_head(dropout=0.4)])


def _inception_v2() -> nn.Module:
    conv = partial(_conv, norm=True)
    stem = nn.Sequential(conv(3, 64, 7, 2), _halve(), conv(64, 64, 1), conv(64, 192, 3), _halve())
    stretches, heads, width = [stem], list[nn.Module](), 192
    for name, (one, before_three, three, before_double, double, projected) in _V2.items():
        stride = 1 if one else 2
        single = nn.Sequential(conv(width, before_three, 1), conv(before_three, three, 3, stride))
        twice = [conv(before_double, double, 3), conv(double, double, 3, stride)]
        middle = [single, nn.Sequential(conv(width, before_double, 1), *twice)]
        if one:
            pool = (nn.MaxPool2d if name == "5b" else nn.AvgPool2d)(3, 1, 1)
            pooled = nn.Sequential(pool, conv(width, projected, 1))
            stretches[-1].append(_Block(conv(width, one, 1), *middle, pooled))
            width = one + three + double + projected
        else:
            stretches[-1].append(_Block(*middle, _halve()))
            width += three + double
            heads.append(_side_head(width, 512 if heads else 2048, dropout=0, norm=True))
            stretches.append(nn.Sequential())
    return _Inception(stretches, [*heads, _main_head(dropout=0)])


def _vgg(*depths: int) -> nn.Module:
    network, width = nn.Sequential(), 3
    for depth, wider in zip(depths, (64, 128, 256, 512, 512), strict=True):
        network.extend([_conv(wider if n else width, wider, 3) for n in range(depth)])
        network.append(nn.MaxPool2d(2))
        width = wider
    dense = [*_dense(width * 7 * 7, 4096, dropout=0.5), *_dense(4096, 4096, dropout=0.5)]
    return network.extend([nn.Flatten(), *dense, *_classify(4096)])


NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "inception_v1": _inception_v1,
    "inception_v2": _inception_v2,
    "vgg16": partial(_vgg, 2, 2, 3, 3, 3),
    "vgg19": partial(_vgg, 2, 2, 4, 4, 4),
}


def make_network(name: str) -> nn.Module:
    """Build one of the benchmark networks.

    Args:
        name: "inception_v1", "inception_v2", "vgg16" or "vgg19".

    Returns:
        A new module that maps N x 3 x 224 x 224 images to the log-probabilities of 1,000 classes.
        An Inception returns 3,000 columns: those of its main head, and then of two auxiliary heads.

    Raises:
        ValueError: `name` is none of those.
    """
    if name not in NETWORKS:
        raise ValueError(f"the network must be one of {', '.join(NETWORKS)}; got {name!r}")
    return NETWORKS[name]()
