"""What the algorithms for images and videos share. A sample's reward goes to each of its steps."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field, PositiveInt

from etude.algorithms.advantages import all_equal_in_group, centred, group_relative
from etude.core.batch import Batch, Shared
from etude.core.interfaces import Algorithm, Context, GroupConfig, Model, Outputs, Policy


class GenerationConfig(GroupConfig):
    learns_from: ClassVar[Literal["chains", "results"]]
    """The steps by which samples were drawn, or finished samples with new noise on them."""

    lr: float = Field(3e-4, ge=0)
    group_size: int = Field(24, ge=2)
    trained_steps: PositiveInt | None = None
    """How many of each sample's rollout.flow_steps are learned from; null is all but one."""
    spread: Literal["group", "batch"] = "batch"
    """Whose standard deviation divides a reward's distance from its group's mean."""
    advantage_clip: float = Field(5.0, gt=0)
    """Advantages are cut off at this size."""
    kl_coef: float = Field(0.0, ge=0)
    """Weight of the distance from the starting model; 0 keeps no reference model."""


def _step_by_step(batch: Any, steps: int) -> Any:
    """Make a row of each step: [B, K, ...] becomes [B × K, 1, ...], and [B] is repeated."""
    if isinstance(batch, Shared):
        return batch
    if isinstance(batch, dict):
        return {key: _step_by_step(value, steps) for key, value in batch.items()}
    if isinstance(batch, list):
        return [item for item in batch for _ in range(steps)]
    if batch.ndim < 2:
        return batch.repeat_interleave(steps) if batch.ndim else batch
    return batch.flatten(0, 1)[:, None]


class GenerationAlgorithm(Algorithm):
    """Its prepared rows are single steps, so a micro-batch counts passes of the transformer."""

    Config: ClassVar[type[GenerationConfig]] = GenerationConfig
    _steps = 1

    def models(self, policy: Policy) -> dict[str, Model]:
        models = super().models(policy)
        if self.config.kl_coef:
            models["reference"] = Model(policy.reference(), "frozen")
        return models

    def rows_per_step(self) -> int | None:
        size: int | None = self.config.minibatch_size
        return size and size * self._steps

    def _advantage(self, batch: Batch, ctx: Context) -> torch.Tensor:
        if self.config.spread == "group":
            return group_relative(batch, self.config)
        reward, share = batch["reward"], (~batch["failed"]).float()
        share = share / ctx.sum(share)
        variance = ctx.sum(share * (reward - ctx.sum(share * reward)).square())
        return centred(batch, self.config) / (variance.sqrt() + 1e-4)

    def prepare(self, batch: Batch, ctx: Context) -> Batch:
        limit, equal = self.config.advantage_clip, all_equal_in_group(batch).float()
        ctx.log("equal_groups", ctx.sum(equal) / ctx.sum(torch.ones_like(equal)))
        advantage = self._advantage(batch, ctx).clamp(-limit, limit)
        self._steps = batch["weight"].shape[1]
        return _step_by_step(batch | {"advantage": advantage}, self._steps)

    def forward(self, models: Mapping[str, Any], minibatch: Batch) -> Outputs:
        outputs = super().forward(models, minibatch)
        if self.config.kl_coef:
            with torch.no_grad():
                reference = models["reference"].evaluate(minibatch["obs"], minibatch["action"])
            outputs |= {f"reference_{name}": value for name, value in reference.items()}
        return outputs


def mean_square(x: torch.Tensor) -> torch.Tensor:
    """Return [B, K] of [B, K, ...]."""
    return x.square().flatten(2).mean(2)
