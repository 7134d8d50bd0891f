"""Reinforces a policy inside a learned world model, and scores it in the true environment."""

from statistics import mean

from off_policy import Checks, Runs, run_parts

import etude

MARK = 0.1


def tabletop(runs: Runs) -> Checks:
    gains = []
    for seed in runs.seeds:
        keys = {"seed": seed, "out": str(runs.folder("tabletop", seed)), "train.threads": 1}
        stages = etude.train("world-tabletop", keys | runs.keys).summary["stages"]
        before, inside, after = (stages[name]["eval"]["success"] for name in ("sft", "rl", "truth"))
        print(f"seed {seed}: {before:.1%}, then {after:.1%}; {inside:.1%} as imagined", flush=True)
        gains.append(after - before)
    yield f"the true success rises by {100 * mean(gains):.1f} points", mean(gains) >= MARK


if __name__ == "__main__":
    run_parts(__doc__, {"tabletop": tabletop}, [10, 11, 12])
