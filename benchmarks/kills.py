"""Kills a random worker at a random moment of each run, and holds the run to an unbroken one."""

import argparse
import contextlib
import math
import random
import re
import sys
import tempfile
import threading
import time
from typing import Any

import psutil
import torch
import transformers
from running import one_ray, placed, run

import etude

ITERATIONS = 10
PPO = {"env.id": "CartPole-v1", "env.num_envs": 5, "algorithm.rollout_steps": 64}
PPO |= {"algorithm.epochs": 2, "algorithm.minibatch_size": 100, "train.compile": False}


def counted(base: type) -> type:
    class Counted(base):
        def prepare(self, batch: Any, ctx: Any) -> Any:
            """Log the count, sum and sum of squares of the sample ids, which tell their set."""
            ids = batch["group" if "env" in batch else "episode"]
            for power in range(3):
                ctx.log(f"ids^{power}", ctx.sum(ids.to(torch.float64) ** power))
            return super().prepare(batch, ctx)

    return Counted


def length(completion: str, row: dict) -> float:
    return len(completion) / 10


def save_small_model(folder: str) -> None:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config = transformers.AutoConfig.from_pretrained(name)
    config.update({"num_hidden_layers": 2, "hidden_size": 72, "head_dim": 8})
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)


def kill_one(rng: random.Random, killed: list[str]) -> None:
    time.sleep(rng.uniform(0, 0.15))
    found = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if title := re.match(r"ray::etude_(\w+)_(\d+)", " ".join(process.cmdline())):
                found[" ".join(title.groups())] = process
    killed.append(rng.choice(sorted(found)))
    found[killed[0]].kill()


def trial(seed: int, model: str) -> bool:
    rng, killed = random.Random(seed), []
    if language := seed % 5 == 4:
        recipe, parts = "grpo-arithmetic", {"algorithm": counted(etude.GRPO), "reward": length}
        settings = {"policy.model": model, "algorithm.prompts": 2, "algorithm.group_size": 2}
        settings |= {"rollout.max_new_tokens": 4, "policy.freeze": ["model.embed_tokens"]}
        cluster = placed(2, actor=0, rollout=1, reward="0-1")
    else:
        recipe, parts, settings = "ppo", {"algorithm": counted(etude.PPO)}, dict(PPO)
        cluster = placed(2, actor=rng.choice(["0", "0-1"]), rollout="0-1", env="0-1")
    iterations = 5 if language else ITERATIONS
    settings |= {"seed": seed, "train.iterations": iterations, "train.checkpoint_every": 3}
    staleness, after = rng.choice([0, 2]), rng.randrange(1, iterations - 2)
    killer = threading.Thread(target=kill_one, args=(rng, killed))

    def strike(line: dict, policy: Any) -> None:
        if line["iteration"] == after and killer.ident is None:
            killer.start()

    expected = run(recipe, settings, **parts)
    lines = run(recipe, settings | cluster | {"train.max_staleness": staleness}, strike, **parts)
    killer.join()
    # With stale weights the samples differ from run to run, but their ids do not.
    names = ["steps", "ids^0", "ids^1", "ids^2", *([] if staleness else ["reward"])]
    same = len(lines) == iterations and all(
        math.isclose(mine.get(name, 0), theirs.get(name, 0), rel_tol=1e-12)
        and mine.get("max_staleness", 0) <= staleness
        for mine, theirs in zip(lines, expected, strict=True)
        for name in names
    )
    print(
        f"seed {seed}: {recipe}, staleness {staleness}, killed {killed[0]} after iteration "
        f"{after}: {'every sample once' if same else 'WRONG'}",
        flush=True,
    )
    return same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(20)))
    arguments = parser.parse_args()
    with one_ray(), tempfile.TemporaryDirectory() as model:
        save_small_model(model)
        wrong = [seed for seed in arguments.seeds if not trial(seed, model)]
    sys.exit(f"Samples were lost or repeated with seeds {wrong}." if wrong else 0)


if __name__ == "__main__":
    main()
