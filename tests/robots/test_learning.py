"""Recording, learning and evaluating on a robot."""

import os
import shutil
import signal
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors import safe_open
from safetensors.torch import load_file
from support.cluster import until
from support.robots import CAMERA, GOAL, QUICK, turned_left
from support.runs import cli, metrics, spawn, words
from support.vla_models import save_tiny_pi0

import etude
from etude import InputError
from etude.algorithms.sac import SAC
from etude.core.errors import DamagedError
from etude.core.recipe import to_yaml
from etude.data.lerobot import Dataset
from etude.data.replay import Replay
from etude.data.spool import Spool
from etude.robots.arms.mujoco import MujocoArm
from etude.serve.policy.server import serving
from etude.sources.robot import live
from etude.sources.robot.performing import Lookahead

ROBOT = {"env.id": "robot", "env.robot": QUICK, "env.max_episode_steps": 40, "eval.episodes": 0}
SEEING = ROBOT | {"env.robot.cameras.top": CAMERA}
SMALL = {
    "algorithm.rollout_steps": 40,
    "algorithm.cycle_steps": 20,
    "algorithm.start_steps": 0,
    "algorithm.updates_per_step": 0.1,
    "algorithm.minibatch_size": 16,
    "algorithm.critic_hidden": [8],
    "algorithm.buffer_size": 5000,
    "out": "run",
}
SAC_KEYS = ROBOT | SMALL | {"env.robot.control": "joint_steps", "policy.hidden": [8]}


def episodes(run="run", robot=0):
    paths = sorted(Path(run, f"robot-episodes/{robot}").glob("*.safetensors"))
    return [read(path) for path in paths]


def read(path):
    with safe_open(path, "numpy") as file:
        kind = file.metadata()["kind"]
    return Spool(path.parents[2], int(path.parent.name), kind).read(int(path.stem))


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """Demonstrations in degrees, and a flow that was fine-tuned on them without a robot."""
    folder = tmp_path_factory.mktemp("taught")
    units = {"env.robot.units": ["deg"] * 5 + ["0..100"], "collect.episodes": 3}
    etude.collect("collect", SEEING | units | {"out": folder / "demos"})
    keys = {
        "data.path": folder / "demos",
        "data.held_out": 0,
        "train.epochs": 1,
        "eval.episodes": 0,
    }
    keys |= {"policy.head": "flow", "policy.chunk": 4, "policy.flow_steps": 2, "policy.hidden": [8]}
    etude.train("sft", keys | {"out": folder / "sft"})
    return folder


def test_what_the_operator_did_is_recorded_in_the_units_asked_for(taught):
    data = Dataset(taught / "demos")
    table = data.table(0, ["action", "observation.state", "intervention", "next.success"])
    assert table["intervention"].all() and table["next.success"].ravel().tolist()[-2:] == [0, 1]
    np.testing.assert_allclose(
        table["action"][:-1, :5], table["observation.state"][1:, :5], 0, 1e-4
    )
    tip = MujocoArm.chain.tip(np.radians(table["action"][-1, :5]))[:3, 3]
    assert np.linalg.norm(tip - GOAL) <= 0.02
    assert data.embodiment.action_units[-2:] == ["deg", "0..100"] and data.embodiment.fps == 200


def test_a_model_is_evaluated_in_its_own_units_and_unknown_ones_move_nothing(taught, capfd):
    Path("robot.yaml").write_text(to_yaml({"env": {"id": "robot", "robot": QUICK}}))
    keys = {"env.robot.cameras.top": CAMERA, "env.max_episode_steps": 6, "eval.episodes": 2}
    dry = keys | {"env.robot.dry_run": True}
    assert (
        cli("eval", taught / "sft", "--recipe", "robot.yaml", "--video", "a.gif", *words(dry)) == 0
    )
    out, err = capfd.readouterr()
    assert "over 2 episodes" in out and err.count("Would send") == 12 and Path("a.gif").exists()

    shutil.copytree(taught / "demos", "lerobot")
    Path("lerobot/meta/etude.json").unlink()
    tiny = {"data.path": "lerobot", "train.epochs": 1, "eval.episodes": 0, "policy.hidden": [8]}
    etude.train("sft", tiny | {"out": "unknown"})
    with pytest.raises(InputError, match=r"does not move, as the policy .* in which units"):
        etude.evaluate("unknown", keys, recipe="robot.yaml")


