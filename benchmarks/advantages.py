"""Runs RECAP and STEAM on mixed data, and holds each to its gain over cloning the same data."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import mean

import etude

QUIET = {"log.progress": False, "eval.video": False, "train.threads": 1}
MARK = 0.1


def measure(seed: int, out: Path) -> dict[str, float]:
    """Return success rates. All policies get the same data, start, budget and held-out episodes."""
    keys, recap, steam = QUIET | {"seed": seed}, out / "recap", out / "steam"
    stages = etude.train("recap-tabletop", keys | {"out": str(recap)}).summary["stages"]
    # The recipes agree up to cloning, so with a copy of those stages STEAM goes on from there.
    shutil.copytree(recap, steam, ignore=shutil.ignore_patterns("value", "labels", "guided"))
    steamed = etude.train("steam-tabletop", keys | {"out": str(steam)}).summary
    filtering = {"data.keep": "successes", "out": str(out / "filtered")}
    filtered = etude.train(recap / "stages/cloning/config.yaml", filtering).summary
    return {
        "the data": stages["mixed"]["successes"] / stages["mixed"]["episodes"],
        "cloning": stages["cloning"]["eval"]["success"],
        "cloning the successes": filtered["eval"]["success"],
        "RECAP": stages["guided"]["eval"]["success"],
        "STEAM": steamed["eval"]["success"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11, 12])
    runs, missed = [], []
    for seed in parser.parse_args().seeds:
        with tempfile.TemporaryDirectory() as out:
            runs.append(measure(seed, Path(out)))
        scores = ", ".join(f"{name} {score:.1%}" for name, score in runs[-1].items())
        print(f"seed {seed}: {scores}", flush=True)
    for name in ("RECAP", "STEAM"):
        gain = mean(run[name] - run["cloning"] for run in runs)
        print(f"{name} gains {100 * gain:.1f} points, {'yes' if gain >= MARK else 'NO'}")
        missed += [] if gain >= MARK else [name]
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
