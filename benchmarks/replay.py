"""Times the drawing of a minibatch from replay buffers of two sizes, in turns."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from etude.core import seeds
from etude.data.replay import Replay

SIZES, EPISODE, MINIBATCH = (100_000, 1_000_000), 1000, 256


def filled(size: int, folder: Path | None) -> Replay:
    """Hopper's shapes."""
    rng, last = np.random.default_rng(0), np.arange(EPISODE) == EPISODE - 1
    obs, action = (rng.normal(size=(EPISODE, n)).astype(np.float32) for n in (11, 3))
    replay = Replay(obs[0], action[0], size, folder)
    while len(replay) < size:
        steps = {"obs": obs, "action": action, "reward": obs[:, 0], "terminated": last}
        replay.add(steps, last, obs[:1], np.array([-1]))
    return replay


def main() -> None:
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        for where, n_step in ((None, 1), (None, 3), (Path(folder), 1)):
            times = {filled(size, where): [] for size in SIZES}
            for turn in range(40):
                for replay, seconds in times.items():
                    keys = seeds.keys(turn, np.arange(200 * MINIBATCH)).reshape(200, -1)
                    began = time.perf_counter()
                    for each in keys:
                        replay.sample(each, 0.99, n_step)
                    seconds.append((time.perf_counter() - began) / len(keys))
            small, large = (1e6 * statistics.median(seconds) for seconds in times.values())
            name = f"{'disk' if where else 'memory'}, n_step={n_step}"
            print(f"{name}: {small:.0f} µs and {large:.0f} µs, {large / small:.2f} times")
            missed |= large > 2 * small
    sys.exit("The larger may take twice as long at most." if missed else 0)


if __name__ == "__main__":
    main()
