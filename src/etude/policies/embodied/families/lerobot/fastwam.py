"""FastWAM: an expert attends to what Wan2.2 makes of one frame, and no video is generated."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from etude.core.rng import Rng
from etude.policies.embodied.families.lerobot.base import Batch
from etude.policies.embodied.families.lerobot.flowing import (
    Denoiser,
    LerobotFlow,
    UnevenExpert,
    shifted,
)
from etude.policies.embodied.families.lerobot.layout import STATE, Layout
from etude.policies.embodied.network import Features


class _Expert(UnevenExpert):
    scheduler: Any

    def training_time(self, rng: Rng) -> tuple[Tensor, Tensor]:
        t = shifted(rng.uniform(1), self.scheduler.shift)
        return t, self.scheduler.training_weight(t * self.scheduler.num_train_timesteps)


class FastWam(LerobotFlow):
    kind, types, extra, steps_key = "fastwam", ("fastwam",), "fastwam", "num_inference_steps"

    def _limits(self, stated: dict[str, Any]) -> list[tuple[float, float]]:
        return [(size, size) for size in (stated["proprio_dim"] or 0, stated["action_dim"])]

    def _fitted(self, layout: Layout) -> Layout:
        """The cameras' images lie side by side, and share the width."""
        (height, width), cameras = layout.config["image_size"], layout.cameras()
        features = dict(layout.config["input_features"])
        for index, camera in enumerate(cameras):
            share = (width + index) // len(cameras)
            features[camera] = {"type": "VISUAL", "shape": [3, height, share]}
        return layout.configured(input_features=features)

    def _while_running(self) -> dict[str, Any]:
        return super()._while_running() | {"load_text_encoder": True, "text_encoder_device": None}

    def _renamed(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        old, new = r"mixtures\.(\w+)\.blocks\.(\d+)\.", r"layers.\2.blocks.\1."
        return {re.sub(old, new, name): x for name, x in tensors.items()}

    def _equip(self) -> None:
        wam, sizes = self.model.model, self.sizes
        head = self._attach(
            wam.video_expert.hidden_dim, (sizes.chunk_size, sizes.action_dim), _Expert
        )
        head.scheduler = wam.train_action_scheduler
        even = torch.linspace(1, 0, self.config.flow_steps + 1)
        head.grid = shifted(even, sizes.sigma_shift or wam.infer_action_scheduler.shift)

    @property
    def backbone(self) -> Any:
        wam = self.model.model
        parts = [self.adaptable(), wam.proprio_encoder, wam.mot.lite_kv_fusion]
        return nn.ModuleList(part for part in parts if part is not None)

    def adaptable(self) -> nn.Module:
        video = self.model.model.video_expert
        return nn.ModuleList([video, *video.blocks])

    def _encode(self, batch: Batch) -> Features:
        wam, helpers = self.model.model, self.upstream("lerobot.policies.fastwam.modeling_fastwam")
        image = helpers._input_image_from_batch(batch, self.sizes)
        wam.device = image.device
        context, mask = wam.encode_prompt(helpers._prompt_from_batch(batch, self.sizes))
        context, mask = wam._append_proprio_to_context(context, mask, batch.get(STATE))
        video = wam.video_expert.pre_dit(
            x=wam._encode_video_latents(image[:, :, None]),
            timestep=image.new_zeros(len(image)),
            context=context,
            context_mask=mask,
            fuse_vae_embedding_in_latents=True,
        )
        told, length = _told(video), video["tokens"].shape[1]
        hidden, cache = wam.mot.run_video_prefill(
            video["tokens"], video["freqs"], video["t_mod"], told, mask.new_ones(length, length)
        )
        cache = wam.mot.prepare_action_kv_context(cache, video["freqs"])
        pairs = torch.stack([torch.stack([layer["k"], layer["v"]], 1) for layer in cache], 1)
        return {
            "cache": pairs.float(),
            "context": context.float(),
            "pooled": hidden.float().mean(1),
        }

    def _denoiser(self, features: Features) -> Denoiser:
        wam, length = self.model.model, features["cache"].shape[3]
        cache = [{"k": pair[:, 0], "v": pair[:, 1]} for pair in features["cache"].unbind(1)]
        context = None if wam.world_model_only_conditioning else features["context"]
        mask = wam._build_mot_attention_mask(length, self.horizon, length, features["cache"].device)

        def denoise(x: Tensor, t: Tensor) -> Tensor:
            clock = t * wam.infer_action_scheduler.num_train_timesteps
            chunk = wam.action_expert.pre_dit(x, clock, context)
            hidden = wam.mot.forward_action_with_video_cache(
                chunk["tokens"], chunk["freqs"], chunk["t_mod"], _told(chunk), cache, mask, length
            )
            return wam.action_expert.post_dit(hidden, chunk)

        return denoise


def _told(embedded: dict[str, Any]) -> dict[str, Any]:
    return {"context": embedded["context"], "mask": embedded["context_mask"]}
