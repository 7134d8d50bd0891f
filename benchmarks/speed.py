"""Times Etude beside its peers, one process at a time, and prints a table for each workload.

After a warm-up, each side runs three timed stretches, and the median counts. It does so on one
thread and on all cores, and keeps the better.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from workloads import GROUP_SIZE, NUM_ENVS, PROMPTS, WORKLOADS, Control

PEERS = {
    "ppo-cartpole": ["sb3", "sbx", "zerorl"],
    "ppo-hopper": ["sb3", "sbx"],
    "ppo-metaworld": ["sb3"],
    "grpo-short": ["trl"],
    "grpo-long": ["trl"],
}
VARIANTS = {
    "ppo-hopper": ["env.engine=gymnasium"],
    "grpo-short": ["algorithm.skip_equal_groups=true"],
}


def launch(python: str, *arguments: object, cache: str | None = None) -> dict[str, Any]:
    """Run `sides.py`, and return its result with `started` added."""
    command = [python, str(Path(__file__).with_name("sides.py")), *map(str, arguments)]
    variables = {"HF_HUB_DISABLE_TELEMETRY": "1"} | (
        {"TORCHINDUCTOR_CACHE_DIR": cache} if cache else {}
    )
    started = time.time()
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1]) | {"started": started}


def measure(
    python: str, side: str, name: str, threads: int, *keys: str, cache: str
) -> dict[str, Any]:
    workload = WORKLOADS[name]
    window = workload.window
    run = launch(python, side, name, threads, 4 * window, *keys, cache=cache)
    marks = run["ends"][window - 1 :: window]
    seconds = [(b - a) / window for a, b in pairwise(marks)]
    is_control = isinstance(workload, Control)
    steps = workload.rollout_steps * NUM_ENVS if is_control else PROMPTS * GROUP_SIZE
    return {
        "threads": threads,
        "speed": steps / statistics.median(seconds),
        "seconds": seconds,
        "start": run["ends"][0] - run["started"],
        "memory": run["peak_bytes"][-1] / 1e9,
        "tokens": "" if is_control else f"{statistics.mean(run['tokens'][window:]):.0f}",
    }


def compare(name: str, peers_python: str, thread_counts: list[int]) -> None:
    rows = {}
    with tempfile.TemporaryDirectory() as cache:
        print(f"\n{name}\n")
        if isinstance(WORKLOADS[name], Control):
            cold = launch(sys.executable, "etude", name, thread_counts[0], 1, cache=cache)
            waited = cold["ends"][0] - cold["started"]
            print(f"With a cold cache, Etude's first iteration ends after {waited:.1f} s.\n")
        for side, *keys in [
            ["etude"],
            *(["etude", k] for k in VARIANTS.get(name, ())),
            *zip(PEERS[name]),
        ]:
            python = sys.executable if side == "etude" else peers_python
            counts = [rows["etude"]["threads"]] if keys else thread_counts
            tries = [measure(python, side, name, count, *keys, cache=cache) for count in counts]
            best = max(tries, key=lambda result: result["speed"])
            rows[" ".join([side, *keys])] = best | {"start": min(t["start"] for t in tries)}
    print("| Side | Threads | Steps/s | Etude is | Iteration (s) | Start (s) | Peak GB | Tokens |")
    print("|---|---|---|---|---|---|---|---|")
    for label, row in rows.items():
        cells = (
            label,
            row["threads"],
            f"{row['speed']:,.{0 if row['speed'] > 100 else 2}f}",
            f"{rows['etude']['speed'] / row['speed']:.2f}×",
            ", ".join(f"{value:.3g}" for value in row["seconds"]),
            f"{row['start']:.1f}",
            f"{row['memory']:.2f}",
            row["tokens"],
        )
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="a Python with the peers")
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, os.cpu_count() or 1}))
    arguments = parser.parse_args()
    for name in arguments.workloads:
        compare(name, arguments.peers, arguments.threads)


if __name__ == "__main__":
    main()
