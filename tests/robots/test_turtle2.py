"""Against stand-ins: `support.fake_arms.turtle2` says where their signatures are from."""

import numpy as np
import pytest
from support import fake_arms

from etude.core.errors import InputError
from etude.robots import vendor
from etude.robots.arms import turtle2
from etude.robots.kinematics import frame
from etude.robots.parts import DeviceError


@pytest.fixture
def robot(monkeypatch):
    with fake_arms.turtle2(monkeypatch) as fake:
        yield fake
    turtle2._body.cache_clear()


def built(side):
    return turtle2.Turtle2(turtle2.Turtle2.Config(side=side))


def connected(side):
    arm = built(side)
    arm.connect()
    return arm


def test_its_chain_turns_about_fixed_axes():
    chain, pose = built("left").chain.extended((0, 0, 0.1)), np.array([0.1, 0, 0.2, 0.5, -0.4, 0.9])
    goal = frame(pose[:3], pose[3:]) @ frame((0, 0, 0.1))
    assert chain.tip(pose) == pytest.approx(goal)
    assert chain.reach(pose + np.linspace(-0.03, 0.04, 6), goal) == pytest.approx(pose, abs=1e-4)


def test_two_entries_share_a_controller_and_keep_their_targets(robot):
    left, right = connected("left"), connected("right")
    assert (robot.controllers, right.gripper.read()) == (1, 0.025)
    targets = left.read() + 0.01, right.read() - 0.01
    left.enable()
    assert not robot.sent
    left.command(targets[0])
    robot.poses = [[0.3] * 7, robot.poses[1]]
    right.enable()
    right.command(targets[1])
    right.gripper.command(0.04)
    assert np.array(robot.sent[-1]) == pytest.approx(np.c_[np.array(targets), [1.0, 4.0]])


def test_the_other_arm_stays_where_it_is(robot):
    arm, other = connected("right"), robot.poses[0]
    with pytest.raises(DeviceError, match="not enabled"):
        arm.command(np.zeros(6))
    arm.enable()
    arm.command(arm.read() + 0.01)
    assert robot.sent[-1][0] == other


def test_recovery_forgets_old_targets(robot):
    arm = connected("left")
    arm.enable()
    arm.command(np.zeros(6))
    arm.close()
    robot.poses = [[0.3] * 7, [0.2] * 7]
    arm.connect()
    arm.enable()
    arm.gripper.command(0.0)
    assert robot.sent[-1] == [[0.3] * 6 + [0.0], [0.2] * 7]


def test_a_silent_arm_is_an_error(robot, monkeypatch):
    arm = connected("left")
    monkeypatch.setattr(vendor, "SILENCE", 0.02)
    monkeypatch.setattr(turtle2, "PATIENCE", 0.05)
    robot.silent.add(1)
    with pytest.raises(DeviceError, match=r"sent nothing.*both arms"):
        vendor.wait_until(lambda: arm.read() is None, 2)
    robot.poses[1] = [0.0] * 7
    with pytest.raises(DeviceError, match="does not report its pose"):
        arm.connect()


def test_it_does_not_wait_for_a_master(robot):
    robot.master = False
    with pytest.raises(DeviceError, match=r"no ROS master.*ROS_MASTER_URI"):
        connected("left")


def test_a_missing_sdk_says_where_it_is():
    with pytest.raises(InputError, match="xsquare_turtle_basics"):
        connected("left")
