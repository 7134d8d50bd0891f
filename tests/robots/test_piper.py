import contextlib

import can
import numpy as np
import pytest
from piper_sdk import C_PiperForwardKinematics
from support.fake_piper import FakePiper
from support.fake_serial import eventually

from etude.robots.arms import piper
from etude.robots.arms.piper import Piper
from etude.robots.kinematics import frame
from etude.robots.parts import DeviceError

pytestmark = pytest.mark.filterwarnings("ignore:The 'bustype' argument")


@pytest.fixture
def fake():
    with FakePiper() as fake:
        yield fake
    assert 0x150 not in dict(fake.frames)
    assert all(data[1] == 2 for can_id, data in fake.frames if can_id == 0x471)


@pytest.fixture
def arm(fake):
    with contextlib.closing(Piper(Piper.Config(**fake.keys))) as arm:
        arm.connect(), arm.gripper.connect()
        yield arm


def test_it_reads_si_units_and_sends_nothing_before_enabling(fake, arm):
    assert np.degrees(arm.read()) == pytest.approx([10, 45, -60, 0, 20, -90])
    assert arm.gripper.read() == 0.03
    arm.hold(), arm.gripper.close(), arm.close(), arm.close(), arm.connect()
    assert fake.frames == []


def test_enabling_stays_in_place_and_closing_keeps_the_power(fake, arm):
    start = list(fake.positions)
    arm.enable(), arm.gripper.enable()
    arm.close(), arm.connect()
    assert fake.positions == fake.goals == start and fake.opening == 30_000
    assert fake.motor_codes == [0x40] * 6 and fake.gripper_code == 0x40
    sent = [can_id for can_id, _ in fake.frames]
    assert sent.index(0x157) < sent.index(0x471)


def test_it_goes_where_it_is_sent(fake, arm):
    arm.enable(), arm.gripper.enable()
    target = np.radians([-20, 50.5, -30, 15, -5, 0.001])
    arm.command(target), arm.gripper.command(0.055)
    assert eventually(lambda: np.allclose(arm.read(), target) and arm.gripper.read() == 0.055)
    assert fake.goals == [-20_000, 50_500, -30_000, 15_000, -5_000, 1]
    assert dict(fake.frames)[0x151][:3] == bytes([1, 1, 50])
    assert dict(fake.frames)[0x159].hex() == "0000d6d803e80100"


def test_holding_stops_it_where_it_is(fake, arm):
    arm.enable()
    fake.speed = 0
    arm.command(np.zeros(6))
    assert eventually(lambda: fake.goals == [0] * 6)
    arm.hold()
    assert eventually(lambda: fake.goals == fake.positions)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        ({"silent": True}, "is silent"),
        ({"muted": {0x2A6}}, "is silent"),
        ({"status": 7}, "collision occurred"),
        ({"error_code": 0x04}, "lost contact with joint3"),
        ({"motor_codes": [0x40, 0x42, *[0x40] * 4]}, "hot motor in joint2"),
        ({"motor_codes": [*[0x40] * 5, 0]}, "no power in joint6"),
        ({"mode": 2}, "not under CAN control"),
        ({"gripper_code": 0x44}, "too much current"),
        ({"muted": {0x2A8}}, "gripper_stroke=null"),
    ],
)
def test_trouble_is_named(fake, arm, harm, message):
    arm.enable(), arm.gripper.enable()
    vars(fake).update(harm)
    with pytest.raises(DeviceError, match=f"Piper on {fake.channel} .*{message}"):
        eventually(lambda: arm.read() is None or arm.gripper.read() is None)


def test_recovering_clears_faults(fake, arm):
    fake.motor_codes[1], fake.gripper_code = 0xC0, 0x44
    arm.close(), arm.connect(), arm.gripper.connect(), arm.read(), arm.gripper.read()
    arm.enable(), arm.gripper.enable()
    assert fake.motor_codes == [0x40] * 6 and fake.gripper_code == 0x40


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        ({"mode": 2}, "teaching mode"),
        ({"status": 1}, "is stopped"),
        ({"positions": [0, 0, 0, 0, 85_000, 0]}, "joint5 .* outside"),
        ({"status": 14}, "over temperature"),
    ],
)
def test_enabling_is_refused(fake, harm, message, monkeypatch):
    monkeypatch.setattr(piper, "_ENABLE_TIME", 0.03)
    vars(fake).update(harm)
    with contextlib.closing(Piper(Piper.Config(**fake.keys))) as arm:
        arm.connect()
        with pytest.raises(DeviceError, match=message):
            arm.enable()


def test_a_frame_that_cannot_be_sent_is_an_error(arm, monkeypatch):
    def fail(*_):
        raise can.CanOperationError("Network is down")

    monkeypatch.setattr(arm._link.sdk.GetCanBus().send_bus, "send", fail)
    with pytest.raises(DeviceError, match=r"Can't send .* ip link set"):
        arm.command(np.zeros(6))


def test_wrong_channels_are_named(fake, arm, monkeypatch):
    monkeypatch.setattr(piper, "_START_TIME", 0.03)
    for keys, message in [
        (fake.keys, "Two Pipers"),
        ({"channel": "nobody", "interface": "virtual"}, "is silent"),
        ({"channel": "./missing", "interface": "slcan"}, "Can't open"),
        ({"channel": "nobody", "interface": "no-such-kind"}, "Check `interface`"),
    ]:
        with pytest.raises(DeviceError, match=message):
            Piper(Piper.Config(**keys)).connect()


@pytest.mark.parametrize("old_zeros", [False, True])
def test_the_chain_agrees_with_the_sdks(old_zeros):
    bare = Piper(Piper.Config(old_zeros=old_zeros, gripper_stroke=None))
    fitted = Piper(Piper.Config(old_zeros=old_zeros))
    assert bare.gripper is None
    for angles in np.random.default_rng(0).uniform(-1, 1, (5, 6)):
        *xyz, roll, pitch, yaw = C_PiperForwardKinematics(int(not old_zeros)).CalFK(angles)[-1]
        flange = frame(np.divide(xyz, 1000), np.radians([roll, pitch, yaw]))
        assert bare.chain.tip(angles) == pytest.approx(flange, abs=1e-9)
        assert fitted.chain.tip(angles) == pytest.approx(flange @ frame((0, 0, 0.1358)), abs=1e-9)
