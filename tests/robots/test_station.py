"""A robot's process, seen from the far side of the real SDK's wire."""

import contextlib
import json
import os
import pty
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.cluster import until
from support.fake_servos import FakeGello, FakeSO101
from support.robots import CAMERA, IDEAL, QUICK, Cable, station

from etude import InputError, NonFiniteError
from etude.robots.client import Lost, Robot

WATCHDOG, FAR = 0.8, np.array([1.5, 0, 0, 0, 0, 0])
TRAINER = """
import json, sys
from etude.robots.client import Hosted, Robot
hosted = Hosted(json.loads(sys.argv[1]), "Robot", "127.0.0.1", terminal=True)
print(hosted.process.pid, flush=True)
robot = Robot(hosted.address, "one")
robot.reset(0, 10**6, "watches")
while not robot.step([1.5, 0, 0, 0, 0, 0]).done:
    pass
"""


@pytest.fixture
def fake():
    """It is so slow that each goal is far ahead of it, until it is told to hold."""
    with FakeSO101(speed=20) as found:
        arm = {
            "driver": "so101",
            "port": found.port,
            "calibration": found.write_calibration("c.json"),
        }
        found.keys = {
            "arms": {"arm": arm},
            "cameras": {"top": CAMERA},
            "rate": 20,
            "watchdog": WATCHDOG,
        }
        yield found


def meanwhile(function, *arguments):
    return ThreadPoolExecutor(1).submit(function, *arguments)


def begun(robot, operator, role="watches"):
    resetting = meanwhile(robot.reset, 0, 10**6, role)
    operator.approves()
    return resetting.result(60)


def is_pulling(fake):
    return fake.goals[0] - fake.positions[0] > 50


def under_way(robot, fake):
    while not is_pulling(fake):
        assert not robot.step(FAR).done


def assert_holds_in_time(fake, since):
    until(lambda: not is_pulling(fake), 10)
    time.sleep(0.15)
    when, goals = fake.writes[-1]
    assert when - since < WATCHDOG
    assert abs(goals[0] - fake.positions[0]) <= 2 and all(fake.torque)


def test_nothing_moves_without_approval_and_a_stop_latches(fake):
    with station(fake.keys) as (_, robot, operator):
        operator.presses("y")  # before anything is asked
        assert robot.look()["arms"]["arm"]["inside"]
        resetting = meanwhile(robot.reset, 0, 100, "watches")
        operator.awaits("Press y to approve")
        operator.presses("\nstf")
        time.sleep(0.2)
        assert not (fake.log or any(fake.torque) or resetting.done())
        operator.presses("y")
        assert resetting.result(60)["images"]["top"].shape == (16, 16, 3)
        under_way(robot, fake)
        operator.presses(" ")
        assert_holds_in_time(fake, time.monotonic())
        count, step = len(fake.writes), robot.step(FAR)
        assert step.truncated and "stop key" in step.cut
        resetting = meanwhile(robot.reset, 0, 100, "watches")
        time.sleep(0.3)
        assert len(fake.writes) == count and not resetting.done()
        operator.approves("Press y to go on")
        resetting.result(60)
        under_way(robot, fake)
        operator.line.close()
        assert_holds_in_time(fake, time.monotonic())
        assert "terminal has gone" in robot.step(FAR).cut


