import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays, floating_dtypes, integer_dtypes
from support.runs import cli
from support.sims import assert_conforms, played, scenes

from etude import EtudeError, InputError
from etude.envs import homes
from etude.envs.base import EpisodeSeeds
from etude.envs.factory import EnvConfig, EnvFactory
from etude.sims import catalog, graphics, guest
from etude.sims.base import Package, SimError
from etude.sims.wire import Wire

ACTIONS = np.random.default_rng(0).uniform(-0.9, 1, (5, 2))


@given(arrays(floating_dtypes() | integer_dtypes(), array_shapes(min_side=0, max_side=4)))
def test_arrays_cross_unchanged(array):
    one, other = socket.socketpair()
    with one, other, open("memory", "w+b") as file:
        for memory in (None, file.fileno()):
            message = {"a": [array[::-1], "é", np.float32(2)], "b": array > 0}
            Wire(one, memory).send(message)
            np.testing.assert_equal(got := Wire(other, memory).receive(), message)
            assert got["a"][0].dtype == array.dtype and got["a"][0].flags.writeable


@contextlib.contextmanager
def listening(folder, python=sys.executable, **variables):
    command, variables = [python, folder, "--listen", "127.0.0.1:0"], os.environ | variables
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.kill()


def episode(python=None, **keys):
    with scenes("pusht/a", python=python, keys=keys, cameras="side") as opened:
        return played(opened, 5, ACTIONS)


def test_shared_memory_and_a_socket_give_what_this_process_does(toy, monkeypatch):
    np.testing.assert_equal(episode(sys.executable), episode())
    with listening(toy, ETUDE_SIM_TOKEN="secret") as url:
        with pytest.raises(InputError, match="its own token"):
            episode(url=url)
        monkeypatch.setenv(guest.TOKEN_VARIABLE, "secret")
        np.testing.assert_equal(episode(url=url), episode())
    with pytest.raises(InputError, match="--listen"):
        episode(url=url)
    monkeypatch.delenv(guest.TOKEN_VARIABLE)
    with pytest.raises(SystemExit, match="Put a token"):
        guest.listen("0.0.0.0:0")


def test_a_server_without_a_token_imports_no_module_that_a_client_names(toy):
    with listening(toy) as url, pytest.raises(InputError, match="know its token"):
        scenes("maniskill/mine:Task-v0", keys={"url": url}).__enter__()


@pytest.mark.sims
def test_python_38_with_numpy_alone_is_enough(toy):
    subprocess.run([os.environ.get("PYTHON38", "python3.8"), "-m", "venv", "old"], check=True)
    subprocess.run(["old/bin/pip", "install", "--quiet", "numpy"], check=True)
    np.testing.assert_allclose(episode("old/bin/python")["state"], episode()["state"])
    assert_conforms("pusht/a", "old/bin/python", cameras="side")
    everything = "from sims import catalog; list(map(catalog.adapter, catalog.ADAPTERS))"
    subprocess.run(
        [Path("old/bin/python").absolute(), "-c", everything], cwd=toy.parent, check=True
    )


@pytest.mark.parametrize("fault", ["dies", "raises"])
def test_a_crash_truncates_the_episodes_of_its_process_and_no_others(toy, capfd, fault):
    config = EnvConfig(id="pusht/a", python=sys.executable, workers=2, kwargs={"fault": fault})
    with contextlib.closing(EnvFactory(config).vector(4, EpisodeSeeds(0, "train"))) as envs:
        envs.reset()
        actions = np.full((4, 2), 0.5, np.float32)
        before = envs.step(actions)[0].copy()
        actions[3, 0] = -1
        obs, reward, terminated, truncated, info = envs.step(actions)
        assert (truncated.tolist(), reward.tolist()) == ([0, 0, 1, 1], [0.5, 0.5, 0, 0])
        np.testing.assert_equal(list(info["final_obs"][2:]), list(before[2:]))
        assert obs[:, 1] == pytest.approx([0.1, 0.1, 0, 0]) and not terminated.any()
        assert envs.step(abs(actions))[0][:, 1] == pytest.approx([0.15, 0.15, 0.05, 0.1])
        assert capfd.readouterr().err.count("episodes are truncated") == 1
        with pytest.raises(EtudeError, match=r"(?s)keeps crashing.*(status 9|IndexError)"):
            for _ in range(3):
                envs.step(actions)


def test_a_simulator_that_fills_its_process_gets_one_for_each_slot(toy, monkeypatch):
    monkeypatch.setattr(catalog.adapter("pusht"), "alone", True)
    monkeypatch.setattr(catalog.adapter("pusht"), "slots", 1)
    with scenes("pusht/a", 2) as opened:
        assert len({each._process.pid for each in opened.simulator._guests}) == 2


