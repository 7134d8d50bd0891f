"""What an embodied network, its backbone and its head each have to do."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from etude.core.embodiment import Embodiment, Normalization, Observation
from etude.core.rng import Rng
from etude.policies.embodied.config import ChunkConfig

Features = dict[str, Any]
Velocity = Callable[[Tensor, Tensor], Tensor]
"""Takes K noisy chunks [B, K, T, D] and their times [B, K], and returns [B, K, T, D]."""


@dataclass(frozen=True)
class Origin:
    """Where the pretrained parts of a network come from."""

    folder: Path | None = None
    """A model folder of Etude's. It holds what `save_assets` wrote, and needs no download."""
    weights: bool = True
    """Whether to read pretrained weights. If not, others are about to replace them."""


@dataclass(frozen=True)
class Percept:
    """What a head knows of B observations."""

    summary: Tensor
    """[B, width] float32."""
    velocity: Velocity | None = None
    """Given by a network that has an action expert of its own."""


class Head(nn.Module, ABC):
    """A distribution over chunks of H normalised actions of D dimensions."""

    @abstractmethod
    def sample(self, percept: Percept, rng: Rng | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return what was drawn, its chunk [B, H, D], and its log-probability [B, H, D].

        Without `rng`, take the likeliest.
        """

    @abstractmethod
    def score(self, percept: Percept, drawn: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-probability and the entropy, each [B, H, D]."""

    @abstractmethod
    def imitate(self, percept: Percept, target: Tensor, rng: Rng) -> Tensor:
        """Return the loss [B, T] on demonstrated chunks [B, T, D]."""


class Backbone(nn.Module):
    """Turns observations into `grids`, a `vector`, or both.

    `forward(obs)` returns `{"grids": {camera: [B, h, w, channels]}, "vector": [B, size]}`, without
    the key of what it does not make.
    """

    channels = 0
    size = 0
    pretrained: ClassVar[bool] = True

    def blocks(self) -> list[nn.Module]:
        """Return its repeated layers, each of which is entered only by calling it."""
        return []

    def save_assets(self, folder: Path) -> None:
        """Write what it takes to build it again, besides its weights, as files without folders."""


class Network(nn.Module, ABC):
    """Is built as `Network(embodiment, config, origin)`. It sees normalised states and actions.

    Attributes:
        backbone: Holds every weight that `perceive` uses. It may be a property.
        width: The size of a percept's summary.
        horizon: The actions that it predicts, of which the first `config.chunk` are executed.
    """

    Config: ClassVar[type[ChunkConfig]] = ChunkConfig
    backbone: Any
    head: Head
    width: int
    horizon: int

    @classmethod
    def normalization_kind(cls, config: Any) -> str:
        """Return what `policy.normalize=auto` stands for."""
        return "mean_std"

    @classmethod
    def published(cls, config: Any, embodiment: Embodiment) -> Normalization | None:
        """Return the statistics that come with a `policy.model` in the network's own format."""
        return None

    reads_own_format: ClassVar[bool] = False
    """Whether `policy.model` may be a model that Etude did not write, for it to load."""

    @abstractmethod
    def perceive(self, obs: Observation) -> Features:
        """Run the backbone. The result has a row for each observation, and one shape for all."""

    @abstractmethod
    def think(self, features: Features, obs: Observation) -> Percept: ...

    def adaptable(self) -> nn.Module:
        """Return the part that LoRA freezes and adapts."""
        return self.backbone

    def blocks(self) -> list[nn.Module]:
        return []

    def save_assets(self, folder: Path) -> None:
        """See `Backbone.save_assets`."""
