"""The action-conditioned OpenSora of RLinf (github.com/RLinf/opensora, at c1646dd)."""

import importlib
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from etude.core.embodiment import Embodiment, Normalization
from etude.core.errors import InputError
from etude.policies import checkpoints
from etude.policies.embodied.network import Origin
from etude.policies.worlds.model import DynamicsConfig
from etude.policies.worlds.video import Video

WEIGHTS, _STATISTICS = "model-00001.safetensors", "dataset_statistics.json"
_LATENT = 0.13025  # the scale of SDXL's, whatever the VAE's config says


class OpenSoraConfig(DynamicsConfig):
    name: str = "opensora"
    """world (small, and trained from nothing), wan-world or opensora."""
    chunk: PositiveInt = 8
    """Frames that are imagined at once, one for each action."""
    context: PositiveInt = 4
    """Frames that it is given. At an episode's start the first is repeated."""
    flow_steps: PositiveInt = 10
    """Denoising steps."""


class OpenSora(Video):
    Config = OpenSoraConfig
    stride, blur = 1, 0.015

    def __init__(self, embodiment: Embodiment, config: OpenSoraConfig, origin: Origin) -> None:
        super().__init__(embodiment, config, origin)
        file = self.source / WEIGHTS
        tensors = checkpoints.read_tensors(file) if self.is_published else {}
        sizes = checkpoints.read_json(self.source / "stdit3.json") or _sizes(tensors, file)
        if sizes["action_dim"] != embodiment.action_size:
            raise InputError(
                f"{file} takes actions of size {sizes['action_dim']}, and the data has "
                f"{embodiment.action_size}. Use a model and a data set of the same robot."
            )
        self._configs["stdit3"], stdit = sizes, _upstream()
        self.backbone = stdit.STDiT3(stdit.STDiT3Config(**sizes, pad_action_num=config.context))
        if self._reads:
            checkpoints.load_exactly(self.backbone, tensors, str(file))
        self.vae = self._part("vae", "AutoencoderKL").requires_grad_(False)
        self._require_fit(2 ** len(self.vae.config.block_out_channels))
        heights, widths = zip(*self.cameras.values(), strict=True)
        self._size = torch.tensor([[heights[0]], [sum(widths)]]).float()
        self.shift = 2 * math.sqrt(heights[0] * sum(widths)) / 512

    @classmethod
    def normalization_kind(cls, config: Any) -> str:
        return "quantile"

    @classmethod
    def published(cls, config: Any, embodiment: Embodiment) -> Normalization:
        file, states = checkpoints.locate(config.model) / _STATISTICS, embodiment.state_size
        stated = checkpoints.read_json(file).get("action", {})
        if any(len(stated.get(end, ())) != embodiment.action_size for end in ("q01", "q99")):
            raise InputError(
                f"{file} must give action.q01 and action.q99, each of size "
                f"{embodiment.action_size}. Use a model and a data set of the same robot."
            )
        low, high = np.array([stated["q01"], stated["q99"]])
        actions = ((high + low) / 2).tolist(), np.where(high > low, (high - low) / 2, 1).tolist()
        return Normalization("quantile", [0.0] * states, [1.0] * states, *actions)

    def _by_frame(self, function: Any, video: Tensor) -> Tensor:
        frames = video.transpose(1, 2)
        return function(frames.flatten(0, 1)).unflatten(0, frames.shape[:2]).transpose(1, 2)

    def _encode(self, video: Tensor) -> Tensor:
        return self._by_frame(lambda x: self.vae.encode(x).latent_dist.mode(), video) * _LATENT

    def _decode(self, latents: Tensor) -> Tensor:
        new = latents[:, :, -self.horizon :] / _LATENT
        return self._by_frame(lambda x: self.vae.decode(x).sample, new)

    def _velocity(self, x: Tensor, known: int, t: Tensor, actions: Tensor) -> Tensor:
        noisy = (torch.arange(x.shape[2], device=x.device) >= known).expand(len(x), -1)
        height, width = self._size
        both = self.backbone(x, 1000 * t, actions, x_mask=noisy, height=height, width=width)
        return -both.chunk(2, 1)[0]  # it points toward the picture, and the rest is a variance

    def blocks(self) -> list[nn.Module]:
        return [*self.backbone.spatial_blocks, *self.backbone.temporal_blocks]


def _upstream() -> Any:
    try:
        return importlib.import_module("opensora.models.stdit.stdit3")
    except ModuleNotFoundError as error:
        raise InputError(
            f"policy.name=opensora needs the package '{error.name}', which is missing. Install "
            "github.com/RLinf/opensora with its requirements."
        ) from None


def _sizes(tensors: dict[str, Tensor], file: Path) -> dict[str, int]:
    """A checkpoint comes without a config."""
    try:
        hidden = tensors["action_embedder.none_action.weight"].shape[1]
        length, channels = tensors["y_embedder.y_embedding"].shape
        return {
            "hidden_size": hidden,
            "depth": len({n.split(".")[1] for n in tensors if n.startswith("spatial_blocks.")}),
            "num_heads": hidden // len(tensors["spatial_blocks.0.attn.q_norm.weight"]),
            "in_channels": tensors["x_embedder.proj.weight"].shape[1],
            "action_dim": tensors["action_embedder.fc.0.weight"].shape[1],
            "model_max_length": length,
            "caption_channels": channels,
        }
    except KeyError as error:
        raise InputError(
            f"{file} lacks {error}, so it is no OpenSora that takes actions. Give one of RLinf's."
        ) from None
