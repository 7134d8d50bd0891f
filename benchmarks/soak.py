"""Runs each kind of job for ten times its usual iterations. Exits with 1 if something grows.

"Usual" is a number of iterations, not an amount of work: 150 for PPO, about those of ppo-cartpole,
and otherwise 100, those of grpo, agent and flow-grpo. Some recipes run longer: sac and vla-ppo take
about 1,000, which `--usual 1000` matches. An iteration of `collect` is an episode, and one of the
server a client's visit. Each is tiny: a few steps or tokens, through a toy network. So this finds
what piles up with iterations, episodes, checkpoints, validations and connections. It does not find
a leak that only large batches or an accelerator would show, and it runs for minutes, not days.
Replay buffers are small enough to be full before anything is measured.

Each job has a process of its own. Training runs uncompiled, saves every tenth iteration and, but on
the robot, validates 20 or 50 times. The second tenth of a job is compared with the last, over that
process and all below it: the least resident memory, open files and threads of five looks, and the
CPU time of an iteration.
"""

import argparse
import contextlib
import gc
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import etude

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for its tiny language model

LOOKS = 5
# What each may gain. Arenas and Ray's pools settle slowly, and CPU time depends on the neighbours.
ALLOWED: dict[str, Callable[[float], float]] = {
    "MB": lambda early: 0.01 * early,
    "files": lambda early: 0,
    "threads": lambda early: 0.01 * early,
    "CPU ms": lambda early: 0.3 * early,
}


class Watch:
    """Call it after each iteration."""

    def __init__(self, usual: int) -> None:
        self.usual, self.count = usual, 0
        self.every = usual // LOOKS
        self.looks: dict[int, np.ndarray] = {}

    def __call__(self, *_: Any) -> None:
        self.count += 1
        if self.count % self.every == 0:
            self.looks[self.count] = look()

    def stretch(self, tenth: int) -> dict[str, float]:
        first = (tenth - 1) * self.usual
        looks = np.array([self.looks[first + n * self.every] for n in range(LOOKS + 1)])
        spent = (looks[-1, -1] - looks[0, -1]) / self.usual
        return dict(zip(ALLOWED, [*looks[1:, :-1].min(0), spent], strict=True))


