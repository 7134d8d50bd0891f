"""Run under an interpreter that has lerobot: real_lerobot.py COMMAND FOLDER [COMMAND FOLDER ...].

Frames come from FOLDER.in.npz, and what lerobot reads goes to FOLDER.out.npz.
"""

import sys
from pathlib import Path

import numpy as np
from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset

NAME = "etude/test"


def record(dataset, root):
    frames = dict(np.load(f"{root}.in.npz"))
    episodes, tasks = frames.pop("episode_index"), frames.pop("task")
    for episode in np.unique(episodes):
        for row in np.flatnonzero(episodes == episode):
            frame = {key: np.atleast_1d(values[row]) for key, values in frames.items()}
            if CODEBASE_VERSION == "v2.1":
                dataset.add_frame(frame, task=str(tasks[row]))
            else:
                dataset.add_frame(frame | {"task": str(tasks[row])})
        if CODEBASE_VERSION == "v2.1":
            # That release counts on NumPy to take an array of one number for the number.
            for key in (key for key, values in frames.items() if values.ndim == 1):
                dataset.episode_buffer[key] = [value[0] for value in dataset.episode_buffer[key]]
            dataset.save_episode()
        else:
            dataset.save_episode(parallel_encoding=False)
    if CODEBASE_VERSION != "v2.1":
        dataset.finalize()


def write(root):
    """The folder is named for its kind of camera: image, or a video codec."""
    features, options = {}, {}
    for key, values in np.load(f"{root}.in.npz").items():
        if values.ndim == 4:
            kind = "image" if root.name == "image" else "video"
            names = ["height", "width", "channels"]
            features[key] = {"dtype": kind, "shape": values.shape[1:], "names": names}
        elif key not in ("episode_index", "task"):
            shape = values.shape[1:] or (1,)
            features[key] = {"dtype": str(values.dtype), "shape": shape, "names": None}
    if root.name in ("h264", "hevc"):
        from lerobot.configs.video import RGBEncoderConfig

        options["rgb_encoder"] = RGBEncoderConfig(vcodec=root.name)
    record(LeRobotDataset.create(NAME, 30, features, root=root, **options), root)


def append(root):
    record(LeRobotDataset.resume(NAME, root=root), root)


def convert(root):
    from lerobot.scripts.convert_dataset_v21_to_v30 import convert_dataset

    convert_dataset(NAME, root=root, push_to_hub=False, force_conversion=True)


def read(root):
    dataset = LeRobotDataset(NAME, root=root, video_backend="pyav", return_uint8=True)
    frames = [dataset[i] for i in range(len(dataset))]
    found = {key: np.stack([np.asarray(frame[key]) for frame in frames]) for key in frames[0]}
    for key in dataset.meta.camera_keys:
        pixels = found[key] if found[key].dtype == np.uint8 else (found[key] * 255).round()
        found[key] = pixels.astype(np.uint8).transpose(0, 2, 3, 1)
    for key, stats in dataset.meta.stats.items():
        found |= {f"stats/{key}/{name}": value for name, value in stats.items()}
    np.savez(f"{root}.out.npz", **found)


if __name__ == "__main__":
    commands = {command.__name__: command for command in (write, append, convert, read)}
    for name, folder in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        commands[name](Path(folder))