def test_the_arm_holds_when_the_policy_a_camera_or_the_network_stalls(fake):
    with station(fake.keys) as (hosted, robot, operator):
        begun(robot, operator)
        under_way(robot, fake)
        assert_holds_in_time(fake, time.monotonic())
        count, step = len(fake.writes), robot.step(FAR)
        assert step.late and not step.done and len(fake.writes) == count
        assert step.executed[0] == pytest.approx(step.obs["state"][0], abs=0.005)

        under_way(robot, fake)
        Path("frozen").touch()
        since = time.monotonic()
        steps = [robot.step(FAR)]
        while not steps[-1].cut:
            steps.append(robot.step(FAR))
        assert "camera 'top' is silent" in steps[-1].cut
        frozen = sum(
            (step.obs["images"]["top"] == steps[-1].obs["images"]["top"]).all()
            for step in steps[:-1]
        )
        assert steps[-1].spoilt in (frozen - 1, frozen) and frozen > 1
        assert_holds_in_time(fake, since)
        Path("frozen").unlink()

        cable = Cable(hosted.address.port)
        with contextlib.closing(Robot(replace(hosted.address, port=cable.port), "one")) as far:
            far.reset(0, 100, "watches")
            under_way(far, fake)
            with pytest.raises(InputError, match="Another run is using"):
                robot.reset(0, 100, "watches")
            under_way(far, fake)
            cable.cut, since = True, time.monotonic()
            stepping = meanwhile(far.step, FAR)
            assert_holds_in_time(fake, since)
            robot.reset(0, 100, "watches")
            under_way(robot, fake)
            with pytest.raises(NonFiniteError, match="Nothing was sent"):
                robot.step(FAR * np.nan)
            assert_holds_in_time(fake, time.monotonic())
            assert isinstance(stepping.exception(60), Lost)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGINT, signal.SIGTSTP])