def test_an_episode_that_is_cut_short_is_not_recorded(capfd):
    keys = SEEING | {"env.robot.watchdog": 0.5, "collect.episodes": 1, "out": "demos"}
    keys |= {"env.max_episode_steps": 130, "teleop.name": "support.robots:Freezing"}
    summary = etude.collect("collect", keys).summary
    assert (summary["episodes"], summary["attempts"]) == (1, 2)
    assert "cut short, and is left out" in capfd.readouterr().err


def test_checking_reads_the_sensors():
    found = {f.name: f for f in etude.check("sac", SEEING | {"env.robot.operator": "person"})}
    assert "its tip at 0.260 0.000 0.250" in found["robot 0, arm"].message
    assert found["robot 0, top"].status == "ok"


def test_corrections_are_learned_and_never_played_twice(taught):
    keys = SEEING | {"policy.model": taught / "sft", "env.robot.rate": 200, "out": "run"}
    keys |= {"env.max_episode_steps": 130, "env.robot.task.goal": {"arm": [0, 0.2, 0.1]}}
    keys |= {"algorithm.examples": 64, "algorithm.rollout_steps": 1, "train.iterations": 1}
    etude.train("hg-dagger", keys)
    (episode,), (line,) = episodes(), metrics()
    assert line["labels"] == episode["turns"]["intervention"].sum() > 0
    assert not episode["turns"]["intervention"][0]
    for name in ("checkpoints", "model"):  # as if it had crashed while it learned
        shutil.rmtree(f"run/{name}")
    person = {"env.robot.operator": "person", "env.robot.arms.arm.teleop.driver": "keyboard"}
    etude.train("hg-dagger", keys | person)  # who would have to approve
    assert metrics()[0]["labels"] == line["labels"]
    longer = {"train.iterations": 2, "train.max_time": "1s"}
    assert not etude.train("hg-dagger", keys | person | longer).finished
    with pytest.raises(InputError, match="Give your own robot with --recipe"):
        etude.evaluate("run")


def test_the_robot_plays_on_while_the_learner_is_busy_and_takes_its_weights():
    batches = []

    class Watched(SAC):
        def prepare(self, batch, ctx):
            batches.append(batch)
            return batch

    def dawdle(line, policy):
        count = len(episodes())
        until(lambda: len(episodes()) > count)
        return (
            any(
                e["turns"]["version"].max() > 0 and e["steps"]["intervened"].any()
                for e in episodes()
            )
            and batches[-1]["recorded"].any().item()
        )

    keys = SAC_KEYS | SEEING | {"env.cameras.top": None, "train.steps": 10**4, "eval.episodes": 1}
    keys |= {"env.max_episode_steps": 120, "env.robot.task.goal": {"arm": [0, -0.2, 0.1]}}
    keys |= {"env.robot.arms.arm.limits": {"speed": 2}}
    result = etude.train("sac", keys, algorithm=Watched, reward=turned_left, callbacks=[dawdle])
    assert result.summary["eval"]["episodes"] == 1
    assert etude.load("run").predict(episodes()[0]["obs"][0]).shape == (6,)
    with serving("run", {"serve.port": 0}) as url:
        served = keys | {"env.cameras": {}, "env.max_episode_steps": 2}
        served = {key: value for key, value in served.items() if key.startswith(("env.", "eval."))}
        assert etude.evaluate(url, served)["episodes"] == 1
    for episode in episodes():
        turns, joints = episode["turns"], episode["obs"][:, :5]
        np.testing.assert_allclose(np.diff(joints, axis=0), turns["action"][:, :5], atol=1e-6)
        assert np.abs(turns["action"][:, :5]).max() <= 0.01 + 1e-6  # the policy may ask for 0.02
        assert (turns["reward"] == (joints[1:, 0] > 0.05)).all()
        assert (turns["terminated"] == turns["reward"]).all()
    corrected = np.concatenate([e["turns"]["action"][e["steps"]["intervened"]] for e in episodes()])
    drawn = batches[-1]["action"][batches[-1]["recorded"]].numpy()
    assert len(drawn) == 16 and (drawn[:, None] == corrected).all(2).any(1).all()


