import errno
import io
import itertools
import json
import os
import pickle
import shutil
import tracemalloc
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from etude.core.embodiment import Embodiment
from etude.core.errors import DamagedError, InputError, NonFiniteError
from etude.data.lerobot import Dataset, Writer, files, tables, writer

ROOT = Path("set")
TOP, STATE = "observation.images.top", "observation.state"
ARM = Embodiment(
    {"top": [16, 24]},
    3,
    2,
    20,
    ["a", "b", "c"],
    ["x", "y"],
    ["m", "m"],
    "relative",
    [-9, -9],
    [9, 9],
)
LENGTHS = [5, 14, 6]
TABLE, VIDEO = "data/chunk-000/file-000.parquet", f"videos/{TOP}/chunk-000/file-000.mp4"
LIST = "meta/episodes/chunk-000/file-000.parquet"


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


def pictures(numbers, size=(16, 24)):
    """Flat frames, whose colour tells their number even after compression."""
    colours = 20 + np.asarray(numbers)[:, None] % 25 * 8 + [0, 10, 20]
    return np.tile(colours[:, None, None].astype(np.uint8), (1, *size, 1))


def assert_shows(frames, numbers, size=(16, 24)):
    assert frames.dtype == np.uint8
    np.testing.assert_allclose(frames.astype(int), pictures(numbers, size), atol=3)


def episode(number, embodiment=ARM, length=4):
    rng = np.random.default_rng(number)
    shown = range(number, number + length)
    return {
        "images": {name: pictures(shown, size) for name, size in embodiment.cameras.items()},
        "state": rng.normal(size=(length, embodiment.state_size)).astype(np.float32),
        "action": rng.normal(size=(length, embodiment.action_size)).astype(np.float32),
        "instruction": ["öffne"] + [f"task {number}"] * (length - 1),
        "columns": {
            "next.reward": rng.random(length, np.float32),
            "next.done": np.eye(length)[-1] > 0,
        },
        "notes": {"last": number},
    }


def write(numbers, root=ROOT, embodiment=ARM, video=False):
    into = Writer(root, embodiment, video=video, notes={})
    for number in numbers:
        into.add(**episode(number, embodiment))
    return into


def contents(root):
    return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}


def edit(name, change):
    data = json.loads((ROOT / name).read_text())
    data.update(change) if isinstance(change, dict) else change(data)
    (ROOT / name).write_text(json.dumps(data))


def put(name, data, **options):
    (path := ROOT / name).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(data, dict | pa.Table):
        pq.write_table(pa.table(data), path, **options)
    elif isinstance(data, list):
        path.write_text("".join(json.dumps(row) + "\n" for row in data))
    else:
        path.write_bytes(data)


def set_column(name, column, values):
    put(name, pq.read_table(ROOT / name).to_pydict() | {column: values})


