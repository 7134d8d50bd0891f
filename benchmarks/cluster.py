"""What overlap gains, how well the planner picks, and what fsdp saves."""

import argparse
import contextlib
import statistics
import threading
import time
from typing import Any
from unittest import mock

import psutil
import torch
from running import QUIET, one_ray, placed, run, speed

import etude
from etude.cluster import planner, profiler
from etude.core import shards
from etude.core.recipe import read_recipe
from etude.run import profile
from etude.run.job import Job

SIMULATED = {
    "env.id": "waiting:Waiting",
    "policy.name": "waiting:Network",
    "algorithm.name": "waiting:Learning",
    "algorithm.epochs": 1,
    "algorithm.minibatch_size": None,
    "train.compile": False,
}


def overlap(*_: Any) -> None:
    """Simulation and inference each sleep 2 ms for each of 16 environments.

    Ideally the slower of the two never waits, and a batch takes its time and that of learning.
    These are read from the run's timeline, as real work and late wake-ups add to the sleep.
    """
    settings = SIMULATED | {"env.num_envs": 16, "env.kwargs.seconds": 0.002, "train.profile": True}
    settings |= {"policy.row_seconds": 0.002, "algorithm.rollout_steps": 64, "train.iterations": 5}
    for where, cluster in (("hybrid", placed(2, actor="0-1", rollout=1, env=0)), ("local", {})):
        for stages in (1, 2):
            with mock.patch.object(profile, "write_trace") as written:
                lines = run("ppo", settings | cluster | {"rollout.pipeline_stages": stages})
            seconds = [timeline.seconds for timeline in written.call_args.args[1].values()]
            act, simulate, prepare, update = (
                max(spent.get(name, 0.0) for spent in seconds)
                for name in ("act", "simulate", "prepare", "update")
            )
            ideal = lines[-1]["steps"] / (max(act, simulate) + prepare + update)
            found = lines[-1]["steps"] / lines[-1]["elapsed_s"]
            print(
                f"{where}, {stages} stages: {found:.0f} steps/s, {found / ideal:.1%} of the ideal "
                f"{ideal:.0f}",
                flush=True,
            )


def asynchrony(*_: Any) -> None:
    """8 workers play an episode each for a batch. It takes as long to learn as a mean episode."""
    mean, length, workers = 0.25, 8, 8
    settings = SIMULATED | placed(workers + 1, actor=0, rollout=f"1-{workers}")
    settings |= {
        "env.num_envs": workers,
        "env.kwargs": {"seconds": mean / length, "length": length, "tail": 1.0},
        "algorithm.rollout_steps": length,
        "algorithm.row_seconds": mean / length / workers,
        "train.iterations": 61,
    }
    with one_ray():
        base = speed(run("ppo", settings))
        print(f"staleness 0: {base:.1f} steps/s", flush=True)
        for bound in (2, 4):
            lines = run("ppo", settings | {"train.max_staleness": bound})
            print(
                f"staleness {bound}: {speed(lines):.1f} steps/s, {speed(lines) / base:.2f}×, mean "
                f"{statistics.mean(line['staleness'] for line in lines):.2f}, most "
                f"{max(line['max_staleness'] for line in lines)}",
                flush=True,
            )


def planning(only: list[str]) -> None:
    """Run every placement that the planner considers."""
    common = SIMULATED | {"env.num_envs": 6, "algorithm.rollout_steps": 8, "train.iterations": 4}
    cases = {
        "simulator-bound": (3, 0.008, 0.006, 0.0005, 0.003, 0),
        "inference-bound": (2, 0.002, 0.02, 0.001, 0.006, 1),
    }
    keys = "env.kwargs.seconds", "policy.call_seconds", "policy.row_seconds"
    with one_ray():
        for name in only or cases:
            slots, *values = cases[name]
            settings = common | dict(
                zip((*keys, "algorithm.row_seconds", "train.max_staleness"), values, strict=True)
            )
            job = Job(read_recipe("ppo", QUIET | settings))
            speeds = []
            for layout, predicted in planner.ranked(job, profiler.measure(job), slots):
                chosen = layout.settings("env") | {"cluster.cpu_slots": slots}
                more = {"train.iterations": 8} if values[-1] else {}
                speeds.append(speed(run("ppo", settings | chosen | more), 3 if more else 1))
                print(
                    f"  {layout.placement('env')}, {layout.stages} stages: predicted "
                    f"{predicted:.0f}, ran {speeds[-1]:.0f}",
                    flush=True,
                )
            print(
                f"{name}: the pick has {speeds[0] / max(speeds):.1%} of the best of {len(speeds)}"
            )


