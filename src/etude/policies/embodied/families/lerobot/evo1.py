"""Evo-1: a transformer attends to the tokens of InternVL3, from uniform noise."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from etude.core.errors import InputError
from etude.core.rng import Rng
from etude.policies.embodied.families.lerobot.base import Batch, padded, pooled
from etude.policies.embodied.families.lerobot.flowing import Denoiser, Expert, LerobotFlow, bucket
from etude.policies.embodied.families.lerobot.layout import Layout
from etude.policies.embodied.network import Features


class _UniformFirst(Rng):
    """Its first noise, at which the flow starts, is uniform in [-1, 1]."""

    def __init__(self, rng: Rng) -> None:
        self.rng, self.first = rng, True

    def normal(self, *shape: int) -> Tensor:
        first, self.first = self.first, False
        return 2 * self.rng.uniform(*shape) - 1 if first else self.rng.normal(*shape)


class _Expert(Expert):
    def training_time(self, rng: Rng) -> tuple[Tensor, float]:
        return rng.uniform(1, 3).sort(2).values[..., 1].clamp(0.02, 0.98), 1.0  # Beta(2, 2)

    def _source(self, rng: Rng) -> Rng:
        return _UniformFirst(rng)


class Evo1(LerobotFlow):
    kind, types, extra, steps_key = "evo1", ("evo1",), "evo1", "num_inference_timesteps"
    starts_at_zero = hides_padding = True
    layers = ("InternVLVisionLayer", "BasicTransformerBlock")
    refused = ("return_cls_only",)

    def _fitted(self, layout: Layout) -> Layout:
        if len(layout.cameras()) > (most := layout.config["max_views"]):
            raise InputError(
                f"This evo1 model takes up to {most} cameras. Drop one with data.cameras.OLD=null."
            )
        return layout

    def _while_running(self) -> dict[str, Any]:
        own = {"use_flash_attn": False, "enable_gradient_checkpointing": False}
        return super()._while_running() | own

    def _equip(self) -> None:
        sizes = self.sizes
        self._attach(sizes.embed_dim, (sizes.chunk_size, sizes.max_action_dim), _Expert)

    @property
    def backbone(self) -> Any:
        return self.model.model.embedder

    def _encode(self, batch: Batch) -> Features:
        images = self.model._collect_image_batches(batch)
        tokens, mask = self.model.model.get_vl_embeddings(*images, batch["task"])
        return {
            "tokens": padded(tokens, self.sizes.max_text_length),
            "mask": padded(mask, self.sizes.max_text_length),
            "state": self.model._prepare_state(batch)[0],
            "pooled": pooled(tokens, mask),
        }

    def _finisher(self, state: Tensor) -> Callable[[Tensor], Tensor]:
        finish = super()._finisher(state)
        return lambda chunk: finish(padded(chunk, self.sizes.max_action_dim, 2))

    def _denoiser(self, features: Features) -> Denoiser:
        head, state = self.model.model.action_head, features["state"]
        body = self.model._get_embodiment_ids({}, len(state))
        context, hidden, _ = head._prepare_context(
            features["tokens"], state, body, features["mask"]
        )

        def denoise(x: Tensor, t: Tensor) -> Tensor:
            tokens, clock = (
                head._project_actions(x, body),
                head.time_pos_enc(1000)[0, bucket(t, 999)],
            )
            for block in head.transformer_blocks:
                tokens = block(tokens, context, clock, hidden)
            joined = head.norm_out(tokens).flatten(1)
            joined = head.seq_pool_proj(joined) if head.horizon > 1 else joined
            return head.mlp_head(joined, body).view(x.shape)

        return denoise
