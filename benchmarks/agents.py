"""Measures what agents learn, and what playing their episodes side by side gains."""

import argparse
import asyncio
import contextlib
import functools
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from workloads import MODEL

import etude
from etude.core.recipe import read_recipe
from etude.run.job import Job

Checks = Iterator[tuple[str, bool]]
GAINS = {"calc-x-small": 0.15, "search-r1-small": 0.15, "rstar2-small": 0.08}
GAINS |= {"wideseek-small": 0.05}
ROOT = Path(__file__).resolve().parents[1]
EPISODES, TURNS, TOKENS = 32, 6, 4


def learning(recipe: str, seed: int) -> Checks:
    run = etude.train(recipe, {"seed": seed, "out": f"{recipe}-{seed}", "log.progress": False}).out
    warm, trained = run / "stages/warm-up", run / "stages/rl"
    least = GAINS[recipe]
    summary = json.loads((trained / "summary.json").read_text())
    before, after = (summary[key]["success"] for key in ("eval_before", "eval"))
    yield f"{recipe}, seed {seed}: from {before:.0%} to {after:.0%}", after - before >= least
    key = "rollout.max_new_tokens"
    length = {key: read_recipe(trained / "config.yaml").values[key]}
    found = etude.compare(trained, warm, {"agent.tools": []} | length, trust=True)
    before, after = (found[which]["success"] for which in ("second", "first"))
    yield f"without its tool: from {before:.0%} to {after:.0%}", after - before < 0.05


def online(seed: int) -> Checks:
    """Every prompt is new, and is judged before it is learned from."""
    script = runpy.run_path(str(ROOT / "examples/editor.py"))
    keys = [f"seed={seed}", f"out=online-{seed}", "serve.port=0", "algorithm.lr=1e-5"]
    command = [sys.executable, "-m", "etude", "serve", MODEL, *keys, "rollout.max_new_tokens=16"]
    with subprocess.Popen([*command, "--fresh"], stderr=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r"(http://\S+)/v1", line) for line in server.stderr or ())
            editor = script["Editor"](next(filter(None, found))[1])
            accepted = script["work"](editor, script["places"](seed)[:600])
            status = editor.ask("/status")
        finally:
            server.terminate()
            server.communicate()
    rates = [sum(accepted[start : start + 100]) for start in range(0, 600, 100)]
    yield f"online, seed {seed}: of each 100, {rates} accepted", rates[-1] >= rates[0] + 15
    yield f"20 clients had no error: {status}", status["version"] > 1 and not status["unknown"]


def play(agent: Any, episodes: int, turns: int) -> tuple[float, int]:
    """Return the seconds that one batch takes, and how many tokens the model reads."""
    Path("rows.jsonl").write_text("".join(f'{{"prompt": "Count from {i}."}}\n' for i in range(99)))
    keys = {"policy.model": MODEL, "data.path": "rows.jsonl", "agent.max_turns": turns}
    keys |= {"algorithm.prompts": episodes // 2, "algorithm.group_size": 2}
    draft = read_recipe("agent", keys | {"rollout.max_new_tokens": TOKENS})
    job, read = Job(draft, {"agent": agent, "reward": lambda completion, row: 0.0}), []
    with job.running():
        embeddings = job.policy.model.get_input_embeddings()
        embeddings.register_forward_hook(lambda _, __, output: read.append(output.shape[1]))
        with contextlib.closing(job.task.build_source(job.recipe.algorithm)) as source:
            started = time.monotonic()
            source.collect(0)
            return time.monotonic() - started, sum(read)


def talking(delays: np.ndarray, in_step: bool = False) -> Any:
    """An agent whose tool waits. In step, no turn begins until every tool has answered."""
    rows, barrier = iter(delays), asyncio.Barrier(len(delays))

    async def agent(episode: etude.Episode) -> None:
        messages = episode.messages
        for delay in next(rows):
            messages += [await episode.chat(messages), {"role": "user", "content": "Go on."}]
            await asyncio.sleep(delay)
            if in_step:
                await barrier.wait()

    return agent


def speed() -> Checks:
    delays = np.random.default_rng(0).lognormal(np.log(0.5), 1.5, (EPISODES, TURNS))
    apart, together = (play(talking(delays, step), EPISODES, TURNS)[0] for step in (False, True))
    least = f"the slowest episode waits {delays.sum(1).max():.1f} s"
    yield f"{apart:.1f} s side by side, {together:.1f} s in step; {least}", together >= 2 * apart
    counts = {n: play(talking(np.zeros((2, n))), 2, n)[1] for n in (4, 16, 64)}
    each = ", ".join(f"{count / n / 2:.1f} of {n}" for n, count in counts.items())
    yield f"tokens read in a turn: {each}", counts[64] <= 16 * counts[4]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["speed", "online", *GAINS])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--out", type=Path, help="Keep the runs here, and resume them.")
    arguments, missed = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as scratch:
        (folder := arguments.out or Path(scratch)).mkdir(exist_ok=True)
        os.chdir(folder)
        del sys.argv[1:]
        runpy.run_path(str(ROOT / "benchmarks/agent_data.py"))
        for part in arguments.parts:
            seeded = online if part == "online" else functools.partial(learning, part)
            runs = [speed()] if part == "speed" else map(seeded, arguments.seeds)
            for claim, holds in (check for run in runs for check in run):
                print(f"{'ok' if holds else 'MISSED':<7}{claim}", flush=True)
                missed += not holds
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