@pytest.mark.extras
def test_every_finished_episode_outlasts_a_crash():
    keys = SAC_KEYS | {"train.steps": 10**4, "train.checkpoint_every": 3}
    with spawn("train", "sac", *words(keys)) as trainer:
        until(lambda: len(metrics()) > 3)
        others = psutil.Process(trainer.pid).children()
        trainer.kill()
        trainer.communicate()
    assert len(others) == 2
    until(lambda: not any(p.is_running() and p.status() != "zombie" for p in others))
    before = [len(episode["turns"]["reward"]) for episode in episodes()]
    with spawn("train", "sac", *words(keys | {"env.robot.operator": "person"})) as trainer:
        while "Press y to approve" not in trainer.stdout.readline():
            assert trainer.poll() is None
        until(lambda: metrics()[-1]["steps"] == sum(before))
        trainer.send_signal(signal.SIGTERM)
        assert "saved after" in trainer.communicate()[0] and trainer.returncode == 143
    assert metrics()[-1]["buffer"] == sum(before) + len(before) and len(episodes()) == len(before)


@pytest.mark.extras
def test_robots_drop_out_and_come_back(capfd):
    Path("robot.yaml").write_text(to_yaml({"env": {"robot": QUICK | {"control": "joint_steps"}}}))

    def serve(port):
        process = spawn("robot", "serve", "robot.yaml", "--listen", f"127.0.0.1:{port}")
        return process, process.stdout.readline().split()[-1]

    def plays_on(robot):
        count = len(episodes(robot=robot))
        while len(episodes(robot=robot)) < count + 2:
            yield False

    def story():
        yield from plays_on(1)
        servers[0].kill()
        servers[0].wait()
        yield from plays_on(0)
        servers.append(serve(url.split(":")[1])[0])
        yield from plays_on(1)
        pilot = next(p for p in psutil.Process().children() if "etude.envs.workers" in p.cmdline())
        pilot.kill()
        yield from plays_on(0)
        yield from plays_on(1)
        yield True

    first, url = serve(0)
    servers, told = [first], story()
    try:
        keys = SAC_KEYS | {"env.robot.fleet": [{}, {"url": url}], "train.steps": 10**5}
        etude.train("sac", keys, callbacks=[lambda *_: next(told)])
    finally:
        for server in servers:
            server.terminate()
            server.communicate()
    said = capfd.readouterr().err
    assert said.count("Robot 1 has dropped out") == 1 and "is started again" in said
    assert servers[1].returncode == 0


def test_a_pilot_that_dies_during_a_call_is_started_again(monkeypatch, capsys):
    class Doomed:
        """Seems alive until it is asked something."""

        def __init__(self, build):
            self.asked = False

        def send(self, *_):
            self.asked = True

        def receive(self):
            if self.asked:
                raise live.Died

        def is_alive(self):
            return not self.asked

        def close(self):
            pass

    monkeypatch.setattr(live, "Worker", Doomed)
    crew = live._Crew("Robot 0", None, None)
    for _ in range(4):
        crew.tend(0, bytes, alone=True)
    assert capsys.readouterr().err.count("is started again") == 3
    with pytest.raises(Exception, match="keeps dying"):
        crew.tend(0, bytes, alone=True)


@pytest.mark.extras
@pytest.mark.parametrize("recipe", ["dsrl", "rlt"])
def test_a_frozen_policy_is_steered(taught, recipe):
    keys = {"policy.model": taught / "sft", "steering.hidden": [8]}
    if recipe == "rlt":
        token = {"algorithm.name": "rl-token", "data.path": taught / "demos", "data.held_out": 0}
        token |= {"steering.token_width": 8, "train.epochs": 1, "eval.episodes": 0, "out": "token"}
        keys["policy.model"] = etude.train("sft", keys | token).out
    keys |= SEEING | SMALL | {"algorithm.name": recipe, "train.steps": 300}
    keys |= {"env.max_episode_steps": 130, "env.robot.task.goal": {"arm": [0, 0.2, 0.1]}}
    etude.train("dsrl", keys)
    turns, steps = (episodes()[0][part] for part in ("turns", "steps"))
    assert turns["length"].max() == 4 and steps["intervened"].any() and "loss" in metrics()[-1]
    starts = turns["length"].cumsum() - turns["length"]
    if recipe == "dsrl":
        assert (turns["usable"] != np.logical_or.reduceat(steps["intervened"], starts)).all()
    else:
        np.testing.assert_allclose(turns["action"][:, 0], steps["executed"][starts], atol=1e-4)
    assert sum(len(each["steps"]["reward"]) for each in episodes()[:-2]) < 300  # it then rests
    assert "actor.network.actor.0.weight" in load_file("run/model/model.safetensors")


