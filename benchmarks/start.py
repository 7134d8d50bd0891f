"""Times how long a user waits: for `etude --help`, and for a small run to get going."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ETUDE = Path(sys.executable).with_name("etude")
HELP_S, RUN_S, TRIES = 0.3, 4.0, 5
RUNS = (
    "ppo env.id=CartPole-v1 train.steps=10_000",
    "ppo env.id=Hopper-v5 train.steps=10_000",
    "sac env.id=Pendulum-v1 train.steps=2_000",
)
ONE_STEP = "eval.episodes=0 algorithm.rollout_steps=1"  # so that the first step is an iteration


def until_help() -> float:
    began = time.monotonic()
    subprocess.run([ETUDE, "--help"], check=True, capture_output=True)
    return time.monotonic() - began


def until_first_iteration(arguments: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        metrics, began = Path(folder, "run", "metrics.jsonl"), time.monotonic()
        command = [ETUDE, "train", *arguments.split(), f"out={metrics.parent}"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            while not (metrics.exists() and metrics.stat().st_size):
                if process.poll() is not None:
                    sys.exit(f"etude train {arguments} failed.")
                time.sleep(0.01)
            process.kill()
            return time.monotonic() - began


def median(measure: Callable[..., float], *arguments: str) -> float:
    return statistics.median(measure(*arguments) for _ in range(TRIES))


def main() -> None:
    print("| Command | First step (s) | First iteration (s) |\n|---|---|---|")
    print(f"| `etude --help` | {(seconds := median(until_help)):.2f} | |", flush=True)
    missed = seconds > HELP_S
    for run in RUNS:
        step = median(until_first_iteration, f"{run} {ONE_STEP}")
        whole = median(until_first_iteration, run)
        print(f"| `etude train {run}` | {step:.1f} | {whole:.1f} |", flush=True)
        missed |= step > RUN_S
    sys.exit(f"Help may take {HELP_S} s, and a first step {RUN_S:g} s." if missed else 0)


if __name__ == "__main__":
    main()
