"""Small pieces that networks and heads share."""

import itertools
from collections.abc import Sequence

from torch import nn


def perceptron(widths: Sequence[int], *, activated: bool = False) -> nn.Sequential:
    """Return linear layers with SiLU between them, and after the last if `activated`."""
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise(widths):
        layers += [nn.Linear(before, after), nn.SiLU()]
    return nn.Sequential(*(layers if activated else layers[:-1]))
