"""Teleoperators. One is called at every step, and returns its action or lets the policy act."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from pydantic import Field, PositiveInt

from etude.core import registry
from etude.core.config import Config
from etude.core.embodiment import Observation
from etude.core.errors import InputError
from etude.envs.embodied.scenes import World


class TeleopConfig(Config):
    name: str = "scripted"
    """scripted, which takes over with the environment's expert, or module:Class."""
    tolerance: float = Field(0.5, ge=0)
    """How far an action may be from the expert's, in any dimension, before it takes over."""
    hold: PositiveInt = 4
    """The steps for which it then stays in control."""


class Scripted:
    """Stands in for a person who knows what the expert would do."""

    def __init__(self, config: TeleopConfig) -> None:
        self.config, self._left = config, 0

    def reset(self) -> None:
        self._left = 0

    def __call__(
        self, obs: Observation, proposed: np.ndarray | None, expert: np.ndarray
    ) -> np.ndarray | None:
        strays = proposed is None or np.abs(proposed - expert).max() > self.config.tolerance
        if strays and not self._left:
            self._left = self.config.hold
        if not self._left:
            return None
        self._left -= 1
        return expert


def require_expert(world: World, why: str) -> None:
    if not world.has_expert:
        raise InputError(
            f"{why} needs a scripted expert, and {world.id} has none. Give the environment a "
            "method expert() that returns the next action."
        )


def teleoperator(config: TeleopConfig, world: World) -> Callable[[], Any]:
    """Return what builds one for an environment."""
    if config.name == "scripted":
        require_expert(world, "teleop.name=scripted")
        return functools.partial(Scripted, config)
    found = registry.import_object(config.name, "teleop.name") if ":" in config.name else None
    if not (isinstance(found, type) and hasattr(found, "reset") and "__call__" in dir(found)):
        raise InputError(
            f"teleop.name={config.name} must be scripted, or module:Class with the methods reset() "
            "and __call__(obs, proposed, expert)."
        )
    return found
