"""Dr. GRPO (arXiv:2503.20783): GRPO without its divisions by a group's deviation and by length."""

from etude.algorithms.grpo import GRPO
from etude.algorithms.tokens import Average


class DrGRPO(GRPO):
    class Config(GRPO.Config):
        name: str = "dr-grpo"
        advantage: str = "centred"
        average: Average = "constant"
