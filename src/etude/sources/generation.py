"""Experience for a pipeline: groups of samples for each prompt, or pictures with captions."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude.algorithms.generation import GenerationConfig
from etude.core import seeds
from etude.core.batch import Batch, concat, per_row, select, to_device
from etude.core.errors import InputError, NonFiniteError
from etude.core.rng import Rng
from etude.data import captions, shapes
from etude.data.images import resized
from etude.data.prompts import Problem
from etude.policies.diffusion.policy import DiffusionPolicy
from etude.rewards.pictures import PictureScorer
from etude.rewards.reward import Failures
from etude.sources.language.groups import GroupSource
from etude.sources.language.posing import Deck

_HOST = torch.device("cpu")


class PictureSource(GroupSource):
    """Its batches are on the host, and hold embedded prompts, so a learner needs no encoder."""

    def __init__(self, policy: DiffusionPolicy, deck: Deck, seed: int, units: range) -> None:
        super().__init__(deck, seed, units)
        self.policy = policy

    def _next(self, size: int, version: int) -> tuple[list[Problem], Batch]:
        """Return the problem of each unit, and the ids and the `key` of `size` rows for each."""
        problems = [self.deck.draw(self.seed, self.clock + unit).problem for unit in self.units]
        ids = self._ids(torch.arange(len(problems)).repeat_interleave(size), version)
        keys = seeds.keys(seeds.key(self.seed, "sample"), ids["episode"].numpy())
        return problems, ids | {"key": torch.from_numpy(keys)}

    @staticmethod
    def costs(batch: Batch) -> list[int]:
        return batch["obs"]["prompt"].bincount().tolist()


class SampleSource(PictureSource):
    """Draws and scores the groups `units` of each batch, and counts the steps of them all."""

    def __init__(
        self, scorer: PictureScorer, failures: Failures, groups: GenerationConfig, *arguments: Any
    ) -> None:
        super().__init__(*arguments)
        self.scorer, self.failures, self.groups = scorer, failures, groups
        self.sampler = self.policy.sampler
        self.trained = groups.trained_steps or self.sampler.flow_steps - 1

    def _chains(self, obs: Batch, rng: Rng) -> tuple[Tensor, Batch]:
        """The first steps are learned from, as the last hardly explore."""
        chain, logprob = self.policy.explore(obs, rng, self.sampler)
        points = self.policy.grid(len(chain), self.sampler) | {"latents": chain}
        first = {name: values[:, : self.trained] for name, values in points.items()}
        following = chain[:, 1 : self.trained + 1]
        return chain[:, -1], {
            "obs": first,
            "action": following,
            "logprob": logprob[:, : self.trained],
        }

    def _results(self, obs: Batch, rng: Rng) -> tuple[Tensor, Batch]:
        """Put new noise on each sample, at some of the grid's times, and note the `velocity`."""
        policy, sampler = self.policy, self.sampler
        clean = policy.solve(obs, policy.noise(rng), sampler)
        chosen = rng.uniform(sampler.flow_steps).argsort(dim=1, stable=True)[:, : self.trained]
        grid = policy.grid(len(clean), sampler)
        points = {name: grid[name].gather(1, chosen) for name in ("time", "timestep")}
        noise = rng.normal(self.trained, *clean.shape[1:])
        target = clean[:, None].expand_as(noise)
        points["latents"] = x = target.lerp(noise, per_row(points["time"], noise))
        each = zip(x.split(1, 1), points["timestep"].split(1, 1), strict=True)
        with policy.autocast():
            velocity = torch.cat([policy.velocity(obs, *point, sampler) for point in each], 1)
        return clean, {"obs": points, "action": target, "velocity": velocity}

    @torch.no_grad()
    def _draw(self, obs: Batch, keys: Tensor) -> tuple[np.ndarray, Batch]:
        policy, size, parts = self.policy, self.sampler.batch_size, []
        draw = self._chains if self.groups.learns_from == "chains" else self._results
        obs, keys = to_device((obs, keys), policy.device)
        with policy.trail.in_place_of(policy) if policy.trail else contextlib.nullcontext():
            for rows in (slice(start, start + size) for start in range(0, len(keys), size)):
                clean, part = draw(select(obs, rows), Rng(keys[rows]))
                if not clean.isfinite().all():
                    raise NonFiniteError(
                        "A sample's latents are not finite. Lower algorithm.lr, or set "
                        "backend.precision=fp32."
                    )
                parts.append(to_device((policy.family.decode(clean), part), _HOST))
        pixels, batch = concat(parts)
        return pixels.numpy(), batch

    def collect(self, version: int) -> Batch:
        size = self.groups.group_size
        problems, ids = self._next(size, version)
        obs = self.policy.observe(list(map(captions.text_of, problems)), size, self.sampler)
        pixels, batch = self._draw(obs, ids["key"])
        rewards = self.scorer.score(pixels, [problem for problem in problems for _ in range(size)])
        self.failures.check(rewards)
        for reward in rewards:
            total = {"reward": reward.total} if reward.failure is None else {"failed": 1}
            parts = {n if n == "success" else f"reward/{n}": x for n, x in reward.parts.items()}
            for name, value in (total | parts).items():
                self._recent[name].append(value)
        self.clock += self.groups.prompts
        self.steps += self.groups.prompts * size
        failed = torch.tensor([reward.failure is not None for reward in rewards])
        scored = {
            "reward": torch.tensor([reward.total for reward in rewards]).nan_to_num(),
            "failed": failed,
            "weight": (~failed).float()[:, None].repeat(1, self.trained),
        }
        return batch | ids | scored | {"obs": obs | batch["obs"]}


class CaptionSource(PictureSource):
    """Yields its units of `size` examples. A row's action is a picture's latents."""

    def __init__(self, data: captions.CaptionsConfig, size: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.data, self.size = data, size

    def _pixels(self, problems: Sequence[Problem], keys: Tensor) -> Tensor:
        size = self.policy.family.size(self.policy.sampler)
        if self.data.path is not None:
            return torch.stack([captions.pixels_of(problem, size) for problem in problems])
        if len(size) > 2:
            raise InputError("data.task=shapes has no videos to fine-tune on. Set data.path.")
        drawn = shapes.examples([problem.row for problem in problems], keys, self.data.looseness)
        return resized(drawn, (size[0], size[1]))

    @torch.no_grad()
    def batch(self, problems: Sequence[Problem], keys: Tensor, dropout: float = 0.0) -> Batch:
        policy = self.policy
        # Keys of their own, as the loss draws from `keys`.
        content, dropping = (
            torch.from_numpy(seeds.keys(seeds.key(use), keys.numpy())) for use in ("draw", "drop")
        )
        pixels = self._pixels(problems, content).split(policy.sampler.batch_size)
        clean = torch.cat([policy.family.encode(part.to(policy.device)).cpu() for part in pixels])
        dropped = (Rng(dropping).uniform() < dropout).tolist()
        texts = ["" if no else captions.text_of(p) for p, no in zip(problems, dropped, strict=True)]
        return {
            "obs": policy.observe(texts, 1, None),
            "action": clean[:, None],
            "key": keys,
            "weight": torch.ones(len(keys)),
            "mask": torch.ones(len(keys), 1, dtype=torch.bool),
        }

    def collect(self, version: int) -> Batch:
        problems, ids = self._next(1, version)
        self.steps = self.clock = self.clock + self.size
        return ids | self.batch(problems, ids["key"], self.data.caption_dropout)