def look() -> np.ndarray:
    total, me = np.zeros(len(ALLOWED)), psutil.Process()
    for process in (me, *me.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            held = process.memory_info().rss / 1e6, process.num_fds(), process.num_threads()
            total += (*held, 1000 * sum(process.cpu_times()[:4]))  # with children that have ended
    return total


def train(watch: Watch, recipe: str, keys: dict[str, Any], **parts: Any) -> None:
    usual = {"train.iterations": 10 * watch.usual, "train.checkpoint_every": 10, "out": "run"}
    usual |= {"train.compile": False, "eval.episodes": 2, "eval.video": False}
    usual |= {"eval.every": watch.usual // 5}
    etude.train(recipe, usual | keys, callbacks=[watch], **parts)


CARTPOLE = {"env.id": "CartPole-v1", "env.num_envs": 4, "env.max_episode_steps": 8}
CARTPOLE |= {"algorithm.rollout_steps": 4, "algorithm.minibatch_size": 16, "algorithm.epochs": 1}
REPLAY = {"policy.hidden": [8], "algorithm.critic_hidden": [8], "algorithm.minibatch_size": 8}
REPLAY |= {"algorithm.rollout_steps": 4, "algorithm.cycle_steps": 4, "env.max_episode_steps": 8}
REPLAY |= {"algorithm.updates_per_step": 0.25, "algorithm.buffer_size": 200}
TABLETOP = {"env.id": "tabletop", "env.kwargs.size": 16, "env.num_envs": 2}
TABLETOP |= {"env.max_episode_steps": 4}
VLA = TABLETOP | {"policy.channels": [4], "policy.keypoints": 2, "policy.hidden": [8]}
VLA |= {"policy.chunk": 2, "policy.flow_steps": 2, "algorithm.minibatch_size": 8}
GROUPS = {"algorithm.prompts": 1, "algorithm.group_size": 2}


def ppo(watch: Watch) -> None:
    """It validates less often, as each time starts workers of its own."""
    keys = {"env.workers": 2, "env.engine": "gymnasium", "eval.every": watch.usual // 2}
    train(watch, "ppo", CARTPOLE | keys)


def ray(watch: Watch) -> None:
    from running import placed

    train(watch, "ppo", CARTPOLE | placed(2, actor=0, rollout=1, env=1))


def sac(watch: Watch) -> None:
    train(watch, "sac", REPLAY | {"env.id": "Pendulum-v1", "algorithm.start_steps": 8})


def offline(watch: Watch) -> None:
    import h5py

    rng, rows = np.random.default_rng(0), 100
    with h5py.File("data.hdf5", "w") as file:
        for name, shape in {"observations": [3], "actions": [1], "rewards": []}.items():
            file[name] = rng.uniform(-1, 1, [rows, *shape])
        file["terminals"] = np.arange(rows) % 10 == 9
    keys = {"env.id": "Pendulum-v1", "data.path": "data.hdf5", "algorithm.updates_per_step": 1}
    train(watch, "iql", REPLAY | keys | {"algorithm.rollout_steps": 1, "algorithm.cycle_steps": 1})


def robot(watch: Watch) -> None:
    keys = {"env.robot.cameras": {}, "env.robot.rate": 200, "env.robot.watchdog": 10}
    keys |= {"env.robot.control": "joint_steps", "env.robot.arms.arm.driver": "mujoco"}
    keys |= {"env.id": "robot", "env.robot.operator": "scripted", "algorithm.start_steps": 0}
    keys |= {"env.robot.task.goal": {"arm": [0.24, 0.03, 0.16]}, "env.max_episode_steps": 4}
    train(watch, "sac", REPLAY | keys | {"eval.every": 0, "eval.episodes": 0})


def language() -> dict[str, Any]:
    from support.language import save_tiny_model, write_sums

    return {"policy.model": save_tiny_model("model"), "data.path": write_sums("sums.jsonl")}


def varied(completion: str, row: dict) -> float:
    """Differs within nearly every group, whatever is learned, so that no update is skipped."""
    return float(np.random.default_rng().random())


def sft(watch: Watch) -> None:
    train(watch, "sft", language() | {"algorithm.minibatch_size": 2, "rollout.max_new_tokens": 3})


def grpo(watch: Watch) -> None:
    train(watch, "grpo", language() | GROUPS | {"rollout.max_new_tokens": 3}, reward=varied)


async def calling(episode: Any) -> str:
    """A random model writes no call, so they are made for it. One prompt in ten runs Python."""
    messages = episode.messages
    name, arguments = "calculator", {"expression": "1 + 2"}
    if "0+" in messages[-1]["content"]:
        name, arguments = "python", {"code": "print(1 + 2)"}
    messages.append(await episode.chat(messages, []))
    result = await episode.call(name, arguments)
    assert result.text.strip() == "3", result.text
    messages.append({"role": "user", "content": result.text})
    return (await episode.chat(messages, []))["content"]


def agent(watch: Watch) -> None:
    keys = GROUPS | {"rollout.max_new_tokens": 2, "agent.tools": ["calculator", "python"]}
    train(watch, "agent", language() | keys, agent=calling, reward=varied)


def demos() -> dict[str, Any]:
    keys = {"collect.episodes": 20, "collect.closing_frame": True, "out": "demos"}
    etude.collect("collect", TABLETOP | keys)
    return {"data.path": "demos", "algorithm.examples": 8, "algorithm.minibatch_size": 8}


def embodied_sft(watch: Watch) -> None:
    train(watch, "sft", VLA | demos())


def embodied_rl(watch: Watch) -> None:
    train(watch, "vla-ppo", VLA | {"algorithm.rollout_steps": 4, "algorithm.epochs": 1})


def world(watch: Watch) -> None:
    keys = {"policy.hidden": [8], "policy.window": 2, "policy.chunk": 2}
    train(watch, "world-model", demos() | keys)


def diffusion(watch: Watch) -> None:
    keys = {"policy.model": "tiny-sd3", "policy.lora": 2, "data.task": "shapes"}
    keys |= {
        "rollout.flow_steps": 2,
        "eval.flow_steps": 2,
        "eval.samples": 1,
        "rollout.guidance": 1.0,
    }
    keys |= {"algorithm.minibatch_size": 2, "algorithm.kl_coef": 0, "rollout.text_length": 5}
    train(watch, "flow-grpo", GROUPS | keys | {"data.held_out": 4}, reward=varied)


class Operator:
    """Does as the expert does, and tells the watch of each episode."""

    reset: Callable[[], None]

    def __call__(self, obs: Any, proposed: Any, expert: Any) -> Any:
        return expert


def collect(watch: Watch) -> None:
    Operator.reset = watch
    keys = {"teleop.name": "__main__:Operator", "collect.episodes": 10 * watch.usual}
    etude.collect("collect", TABLETOP | keys | {"out": "data"})


def server(watch: Watch) -> None:
    """A client connects, asks five times and leaves. Every tenth has the model loaded again."""
    from etude.serve.policy.server import serving

    keys = {"algorithm.rollout_steps": 4, "train.iterations": 1, "eval.episodes": 0, "out": "run"}
    etude.train("vla-ppo", VLA | keys)
    image, direct = np.zeros((16, 16, 3), np.uint8), urllib.request.ProxyHandler({})
    with serving("run", {"serve.port": 0}) as url:
        for visit in range(10 * watch.usual):
            obs = {"images": {"top": image}, "state": np.zeros(3), "instruction": f"task {visit}"}
            with contextlib.closing(etude.load(url)) as policy:
                for _ in range(5):
                    policy.predict(obs)
            if visit % 10 == 0:
                reload = f"http{url.removeprefix('ws')}/reload"
                urllib.request.build_opener(direct).open(reload, b"").close()
            if visit % watch.usual == 0:
                gc.collect()  # a reload leaves its recipe in cycles, and Python seldom looks
            watch()


JOBS: dict[str, tuple[Callable[[Watch], None], int]] = {
    "ppo": (ppo, 150),
    "sac": (sac, 100),
    "offline": (offline, 100),
    "sft": (sft, 100),
    "grpo": (grpo, 100),
    "agent": (agent, 100),
    "embodied-sft": (embodied_sft, 100),
    "embodied-rl": (embodied_rl, 100),
    "world": (world, 100),
    "diffusion": (diffusion, 100),
    "collect": (collect, 100),
    "server": (server, 100),
    "robot": (robot, 100),
    "ray": (ray, 150),
}


def soak(name: str, usual: int | None) -> bool:
    """Print a row of the table, and return whether all stayed flat."""
    job, watch = JOBS[name][0], Watch(usual or JOBS[name][1])
    quiet = contextlib.redirect_stdout(sys.stderr)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), quiet:
        job(watch)
    early, late = watch.stretch(2), watch.stretch(10)
    grown = [what for what, may in ALLOWED.items() if late[what] - early[what] > may(early[what])]
    cells = [f"{round(early[what], 1):,g} → {round(late[what], 1):,g}" for what in ALLOWED]
    verdict = f"NO: {', '.join(grown)}" if grown else "yes"
    print(f"| {name} | {10 * watch.usual:,} | {' | '.join(cells)} | {verdict} |", flush=True)
    return not grown


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=f"of {', '.join(JOBS)}")
    parser.add_argument("--usual", type=int, help="a multiple of 10, in place of each job's own")
    arguments = parser.parse_args()
    if len(arguments.jobs) == 1:
        sys.exit(not soak(arguments.jobs[0], arguments.usual))
    print(f"| Job | Iterations | {' | '.join(ALLOWED)} | Flat |\n{'|---' * 7}|", flush=True)
    command = [
        sys.executable,
        __file__,
        *([f"--usual={arguments.usual}"] if arguments.usual else []),
    ]
    failed = [name for name in arguments.jobs if subprocess.call([*command, name])]
    sys.exit(f"Grew or failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
