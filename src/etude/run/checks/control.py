"""Checks of an environment, under random actions."""

import contextlib
import copy
import functools
import time
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from etude.core.spaces import space_tree
from etude.core.tree import leaves, pick, spell, tree_map, walk
from etude.envs.base import EpisodeSeeds
from etude.envs.embodied.simulated import Simulated
from etude.envs.factory import EnvFactory
from etude.run.checks.finding import Finding, conformance_findings, verdict

_STEPS, _SECONDS = 3000, 3
_SEEDS = EpisodeSeeds(0, "train")


def _random_steps(factory: EnvFactory) -> Generator[tuple[list[Any], Any, Any], None, None]:
    """Yield each step's observations, and each environment's reward and whether it ended."""
    if factory.engine == "gymnasium" and not factory.is_vector:
        # Directly, because a vector casts each observation into its space's type.
        with contextlib.closing(factory.single()) as env:
            env.action_space.seed(0)
            seen = [env.reset(seed=0)[0]]
            while True:
                obs, reward, terminated, truncated, _ = env.step(env.action_space.sample())
                done = terminated or truncated
                seen += [copy.deepcopy(obs), *([env.reset()[0]] if done else [])]
                yield seen, np.reshape(reward, 1).astype(float), np.array([done])
                seen = []
    with contextlib.closing(factory.vector(1, _SEEDS)) as envs:
        envs.action_space.seed(0)
        envs.reset()
        while True:
            obs, reward, terminated, truncated, info = envs.step(envs.action_space.sample())
            first = tree_map(lambda leaf: leaf[0], obs)
            if not info.get("idle", [False])[0]:
                yield [first], reward[:1].copy(), (terminated | truncated)[:1]


def _outside(layout: Any, obs: Any) -> str | None:
    for path, space in walk(layout):
        value, name = np.asarray(pick(obs, path)), spell("obs", path)
        if not np.isfinite(value).all():
            return (
                f"{name} holds NaN or inf. Look for a division by zero or an unstable simulation."
            )
        if space.dtype.kind != "f" and (value != np.round(value.astype(float))).any():
            return (
                f"{name} has fractions, which its {space.dtype} space would cut. Use a float Box."
            )
        if isinstance(space, spaces.Box):
            slack = 1e-6 * np.abs(value)
            wrong = (value + slack < space.low) | (value - slack > space.high)
        else:
            wrong = np.array(not space.contains(value.astype(space.dtype)))
        if wrong.any():
            shown = value[wrong].flat[0] if wrong.shape == value.shape else value
            return (
                f"{name} has the value {shown}, outside {space}. Widen the space, or fix the value."
            )
    return None


def _first_observations(factory: EnvFactory) -> list[list[np.ndarray]]:
    """Reset the same environments twice, with the same seeds."""
    with contextlib.closing(factory.vector(4, _SEEDS)) as envs:
        seen = [[np.array(leaf) for leaf in leaves(envs.reset()[0])] for _ in range(2)]
        envs.step(envs.action_space.sample())  # a step() of the wrong form is bad input
    return seen


def check_environment(factory: EnvFactory, taught: bool = False) -> Iterator[Finding]:
    """`taught` says that there are recorded episodes, so chance need not find a reward."""
    if factory.engine == "package" and not factory.is_vector:
        found = conformance_findings(functools.partial(Simulated, factory.config))
        yield from (finding for finding in found if finding.name != "seeding")
    first, *others = _first_observations(factory) + _first_observations(factory)
    pairs = (pair for other in others for pair in zip(first, other, strict=True))
    repeats = all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)
    yield verdict(
        "seeding",
        None
        if repeats
        else "Two resets with one seed differ, so runs can't be repeated or resumed exactly. Call "
        "super().reset(seed=seed), and draw from self.np_random.",
        "A reset follows its seed.",
    )

    layout, outside = space_tree(factory.observation_space), None
    rewards, returns, total, stop = [], [], 0.0, 0.0
    with contextlib.closing(_random_steps(factory)) as steps:
        for seen, reward, done in steps:
            stop = stop or time.monotonic() + _SECONDS  # a simulator may take longer to start
            for obs in seen:
                outside = outside or _outside(layout, obs)
            rewards.append(float(reward[0]))
            total += rewards[-1]
            if done[0]:
                returns.append(total)
                total = 0.0
            if len(rewards) == _STEPS or time.monotonic() > stop:
                break
    yield verdict(
        "observations", outside, f"Those of {len(rewards)} random steps are in their space."
    )

    problem = None
    if not (finite := np.isfinite(rewards)).all():
        step = int(finite.argmin())
        problem = f"Step {step + 1} gave the reward {rewards[step]}. Return a finite number."
    elif not taught and len(set(rewards)) == 1 and len(set(returns)) <= 1:  # lengths may differ
        problem = (
            f"The reward was a constant {rewards[0]:g} for {len(rewards)} random steps, and no "
            "episode scored differently, so no action looks better. Shape it, or start nearer "
            "the goal."
        )
    yield verdict("rewards", problem, f"From {min(rewards):.4g} to {max(rewards):.4g} for a step.")
    if not returns:
        message = (
            f"None ended in {len(rewards)} steps. If none ever does, set env.max_episode_steps."
        )
        yield Finding("episodes", "note", message)
