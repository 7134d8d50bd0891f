import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from support.embodied import POINT, Point, collect, train
from support.runs import spawn, words

import etude
from etude.data.lerobot import Dataset


def episodes(folder="data"):
    data = Dataset(folder)
    return [
        data.table(e, data.columns) | data.images(e, 0, n, ["front"])
        for e, n in data.lengths.items()
    ]


def test_the_expert_is_recorded_frame_for_frame():
    assert collect().summary["successes"] == 12
    env, data = Point(), Dataset("data")
    for number, episode in enumerate(episodes()):
        env.reset(options={"task": env.tasks[number % 2]})
        env.x = float(episode["observation.state"][0, 0])
        for frame, action in enumerate(episode["action"]):
            assert np.array_equal(episode["front"][frame], env.observe()["images"]["front"])
            assert data.instructions(number)[frame] == env.observe()["instruction"]
            np.testing.assert_allclose(action, env.expert(), atol=1e-6)
            assert episode["next.success"][frame] == env.step(action)[4]["success"]
        assert episode["next.done"][-1] and not episode["intervention"].any()


def test_a_policy_is_recorded_with_its_failures_or_with_corrections():
    train("vla-ppo", {"train.iterations": 1})
    alone = collect({"policy.model": "run"}).summary
    assert alone["successes"] == sum(e["next.success"].any() for e in episodes()) < 12
    kept = collect({"policy.model": "run", "collect.keep": "successes", "out": "kept"}).summary
    assert kept["successes"] == kept["episodes"] == 12 < kept["attempts"]
    helped = collect(
        {
            "policy.model": "run",
            "collect.by": "teleop",
            "teleop.hold": 1,
            "teleop.tolerance": 0.7,
            "out": "helped",
        }
    )
    flags, actions = (
        np.concatenate([e[k] for e in episodes("helped")]) for k in ("intervention", "action")
    )
    assert 0 < flags.mean() < 1 and helped.summary["successes"] > alone["successes"]
    assert np.array_equal(flags > 0, np.abs(actions[:, 0]) == np.float32(0.8))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_collection_keeps_its_episodes_and_goes_on(number):
    process = spawn("collect", "collect", *words(POINT), "collect.episodes=100000", "out=data")
    while len(list(Path("data/data").rglob("*.parquet"))) < 4:
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.01)
    process.send_signal(number)
    assert "Traceback" not in process.communicate()[0] and process.returncode
    count = len(episodes())
    assert count >= 3
    for out in ("data", "unbroken"):
        collect({"collect.episodes": count + 2, "out": out})
    torch.testing.assert_close(episodes(), episodes("unbroken"), rtol=0, atol=0)


def test_other_episodes_are_not_mixed_in_unasked():
    collect({"collect.episodes": 2})
    with pytest.raises(etude.InputError, match="seed was 0 and is now 1"):
        collect({"seed": 1})
    assert collect({"seed": 1}, fresh=True).summary["episodes"] == 12
    assert len(episodes("data.old-1")) == 2


class Nudge:
    def reset(self):
        pass

    def __call__(self, obs, proposed, expert):
        return expert / 2


def test_ones_own_teleoperator_is_used_without_being_asked_for():
    collect({"teleop.name": f"{__name__}:Nudge", "collect.episodes": 1})
    assert episodes()[0]["intervention"].all()


def test_a_users_recipe_is_not_overwritten():
    Path("config.yaml").write_text("mine")
    with pytest.raises(etude.InputError, match="would be lost"):
        collect({"out": "."})
    assert Path("config.yaml").read_text() == "mine"


def test_a_task_that_never_succeeds_is_named():
    with pytest.raises(etude.EtudeError, match="episodes of 'left' in a row"):
        collect({"env.max_episode_steps": 1, "collect.keep": "successes"})
