"""Times how long a user waits: for `etude --help`, and for a small run's first iteration."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ETUDE = Path(sys.executable).with_name("etude")
HELP_S, RUN_S, TRIES = 0.3, 4.0, 5
RUNS = (
    "ppo env.id=CartPole-v1 train.steps=10_000",
    "ppo env.id=Hopper-v5 train.steps=10_000",
    "sac env.id=Pendulum-v1 train.steps=2_000",
)


def until_help() -> float:
    began = time.monotonic()
    subprocess.run([ETUDE, "--help"], check=True, capture_output=True)
    return time.monotonic() - began


def until_first_iteration(arguments: str) -> float:
    """It includes the evaluation before training, and comes after the first step."""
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


def main() -> None:
    cases = [("etude --help", until_help, (), HELP_S)]
    cases += [(f"etude train {run}", until_first_iteration, (run,), RUN_S) for run in RUNS]
    missed = False
    for name, measure, arguments, limit in cases:
        seconds = statistics.median(measure(*arguments) for _ in range(TRIES))
        missed |= seconds > limit
        print(f"| `{name}` | {seconds:.2f} | {limit:g} |", flush=True)
    sys.exit("A start is slower than its limit." if missed else 0)


if __name__ == "__main__":
    main()
