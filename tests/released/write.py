"""Has this Etude write a small example of each stored format into `stored/VERSION.tar.xz`.

Only built-in parts are named, as a change to a module of the tests would stop a resume.
"""

import contextlib
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from released.use import answer
from support import diffusion
from support.cluster import placed
from support.language import save_tiny_model, write_rows
from support.runs import metrics
from support.vla_models import save_tiny_pi0

import etude
from etude.data.feedback import Journal, Sample, Verdict
from etude.policies.embodied.families.openvla import conventions
from etude.policies.embodied.families.robots import RobotFamily
from etude.robots import calibration, feetech
from etude.robots.teleop import gello

QUIET = {"eval.video": False, "eval.episodes": 2, "train.keep": 1, "train.iterations": 2}
CONTROL = QUIET | {"env.num_envs": 2, "policy.hidden": [4], "algorithm.rollout_steps": 16}
CONTROL |= {"algorithm.minibatch_size": 8}
REPLAY = CONTROL | {"algorithm.start_steps": 8, "algorithm.critic_hidden": [4]}
REPLAY |= {"algorithm.buffer_size": 500, "algorithm.cycle_steps": 4}
REPLAY |= {"algorithm.updates_per_step": 0.25}
TEXT = QUIET | {"policy.model": "base", "data.path": "sums.jsonl", "data.held_out": 2}
TEXT |= {"reward.name": "length", "reward.unit": "characters", "reward.min_length": 30}
TEXT |= {"rollout.max_new_tokens": 30, "algorithm.prompts": 2, "algorithm.group_size": 6}
TEXT |= {"algorithm.lr": 1e-2}
TABLE = {"env.id": "tabletop", "env.kwargs.size": 16, "env.num_envs": 2}
SMALL = {"policy.channels": [2], "policy.keypoints": 1, "policy.hidden": [4]}
ARM = {"env.id": "robot", "env.max_episode_steps": 8, "eval.episodes": 0, "train.iterations": 1}
ARM["env.robot"] = {
    "rate": 100,
    "watchdog": 10,
    "control": "joint_steps",
    "operator": "scripted",
    "arms": {"arm": {"driver": "mujoco"}},
    "task": {"goal": {"arm": [0.24, 0.08, 0.06]}},
}
DEMOS = {"path": "${stages.demos}", "held_out": 0}
STAGED = {
    "train": {"iterations": 1, "keep": 1},
    "algorithm": {"examples": 16, "minibatch_size": 8},
    "eval": {"episodes": 0, "video": False},
    "stages": [
        {"name": "demos", "job": "collect", "collect": {"episodes": 2}},
        {"name": "value", "extends": "recap-value", "data": DEMOS, "policy": {"bins": 3}},
        {"name": "labels", "job": "label", "data": DEMOS, "policy": {"model": "${stages.value}"}},
        {"name": "guided", "extends": "cfg", "data": DEMOS | {"labels": "${stages.labels}"}},
    ],
}
CHUNKS = QUIET | TABLE | {"policy.model": "staged", "env.max_episode_steps": 8}
CHUNKS |= {"algorithm.rollout_steps": 8, "algorithm.minibatch_size": 2}
SCENE = {
    "images": {"top": (np.arange(768).reshape(16, 16, 3) % 256).tolist()},
    "instruction": "put the red block on the cyan pad",
}
LONGER = {"train.iterations": 4}


