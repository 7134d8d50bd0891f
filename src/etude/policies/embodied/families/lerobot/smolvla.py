"""SmolVLA: an expert attends to the keys and values of SmolVLM's layers."""

from typing import Any

import torch
from torch import nn

from etude.policies.embodied.families.lerobot.base import Batch, pooled
from etude.policies.embodied.families.lerobot.flowing import Denoiser, LerobotFlow
from etude.policies.embodied.network import Features

_TOKENS, _MASK = "observation.language.tokens", "observation.language.attention_mask"


class SmolVla(LerobotFlow):
    kind, types, extra, steps_key = "smolvla", ("smolvla",), "smolvla", "num_steps"
    layers = ("SmolVLMEncoderLayer",)
    refused = ("adapt_to_pi_aloha",)

    def _while_running(self) -> dict[str, Any]:
        own = {"load_vlm_weights": False, "use_cache": True, "padding": "max_length"}
        return super()._while_running() | own

    def _equip(self) -> None:
        both = self.model.model.vlm_with_expert
        padded = self.sizes.chunk_size, self.sizes.max_action_dim
        self._attach(both.config.text_config.hidden_size, padded)

    @property
    def backbone(self) -> Any:
        return nn.ModuleList([self.adaptable(), self.model.model.state_proj])

    def adaptable(self) -> Any:
        return self.model.model.vlm_with_expert.vlm.model

    def _encode(self, batch: Batch) -> Features:
        flow, helpers = self.model.model, self.upstream("lerobot.policies.common.vla_utils")
        images, state = self.model.prepare_images(batch), self.model.prepare_state(batch)
        embedded, mask, blocks = flow.embed_prefix(*images, batch[_TOKENS], batch[_MASK], state)
        (hidden, _), cache = flow.vlm_with_expert(
            attention_mask=helpers.make_att_2d_masks(mask, blocks),
            position_ids=mask.cumsum(1) - 1,
            inputs_embeds=[embedded, None],
            use_cache=True,
        )
        pairs = [torch.stack([layer.keys, layer.values], 1) for layer in cache.layers]
        return {
            "cache": torch.stack(pairs, 1).float(),
            "mask": mask,
            "pooled": pooled(hidden, mask),
        }

    def _denoiser(self, features: Features) -> Denoiser:
        cache = self.upstream("transformers").DynamicCache()
        for layer, pair in enumerate(features["cache"].unbind(1)):
            cache.update(*pair.unbind(1), layer)
        return lambda x, t: self.model.model.denoise_step(features["mask"], cache, x, t)
