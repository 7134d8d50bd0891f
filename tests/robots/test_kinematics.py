from pathlib import Path

import mujoco
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from etude import InputError
from etude.robots import kinematics
from etude.robots.arms.mujoco import MujocoArm
from etude.robots.kinematics import Chain

INERTIA = '<inertia ixx="1" iyy="1" izz="1" ixy="0" ixz="0" iyz="0"/>'
MASS = f'<inertial><mass value="1"/>{INERTIA}</inertial>'
JOINTS = [
    ("revolute", '<origin xyz="0 .1 .2" rpy=".3 -.4 .5"/><axis xyz="0 2 0"/>'),
    ("fixed", '<origin xyz=".1 0 0" rpy="1 0 0"/>'),
    ("prismatic", '<origin xyz="0 0 .3"/><axis xyz="0 .6 .8"/>'),
    ("revolute", '<origin rpy="0 1 2"/><axis xyz="1 0 0"/>'),
]
URDF = "".join(
    f'<link name="l{n + 1}">{MASS}</link><joint name="j{n}" type="{kind}"><parent link="l{n}"/>'
    f'<child link="l{n + 1}"/>{inner}<limit lower="-3" upper="3" effort="1" velocity="1"/></joint>'
    for n, (kind, inner) in enumerate(JOINTS)
)
URDF = f'<?xml version="1.0"?>\n<robot name="r"><link name="l0"/>{URDF}</robot>'


@given(st.integers(0, 2**32), st.sampled_from([0, 1e-9, 0.3, 3.0, np.pi - 1e-8, np.pi]))
def test_rotations_are_scipys(seed, angle):
    axis = np.random.default_rng(seed).normal(size=3)
    matrix = kinematics.rotation(vector := angle * axis / np.linalg.norm(axis))
    np.testing.assert_allclose(matrix, Rotation.from_rotvec(vector).as_matrix(), atol=1e-12)
    again = kinematics.rotation(kinematics.rotation_vector(matrix))
    np.testing.assert_allclose(again, matrix, atol=1e-6)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_urdf_is_read_as_mujoco_reads_it(encoding):
    Path("arm.urdf").write_text(URDF, encoding, newline="\r\n")
    data = mujoco.MjData(model := mujoco.MjModel.from_xml_string(URDF))
    data.qpos = [0.4, -0.2, 1.1]
    mujoco.mj_kinematics(model, data)
    tip = Chain.from_urdf(Path("arm.urdf"), "l4").tip(data.qpos)
    np.testing.assert_allclose(tip[:3, 3], data.body("l4").xpos, atol=1e-9)
    np.testing.assert_allclose(tip[:3, :3].ravel(), data.body("l4").xmat, atol=1e-9)


def test_a_wrong_urdf_is_refused():
    Path("arm.urdf").write_text(URDF)
    with pytest.raises(InputError, match="Did you mean 'l4'"):
        Chain.from_urdf(Path("arm.urdf"), "L4")
    Path("arm.urdf").write_text(URDF.replace("0 0 .3", "${height}"))
    with pytest.raises(InputError, match="without xacro"):
        Chain.from_urdf(Path("arm.urdf"), "l4")


def test_the_mujoco_arms_chain_is_that_of_its_model():
    (arm := MujocoArm(MujocoArm.Config())).connect()
    arm.data.qpos[:5] = joints = np.array([0.5, -0.3, 0.8, -1.0, 2.0])
    mujoco.mj_kinematics(arm.model, arm.data)
    wrist = arm.data.body(arm.model.joint("wrist_roll").bodyid[0])
    expected = wrist.xpos + wrist.xmat.reshape(3, 3) @ [0.07, 0, 0]
    np.testing.assert_allclose(arm.chain.tip(joints)[:3, 3], expected, atol=1e-9)


def test_a_near_pose_is_reached():
    chain, joints = MujocoArm.chain, np.array([0.2, -0.2, 0.3, 0.5, 0.1])
    goal = chain.tip(joints + 0.03)
    assert np.abs(kinematics.difference(goal, chain.tip(chain.reach(joints, goal)))).max() < 1e-4
