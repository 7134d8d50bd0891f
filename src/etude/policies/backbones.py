"""Networks that turn an encoded observation into a vector."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from etude.core.spaces import is_image, space_tree
from etude.core.tree import leaves

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}


def _initialised(layer: Any, gain: float = math.sqrt(2)) -> Any:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(widths: Sequence[int], activation: str, last_gain: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths[:-1]):
        layers += [_initialised(nn.Linear(inputs, outputs)), ACTIVATIONS[activation]()]
    return nn.Sequential(*layers, _initialised(nn.Linear(widths[-2], widths[-1]), last_gain))


class ConvNet(nn.Module):
    """The Atari network (Mnih et al., 2015), or a smaller one for images under 36 pixels."""

    size = 256

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.channels_last = len(shape) == 3 and shape[2] <= shape[0]
        example = self._channels_first(torch.zeros(1, *shape))
        large = min(example.shape[2:]) >= 36
        plan = [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if large else [(16, 3, 1), (32, 3, 2)]
        self.layers, channels = nn.Sequential(), example.shape[1]
        for width, kernel, stride in plan:
            self.layers.extend(
                [_initialised(nn.Conv2d(channels, width, kernel, stride)), nn.ReLU()]
            )
            channels = width
        flat = self.layers(example).numel()
        self.layers.extend([nn.Flatten(), _initialised(nn.Linear(flat, self.size)), nn.ReLU()])

    def _channels_first(self, images: Tensor) -> Tensor:
        if images.ndim == 3:
            return images[:, None]
        return images.permute(0, 3, 1, 2) if self.channels_last else images

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.layers(self._channels_first(images))
        return features


class _Flat(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.size = math.prod(shape)

    def forward(self, values: Tensor) -> Tensor:
        return values.reshape(-1, self.size).float()


class _OneHot(nn.Module):
    entry: Tensor
    value: Tensor

    def __init__(self, choices: Any) -> None:
        super().__init__()
        counts = np.reshape(choices, -1).tolist()
        self.size = sum(counts)
        entry = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        self.register_buffer("entry", entry, persistent=False)
        self.register_buffer(
            "value", torch.cat([torch.arange(n) for n in counts]), persistent=False
        )

    def forward(self, values: Tensor) -> Tensor:
        return (values.reshape(values.shape[0], -1)[:, self.entry] == self.value).float()


def _part(space: Any) -> ConvNet | _Flat | _OneHot:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _OneHot(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    return ConvNet(space.shape) if is_image(space) else _Flat(space.shape)


class Features(nn.Module):
    """Joins every part of an observation into [B, size]: convolved, one-hot or flattened."""

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        parts = [_part(leaf) for leaf in leaves(space_tree(space))]
        self.parts, self.size = nn.ModuleList(parts), sum(part.size for part in parts)

    def forward(self, obs: Any) -> Tensor:
        features = [part(leaf) for part, leaf in zip(self.parts, leaves(obs), strict=True)]
        return torch.cat(features, 1) if len(features) > 1 else features[0]
