"""Trains the control recipes on several seeds, and holds the results to their marks.

Each saved policy is also played in a plain Gymnasium loop, on seeds of its own.
"""

import argparse
import statistics
import sys
import tempfile
import time

import gymnasium

import etude
from etude.core.scores import Scores, describe

# The score, its mark, and whether the mark is for every seed or for their mean.
MARKS = {
    "ppo-cartpole": ("reward", 475, min),
    "ppo-window": ("success", 0.9, min),
    "ppo-hopper": ("reward", 2400, statistics.mean),
    "ppo-halfcheetah": ("reward", 3000, statistics.mean),
}
PLAIN = {
    "ppo-cartpole": "CartPole-v1",
    "ppo-hopper": "Hopper-v5",
    "ppo-halfcheetah": "HalfCheetah-v5",
}


def plain_loop(run: object, env_id: str, episodes: int) -> Scores:
    policy, env, returns = etude.load(run), gymnasium.make(env_id), []
    for seed in range(episodes):
        (obs, _), total, done = env.reset(seed=seed), 0.0, False
        while not done:
            obs, reward, terminated, truncated, _ = env.step(policy.predict(obs))
            total, done = total + float(reward), terminated or truncated
        returns.append(total)
    return Scores(returns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(MARKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--staleness", type=int, default=0)
    arguments, missed = parser.parse_args(), []
    for recipe in arguments.recipes:
        score, mark, combine = MARKS[recipe]
        results = []
        for seed in arguments.seeds:
            with tempfile.TemporaryDirectory() as out:
                started = time.monotonic()
                settings = {"seed": seed, "out": out, "log.progress": False, "eval.video": False}
                settings["train.max_staleness"] = arguments.staleness
                summary = etude.train(recipe, settings).summary
                print(f"{recipe} seed {seed}, {time.monotonic() - started:.0f} s")
                print(f"  before: {describe(summary['eval_before'])}")
                print(f"  after:  {describe(summary['eval'])}")
                if recipe in PLAIN:
                    print(f"  plain:  {describe(plain_loop(out, PLAIN[recipe], 20).summary())}")
                sys.stdout.flush()
            results.append(summary["eval"][score])
        print(
            f"{recipe}: {combine.__name__} {score} {combine(results):.4g}, mark {mark}", flush=True
        )
        if combine(results) < mark:
            missed.append(recipe)
    sys.exit(f"Under the mark: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
