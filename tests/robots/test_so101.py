import contextlib
import errno
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support.fake_serial import eventually
from support.fake_servos import RANGES, FakeSO101, Person

from etude.core.errors import InputError
from etude.robots.arms.so101 import CHAIN, SO101
from etude.robots.parts import DeviceError


@pytest.fixture
def fake():
    with FakeSO101(speed=50_000) as fake:
        fake.write_calibration("arm.json")
        yield fake


def config(fake):
    return SO101.Config(port=fake.port, calibration="arm.json")


@contextlib.contextmanager
def connected(fake):
    with contextlib.closing(SO101(config(fake))) as arm:
        arm.connect()
        yield arm


@pytest.fixture
def arm(fake):
    with connected(fake) as arm:
        yield arm


def edit(name, **keys):
    servos = json.loads(Path("arm.json").read_text())
    servos[name] |= keys
    Path("arm.json").write_text(json.dumps(servos))


def test_the_drivers_are_built_without_their_sdks_or_torch(fake):
    code = (
        "import sys, etude.robots.teleop.gello, etude.robots.teleop.leader;"
        "from etude.robots.arms import piper, so101; from etude.robots.grippers import robotiq;"
        "so101.SO101(so101.SO101.Config(port='none', calibration='arm.json'));"
        "piper.Piper(piper.Piper.Config()); robotiq.Robotiq(robotiq.Robotiq.Config(port='none'));"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "serial", "can", "pymodbus"} & set(loaded)


def test_angles_agree_with_each_of_lerobots_units(fake, arm):
    fake.positions[:] = [3292, 812, 2550, 2047, 4095, 2390]
    angles, jaw = arm.read(), arm.gripper.joint
    assert np.degrees(angles) == pytest.approx(
        [111.384615, -105.010989, 48.351648, -0.043956, 180], abs=1e-6
    )
    spans = [
        np.interp(angle, [joint.low, joint.high], [-100, 100])
        for angle, joint in zip(angles, arm.joints, strict=True)
    ]
    assert spans == pytest.approx([100, -100, 50, -0.042463, 100], abs=1e-6)
    assert np.interp(arm.gripper.read(), [jaw.low, jaw.high], [0, 100]) == pytest.approx(25)
    fake.positions[4] = -5
    assert np.degrees(arm.read()[4]) == pytest.approx(-180.43956)


def test_a_reversed_gripper_still_grows_as_it_opens(fake):
    edit("gripper", drive_mode=1)
    fake.positions[5] = 2390
    with connected(fake) as arm:
        assert arm.gripper.read() / arm.gripper.joint.high == pytest.approx(0.75)
        arm.gripper.enable()
        arm.gripper.command(0.0)
        assert eventually(lambda: fake.positions[5] == 3470)


def test_nothing_is_written_before_enabling(fake, arm):
    arm.gripper.connect()
    arm.read(), arm.gripper.read(), arm.hold()
    arm.close(), arm.close(), arm.connect()
    assert fake.log == []


def test_enabling_stays_in_place_and_closing_keeps_the_power(fake, arm):
    start, eeprom = list(fake.positions), [bytes(kept) for kept in fake.eeprom]
    arm.enable()
    assert fake.log[-2:] == [42, 40] and fake.torque == [True] * 5 + [False]
    arm.gripper.enable()
    arm.gripper.close(), arm.close(), arm.connect(), arm.read()
    assert fake.goals == fake.positions == start and all(fake.torque)
    assert fake.get(5, 48) == 500 and fake.memory[0][21] == 16
    assert fake.eeprom == eeprom


def test_it_goes_where_it_is_sent(fake, arm):
    arm.enable(), arm.gripper.enable()
    target = np.array([0.5, -0.4, 0.3, -1.0, 2.5])
    arm.command(target), arm.gripper.command(0.2)
    assert eventually(lambda: np.allclose(arm.read(), target, atol=8e-4))
    assert eventually(lambda: abs(arm.gripper.read() - 0.2) < 8e-4)
    assert fake.writes[-1][1] == fake.goals


