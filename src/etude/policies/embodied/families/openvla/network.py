"""OpenVLA (arXiv:2406.09246), after openvla/openvla at c8f03f4: one action, token by token."""

from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from etude.core.embodiment import Embodiment, Normalization, Observation
from etude.core.errors import InputError
from etude.policies.embodied.families.openvla import conventions
from etude.policies.embodied.families.openvla.heads import Continuation
from etude.policies.embodied.families.openvla.prismatic import Prismatic, PrismaticConfig, variant
from etude.policies.embodied.network import Features, Origin, Percept


class OpenVlaConfig(PrismaticConfig):
    name: str = "openvla"
    """vla (a backbone and a head), or a published family such as openvla."""
    chunk: PositiveInt = 1
    """OpenVLA predicts one action for each observation."""


class _Cache:
    """The keys and values up to one pass. Unlike upstream's, it lets a layer be recomputed."""

    def __init__(self, earlier: "_Cache | None" = None) -> None:
        self.earlier = earlier.layers if earlier else {}
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any) -> tuple[Tensor, Tensor]:
        if layer in self.earlier:
            old_keys, old_values = self.earlier[layer]
            keys, values = torch.cat([old_keys, keys], 2), torch.cat([old_values, values], 2)
        self.layers.setdefault(layer, (keys, values))
        return keys, values


class OpenVla(Prismatic):
    """Its backbone is the vision towers, as the language model also is its head."""

    Config = OpenVlaConfig
    kind = "openvla"
    attention = "eager"  # OpenVLA-OFT's fork of `transformers` makes sdpa look ahead

    def __init__(self, embodiment: Embodiment, config: OpenVlaConfig, origin: Origin) -> None:
        super().__init__(embodiment, config, origin)
        self.horizon = 1
        self.head = self.tokens((1, embodiment.action_size))

    def require_fit(self, embodiment: Embodiment) -> None:
        if self.config.chunk != 1:
            raise InputError(
                f"policy.chunk={self.config.chunk}, but OpenVLA predicts one action at a time. "
                "Set it to 1, or use policy.name=openvla-oft."
            )
        if len(self.cameras) > 1:
            raise InputError(
                f"OpenVLA sees one camera, and there are {', '.join(self.cameras)}. Choose one, "
                f"as in policy.cameras=[{self.cameras[0]}]."
            )

    @classmethod
    def stated_keys(cls, folder: Path) -> dict[str, Any] | None:
        return (
            conventions.read_notes(folder, OpenVlaConfig) if variant(folder) == cls.kind else None
        )

    @classmethod
    def published(cls, config: OpenVlaConfig, embodiment: Embodiment) -> Normalization:
        kind, _, actions = cls.published_actions(config, embodiment, embodiment.action_size)
        return Normalization(kind, *conventions.unscaled(embodiment.state_size), *actions)

    @property
    def backbone(self) -> Any:
        return self.model.vision_backbone

    def perceive(self, obs: Observation) -> Features:
        return {"patches": self.patches(obs)}

    def think(self, features: Features, obs: Observation) -> Percept:
        embeddings, mask = self.prefix(self.model.projector(features["patches"]), obs)
        cache, to_logits = _Cache(), self.model.get_output_embeddings()
        last = self.read(embeddings, mask, causal=True, cache=cache)[:, -1:]

        def read(ids: Tensor) -> Tensor:
            nonlocal cache, mask
            cache, mask = _Cache(cache), nn.functional.pad(mask, (0, ids.shape[1]), value=True)
            return to_logits(self.read(self.embed(ids), mask, causal=True, cache=cache))

        return Continuation(last[:, 0].float(), values=to_logits(last), read=read)
