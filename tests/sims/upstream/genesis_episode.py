"""The task in Genesis alone: one environment, which settles after its cube has been placed."""

import json
import sys

import genesis as gs
import numpy as np
from genesis.utils.geom import transform_by_quat

given = json.loads(sys.argv[1])
gs.init(backend=gs.cpu, logging_level="error")
scene = gs.Scene(
    sim_options=gs.options.SimOptions(dt=0.01, substeps=4),
    rigid_options=gs.options.RigidOptions(box_box_detection=True),
    vis_options=gs.options.VisOptions(shadow=False),
    show_viewer=False,
)
scene.add_entity(gs.morphs.Plane())
robot = scene.add_entity(gs.morphs.MJCF(file="xml/franka_emika_panda/panda.xml"))
cube = scene.add_entity(gs.morphs.Box(size=(0.04, 0.04, 0.04), pos=(0.65, 0, 0.02)))
camera = scene.add_camera(res=(64, 64), pos=(3.5, 0, 2.5), lookat=(0, 0, 0.5), fov=30)
scene.build(n_envs=1)
robot.set_dofs_kp([4500, 4500, 3500, 3500, 2000, 2000, 2000, 100, 100])
robot.set_dofs_kv([450, 450, 350, 350, 200, 200, 200, 10, 10])
force = np.array([87, 87, 87, 87, 12, 12, 12, 100, 100])
robot.set_dofs_force_range(-force, force)
home = np.array([[0, -0.4, 0, -2.2, 0, 2, 0.8, 0.04, 0.04]])
cube.set_pos(np.array([[*given["cube"], 0.02]]))
robot.set_qpos(home)
hand, fingers = (
    robot.get_link("hand"),
    {robot.get_link(f"{s}_finger").idx for s in ("left", "right")},
)

states, images, rewards, grasps = [], [], [], []
for action in [home[0]] * 5 + given["actions"]:
    robot.control_dofs_position(np.array([action]))
    scene.step()
    parts = [hand.get_pos(), hand.get_quat(), robot.get_qpos()[:, 7:], cube.get_qpos()]
    state = np.concatenate(parts, 1)[0]
    tips = state[:3] + transform_by_quat(np.float32([0, 0, 0.11]), state[3:7])
    distance, contacts = np.linalg.norm(tips - state[9:12]), robot.get_contacts()
    touched = {link for side in ("link_a", "link_b") for link in contacts[side][0].tolist()}
    grasps.append(fingers <= touched and max(state[7:9]) < 0.04 and distance < 0.08)
    rewards.append(np.exp(-6 * distance) + 100 * grasps[-1])
    states.append(state)
    images.append(camera.render()[0])
np.savez(
    "upstream.npz",
    state=states[4:],
    front=images[4:],
    reward=np.diff([0, *rewards[5:]]),
    success=[all(grasps[step - 2 : step + 1]) for step in range(5, len(grasps))],
)
