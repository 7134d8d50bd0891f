"""GR00T N1.7: a diffusion transformer attends to Qwen3-VL's tokens."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from etude.core.errors import InputError
from etude.policies import checkpoints
from etude.policies.embodied.families.lerobot.base import Batch, LerobotConfig, padded, pooled
from etude.policies.embodied.families.lerobot.flowing import Denoiser, LerobotFlow, bucket
from etude.policies.embodied.network import Features


class GrootConfig(LerobotConfig):
    embodiment_tag: str = "new_embodiment"
    """Which robot of a checkpoint in NVIDIA's layout this is, such as libero_sim."""


class Groot(LerobotFlow):
    Config = GrootConfig
    kind, types, extra = "groot-n1.7", ("groot",), "groot"
    steps_key, starts_at_zero = "num_inference_timesteps", True
    base_steps = "base_model_path", "num_inference_timesteps", 4
    layers = ("Qwen3VLVisionBlock", "BasicTransformerBlock")
    makers_type, makers_prefix = "Gr00tN1d7", "_groot_model."

    @classmethod
    def _from_makers(cls, folder: Path, config: Any) -> Any:
        form = cls.upstream("lerobot.policies").GrootConfig
        stated = checkpoints.read_json(folder / "config.json")
        keys = {key: x for key, x in stated.items() if key in ("max_state_dim", "max_action_dim")}
        keys |= {"base_model_path": str(folder), "embodiment_tag": config.embodiment_tag}
        return form(**keys, device="cpu")

    def _while_running(self) -> dict[str, Any]:
        return super()._while_running() | {"use_flash_attention": False}

    def _equip(self) -> None:
        sizes = self.model._groot_model.config
        if not sizes.use_alternate_vl_dit:
            raise InputError(
                f"policy.model={self.config.model} has use_alternate_vl_dit=false, which Etude "
                "does not support. Give a checkpoint of N1.7 as it was published."
            )
        self._attach(sizes.backbone_embedding_dim, (sizes.action_horizon, sizes.max_action_dim))
        packing = next(step for step in self.pre.steps if hasattr(step, "valid_action_horizon"))
        self.horizon = min(self.horizon, self.sizes.chunk_size, packing.valid_action_horizon)
        self.room = self._room()

    @property
    def backbone(self) -> Any:
        return self.model._groot_model.backbone

    def adaptable(self) -> Any:
        return self.backbone.model.model

    def _encode(self, batch: Batch) -> Features:
        seen = self.backbone(batch)
        tokens, mask = seen["backbone_features"].float(), seen["backbone_attention_mask"]
        parts = {"tokens": tokens, "mask": mask, "is_image": seen["image_mask"]}
        features = {name: padded(x, self.room) for name, x in parts.items()}
        own = {"state": batch["state"], "body": batch["embodiment_id"].long()}
        return features | own | {"pooled": pooled(tokens, mask)}

    def _denoiser(self, features: Features) -> Denoiser:
        head, mask, body = self.model._groot_model.action_head, features["mask"], features["body"]
        # These layers take no mask, so only prompts of one length may pass them together.
        context, lengths = torch.zeros_like(features["tokens"]), mask.sum(1, keepdim=True)
        for length in lengths.unique().tolist():
            chosen = mask & (lengths == length)
            tokens = features["tokens"][chosen].unflatten(0, (-1, length))
            context[chosen] = head.vl_self_attention(head.vlln(tokens)).flatten(0, 1).float()
        state = head.state_encoder(features["state"], body)

        def denoise(x: Tensor, t: Tensor) -> Tensor:
            clock = bucket(t, head.num_timestep_buckets)
            actions = head.action_encoder(x, clock, body)
            if head.config.add_pos_embed:
                actions = actions + head.position_embedding.weight[: x.shape[1]]
            hidden = head.model(
                torch.cat([state, actions], 1),
                context,
                clock,
                image_mask=features["is_image"],
                backbone_attention_mask=mask,
            )
            return head.action_decoder(hidden, body)[:, 1:]

        return denoise
