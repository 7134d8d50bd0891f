import copy
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from support.envs import ODD_OBSERVATIONS, Counter, Spaces, Target
from support.runs import assert_same_run, rollouts, train, vector

import etude
from etude.envs.factory import EnvConfig, EnvFactory
from etude.envs.render import write_gif


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_every_autoreset_mode_gives_the_same_episodes(mode):
    env = Counter if mode is None else lambda: SyncVectorEnv([Counter] * 2, autoreset_mode=mode)
    source, _ = rollouts(vector(env), length=6)
    batches = [source.collect(0), source.collect(1)]
    logged = source.metrics()
    assert (logged["reward"], logged["episode_length"]) == (3, 3)
    for batch in batches:
        real = batch["weight"] > 0
        assert batch["obs"][real].max() == 2 and batch["reward"][real].min() == 1
        assert batch["final"]["obs"][batch["terminated"][batch["last"]]].unique().tolist() == [3]
    assert source.steps == sum(batch["weight"].sum() for batch in batches)
    assert source.steps == (18 if mode is AutoresetMode.NEXT_STEP else 24)


def test_a_vector_object_trains_and_evaluates():
    result = train({"eval.episodes": 5}, env=gym.make_vec("CartPole-v1", 3))
    assert result.summary["eval"]["episodes"] == 5
    assert "num_envs: 3" in Path("run/config.yaml").read_text()


def test_workers_give_different_streams_and_the_same_ones_as_one_process():
    def odd():
        return Spaces(copy.deepcopy(ODD_OBSERVATIONS), spaces.MultiBinary((2, 2)))

    batches = []
    for workers in (0, 2, 3):
        source, _ = rollouts(vector(odd, count=4, workers=workers), length=12)
        batches.append(source.collect(0))
        source.close()
        torch.testing.assert_close(batches[-1], batches[0], rtol=0, atol=0)
    assert len(batches[0]["obs"]["z"][::12].unique(dim=0)) == 4


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Hopper-v5"])
def test_the_number_of_workers_changes_no_weight(env_id):
    train({"env.id": env_id, "env.workers": 1, "out": "one"})
    train({"env.id": env_id, "env.workers": 3})
    assert_same_run("run", "one")


def test_a_class_from_a_script_without_a_main_guard_reaches_workers():
    Path("script.py").write_text(
        "import etude, gymnasium\n"
        "from support.envs import Target\n"
        "class Mine(Target): pass\n"
        "gymnasium.register('Mine-v0', Mine)\n"
        "keys = {'env.workers': 2, 'train.iterations': 1, 'eval.episodes': 0}\n"
        "keys |= {'algorithm.epochs': 1, 'log.progress': False}\n"
        "print(etude.train('ppo', keys, env=Mine).summary['steps'])\n"
        "print(etude.train('ppo', keys | {'env.id': 'Mine-v0'}).summary['steps'])\n"
    )
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.stdout.split()[-2:] == ["2048", "2048"], done.stderr


def test_a_registered_class_without_a_render_mode_is_told_that_it_does_not_draw(monkeypatch):
    monkeypatch.setitem(gym.registry, "Blind-v0", EnvSpec("Blind-v0", "support.envs:Counter"))
    why = write_gif(EnvFactory(EnvConfig(id="Blind-v0")), 0, np.zeros((1, 1)), Path("a.gif"))
    assert why.startswith("the environment does not draw")


def test_an_error_in_a_worker_keeps_its_traceback_and_leaves_no_process():
    envs = vector(lambda: Target("raise"), workers=2)
    pids = [worker._process.pid for worker in envs._stepper._workers]
    source, _ = rollouts(envs, length=5)
    with pytest.raises(RuntimeError, match=r"(?s)support/envs.py.*ZeroDivisionError: planted"):
        source.collect(0)
    source.close()
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_a_worker_that_dies_is_reported():
    with pytest.raises(etude.EtudeError, match="worker 0 died with status 9"):
        train({"env.workers": 1}, env=lambda: Target("die"))


@pytest.mark.parametrize("env", [Target, Target(), lambda: Target(), "support.envs:Target"])
def test_an_environment_may_be_a_class_an_object_a_function_or_a_name(env):
    assert train({"eval.episodes": 2}, env=env).summary["steps"] == 6 * 64


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: Spaces(spaces.Text(3), spaces.Discrete(2)), r"observation space Text.*Wrap"),
        (
            lambda: Spaces(spaces.Discrete(2), spaces.Dict(a=spaces.Discrete(2))),
            r"Dict.*ActionWrapper",
        ),
        (lambda: Target("shape"), r"has shape \(2,\), but its observation_space says \(1,\)"),
        (Spaces, "missing a required argument: 'observation_space'"),
        (lambda: 3, "gave int. Subclass gymnasium.Env"),
    ],
)
def test_an_environment_that_cannot_work_is_refused_and_nothing_is_left(env, message):
    with pytest.raises(etude.InputError, match=message):
        train(env=env)
    assert not os.listdir()


@pytest.mark.parametrize("limit", [2, 7])
def test_a_time_limit_takes_the_place_of_the_environments_own(limit):
    envs = vector(lambda: gym.wrappers.TimeLimit(Counter(99), 4), max_episode_steps=limit)
    source, _ = rollouts(envs, length=14)
    source.collect(0)
    assert source.metrics()["episode_length"] == limit


def test_an_object_whose_copies_would_lose_changes_gets_a_warning(capsys):
    vector(gym.make("Hopper-v5"))
    assert "pass a function that builds and changes it" in capsys.readouterr().err
