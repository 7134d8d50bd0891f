import contextlib
import json
from math import pi
from pathlib import Path

import pytest
from support.fake_servos import SYNC_READ, FakeGello, Person

from etude.core.errors import InputError
from etude.robots.parts import DeviceError
from etude.robots.teleop.gello import Gello

SAVED = {
    "format": 1,
    "ids": [1, 2, 3],
    "offsets": [pi, pi / 2],
    "signs": [1, -1],
    "pose": [0, -pi / 2],
    "trigger": [pi / 2, 3 * pi / 4],
}


@pytest.fixture
def fake():
    Path("gello.json").write_text(json.dumps(SAVED))
    with FakeGello({1: 2048, 2: 2048, 3: 1536}) as fake:
        yield fake


def config(fake, **keys):
    return Gello.Config(port=fake.port, calibration="gello.json", **keys)


@pytest.fixture
def gello(fake):
    with contextlib.closing(Gello(config(fake))) as gello:
        gello.connect()
        yield gello


def person(fake, *moves):
    return Person(*(lambda move=move: fake.positions.update(move) for move in moves))


def test_offsets_signs_and_the_trigger_apply(fake, gello):
    fake.positions |= {1: 2560, 2: 512, 3: 1152}
    intent = gello.read()
    assert intent.joints == pytest.approx([pi / 4, pi / 4])
    assert intent.grip == pytest.approx(0.25) and intent.engaged is None
    fake.positions[3] = 1000
    assert gello.read().grip == 0 and fake.instructions == {SYNC_READ}


def test_whole_turns_are_taken_out_and_real_ones_are_followed(fake, gello):
    fake.positions |= {1: 2048 - 4096, 2: 2048 + 8192, 3: 1280 - 4096}
    intent = gello.read()
    assert intent.joints == pytest.approx([0, -pi / 2]) and intent.grip == pytest.approx(0.5)
    for ticks in (3072, 0, 1024):
        fake.positions[1] = ticks
        joints = gello.read().joints
    assert joints[0] == pytest.approx(3 * pi / 2)


def test_a_position_that_looks_like_a_header_is_read(fake, gello):
    fake.positions[1] = -131073  # FF FF FD FF
    assert abs(gello.read().joints[0]) == pytest.approx(pi - pi / 2048)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda fake: fake.positions.pop(3), "Servo 3 of the GELLO .* does not answer"),
        (lambda fake: setattr(fake, "damaged", 10**6), "GELLO .* damaged replies"),
        (lambda fake: fake.errors.update({2: 0x80}), "Servo 2 of the GELLO .* hardware fault"),
        (FakeGello.unplug, "GELLO .* USB cable"),
    ],
)
def test_trouble_is_named(fake, gello, harm, message):
    harm(fake)
    with pytest.raises(DeviceError, match=message):
        gello.read()


def test_powered_servos_and_odd_rates_are_refused(fake):
    with pytest.raises(DeviceError, match="1200 baud"):
        Gello(config(fake, baud=1200)).connect()
    fake.torque = True
    with pytest.raises(DeviceError, match="are on"):
        Gello(config(fake)).connect()


def test_calibrating_finds_signs_quarter_turns_and_the_trigger(fake):
    guide = person(fake, {1: 2100, 2: 2000}, {1: 2400}, {2: 1700}, {3: 1536}, {3: 1024})
    assert Gello.calibrate(config(fake, pose=SAVED["pose"]), guide) == "gello.json"
    saved = json.loads(Path("gello.json").read_text())
    assert saved == {key: pytest.approx(value) for key, value in SAVED.items()}
    assert Path("gello.1.json").exists()


def test_any_ids_and_offsets_can_be_calibrated_without_a_trigger(fake):
    keys = {"pose": [0.3], "signs": [-1], "ids": [9], "trigger": False, "quarter_turns": False}
    fake.positions[9] = 300
    Gello.calibrate(config(fake, **keys), person(fake, {}))
    with contextlib.closing(Gello(config(fake))) as gello:
        gello.connect()
        fake.positions[9] -= 512
        intent = gello.read()
    assert intent.joints == pytest.approx([0.3 + pi / 4]) and intent.grip is None


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "Set the GELLO's `pose`"),
        ({"pose": [0, 0], "signs": [1]}, "2 joints but 1 `signs`"),
        ({"pose": [0, 0], "ids": [1, 1, 2]}, "3 different ones"),
        ({"pose": [0, 0]}, "Joint 1 .* hardly moved"),
        ({"pose": [0, 0.7], "signs": [1, 1]}, "Joint 2 is 40° from"),
        ({"pose": [0, 0], "signs": [1, 1]}, "trigger .* hardly moved"),
    ],
)
def test_a_failed_calibration_keeps_the_file(fake, keys, message):
    with pytest.raises(InputError, match=message):
        Gello.calibrate(config(fake, **keys), person(fake, {}, {}, {}))
    assert json.loads(Path("gello.json").read_text()) == SAVED


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"pose": [0]}, "differ in length"), ({"trigger": [1, 1]}, "no range"), ({"ids": [1]}, "ids")],
)
def test_a_wrong_file_is_explained(fake, keys, message):
    Path("gello.json").write_text(json.dumps(SAVED | keys))
    with pytest.raises(InputError, match=f"gello.json: .*{message}"):
        Gello(config(fake))
