"""The colour stream of a RealSense camera."""

from typing import Any

import numpy as np
from pydantic import Field, PositiveInt

from etude.core.config import Config
from etude.core.errors import require
from etude.robots.cameras.blocking import BlockingCamera, Resolution
from etude.robots.parts import DeviceError

FIX = (
    "Check that it is on a USB 3 port and that nothing else uses it. "
    "`rs-enumerate-devices` lists the values that it has for `resolution` and `fps`."
)


class RealSenseConfig(Config):
    serial: str | None = Field(None, coerce_numbers_to_str=True)
    """Needed when there are several. Quote one that starts with 0."""
    resolution: Resolution = Field([640, 480])
    """Width and height."""
    fps: PositiveInt = 30


class RealSense(BlockingCamera):
    Config = RealSenseConfig

    def __init__(self, config: RealSenseConfig) -> None:
        super().__init__(config, f"The RealSense {config.serial or 'camera'}", FIX)

    def open(self) -> Any:
        rs = require("pyrealsense2", "realsense")
        context = rs.context()
        serials = [device.get_info(rs.camera_info.serial_number) for device in context.devices]
        chosen = [serial for serial in serials if self.config.serial in (None, serial)]
        if len(chosen) != 1:
            fix = f"Set `serial` to one of: {', '.join(serials)}." if serials else "Plug it in."
            raise DeviceError(f"{self.name} {'is ambiguous' if chosen else 'is missing'}. {fix}")
        wish, pipeline = rs.config(), rs.pipeline(context)
        wish.enable_device(chosen[0])
        width, height = self.config.resolution
        wish.enable_stream(rs.stream.color, width, height, rs.format.rgb8, self.config.fps)
        pipeline.start(wish)
        return pipeline

    def grab(self, handle: Any) -> np.ndarray | None:
        found, frames = handle.try_wait_for_frames(100)
        # A view would keep one of the few buffers that the camera has.
        return np.array(frames.get_color_frame().get_data()) if found else None

    def release(self, handle: Any) -> None:
        handle.stop()
