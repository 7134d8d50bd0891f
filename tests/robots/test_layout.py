"""What follows from a robot's keys, without any process."""

import numpy as np
import pytest
from support.fake_servos import FakeSO101
from support.robots import CAMERA, IDEAL

import etude
from etude import InputError
from etude.core.embodiment import Embodiment
from etude.core.recipe import parse_arguments, read_recipe
from etude.robots import catalog
from etude.robots.config import RobotConfig
from etude.robots.layout import Layout
from etude.robots.units import Units
from etude.run.job import Job

ROBOTIQ = {"driver": "robotiq", "port": "none"}
CHAINLESS = {"driver": "support.robots:Chainless"}


def described(**keys):
    found = Layout(RobotConfig(**{"arms": {"arm": IDEAL}} | keys)).describe()
    return Embodiment(**found["embodiment"]), found["ranges"]


def test_two_arms_are_two_entries():
    arms = {"right": IDEAL | {"gripper": False}, "left": IDEAL, "gone": None}
    body, _ = described(arms=arms, control="tip_steps", state=["tip"], cameras={"top": CAMERA})
    assert body.action_names[2:5] == ["left_dz", "left_gripper.pos", "right_dx"]
    assert (body.action_size, body.state_size, body.cameras) == (7, 6, {"top": [16, 16]})
    assert body.action_high[:4] == pytest.approx([0.005, 0.005, 0.005, 0.08])


def test_every_driver_is_known_without_its_makers_package():
    for kind, drivers in catalog.DRIVERS.items():
        for name in drivers:
            with pytest.raises(InputError, match="Unknown key 'colour'"):
                catalog.read(kind, {"driver": name, "colour": "red"}, "part")


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"arms": {}}, "has no arm"),
        ({"arms": {"a": {"driver": "frnka"}}}, "arms.a.driver=frnka .* 'franka'"),
        ({"arms": {"a": {"driver": "pathlib:Path"}}}, "must subclass etude.robots.Arm"),
        ({"arms": {"a": IDEAL | {"limits": {"sped": 1}}}}, "arms.a: .* 'limits.speed'"),
        ({"arms": {"a": IDEAL | {"limits": {"low": [0]}}}}, "low has 1 numbers. Give 5"),
        ({"arms": {"a": IDEAL | {"limits": {"low": [10] * 5}}}}, "shoulder_pan no room"),
        ({"arms": {"a": IDEAL | {"home": [90, 0, 0, 0, 0]}}}, "beyond .* radians"),
        ({"arms": {"a": CHAINLESS | {"limits": {"workspace": [[0] * 3, [1] * 3]}}}}, "`urdf`"),
        ({"arms": {"a": CHAINLESS}, "control": "tip_steps"}, "`urdf`"),
        ({"task": {"goal": {"arn": [0, 0, 0]}}}, "Did you mean 'arm'"),
        ({"task": {"goal": {"arm": [22, 6, 12]}}}, "out of the arm's reach"),
        ({"arms": {"a": IDEAL | {"home": [0, 0, 0, 0, 0, 50]}}}, "beyond"),
        ({"arms": {"a": IDEAL | {"tip": "hand"}}}, "Set .*urdf too"),
        ({"state": []}, "would see nothing"),
        ({"operator": "scripted", "arms": {"a": IDEAL | {"gripper": ROBOTIQ}}}, "needs a person"),
        ({"cameras": {"c": {"driver": "mujoco"}}}, "sees only an arm with that driver"),
        ({"operator": "scripted", "arms": {"a": {"driver": "piper"}}}, "needs a person"),
    ],
)
def test_wrong_keys_are_refused(keys, said):
    with pytest.raises(InputError, match=said):
        described(**keys)


def test_a_robots_keys_merge_unless_a_part_gets_another_driver():
    def arms(*words):
        draft = read_recipe("mujoco-arm", {"algorithm.name": "sac"} | parse_arguments(words))
        return Job(draft).recipe.env.robot

    robot = arms("env.robot.arms.arm.limits.speed=0.5", "env.robot.cameras.front=null")
    assert robot.arms["arm"]["limits"].keys() == {"workspace", "speed"}
    assert robot.cameras == {"front": None}
    assert arms("env.robot.arms.arm={driver: piper}").arms == {"arm": {"driver": "piper"}}
    fleet = arms("env.robot.fleet=[{}, {arms.arm.tool: [0, 0, 1]}]").members()
    assert fleet[1]["arms"]["arm"] == fleet[0]["arms"]["arm"] | {"tool": [0, 0, 1]}


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"algorithm.name": "ppo"}, "Use the recipe rlpd"),
        ({"algorithm.name": "dagger"}, "Use the recipe rlpd"),
        ({"train.max_staleness": 1}, "newest whole weights"),
        ({"env.workers": 2}, "for simulators"),
        ({"env.robot.watchdog": 0.05}, "under three periods"),
        ({"env.robot.dry_run": True}, "nothing to record or to learn"),
        ({"env.robot.dry_run": True, "env.robot.url": "127.0.0.1:1"}, "would move despite"),
        ({"env.robot.url": "http://127.0.0.1:1"}, "HOST:PORT"),
    ],
)
def test_what_a_robot_cannot_do_is_refused_before_it_starts(keys, said):
    with pytest.raises(InputError, match=said):
        etude.train("mujoco-arm", {"algorithm.name": "sac", "train.steps": 1} | keys)


def test_lerobots_units_are_converted():
    """The pan's range is 758 to 3292 ticks, and the gripper's 2030 to 3470."""
    with FakeSO101() as fake:
        arm = {
            "driver": "so101",
            "port": fake.port,
            "calibration": fake.write_calibration("c.json"),
        }
    body, ranges = described(arms={"arm": arm}, state=["tip", "joints"])
    pan, jaw = 1267 * 2 * np.pi / 4095, ranges[-1]
    si = np.array([pan / 2, 0, 0, 0, 0, jaw[0] + 0.25 * (jaw[1] - jaw[0])])
    for unit, expected in (("Degrees", 633.5 * 360 / 4095), ("±100", 50)):
        units = Units(body, ranges, [*[unit] * 5, "0..100"])
        np.testing.assert_allclose(
            theirs := units.action(si), [expected, 0, 0, 0, 0, 25], atol=1e-4
        )
        np.testing.assert_allclose(units.to_si(theirs), si, atol=1e-6)
        np.testing.assert_allclose(
            units.state(np.append([1, 2, 3], si)), [1, 2, 3, *theirs], 1e-6, 1e-4
        )
    assert units.embodiment.action_low == pytest.approx([-100] * 5 + [0], abs=1e-4)


@pytest.mark.parametrize(
    ("control", "units", "said"),
    [
        ("joints", ["ticks"], "does not move, as 'ticks' is no unit"),
        ("joints", ["deg"], "'deg' is no unit for its gripper"),
        ("joints", ["deg", "deg"], "has 2 units"),
        ("joint_steps", ["deg"], "Only positions are converted"),
    ],
)
def test_unknown_units_are_refused(control, units, said):
    with pytest.raises(InputError, match=said):
        Units(*described(control=control), units)
