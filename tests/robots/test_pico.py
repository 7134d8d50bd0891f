"""The real ZeroMQ on loopback. Messages are as RLinf a3816b596 reads them in pico_expert.py."""

import json
import threading
from contextlib import closing

import numpy as np
import pytest
import zmq

from etude.robots.kinematics import difference
from etude.robots.parts import DeviceError
from etude.robots.teleop import pico
from etude.robots.vendor import wait_until


def message(**changes):
    rest = {"position": [0, 1, 0], "orientation": [0, 0, 0, 1], "grip": 0.0, "trigger": 0.0}
    hands = {"left_controller": rest, "right_controller": rest | changes}
    return json.dumps({"headset_pose": [0, 1.6, 0, 0, 0, 0, 1], "buttons": {}} | hands).encode()


@pytest.fixture
def headset(monkeypatch):
    monkeypatch.setattr(pico, "STALE", 60)

    class Headset:
        sends = message()

    def publish():
        while not ended.wait(0.002):
            if (data := Headset.sends) is not None:
                socket.send(data)

    with zmq.Context() as context, context.socket(zmq.PUB) as socket:
        Headset.address = f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}"
        ended, thread = threading.Event(), threading.Thread(target=publish)
        thread.start()
        yield Headset
        ended.set()
        thread.join()


def connected(headset, **keys):
    hand = pico.Pico(pico.Pico.Config(address=headset.address, **keys))
    hand.connect()
    return closing(hand)


def after(headset, hand, trigger, **changes):
    """Return the intent once a message has arrived, which its trigger tells from the last."""
    headset.sends = message(trigger=trigger, **changes)
    assert wait_until(lambda: hand.read().grip == 1 - trigger, 5)
    return hand.read()


@pytest.mark.parametrize(("heading", "sign"), [(0, 1), (np.pi, -1)])
def test_its_pose_is_along_the_bases_axes(headset, heading, sign):
    with connected(headset, heading=heading) as right, connected(headset, hand="left") as left:
        start, tilted = right.read().pose, [np.sin(0.15), 0, 0, np.cos(0.15)]
        intent = after(headset, right, 0.25, position=[0.1, 1.2, -0.3], orientation=tilted, grip=1)
        assert intent.engaged and left.read().engaged is False
    forward_right_up = [0.3 * sign, -0.1 * sign, 0.2]
    assert difference(intent.pose, start) == pytest.approx([*forward_right_up, 0, -0.3 * sign, 0])


def test_the_clutch_takes_a_firm_squeeze_and_holds_with_less(headset):
    with connected(headset) as hand:
        grips = enumerate((0.8, 0.95, 0.8, 0.5), 1)
        engaged = [after(headset, hand, i / 8, grip=grip).engaged for i, grip in grips]
    assert engaged == [False, True, True, False]


def test_stale_data_disengages_until_a_new_squeeze(headset, monkeypatch):
    with connected(headset) as hand:
        assert after(headset, hand, 0.5, grip=1).engaged
        headset.sends = b"{}"
        with monkeypatch.context() as patch:
            patch.setattr(pico, "STALE", 0.05)
            assert wait_until(lambda: hand.read().engaged is False, 5)
        assert not after(headset, hand, 0.25, grip=1).engaged
        after(headset, hand, 0.75, grip=0)
        assert after(headset, hand, 1, grip=1).engaged


def test_malformed_messages_are_skipped(headset):
    wrong = [{"position": [np.nan, 0, 0]}, {"position": [1, 2]}, {"orientation": [0] * 4}]
    wrong += [{"position": [0, 0, 0]}, {"grip": None}, {"trigger": "x"}]
    with connected(headset) as hand:
        pose = hand.read().pose
        for headset.sends in (b"\xff", b"", b"[1]", b"[" * 9999, *(message(**w) for w in wrong)):
            for _ in range(4):
                assert hand.read().pose == pytest.approx(pose)
        assert after(headset, hand, 1).grip == 0


def test_silence_is_an_error(headset, monkeypatch):
    with connected(headset) as hand:
        headset.sends = None
        monkeypatch.setattr(pico, "GONE", 0.05)
        for call in (lambda: wait_until(lambda: hand.read() is None, 5), hand.connect):
            with pytest.raises(DeviceError, match=r"right controller at tcp.*vr_data_publisher"):
                call()