def test_holding_stops_it_and_does_not_follow_its_sag(fake, arm):
    arm.enable()
    fake.speed = 0
    arm.command(np.ones(5))
    fake.positions[1] = 2200
    fake.errors[1] = 0x04
    arm.hold()
    fake.positions[1] = 2180
    arm.hold()
    assert fake.goals[:5] == [2025, 2200, 2000, 2047, 2047]


def test_a_joint_outside_its_range_is_not_powered(fake, arm):
    fake.positions[2] = 600
    with pytest.raises(DeviceError, match=r"elbow_flex.*outside"):
        arm.enable()
    assert not any(fake.torque) and not fake.writes


@pytest.mark.parametrize("address", [9, 11, 31, 33])
def test_servos_that_differ_from_the_file_are_refused(fake, address):
    fake.memory[3][address] ^= 1
    arm = SO101(config(fake))
    with pytest.raises(DeviceError, match=r"arm.json differs.*wrist_flex.*calibrate"):
        arm.connect()
    with pytest.raises(DeviceError, match="Connect it first"):
        arm.enable()
    assert fake.log == []


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda fake: setattr(fake, "silent", True), "Servo 1 .* does not answer"),
        (lambda fake: fake.absent.update({4, 5, 6}), "Servo 4 .* does not answer"),
        (lambda fake: setattr(fake, "damaged", 10**6), "damaged replies"),
        (lambda fake: vars(fake).update(silent=True, noise=b"$GP" * 500), "Servo 1 "),
        (lambda fake: fake.errors.__setitem__(2, 0x04), "Servo 3 .* too hot"),
        (FakeSO101.unplug, "USB cable"),
    ],
)
def test_trouble_is_named_soon(fake, arm, harm, message):
    harm(fake)
    start = time.monotonic()
    with pytest.raises(DeviceError, match=message) as error:
        arm.read()
    assert time.monotonic() - start < 1
    assert f"SO101 on {fake.port}" in str(error.value)


def test_commanding_an_unplugged_arm_fails(fake, arm):
    fake.unplug()
    with pytest.raises(DeviceError, match="USB cable"):
        arm.command(np.zeros(5))


def test_one_damaged_reply_is_asked_for_again(fake, arm):
    fake.damaged = 1
    assert arm.read() == pytest.approx(np.zeros(5), abs=1e-3)
    assert fake.damaged == 0


def test_an_overload_stops_a_joint_until_it_recovers_but_not_a_grasp(fake, arm):
    arm.enable()
    fake.errors[:] = [0, 0x20, 0, 0, 0, 0x20]
    assert arm.gripper.read() > 0
    with pytest.raises(DeviceError, match=r"Servo 2 .* overloaded"):
        arm.read()
    arm.close(), arm.connect(), arm.read(), arm.enable()
    assert arm.read() == pytest.approx(np.zeros(5), abs=1e-3)


def test_ports_that_cannot_be_used_say_why(fake, arm, monkeypatch):
    def opening(port):
        with pytest.raises(DeviceError) as error:
            SO101(SO101.Config(port=port, calibration="arm.json")).connect()
        return str(error.value)

    def denied(*_, **__):
        raise PermissionError(errno.EACCES, "denied")

    assert "no such port" in opening("missing")
    assert "is a serial port" in opening("arm.json")
    assert "in use" in opening(fake.port)
    monkeypatch.setattr("serial.Serial", denied)
    assert "dialout" in opening(fake.port)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_read(fake, encoding):
    plain, path = SO101(config(fake)).joints, Path("arm.json")
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert SO101(config(fake)).joints == plain


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (Path("arm.json").unlink, "no calibration at arm.json"),
        (lambda: Path("arm.json").write_text('{"a": '), "line 1: this is not valid JSON"),
        (lambda: Path("arm.json").write_text("[]"), "not a calibration"),
        (lambda: Path("arm.json").write_text("{}"), "lacks 'shoulder_pan'"),
        (lambda: Path("arm.json").write_text('{"format": 2}'), "format 2"),
        (lambda: edit("gripper", range_max=2030), "gripper has no range"),
        (lambda: edit("gripper", range_max=5000), "gripper.range_max=5000"),
        (lambda: edit("gripper", id=1), "same id"),
        (lambda: edit("elbow_flex", drive_mode=1), "elbow_flex has drive_mode 1"),
    ],
)
def test_a_wrong_file_is_explained(fake, harm, message):
    harm()
    with pytest.raises(InputError, match=message):
        SO101(config(fake))


