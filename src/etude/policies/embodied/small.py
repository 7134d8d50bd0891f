"""The built-in backbone: a few convolutions, which all cameras share."""

import itertools

from torch import nn

from etude.core.embodiment import Observation
from etude.policies.embodied.network import Backbone, Features


class SmallBackbone(Backbone):
    """Each layer halves the sides of the image."""

    pretrained = False

    def __init__(self, channels: list[int]) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, after in itertools.pairwise([3, *channels]):
            layers += [nn.Conv2d(before, after, 4, 2, 1), nn.ReLU(inplace=True)]
            nn.init.kaiming_normal_(layers[-2].weight)  # type: ignore[arg-type]
        self.layers, self.channels = nn.Sequential(*layers), channels[-1]

    def forward(self, obs: Observation) -> Features:
        grids = {
            name: self.layers(image.permute(0, 3, 1, 2) * (4 / 255)).permute(0, 2, 3, 1)
            for name, image in obs["images"].items()
        }
        return {"grids": grids}
