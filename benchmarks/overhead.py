"""What Ray costs beside one process, with real work on all of this machine's cores.

A machine's speed drifts by more than that. So the sides take short turns, and each turn is held to
the local one beside it. Between its turns a side is frozen, with all of Ray's processes.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import subprocess
import sys
import time
from typing import Any

import psutil
from running import placed, run

# The helper, settings, iterations in a turn, and turns.
WORKLOADS = {
    "ppo-hopper": ("env", {"train.compile": True}, 2, 21),
    "ppo-window": ("env", {"train.compile": True}, 1, 21),
    "grpo-arithmetic": ("reward", {}, 1, 7),
}


def serve(recipe: str, settings: dict[str, Any], iterations: int) -> None:
    """Train a turn for each line that comes in, and answer with its steps and seconds."""
    mark = [0, time.monotonic()]

    def pause(line: dict, policy: Any) -> None:
        if line["iteration"] % iterations == 0:
            print(json.dumps([line["steps"] - mark[0], time.monotonic() - mark[1]]), flush=True)
            sys.stdin.readline()
            mark[:] = line["steps"], time.monotonic()

    run(recipe, settings, pause)


class Side:
    def __init__(self, *arguments: Any) -> None:
        command = [sys.executable, __file__, "--serve", json.dumps(arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = psutil.Popen(command, text=True, bufsize=1, **pipes)
        self.start = self._answer()[1]

    def _signal(self, method: str) -> None:
        for process in (self.process, *self.process.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(process, method)()

    def _answer(self) -> list[float]:
        answer = json.loads(self.process.stdout.readline())
        self._signal("suspend")
        return answer

    def turn(self) -> float:
        self._signal("resume")
        time.sleep(0.05)  # for the timers that fell due meanwhile
        self.process.stdin.write("\n")
        steps, seconds = self._answer()
        return steps / seconds

    def close(self) -> None:
        self._signal("resume")
        self.process.kill()
        self.process.wait()


def compare(recipe: str) -> None:
    helper, settings, iterations, turns = WORKLOADS[recipe]
    settings = settings | {"train.iterations": iterations * (turns + 3)}
    cores = f"0-{psutil.cpu_count() - 1}:0"
    placements = {
        "local": {},
        "actor and rollout": placed(actor=cores),
        f"{helper} apart too": placed(actor=cores, **{helper: cores}),
    }
    with contextlib.ExitStack() as stack:
        sides = {
            name: stack.enter_context(contextlib.closing(Side(recipe, settings | it, iterations)))
            for name, it in placements.items()
        }
        speeds: dict[str, list[float]] = {name: [] for name in sides}
        for order in itertools.islice(itertools.cycle(itertools.permutations(sides)), turns):
            for name in order:
                speeds[name].append(sides[name].turn())
    for name, found in speeds.items():
        costs = [here / there - 1 for here, there in zip(speeds["local"], found, strict=True)]
        low, middle, high = statistics.quantiles(costs)
        print(
            f"{recipe}, {name}: {statistics.median(found):,.1f} steps/s, cost {middle:+.1%} "
            f"(quartiles {low:+.1%}, {high:+.1%}), first turn after {sides[name].start:.0f} s",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--serve", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve(*arguments.serve)
    for recipe in arguments.recipes:
        compare(recipe)


if __name__ == "__main__":
    main()
