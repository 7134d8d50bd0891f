"""GRPO with resample-on-correct (rStar2-Agent, arXiv:2508.20722).

It samples more episodes than it trains on. Wrong ones are kept as they come, and of the right ones
those with the fewest faults, so that a right answer does not reward the mistakes on its way.
"""

from collections.abc import Sequence
from typing import Self

import torch
from pydantic import Field, model_validator

from etude.algorithms.grpo import GRPO
from etude.algorithms.tokens import Average
from etude.core.batch import Batch
from etude.core.interfaces import Context

_AT_LEAST = 2


def resampled(rewards: Sequence[float], faults: Sequence[float], keep: int) -> list[int]:
    """Return which of a group's episodes stay. Right and wrong keep their shares, or 2 each."""
    right = sorted((i for i, reward in enumerate(rewards) if reward > 0), key=faults.__getitem__)
    wrong = [i for i, reward in enumerate(rewards) if reward <= 0]
    if len(rewards) <= keep:
        return right + wrong
    least = min(_AT_LEAST, keep // 2)
    share = max(round(len(wrong) * keep / len(rewards)), min(least, len(wrong)))
    share = min(share, keep - min(least, len(right)))
    return right[: keep - share] + wrong[:share]


class ResampleOnCorrect(GRPO):
    class Config(GRPO.Config):
        name: str = "grpo-roc"
        group_size: int = Field(32, ge=2)
        keep: int = Field(16, ge=2)
        """Episodes of each group that are trained on. The agent's note `faults` ranks them."""
        clip_high: float | None = Field(0.28, gt=0)
        average: Average = "token"

        @model_validator(mode="after")
        def _keeps_what_there_is(self) -> Self:
            if self.keep > self.group_size:
                raise ValueError(
                    f"algorithm.keep={self.keep} is more than algorithm.group_size="
                    f"{self.group_size}. Lower it, usually to half of that."
                )
            return self

    def estimate(self, batch: Batch, ctx: Context) -> Batch:
        notes, kept = batch["meta"].get("notes"), torch.zeros_like(batch["failed"])
        for group in batch["group"].unique():
            rows = ((batch["group"] == group) & ~batch["failed"]).nonzero()[:, 0]
            faults = [notes[row].get("faults", 0.0) if notes else 0.0 for row in rows.tolist()]
            kept[rows[resampled(batch["reward"][rows].tolist(), faults, self.config.keep)]] = True
        left_out = {"failed": ~kept, "weight": batch["weight"] * kept[:, None]}
        return super().estimate(batch | left_out, ctx)
