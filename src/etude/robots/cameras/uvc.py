"""Any camera that OpenCV can open, or a video file in its place."""

import os
import time
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, PositiveInt

from etude.core.config import Config
from etude.core.errors import require
from etude.robots.cameras.blocking import BlockingCamera, Resolution

BY_ID = Path("/dev/v4l/by-id")
FIX = f"Check its cable, that nothing else uses it, and that `device` is one of {BY_ID}."


def opencv() -> Any:
    # A silent camera would keep its device busy for ten seconds.
    os.environ.setdefault("OPENCV_VIDEOIO_V4L_SELECT_TIMEOUT", "1")
    return require("cv2", "cameras")


def capture(cv2: Any, device: str, backend: int, settings: dict[str, float]) -> Any:
    """Open a number, a path or a name in `BY_ID`, and ask for settings in their order."""
    path = str(BY_ID / device) if (BY_ID / device).exists() else device
    handle = cv2.VideoCapture(int(device) if device.isdecimal() else path, backend)
    if not handle.isOpened():
        raise OSError("it can't be opened")
    for name, value in settings.items():
        handle.set(getattr(cv2, f"CAP_PROP_{name}"), value)
    return handle


class UvcConfig(Config):
    device: str = Field(coerce_numbers_to_str=True)
    """A name in /dev/v4l/by-id, which survives replugging, or a number, a path or a video file."""
    resolution: Resolution = Field([640, 480])
    """The width and height to ask for. The camera takes the nearest that it has."""
    fps: PositiveInt = 30
    fourcc: str = Field("MJPG", min_length=4, max_length=4)
    """The format on the cable. YUYV is lossless, but few such cameras fit on one bus."""


class Uvc(BlockingCamera):
    Config = UvcConfig

    def __init__(self, config: UvcConfig) -> None:
        super().__init__(config, f"The camera {config.device}", FIX)

    def open(self) -> Any:
        self._cv2 = cv2 = opencv()
        self._is_file, self._due = Path(self.config.device).is_file(), 0.0
        settings = {
            "FOURCC": cv2.VideoWriter.fourcc(*self.config.fourcc),
            "FRAME_WIDTH": self.config.resolution[0],
            "FRAME_HEIGHT": self.config.resolution[1],
            "FPS": self.config.fps,
        }
        return capture(cv2, self.config.device, cv2.CAP_ANY, {} if self._is_file else settings)

    def grab(self, handle: Any) -> np.ndarray | None:
        if self._is_file:
            time.sleep(max(0.0, self._due - time.monotonic()))
            self._due = time.monotonic() + 1 / self.config.fps
        found, image = handle.read()
        return self._cv2.cvtColor(image, self._cv2.COLOR_BGR2RGB) if found else None

    def release(self, handle: Any) -> None:
        handle.release()
