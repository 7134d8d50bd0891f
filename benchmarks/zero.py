"""Times one `easy_train_ppo` script with Etude's imports and with zeroRL's.

After a warm-up the sides take turns at three stretches, and the median counts. Start is the time
from launch to the end of the first update.
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

SETTINGS = {
    "defaults": ("Pendulum-v1", {"rollout_steps": 2048, "num_envs": 1}, {}),
    "ppo-cartpole": (
        "CartPole-v1",
        {"rollout_steps": 128, "num_envs": 8, "normalize": True},
        {"batch_size": 256},
    ),
}
STRETCH = 20_480
"""Steps, of which both sizes of rollout are factors."""


def script(library: str, name: str, threads: str, folder: str) -> None:
    """After each stretch, print its speed and when the first update ended, and wait for a line."""
    import torch

    if library == "etude":
        from etude.zero import AlgoConfig, TrainConfig, easy_train_ppo
    else:
        from zerorl.algorithms.ppo import easy_train_ppo
        from zerorl.config import AlgoConfig, TrainConfig

    torch.set_num_threads(int(threads))
    env, sizes, hyperparameters = SETTINGS[name]
    config = TrainConfig("model", "benchmark", folder, 4 * STRETCH, **sizes)
    trainer = easy_train_ppo(env, config, AlgoConfig(**hyperparameters))
    update, count, marks = trainer.update_weights, itertools.count(1), []

    def timed(**arguments: Any) -> Any:
        result = update(**arguments)
        if (done := next(count)) == 1:
            marks.append(time.time())
        if done * config.rollout_steps * config.num_envs % STRETCH == 0:
            print(STRETCH / (time.time() - marks[-1]), marks[0], flush=True)
            sys.stdin.readline()
            marks.append(time.time())
        return result

    trainer.update_weights = timed
    trainer.train()


class Side:
    def __init__(self, python: str, library: str, name: str, threads: int) -> None:
        self.library, self.threads, self.speeds = library, threads, []
        self._folder, launched = tempfile.TemporaryDirectory(), time.time()
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115 - as long as the process
        command = [python, __file__, "--side", library, name, str(threads), self._folder.name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        self._process = subprocess.Popen(command, text=True, **pipes)
        self.start = self._report()[1] - launched

    def _report(self) -> list[float]:
        if not (line := self._process.stdout.readline()):
            self._errors.seek(0)
            sys.exit(f"{self.library} failed:\n{self._errors.read()[-3000:]}")
        return list(map(float, line.split()))

    def take_turn(self) -> None:
        print(file=self._process.stdin, flush=True)
        self.speeds.append(self._report()[0])

    def finish(self) -> float:
        self._process.communicate()
        self._folder.cleanup()
        return statistics.median(self.speeds)


def compare(name: str, peers_python: str, thread_counts: list[int]) -> None:
    sides = [Side(sys.executable, "etude", name, 1)]  # it takes one thread for a small network
    sides += [Side(peers_python, "zerorl", name, threads) for threads in thread_counts]
    for side in sides * 3:
        side.take_turn()
    speeds = [side.finish() for side in sides]
    for side, speed in zip(sides, speeds, strict=True):
        figures = f"{speed:,.0f} | {speeds[0] / speed:.2f}× | {side.start:.1f}"
        print(f"| {name} | {side.library} | {side.threads} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", default=list(SETTINGS))
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="a Python with zeroRL")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2], help="for zeroRL")
    parser.add_argument("--side", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        return script(*arguments.side)
    print("| Settings | Side | Threads | Steps/s | Etude is | Start (s) |")
    print("|---|---|---|---|---|---|")
    for name in arguments.settings:
        compare(name, arguments.peers, arguments.threads)


if __name__ == "__main__":
    main()