def test_the_arm_holds_whatever_becomes_of_the_trainer(fake, number):
    keys, theirs = pty.openpty()
    os.write(keys, b"y\n")  # typed before it has started
    pipes = {"stdin": theirs, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", TRAINER, json.dumps(fake.keys)]
    with subprocess.Popen(command, start_new_session=True, **pipes) as trainer:
        try:
            robot = psutil.Process(int(trainer.stdout.readline()))
            assert "Press y" in trainer.stderr.readline() and not fake.log
            os.write(keys, b"y")
            until(lambda: is_pulling(fake))
            (os.kill if number in (signal.SIGKILL, signal.SIGSTOP) else os.killpg)(
                trainer.pid, number
            )
            assert_holds_in_time(fake, time.monotonic())
        finally:
            trainer.kill()
    until(lambda: not robot.is_running() or robot.status() == psutil.STATUS_ZOMBIE)
    assert all(fake.torque)
    os.close(keys), os.close(theirs)


def test_a_fault_stops_the_robot_until_the_operator_has_it_reconnect(fake):
    with station(fake.keys) as (_, robot, operator):
        begun(robot, operator)
        fake.absent.add(3)
        assert "SO101" in robot.step(FAR).cut
        resetting = meanwhile(robot.reset, 0, 100, "watches")
        operator.approves("Press y to go on")  # too soon
        operator.awaits("Press y to go on")
        assert not resetting.done()
        fake.absent.clear()
        operator.presses("y")
        resetting.result(60)
        under_way(robot, fake)


@pytest.mark.extras
def test_a_connection_that_is_lost_on_the_way_home_frees_the_robot():
    slow = {"joint_speed": 0.01, "watchdog": 0.5, "task": {"spread": 1}}
    with station(QUICK | slow) as (hosted, robot, operator):
        cable = Cable(hosted.address.port)
        resetting = meanwhile(
            Robot(replace(hosted.address, port=cable.port), "one").reset, 0, 9, "watches"
        )
        time.sleep(0.3)
        cable.cut = True
        operator.awaits("The run is silent")
        assert isinstance(resetting.exception(60), Lost)
        time.sleep(1)
        assert robot.look()["arms"]["arm"]["joints"][:5].any()


def test_a_dry_run_sends_nothing(fake):
    with station(fake.keys | {"dry_run": True}) as (_, robot, operator):
        robot.reset(0, 100, "watches")
        robot.step(FAR)
        operator.awaits("Would send arm: +0.0750")
    assert not fake.log


def test_the_keyboard_takes_over_and_keys_end_episodes():
    arm = IDEAL | {"teleop": {"driver": "keyboard"}}
    keys = {"arms": {"arm": arm}, "control": "tip_steps", "watchdog": 10, "task": {"reset": "both"}}
    with station(keys) as (hosted, robot, operator):
        resetting = meanwhile(robot.reset, 0, 10**6, "assists")
        operator.approves()
        operator.awaits("press Enter")
        operator.presses("\n")
        resetting.result(60)
        sideways = np.array([0, 0.002, 0, 0.08])
        np.testing.assert_allclose(robot.step(sideways).executed, sideways, atol=1e-4)
        while (step := robot.step(sideways)).executed[2] < 0.004:
            operator.presses("nu")
        assert step.intervened
        np.testing.assert_allclose(step.executed, [0, 0, 0.005, 0], atol=1e-3)
        operator.presses("\x1b[F\x1bOS")  # End and F4
        assert not any(robot.step(sideways).done for _ in range(3))
        operator.presses("us")
        while not (step := robot.step(sideways)).done:
            pass
        assert step.terminated and step.success and step.reward == 1
        resetting = meanwhile(robot.reset, 0, 10**6, "assists")
        operator.awaits("Let go")
        operator.awaits("Set the scene")
        operator.presses("\n")
        np.testing.assert_allclose(resetting.result(60)["state"][:5], 0, atol=1e-3)
        robot.finish()
        with contextlib.closing(Robot(hosted.address, "another run")) as other:
            meanwhile(other.reset, 0, 1, "watches")
            operator.awaits("Press y to approve")


@pytest.mark.parametrize("driver", ["leader", "gello"])
def test_a_leader_that_is_elsewhere_does_not_make_the_arm_jump(driver):
    with FakeSO101() if driver == "leader" else FakeGello(dict.fromkeys(range(1, 6), 0)) as device:
        if driver == "leader":
            own, first = {"calibration": device.write_calibration("c.json")}, 0
        else:
            kept = {"ids": [1, 2, 3, 4, 5], "offsets": [0] * 5, "signs": [1] * 5, "pose": [0] * 5}
            Path("c.json").write_text(json.dumps({"format": 1} | kept))
            own, first = {"calibration": "c.json"}, 1
        device.positions[first] += 700
        device.positions[5] += 600 * (driver == "leader")
        teleop = {"driver": driver, "port": device.port} | own
        with station({"arms": {"arm": IDEAL | {"teleop": teleop}}, "watchdog": 10}) as opened:
            _, robot, operator = opened
            begun(robot, operator, "alone")
            steps = [robot.step(None) for _ in range(3)]
            assert all(step.intervened and abs(step.executed[0]) < 1e-6 for step in steps)
            assert steps[-1].executed[5] == pytest.approx(0.04)  # nor its gripper
            device.positions[first] += 100
            until(lambda: robot.step(None).executed[0] == pytest.approx(0.1534, abs=1e-3))
            operator.presses("t")
            until(lambda: not robot.step(None).intervened)
            device.silent = True
            until(lambda: "silent" in robot.look()["arms"]["arm"]["problem"])
            operator.presses("t")
            assert "silent" in until(lambda: robot.step(None).cut)


def test_a_station_wants_its_token_and_outlasts_nonsense():
    with station(QUICK | {"state": ["joints", "velocities"]}) as (hosted, robot, _):
        with pytest.raises(InputError, match="ETUDE_ROBOT_TOKEN"):
            Robot(replace(hosted.address, token="guess"), "one")
        with socket.create_connection(("127.0.0.1", hosted.address.port)) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        before = robot.reset(0, 100, "watches")["state"]
        step = robot.step(before[:6] + 0.01)
        np.testing.assert_allclose(step.obs["state"][:5], step.executed[:5], atol=1e-6)
        assert (step.obs["state"][6:] > 0).all() and not before[6:].any()
        with pytest.raises(InputError, match="takes 6 numbers"):
            robot.step([0.0])
        first, again, other = (robot.reset(seed, 100, "watches")["state"] for seed in (1, 1, 2))
        np.testing.assert_allclose(first, again, atol=1e-3)
        assert np.abs(first - other).max() > 0.01