class Weighing(etude.GRPO):
    def prepare(self, batch: Any, ctx: Any) -> Any:
        moments = [
            x
            for step in ctx.steps.values()
            for kind in step.optimiser.moments.values()
            for x in kind.values()
        ]
        held = sum(
            shards.local(x).untyped_storage().nbytes()
            for x in (*ctx.modules.parameters(), *moments)
        )
        ctx.log("held", max(ctx.ranks.gather(held)))
        return super().prepare(batch, ctx)


def memory(*_: Any) -> None:
    """Also samples the private memory of the fullest actor rank, from its start to its end."""
    settings = {"algorithm.prompts": 2, "algorithm.group_size": 2, "rollout.max_new_tokens": 8}
    settings |= {"train.iterations": 2, "algorithm.skip_equal_groups": False}
    settings |= placed(actor="0-1", rollout=0)
    frozen = {"policy.freeze": ["model.embed_tokens", *(f"model.layers.{n}" for n in range(29))]}
    for label, changes in (("all trained", {}), ("one layer trained", frozen)):
        for backend in ("ddp", "fsdp"):
            with _watching_ranks() as peak:
                given = settings | changes | {"backend.name": backend}
                held = run("grpo-arithmetic", given, algorithm=Weighing)[-1]["held"]
            print(
                f"{label}, {backend}: weights and moments {held / 1e6:,.0f} MB, "
                f"peak {peak[0] / 1e6:,.0f} MB",
                flush=True,
            )


@contextlib.contextmanager
def _watching_ranks() -> Any:
    peak, done = [0], threading.Event()

    def watch() -> None:
        ranks: list[psutil.Process] = []
        while not done.wait(0.02):
            with contextlib.suppress(psutil.Error):
                if len(ranks) < 2:
                    family = psutil.Process().children(recursive=True)
                    ranks = [p for p in family if "etude_actor" in " ".join(p.cmdline())]
                    time.sleep(0.2)
                for info in (rank.memory_info() for rank in ranks):
                    peak[0] = max(peak[0], info.rss - info.shared)

    threading.Thread(target=watch).start()
    try:
        yield peak
    finally:
        done.set()


class Summing(etude.PPO):
    def prepare(self, batch: Any, ctx: Any) -> Any:
        began = time.perf_counter()
        for _ in range(200):
            ctx.sum(torch.ones(1))
        ctx.log("sum_seconds", (time.perf_counter() - began) / 200)
        return super().prepare(batch, ctx)


def latency(*_: Any) -> None:
    """The planner's constants, and why environments are not stepped through Ray's calls."""
    import ray

    tiny = {"env.id": "CartPole-v1", "env.num_envs": 2, "train.compile": False}
    tiny |= {"algorithm.epochs": 1, "algorithm.minibatch_size": None}

    def batch_seconds(steps: int, count: int, cluster: dict[str, Any]) -> float:
        sizes = {"algorithm.rollout_steps": steps, "train.iterations": count}
        return 2 * steps / speed(run("ppo", tiny | sizes | cluster))

    with one_ray():
        inline = placed(actor=0)
        call = batch_seconds(1000, 5, placed(env=1)) - batch_seconds(1000, 5, inline)
        print(f"a call to a helper: {call:.3f} ms")
        handover = batch_seconds(2, 300, inline) - batch_seconds(2, 300, {})
        print(f"handing over a batch: {1e3 * handover:.1f} ms")
        lines = run("ppo", tiny | placed(actor="0-1") | {"train.iterations": 4}, algorithm=Summing)
        print(f"a collective: {1e3 * lines[-1]['sum_seconds']:.2f} ms")
        echo = ray.remote(type("Echo", (), {"call": lambda self: None})).remote()
        ray.get(echo.call.remote())
        began = time.perf_counter()
        for _ in range(1000):
            ray.get(echo.call.remote())
        print(f"an empty call through Ray: {time.perf_counter() - began:.3f} ms")


def main() -> None:
    parts = {f.__name__: f for f in (overlap, asynchrony, planning, memory, latency)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--only", nargs="+", default=[], help="Some of a part's workloads.")
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments.only)


if __name__ == "__main__":
    main()
