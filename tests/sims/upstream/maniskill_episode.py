import json
import sys

import gymnasium as gym
import mani_skill.envs  # noqa: F401 - it registers the tasks
import numpy as np
from mani_skill.utils.common import flatten_state_dict

found = {}
for name, given in json.loads(sys.argv[1]).items():
    env = gym.make(given["task"], render_backend="cpu", **given["settings"])
    first = env.reset(seed=given["seed"])[0]
    later, rewards, terminated, _, infos = zip(*map(env.step, np.float32(given["actions"])))
    seen = [first, *later]
    columns = {"reward": rewards, "terminated": terminated, "state": seen}
    columns["success"] = [info["success"] for info in infos]
    if isinstance(first, dict):
        for camera in first["sensor_data"]:
            columns[camera] = [obs["sensor_data"][camera]["rgb"] for obs in seen]
        parts = [{"agent": obs["agent"], "extra": obs["extra"]} for obs in seen]
        columns["state"] = [flatten_state_dict(part, use_torch=True) for part in parts]
    found |= {f"{name} {key}": np.concatenate(values) for key, values in columns.items()}
np.savez("upstream.npz", **found)
