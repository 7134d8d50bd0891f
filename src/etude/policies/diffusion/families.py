"""What differs between the pipelines: their parts, their prompts, their latents and time grids."""

import copy
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import diffusers
import torch
import transformers
from torch import Tensor

from etude.core.errors import InputError
from etude.policies.diffusion.config import SamplerConfig


class Family(ABC):
    """Holds a pipeline for the parts that are never trained: text encoders, VAE and scheduler."""

    title: ClassVar[str]
    pipeline_class: ClassVar[str]
    models: ClassVar[dict[str, str]]
    """The class of each part that has weights."""
    optional: ClassVar[tuple[str, ...]]
    blocks: ClassVar[str]
    """What a transformer calls its list of blocks."""
    text_length: ClassVar[int]

    def __init__(self, **parts: Any) -> None:
        level = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # importing it warns of parts that go unused
        try:
            cls = getattr(diffusers, self.pipeline_class)
        finally:
            transformers.logging.set_verbosity(level)
        self.pipeline, self.vae = cls(**parts), parts["vae"]

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def parts(self, *, trained: bool) -> dict[str, Any]:
        names = (name for name in self.models if name.startswith("transformer") == trained)
        return {name: part for name in names if (part := getattr(self.pipeline, name)) is not None}

    @abstractmethod
    def size(self, sampler: SamplerConfig) -> tuple[int, ...]:
        """Return a sample's height and width, after its frames if it is a video."""

    @abstractmethod
    def latent_shape(self, sampler: SamplerConfig) -> tuple[int, ...]: ...

    @abstractmethod
    def embed(self, text: str, length: int, device: torch.device) -> dict[str, Tensor]:
        """Return the transformer's arguments that stand for a prompt, with one row."""

    @abstractmethod
    def _latent_statistics(self, like: Tensor) -> tuple[Any, Any]:
        """Return the mean of the VAE's latents, and what scales them to a deviation of 1."""

    def decode(self, latents: Tensor) -> Tensor:
        """Return uint8 images [B, H, W, 3] or videos [B, F, H, W, 3]."""
        mean, scale = self._latent_statistics(latents)
        values = self.vae.decode(latents / scale + mean, return_dict=False)[0]
        return ((values / 2 + 0.5).clamp(0, 1) * 255).round().to(torch.uint8).movedim(1, -1)

    def encode(self, pixels: Tensor) -> Tensor:
        latents = self.vae.encode(pixels.movedim(-1, 1) / 127.5 - 1).latent_dist.mode()
        mean, scale = self._latent_statistics(latents)
        return (latents - mean) * scale

    def schedule(self, sampler: SamplerConfig, device: torch.device, **options: Any) -> Any:
        """Return a scheduler of the pipeline's kind, at the first of its steps."""
        scheduler = copy.deepcopy(self.pipeline.scheduler)
        scheduler.set_timesteps(sampler.flow_steps, device=device, **options)
        scheduler.set_begin_index(0)
        return scheduler

    def unused(self, transformer: Any) -> list[Any]:
        """Return the layers that have no bearing on the velocity."""
        return []

    def boundary(self) -> float | None:
        """Return the timestep below which the second transformer takes over, if there is one."""
        return None

    def _require_multiples(self, height: int, width: int, of: int) -> None:
        if height % of or width % of:
            raise InputError(
                f"This {self.title} can't draw {width} × {height} pixels. Set rollout.width and "
                f"rollout.height to multiples of {of}."
            )


