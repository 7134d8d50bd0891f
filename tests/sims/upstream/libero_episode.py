"""One episode as openpi's examples/libero/main.py plays it, from LIBERO or one of its forks."""

import importlib
import json
import os
import pickle
import sys
import types
import zipfile

import numpy as np


def load(path, **_):
    with zipfile.ZipFile(path) as archive:
        return pickle.loads(archive.read(archive.namelist()[0]))


given = json.loads(sys.argv[1])
os.environ["LIBERO_CONFIG_PATH"] = os.path.abspath(given["module"])
envs = importlib.import_module(given["module"] + ".envs")
transforms = importlib.import_module("robosuite.utils.transform_utils")
sys.modules["torch"] = types.SimpleNamespace(load=load)  # all that `benchmark` takes from it
benchmark = importlib.import_module(given["module"] + ".benchmark")
del sys.modules["torch"]

suite, number = benchmark.get_benchmark_dict()[given["suite"]](), given["task"]
if "change" in given:  # LIBERO-Pro's suites differ from LIBERO's only in their folder
    folder = "{suite}_{change}".format(**given)
    suite.tasks[number] = suite.tasks[number]._replace(problem_folder=folder)
size, seed = given["size"], given["seed"]
env = envs.OffScreenRenderEnv(
    bddl_file_name=suite.get_task_bddl_file_path(number), camera_heights=size, camera_widths=size
)
env.env.object_property_initializers.clear()  # each reset adds them again, and they all draw
env.seed(max(seed, ~seed))
env.reset()
if seed < 0:
    env.set_init_state(suite.get_task_init_states(number)[~seed])
idle = [[0.0] * 6 + [-1.0]] * given["settle"]
steps = [env.step(action) for action in idle + given["actions"]]
seen, rewards, done, _ = zip(*steps[len(idle) - 1 :])
hands = [(o["robot0_eef_pos"], transforms.quat2axisangle(o["robot0_eef_quat"])) for o in seen]
np.savez(
    "upstream.npz",
    state=[np.concatenate([*hand, o["robot0_gripper_qpos"]]) for hand, o in zip(hands, seen)],
    reward=rewards[1:],
    success=done[1:],
    instruction=suite.get_task(number).language,
    **{c: [o[c + "_image"][::-1, ::-1] for o in seen] for c in ("agentview", "robot0_eye_in_hand")},
)
env.close()
