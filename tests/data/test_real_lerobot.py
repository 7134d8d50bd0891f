"""The real lerobot opens what Etude writes, and Etude opens what it writes, frame for frame.

LEROBOT_PYTHON names an interpreter with lerobot 0.7. Its environment's folder `v2.1` holds
lerobot 0.3, which writes that version.
"""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from etude.core.embodiment import Embodiment
from etude.core.errors import InputError
from etude.data.lerobot import Dataset, Writer, writer

pytestmark = pytest.mark.lerobot

PYTHON = Path(os.environ.get("LEROBOT_PYTHON", ".venv-lerobot/bin/python")).absolute()
CAMERA, STATE = "observation.images.", "observation.state"
EXTRA = ("next.reward", "next.done", "next.success", "intervention")
ARM = Embodiment({"top": [64, 96], "wrist": [64, 64]}, 3, 2, 30)
OURS = {
    "image": (ARM, False),
    "video": (ARM, True),
    "odd": (Embodiment({"top": [33, 47]}, 1, 1, 29.97), True),
    "blind": (Embodiment({}, 0, 2), False),
}


def lerobot(home, *words, old=False):
    assert PYTHON.exists(), f"There is no {PYTHON}. Set LEROBOT_PYTHON."
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(home / "hub")}
    path = {"PYTHONPATH": str(PYTHON.parents[1] / "v2.1") if old else ""}
    command = [PYTHON, Path(__file__).with_name("real_lerobot.py"), *words]
    done = subprocess.run(command, cwd=home, env=os.environ | offline | path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-4000:]