class Sd3(Family):
    title, blocks, text_length = "SD3", "transformer_blocks", 256
    pipeline_class = "StableDiffusion3Pipeline"
    models = {  # noqa: RUF012
        "transformer": "SD3Transformer2DModel",
        "vae": "AutoencoderKL",
        "text_encoder": "CLIPTextModelWithProjection",
        "text_encoder_2": "CLIPTextModelWithProjection",
        "text_encoder_3": "T5EncoderModel",
    }
    optional = ("text_encoder_3",)

    def size(self, sampler: SamplerConfig) -> tuple[int, ...]:
        pipeline, scale = self.pipeline, self.pipeline.vae_scale_factor
        if sampler.frames not in (None, 1):
            raise InputError(f"rollout.frames={sampler.frames}: SD3 draws images. Unset it.")
        usual = pipeline.default_sample_size * scale
        height, width = sampler.height or usual, sampler.width or usual
        self._require_multiples(height, width, patch := scale * pipeline.patch_size)
        if max(height, width) > (most := patch * pipeline.transformer.config.pos_embed_max_size):
            raise InputError(
                f"rollout.width and rollout.height can be {most} at most for this SD3."
            )
        return height, width

    def latent_shape(self, sampler: SamplerConfig) -> tuple[int, ...]:
        sides = (side // self.pipeline.vae_scale_factor for side in self.size(sampler))
        return self.pipeline.transformer.config.in_channels, *sides

    def embed(self, text: str, length: int, device: torch.device) -> dict[str, Tensor]:
        tokens, _, pooled, _ = self.pipeline.encode_prompt(
            text, None, None, device, do_classifier_free_guidance=False, max_sequence_length=length
        )
        return {"encoder_hidden_states": tokens, "pooled_projections": pooled}

    def _latent_statistics(self, like: Tensor) -> tuple[Any, Any]:
        return self.vae.config.shift_factor or 0.0, self.vae.config.scaling_factor

    def unused(self, transformer: Any) -> list[Any]:
        """Nothing reads the text after the last block, so its queries go nowhere."""
        attention = transformer.transformer_blocks[-1].attn
        return [layer for layer in (attention.add_q_proj, attention.norm_added_q) if layer]

    def schedule(self, sampler: SamplerConfig, device: torch.device, **options: Any) -> Any:
        if (config := self.pipeline.scheduler.config).get("use_dynamic_shifting"):
            from diffusers.pipelines.stable_diffusion_3.pipeline_stable_diffusion_3 import (
                calculate_shift,
            )

            _, height, width = self.latent_shape(sampler)
            ends = ("base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift")
            patches = height * width // self.pipeline.patch_size**2
            options["mu"] = calculate_shift(patches, *(config[name] for name in ends))
        return super().schedule(sampler, device, **options)


class Wan(Family):
    """`expand_timesteps` is passed over: it repeats one timestep for each token, to no effect."""

    title, blocks, text_length = "Wan", "blocks", 512
    pipeline_class = "WanPipeline"
    models = {  # noqa: RUF012
        "transformer": "WanTransformer3DModel",
        "transformer_2": "WanTransformer3DModel",
        "vae": "AutoencoderKLWan",
        "text_encoder": "UMT5EncoderModel",
    }
    optional = ("transformer_2",)

    def size(self, sampler: SamplerConfig) -> tuple[int, ...]:
        frames, height, width = sampler.frames or 81, sampler.height or 480, sampler.width or 832
        patch = self.pipeline.transformer.config.patch_size[1]
        self._require_multiples(height, width, self.pipeline.vae_scale_factor_spatial * patch)
        if (frames - 1) % (stride := self.pipeline.vae_scale_factor_temporal):
            raise InputError(
                f"This Wan can't draw {frames} frames. Set rollout.frames to 1 more than a "
                f"multiple of {stride}."
            )
        return frames, height, width

    def latent_shape(self, sampler: SamplerConfig) -> tuple[int, ...]:
        pipeline, (frames, *sides) = self.pipeline, self.size(sampler)
        return (
            pipeline.transformer.config.in_channels,
            (frames - 1) // pipeline.vae_scale_factor_temporal + 1,
            *(side // pipeline.vae_scale_factor_spatial for side in sides),
        )

    def embed(self, text: str, length: int, device: torch.device) -> dict[str, Tensor]:
        tokens, _ = self.pipeline.encode_prompt(
            text, do_classifier_free_guidance=False, max_sequence_length=length, device=device
        )
        return {"encoder_hidden_states": tokens}

    def _latent_statistics(self, like: Tensor) -> tuple[Any, Any]:
        config = self.vae.config
        mean, std = like.new_tensor([config.latents_mean, config.latents_std]).view(2, -1, 1, 1, 1)
        return mean, 1 / std

    def boundary(self) -> float | None:
        ratio = self.pipeline.config.boundary_ratio
        return None if ratio is None else ratio * self.pipeline.scheduler.config.num_train_timesteps


FAMILIES: dict[str, type[Family]] = {each.pipeline_class: each for each in (Sd3, Wan)}