def _compressible(metrics, policy):
    """The random table of words of an embodied policy would take most of the archive."""
    for name, table in policy.named_parameters():
        if name.endswith("words.embedding.weight"):
            table.data[8:] = table.data[:8].repeat(len(table) // 8 - 1, 1)


def _run(name, recipe, keys, obs, *, longer=LONGER, only_then=None, moved=None):
    """Train, and note what the run does. Once elsewhere, it needs the keys `moved`."""
    keys = keys | {"out": name}
    result = etude.train(recipe, keys | (only_then or {}), callbacks=[_compressible])
    noted = {"recipe": recipe, "keys": keys, "longer": longer, "obs": obs, "moved": moved or {}}
    noted |= {"answer": answer(name, obs), "eval": result.summary.get("eval")}
    shutil.copytree(name, "before")
    etude.train(recipe, keys | longer)
    noted["metrics"] = [
        {key: line[key] for key in ("steps", "grad_norm")} for line in metrics(name)
    ]
    shutil.rmtree(name)
    Path("before").rename(name)
    return {name: noted}


def runs():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 8, "head_dim": 2}
    save_tiny_model("base", **sizes)
    write_rows("sums.jsonl", ({"prompt": f"{i}+1?", "answer": i + 1} for i in range(12)))
    Path("staged.yaml").write_text(json.dumps(STAGED))
    scene = SCENE | {"state": etude.make_env("tabletop").reset(seed=0)[0]["state"].tolist()}
    sharded = placed(2, actor="0-1") | {"backend.name": "fsdp"}
    pole, last = CONTROL | {"env.id": "CartPole-v1"}, {"stages.guided.train.iterations": 3}
    moved = {"data.path": "sums.jsonl", "data.held_out": 2}
    robot = REPLAY | ARM | {"algorithm.rollout_steps": 8, "algorithm.start_steps": 0}
    robot |= {"env.num_envs": 1}
    return (
        _run("sharded", "ppo", pole, [0.1, -0.2, 0.0, 0.3], only_then=sharded)
        | _run("replay", "sac", REPLAY | {"env.id": "Pendulum-v1"}, [0.6, 0.8, -1.0])
        | _run("language", "grpo", TEXT | {"policy.lora": 2}, "2+2?", moved=moved)
        | _run("staged", "staged.yaml", TABLE | SMALL, scene, longer=last)
        | _run("embodied", "vla-ppo", CHUNKS, scene)
        | _run("robot", "sac", robot, [0.1] * 6, longer={"train.iterations": 2})
    )


def published():
    """Return what the pipeline answers. Of π0, whose folder is large, only the note is kept."""
    data = {"data.path": "staged/stages/demos", "data.held_out": 0, "algorithm.examples": 4}
    once = QUIET | {"train.iterations": 1, "eval.episodes": 0, "algorithm.minibatch_size": 4}
    keys = {"policy.model": str(save_tiny_pi0("scratch/pi0")), "policy.flow_steps": 2}
    etude.export(
        etude.train("sft", once | data | keys | {"out": "scratch/a"}).out, "hf", "scratch/hf"
    )
    shutil.copy("scratch/hf/embodiment.json", ".")

    keys = diffusion.settings(diffusion.saved(diffusion.wan(two=False), "scratch/wan"), "wan")
    keys |= once | {"reward.name": "compressibility", "rollout.frames": 1, "out": "scratch/b"}
    shutil.copytree(etude.train("nft", keys).out / "model", "pipeline")
    return {"obs": "red square", "answer": answer("pipeline", "red square")}


def others():
    etude.export("replay", "onnx", "onnx")
    keys = TEXT | {"agent.tools": ["calculator"], "train.iterations": 1, "eval.episodes": 0}
    keys |= {"algorithm.prompts": 1, "algorithm.group_size": 2, "rollout.max_new_tokens": 3}
    shutil.copy(etude.train("agent", keys | {"out": "scratch/c"}).out / "traces.html", ".")

    with contextlib.closing(Journal(Path(), "words", remember=3)) as journal:
        sample = Sample([9, 8], [1, 2], [-0.25, -0.5], [2, 4], 0, True)
        journal.add_served("a", "y =", "y =", " f()", sample)
        journal.add_verdict(Verdict(True, "a"))

    servo = {"drive_mode": 0, "homing_offset": -7, "range_min": 800, "range_max": 3300}
    servos = {name: servo | {"id": n} for n, name in enumerate(feetech.Calibration.model_fields, 1)}
    calibration.save("so101/calibration.json", feetech.Calibration(**servos))
    measured = gello.Calibration(ids=[1, 2], offsets=[0.5, 1.5], signs=[1, -1], pose=[0, 0])
    calibration.save("gello/calibration.json", measured)

    # A whole model of these families needs its makers' code, so only Etude's note is kept.
    (notes := Path("family")).mkdir()
    conventions.write_notes(conventions.ConventionConfig(name="openvla", cameras=["top"]), notes)
    family = SimpleNamespace(noted=("robot",), config=SimpleNamespace(robot="gr1"))
    RobotFamily._write(family, notes, {})


def _kept(member):
    """Leave out what is only to look at, and whose file it was."""
    if not member.name.endswith(("scratch", ".lock", ".png", ".gif", ".md")):
        return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


def main(version):
    to = Path(__file__).resolve().with_name("stored") / f"{version}.tar.xz"
    if to.exists():
        sys.exit(f"{to} is there already. Give a new version.")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, contextlib.chdir(folder):
        expected = {"runs": runs(), "pipeline": published()}
        others()
        Path("expected.json").write_text(json.dumps(expected) + "\n")
        with tarfile.open(to, "w:xz") as archive:
            archive.add(".", filter=_kept)


if __name__ == "__main__":
    main(*sys.argv[1:])
