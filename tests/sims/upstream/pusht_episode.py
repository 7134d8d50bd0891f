import json
import sys

import gym_pusht  # noqa: F401
import gymnasium as gym
import numpy as np

given = json.loads(sys.argv[1])
env = gym.make("gym_pusht/PushT-v0", obs_type=given["obs_type"], disable_env_checker=True)
first = env.reset(**given["reset"])[0]
later, rewards, ends, _, infos = zip(*map(env.step, np.float32(given["actions"])))
seen = [first, *later]
if given["obs_type"] == "state":
    found = {"state": seen}
elif given["obs_type"] == "pixels_agent_pos":
    found = {"state": [o["agent_pos"] for o in seen], "image": [o["pixels"] for o in seen]}
else:
    found = {"state": [[*o["agent_pos"], *o["environment_state"]] for o in seen]}
success = [info["is_success"] for info in infos]
np.savez("upstream.npz", reward=rewards, terminated=ends, success=success, **found)
