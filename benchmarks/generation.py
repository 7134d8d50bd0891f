"""Pretrains a tiny SD3 on shapes, and holds Flow-GRPO and DiffusionNFT to their held-out gain."""

import argparse
import contextlib
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import mean

import torch

import etude
from etude.data import captions, shapes

RECIPES = {"Flow-GRPO": "flow-grpo-shapes", "DiffusionNFT": "nft-shapes"}
SCORES = ("success", "reward/colour", "reward/shape", "reward/place", "reward/clean")
MARK, SAMPLES = 0.2, 16


def offsets(run: Path) -> float:
    """Return how many of a shape's 4 offsets a held-out prompt's samples have. No reward asks."""
    held_out = captions.load_splits(captions.CaptionsConfig(task="shapes", held_out=20))["test"]
    prompts = [problem.prompt for problem in held_out for _ in range(SAMPLES)]
    drawn = torch.from_numpy(etude.load(run).draw(prompts, torch.arange(len(prompts)) << 20))
    every = shapes.pictures().flatten(0, 3).flatten(1).float()
    found = torch.cdist(drawn.flatten(1).float(), every).argmin(1) % 4
    return mean(len(set(row)) for row in found.view(-1, SAMPLES).tolist())


def measure(seed: int, out: Path) -> dict[str, float]:
    """Return each algorithm's gain. Both start from one model, and get the same noise to test."""
    gains, pretrained = {}, out / RECIPES["Flow-GRPO"]

    def show(name: str, scores: dict, run: Path) -> None:
        shares = ", ".join(f"{key.removeprefix('reward/')} {scores[key]:.1%}" for key in SCORES)
        print(f"seed {seed}, {name}: {shares}, offsets {offsets(run):.2f}", flush=True)

    for name, recipe in RECIPES.items():
        if gains:
            shutil.copytree(pretrained, out / recipe, ignore=shutil.ignore_patterns("rl"))
        keys = {"seed": seed, "out": str(out / recipe), "log.progress": False}
        summary = etude.train(recipe, keys).summary
        if not gains:
            show("pretrained", summary["eval_before"], pretrained / "stages/pretrain")
        show(name, summary["eval"], out / recipe)
        gains[name] = summary["eval"]["success"] - summary["eval_before"]["success"]
    return gains


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[20, 21, 22])
    parser.add_argument("--keep", type=Path, help="a new folder for the runs and their samples")
    arguments, missed = parser.parse_args(), []
    torch.set_num_threads(1)
    kept = arguments.keep and contextlib.nullcontext(arguments.keep)
    with kept or tempfile.TemporaryDirectory() as out:
        runs = [measure(seed, Path(out, str(seed))) for seed in arguments.seeds]
    for name in RECIPES:
        gains = [run[name] for run in runs]
        listed = ", ".join(f"{100 * gain:.1f}" for gain in gains)
        print(f"{name} gains {listed} points, {'yes' if min(gains) >= MARK else 'NO'}")
        missed += [] if min(gains) >= MARK else [name]
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
