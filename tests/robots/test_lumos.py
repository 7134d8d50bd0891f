"""The real OpenCV, but for a capture that acts as RLinf a3816b596 says in lumos_camera.py."""

from contextlib import closing
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from etude.robots.cameras import blocking
from etude.robots.cameras.lumos import Lumos
from etude.robots.parts import DeviceError


@pytest.fixture
def device(monkeypatch):
    planes = cv2.cvtColor(np.full((1280, 1280, 3), (200, 90, 20), np.uint8), cv2.COLOR_RGB2YUV_I420)
    fake = SimpleNamespace(frames=[planes.reshape(1, -1)] * 2, settings={}, fixed={})

    class VideoCapture:
        def __init__(self, index, apiPreference):
            fake.opened = index, apiPreference

        def isOpened(self):
            return True

        def set(self, propId, value):
            fake.settings[propId] = value

        def get(self, propId):
            return float((fake.settings | fake.fixed)[propId])

        def read(self):
            return (True, fake.frames.pop(0)) if fake.frames else (False, None)

        def release(self):
            fake.opened = None

    monkeypatch.setattr(cv2, "VideoCapture", VideoCapture)
    return fake


def test_planes_become_rgb_and_torn_ones_are_skipped(device, monkeypatch):
    device.frames.insert(1, np.zeros((1, 100), np.uint8))
    with closing(Lumos(Lumos.Config(device=2))) as camera:
        camera.connect()
        assert device.opened == (2, cv2.CAP_V4L2)
        assert device.settings[cv2.CAP_PROP_CONVERT_RGB] == 0
        image = camera.read()
        assert image.shape == (1280, 1280, 3)
        assert image[7, 7].tolist() == pytest.approx([200, 90, 20], abs=3)
        monkeypatch.setattr(blocking, "STALL", 0.05)
        with pytest.raises(DeviceError, match="Lumos camera 2 failed"):
            camera.read()


def test_another_camera_is_refused_before_it_can_hang(device):
    device.fixed[cv2.CAP_PROP_FRAME_HEIGHT] = 720
    with pytest.raises(DeviceError, match="does not offer YU12"):
        Lumos(Lumos.Config(device=0)).connect()
    assert (device.opened, len(device.frames)) == (None, 2)
