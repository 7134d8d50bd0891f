"""The Lumos camera, which streams raw I420 over V4L2, and hangs at any size but one."""

from typing import Any

import numpy as np
from pydantic import Field, PositiveInt

from etude.core.config import Config
from etude.robots.cameras.blocking import BlockingCamera
from etude.robots.cameras.uvc import FIX, capture, opencv

SIDE = 1280


class LumosConfig(Config):
    device: str = Field(coerce_numbers_to_str=True)
    """A name in /dev/v4l/by-id, which survives replugging, or a number or a path."""
    fps: PositiveInt = 30


class Lumos(BlockingCamera):
    Config = LumosConfig

    def __init__(self, config: LumosConfig) -> None:
        super().__init__(config, f"The Lumos camera {config.device}", FIX)

    def open(self) -> Any:
        self._cv2 = cv2 = opencv()
        needed = {
            "FOURCC": cv2.VideoWriter.fourcc(*"YU12"),
            "FRAME_WIDTH": SIDE,
            "FRAME_HEIGHT": SIDE,
        }
        settings = needed | {"CONVERT_RGB": 0, "FPS": self.config.fps, "BUFFERSIZE": 1}
        handle = capture(cv2, self.config.device, cv2.CAP_V4L2, settings)
        if any(handle.get(getattr(cv2, f"CAP_PROP_{key}")) != needed[key] for key in needed):
            handle.release()
            raise OSError(f"it does not offer YU12 at {SIDE}×{SIDE}, so it may be another camera")
        return handle

    def grab(self, handle: Any) -> np.ndarray | None:
        found, planes = handle.read()
        if not found or planes.size != SIDE * SIDE * 3 // 2:
            return None
        return self._cv2.cvtColor(planes.reshape(-1, SIDE), self._cv2.COLOR_YUV2RGB_I420)

    def release(self, handle: Any) -> None:
        handle.release()
