"""Runs the off-policy, offline and recurrent algorithms, and holds their scores to their marks."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import h5py
import numpy as np
import torch

import etude
from etude.core.recipe import parse_arguments
from etude.core.scores import describe

Keys = dict[str, Any]
Checks = Iterator[tuple[str, bool]]
QUIET = {"log.progress": False, "eval.video": False, "train.keep": 1}
PENDULUM = ("sac", "td3", "ddpg", "crossq", "sac-flow")


class Runs:
    """Trains one recipe on every seed."""

    def __init__(self, seeds: list[int], keys: Keys, out: Path) -> None:
        self.seeds, self.keys, self.out = seeds, keys, out

    def folder(self, name: str, seed: int) -> Path:
        return self.out / f"{name}-{seed}"

    def one(self, name: str, recipe: str, seed: int, keys: Keys) -> dict[str, Any]:
        keys = QUIET | keys | self.keys | {"seed": seed, "out": str(self.folder(name, seed))}
        summary = etude.train(recipe, keys).summary
        spent = f"{summary['steps']:,} steps in {summary['elapsed_s']:.0f} s"
        print(f"{name}, seed {seed}: {spent}; {describe(summary['eval'])}", flush=True)
        return summary

    def __call__(self, name: str, recipe: str, score: str, keys: Keys | None = None) -> list[float]:
        return [self.one(name, recipe, seed, keys or {})["eval"][score] for seed in self.seeds]


def listed(scores: list[float]) -> str:
    return ", ".join(f"{score:.4g}" for score in scores)


def pendulum(runs: Runs, name: str) -> Checks:
    recipe = "crossq-pendulum" if name == "crossq" else "sac-pendulum"
    scores = runs(name, recipe, "reward", {"algorithm.name": name})
    yield f"{name} on Pendulum: {listed(scores)}", min(scores) >= -200


def dqn(runs: Runs) -> Checks:
    scores = runs("dqn", "dqn-cartpole", "reward")
    yield f"DQN on CartPole: {listed(scores)}", min(scores) >= 475


def reinforce(runs: Runs) -> Checks:
    scores = runs("reinforce", "reinforce-cartpole", "reward")
    yield f"REINFORCE on CartPole: {listed(scores)}", min(scores) >= 475


def recall(runs: Runs) -> Checks:
    keys = {"eval.episodes": 400}
    scores = runs("recurrent", "ppo-recall", "success", keys)
    yield f"recurrent PPO recalls: {listed(scores)}", min(scores) >= 0.95
    scores = runs("plain", "ppo-recall", "success", keys | {"algorithm.name": "ppo"})
    yield f"plain PPO stays at chance: {listed(scores)}", max(scores) < 0.58


def record_mixed(path: Path, expert: Any) -> None:
    """Of 100 episodes, the expert plays every fifth, with noise. The rest are random."""
    env, rng = gymnasium.make("Pendulum-v1"), np.random.default_rng(0)
    rows = []
    for episode in range(100):
        (obs, _), cut = env.reset(seed=episode), False
        while not cut:
            action = rng.uniform(-2, 2, 1)
            if episode % 5 == 0:
                action = np.clip(expert.predict(obs) + rng.normal(0, 0.3), -2, 2)
            following, reward, _, cut, _ = env.step(action)
            rows.append((obs, action, reward, following, False, cut))
            obs = following
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    with h5py.File(path, "w") as file:
        file.update(dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)))
    print(f"The data's mean return is {sum(row[2] for row in rows) / 100:.0f}.")


def iql(runs: Runs) -> Checks:
    if not (data := runs.out / "mixed.hdf5").exists():
        Runs([0], {}, runs.out)("sac", "sac-pendulum", "reward", {"algorithm.name": "sac"})
        record_mixed(data, etude.load(runs.folder("sac", 0)))
    keys = {"data.path": str(data)}
    scores = runs("iql", "iql-pendulum", "reward", keys)
    cloned = runs("cloning", "iql-pendulum", "reward", keys | {"algorithm.beta": 0})
    yield f"IQL has {listed(scores)}, and cloning {listed(cloned)}", min(scores) > max(cloned)


def rlpd(runs: Runs) -> Checks:
    scores = runs("rlpd", "rlpd-metaworld", "success")
    yield f"RLPD on sparse MetaWorld: {listed(scores)}", min(scores) >= 0.8
    alone = {"stages.rl.algorithm.name": "sac", "stages.rl.data.path": None}
    scores = runs("sparse-sac", "rlpd-metaworld", "success", alone)
    yield f"SAC in the same budget: {listed(scores)}", max(scores) < 0.2


def steered(runs: Runs, name: str) -> Checks:
    gains, unchanged = [], True
    for seed in runs.seeds:
        stages = runs.one(name, f"{name}-metaworld", seed, {})["stages"]
        before, after = (stages[stage]["eval"]["success"] for stage in ("sft", "rl"))
        print(f"  its base: {describe(stages['sft']['eval'])}", flush=True)
        gains.append(after - before)
        base, final = (etude.load(runs.folder(name, seed) / at) for at in ("stages/sft", "model"))
        unchanged &= all(map(torch.equal, base.network.parameters(), final.network.parameters()))
    yield f"{name} gains {listed(gains)} over its base", statistics.mean(gains) >= 0.15
    yield "whose weights are unchanged", unchanged


def dsrl(runs: Runs) -> Checks:
    return steered(runs, "dsrl")


def rlt(runs: Runs) -> Checks:
    return steered(runs, "rlt")


def hopper(runs: Runs) -> Checks:
    scores, peer = runs("hopper", "sac-hopper", "reward"), []
    for seed in runs.seeds:
        command = [".venv-peers/bin/python", Path(__file__).with_name("sb3_hopper.py"), str(seed)]
        peer.append(float(subprocess.check_output(command)))
    holds = statistics.mean(scores) >= statistics.mean(peer)
    yield f"SAC on Hopper has {listed(scores)}, and Stable-Baselines3 {listed(peer)}", holds


def run_parts(about: str, parts: dict[str, Callable[[Runs], Checks]], seeds: list[int]) -> None:
    """Run those that the command line names, and fail if any misses its mark."""
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--seeds", nargs="+", type=int, default=seeds)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, help="Keep the runs here, and resume them.")
    arguments, missed = parser.parse_args(), 0
    if unknown := [part for part in arguments.parts if part not in parts]:
        parser.error(f"there is no '{unknown[0]}'. Choose from: {', '.join(parts)}.")
    with tempfile.TemporaryDirectory() as scratch:
        runs = Runs(arguments.seeds, parse_arguments(arguments.set), arguments.out or Path(scratch))
        for part in arguments.parts:
            for claim, holds in parts[part](runs):
                print(f"{'ok' if holds else 'MISSED':<7}{claim}", flush=True)
                missed += not holds
    sys.exit(bool(missed))


def main() -> None:
    swings = {name: partial(pendulum, name=name) for name in PENDULUM}
    others = (dqn, reinforce, recall, iql, rlpd, dsrl, rlt, hopper)
    run_parts(__doc__, swings | {part.__name__: part for part in others}, [0, 1, 2])


if __name__ == "__main__":
    main()
