"""A pipeline as a policy. Its actions are denoising steps, and only its transformers learn.

An observation has a table of `prompts`, each row's index `prompt`, and K points for each row:
`latents` [B, K, ...] at the `timestep` [B, K]. For steps that are normals it also has their `time`,
`rate` and `deviation` [B, K], and the action is the points that follow.
"""

import contextlib
import copy
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from etude.core import shards
from etude.core.batch import Batch, Shared, concat, per_row, select, to_device
from etude.core.errors import InputError
from etude.core.interfaces import Context, Outputs, Policy
from etude.core.rng import Rng
from etude.policies import lora
from etude.policies.denoising import Steps, sde_deviation
from etude.policies.diffusion.config import SamplerConfig
from etude.policies.diffusion.families import Family
from etude.policies.diffusion.trail import Trail

_CACHED_BYTES = 2**28  # of embedded prompts


class DiffusionPolicy(Policy):
    """`sampler` is how it draws in training, and `showing` how it does to be looked at."""

    traceable = False
    draws = True
    """If not, as on a cluster's learners, its encoders and its VAE stay off the device."""

    def __init__(self, family: Family, sampler: SamplerConfig, showing: SamplerConfig) -> None:
        super().__init__()
        self.family, self.sampler, self.showing = family, sampler, showing
        self.autocast: Callable[[], Any] = contextlib.nullcontext
        self.trail: Trail | None = None
        self._embedded: dict[str, dict[str, Tensor]] = {}
        for name, transformer in family.parts(trained=True).items():
            self.add_module(name, transformer.requires_grad_(True))
        for part in family.parts(trained=False).values():
            part.requires_grad_(False).eval()
        self._freeze_unused()

    def _freeze_unused(self) -> None:
        for transformer in self.transformers().values():
            for layer in self.family.unused(transformer):
                layer.requires_grad_(False)

    def transformers(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.family.parts(trained=True)}

    def blocks(self) -> list[nn.Module]:
        return [
            b for each in self.transformers().values() for b in getattr(each, self.family.blocks)
        ]

    def add_lora(self, rank: int, alpha: float | None, targets: Sequence[str]) -> None:
        for transformer in self.transformers().values():
            lora.add_adapters(transformer, rank, alpha, targets, [] if targets else self.blocks())
        self._freeze_unused()

    def reference(self) -> Self:
        # A weight without values is yet to be sharded, which each model does for itself.
        frozen = (p for p in self.parameters() if not (p.requires_grad or p.is_meta))
        shared: dict[int, Any] = {id(p): p for p in frozen}
        twin = copy.deepcopy(self, shared | {id(self.trail): None, id(self._embedded): {}})
        lora.switch_off(twin)
        return twin

    def to(self, *arguments: Any, **options: Any) -> Self:
        """Also move the encoders and the VAE, which are no part of what a backend sees."""
        for part in self.family.parts(trained=False).values() if self.draws else ():
            part.to(*arguments, **options)
        return super().to(*arguments, **options)

    def update_statistics(self, batch: Batch, ctx: Context) -> None:
        if self.trail is not None:
            self.trail.follow(self)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def _embed(self, text: str) -> dict[str, Tensor]:
        """Each on its own, so that no rounding depends on what else is in a batch."""
        if text in self._embedded:
            return self._embedded[text]
        length = self.sampler.text_length or self.family.text_length
        found = {n: x.cpu() for n, x in self.family.embed(text, length, self.device).items()}
        if len(self._embedded) * sum(x.nbytes for x in found.values()) < _CACHED_BYTES:
            self._embedded[text] = found
        return found

    @torch.no_grad()
    def observe(self, texts: Sequence[str], repeats: int, sampler: SamplerConfig | None) -> Batch:
        """Return rows for each text. Only with a `sampler` can they be guided."""
        text = concat([self._embed(each) for each in texts])
        length = torch.full((len(texts),), text["encoder_hidden_states"].shape[1])
        prompts = Shared(text=text, length=length)
        if sampler and sampler.guidance > 1:
            prompts["negative"] = concat([self._embed(sampler.negative_prompt)] * len(texts))
        return {"prompts": prompts, "prompt": torch.arange(len(texts)).repeat_interleave(repeats)}

    def velocity(self, obs: Batch, x: Tensor, timestep: Tensor, sampler: SamplerConfig) -> Tensor:
        """Return the guided velocity of the points [B, K, ...], each by its own transformer."""
        prompt = obs["prompt"].repeat_interleave(x.shape[1])
        points, timestep, boundary = x.flatten(0, 1), timestep.flatten(), self.family.boundary()
        late = torch.zeros_like(prompt).bool() if boundary is None else timestep < boundary
        scales = sampler.guidance, sampler.guidance_2 or sampler.guidance
        total = torch.zeros_like(points)
        for each, mine, scale in zip(self.transformers().values(), (~late, late), scales):  # noqa: B905
            if not len(rows := mine.nonzero()[:, 0]):
                if not any(map(shards.is_sharded, each.parameters())):
                    continue
                rows = rows.new_zeros(1)  # the other ranks wait for this one's weights
            given = {"hidden_states": points[rows], "timestep": timestep[rows]}
            told, *plain = (
                each(**given, **select(text, prompt[rows]), return_dict=False)[0].float()
                for text in map(obs["prompts"].get, ("text", "negative"))
                if text
            )
            guided = plain[0] + scale * (told - plain[0]) if plain else told
            total = total.index_add(0, rows, guided * per_row(mine[rows], guided))
        if torch.is_grad_enabled() and not total.requires_grad:  # all steps of a frozen transformer
            trained = (p for p in self.parameters() if p.requires_grad)
            total = total + sum(p.flatten()[:0].sum() for p in islice(trained, 1))
        return total.view_as(x)

    def evaluate(self, obs: Batch, action: Tensor) -> Outputs:
        """`logprob` [B, K] is a mean over a point's entries, as in Flow-GRPO."""
        x = obs["latents"]
        velocity = self.velocity(obs, x, obs["timestep"], self.sampler)
        if "deviation" not in obs:
            return {"velocity": velocity}
        steps = Steps(obs["time"], obs["rate"], per_row(obs["deviation"], x))
        mean = steps.mean(x, velocity)
        logprob = steps.score(action, mean)[0].flatten(2).mean(2)
        return {"velocity": velocity, "mean": mean, "logprob": logprob}

    def imitate(self, obs: Batch, clean: Tensor, keys: Tensor) -> Tensor:
        """Return [B, 1], the error of flow matching at a time drawn as SD3 does."""
        rng, config = Rng(keys), self.family.pipeline.scheduler.config
        odds = rng.normal(1).exp() * config.get("flow_shift", config.get("shift"))
        t, noise = odds / (1 + odds), rng.normal(*clean.shape[1:])
        x = clean.lerp(noise, per_row(t, clean))
        velocity = self.velocity(obs, x, t * config.num_train_timesteps, self.sampler)
        return (velocity - (noise - clean)).square().flatten(2).mean(2)

    def grid(self, rows: int, sampler: SamplerConfig) -> Batch:
        """Return what an observation says of the steps, all [rows, K]."""
        scheduler = self.family.schedule(sampler, self.device)
        times = scheduler.sigmas.to(self.device)
        t, rate = times[:-1], 1 / -times.diff()
        deviation = sde_deviation(t, rate, sampler.noise_level, 1 - float(times[1]))
        steps = {"timestep": scheduler.timesteps, "time": t, "rate": rate, "deviation": deviation}
        return {name: values.expand(rows, -1) for name, values in steps.items()}

    def noise(self, rng: Rng) -> Tensor:
        return rng.normal(*self.family.latent_shape(self.sampler))

    @torch.no_grad()
    def explore(self, obs: Batch, rng: Rng, sampler: SamplerConfig) -> tuple[Tensor, Tensor]:
        """Return a chain [B, K + 1, ...] of the SDE, and its steps' `logprob`."""
        start = self.noise(rng)[:, None]
        grid = self.grid(len(start), sampler)

        def field(x: Tensor, t: Tensor) -> Tensor:
            timestep = grid["timestep"].gather(1, (grid["time"] - t).abs().argmin(1, keepdim=True))
            with self.autocast():
                return self.velocity(obs, x, timestep, sampler)

        steps = Steps(grid["time"], grid["rate"], per_row(grid["deviation"], start))
        chain, logprobs = steps.sample(field, start, rng)
        return chain, torch.cat([step.flatten(2).mean(2) for step in logprobs], 1)

    @torch.no_grad()
    def solve(self, obs: Batch, noise: Tensor, sampler: SamplerConfig) -> Tensor:
        """Return the latents to which the pipeline's own scheduler takes `noise`."""
        scheduler, x = self.family.schedule(sampler, self.device), noise
        for timestep in scheduler.timesteps:
            with self.autocast():
                velocity = self.velocity(obs, x[:, None], timestep.expand(len(x), 1), sampler)
            x = scheduler.step(velocity[:, 0], timestep, x, return_dict=False)[0]
        return x

    @torch.no_grad()
    def draw(self, texts: Sequence[str], keys: Tensor, *, explore: bool = False) -> np.ndarray:
        """Return a sample of each text, from the noise that `noise(Rng(keys))` gives."""
        obs = to_device(self.observe(texts, 1, self.showing), self.device)
        rng = Rng(keys.to(self.device))
        if explore:
            latents = self.explore(obs, rng, self.showing)[0][:, -1]
        else:
            latents = self.solve(obs, self.noise(rng), self.showing)
        return self.family.decode(latents).cpu().numpy()

    def predict(self, obs: Any, *, deterministic: bool = True) -> np.ndarray:
        """Return a prompt's uint8 image [H, W, 3] or video [F, H, W, 3], or those of a list."""
        texts = [obs] if isinstance(obs, str) else obs
        if not (isinstance(texts, list) and texts and all(isinstance(t, str) for t in texts)):
            raise InputError(f"predict got {obs!r:.60}. Give a prompt as text, or a list of them.")
        size = (len(texts),)
        keys = torch.zeros(size, dtype=torch.long) if deterministic else torch.randint(2**62, size)
        drawn = self.draw(texts, keys)
        return drawn[0] if isinstance(obs, str) else drawn
