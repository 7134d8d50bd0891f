"""DAPO (arXiv:2503.14476): GRPO without a KL term, changed in four ways for long answers."""

from typing import Literal

from pydantic import Field, NonNegativeInt

from etude.algorithms.grpo import GRPO
from etude.algorithms.tokens import Average


class DAPO(GRPO):
    class Config(GRPO.Config):
        name: str = "dapo"
        clip_high: float | None = Field(0.28, gt=0)  # clip-higher
        refills: int = Field(10, ge=0)  # dynamic sampling
        average: Average = "token"  # the token-level loss
        overlong_tokens: NonNegativeInt | Literal["auto"] = "auto"  # soft overlong punishment
