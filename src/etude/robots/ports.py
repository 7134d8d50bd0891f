"""Says why a serial port can't be opened, which the vendors' packages don't."""

import errno

from etude.core.errors import first_line, require
from etude.robots.parts import DeviceError

_FIXES = {
    errno.ENOENT: "there is no such port. Plug it in, or set `port` to one in /dev/serial/by-id",
    errno.EACCES: "permission is denied. Run `sudo usermod -aG dialout $USER`, and log in again",
    errno.EAGAIN: "the port is in use. Give each device its own, and stop what else has it open",
}


def check_port(device: str, port: str, baud: int, extra: str) -> None:
    serial = require("serial", extra)
    try:
        serial.Serial(port, baud, exclusive=True).close()
    except (OSError, ValueError) as error:
        other = f"{first_line(error)}. Check that it is a serial port, and that it is free"
        reason = _FIXES.get(getattr(error, "errno", 0), other)
        raise DeviceError(f"Can't open {device}: {reason}.") from None
