"""What cameras share whose packages may block for as long as the device is silent."""

import time
from abc import abstractmethod
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveInt

from etude.robots.parts import Camera, DeviceError
from etude.robots.vendor import Caller, reporting

Resolution = Annotated[list[PositiveInt], Field(min_length=2, max_length=2)]
START, STALL = 15.0, 1.0
"""The seconds that opening may take, and a frame after the first."""


class BlockingCamera(Camera):
    """All calls to the package are on one thread, so closing never interrupts a read."""

    def __init__(self, config: Any, name: str, fix: str) -> None:
        super().__init__(config)
        self.name, self._fix = name, fix
        self._open: tuple[Caller, list[Any]] | None = None

    @abstractmethod
    def open(self) -> Any:
        """Return a handle."""

    @abstractmethod
    def grab(self, handle: Any) -> np.ndarray | None:
        """Return the next frame, or None if there is none yet."""

    @abstractmethod
    def release(self, handle: Any) -> None: ...

    def connect(self) -> None:
        self.close()
        caller, handles = self._open = Caller(), list[Any]()
        try:
            with reporting(self.name, self._fix):
                caller.call(lambda: handles.append(self.open()), START)
            self._next(5 * STALL)
        except BaseException:
            self.close()
            raise

    def read(self) -> np.ndarray:
        return self._next(STALL)

    def close(self) -> None:
        opened, self._open = self._open, None
        if opened:
            caller, handles = opened
            caller.finish(lambda: self.release(handles.pop()), 2 * STALL)

    def _next(self, seconds: float) -> np.ndarray:
        if (opened := self._open) is None:
            raise DeviceError(f"{self.name} is not connected. Connect it first.")
        (caller, handles), deadline = opened, time.monotonic() + seconds
        with reporting(self.name, self._fix):
            while (image := caller.call(lambda: self.grab(handles[0]), seconds)) is None:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"no frame for {seconds:g} s")
                time.sleep(0.01)
            return image
