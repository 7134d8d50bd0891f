"""Wan (arXiv:2503.20314) from `diffusers`, which attends to actions in place of a text.

Known frames are given clean and at time 0, as Wan2.2 is given the image that it animates.
"""

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from etude.core.embodiment import Embodiment
from etude.core.errors import InputError
from etude.policies.embodied.layers import perceptron
from etude.policies.embodied.network import Origin
from etude.policies.worlds.model import DynamicsConfig
from etude.policies.worlds.video import Video


class WanConfig(DynamicsConfig):
    name: str = "wan-world"
    """world (small, and trained from nothing), wan-world or opensora."""
    chunk: PositiveInt = 8
    """Frames that are imagined at once, one for each action."""
    context: PositiveInt = 5
    """Frames that it is given. At an episode's start the first is repeated."""
    flow_steps: PositiveInt = 5
    """Denoising steps."""
    shift: PositiveFloat = 5.0
    """How far their times lean toward noise; 1 spaces them evenly."""


class Wan(Video):
    Config = WanConfig

    def __init__(self, embodiment: Embodiment, config: WanConfig, origin: Origin) -> None:
        super().__init__(embodiment, config, origin)
        self.backbone = self._part("transformer", "WanTransformer3DModel")
        self.vae = self._part("vae", "AutoencoderKLWan").requires_grad_(False)
        sizes, vae = self.backbone.config, self.vae.config
        if sizes.in_channels != vae.z_dim or (self.source / "transformer_2").is_dir():
            raise InputError(
                f"{config.model} has two transformers, or takes an image apart from its video. "
                "Give Wan2.2-TI2V-5B, or a text-to-video model of Wan2.1."
            )
        self.stride, self.shift = vae.scale_factor_temporal, config.shift
        self._require_fit(vae.scale_factor_spatial * sizes.patch_size[1])
        self.actions = perceptron([embodiment.action_size, sizes.text_dim, sizes.text_dim])
        self.places = nn.Parameter(torch.randn(config.chunk, sizes.text_dim) / 10)

    def _moments(self, like: Tensor) -> list[Tensor]:
        moments = self.vae.config.latents_mean, self.vae.config.latents_std
        return [like.new_tensor(values)[:, None, None, None] for values in moments]

    def _encode(self, video: Tensor) -> Tensor:
        mean, deviation = self._moments(video)
        return (self.vae.encode(video).latent_dist.mode() - mean) / deviation

    def _decode(self, latents: Tensor) -> Tensor:
        mean, deviation = self._moments(latents)
        return self.vae.decode(latents * deviation + mean).sample

    def _velocity(self, x: Tensor, known: int, t: Tensor, actions: Tensor) -> Tensor:
        _, height, width = self.backbone.config.patch_size
        times = 1000 * t[:, None] * (torch.arange(x.shape[2], device=x.device) >= known)
        tokens = times.repeat_interleave(x.shape[3] // height * (x.shape[4] // width), 1)
        return self.backbone(x, tokens, self.actions(actions) + self.places).sample

    def blocks(self) -> list[nn.Module]:
        return list(self.backbone.blocks)
