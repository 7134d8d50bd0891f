"""Drawing changes the simulation, so the first frame is from an episode of its own."""

import json
import os
import sys

import gymnasium as gym
import gymnasium_robotics  # noqa: F401
import numpy as np

given = json.loads(sys.argv[1])
size = {"width": given["size"], "height": given["size"]}
env = gym.wrappers.FlattenObservation(gym.make(given["task"], render_mode="rgb_array", **size))
env.reset(seed=given["seed"])
frame = env.render()
first = env.reset(seed=given["seed"])[0]
later, rewards, ends, _, infos = zip(*map(env.step, np.float32(given["actions"])))
np.savez(
    "upstream.npz",
    state=[first, *later],
    reward=rewards,
    terminated=ends,
    success=[i.get("is_success", i.get("success", not i.get("tasks_to_complete"))) for i in infos],
    scene=[frame, env.render()],
)
if hasattr(env.unwrapped, "tmp_xml_file_path"):
    os.remove(env.unwrapped.tmp_xml_file_path)
os._exit(0)  # the graphics context fails while the interpreter shuts down
