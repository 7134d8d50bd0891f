"""franky-control 2.0.0 against franky-sim 1.0.4. It may lag, so tests go by its clock."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from support.fake_franka import HOME, frankas
from support.robots import station

from etude.core.config import validate
from etude.core.errors import InputError
from etude.robots.arms.franka import Franka
from etude.robots.parts import DeviceError
from etude.robots.vendor import wait_until

STEP = np.array([0.1, -0.1, 0.1, -0.1, 0.1, 0.1, -0.1])


@pytest.fixture(scope="module")
def sim():
    with frankas(2) as started:
        yield started


@pytest.fixture
def arm(sim):
    with closing(connected(sim.addresses[0])) as franka:
        yield franka
    assert wait_until(lambda: not sim.state()["connected"], 10)


def connected(address):
    franka = Franka(Franka.Config(address=address, realtime=False))
    franka.connect()
    return franka


def let_pass(sim, seconds):
    end = sim.state()["time"] + seconds
    assert wait_until(lambda: sim.state()["time"] > end, 60)


def arrives(arm, target):
    return wait_until(lambda: np.abs(arm.read() - target).max() < 0.02, 30)


def enable(sim, arm, index=0):
    arm.enable()
    assert wait_until(lambda: sim.state(index)["controlled"], 10)


def test_the_model_decides_the_limits():
    panda, fr3 = (Franka(Franka.Config(address="arm", model=m)) for m in ("panda", "fr3"))
    assert (panda.joints[5].low, fr3.joints[5].low) == (-0.0175, 0.5445)
    assert fr3.chain.tip(np.zeros(7))[:3, 3] == pytest.approx([0.088, 0, 0.926])


def test_the_address_has_no_default():
    with pytest.raises(InputError, match="address has no default"):
        validate(Franka.Config, {})


def test_a_missing_sdk_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "franky", None)
    with pytest.raises(InputError, match="the extra `franka`"):
        connected("127.0.0.1")


@pytest.mark.robots
def test_nothing_moves_without_a_command(sim, arm):
    before = sim.state()
    assert arm.read() == pytest.approx(before["q"], abs=1e-3)
    with pytest.raises(DeviceError, match="not enabled"):
        arm.command(np.array(HOME))
    assert not sim.state()["controlled"]
    enable(sim, arm)
    let_pass(sim, 0.3)
    arm.close()
    arm.close()
    let_pass(sim, 0.3)
    assert sim.state()["q"] == pytest.approx(before["q"], abs=5e-3)
    assert not sim.state()["controlled"]


@pytest.mark.robots
def test_two_arms_follow_their_own_targets_and_the_chain_finds_their_flanges(sim, arm):
    with closing(connected(sim.addresses[1])) as other:
        targets = {arm: arm.read() + STEP, other: other.read() - STEP}
        for index, (franka, target) in enumerate(targets.items()):
            enable(sim, franka, index)
            franka.command(target)
        for index, (franka, target) in enumerate(targets.items()):
            assert arrives(franka, target)
            let_pass(sim, 0.5)
            state = sim.state(index)
            assert state["q"] == pytest.approx(target, abs=0.02)
            tip = franka.chain.tip(np.array(state["q"]))
            assert tip == pytest.approx(np.array(state["flange"]), abs=1e-3)


@pytest.mark.robots
def test_holding_gives_up_the_target(sim, arm):
    enable(sim, arm)
    start = arm.read()
    arm.command(start - 2 * STEP)
    arm.hold()
    let_pass(sim, 0.5)
    assert arm.read() == pytest.approx(start, abs=0.05)


@pytest.mark.robots
@pytest.mark.parametrize("reconnect", [False, True])
def test_a_reflex_lasts_until_the_arm_is_enabled(sim, arm, reconnect):
    enable(sim, arm)
    recoveries, target = sim.state()["recoveries"], arm.read() - STEP / 2
    sim.collide()
    with pytest.raises(DeviceError, match=r"127\.0\.0\.1 has stopped .*reflex") as kept:
        arrives(arm, target)
    with pytest.raises(DeviceError, match="reflex"):
        arm.command(target)
    if reconnect:
        arm.close()
        arm.connect()
        arm.read()
    assert sim.state()["recoveries"] == recoveries
    enable(sim, arm)
    arm.command(target)
    assert arrives(arm, target)
    assert "enable it again" in str(kept.value)


@pytest.mark.robots
@pytest.mark.parametrize("enabled", [False, True])
def test_silence_is_an_error_from_which_it_recovers(sim, arm, enabled):
    if enabled:
        enable(sim, arm)
    sim.mute()
    try:
        with pytest.raises(DeviceError, match="heck its cable"):
            wait_until(lambda: arm.read() is None, 3)
        arm.close()
    finally:
        sim.unmute()
    arm.connect()
    enable(sim, arm)
    assert arm.read() == pytest.approx(sim.state()["q"], abs=0.01)


@pytest.mark.robots
def test_a_control_box_that_is_gone_is_an_error():
    with frankas() as sim, closing(connected(sim.addresses[0])) as arm:
        enable(sim, arm)
        sim.kill()
        with pytest.raises(DeviceError, match=sim.addresses[0]):
            wait_until(lambda: arm.read() is None, 3)
        with pytest.raises(DeviceError, match="activate FCI"):
            arm.connect()


@pytest.mark.robots
def test_two_arms_with_their_hands_are_one_robot_that_holds_when_its_policy_hangs():
    with frankas(2) as sim:
        arms = {
            name: {"driver": "franka", "address": address, "realtime": False}
            | {"gripper": {"driver": "franka-hand", "address": address}}
            for name, address in zip(("left", "right"), sim.addresses, strict=True)
        }
        keys = {"arms": arms, "control": "pose_steps", "rate": 10, "watchdog": 1, "state": ["tip"]}
        with station(keys) as (_, robot, operator):
            resetting = ThreadPoolExecutor(1).submit(robot.reset, 0, 1000, "watches")
            operator.awaits("Press y")
            assert not any(sim.state(arm)["controlled"] for arm in (0, 1))
            operator.presses("y")
            start, action = resetting.result(120)["state"], np.zeros(14)
            action[[2, 8]], action[[6, 13]] = -0.005, 0.08
            for _ in range(10):
                assert not robot.step(action).done
            time.sleep(1)
            let_pass(sim, 0.5)
            tips = np.ravel([np.array(sim.state(arm)["flange"])[:3, 3] for arm in (0, 1)])
            np.testing.assert_allclose(tips - start, [0, 0, -0.05, 0, -0.05, 0], atol=0.02)
            assert robot.step(action).late
            assert all(sim.state(arm)["controlled"] for arm in (0, 1))
