"""The real pyspacemouse 2.1 and easyhid, over a stand-in for the C library hidapi."""

import struct
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from easyhid import easyhid

from etude.robots.parts import DeviceError
from etude.robots.teleop import spacemouse


class Hidapi:
    """One SpaceMouse Compact. Its axes are right, toward the user, and down."""

    def __init__(self):
        Path("hidraw").touch()
        self.reports, self.plugged, self.opened = [], True, 0
        self._path = easyhid.ffi.new("char[]", b"hidraw")
        fields = {"path": self._path, "vendor_id": 0x256F, "product_id": 0xC635}
        self._info = easyhid.ffi.new("struct hid_device_info*", fields)

    def push(self, shift=(0, 0, 0), turn=(0, 0, 0)):
        self.reports += [struct.pack("<B3h", 1, *shift), struct.pack("<B3h", 2, *turn)]

    def click(self, bit):
        self.reports += [bytes([3, 1 << bit]), bytes([3, 0])]

    def hid_enumerate(self, vendor, product):
        return self._info if self.plugged else easyhid.ffi.NULL

    def hid_open_path(self, path):
        self.opened += 1
        return self

    def hid_close(self, device):
        self.opened -= 1

    def hid_read(self, device, data, length):
        if not self.plugged:
            return -1
        report = self.reports.pop(0) if self.reports else b""
        easyhid.ffi.memmove(data, report, len(report))
        return len(report)

    def hid_free_enumeration(self, devices): ...

    def hid_set_nonblocking(self, device, nonblock):
        assert nonblock


@pytest.fixture
def hid(monkeypatch):
    monkeypatch.setattr(easyhid, "hidapi", Hidapi())
    yield easyhid.hidapi
    assert easyhid.hidapi.opened == 0


def connected(**keys):
    mouse = spacemouse.SpaceMouse(spacemouse.SpaceMouse.Config(**keys))
    mouse.connect()
    return closing(mouse)


@pytest.mark.parametrize(
    ("heading", "pushed", "expected"),
    [
        (0, (0, -350, 0), (1, 0, 0)),
        (0, (350, 0, 0), (0, -1, 0)),
        (0, (0, 0, -210), (0, 0, 0.5)),
        (np.pi / 2, (0, -500, 0), (0, 1, 0)),
    ],
)
def test_the_newest_report_gives_a_twist_in_the_base_frame(hid, heading, pushed, expected):
    with connected(device="hidraw", dead_zone=0.2, heading=heading) as mouse:
        hid.push((100, 100, 100))
        hid.push(pushed, pushed)
        intent = mouse.read()
    assert intent.engaged and intent.grip is None
    assert intent.twist == pytest.approx(expected * 2)


def test_it_stays_engaged_a_while_with_the_last_button(hid, monkeypatch):
    monkeypatch.setattr(spacemouse, "LINGER", 60)
    with connected() as mouse:
        hid.push((10, -10, 10))
        assert mouse.read().engaged is False
        for bit, grip in ((0, 0.0), (1, 1.0)):
            hid.click(bit)
            mouse.read()
            intent = mouse.read()
            assert (intent.engaged, intent.grip, intent.twist.any()) == (True, grip, False)
        monkeypatch.setattr(spacemouse, "LINGER", 0.001)
        intent = mouse.read()
        assert (intent.engaged, intent.grip) == (False, None)


def test_one_that_falls_silent_while_pushed_stops(hid, monkeypatch):
    monkeypatch.setattr(spacemouse, "SILENCE", 0.02)
    with connected() as mouse:
        hid.push((350, 0, 0))
        assert mouse.read().twist.any()
        time.sleep(0.03)
        assert not mouse.read().twist.any()


def test_unplugging_is_an_error(hid):
    with connected() as mouse:
        hid.plugged = False
        for call in (mouse.read, mouse.connect):
            with pytest.raises(DeviceError, match=r"SpaceMouse failed .* Plug it in"):
                call()
