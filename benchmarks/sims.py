"""Measures what is learned in the simulators, and what the bridge and drawing cost."""

import contextlib
import statistics
import sys
import time
from functools import partial
from typing import Any

import numpy as np
from off_policy import Checks, Runs, listed, run_parts

import etude
from etude.envs import homes
from etude.envs.embodied.factory import SceneConfig
from etude.envs.embodied.simulated import Simulated
from etude.sims import catalog

LEARNING = {
    "maniskill": ("sac-pushcube", 0.8),
    "franka-sim": ("rlpd-franka", 0.8),
    "mt10": ("dagger-mt10", 0.6),
}
SLOTS, ROUNDS, OPENINGS = 4, 5, 7


def learning(runs: Runs, part: str) -> Checks:
    recipe, least = LEARNING[part]
    if part in catalog.ADAPTERS:
        homes.install(catalog.adapter(part))
    scores = runs(recipe, recipe, "success")
    yield f"{recipe}: success {listed(scores)}", min(scores) >= least


def envpool(runs: Runs) -> Checks:
    """The package is MetaWorld with the MuJoCo that it was published for."""
    python = homes.install(catalog.adapter("metaworld"))
    for seed, pooled in zip(runs.seeds, runs("window", "ppo-window", "success"), strict=True):
        keys = {"env.engine": "package", "env.python": python}
        found = etude.evaluate(runs.folder("window", seed), keys)["success"]
        yield f"{pooled:.0%} in EnvPool, {found:.0%} in the package", abs(pooled - found) <= 0.1


def seconds_per_step(*ways: tuple[int, dict[str, Any]]) -> list[float]:
    """Each way is a chunk's length and `env` keys. They take turns, and the medians count."""
    rows, times = np.arange(SLOTS), [[] for _ in ways]
    kwargs = {"cameras": ["corner2"], "size": 128, "reward": "dense"}
    configs = [SceneConfig(id="metaworld/push-v3", kwargs=kwargs, **keys) for _, keys in ways]
    with contextlib.ExitStack() as stack:
        opened = [stack.enter_context(contextlib.closing(Simulated(c, SLOTS))) for c in configs]
        for turn in range(ROUNDS):
            actions = np.random.default_rng(turn).uniform(-1, 1, (SLOTS, 16, 4)).astype(np.float32)
            for scenes, (chunk, _), spent in zip(opened, ways, times, strict=True):
                scenes.start(rows, rows + turn, rows * 0)
                started = time.perf_counter()
                for part in np.split(actions, 16 // chunk, axis=1):
                    scenes.run(rows, part)
                spent.append((time.perf_counter() - started) / 16 / SLOTS)
    return [statistics.median(spent) for spent in times]


def speed(_: Runs) -> Checks:
    """Software drawing differs by a fifth from one opening to the next, so there are several."""
    apart = {"python": sys.executable}
    ways = (1, {}), (1, apart), (8, {}), (8, apart)
    here, there, chunked, both = np.median([seconds_per_step(*ways) for _ in range(OPENINGS)], 0)
    for name, own, bridged in (("every step", here, there), ("every eighth", chunked, both)):
        said = f"{own * 1e3:.2f} ms here, {bridged * 1e3:.2f} ms through the bridge"
        yield f"drawing {name}: {said}", bridged <= 1.1 * own
    yield f"chunks of 8 are {here / chunked:.1f} times as fast", here >= 5 * chunked


def main() -> None:
    learned = {part: partial(learning, part=part) for part in LEARNING}
    run_parts(__doc__, {"envpool": envpool, "speed": speed} | learned, [10])


if __name__ == "__main__":
    main()