def recording(embodiment):
    # lerobot can't join an H.264 episode of one frame to the others.
    lengths = (7, 4, 9, 5) if embodiment is ARM else (7, 1, 12, 5)
    rng, total = np.random.default_rng(0), sum(lengths)
    frames = {
        "episode_index": np.repeat(range(len(lengths)), lengths),
        "task": np.array([["lift", "öffne 抽屉", "put down"][i // 5 % 3] for i in range(total)]),
        "action": rng.normal(size=(total, embodiment.action_size)).astype(np.float32),
        "next.reward": rng.random(total, np.float32),
    }
    frames |= {key: rng.random(total) < 0.5 for key in EXTRA[1:]}
    if embodiment.state_size:
        frames[STATE] = rng.normal(size=(total, embodiment.state_size)).astype(np.float32)
    for name, (height, width) in embodiment.cameras.items():
        # Smooth, so that video keeps it, and far from the frames before and after.
        slope = np.linspace(0, 30, height)[:, None, None] + np.linspace(0, 20, width)[:, None]
        level = 20 + (np.arange(total)[:, None, None, None] * 53 + [0, 25, 50]) % 160
        frames[CAMERA + name] = (level + slope).astype(np.uint8)
    return frames


def add(into, frames, rows):
    into.add(
        images={k.removeprefix(CAMERA): v[rows] for k, v in frames.items() if v.ndim == 4},
        state=frames[STATE][rows] if STATE in frames else np.zeros((rows.sum(), 0)),
        action=frames["action"][rows],
        instruction=frames["task"][rows].tolist(),
        columns={key: frames[key][rows] for key in EXTRA},
        notes={},
    )


def etude_writes(root, embodiment, video, frames):
    into = Writer(root, embodiment, video=video, notes={})
    for episode in np.unique(frames["episode_index"]):
        add(into, frames, frames["episode_index"] == episode)
    return into


def etude_reads(root):
    data, parts = Dataset(root), []
    for episode, length in data.lengths.items():
        parts.append(data.table(episode, data.columns) | {"task": data.instructions(episode)})
        for name in data.embodiment.cameras:
            pieces = [(start, min(start + 3, length)) for start in range(0, length, 3)]
            found = [data.images(episode, *piece, [name])[name] for piece in pieces]
            parts[-1][CAMERA + name] = np.concatenate(found)
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def assert_same(found, expected, pixel_error):
    for key, values in expected.items():
        if values.ndim == 4:
            assert found[key].shape == values.shape
            error = np.abs(found[key].astype(int) - values).mean((1, 2, 3))
            assert error.max() <= pixel_error, key
        else:
            np.testing.assert_array_equal(found[key].reshape(values.shape), values, key)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Every job is done here, since lerobot takes long to import."""
    home = tmp_path_factory.mktemp("lerobot")
    theirs = ["v3/image", "v3/av1", "v3/h264", "v3/hevc"]
    for name in [*theirs, "v2/image", "v2/av1", "appended"]:
        (home / name).parent.mkdir(exist_ok=True)
        np.savez(home / f"{name}.in.npz", **recording(ARM))
    lerobot(home, "write", "v2/image", "write", "v2/av1", old=True)
    shutil.copytree(home / "v2", home / "converted")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "FILES_PER_CHUNK", 3)
        patch.setattr(writer, "EPISODES_PER_LIST", 2)
        for name, (embodiment, video) in OURS.items():
            etude_writes(home / name, embodiment, video, recording(embodiment))
    etude_writes(home / "appended", ARM, False, recording(ARM))
    into = etude_writes(home / "killed", ARM, True, recording(ARM))
    before = (home / "killed/meta/info.json").read_bytes()
    add(into, recording(ARM), np.arange(25) < 4)
    (home / "killed/meta/info.json").write_bytes(before)  # all but the last step was done

    converted = ["converted/image", "converted/av1"]
    jobs = [("write", name) for name in theirs] + [("convert", name) for name in converted]
    jobs += [("append", "appended")]
    jobs += [("read", name) for name in [*theirs, *converted, *OURS, "killed", "appended"]]
    lerobot(home, *(word for command, name in jobs for word in (command, str(home / name))))
    return home


@pytest.mark.parametrize("name", [*OURS, "killed"])
def test_lerobot_reads_what_etude_writes(home, name):
    embodiment, video = OURS.get(name, (ARM, True))
    found = np.load(home / f"{name}.out.npz")
    assert_same(found, recording(embodiment), 4 if video else 0)
    assert_same(found, etude_reads(home / name), 0)


@pytest.mark.parametrize(
    "name", ["v3/image", "v3/av1", "v3/h264", "v3/hevc", "converted/image", "converted/av1"]
)
def test_etude_reads_what_lerobot_writes(home, name):
    found = etude_reads(home / name)
    assert Dataset(home / name).embodiment == ARM
    assert_same(found, recording(ARM), 0 if "image" in name else 8)
    assert_same(np.load(home / f"{name}.out.npz"), found, 0)


@pytest.mark.parametrize("kind", ["image", "av1"])
def test_etude_reads_what_an_older_lerobot_writes(home, kind):
    assert '"v2.1"' in (home / "v2" / kind / "meta/info.json").read_text()
    found = etude_reads(home / "v2" / kind)
    assert Dataset(home / "v2" / kind).embodiment == ARM
    assert_same(found, recording(ARM), 0 if kind == "image" else 8)
    assert_same(np.load(home / f"converted/{kind}.out.npz"), found, 0)


def test_statistics_are_lerobots(home):
    ours, theirs = (np.load(home / f"{name}.out.npz") for name in ("image", "v3/image"))
    assert set(ours) == set(theirs)
    for key in (key for key in theirs if key.startswith("stats/")):
        assert ours[key].shape == theirs[key].shape, key
        # Its quantiles come from histograms, and Etude's colours from fewer pixels.
        if CAMERA in key:
            np.testing.assert_allclose(ours[key], theirs[key], atol=0.02, err_msg=key)
        elif not key.split("/")[-1].startswith("q"):
            np.testing.assert_allclose(ours[key], theirs[key], atol=1e-5, err_msg=key)


def test_lerobot_appends_to_what_etude_writes(home):
    twice = {key: np.concatenate([values] * 2) for key, values in recording(ARM).items()}
    twice["episode_index"][25:] += 4
    assert_same(np.load(home / "appended.out.npz"), twice, 0)
    assert_same(etude_reads(home / "appended"), twice, 0)
    with pytest.raises(InputError, match="changed by another program"):
        Writer(home / "appended", ARM, video=False, notes={})
