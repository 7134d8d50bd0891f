"""Times Etude beside its peers, and prints a table for each workload.

After a warm-up, each side runs three timed stretches, and the median counts. It does so on one
thread and on all cores, and keeps the better. Only one process runs at a time. For PPO they take
turns, so that a machine whose speed drifts treats all alike.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from workloads import GROUP_SIZE, PROMPTS, WORKLOADS, Control

PEERS = {
    "ppo-cartpole": ["sb3", "sbx", "zerorl"],
    "ppo-hopper": ["sb3", "sbx"],
    "ppo-metaworld": ["sb3"],
    "sac-pendulum": ["sb3", "sbx"],
    "grpo-short": ["trl"],
    "grpo-long": ["trl"],
    "sft": ["trl"],
}
VARIANTS = {
    "ppo-hopper": ["env.engine=gymnasium"],
    "grpo-short": ["algorithm.skip_equal_groups=true"],
}


class Side:
    """A process that runs `sides.py`, in turns of `turn` iterations if that is not 0."""

    def __init__(self, python: str, *arguments: object, turn: int = 0, cache: str = "") -> None:
        variables = {"HF_HUB_DISABLE_TELEMETRY": "1", "ITERATIONS_PER_TURN": str(turn)}
        variables |= {"TORCHINDUCTOR_CACHE_DIR": cache} if cache else {}
        self.turn, self.started = turn, time.time()
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115 - as long as the process
        self._process = subprocess.Popen(
            [python, str(Path(__file__).with_name("sides.py")), *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            env=os.environ | variables,
        )

    def await_turn_end(self) -> None:
        if "waiting\n" not in self._process.stdout:
            self.result()

    def take_turn(self) -> None:
        print(file=self._process.stdin, flush=True)
        self.await_turn_end()

    def result(self) -> dict[str, Any]:
        output = self._process.communicate()[0]
        if self._process.returncode:
            self._errors.seek(0)
            sys.exit(f"{' '.join(self._process.args)} failed:\n{self._errors.read()[-3000:]}")
        run = json.loads(output.splitlines()[-1])
        return run | {"start": run["ends"][0] - self.started}


def summarise(side: Side, workload: Any, threads: int) -> dict[str, Any]:
    run, turn, is_control = side.result(), side.turn, isinstance(workload, Control)
    stretches = zip(
        run["resumes"][turn - 1 :: turn], run["ends"][2 * turn - 1 :: turn], strict=False
    )
    seconds = [(end - start) / turn for start, end in stretches]
    steps = workload.rollout_steps * workload.envs if is_control else PROMPTS * GROUP_SIZE
    steps = getattr(workload, "examples", steps)
    return {
        "threads": threads,
        "speed": steps / statistics.median(seconds),
        "seconds": seconds,
        "start": run["start"],
        "memory": run["peak_bytes"][-1] / 1e9,
        "tokens": f"{statistics.mean(run['tokens'][turn:]):.0f}" if run["tokens"][-1] else "",
    }


def measure(
    name: str, peers_python: str, thread_counts: list[int], stretches: int, cache: str
) -> dict[str, Any]:
    """Return each side's result at its best thread count."""
    workload, rows = WORKLOADS[name], {}
    is_control = isinstance(workload, Control)
    labels = ["etude", *(f"etude {key}" for key in VARIANTS.get(name, ())), *PEERS[name]]
    entries = [(label, threads) for label in labels for threads in thread_counts]
    # Language models are too large to wait in memory together.
    for group in [entries] if is_control else [[entry] for entry in entries]:
        sides = []
        for label, threads in group:
            library, *keys = label.split()
            python = sys.executable if library == "etude" else peers_python
            # Etude's stretches hold more iterations, so that all take about as long.
            turn = workload.window * (4 if is_control and library == "etude" else 1)
            arguments = (library, name, threads, (1 + stretches) * turn, *keys)
            sides.append(Side(python, *arguments, turn=turn, cache=cache))
            sides[-1].await_turn_end()
        for side in sides * stretches:
            side.take_turn()
        for (label, threads), side in zip(group, sides, strict=True):
            row = summarise(side, workload, threads)
            best = rows.setdefault(label, row)
            start = min(best["start"], row["start"])
            rows[label] = max(best, row, key=lambda each: each["speed"]) | {"start": start}
    return rows


def compare(name: str, peers_python: str, thread_counts: list[int], stretches: int) -> None:
    print(f"\n{name}\n")
    with tempfile.TemporaryDirectory() as cache:
        if isinstance(WORKLOADS[name], Control):
            cold = Side(sys.executable, "etude", name, thread_counts[0], 1, cache=cache).result()
            print(f"With a cold cache, Etude's first iteration ends after {cold['start']:.1f} s.\n")
        rows = measure(name, peers_python, thread_counts, stretches, cache)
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
    parser.add_argument("--stretches", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.workloads:
        compare(name, arguments.peers, arguments.threads, arguments.stretches)


if __name__ == "__main__":
    main()
