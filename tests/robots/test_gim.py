"""Against a stand-in: `support.fake_arms.gim` says where its signatures are from."""

from pathlib import Path

import numpy as np
import pytest
from support import fake_arms

from etude.core.errors import InputError
from etude.robots import vendor
from etude.robots.arms import gim
from etude.robots.parts import DeviceError

START = [0.1, -1, 1, 0, 0, 0]


@pytest.fixture
def fake(monkeypatch):
    Path("can0/statistics").mkdir(parents=True)
    Path("can0/statistics/rx_packets").write_text("1\n")
    monkeypatch.setattr(gim, "INTERFACES", Path())
    monkeypatch.setattr(gim, "_running", {})
    return fake_arms.gim(monkeypatch)


def connected(**keys):
    arm = gim.GimArm(gim.GimArm.Config(**keys))
    arm.connect()
    return arm


def test_it_neither_returns_to_zero_nor_goes_limp(fake):
    arm = connected()
    assert fake.mode is None
    for _ in range(2):
        arm.enable()
        arm.close()
        arm.connect()
    assert fake.calls == [("start", False)]
    assert arm.read() == pytest.approx(START)


def test_it_follows_commands_with_its_gripper_in_metres(fake):
    arm = connected(stroke=0.08)
    arm.gripper.connect()
    arm.enable()
    assert arm.gripper.read() == pytest.approx(0.04)
    arm.command(np.add(START, 0.05))
    arm.gripper.command(0.06)
    assert arm.read() == pytest.approx(np.add(START, 0.05))
    assert fake.reading.gripper_position == pytest.approx(-0.15)


def test_it_may_have_no_gripper(fake):
    assert connected(fingers="none", model="gim_arm").gripper is None
    assert fake.config == ("can0", "gim_arm", False, "parallel")


def test_a_fault_refuses_commands(fake):
    arm = connected()
    arm.enable()
    fake.reading.has_fault = True
    for call in (arm.read, lambda: arm.command(np.zeros(6)), arm.enable):
        with pytest.raises(DeviceError, match="can0 has a faulted motor"):
            call()
    assert fake.target == pytest.approx(START)


def test_a_quiet_bus_is_an_error_though_readings_repeat(fake, monkeypatch):
    monkeypatch.setattr(vendor, "SILENCE", 0.02)
    arm = connected()
    arm.enable()
    with pytest.raises(DeviceError, match=r"sent nothing.*init_can\.sh can0"):
        vendor.wait_until(lambda: arm.read() is None, 2)
    Path("can0/statistics/rx_packets").write_text("2\n")
    assert arm.read() == pytest.approx(START)


def test_one_that_does_not_start_is_an_error(fake):
    fake.starts = False
    with pytest.raises(DeviceError, match="did not start"):
        connected()


def test_a_missing_sdk_says_where_it_is():
    with pytest.raises(InputError, match=r"git clone .*gim_arm_control"):
        connected()
