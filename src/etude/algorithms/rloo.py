"""REINFORCE Leave-One-Out (arXiv:2402.14740): a completion is one action, and the other samples
of its group are its baseline. The clip acts only if a batch is used for several steps.
"""

from etude.algorithms.grpo import GRPO
from etude.algorithms.losses import Estimator
from etude.algorithms.tokens import Place


class RLOO(GRPO):
    class Config(GRPO.Config):
        name: str = "rloo"
        advantage: str = "leave_one_out"
        loss: str = "sequence"
        kl_estimator: Estimator = "k1"
        kl_in: Place = "reward"
