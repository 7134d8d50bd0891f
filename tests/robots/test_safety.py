import contextlib
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.robots import IDEAL

import etude
from etude import NonFiniteError
from etude.robots.config import RobotConfig
from etude.robots.layout import Layout
from etude.robots.safety import Guard, Posture, Stopped

BOX = [[0.15, -0.05, 0.12], [0.3, 0.08, 0.27]]
LIMITS = {
    "low": [-0.2, -1, -1, -1, -9],
    "high": [0.25] * 5,
    "speed": 2,
    "step": 0.1,
    "workspace": BOX,
}
NUMBERS = st.one_of(st.floats(), st.floats(-2, 2))
OUTPUTS = st.lists(
    st.tuples(st.lists(NUMBERS, min_size=7, max_size=7), st.floats(0, 0.2), st.integers(1, 8)),
    min_size=1,
    max_size=8,
)


def guarded(control="joints", arms=("arm",), show=None):
    arms = dict.fromkeys(arms, IDEAL | {"limits": LIMITS})
    layout, clock = Layout(RobotConfig(arms=arms, control=control, tip_speed=3, joint_speed=9)), [0]
    layout.rig.connect()
    layout.spaces.begin()
    return layout, Guard(layout.rig.limbs, 1 / 30, show, lambda: clock[0]), clock


@pytest.mark.parametrize("control", ["joints", "joint_steps", "tip_steps", "pose_steps"])
@given(OUTPUTS, st.floats(0, 1))
def test_no_outputs_get_a_command_past_the_limits(control, outputs, follows):
    layout, guard, clock = guarded(control)
    guard.approve()
    (limb,), previous, waited = guard.limbs, np.zeros(5), 1
    limb.arm.follows, size = follows, layout.spaces.embodiment.action_size
    for numbers, seconds, times in outputs:
        for _ in range(times):
            clock[0] += seconds
            waited, measured, count = waited + seconds, limb.arm.position, len(limb.arm.sent)
            try:
                guard.move(layout.spaces.postures(np.array(numbers[:size])))
            except NonFiniteError:
                assert not np.isfinite(numbers[:size]).all() and len(limb.arm.sent) == count
                continue
            sent, slack = limb.arm.sent[-1], 1e-9
            assert (sent >= np.array([-0.2, -1, -1, -1, -2.7]) - slack).all()
            assert (sent <= 0.25 + slack).all()
            assert np.abs(sent - previous).max() <= 2 * min(waited, 1 / 30) + slack
            assert np.abs(sent - measured).max() <= 0.1 + slack
            tip = limb.arm.chain.tip(sent)[:3, 3]
            assert (tip >= BOX[0]).all() and (tip <= BOX[1]).all()
            assert 0 <= limb.gripper.opening <= 0.08
            previous, waited = sent, 0


@given(st.lists(st.floats(-1.5, 1.5), min_size=10, max_size=10))
def test_an_arm_that_was_pushed_out_can_only_come_back(numbers):
    _, guard, _ = guarded()
    envelope, (pushed, wanted) = guard.limbs[0].envelope, np.reshape(numbers, (2, 5))
    sent = envelope.admit(wanted, pushed, pushed, 1 / 30)

    def beyond(joints):
        return np.abs(joints - joints.clip(envelope.low, envelope.high))

    assert (beyond(sent) <= beyond(pushed) + 1e-12).all()
    assert envelope.outside(sent) <= envelope.outside(pushed)
    assert np.abs(sent - pushed).max() <= 2 / 30 + 1e-12


def test_what_is_allowed_passes_unchanged_and_the_rest_keeps_its_direction():
    envelope, rest = guarded()[1].limbs[0].envelope, np.zeros(5)
    near = np.array([0.01, -0.02, 0, 0.03, 0.05])
    np.testing.assert_allclose(envelope.admit(near, rest, rest, 1 / 30), near)
    np.testing.assert_allclose(envelope.admit(4 * near, rest, rest, 1 / 30), near * 4 / 3)


def test_nothing_passes_before_approval_or_after_a_stop():
    _, guard, clock = guarded()
    (limb,), wanted = guard.limbs, [Posture(np.full(5, 0.01), 0.0)]
    with pytest.raises(Stopped):
        guard.move(wanted)
    guard.hold()
    assert not limb.arm.sent
    guard.approve()
    guard.move(wanted)
    guard.stop("why")
    clock[0] += 1000
    with pytest.raises(Stopped):
        guard.move(wanted)
    guard.hold()
    assert len(limb.arm.sent) == 2  # it holds once
    guard.approve()
    assert limb.target.opening == limb.gripper.opening == 0  # it still grasps


def test_two_arms_move_together_or_not_at_all_and_hold_despite_each_other():
    _, guard, _ = guarded(arms=("left", "right"))
    guard.approve()
    (left, right), fine = guard.limbs, Posture(np.full(5, 0.01), 0.0)
    for wrong in (Posture(np.full(5, np.nan), 0.0), Posture(np.zeros(4), 0.0)):
        with pytest.raises(NonFiniteError, match="'right'"):
            guard.move([fine, wrong])
    assert not left.arm.sent
    guard.move([fine, fine])
    right.arm.hold = None
    guard.stop("why")
    assert len(left.arm.sent) == 2
    np.testing.assert_equal(right.arm.sent[1:], [right.measured.joints])  # the next best thing
    del right.arm.hold
    guard.hold()
    assert (len(left.arm.sent), len(right.arm.sent)) == (2, 3)


def test_a_stop_during_approval_enables_nothing_more():
    _, guard, _ = guarded()
    (limb,), stops = guard.limbs, []
    limb.arm.enable, limb.gripper.enable = lambda: stops.append("now"), None
    with pytest.raises(Stopped):
        guard.approve(unless=lambda: bool(stops))
    assert guard.stopped


def test_a_dry_run_shows_what_it_would_send():
    _, guard, _ = guarded(show=(shown := []).append)
    guard.limbs[0].arm.enable = None
    guard.approve()
    guard.move([Posture(np.array([0, 0, 0, 0, 9]), 1)])
    guard.stop("why")
    assert shown == ["Would send arm: +0.0000 +0.0000 +0.0000 +0.0000 +0.0667 +0.0800"]
    assert not guard.limbs[0].arm.sent


@pytest.mark.parametrize("control", ["joints", "joint_steps", "tip_steps"])
def test_the_action_that_is_reported_is_the_one_that_would_do_the_same(control):
    layout, guard, _ = guarded(control)
    guard.approve()
    spaces, before = layout.spaces, [guard.limbs[0].target]
    asked = np.array(spaces.embodiment.action_low)
    told = spaces.action(before, sent := guard.move(spaces.postures(asked)))
    assert np.abs(told - asked).max() > 0.01
    guard.limbs[0].target = before[0]
    tips = (guard.limbs[0].tip(each[0])[:3, 3] for each in (spaces.postures(told), sent))
    np.testing.assert_allclose(*tips, atol=5e-4)


def test_only_the_guard_commands_a_part():
    source = Path(etude.__file__).parent
    with contextlib.chdir(source):
        calls = re.compile(r"(?<!self)\.(command|enable)\(\w*")
        callers = {str(p) for p in Path().rglob("*.py") if calls.search(p.read_text())}
    drivers = ("robots/arms/", "robots/grippers/")
    outside = {name for name in callers if name.startswith(("robots", "envs", "sources", "run"))}
    assert {name for name in outside if not name.startswith(drivers)} == {"robots/safety.py"}
