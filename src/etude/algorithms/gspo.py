"""Group Sequence Policy Optimization (arXiv:2507.18071): GRPO with one ratio for each sequence.

That ratio is the geometric mean of the tokens' ratios, and so stays far closer to 1.
"""

from pydantic import Field

from etude.algorithms.grpo import GRPO


class GSPO(GRPO):
    class Config(GRPO.Config):
        name: str = "gspo"
        loss: str = "sequence_mean"
        clip: float = Field(3e-4, gt=0)
        clip_high: float | None = Field(4e-4, gt=0)
