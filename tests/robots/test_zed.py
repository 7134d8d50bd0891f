"""Against a stand-in for src/pyzed/sl.pyx of stereolabs/zed-python-api 5.4."""

import enum
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from support.fake_packages import provide

from etude.core.config import validate
from etude.core.errors import InputError
from etude.robots.cameras import blocking
from etude.robots.cameras.zed import Zed
from etude.robots.parts import DeviceError

Code = enum.Enum(
    "ERROR_CODE",
    "POTENTIAL_CALIBRATION_ISSUE CONFIGURATION_FALLBACK SENSORS_DATA_REQUIRED CORRUPTED_FRAME "
    "CAMERA_REBOOTING SUCCESS FAILURE NO_GPU_COMPATIBLE NOT_ENOUGH_GPU_MEMORY CAMERA_NOT_DETECTED",
    start=-5,
)


@pytest.fixture
def device(monkeypatch):
    fake = SimpleNamespace(opening=Code.SUCCESS, grabbing=Code.SUCCESS, wish=None, count=0)

    class InitParameters:
        def set_from_serial_number(self, serial_number):
            self.serial = serial_number

    class Mat:
        data = np.zeros((4, 6, 4), np.uint8)

        def get_data(self, memory_type=None, deep_copy=False):
            return self.data

    class Camera:
        def open(self, py_init=None):
            fake.wish = py_init
            return fake.opening

        def grab(self, py_runtime=None):
            fake.count += 1
            return fake.grabbing

        def retrieve_image(self, py_mat, view=None, mem_type=None, resolution=None):
            py_mat.data[:] = view.value, 0, fake.count, 255
            return Code.SUCCESS

        def close(self):
            fake.wish = None

    names = {cls.__name__: cls for cls in (InitParameters, Mat, Camera, Code)}
    enums = {"RESOLUTION": "HD720 VGA", "DEPTH_MODE": "NONE NEURAL", "VIEW": "LEFT RIGHT"}
    provide(monkeypatch, {"pyzed.sl": names | {k: enum.Enum(k, v) for k, v in enums.items()}})
    return fake


def connected(**keys):
    camera = Zed(Zed.Config(**keys))
    camera.connect()
    return closing(camera)


def test_frames_are_rgb_copies_from_the_chosen_eye(device):
    device.opening = Code.POTENTIAL_CALIBRATION_ISSUE
    with connected(serial=123, resolution="672,376", eye="right") as camera:
        assert (device.wish.serial, device.wish.camera_resolution.name) == (123, "VGA")
        first, second = camera.read(), camera.read()
    assert (first[0, 0].tolist(), second[0, 0].tolist()) == ([2, 0, 2], [3, 0, 2])
    assert device.wish is None


@pytest.mark.parametrize("code", [Code.CAMERA_REBOOTING, Code.CAMERA_NOT_DETECTED])
def test_unplugging_is_an_error(device, monkeypatch, code):
    with connected(serial=123) as camera:
        monkeypatch.setattr(blocking, "STALL", 0.05)
        device.grabbing = code
        with pytest.raises(DeviceError, match=r"ZED 123 failed .* Check its cable"):
            camera.read()


def test_one_that_does_not_open_says_why(device):
    device.opening = Code.NO_GPU_COMPATIBLE
    with pytest.raises(DeviceError, match="NO_GPU_COMPATIBLE"):
        connected()


def test_a_missing_sdk_or_mode_says_what_to_do():
    with pytest.raises(InputError, match=r"get_python_api\.py"):
        connected()
    with pytest.raises(InputError, match=r"choose from \[672, 376\]"):
        validate(Zed.Config, {"resolution": [640, 480]})
