"""Between a bounded Box and the flat cube from -1 to 1, in which networks work."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from etude.core.errors import InputError


class Bounds(nn.Module):
    """Is stored with the weights, which mean the same actions wherever they are loaded."""

    centre: Tensor
    radius: Tensor

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        if not (isinstance(space, spaces.Box) and space.is_bounded()):
            raise InputError(
                f"This network needs a bounded Box of actions, and these are {space}. Leave "
                "policy.name unset."
            )
        self.shape, self.size = space.shape, math.prod(space.shape)
        low, high = (bound.astype(np.float64).reshape(-1) for bound in (space.low, space.high))
        self.register_buffer("centre", torch.tensor((high + low) / 2).float())
        radius = np.maximum((high - low) / 2, 1e-30)  # a dimension may be fixed
        self.register_buffer("radius", torch.tensor(radius).float())

    def to_unit(self, action: Tensor) -> Tensor:
        return (action.reshape(-1, self.size) - self.centre) / self.radius

    def from_unit(self, unit: Tensor) -> Tensor:
        return (self.centre + self.radius * unit).reshape(-1, *self.shape)


def log_tanh_slope(x: Tensor) -> Tensor:
    """Return log(1 - tanh(x)²), also where tanh rounds to 1."""
    return 2 * (math.log(2) - x - functional.softplus(-2 * x))
