"""One eye of a Stereolabs ZED camera, rectified."""

from typing import Any, Literal

import numpy as np
from pydantic import Field, PositiveInt, field_validator

from etude.core.config import Config
from etude.robots.cameras.blocking import BlockingCamera, Resolution
from etude.robots.vendor import import_sdk

MODES = {
    (672, 376): "VGA",
    (960, 600): "SVGA",
    (1280, 720): "HD720",
    (1920, 1080): "HD1080",
    (1920, 1200): "HD1200",
    (2208, 1242): "HD2K",
}
INSTALL = (
    "Install the ZED SDK from https://www.stereolabs.com/developers/release, which needs CUDA, "
    "and run `python /usr/local/zed/get_python_api.py` in this environment."
)
FIX = "Check its cable and `serial`, and that ZED_Explorer shows it at this `resolution`."


class ZedConfig(Config):
    serial: PositiveInt | None = None
    """Needed when there are several."""
    resolution: Resolution = Field([1280, 720])
    """Width and height."""
    fps: PositiveInt = 30
    eye: Literal["left", "right"] = "left"

    @field_validator("resolution")
    @classmethod
    def _is_a_mode(cls, resolution: list[int]) -> list[int]:
        if tuple(resolution) not in MODES:
            raise ValueError(f"choose from {', '.join(str(list(mode)) for mode in MODES)}.")
        return resolution


class Zed(BlockingCamera):
    Config = ZedConfig

    def __init__(self, config: ZedConfig) -> None:
        super().__init__(config, f"The ZED {config.serial or 'camera'}", FIX)

    def open(self) -> Any:
        self._sl = sl = import_sdk("pyzed.sl", INSTALL)
        wish, camera = sl.InitParameters(), sl.Camera()
        if self.config.serial:
            wish.set_from_serial_number(self.config.serial)
        width, height = self.config.resolution
        wish.camera_resolution = sl.RESOLUTION[MODES[width, height]]
        wish.camera_fps, wish.depth_mode = self.config.fps, sl.DEPTH_MODE.NONE
        wish.async_grab_camera_recovery = True  # or `grab` blocks while it is unplugged
        if (status := camera.open(wish)).value > 0:  # warnings are below zero
            camera.close()
            raise OSError(status.name)
        self._image = sl.Mat()
        return camera

    def grab(self, handle: Any) -> np.ndarray | None:
        sl = self._sl
        if (status := handle.grab()).value > 0:
            raise OSError(status.name)
        if status in (sl.ERROR_CODE.CAMERA_REBOOTING, sl.ERROR_CODE.CORRUPTED_FRAME):
            return None
        if handle.retrieve_image(self._image, sl.VIEW[self.config.eye.upper()]).value > 0:
            return None
        return self._image.get_data()[..., 2::-1].copy()  # from BGRA

    def release(self, handle: Any) -> None:
        handle.close()
