"""Runs the language algorithms, and holds their held-out scores to their marks."""

import argparse
import base64
import io
import json
import random
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from PIL import Image
from workloads import MODEL

import etude
from etude.core.recipe import parse_arguments
from etude.core.scores import describe

Keys = dict[str, Any]
Checks = Iterator[tuple[str, bool]]
QUIET = {"log.progress": False, "eval.every": 0, "train.keep": 1}
COLOURS = {"red": (220, 40, 40), "green": (40, 180, 60), "blue": (50, 80, 230)}


def train(recipe: str, keys: Keys, out: Path) -> dict[str, Any]:
    summary = etude.train(recipe, QUIET | keys | {"out": str(out)}).summary
    spent = f"{summary['steps']:,} steps in {summary['elapsed_s']:.0f} s"
    print(f"{out.name}: {spent}; {describe(summary['eval'])}", flush=True)
    return summary


def write(path: Path, rows: Iterable[dict]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def arithmetic(name: str, keys: Keys, out: Path) -> Checks:
    if name == "opd":
        if not ((teacher := out.parent / "seed-0/grpo") / "summary.json").exists():
            train("grpo-arithmetic", {"seed": 0}, teacher)
        keys = keys | {"algorithm.teacher": str(teacher)}
    summary = train(f"{name}-arithmetic", keys, out / name)
    before, after = (summary[key]["success"] for key in ("eval_before", "eval"))
    yield f"{name} goes from {before:.1%} to {after:.1%}, by 15 points", after - before >= 0.15


def codes(keys: Keys, out: Path) -> Checks:
    """A rule that the prompt does not state: a number's digits backwards, between dashes."""
    numbers = map(str, random.Random(0).sample(range(10_000, 100_000), 3200))
    rows = [{"prompt": f"What is the code of {n}?", "answer": "-".join(n[::-1])} for n in numbers]
    task = {
        "policy.model": MODEL,
        "data.path": write(out / "demonstrations.jsonl", rows[200:208]),
        "data.test_path": write(out / "held-out.jsonl", rows[:200]),
        "data.held_out": 0,
        "reward.name": "exact",
        "rollout.max_new_tokens": 12,
    } | keys
    tries = {"eval.samples": 16, "eval.temperature": 1.0, "eval.episodes": 50}
    base = etude.evaluate(MODEL, task | tries | {"reward.extract": r"\d(?:-\d){4}"})
    print(f"base: {describe(base)}", flush=True)
    yield "the base model fails in 16 tries", base["pass@16"] == 0

    tuning = task | {"algorithm.lr": 1e-4, "algorithm.minibatch_size": 8}
    tuned = {n: train("sft", tuning | {"train.epochs": n}, out / f"sft-{n}") for n in (16, 48)}
    best = out / f"sft-{max(tuned, key=lambda epochs: tuned[epochs]['eval']['success'])}"
    reinforcing = {
        "policy.model": str(best),
        "data.path": write(out / "problems.jsonl", rows[232:]),
        "algorithm.lr": 1e-5,
        "algorithm.lr_schedule": "linear",
        "backend.micro_batch_size": 64,
        "train.iterations": 24,
    }
    train("grpo", task | reinforcing, out / "sft-grpo")
    gain = etude.compare(best, out / "sft-grpo")["difference"]
    yield f"RL beats the better fine-tuning by {describe(gain)}", gain["success_ci"][0] > 0


def squares(rng: random.Random) -> dict[str, Any]:
    """Up to three squares of each colour on a grid of 4×4, and a question about one colour."""
    counts = {colour: rng.randrange(4) for colour in COLOURS}
    shown = [colour for colour, count in counts.items() for _ in range(count)]
    image, file = Image.new("RGB", (32, 32), "white"), io.BytesIO()
    for cell, colour in zip(rng.sample(range(16), len(shown)), shown, strict=True):
        left, top = cell % 4 * 8 + rng.randrange(3), cell // 4 * 8 + rng.randrange(3)
        image.paste(COLOURS[colour], (left, top, left + 6, top + 6))
    image.save(file, "png")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    colour = rng.choice(list(COLOURS))
    return {"question": f"{colour}?", "image": url, "answer": counts[colour]}


def counting(keys: Keys, out: Path) -> Checks:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.language import save_tiny_vlm

    rng, wide = random.Random(0), {"hidden_size": 64, "intermediate_size": 128}
    rows = [squares(rng) for _ in range(8000)]
    task = {
        "policy.model": str(save_tiny_vlm(out / "vlm", text=wide | {"head_dim": 16}, vision=wide)),
        "data.path": write(out / "labelled.jsonl", rows[500:1500]),
        "data.test_path": write(out / "held-out.jsonl", rows[:500]),
        "data.held_out": 0,
        "reward.name": "exact",
        "rollout.max_new_tokens": 3,
    } | keys
    tuning = {"algorithm.lr": 1e-3, "algorithm.minibatch_size": 32, "algorithm.examples": 1000}
    tuned = train("sft", task | tuning | {"train.epochs": 15}, out / "counting-sft")
    reinforcing = {
        "policy.model": str(out / "counting-sft"),
        "data.path": write(out / "unlabelled.jsonl", rows[1500:]),
        "algorithm.lr": 3e-4,
        "algorithm.lr_schedule": "linear",
        "algorithm.prompts": 64,
        "backend.micro_batch_size": None,
        "rollout.batch_size": 512,
        "train.iterations": 200,
    }
    final = train("grpo", task | reinforcing, out / "counting-grpo")["eval"]["success"]
    shuffled = etude.evaluate(out / "counting-grpo", {"eval.ablate": "images"})
    yield (
        f"fine-tuning reaches {tuned['eval']['success']:.1%}",
        tuned["eval"]["success_ci"][0] > 0.25,
    )
    yield f"RL raises that to {final:.1%}", final > tuned["eval"]["success_ci"][1]
    yield f"shuffled images give {shuffled['success']:.1%}", abs(shuffled["success"] - 0.25) < 0.06


def main() -> None:
    parts = ["grpo", "ppo", "dapo", "reinforce", "lora", "opd", "codes", "counting"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=", ".join(parts))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, help="Keep the runs here, and resume them.")
    arguments, missed = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as scratch:
        for seed, part in ((s, p) for s in arguments.seeds for p in arguments.parts):
            out = (arguments.out or Path(scratch)) / f"seed-{seed}"
            out.mkdir(parents=True, exist_ok=True)
            keys, own = {"seed": seed} | parse_arguments(arguments.set), globals().get(part)
            for claim, holds in own(keys, out) if own else arithmetic(part, keys, out):
                print(f"{'ok' if holds else 'MISSED':<7}seed {seed}: {claim}", flush=True)
                missed += not holds
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
