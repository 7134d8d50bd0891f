"""franky-control 2.0.0 against franky-sim 1.0.4."""

import sys
from contextlib import closing
from types import SimpleNamespace

import pytest
from support.fake_franka import frankas

from etude.robots.grippers.franka_hand import FrankaHand
from etude.robots.parts import DeviceError
from etude.robots.vendor import wait_until


@pytest.fixture(scope="module")
def sim():
    with frankas() as started:
        yield started


@pytest.fixture
def hand(sim):
    with closing(FrankaHand(FrankaHand.Config(address=sim.addresses[0]))) as gripper:
        gripper.connect()
        yield gripper


def arrives(hand, width):
    return wait_until(lambda: abs(hand.read() - width) < 0.002, 30)


@pytest.mark.robots
def test_it_reports_its_width_on_the_way_to_the_newest_target(sim, hand):
    hand.enable()
    assert hand.read() == pytest.approx(0.04, abs=1e-3)
    hand.command(0.07)
    assert hand.read() < 0.06
    assert wait_until(lambda: 0.05 < hand.read() < 0.065, 30)
    hand.command(0.08)
    hand.command(0.03)
    assert arrives(hand, 0.03)
    assert sim.state()["width"] == pytest.approx(0.03, abs=0.003)


@pytest.mark.robots
def test_a_grasp_outlasts_the_connection(sim, hand):
    hand.enable()
    hand.command(0.0)
    assert wait_until(lambda: sim.state()["grasping"], 30)
    hand.connect()
    hand.enable()
    assert sim.state()["grasping"]
    hand.command(0.02)
    assert arrives(hand, 0.02)


@pytest.mark.robots
def test_silence_is_an_error_from_which_it_recovers(sim, hand):
    sim.mute()
    try:
        with pytest.raises(DeviceError, match=r"Hand at 127\.0\.0\.1 .* Check its cable") as kept:
            wait_until(lambda: hand.read() is None, 3)
    finally:
        sim.unmute()
    hand.connect()
    assert hand.read() == pytest.approx(sim.state()["width"], abs=0.005), kept


def test_it_homes_when_enabled_and_grasps_what_blocks_a_move(monkeypatch):
    """franky-sim is always homed, and never fails a move. The signatures are from _franky.pyi."""
    calls, state = [], SimpleNamespace(width=0.06, max_width=0.0, is_grasped=False)

    class Gripper:
        def __init__(self, fci_hostname):
            self.state = state

        def homing(self):
            calls.append("homing")
            state.max_width = 0.08
            return True

        def move(self, width, speed):
            raise KeyError("Command failed!")

        def grasp(self, width, speed, force, epsilon_inner=0.005, epsilon_outer=0.005):
            calls.append((width, force))
            return True

    franky = SimpleNamespace(Gripper=Gripper, CommandException=KeyError)
    monkeypatch.setitem(sys.modules, "franky", franky)
    with closing(FrankaHand(FrankaHand.Config(address="hand", force=25))) as hand:
        hand.connect()
        assert not wait_until(lambda: calls, 0.03)
        hand.enable()
        hand.command(0.02)
        assert wait_until(lambda: calls == ["homing", (0.02, 25)], 5)
        hand.command(0.08)
        with pytest.raises(DeviceError, match="Command failed"):
            wait_until(lambda: hand.read() is None, 5)
