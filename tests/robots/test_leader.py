import contextlib

import numpy as np
import pytest
from support.fake_servos import FakeSO101, Person

from etude.robots.parts import DeviceError
from etude.robots.teleop.leader import Leader


@pytest.fixture
def fake():
    with FakeSO101(speed=0) as fake:
        yield fake


@pytest.fixture
def leader(fake):
    config = Leader.Config(port=fake.port, calibration=fake.write_calibration("leader.json"))
    with contextlib.closing(Leader(config)) as leader:
        yield leader


def test_it_reports_its_joints_and_writes_nothing(fake, leader):
    leader.connect()
    fake.positions[:] = [3292, 812, 2550, 2047, 4095, 2390]
    intent = leader.read()
    assert np.degrees(intent.joints) == pytest.approx(
        [111.38, -105.01, 48.35, -0.04, 180], abs=0.01
    )
    assert intent.engaged is None and intent.grip == pytest.approx(0.25)
    fake.positions[5] = 2000
    assert leader.read().grip == 0 and fake.log == []


def test_a_powered_arm_is_refused_and_not_dropped(fake, leader):
    fake.memory[1][40] = 1
    with pytest.raises(DeviceError, match=r"motors of the leader arm .* are on"):
        leader.connect()
    assert fake.torque[1]


def test_another_arms_file_is_refused(fake, leader):
    fake.set(0, 31, 12)
    with pytest.raises(DeviceError, match=r"leader\.json differs"):
        leader.connect()


def test_it_comes_back_after_silence(fake, leader):
    leader.connect()
    fake.silent = True
    with pytest.raises(DeviceError, match=r"leader arm .* does not answer"):
        leader.read()
    fake.silent = False
    leader.close(), leader.connect()
    assert leader.read().grip == pytest.approx(0.5)


def test_it_reads_what_it_calibrated(fake):
    def at(ticks):
        return lambda: fake.positions.__setitem__(slice(None), [ticks] * 6)

    config = Leader.Config(port=fake.port, calibration="new/leader.json")
    Leader.calibrate(config, Person(at(0), at(1500), [at(1000), at(2000)]))
    with contextlib.closing(Leader(config)) as leader:
        leader.connect()
        intent = leader.read()
    assert intent.grip == 1 and np.degrees(intent.joints[0]) == pytest.approx(500 * 360 / 4095)
