"""MolmoAct2: an expert attends to the keys and values of each of Molmo's layers."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from etude.core.errors import InputError
from etude.policies import lora
from etude.policies.embodied.families.lerobot.base import Batch, LerobotConfig, padded, pooled
from etude.policies.embodied.families.lerobot.flowing import Denoiser, LerobotFlow
from etude.policies.embodied.families.lerobot.layout import Layout
from etude.policies.embodied.network import Features


class MolmoAct2Config(LerobotConfig):
    norm_tag: str | None = None
    """Which statistics and prompt of a checkpoint in Ai2's layout to use, such as libero."""


class MolmoAct2(LerobotFlow):
    Config = MolmoAct2Config
    kind, types, extra = "molmoact2", ("molmoact2",), "molmoact2"
    steps_key, starts_at_zero = "num_inference_steps", True
    base_steps = "checkpoint_path", "flow_matching_num_steps", 10
    layers = ("MolmoAct2VisionBlock", "ActionExpertBlock")
    makers_type, makers_prefix = "molmoact2", "model."

    @classmethod
    def _from_makers(cls, folder: Path, config: Any) -> Any:
        module = cls.upstream("lerobot.policies.molmoact2.modeling_molmoact2")
        sizes = module.MolmoAct2Config(checkpoint_path=str(folder), device="cpu")
        sizes.norm_tag, sizes.normalize_gripper = config.norm_tag, not config.norm_tag
        module._apply_norm_tag_metadata(sizes)
        return sizes

    def _limits(self, stated: dict[str, Any]) -> list[tuple[float, float]]:
        return [(1, torch.inf), (1, stated["expected_max_action_dim"])]

    def _fitted(self, layout: Layout) -> Layout:
        if layout.config["action_mode"] == "discrete":
            raise InputError(
                f"policy.model={self.config.model} was trained with action_mode=discrete, and "
                "Etude trains the flow expert. Give one of the mode continuous or both."
            )
        return layout.configured(train_mode_vlm="fft", inference_action_mode="continuous")

    def _renamed(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """lerobot trains it with adapters by default, which are added in."""
        plain = lora.merged(tensors, self.sizes.lora_alpha / self.sizes.lora_rank)
        return {k.replace("model.base_model.model.", "model.", 1): x for k, x in plain.items()}

    def _equip(self) -> None:
        sizes = self.model.model.config
        if sizes.action_expert_depth_gate:
            raise InputError(
                f"policy.model={self.config.model} reasons about depth, which Etude does not "
                "support. Give a checkpoint without action_expert_depth_gate."
            )
        self._attach(sizes.hidden_size, (self.sizes.chunk_size, sizes.max_action_dim))
        self.hides_padding, self.room = sizes.mask_action_dim_padding, self._room()

    @property
    def backbone(self) -> Any:
        molmo = self.model.model.model
        return torch.nn.ModuleList([molmo.vision_backbone, molmo.transformer])

    def _encode(self, batch: Batch) -> Features:
        molmo = self.model.model.model
        seen = molmo(**self.model._model_inputs(batch), use_cache=True)
        pairs = [torch.stack(pair, 1) for pair in molmo._extract_kv_states(seen.past_key_values)]
        mask = self.model._encoder_attention_mask_for_action_expert(
            input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]
        )
        return {
            "cache": padded(torch.stack(pairs, 1).float(), self.room, 3),
            "mask": padded(mask, self.room),
            "pooled": pooled(seen.last_hidden_state, mask),
        }

    def _denoiser(self, features: Features) -> Denoiser:
        expert, cache = self.model._action_expert(), features["cache"]
        context = expert.prepare_context(
            encoder_kv_states=[pair.unbind(1) for pair in cache.unbind(1)],
            encoder_attention_mask=features["mask"],
            batch_size=len(cache),
            seq_len=self.horizon,
            device=cache.device,
            dtype=cache.dtype,
        )
        return lambda x, t: expert.forward_with_context(x, t, context=context)
