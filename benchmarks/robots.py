"""Learns on the MuJoCo arm in real time, and measures how evenly it is commanded meanwhile."""

import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from off_policy import Checks, Runs, run_parts

import etude
from etude.core.scores import describe
from etude.robots.arms.mujoco import MujocoArm

EPISODES, TIMED_STEPS = 50, 6000


class Timed(MujocoArm):
    """Notes when each command arrives, and NaN for each hold."""

    class Config(MujocoArm.Config):
        log: str

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.times: list[float] = []

    def command(self, target: np.ndarray) -> None:
        self.times.append(time.monotonic())
        super().command(target)

    def hold(self) -> None:
        super().hold()
        self.times[-1] = np.nan

    def close(self) -> None:
        np.save(self.config.log, self.times)


def trained(runs: Runs, seed: int) -> Path:
    keys = {"seed": seed, "out": str(runs.folder("hil-serl", seed)), "log.progress": False}
    return etude.train("hil-serl", keys | {"stages.score.eval.episodes": 1} | runs.keys).out


def lines(run: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))


def served_score(run: Path) -> dict[str, Any]:
    command = [sys.executable, "-m", "etude", "serve", str(run), "serve.port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            if not (found := re.search(r"ws://\S+", said := server.stderr.readline())):
                sys.exit(said + server.stderr.read())
            keys = {"eval.episodes": EPISODES, "eval.seed": 1}
            return etude.evaluate(found[0], keys, recipe="hil-serl")
        finally:
            server.send_signal(signal.SIGINT)


def learning(runs: Runs) -> Checks:
    for seed in runs.seeds:
        score = served_score(run := trained(runs, seed))
        yield f"seed {seed}, served: {describe(score)}", score["success"] >= 0.9
        played = [line for line in lines(run) if "intervened" in line]
        steps = np.array([line["episodes"] * line["episode_length"] for line in played])
        shares = np.array([line["intervened"] for line in played])
        quarters = np.array_split(range(len(played)), 4)
        first, *_, last = (np.average(shares[rows], weights=steps[rows]) for rows in quarters)
        spent = f"{played[-1]['steps']:,} steps in {played[-1]['elapsed_s']:.0f} s"
        yield f"{spent}; interventions from {first:.1%} to {last:.1%} of them", last < first


def rate(runs: Runs) -> Checks:
    """The same robot, policy and classifier, with a learner that can never keep up."""
    run, out = trained(runs, runs.seeds[0]), runs.folder("rate", time.time_ns())
    log = str(out.with_suffix(".npy"))
    keys = {"out": str(out), "train.steps": TIMED_STEPS, "log.progress": False}
    keys |= {"algorithm.updates_per_step": 40, "algorithm.critic_hidden": [256, 256]}
    keys |= {"algorithm.rollout_steps": 20, "train.threads": 2}
    keys |= {"env.max_episode_steps": 300, "reward.when": "chunk", "reward.threshold": 1}
    keys |= {"env.robot.task.reset": "manual", "env.robot.arms.arm.driver": "robots:Timed"}
    cpu, result = (
        time.process_time(),
        etude.train(run / "stages/rl/config.yaml", keys | {"env.robot.arms.arm.log": log}),
    )
    cores = (time.process_time() - cpu) / result.summary["elapsed_s"]
    times = np.load(log)
    periods = np.diff(times[np.isnan(times).argmax() :])  # the learner starts after one episode
    periods = periods[~np.isnan(periods)] * 30
    late = sum(line.get("late", 0) for line in lines(out))
    share, ends = (
        np.mean(np.abs(periods - 1) <= 0.2),
        np.percentile(periods / 0.03, [0, 1, 99, 100]),
    )
    said = f"{share:.2%} of {len(periods):,} periods within 20%, beside {cores:.1f} busy cores"
    yield f"{said}; least, 1%, 99% and most: {ends.round(1)} ms", share >= 0.99 and not late


if __name__ == "__main__":
    run_parts(__doc__, {"learning": learning, "rate": rate}, [10, 11, 12])
