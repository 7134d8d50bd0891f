"""Cosmos3 as a world action model: one flow denoises the actions and the video that they cause.

The video's latents travel with the chunk, as further rows of it. They are never scored.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from etude.core.rng import Rng
from etude.policies.embodied.families.lerobot.base import Batch, padded
from etude.policies.embodied.families.lerobot.flowing import (
    Denoiser,
    LerobotFlow,
    UnevenExpert,
    bucket,
    shifted,
)
from etude.policies.embodied.families.lerobot.layout import Layout
from etude.policies.embodied.network import Features

_POOLED = 4  # the critic sees the frame's latents on a grid of this side


class _Expert(UnevenExpert):
    horizon: int
    scheduler: Any
    """Makes lerobot's solver, UniPC."""
    times: tuple[str, float]
    """The distribution of times in training, and their shift."""

    def training_time(self, rng: Rng) -> tuple[Tensor, float]:
        (kind, shift), t = self.times, rng.uniform(1)
        if kind == "waver":
            t = 1 - t - 1.29 * ((math.pi / 2 * t).cos().square() - 1 + t)
        return shifted(rng.normal(1).sigmoid() if kind == "logitnormal" else t, shift), 1.0

    def _clean(self, percept: Any, target: Tensor, noise: Tensor) -> Tensor:
        """A batch has no later frames, so the video is the model's own guess."""
        with torch.no_grad():
            guess = noise - percept.velocity(noise, noise.new_ones(len(noise), 1))
        chunk = super()._clean(percept, target, noise)[:, :, : self.horizon]
        return torch.cat([chunk, guess[:, :, self.horizon :]], 2)

    def decode(self, percept: Any, noise: Tensor) -> Tensor:
        """Noise for the chunk alone is joined by the same noise for the video every time."""
        x = Rng(noise.new_zeros(len(noise), dtype=torch.long)).normal(*self.padded)
        x[:, : max(noise.shape[1], self.horizon)] = noise
        solver = self.scheduler(x.device)
        for clock in solver.timesteps:
            t = (clock / solver.config.num_train_timesteps).expand(len(x), 1)
            x = solver.step(percept.velocity(x[:, None], t)[:, 0], clock, x).prev_sample
        return percept.finish(x[:, : self.shape[0], : self.shape[1]])

    def sample(self, percept: Any, rng: Rng | None) -> tuple[Tensor, Tensor, Tensor]:
        """UniPC's steps have no likelihood, so only acting without `rng` takes them."""
        if rng is not None:
            return super().sample(percept, rng)
        noise = percept.summary.new_zeros(len(percept.summary), 1, self.padded[1])
        return noise, (chunk := self.decode(percept, noise)), torch.zeros_like(chunk)


