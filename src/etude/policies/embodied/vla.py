"""A vision-language-action network as a backbone and a head."""

from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import nn

from etude.core.embodiment import Embodiment, Observation
from etude.core.errors import InputError, require
from etude.policies.embodied.config import ChunkConfig
from etude.policies.embodied.flow import MlpFlow
from etude.policies.embodied.gaussian import Gaussian, Regression
from etude.policies.embodied.layers import perceptron
from etude.policies.embodied.network import Backbone, Features, Head, Network, Origin, Percept
from etude.policies.embodied.raters import Offsets, Value
from etude.policies.embodied.readout import Keypoints, Words
from etude.policies.embodied.small import SmallBackbone
from etude.policies.embodied.success import Success
from etude.policies.embodied.tokens import ParallelTokens, Tokens

_WORDS = 32
_FAR = 5.0  # in units of the normalisation; a state that few demonstrations vary can go anywhere


class VlaConfig(ChunkConfig):
    added_keys = (*ChunkConfig.added_keys, "members")
    needs = (
        ("bins", "head", "tokens", "parallel_tokens", "value", "offsets"),
        ("members", "head", "offsets"),
        ("temperature", "head", "tokens", "parallel_tokens"),
        ("log_std", "head", "regression", "gaussian"),
    )

    backbone: str = "small"
    """small, or a transformers vision encoder or vision-language model: a hub name or a folder."""
    head: Literal[
        "flow", "tokens", "parallel_tokens", "regression", "gaussian", "success", "value", "offsets"
    ] = "flow"
    """What emits the actions. success, value and offsets do not act, but rate what they see."""
    hidden: list[PositiveInt] = Field([128, 128], min_length=1)
    """Widths of the layers between the backbone and the head."""
    channels: list[PositiveInt] = Field([16, 32], min_length=1)
    """Of the small backbone's layers, each of which halves an image's sides."""
    keypoints: PositiveInt = 8
    """Points that are found in each camera's features."""
    image_size: PositiveInt | None = None
    """The side to which a pretrained vision encoder's images are scaled; null is its own."""
    bins: int = Field(256, ge=2)
    """Values that an action token, a value or an offset chooses from."""
    members: PositiveInt = 3
    """Classifiers in an offsets head."""
    temperature: PositiveFloat = 1.0
    """At which action tokens are sampled and scored in RL."""
    log_std: float = Field(-1.0, ge=-20, le=5)
    """Log of the first deviation of a regression or gaussian head, in normalised actions."""


class Vla(Network):
    Config = VlaConfig

    def __init__(self, embodiment: Embodiment, config: VlaConfig, origin: Origin) -> None:
        super().__init__()
        self.backbone: Backbone = _backbone(embodiment, config, origin)
        self.words = Words(_WORDS)
        self.cameras = list(embodiment.cameras) if self.backbone.channels else []
        points = [Keypoints(self.backbone.channels, _WORDS, config.keypoints) for _ in self.cameras]
        self.keypoints = nn.ModuleList(points)
        size = _WORDS + embodiment.state_size + self.backbone.size + sum(p.size for p in points)
        self.trunk = perceptron([size, *config.hidden], activated=True)
        self.width, self.horizon = config.hidden[-1], config.chunk
        self.head = _head(self.width, (config.chunk, embodiment.action_size), config)

    @classmethod
    def normalization_kind(cls, config: VlaConfig) -> str:
        return "quantile" if "tokens" in config.head else "mean_std"

    def perceive(self, obs: Observation) -> Features:
        return self.backbone(obs)

    def think(self, features: Features, obs: Observation) -> Percept:
        words = self.words(obs["instruction"])
        parts = [
            words,
            obs["state"].clamp(-_FAR, _FAR),
            *([features["vector"]] if self.backbone.size else []),
        ]
        for camera, points in zip(self.cameras, self.keypoints, strict=True):
            parts.append(points(features["grids"][camera], words))
        return Percept(self.trunk(torch.cat([part.float() for part in parts], 1)).float())

    def blocks(self) -> list[nn.Module]:
        return self.backbone.blocks()

    def save_assets(self, folder: Path) -> None:
        self.backbone.save_assets(folder)


class _Blind(Backbone):
    pretrained = False

    def forward(self, obs: Observation) -> Features:
        return {}


def _backbone(embodiment: Embodiment, config: VlaConfig, origin: Origin) -> Backbone:
    if config.backbone == "small":
        side = 2 ** len(config.channels)
        for name, size in embodiment.cameras.items():
            if min(size) < side:
                raise InputError(
                    f"The camera '{name}' is {size[0]}×{size[1]}, too small to be halved by "
                    f"{len(config.channels)} layers. Give policy.channels fewer."
                )
        return SmallBackbone(config.channels) if embodiment.cameras else _Blind()
    if not embodiment.cameras:
        raise InputError(
            f"policy.backbone={config.backbone} needs a camera, and there is none. Add one, or "
            "set policy.backbone=small."
        )
    require("transformers", "vla")
    from etude.policies.embodied.pretrained import open_backbone

    return open_backbone(config.backbone, embodiment, config.image_size, origin)


def _head(width: int, shape: tuple[int, int], config: VlaConfig) -> Head:
    if config.head == "flow":
        return MlpFlow(width, shape, config)
    if config.head == "success":
        return Success(width)
    if config.head == "value":
        return Value(width, config.bins)
    if config.head == "offsets":
        return Offsets(width, config.hidden, config.bins, config.members)
    kind: Any = {"tokens": Tokens, "parallel_tokens": ParallelTokens}.get(config.head)
    if kind:
        return kind(width, shape, config.bins, config.temperature)
    return (Gaussian if config.head == "gaussian" else Regression)(width, shape, config.log_std)