def person(fake, middle, *poses):
    def move(pose):
        return lambda: fake.positions.__setitem__(slice(None), list(np.mod(pose, 4096)))

    return Person(lambda: None, move(middle), [move(np.add(middle, pose)) for pose in poses])


def test_calibrating_centres_the_servos_and_keeps_earlier_files(fake):
    earlier, middle = Path("arm.json").read_bytes(), [100, 4000, 4095, 1000, 3000, 2047]
    assert SO101.calibrate(config(fake), person(fake, middle, -900, 0, 1100, 0)) == "arm.json"
    saved = json.loads(first := Path("arm.json").read_text())
    assert saved["format"] == 1
    assert saved["shoulder_pan"] == {
        "id": 1,
        "drive_mode": 0,
        "homing_offset": 679,  # the encoder is at 100 - 1470 + 4096
        "range_min": 1147,
        "range_max": 3147,
    }
    assert (saved["wrist_roll"]["range_min"], saved["wrist_roll"]["range_max"]) == RANGES[4]
    assert fake.positions == [2047, 2047, 2048, 2047, 2047, 2047]
    assert fake.eeprom == [memory[:40] for memory in fake.memory] and fake.memory[0][18] == 0x0C
    with connected(fake) as arm:
        assert np.degrees(arm.read()[0]) == pytest.approx(-100 * 360 / 4095)
    SO101.calibrate(config(fake), person(fake, [2000] * 6, -500, 500))
    assert Path("arm.1.json").read_bytes() == earlier and Path("arm.2.json").read_text() == first


@pytest.mark.parametrize(
    ("poses", "message"),
    [
        ([], "shoulder_pan hardly moved"),
        ([[900, 900, 900, 50, 0, 900]], "wrist_flex hardly moved"),
        ([1000, 2000, 2100], "shoulder_pan did not start in the middle"),
    ],
)
def test_a_failed_calibration_leaves_the_earlier_one_working(fake, poses, message):
    with pytest.raises(InputError, match=message):
        SO101.calibrate(config(fake), person(fake, [1500] * 6, *poses))
    with connected(fake) as arm:
        assert len(arm.read()) == 5


def test_a_calibration_that_cannot_be_saved_is_not_stored(fake):
    unwritable = SO101.Config(port=fake.port, calibration="arm.json/new.json")
    with pytest.raises(InputError, match="Can't save"):
        SO101.calibrate(unwritable, person(fake, [1500] * 6, -500, 500))
    assert not {9, 11, 31} & set(fake.log)


def test_the_tip_is_where_the_published_mujoco_model_has_it():
    assert CHAIN.tip(np.zeros(5))[:3, 3] == pytest.approx([0.39136, 0, 0.22647], abs=2e-5)
    pose = CHAIN.tip(np.array([0.3, -0.7, 0.9, 0.4, -1.1]))
    assert pose[:3, 3] == pytest.approx([0.27209, -0.06489, 0.10629], abs=2e-5)
    assert pose[:3, 2] == pytest.approx([0.7885, -0.2439, -0.5646], abs=2e-4)  # along the jaw
    assert pose[:3, 1] == pytest.approx([0.6131, 0.2392, 0.7529], abs=2e-4)


def test_a_grasp_outlasts_being_enabled_again(fake, arm):
    arm.gripper.enable()
    fake.speed = 0  # as if it held something
    arm.gripper.command(arm.gripper.joint.low)
    arm.gripper.enable()
    assert fake.goals[5] == RANGES[5][0] != fake.positions[5]
