"""Scores a `grpo-arithmetic` run beside its starting model, and finds how much is format.

The recipe's reward wants the right number last, within a few tokens. The lenient score takes it
anywhere in a reply of up to 192 tokens. What the starting model gains from leniency alone is
format: it knew the answer, and did not put it where the reward looks.
"""

import argparse
from pathlib import Path
from typing import Any

import yaml

import etude
from etude.core.scores import describe
from etude.rewards.extract import NUMBER


def anywhere(completion: str, row: dict[str, Any]) -> dict[str, float]:
    return {"success": float(row["answer"] in NUMBER.findall(completion))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    run = parser.parse_args().run
    recipe = yaml.safe_load((run / "config.yaml").read_text())
    same_prompts = {key: recipe[key] for key in ("seed", "data", "reward", "rollout")}
    ways = {
        "greedy": ({}, None),
        "sampled": ({"eval.temperature": 1.0}, None),
        "greedy, lenient": ({"rollout.max_new_tokens": 192}, anywhere),
    }
    for way, (settings, reward) in ways.items():
        for label, model in (("before", recipe["policy"]["model"]), ("after", run)):
            scores = etude.evaluate(model, same_prompts | settings, reward=reward)
            print(f"{way:<16}{label:<7}{describe(scores)}", flush=True)


if __name__ == "__main__":
    main()
