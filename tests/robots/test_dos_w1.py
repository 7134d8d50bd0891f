"""Against a stand-in: `support.fake_arms.airbot` says where its signatures are from."""

import numpy as np
import pytest
from support import fake_arms

from etude.core.errors import InputError
from etude.robots import vendor
from etude.robots.arms.dos_w1 import DosW1
from etude.robots.parts import DeviceError
from etude.robots.teleop.dos_w1_leader import DosW1Leader


@pytest.fixture
def servers(monkeypatch):
    return fake_arms.airbot(monkeypatch)


def connected(cls=DosW1, **keys):
    part = cls(cls.Config(**keys))
    part.connect()
    return part


def test_each_side_is_enabled_and_moved_alone(servers):
    left, right = connected(side="left"), connected(side="right", profile="slow")
    assert {server.mode for server in servers.values()} == {None}
    right.enable()
    assert right.read() == pytest.approx([0.3] * 6)
    right.command(np.full(6, 0.35, np.float32))
    right.gripper.command(0.05)
    assert (right.read()[0], right.gripper.read()) == pytest.approx((0.35, 0.05))
    assert (left.read()[0], left.gripper.read()) == pytest.approx((0.1, 0.024))
    assert (servers[50051].mode, servers[50053].profile) == (None, "SLOW")
    for arm in (left, right, right):
        arm.close()
    assert {server.clients for server in servers.values()} == {0}


def test_a_leader_is_only_read(servers):
    intent = connected(DosW1Leader, side="right").read()
    assert intent.joints == pytest.approx([0.2] * 6)
    assert (intent.engaged, intent.grip, servers[50052].mode) == (None, 0.5, None)


def test_old_positions_are_an_error_and_still_ones_are_not(servers, monkeypatch):
    monkeypatch.setattr(vendor, "SILENCE", 0.02)
    arm = connected(side="left")
    assert not vendor.wait_until(lambda: arm.read() is None, 0.05)
    servers[50051].silent = True
    with pytest.raises(DeviceError, match=r"left arm at localhost:50051 .*sent nothing"):
        vendor.wait_until(lambda: arm.read() is None, 2)


def test_a_server_that_is_absent_or_taken_is_an_error(servers):
    with pytest.raises(DeviceError, match=r"localhost:9 .*does not answer"):
        connected(side="left", port=9)
    servers[50051].free = False
    with pytest.raises(DeviceError, match="other program"):
        connected(side="left").enable()


def test_a_missing_sdk_says_where_it_is():
    with pytest.raises(InputError, match=r"pip install .*airbot_py"):
        connected(side="left")
