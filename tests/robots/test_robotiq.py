import contextlib

import pytest
from support.fake_robotiq import FakeRobotiq, crc
from support.fake_serial import eventually

from etude.robots.grippers.robotiq import Robotiq
from etude.robots.parts import DeviceError


@pytest.fixture
def fake():
    with FakeRobotiq(position=51) as fake:
        yield fake


@contextlib.contextmanager
def connected(port, **keys):
    with contextlib.closing(Robotiq(Robotiq.Config(port=port, **keys))) as gripper:
        gripper.connect()
        yield gripper


@pytest.fixture
def gripper(fake):
    with connected(fake.port) as gripper:
        yield gripper


def test_the_fakes_checksum_is_that_of_the_manuals_example():
    assert crc(bytes.fromhex("091003E8000306000000000000")) == bytes.fromhex("7330")


def test_connecting_reads_metres_and_writes_nothing(fake):
    with connected(fake.port, model=140) as gripper:
        assert gripper.read() == pytest.approx(0.112)
        assert (gripper.joint.high, gripper.joint.unit) == (0.14, "m")
        with pytest.raises(DeviceError, match="not enabled"):
            gripper.command(0.0)
    assert fake.writes == []


def test_it_activates_and_sends_each_new_opening_once(fake, gripper):
    gripper.enable()
    assert gripper.read() == 0.085
    assert eventually(lambda: gripper.command(0.017) or gripper.read() == pytest.approx(0.017))
    assert [write.hex() for write in fake.writes] == ["00" * 6, "01" + "00" * 5, "090000ccff40"]


def test_an_active_gripper_keeps_what_it_holds():
    with FakeRobotiq(active=True, position=120) as fake, connected(fake.port) as gripper:
        gripper.enable(), gripper.close(), gripper.connect(), gripper.enable()
        assert fake.writes == [] and fake.position == 120


def test_the_control_loop_does_not_wait_and_the_last_command_arrives(fake, gripper):
    gripper.enable()
    with fake.lock:  # the gripper can't answer meanwhile
        gripper.command(0.0)
        assert gripper.read() == 0.085
    gripper.command(0.068)
    gripper.close()
    assert fake.request[3] == 51


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda fake: setattr(fake, "silent", True), "no valid answer"),
        (lambda fake: setattr(fake, "damaged", 10**6), "no valid answer"),
        (lambda fake: setattr(fake, "fault", 0x08), "too hot"),
        (lambda fake: setattr(fake, "state", 0), "was reset"),
        (FakeRobotiq.unplug, "no valid answer"),
    ],
)
def test_trouble_is_named(fake, gripper, harm, message):
    gripper.enable()
    harm(fake)
    with pytest.raises(DeviceError, match=f"Robotiq gripper on {fake.port} .*{message}"):
        eventually(lambda: gripper.read() < 0)
    with pytest.raises(DeviceError, match=message):
        gripper.command(0.0)


def test_enabling_clears_a_major_fault():
    with FakeRobotiq(active=True, position=255) as fake:
        fake.fault = 0x0E
        with connected(fake.port) as gripper:
            assert gripper.read() == 0
            gripper.enable()
            assert gripper.read() == 0.085 and fake.fault == 0


def test_a_failed_activation_can_be_tried_again(fake, gripper):
    fake.blocked = True
    with pytest.raises(DeviceError, match="could not activate"):
        gripper.enable()
    fake.blocked = False
    gripper.enable()
    assert fake.state == 3


def test_wrong_keys_are_named(fake):
    with pytest.raises(DeviceError, match="no such port"), connected("missing"):
        pass
    with pytest.raises(DeviceError, match="device_id"), connected(fake.port, device_id=3):
        pass
    with connected(fake.port) as gripper:
        assert gripper.read() == pytest.approx(0.068)