def test_turns_that_cannot_be_learned_part_an_episode():
    replay, turns = Replay(np.zeros(1, np.float32), np.zeros(1, np.float32), 100), np.arange(5.0)
    columns = {
        "action": turns[:, None],
        "reward": turns,
        "terminated": turns == 4,
        "length": [2] * 5,
    }
    episode = {
        "obs": np.arange(6.0)[:, None],
        "turns": {k: np.array(v) for k, v in columns.items()},
    }
    live._add(replay, episode, turns != 2)
    drawn = replay.sample(np.arange(200) * 7919, 0.5, n_step=3)
    found = {
        tuple(row)
        for row in np.c_[
            drawn["obs"], drawn["reward"], drawn["discount"], drawn["next_obs"]
        ].tolist()
    }
    assert found == {(0, 0.25, 0.0625, 2), (1, 1, 0.25, 2), (3, 4, 0, 5), (4, 4, 0, 5)}


def test_a_spool_refuses_what_is_damaged_or_of_another_run():
    episode = {"obs": {"images": {}, "state": np.arange(6).reshape(2, 3).T}, "done": np.True_}
    (spool := Spool(Path("run"), 0, "kind")).write(3, episode)
    np.testing.assert_equal(spool.read(3), episode)
    with pytest.raises(InputError, match="--fresh"):
        Spool(Path("run"), 0, "other").read(3)
    os.truncate(next(spool.folder.iterdir()), 20)
    with pytest.raises(DamagedError, match="Move it away"):
        spool.read(3)


def test_the_next_chunk_comes_while_this_one_executes():
    """A chunk holds the times for which it is meant, and takes two periods and a half."""
    may_answer, asked = threading.Semaphore(1), []

    def predict(now):
        asked.append(now)
        time.sleep(0.025)
        assert may_answer.acquire(timeout=10)
        return np.arange(now, now + 8)[:, None]

    policy = Lookahead(predict, 0.01)
    assert [policy(now)[0] for now in range(7)] == list(range(7))  # without waiting for it
    assert until(lambda: asked[1:]) == [4]
    may_answer.release(9)
    assert [policy(now)[0] for now in range(7, 14)] == list(range(7, 14))
    policy.forget()
    assert policy(100) == 100
    policy.close()


@pytest.mark.extras
def test_a_served_policy_drives_the_robot(taught, capfd):
    keys = SEEING | {"env.robot.dry_run": True, "env.max_episode_steps": 2, "eval.episodes": 1}
    keys |= {"env.robot.cameras.spare": CAMERA}
    with spawn("serve", taught / "sft", "serve.port=0") as server:
        try:
            url = next(word for word in server.stdout.readline().split() if word.startswith("ws:"))
            assert etude.evaluate(url, keys)["episodes"] == 1
            with pytest.raises(InputError, match="a rate of 100"):
                etude.evaluate(url, keys | {"env.robot.rate": 100})
        finally:
            server.terminate()
    assert capfd.readouterr().err.count("Would send") == 2


@pytest.mark.extras
@pytest.mark.long
def test_pi05_is_fine_tuned_and_steered_on_the_mujoco_arm():
    keys = {
        "env.max_episode_steps": 30,
        "env.robot.watchdog": 20,
        "eval.episodes": 0,
        "stages.demos.collect.episodes": 2,
        "stages.sft.policy": {"model": str(save_tiny_pi0(Path("tiny"), "pi05", 6)), "chunk": 4},
        "stages.sft.data.held_out": 0,
        "stages.sft.train.epochs": 1,
        "stages.rl.algorithm": {"start_steps": 0, "rollout_steps": 16, "minibatch_size": 8},
        "stages.rl.train.steps": 50,
        "stages.rl.eval.episodes": 1,
        "out": "run",
    }
    assert etude.train("pi05-rehearsal", keys).summary["eval"]["episodes"] == 1
    assert etude.load("run").embodiment.action_units[0] == "deg" and "loss" in metrics()[-1]
