"""The real pyrealsense2 2.59, playing back what its software device has recorded."""

import sys
import time
from contextlib import closing

import numpy as np
import pytest

from etude.core.errors import InputError
from etude.robots.cameras.realsense import RealSense
from etude.robots.parts import DeviceError


def record(rs, path, serial, green):
    device, stream = rs.software_device(), rs.video_stream()
    device.register_info(rs.camera_info.name, "Recorded")
    device.register_info(rs.camera_info.serial_number, serial)
    stream.type, stream.fmt, stream.bpp = rs.stream.color, rs.format.rgb8, 3
    stream.width, stream.height, stream.fps = 64, 48, 30
    source = device.add_sensor("RGB Camera")
    profile = source.add_video_stream(stream, True)
    recorder = rs.recorder(path, device)
    (sensor,) = recorder.query_sensors()
    sensor.open(sensor.get_stream_profiles())
    sensor.start(lambda frame: None)
    for number in range(1, 41):
        frame = rs.software_video_frame()
        frame.pixels = np.full((48, 64, 3), (number, green, 0), np.uint8)
        frame.bpp, frame.stride, frame.profile = 3, 3 * 64, profile.as_video_stream_profile()
        frame.frame_number, frame.timestamp = number, number * 1000 / 30
        source.on_video_frame(frame)
        time.sleep(1 / 30)
    sensor.stop()
    sensor.close()


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    rs = pytest.importorskip("pyrealsense2", reason="Run: make test-robots")
    paths = [str(tmp_path_factory.mktemp("camera") / "frames.db3") for _ in range(2)]
    for path, serial, green in zip(paths, ("011", "22"), (100, 200), strict=True):
        record(rs, path, serial, green)
    return paths


@pytest.fixture
def plugged(recordings, monkeypatch):
    import pyrealsense2 as rs

    context = rs.context()
    devices = [context.load_device(path) for path in recordings]
    monkeypatch.setattr(rs, "context", lambda: context)
    return devices


def connected(**keys):
    camera = RealSense(RealSense.Config(**{"resolution": [64, 48]} | keys))
    camera.connect()
    return closing(camera)


@pytest.mark.robots
def test_frames_are_new_and_rgb_until_they_stall(plugged):
    images = []
    with connected(serial=22) as camera, pytest.raises(DeviceError, match=r"22 failed \(no frame"):
        for _ in range(41):
            images.append(camera.read())
    reds = [image[0, 0, 0] for image in images]
    assert len(reds) > 16 and reds == sorted(set(reds))
    assert (images[0].shape, images[0][0, 0, 1:].tolist()) == ((48, 64, 3), [200, 0])


@pytest.mark.robots
@pytest.mark.parametrize("serial", [None, "33"])
def test_a_wrong_serial_lists_the_right_ones(plugged, serial):
    with pytest.raises(DeviceError, match=r"one of: (011, 22|22, 011)"):
        connected(serial=serial)


@pytest.mark.robots
def test_a_mode_that_it_lacks_is_an_error(plugged):
    with pytest.raises(DeviceError, match="rs-enumerate-devices"):
        connected(serial="011", resolution=[640, 480])


def test_a_missing_sdk_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyrealsense2", None)
    with pytest.raises(InputError, match="the extra `realsense`"):
        connected()
