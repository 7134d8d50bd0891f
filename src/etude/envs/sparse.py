"""`env.sparse`: an episode ends at its first success, which pays 1. Nothing else pays."""

from typing import Any

import gymnasium as gym

from etude.core.errors import InputError
from etude.envs.base import success_of
from etude.envs.stepper import require_step_result


def require_success(info: dict[str, Any]) -> Any:
    if "success" not in info:
        raise InputError(
            "env.sparse=true pays for success, and the environment reports none. Put 'success' "
            "into the info of an episode's last step at least, or set env.sparse=false."
        )
    return info["success"]


class Sparse(gym.Wrapper):
    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, _, terminated, truncated, info = require_step_result(self.env.step(action))
        won = bool(success_of(info).get("success", False))
        if terminated or truncated:
            require_success(success_of(info))
        return obs, float(won), terminated or won, truncated, info
