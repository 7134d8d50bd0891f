import json
import sys

import metaworld
import numpy as np

given = json.loads(sys.argv[1])
benchmark = metaworld.MT1(given["task"], seed=42)
env = benchmark.train_classes[given["task"]]()
env.set_task(benchmark.train_tasks[given["state"]])
first = env.reset()[0]
states, rewards, _, _, infos = zip(*map(env.step, np.float32(given["actions"])))
np.savez(
    "upstream.npz", state=[first, *states], reward=rewards, success=[i["success"] for i in infos]
)
