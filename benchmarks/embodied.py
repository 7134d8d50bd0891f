"""Runs the embodied recipes on several seeds, and holds the results to their marks."""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import accumulate
from pathlib import Path
from statistics import mean
from typing import Any

import gymnasium as gym
import numpy as np

import etude
from etude.core.recipe import read_recipe
from etude.core.tree import leaves
from etude.data.lerobot import Dataset
from etude.envs.embodied.tabletop import Tabletop
from etude.run.job import Job

Keys = dict[str, Any]
Checks = Iterator[tuple[str, float, bool]]

QUIET = {"log.progress": False, "eval.video": False}
TABLETOP = {"env.id": "tabletop", "env.num_envs": 128, "eval.episodes": 450}
SMALL = {"policy.channels": [16], "policy.keypoints": 4, "policy.hidden": [64]}
CLONING = SMALL | {"data.held_out": 0, "algorithm.examples": 4096, "algorithm.lr": 6e-3}
# For each head: its demonstrations, how it is fine-tuned, and how it explores.
HEADS: dict[str, tuple[int, Keys, Keys]] = {
    "flow": (
        45,
        {"algorithm.weight_decay": 1.0},
        {"policy.noise_level": 1.0, "algorithm.lr": 2e-3},
    ),
    "tokens": (
        126,
        {"policy.bins": 5, "algorithm.weight_decay": 0.5, "algorithm.lr": 1e-2},
        {"policy.temperature": 3, "algorithm.lr": 3e-3},
    ),
}
RL = {"algorithm.lr_schedule": "linear", "algorithm.minibatch_size": 512, "algorithm.epochs": 2}
ALGORITHMS = {
    "ppo": {"algorithm.gamma": 0.97, "algorithm.rollout_steps": 32, "train.steps": 1_000_000},
    "grpo": {"algorithm.prompts": 32, "algorithm.group_size": 8, "train.steps": 1_500_000},
}
STUDENT = {"policy.head": "regression", "policy.chunk": 1, "algorithm.lr": 3e-3}
STUDENT |= {"data.held_out": 0, "train.iterations": 10}
STUDENT |= {"algorithm.examples": 65_536, "algorithm.minibatch_size": 128}
LEARNER = ("policy.", "algorithm.", "data.", "train.iterations")


def report(name: str, scores: list[float]) -> float:
    print(f"{name}: {', '.join(f'{s:.1%}' for s in scores)}; mean {mean(scores):.1%}", flush=True)
    return mean(scores)


def staged(recipe: str, runs: list[Keys], out: Path) -> dict[str, list[float]]:
    """Return the success of each stage that has one, for each run."""
    found: dict[str, list[float]] = {}
    for keys in runs:
        started = time.monotonic()
        summary = etude.train(recipe, keys | {"out": str(out / str(keys["seed"]))}).summary
        print(f"{recipe} seed {keys['seed']}: {time.monotonic() - started:.0f} s", flush=True)
        for name, stage in summary["stages"].items():
            if "eval" in stage:
                found.setdefault(name, []).append(stage["eval"]["success"])
    for name, scores in found.items():
        report(f"{recipe} {name}", scores)
    return found


def demo(runs: list[Keys], out: Path) -> Checks:
    found = staged("vla-tabletop", runs, out)
    yield "the best fine-tuned policy is under 0.6", (best := max(found["sft"])), best < 0.6
    yield "the worst reinforced one has 0.9", (worst := min(found["rl"])), worst >= 0.9
    for name in ("shuffled-instructions", "blank-images"):
        yield f"{name} is near 1/9 or under", (best := max(found[name])), best < 0.15


def metaworld(runs: list[Keys], out: Path) -> Checks:
    found = staged("vla-metaworld", runs, out)
    yield "RL gains 0.2", (gain := mean(found["rl"]) - mean(found["sft"])), gain >= 0.2


def pixels(runs: list[Keys], out: Path) -> Checks:
    worst = min(staged("vla-pixels", runs, out)["sft"])
    yield "the worst policy has 0.7", worst, worst >= 0.7


def demonstrations(keys: Keys, episodes: int, out: Path) -> str:
    etude.collect("collect", keys | {"collect.episodes": episodes, "out": str(out)})
    return str(out)


def heads(runs: list[Keys], out: Path) -> Checks:
    for head, (episodes, tuning, exploring) in HEADS.items():
        found: dict[str, list[float]] = {}
        for keys in runs:
            folder = out / f"{head}-{keys['seed']}"
            start = {
                "data.path": demonstrations(
                    keys | {"env.id": "tabletop"}, episodes, folder / "demos"
                )
            }
            start |= {"policy.head": head, "train.epochs": None, "train.steps": 20_000}
            start |= {"out": str(folder / "sft")}
            summary = etude.train("sft", keys | TABLETOP | CLONING | tuning | start).summary
            found.setdefault("sft", []).append(summary["eval"]["success"])
            for name, own in ALGORITHMS.items():
                own = own | {"policy.model": str(folder / "sft"), "out": str(folder / name)}
                summary = etude.train(f"vla-{name}", keys | TABLETOP | RL | exploring | own).summary
                found.setdefault(name, []).append(summary["eval"]["success"])
        means = {name: report(f"{head} {name}", scores) for name, scores in found.items()}
        for name in ALGORITHMS:
            yield f"{head} gains 0.2 by {name}", (gain := means[name] - means["sft"]), gain >= 0.2


