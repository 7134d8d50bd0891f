"""SAC-Flow (arXiv:2509.25756): SAC through every step of a gated flow.

The loss is SAC's, with the density of the whole path as the log-probability. A path has the entropy
of all its steps, so the target is higher than for a single normal.
"""

from typing import Literal

from etude.algorithms.sac import SAC


class SACFlow(SAC):
    class Config(SAC.Config):
        name: str = "sac-flow"
        target_entropy: float | Literal["auto", "none"] = 0.0

    policy_keys = {"name": "gated-flow"}  # noqa: RUF012