class Cosmos3(LerobotFlow):
    kind, types, extra = "cosmos3", ("cosmos3_nano", "cosmos3_edge"), "cosmos3"
    steps_key = "num_inference_steps"
    layers = ("Qwen3VLMoTDecoderLayer", "Nemotron3DenseVLMoTDecoderLayer")

    def _limits(self, stated: dict[str, Any]) -> list[tuple[float, float]]:
        size = self.embodiment.action_size
        return [
            (size, size) if stated["use_state"] else (0, math.inf),
            (1, stated["max_action_dim"]),
        ]

    def _fitted(self, layout: Layout) -> Layout:
        fps = self.embodiment.fps or layout.config["fps"]
        size = layout.config["view_size"] or next(iter(self.embodiment.cameras.values()))
        return layout.changed(fps=fps, view_size=size, load_action_modules=True)

    def _while_running(self) -> dict[str, Any]:
        return super()._while_running() | {self.steps_key: self.config.flow_steps}

    def _equip(self) -> None:
        omni, sizes = self.model.model, self.sizes
        omni.network.vae.requires_grad_(False)
        self.room = self._room()
        blank = self._blind(torch.zeros(1, self.embodiment.state_size))
        self.video = sizes.vae.z_dim, *blank["video_grid_thw_gen"][0].tolist()
        rows = sizes.chunk_size + math.ceil(math.prod(self.video) / sizes.max_action_dim)
        head = self._attach(self.video[0] * _POOLED**2, (rows, sizes.max_action_dim), _Expert)
        self.horizon = head.horizon = sizes.chunk_size
        head.scheduler = omni.make_scheduler
        head.grid = head.scheduler("cpu").sigmas
        shift = sizes.training_shift
        if isinstance(shift, dict):
            shift = shift[omni.get_resolution_tier(*blank["pixel_values_videos_gen"].shape[-2:])]
        head.times = sizes.video_time_distribution, shift

    @property
    def backbone(self) -> Any:
        """The autoencoder, and what reads the prompt."""
        network = self.model.model.network
        weights = network.mot_backbone.named_parameters()
        generating = set(network._gen_stream_modules)
        reading = nn.ParameterList(x for k, x in weights if not generating & set(k.split(".")))
        return nn.ModuleList([network.vae, reading])

    def adaptable(self) -> Any:
        return self.model.model.network.mot_backbone.model.language_model

    def _encode(self, batch: Batch) -> Features:
        grid = batch["video_grid_thw_gen"]
        frame = self.model.model.network.encode_video(batch["pixel_values_videos_gen"], grid)
        prompts = (
            side + part for side in ("", "negative_") for part in ("input_ids", "attention_mask")
        )
        features = {key: padded(batch[key], self.room) for key in prompts}
        features |= {"state": self.model.prepare_state(batch)} if self.sizes.use_state else {}
        return features | {
            "frame": frame,
            "grid": grid.contiguous(),
            "seconds": batch["second_per_grid_ts_gen"],
            "pooled": nn.functional.adaptive_avg_pool2d(frame[:, :, 0], _POOLED).flatten(1),
        }

    def _denoiser(self, features: Features) -> Denoiser:
        omni, sizes, grid = self.model.model, self.sizes, features["grid"]
        pair = self.upstream("lerobot.policies.cosmos3.modeling_cosmos3").FlowState
        count, video_size = self.horizon + sizes.use_state, math.prod(self.video)
        plan = omni.build_sequence_plan(grid, count)

        def prompt(side: str) -> tuple[Tensor, Tensor, Tensor]:
            length = int(features[f"{side}attention_mask"].sum(1).max())
            ids, mask = (features[side + k][:, :length] for k in ("input_ids", "attention_mask"))
            offset = plan.action_start_frame_offset
            places = omni.network.get_rope_index(
                ids, grid, features["seconds"], count, offset, mask
            )
            return ids, places, mask

        def told(given: tuple[Tensor, ...], x: Any, clock: Tensor) -> Tensor:
            found = omni.mask_velocity(omni.predict_velocity(x, clock, clock, plan, *given), plan)
            chunk = omni.unpack_actions(found.actions)
            return torch.cat([chunk.flatten(1), found.video_latents.flatten(1)], 1)

        positive, negative = prompt(""), prompt("negative_")

        def denoise(x: Tensor, t: Tensor) -> Tensor:
            video = x[:, self.horizon :].flatten(1)[:, :video_size].unflatten(1, self.video)
            chunk = padded(x[:, : self.horizon, : self.embodiment.action_size], x.shape[2], 2)
            noisy = pair(
                torch.cat([features["frame"], video[:, :, 1:]], 2),
                omni.pack_actions(chunk, features.get("state")),
            )
            velocity = told(positive, noisy, clock := bucket(t, sizes.num_train_timesteps))
            if sizes.guidance_scale != 1:
                low, high = sizes.guidance_interval or (-math.inf, math.inf)
                guided = told(negative, noisy, clock).lerp(velocity, sizes.guidance_scale)
                velocity = guided.where(((low < clock) & (clock < high))[:, None], velocity)
            return padded(velocity, x[0].numel()).view(x.shape)

        return denoise