class Taught(gym.Wrapper):
    """Hopper, with a policy that PPO trained as its expert."""

    def __init__(self, teacher: str) -> None:
        super().__init__(gym.make("Hopper-v5"))
        self.teacher = etude.load(teacher)

    def reset(self, **keys: Any) -> Any:
        self.seen, info = self.env.reset(**keys)
        return self.seen, info

    def step(self, action: Any) -> Any:
        self.seen, *rest = self.env.step(action)
        return self.seen, *rest

    def expert(self) -> Any:
        return self.teacher.predict(self.seen)


def duel(keys: Keys, first: int, shortest: int, out: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Run DAgger from `first` demonstrations, then cloning with its labels and its updates.

    Cloning's labels are rounded up to whole episodes, which have `shortest` steps or more.
    """
    world = {key: value for key, value in keys.items() if not key.startswith(LEARNER)}
    own = {"data.path": demonstrations(world, first, out / "first"), "out": str(out / "dagger")}
    own |= {"env.num_envs": 1, "algorithm.rollout_steps": 200, "algorithm.expert_decay": 0.5}
    aggregated = etude.train("dagger", keys | own).summary["eval"]
    labels = json.loads((out / "dagger/metrics.jsonl").read_text().splitlines()[-1])["labels"]
    demos = demonstrations(world, -(-labels // shortest), out / "demos")
    totals = list(accumulate(Dataset(demos).lengths.values()))
    last = next(index for index, total in enumerate(totals) if total >= labels)
    own = {"data.path": demos, "data.episodes": [f"0-{last}"], "out": str(out / "cloning")}
    print(f"seed {keys['seed']}: {labels} labels for DAgger, {totals[last]} for cloning")
    return aggregated, etude.train("sft", keys | own).summary["eval"]


def dagger(runs: list[Keys], out: Path) -> Checks:
    teacher = str(out / "teacher")
    taught = etude.train("ppo-hopper", QUIET | {"out": teacher, "train.threads": 1})
    print(f"the expert's return: {taught.summary['eval']['reward']:.0f}")
    hopper = {"env.id": "embodied:Taught", "env.kwargs.teacher": teacher, "eval.episodes": 20}
    duels = [duel(keys | STUDENT | hopper, 1, 800, out / f"hop-{keys['seed']}") for keys in runs]
    returns = [[side["reward"] for side in sides] for sides in zip(*duels, strict=True)]
    for name, scores in zip(("dagger", "cloning"), returns, strict=True):
        print(f"Hopper {name}: {', '.join(f'{s:.0f}' for s in scores)}; mean {mean(scores):.0f}")
    yield "DAgger beats cloning on Hopper", (gain := mean(returns[0]) - mean(returns[1])), gain > 0

    push = {"env.id": "metaworld/push-v3", "env.max_episode_steps": 130, "eval.episodes": 50}
    duels = [duel(keys | STUDENT | push, 3, 45, out / f"push-{keys['seed']}") for keys in runs]
    for name, sides in zip(("dagger", "cloning"), zip(*duels, strict=True), strict=True):
        report(f"push {name}", [side["success"] for side in sides])


def costs(runs: list[Keys], out: Path) -> Checks:
    for count in (8, 128):
        table, rows, rng = Tabletop(count), np.arange(count), np.random.default_rng(0)
        started = time.perf_counter()
        for seed in range(200):
            table.reset(rows, rows + seed * count, rows % 9)
            for _ in range(10):
                table.step(rows, rng.uniform(-1, 1, (count, 3)).astype(np.float32))
                table.observe(rows)
        rate = 2000 * count / (time.perf_counter() - started)
        yield f"{count} tables draw 10,000 steps/s", rate, rate >= 10_000
    for recipe in ("vla-ppo", "vla-grpo"):
        job = Job(read_recipe(recipe, runs[0] | TABLETOP | {"policy.chunk": 4}))
        with job.running(), closing(job.task.build_source(job.recipe.algorithm)) as source:
            batch = source.collect(0)
        storages = {x.untyped_storage().data_ptr(): x.untyped_storage() for x in leaves(batch)}
        held = sum(storage.nbytes() for storage in storages.values()) / len(batch["mask"])
        raw = batch["obs"]["images"]["top"][0].numel()
        print(f"{recipe}: {held:.0f} bytes for each observation, whose raw frame has {raw}")
        yield f"{recipe} holds 1.2 times its frames at most", held / raw, held <= 1.2 * raw


PARTS: dict[str, Callable[[list[Keys], Path], Checks]] = {
    part.__name__: part for part in (costs, demo, heads, dagger, metaworld, pixels)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11, 12])
    parser.add_argument("--threads", type=int, default=1)
    arguments, missed = parser.parse_args(), []
    runs = [QUIET | {"seed": seed, "train.threads": arguments.threads} for seed in arguments.seeds]
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as out:
            for claim, figure, holds in PARTS[part](runs, Path(out)):
                print(f"{part}: {claim}: {figure:.6g}, {'yes' if holds else 'NO'}", flush=True)
                missed += [] if holds else [f"{part}: {claim}"]
    sys.exit(f"Missed: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
