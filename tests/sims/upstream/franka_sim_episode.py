import json
import os
import sys

import gym_hil  # noqa: F401
import gymnasium as gym
import numpy as np

given = json.loads(sys.argv[1])
env = gym.make(f"gym_hil/{given['task']}-v0", reset_delay_seconds=0, **given["options"])
np.random.seed(given["seed"])
first = env.reset(seed=given["seed"])[0]
later, rewards, ends, _, infos = zip(*map(env.step, np.float32(given["actions"])))
seen = [first, *later]
np.savez(
    "upstream.npz",
    state=[[*obs["agent_pos"], *obs.get("environment_state", ())] for obs in seen],
    reward=rewards,
    terminated=ends,
    success=[info["succeed"] for info in infos],
    **{name: [obs["pixels"][name] for obs in seen] for name in first.get("pixels", ())},
)
os._exit(0)  # the graphics context fails while the interpreter shuts down