def mp4(frames, codec="libx264", start=0, **options):
    with av.open(buffer := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream(codec, 30, options=options, height=64, width=64)
        for number, pixels in enumerate(frames, start):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = number, Fraction(1, 30)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return buffer.getvalue()


def png(frame):
    Image.fromarray(frame).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def foreign(version="v3.0", kind="video", start=0, **encoder):
    """Lay out a data set as other programs do: frame i shows i, and has the action [i, -i]."""
    ends = np.cumsum([0, *LENGTHS]).tolist()
    frames, old = pictures(range(ends[-1]), (64, 64)), version == "v2.1"
    columns = {
        "action": [[float(i), -float(i)] for i in range(ends[-1])],
        "timestamp": np.concatenate([np.arange(n, dtype=np.float32) / 30 for n in LENGTHS]),
        "episode_index": np.repeat(range(3), LENGTHS),
        "task_index": np.arange(ends[-1]) % 2,
    }
    features = {key: {"dtype": "float32", "shape": [1]} for key in columns}
    features["action"] |= {"shape": [2], "names": {"motors": ["x", "y"]}}
    features[TOP] = {"dtype": kind, "shape": [64, 64, 3]}
    if kind == "image":
        columns[TOP] = [{"bytes": png(frame), "path": "a.png"} for frame in frames]
    info = {"codebase_version": version, "fps": 30, "total_episodes": 3, "features": features}
    listed = {"episode_index": [0, 1, 2], "length": LENGTHS}
    if old:
        chunk, file = "chunk-{episode_chunk:03d}", "episode_{episode_index:06d}"
        data, video = f"data/{chunk}/{file}.parquet", f"videos/{chunk}/{{video_key}}/{file}.mp4"
        for i, (a, b) in enumerate(itertools.pairwise(ends)):
            place = {"episode_chunk": i // 2, "episode_index": i, "video_key": TOP}
            put(data.format(**place), pa.table(columns)[a:b])
            if kind == "video":
                put(video.format(**place), mp4(frames[a:b]))
        put("meta/episodes.jsonl", pa.table(listed).to_pylist())
        put(
            "meta/tasks.jsonl",
            [{"task_index": 1, "task": "odd"}, {"task_index": 0, "task": "even"}],
        )
    else:
        file = "chunk-{chunk_index:03d}/file-{file_index:03d}"
        data, video = f"data/{file}.parquet", f"videos/{{video_key}}/{file}.mp4"
        put(TABLE, columns, row_group_size=8)
        if kind == "video":
            put(VIDEO, mp4(frames, start=start, **encoder))
        for prefix, key in itertools.product(["data", f"videos/{TOP}"], ["chunk", "file"]):
            listed[f"{prefix}/{key}_index"] = [0, 0, 0]
        put(LIST, listed | {f"videos/{TOP}/from_timestamp": np.float32(ends[:3]) / 30 + start / 30})
        put("meta/tasks.parquet", {"task_index": [0, 1], "__index_level_0__": ["even", "odd"]})
    put("meta/info.json", [info | {"chunks_size": 2, "data_path": data, "video_path": video}])


def read_all(root=ROOT):
    data = Dataset(root)
    for index, length in data.lengths.items():
        data.table(index, data.columns)
        data.instructions(index)
        data.images(index, 0, length, data.embodiment.cameras)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("kind", ["video", "image"])
def test_both_versions_are_read(version, kind, monkeypatch):
    monkeypatch.setattr(tables, "BLOCK_BYTES", 48)
    foreign(version, kind)
    data = pickle.loads(pickle.dumps(Dataset("set")))
    assert data.embodiment == Embodiment({"top": [64, 64]}, 0, 2, 30, action_names=["x", "y"])
    assert data.lengths == dict(enumerate(LENGTHS))
    assert data.columns == {"action", "timestamp", "episode_index", "task_index"}
    for index, first in [(2, 19), (0, 0), (1, 5), (1, 5)]:
        numbers = range(first, first + LENGTHS[index])
        table = data.table(index, ["action", "episode_index"])
        assert table["action"].dtype == np.float32
        assert table["action"].tolist() == [[i, -i] for i in numbers]
        assert table["episode_index"].tolist() == [index] * len(numbers)
        assert data.instructions(index) == [["even", "odd"][i % 2] for i in numbers]
        assert_shows(data.images(index, 2, len(numbers), ["top"])["top"], numbers[2:], (64, 64))
        table["action"][:] = table["episode_index"][:] = 0  # the caller's own, not the cache's
    assert data.images(0, 2, 2, ["top"])["top"].shape == (0, 64, 64, 3)


@pytest.mark.parametrize(
    "encoder",
    [
        {"codec": "libsvtav1", "g": "8", "crf": "10", "preset": "12"},
        {"codec": "libx265", "x265-params": "keyint=6:bframes=4:b-adapt=0:qp=8:log-level=none"},
        {"codec": "libx264", "x264-params": "keyint=6:bframes=3:b-adapt=0:open-gop=1:qp=8"},
        {"codec": "libx264", "start": 30 * 3600},
    ],
)
def test_a_seek_finds_every_frame(encoder):
    foreign(**encoder)
    data = Dataset(ROOT)
    for frame in range(14):
        assert_shows(data.images(1, frame, frame + 1, ["top"])["top"], [5 + frame], (64, 64))


def test_cameras_and_names_are_read_as_they_are_published():
    foreign(kind="image")
    image = {"dtype": "image", "shape": [48, 64, 3]}
    features = {
        "observation.image": image | {"shape": [3, 48, 64], "names": ["height", "width", "rgb"]},
        "observation.images.a": image,
        "observation.a": image,
        "observation.images.far": image | {"info": {"is_depth_map": True}},
        "observation.images.old": image | {"video_info": {"video.is_depth_map": True}},
        "observation.depth": image | {"shape": [48, 64, 1]},
        STATE: {"dtype": "float64", "shape": [2], "names": {"second": 1, "first": 0}},
    }
    edit("meta/info.json", lambda info: info["features"].update(features))
    put("meta/etude.json", [{"format": 1, "action_mode": "absolute"}])
    found = Dataset(ROOT).embodiment
    assert list(found.cameras) == ["a", "image", "observation.a", "top"]
    assert found.cameras["image"] == found.cameras["a"] == [48, 64]
    assert (found.state_names, found.action_mode) == (["first", "second"], "absolute")


def test_images_stored_by_path_stay_inside_the_folder():
    foreign(kind="image")
    name = f"images/{TOP}/episode-000000/frame-000000.png"
    put(name, png(pictures([7], (64, 64))[0]))
    paths = [name, f"/where/it/was/recorded/{name}", "../outside.png", "gone.png"]
    set_column(TABLE, TOP, [{"bytes": None, "path": path} for path in (paths * 7)[:25]])
    data = Dataset(ROOT)
    assert_shows(data.images(0, 0, 2, ["top"])["top"], [7, 7], (64, 64))
    for frame, message in [(2, "outside the data set"), (3, r"gone\.png is missing")]:
        with pytest.raises(InputError, match=message):
            data.images(0, frame, frame + 1, ["top"])
    before = data.fingerprint()
    put(name, png(pictures([8], (64, 64))[0]))
    assert Dataset(ROOT).fingerprint() != before


def test_links_and_an_editors_line_ends_change_nothing():
    foreign("v2.1")
    before = Dataset(ROOT).fingerprint()
    for path in (ROOT / "meta").iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    shutil.copytree(ROOT.absolute(), "cache", copy_function=os.symlink)
    read_all("cache")
    assert Dataset("cache").fingerprint() == before


@pytest.mark.parametrize("budget", [2**20, 2048])
def test_the_fingerprint_follows_the_content(budget, monkeypatch):
    monkeypatch.setattr(files, "HASHED_BYTES", budget)
    foreign()
    seen = [Dataset(ROOT).fingerprint()]
    assert Dataset(shutil.copytree(ROOT, "copy")).fingerprint() == seen[0]
    for change in [
        lambda: set_column(TABLE, "action", [[1.0, 2.0]] * 25),
        lambda: put(VIDEO, mp4(pictures(range(1, 26), (64, 64)))),
        lambda: set_column("meta/tasks.parquet", "task", ["even", "other"]),
        lambda: edit("meta/info.json", {"fps": 31}),
        lambda: edit("meta/info.json", {"total_episodes": 2}),
    ]:
        change()
        seen.append(Dataset(ROOT).fingerprint())
    assert len(set(seen)) == len(seen)


def cut(name):
    os.truncate(ROOT / name, (ROOT / name).stat().st_size - 20)


def info(**change):
    edit("meta/info.json", change)


def feature(key, **change):
    edit("meta/info.json", lambda data: data["features"][key].update(change))


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
REFUSED_AT_ONCE = {
    "no folder set": lambda: shutil.rmtree(ROOT),
    "not a LeRobot data set": lambda: shutil.rmtree(ROOT / "meta"),
    "Did you mean set/inner": lambda: os.renames(ROOT / "meta", ROOT / "inner/meta"),
    "codebase_version 'v1.6'": lambda: info(codebase_version="v1.6"),
    "storage_format 'lance'": lambda: info(storage_format="lance"),
    "info.json is not valid JSON": lambda: cut("meta/info.json"),
    "info.json: 'fps' is wrong": lambda: info(fps=0),
    "no feature 'action'": lambda: info(features={}),
    "one vector of numbers": lambda: feature("action", shape=[2, 2]),
    "not an image's": lambda: feature(TOP, shape=[64]),
    "has no episodes": lambda: info(total_episodes=0),
    "lists 3 episodes.* counts 4": lambda: info(total_episodes=4),
    "lists two episodes as 1": lambda: set_column(LIST, "episode_index", [0, 1, 1]),
    "None as its 'length'": lambda: set_column(LIST, "length", [5, None, 6]),
    "no video_path": lambda: info(video_path=None),
    "'../x' leads outside": lambda: info(data_path="../x"),
    "'/x/0' leads outside": lambda: info(video_path="/x/{file_index}"),
    "can't fill in": lambda: info(data_path="{file_index.real}"),
    "etude.json has format 2": lambda: put("meta/etude.json", [{"format": 2, "new": 1}]),
    "action_low has 1": lambda: put("meta/etude.json", [{"format": 1, "action_low": [0]}]),
    "000.parquet is missing": lambda: (ROOT / TABLE).unlink(),
    "tasks.parquet is missing": lambda: (ROOT / "meta/tasks.parquet").unlink(),
    "lists no tasks": lambda: put("meta/tasks.parquet", {"task_index": [], "task": []}),
    "mp4 is missing": lambda: (ROOT / VIDEO).unlink(),
    "data/.* not a whole Parquet": lambda: cut(TABLE),
    "episodes/.* not a whole Parquet": lambda: cut(LIST),
    "not a whole MP4": lambda: cut(VIDEO),
    "mp4 is a Git LFS pointer": lambda: put(VIDEO, POINTER),
    "episodes/.* is a Git LFS pointer": lambda: put(LIST, POINTER),
}
REFUSED_WHEN_READ = {
    "does not hold episode 1": lambda: set_column(LIST, "length", [5, 13, 6]),
    "does not hold 3 number": lambda: feature("action", shape=[3]),
    "'action' of episode 0": lambda: set_column(TABLE, "action", [[1], [1, 2, 3]] + [[1, 2]] * 23),
    "NaN.* frame 0 of episode 0": lambda: set_column(TABLE, "action", [[0, np.nan]] * 25),
    "no column 'timestamp'": lambda: put(TABLE, pq.read_table(ROOT / TABLE).drop("timestamp")),
    "task_index 7": lambda: set_column(TABLE, "task_index", [7] * 25),
    "is 64×64.* says 32×64": lambda: feature(TOP, shape=[32, 64, 3]),
    "no frame at 0.667 s": lambda: put(VIDEO, mp4(pictures(range(20), (64, 64)))),
    "parquet is damaged": lambda: put(TABLE, b"PAR1" + bytes(40) + b"PAR1"),
}


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("sample"))
        foreign()
        return ROOT.absolute()


@pytest.mark.parametrize("message", REFUSED_AT_ONCE | REFUSED_WHEN_READ)
def test_a_fault_is_named(message, sample):
    shutil.copytree(sample, ROOT)
    (REFUSED_AT_ONCE | REFUSED_WHEN_READ)[message]()
    with pytest.raises(InputError, match=message):
        (Dataset if message in REFUSED_AT_ONCE else read_all)(ROOT)


def test_what_a_data_set_lacks_is_named(sample):
    data = Dataset(sample)
    with pytest.raises(InputError, match="no episode 3"):
        data.instructions(3)
    with pytest.raises(InputError, match="Did you mean 'action'"):
        data.table(0, ["actions"])
    with pytest.raises(InputError, match="Did you mean 'top'"):
        data.images(0, 0, 1, ["tops"])
    with pytest.raises(IndexError):
        data.images(0, 4, 6, ["top"])  # which would be the next episode's


def test_memory_and_open_files_are_bounded(monkeypatch):
    monkeypatch.setattr(tables, "CACHE_BYTES", 2**18)
    monkeypatch.setattr(tables, "BLOCK_BYTES", 2**16)
    foreign(kind="image")
    rng = np.random.default_rng(0)
    noise = png(rng.integers(0, 256, (64, 64, 3), np.uint8))
    count, rows = 50, 1000
    cells = [{"bytes": noise + i.to_bytes(2)} for i in range(rows)]
    columns = {"action": [[0.0, 1.0]] * rows, "episode_index": np.arange(rows) // 20, TOP: cells}
    put(
        TABLE,
        columns,
        write_batch_size=4,
        data_page_size=2**16,
        use_dictionary=False,
        compression=None,
    )
    places = {"data/chunk_index": [0] * count, "data/file_index": [0] * count}
    put(LIST, {"episode_index": range(count), "length": [20] * count} | places)
    info(total_episodes=count)
    assert (ROOT / TABLE).stat().st_size > 12e6  # in one row group

    keep, held = tables.Tables._keep, []
    monkeypatch.setattr(
        tables.Tables, "_keep", lambda *args: (held.append(pa.total_allocated_bytes()), keep(*args))
    )
    data = Dataset(ROOT)
    data.images(0, 0, 1, ["top"])
    before, descriptors = pa.total_allocated_bytes(), len(os.listdir("/dev/fd"))
    tracemalloc.start()
    for index in rng.permutation(count)[:8].tolist():
        data.table(index, ["action"])
        data.images(index, 2, 10, ["top"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak + max(held) - before < 3e6
    assert len(os.listdir("/dev/fd")) <= descriptors


@pytest.mark.parametrize("video", [False, True])
@pytest.mark.parametrize(
    "embodiment",
    [ARM, Embodiment({"a": [15, 17], "b": [3, 8]}, 1, 1, 29.97), Embodiment({}, 0, 2)],
)
def test_what_is_written_is_read(embodiment, video):
    write(range(2), ROOT, embodiment, video)
    data = Dataset(ROOT)
    assert (data.embodiment, data.lengths) == (embodiment, {0: 4, 1: 4})
    assert (STATE in data.columns) == bool(embodiment.state_size)
    for index in range(2):
        given, table = episode(index, embodiment), data.table(index, data.columns)
        for key, values in ({"action": given["action"]} | given["columns"]).items():
            np.testing.assert_array_equal(table[key], values, strict=True)
        np.testing.assert_array_equal(table.get(STATE, np.zeros((4, 0))), given["state"])
        assert table["index"].tolist() == list(range(4 * index, 4 * index + 4))
        assert data.instructions(index) == given["instruction"]
        for name, frames in data.images(index, 0, 4, embodiment.cameras).items():
            np.testing.assert_allclose(frames.astype(int), given["images"][name], atol=3 * video)


def test_a_changed_byte_in_what_was_written_is_noticed():
    write([0])
    stored, number = (ROOT / TABLE).read_bytes(), episode(0)["action"][1].tobytes()
    put(TABLE, stored.replace(number, bytes(8), 1))
    with pytest.raises(DamagedError, match="is damaged"):
        read_all()


def test_reopening_appends_across_files_and_chunks(monkeypatch):
    monkeypatch.setattr(writer, "FILES_PER_CHUNK", 2)
    monkeypatch.setattr(writer, "EPISODES_PER_LIST", 2)
    assert Writer(ROOT, ARM, video=False, notes={"new": 1}).notes == {"new": 1}
    assert not ROOT.exists()
    put("config.yaml", b"mine")
    for numbers in ([0], [1], [2, 3, 4]):
        write(numbers)
    again = write([])
    assert (again.episodes, again.frames, again.notes) == (5, 20, {"last": 4})
    write(range(5), Path("unbroken"))
    assert Dataset(ROOT).fingerprint() == Dataset("unbroken").fingerprint()
    assert (ROOT / "config.yaml").read_bytes() == b"mine"
    stats = json.loads((ROOT / "meta/stats.json").read_text())
    actions = np.concatenate([episode(number)["action"] for number in range(5)])
    for name in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(stats["action"][name], getattr(actions, name)(0), atol=1e-6)
    assert stats[TOP]["count"] == [20] and np.shape(stats[TOP]["q99"]) == (3, 1, 1)
    assert len(pq.read_table(ROOT / "meta/episodes/chunk-001/file-000.parquet")) == 1


def before_each_step(patch, do):
    """Call `do` before each of the operations by which a writer changes the disk."""

    def wrap(original):
        def wrapped(*args, **kwargs):
            do()
            return original(*args, **kwargs)

        return wrapped

    for owner, name in [(os, "fsync"), (Path, "write_bytes"), (Path, "replace"), (Path, "unlink")]:
        patch.setattr(owner, name, wrap(getattr(owner, name)))


def moments(work):
    """Return what `kill -9` would leave at each step of `work`, drafts aside but for one."""
    seen = {}

    def look():
        found = contents(ROOT)
        seen[tuple(sorted(item for item in found.items() if item[0][0] != "."))] = found

    with pytest.MonkeyPatch.context() as patch:
        before_each_step(patch, look)
        work()
    return list(seen.values())


def restore(found):
    shutil.rmtree(ROOT, ignore_errors=True)
    for name, data in found.items():
        put(name, data)


@pytest.mark.parametrize("done", [0, 1, 2])
def test_a_kill_at_any_step_leaves_the_finished_episodes(done, monkeypatch):
    monkeypatch.setattr(writer, "EPISODES_PER_LIST", 2)
    into = write(range(done), video=True)
    names, prints = {done: contents(ROOT).keys()}, {done: done and Dataset(ROOT).fingerprint()}
    into.notes["last"] = "changed in place"
    states = moments(lambda: into.add(**episode(done)))
    names[done + 1], prints[done + 1] = contents(ROOT).keys(), Dataset(ROOT).fingerprint()
    assert len(states) == 8
    if done == 1:  # and a second kill, while the first is cleared up
        restore(states[-2])
        states[-1:-1] = moments(lambda: write([], video=True))
    if done == 2:  # which differs only in starting a new list of episodes
        states = states[-2:]
    for state in states:
        restore(state)
        count = done + (state is states[-1])
        if count:
            assert Dataset(ROOT).fingerprint() == prints[count]
        else:
            with pytest.raises(InputError, match=r"no episodes|not a LeRobot"):
                Dataset(ROOT)
        again = write([], video=True)
        assert (again.episodes, again.notes) == (count, {"last": count - 1} if count else {})
        assert contents(ROOT).keys() == names[count]
        if count:
            assert json.loads((ROOT / "meta/stats.json").read_text())["index"]["count"] == [
                4 * count
            ]
            assert len(pq.read_table(ROOT / "meta/tasks.parquet")) == count + 1
            assert len(pq.read_table(ROOT / LIST)) == min(count, 2)
    restore(states[-2])
    write([done], video=True)
    assert Dataset(ROOT).fingerprint() == prints[done + 1]


def test_a_writer_goes_on_after_a_full_disk_at_any_step():
    blind = Embodiment({}, 0, 1)
    into, kept = write([0], ROOT, blind), [0]
    for step in itertools.count(1):
        steps = itertools.count(1)

        def fail(steps=steps, step=step):
            if next(steps) >= step:
                raise OSError(errno.ENOSPC, "No space left on device")

        with pytest.MonkeyPatch.context() as patch:
            before_each_step(patch, fail)
            try:
                into.add(**episode(step, blind))
                break
            except OSError as error:
                assert error.errno == errno.ENOSPC
        kept += [step] * (into.episodes - len(kept))
        assert json.loads((ROOT / "meta/info.json").read_text())["total_episodes"] == len(kept)
    assert step > 18 and len(kept) == 2  # only the very last flush comes after the episode counts
    write([*kept, step], Path("unbroken"), blind)
    assert Dataset(ROOT).fingerprint() == Dataset("unbroken").fingerprint()
    assert contents(ROOT).keys() == contents(Path("unbroken")).keys()


def test_a_writer_refuses_what_is_not_its_own(sample):
    before = contents(shutil.copytree(sample, Path("theirs")))
    with pytest.raises(InputError, match="did not write"):
        write([], Path("theirs"))
    assert contents(Path("theirs")) == before
    write(range(2))
    for change, key in [
        ({"cameras": {}}, TOP),
        ({"state_size": 0}, STATE),
        ({"action_names": ["y", "x"]}, "action"),
        ({"fps": 10}, "fps"),
        ({"action_mode": "absolute"}, "action_mode"),
    ]:
        with pytest.raises(InputError, match=f"as its '{key}'"):
            write([], ROOT, replace(ARM, **change))
    with pytest.raises(InputError, match=f"as its '{TOP}'"):
        write([], video=True)
    with pytest.raises(InputError, match="without slashes"):
        write([], Path("new"), replace(ARM, cameras={"a/b": [2, 2]}))
    info(total_episodes=3)
    with pytest.raises(InputError, match="changed by another program"):
        write([])
    (ROOT / "meta/info.json").unlink()
    with pytest.raises(DamagedError, match="is missing"):
        write([])


def test_a_wrong_episode_changes_nothing():
    into, before = write([0]), contents(ROOT)
    for change, message in [
        ({"instruction": ["one"]}, "4 actions and 1 instructions"),
        ({"images": {}}, f"lacks '{TOP}'"),
        ({"images": {"top": np.zeros((4, 16, 24, 3))}}, "Give uint8"),
        ({"state": np.zeros((4, 2))}, r"the shape \[4, 3\]"),
        ({"columns": {}}, "has the columns"),
        ({"columns": {"index": np.zeros(4)}}, "can't have a column 'index'"),
        ({"action": np.full((4, 2), np.nan)}, "NaN or infinite 'action' in frame 0"),
    ]:
        with pytest.raises((InputError, NonFiniteError), match=message):
            into.add(**episode(1) | change)
    assert (into.episodes, contents(ROOT)) == (1, before)
