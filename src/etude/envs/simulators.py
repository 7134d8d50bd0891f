"""Opens the simulator that an `env.id` names, here or in its own interpreter."""

import contextlib
import difflib
import importlib.util
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from etude.core import registry
from etude.core.errors import InputError
from etude.envs import homes
from etude.envs.base import Benchmark
from etude.envs.bridge import Bridge, Place
from etude.sims import catalog
from etude.sims.base import Facts, SimError, Simulator
from etude.sims.isaaclab import IsaacLab, is_isaac_lab

if TYPE_CHECKING:
    from etude.envs.factory import EnvConfig


def is_simulator(env_id: str) -> bool:
    """A name that the user has registered comes first."""
    own = env_id in gym.registry or registry.is_registered("env", env_id)
    return catalog.split(env_id)[0] in catalog.ADAPTERS and not own


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except SimError as error:
        raise InputError(str(error)) from None


def is_here(adapter: type[Simulator]) -> bool:
    return importlib.util.find_spec(adapter.package.module.partition(".")[0]) is not None


def place_of(config: "EnvConfig") -> Place | None:
    """Unless the recipe says, take what `etude doctor` installed if this Python lacks it."""
    if config.python or config.url:
        return Place(config.python, config.url)
    adapter = catalog.adapter(catalog.split(str(config.id))[0])
    if not is_here(adapter) and (python := homes.installed_python(adapter.name)):
        return Place(python)
    apart = adapter.alone or getattr(config, "offload", False)
    return Place(sys.executable, foreign=False) if apart else None


def adopted(config: "EnvConfig", given: Any) -> Simulator | None:
    """Return the adapter around an Isaac Lab environment that the user has built."""
    if not is_isaac_lab(given):
        return None
    if config.workers or config.kwargs or config.python or config.url:
        raise InputError(
            "An Isaac Lab environment that you built runs here, as it is. Leave env.workers, "
            "env.kwargs, env.python and env.url unset."
        )
    with refusals():
        return IsaacLab.around(given)


def open_simulator(config: "EnvConfig", count: int, processes: int = 0, **more: Any) -> Simulator:
    env_id, options = str(config.id), more | config.kwargs
    place = place_of(config) or (Place(sys.executable, foreign=False) if processes else None)
    if place is not None:
        most = catalog.adapter(catalog.split(env_id)[0]).slots or count
        place = replace(place, timeout=config.timeout)
        return Bridge(place, env_id, count, options, max(processes, -(-count // most)))
    with refusals():
        return catalog.open_simulator(env_id, count, options)


def similar_simulator(env_id: str) -> str:
    """Return a sentence about the simulator that an unknown id may have meant."""
    name, task = catalog.split(env_id)
    near = difflib.get_close_matches(name, catalog.ADAPTERS, 1, 0.75)
    return f"Did you mean '{near[0]}{task and '/'}{task}'?" if near else ""


class Rules:
    """The benchmark's step limits and rule of success, as a recipe has changed them."""

    def __init__(self, config: "EnvConfig", facts: Facts, count: int) -> None:
        self._facts, self._sparse = facts, config.sparse
        self._official = config.states == "official"
        limits = [config.max_episode_steps or limit for limit in facts.limits]
        self.benchmark = Benchmark(facts.tasks, limits, facts.official)
        self._left = np.zeros(count, np.int64)
        if self._official and not facts.official:
            raise InputError(f"{config.id} has no official initial states. Set env.states=random.")

    def begin(self, rows: np.ndarray, seeds: np.ndarray, tasks: np.ndarray) -> np.ndarray:
        """Return the seeds to reset with. Only those of training become official states."""
        self._left[rows] = np.array(self.benchmark.limits)[tasks]
        if not self._official:
            return seeds
        chosen = ~((seeds >> 2) % np.array(self._facts.official)[tasks])
        return np.where((seeds >= 0) & (seeds & 3 == 0), chosen, seeds)

    def apply(self, rows: np.ndarray, stepped: Any) -> tuple[np.ndarray, ...]:
        kinds = (np.float64, bool, bool, np.float32)
        reward, terminated, truncated, success = map(np.asarray, stepped, kinds)
        self._left[rows] -= 1
        if self._sparse:
            reward, terminated = (success > 0).astype(np.float64), terminated | (success > 0)
        truncated = (truncated | (self._left[rows] <= 0)) & ~terminated
        if self._facts.success_at_end:
            success = success * (terminated | truncated)
        return reward, terminated, truncated, success
