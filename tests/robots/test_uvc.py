"""The real OpenCV, reading video files."""

import sys
import threading
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import pytest

from etude.core.errors import InputError
from etude.robots.cameras import blocking, uvc
from etude.robots.parts import DeviceError


@pytest.fixture
def video():
    writer = cv2.VideoWriter("red.avi", cv2.VideoWriter.fourcc(*"MJPG"), 30, (64, 48))
    for red in (50, 100, 150, 200):
        writer.write(np.full((48, 64, 3), (0, 0, red), np.uint8))
    writer.release()
    return "red.avi"


def connected(device):
    camera = uvc.Uvc(uvc.Uvc.Config(device=device, fps=200))
    camera.connect()
    return closing(camera)


def test_frames_are_new_and_rgb_until_they_end(video, monkeypatch):
    with connected(video) as camera:
        for red in (100, 150, 200):
            image = camera.read()
            assert (image.shape, image.dtype) == ((48, 64, 3), np.uint8)
            assert image.mean((0, 1)) == pytest.approx([red, 0, 0], abs=6)
        monkeypatch.setattr(blocking, "STALL", 0.1)
        with pytest.raises(DeviceError, match=r"camera red\.avi failed .* Check its cable"):
            camera.read()
        monkeypatch.setattr(blocking, "STALL", 1)
        camera.connect()
        assert camera.read()[..., 0].mean() == pytest.approx(100, abs=6)


def test_a_stable_name_is_looked_up(video, monkeypatch):
    monkeypatch.setattr(uvc, "BY_ID", Path("by-id"))
    uvc.BY_ID.mkdir()
    Path(video).rename("by-id/usb-wrist")
    with connected("usb-wrist") as camera:
        assert camera.read().shape == (48, 64, 3)


def test_a_read_that_hangs_is_an_error_and_ends_before_the_release(video, monkeypatch):
    resumed, released = threading.Event(), threading.Event()
    with connected(video) as camera:
        monkeypatch.setattr(blocking, "STALL", 0.03)
        camera.grab, camera.release = lambda _: resumed.wait(), lambda _: released.set()
        with pytest.raises(DeviceError, match="no answer within"):
            camera.read()
    assert not released.is_set()
    resumed.set()
    assert released.wait(5)


def test_a_missing_camera_or_package_is_an_error(monkeypatch):
    with pytest.raises(DeviceError, match="can't be opened"):
        connected("absent.avi")
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(InputError, match="the extra `cameras`"):
        connected("absent.avi")