def test_a_silent_simulator_counts_as_crashed(toy, capfd):
    with scenes("pusht/a", python=sys.executable, fault="hangs") as opened:
        opened.simulator._guests[0]._wire.connection.settimeout(0.5)
        assert played(opened, 1, ACTIONS[:1])["reward"] == 0
    assert "no answer in env.timeout" in capfd.readouterr().err


def test_a_crash_between_two_chunks_ends_the_next(toy):
    rows = np.arange(2)
    with scenes("pusht/a", 2, sys.executable, cameras="side") as opened:
        first = opened.start(rows, rows + 1, rows * 0)["obs"]
        opened.simulator._guests[0]._process.kill()
        opened.start(rows[:1], rows[:1] + 2, rows[:1])
        report = opened.run(rows, np.ones((2, 3, 2), np.float32))
    assert (report["truncated"].tolist(), report["mask"].sum(1).tolist()) == ([0, 1], [3, 1])
    np.testing.assert_equal(report["obs"]["images"]["side"][1], first["images"]["side"][1])


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("env.id=pusht/a env.python=/no/python", "Give the path of a Python"),
        ("env.id=pusht/a env.url=nowhere", "--listen"),
        (f"env.id=pusht/d env.python={sys.executable}", "Choose from: 'a', 'b', 'c'"),
        ("env.id=pusht/a env.kwargs.camera=side", "Did you mean 'cameras'"),
        ("env.id=pusht/a env.engine=envpool", "does not run in envpool. Set env.engine=auto"),
        ("env.id=metaworld/reach-v3 env.engine=gymnasium", "does not run in gymnasium"),
        ("env.id=pusht/a,b,a", "twice"),
        ("env.id=pusht/a env.kwargs.cameras=3", "no '3'"),
        ("env.id=franka_sim/Pick", "Did you mean 'franka-sim/Pick'"),
        ("env.id=franka-sim/PandaPickCube env.kwargs.effects=maybe", "neither true nor false"),
        ("env.id=pusht/a,b,c", "multiple of 3"),
        ("env.id=CartPole-v1 env.python=python3", "Leave it unset"),
        ("env.id=CartPole-v1 eval.states=official", "no official initial states"),
        ("env.id=pusht/a eval.states=official eval.episodes=4", "would repeat some of the 3"),
    ],
)
def test_bad_input_is_named(toy, capsys, keys, words):
    assert cli("train", "ppo", *keys.split(), "out=run") == 2
    assert words in capsys.readouterr().err and not Path("run").exists()


def test_doctor_builds_an_environment_that_is_then_found(toy, monkeypatch, capsys):
    monkeypatch.setenv(homes.FOLDER_VARIABLE, "homes")
    adapter, ran = catalog.adapter("pusht"), []
    monkeypatch.setattr(adapter, "package", Package("not_there", ["one==1"], (8, 99), ["two==2"]))
    with pytest.raises(SimError, match=r"needs 'not_there'.*`etude doctor --install pusht`"):
        adapter.need()

    def run(command, **_):
        ran.append(command[2:])
        (python := homes.home("pusht") / "bin/python").parent.mkdir(parents=True, exist_ok=True)
        python.write_text(f'#!/bin/sh\ntouch used\nexec {sys.executable} "$@"')
        python.chmod(0o755)

    monkeypatch.setattr(homes.subprocess, "run", run)
    assert [cli("doctor", "--install", name) for name in ("pusht", "pusht", "pushy")] == [0, 0, 2]
    assert [each[-1] for each in ran] == [str(homes.home("pusht")), "one==1", "two==2"]
    assert "Did you mean 'pusht'" in capsys.readouterr().err and "--no-deps" in ran[2]
    assert len(episode()["reward"]) == 5 and Path("used").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems always have a window.")
@pytest.mark.parametrize(("there", "kind"), [("EGL OSMesa", "egl"), ("OSMesa", "osmesa"), ("", "")])
def test_what_draws_without_a_screen(monkeypatch, there, kind):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(graphics, "_files", lambda *_: ["driver.json"])
    monkeypatch.setattr(graphics, "_loads", lambda name, *_: name[3:].split(".")[0] in there)
    assert graphics.use_opengl(needed=False) == kind == os.environ.get("MUJOCO_GL", "")
    if not kind:
        with pytest.raises(SimError, match="apt install libegl1"):
            graphics.use_opengl()
