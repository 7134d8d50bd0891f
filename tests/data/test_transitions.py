"""Offline data as h5py, minari and `etude.collect` write it."""

import json
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete
from minari.data_collector import EpisodeBuffer
from numpy.testing import assert_allclose, assert_array_equal
from support.embodied import Point, collect

import etude
from etude.core.embodiment import Embodiment
from etude.core.errors import InputError
from etude.core.spaces import network_dtype, space_tree
from etude.core.tree import leaves, tree_map, walk
from etude.data.lerobot import Writer
from etude.data.transitions import TransitionsConfig, open_transitions

LINE = Box(-np.inf, np.inf, (1,)), Box(-1, 1, (1,))
STORES = ["hdf5", "arrow", "parquet"]


def picture(*shape):
    return Box(0, 255, shape, np.uint8)


def opened(path, env=None, sparse=False, **keys):
    return open_transitions(TransitionsConfig(path=str(path), **keys), env, sparse)


def read(*args, **keys):
    """Return the episodes, held to all that the interface promises."""
    data = opened(*args, **keys)
    episodes, layout = list(data.episodes()), space_tree(data.observation_space)
    for episode in episodes:
        steps = len(episode.action)
        assert steps and episode.reward.shape == (steps,) and episode.reward.dtype == np.float32
        assert type(episode.terminated) is bool and episode.action.dtype == data.action_space.dtype
        assert all(map(data.action_space.contains, episode.action))
        assert [(at, x.shape, x.dtype) for at, x in walk(episode.obs)] == [
            (at, (steps + 1, *space.shape), network_dtype(space)) for at, space in walk(layout)
        ]
    assert data.rows == sum(len(episode.action) + 1 for episode in episodes)
    return episodes


def told(*args, **keys):
    """Return episodes with one number for an observation as (obs, rewards, terminated)."""
    return [(e.obs.ravel().tolist(), e.reward.tolist(), e.terminated) for e in read(*args, **keys)]


def refused(message, *args, **keys):
    with pytest.raises(InputError, match=message):
        read(*args, **keys)


def write(path, arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            if values is not None:
                file[name] = values
    return path


def flat(path="flat.hdf5", **changes):
    """Three episodes: one terminates, one meets the time limit, and the file ends in the third."""
    arrays = {
        "observations": np.array([0, 1, 10, 11, 12, 20, 21], float)[:, None],
        "actions": np.linspace(-0.6, 0.6, 7)[:, None],
        "rewards": np.arange(1.0, 8),
        "terminals": np.arange(7) == 1,
        "timeouts": np.arange(7) == 4,
    }
    return write(path, arrays | changes)


NEXT = np.array([1, 2, 11, 12, 13, 21, 22], float)[:, None]
OPEN = [([0, 1, 1], [1, 2], True), ([10, 11, 12], [3, 4], False), ([20, 21], [6], False)]
CLOSED = [
    ([0, 1, 2], [1, 2], True),
    ([10, 11, 12, 13], [3, 4, 5], False),
    ([20, 21, 22], [6, 7], False),
]


def test_a_last_step_without_an_outcome_is_dropped_unless_it_terminates():
    assert told(flat()) == OPEN
    assert_allclose(
        np.concatenate([e.action for e in read(flat())])[:, 0],
        [-0.6, -0.4, -0.2, 0, 0.4],
        atol=1e-6,
    )


def test_next_observations_close_episodes_and_part_them_where_no_flag_does():
    assert told(flat(next_observations=NEXT)) == CLOSED
    assert told(flat(next_observations=NEXT, timeouts=None)) == CLOSED


def test_shuffled_rows_give_the_same_transitions(monkeypatch):
    monkeypatch.setattr("etude.data.transitions.d4rl._BLOCK_VALUES", 14)
    rng = np.random.default_rng(0)
    obs, order = rng.normal(size=(61, 2)), np.r_[rng.permutation(30), 30:60]
    rows = {"observations": obs[:-1], "next_observations": np.float32(obs[1:]), "actions": obs[:-1]}
    rows |= {"rewards": np.arange(60), "terminals": np.arange(60) % 11 == 10}
    episodes = read(write("mixed.h5", {name: values[order] for name, values in rows.items()}))
    assert_array_equal(np.concatenate([e.reward for e in episodes]), order)
    assert_array_equal(np.concatenate([e.obs[:-1] for e in episodes]), np.float32(obs[order]))
    assert_array_equal(np.concatenate([e.obs[1:] for e in episodes]), np.float32(obs[order + 1]))
    assert {int(e.reward[-1]) for e in episodes if e.terminated} == {10, 21, 32, 43, 54}
    assert [len(e.reward) for e in episodes[-3:]] == [11, 11, 5]


def test_a_time_limit_parts_a_file_that_marks_none(capsys):
    assert told(flat(timeouts=None), time_limit=3) == OPEN
    assert told(flat(timeouts=None, terminals=np.isin(range(7), [1, 4])), time_limit=3) == OPEN
    assert not capsys.readouterr().err
    assert len(read(flat(timeouts=None))) == 2
    assert "data.time_limit" in capsys.readouterr().err


def test_columns_may_have_an_axis_more_or_less():
    path = flat(
        observations=np.array([0, 1, 10, 11, 12, 20, 21]),
        actions=np.zeros(7),
        rewards=np.arange(1, 8)[:, None],
        terminals=np.eye(7)[:, 1:2],
    )
    assert told(path) == told(path, LINE) == OPEN


def test_choosing_episodes_and_changing_rewards(capsys):
    path = flat(**{"infos/goal_achieved": np.isin(range(7), [2, 3, 5])})
    assert told(path, episodes=["0", "2-2"]) == OPEN[::2]
    assert told(path, keep="successes") == OPEN[1:]
    assert told(path, keep="successes", limit=1) == OPEN[1:2]
    assert told(path, reward_scale=2, reward_shift=-1, limit=1) == [([0, 1, 1], [1, 3], True)]
    assert told(path, reward_key="infos/goal_achieved")[1][1] == [1, 1]
    assert not capsys.readouterr().err
    assert told(path, limit=20) == OPEN and "only 3" in capsys.readouterr().err
    refused("has episodes 0 to 2", path, episodes=["1-3"])
    refused("'a' is no episode", path, episodes=["a"])
    refused("Did you mean 'rewards'", path, reward_key="reward")
    refused("marks no success", path, keep="successes", episodes=[0])


def test_a_sparse_episode_ends_at_its_first_success():
    path = flat(success=np.isin(range(7), [3, 4, 6]), rewards=None)
    assert told(path, sparse=True) == [
        ([0, 1, 1], [0, 0], True),
        ([10, 11, 12], [0, 1], True),
        ([20, 21, 21], [0, 1], True),
    ]
    assert told(path, sparse=True, reward_shift=-1)[1][1] == [-1, 0]
    refused("has no rewards.*data.reward_key", path)
    refused("needs a success flag", flat(), sparse=True)
    refused("marks no success", flat(success=np.zeros(7)), sparse=True)


def test_actions_are_clipped_only_by_a_rounding_error():
    assert read(flat(actions=np.full((7, 1), 1.0004)), LINE)[0].action.tolist() == [[1], [1]]
    with pytest.raises(InputError, match=r"episode 1 \(from row 2\): action\[0\] is 1.1 at step 1"):
        opened(flat(actions=np.eye(7)[:, 3:4] * 1.1), LINE)
    assert read(flat(actions=np.full((7, 1), 9.0)), (LINE[0], LINE[0]))[0].action[0] == 9


def test_an_action_space_comes_from_the_actions_that_are_used():
    actions = np.stack([np.arange(7.0), np.full(7, 2.0)], 1)
    space = opened(flat(actions=actions)).action_space
    assert_allclose([space.low, space.high], [[0, 1.998], [5, 2.002]])
    assert opened(flat(actions=np.arange(7) % 3)).action_space == Discrete(3)
    assert opened(flat(actions=actions.astype(int))).action_space == spaces.MultiDiscrete([6, 3])
    assert read(flat(actions=np.ones((7, 1))), (LINE[0], Discrete(2)))[0].action.tolist() == [1, 1]
    refused("not in Discrete", flat(), (LINE[0], Discrete(2)))
    refused("is 2 at step 0, which is not in", flat(actions=np.arange(7)), (LINE[0], Discrete(2)))


def test_a_group_of_observations_is_a_dict_whose_parts_are_found_by_name():
    parts = {"observations/arm/joints": NEXT, "observations/note": ["text"] * 7}
    path = flat(observations=None, **parts, **{"observations/top": np.ones((7, 8, 8, 3), np.uint8)})
    assert opened(path).observation_space == Dict(arm=Dict(joints=LINE[0]), top=picture(8, 8, 3))
    assert read(path, (Dict(joints=LINE[0]), LINE[1]))[0].obs["joints"].tolist() == [[1], [2], [2]]
    assert read(path, (picture(8, 8, 3), LINE[1]))[0].obs.all()
    wanted = Dict(joints=Box(0, 1, (2,)), top=Box(0, 1, (8, 8, 3)), wrist=picture(8, 8, 3))
    with pytest.raises(InputError) as caught:
        opened(path, (wanted, LINE[1]))
    joints, top, wrist = str(caught.value).splitlines()[1:4]
    assert "(1,)" in joints and "(2,)" in joints and "uint8" in top and "float32" in top
    assert "The environment has obs['wrist']" in wrist


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": np.where(np.arange(7) == 3, np.nan, 0)}, "episode 1.*reward is nan at step 1"),
        (
            {"observations": np.where(NEXT == 12, np.inf, 0)},
            r"episode 1.*obs\[0\] is inf at step 1",
        ),
        ({"observations": NEXT * 1e300}, r"obs\[0\] is 1e\+300"),
        ({"actions": NEXT * np.nan}, r"action\[0\] is nan"),
        ({"terminals": np.full(7, np.nan)}, "'terminals' is NaN in row 0"),
        ({"rewards": np.zeros(6)}, "'rewards' has 6 rows, and the actions call for 7"),
        ({"observations": np.zeros((8, 1))}, "'observations' has 8 rows"),
        ({"rewards": np.zeros((7, 2))}, "one number for each step"),
        ({"next_observations": np.zeros((7, 2))}, "differs from 'observations'"),
        ({"observations": np.zeros((7, 2))}, r"shape \(2,\).*shape \(1,\)"),
        ({"actions": np.zeros((7, 2))}, r"action has the shape \(2,\)"),
        ({"actions": ["left"] * 7}, "'actions' must be an array of numbers"),
        ({"actions": 1.0}, "'actions' must be an array of numbers"),
        ({"actions": np.zeros((0, 1))}, "holds no steps"),
        ({"actions": None, "action": NEXT}, "no 'actions'. Did you mean 'action'"),
        ({"terminals": None}, "no 'terminals'"),
        ({"terminals": np.zeros(7), "timeouts": np.ones(7)}, "no step whose outcome is known"),
        ({"actions": h5py.SoftLink("/actions")}, "has no 'actions'"),
    ],
)
def test_bad_arrays_are_named(changes, message):
    refused(message, flat(**changes), LINE)


@pytest.mark.parametrize("name", ["observations", "actions", "rewards"])
def test_rows_of_different_lengths_are_refused(name):
    with h5py.File(flat(**{name: None}), "a") as file:
        ragged = file.create_dataset(name, (7,), h5py.vlen_dtype(float))
        for row in range(7):
            ragged[row] = np.zeros(1 + row % 2)
    refused("differ in length|numbers of one shape|one number for each", "flat.hdf5")


@pytest.mark.parametrize("kind", ["link", "link behind a soft one", "virtual", "raw"])
def test_other_files_are_not_followed(kind):
    write("other.hdf5", {"inner/rewards": np.ones(7)})
    np.ones(7).tofile("other.bin")
    with h5py.File(flat(rewards=None), "a") as file:
        if kind == "link":
            file["rewards"] = h5py.ExternalLink("other.hdf5", "inner/rewards")
        elif kind == "virtual":
            layout = h5py.VirtualLayout((7,), float)
            layout[:] = h5py.VirtualSource("other.hdf5", "inner/rewards", (7,))
            file.create_virtual_dataset("rewards", layout)
        elif kind == "raw":
            file.create_dataset("rewards", (7,), float, external=[("other.bin", 0, 56)])
        else:
            file["away"] = h5py.ExternalLink("other.hdf5", "inner")
            file["rewards"] = h5py.SoftLink("/away/rewards")
        assert file["rewards"][0] == 1
    refused("points to another file", "flat.hdf5")


def test_links_within_the_file_are_followed_and_unused_ones_do_no_harm():
    unused = h5py.ExternalLink("missing.hdf5", "x")
    assert told(flat(pay=np.arange(1, 8), rewards=h5py.SoftLink("pay"), infos=unused)) == OPEN


def test_damaged_files_and_wrong_paths():
    whole = Path(flat()).read_bytes()
    for content, message in [
        (whole[:-40], "can't be read.*truncated"),
        (b"", "not an HDF5 file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ]:
        Path("bad.hdf5").write_bytes(content)
        refused(message, "bad.hdf5")
    with h5py.File(flat(observations=None), "a") as file:
        packed = file.create_dataset("observations", data=NEXT, compression="gzip")
        packed.id.write_direct_chunk((0, 0), b"not gzip")
    refused("'observations' can't be read", "flat.hdf5")
    refused("There is no file or folder gone.hdf5", "gone.hdf5")
    refused("Did you mean bad.hdf5", ".")
    refused("for LeRobot data sets", flat(), image_size=(8, 8))
    refused("Set data.path", "")


def test_a_fingerprint_follows_the_content_and_no_file_stays_open():
    data = opened(flat())
    first = data.fingerprint()
    assert len(list(zip(data.episodes(), data.episodes(), strict=True))) == 3
    assert opened(shutil.copy("flat.hdf5", "moved.h5")).fingerprint() == first
    assert opened(flat(rewards=np.zeros(7))).fingerprint() != first


def test_robomimic_demos(capsys):
    def demo(number, dones, rewards):
        x = 10.0 * number + np.arange(len(dones) + 1)[:, None]
        arrays = {"obs/x": x[:-1], "next_obs/x": x[1:], "actions": np.zeros_like(x[1:])}
        arrays |= {"rewards": rewards, "dones": dones}
        return {f"data/demo_{number}/{name}": values for name, values in arrays.items()}

    arrays = demo(10, [0, 0, 0, 1], [0, 0, 0, 0]) | demo(2, [0, 1, 1, 1], [0, 1, 1, 1])
    env = Dict(x=LINE[0]), LINE[1]
    episodes = read(write("lift.hdf5", arrays), env)
    assert [e.obs["x"][:, 0].tolist() for e in episodes] == [
        [20, 21, 22],
        [100, 101, 102, 103, 104],
    ]
    assert [e.terminated for e in episodes] == [True, False]
    assert "go on after they are done" in capsys.readouterr().err
    assert len(read("lift.hdf5", keep="successes", success_key="rewards")) == 1
    refused("episode 10: 'rewards' has 1", write("a.h5", arrays | {"data/demo_10/rewards": [0]}))
    states = {"data/demo_0/states": NEXT, "data/demo_0/actions": NEXT}
    refused("dataset_states_to_obs", write("raw.hdf5", states))


class Walk(gym.Env):
    """Falls at -2, succeeds from 2 on without ending, and has five steps."""

    observation_space, action_space = LINE
    played = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.way, self.xs = [-1.0, 0.25, 0.5, 1.0][len(self.played) % 4], [0.0]
        return np.float32(self.xs), {}

    def step(self, action):
        self.xs.append(x := self.xs[-1] + float(action[0]))
        if x <= -2 or len(self.xs) == 6:
            self.played.append((self.xs, self.xs[1:], x <= -2))
        return np.float32([x]), x, x <= -2, len(self.xs) == 6, {"success": x >= 2}

    def expert(self):
        return np.float32([self.way])


@pytest.mark.parametrize("closing", [True, False])
def test_collected_episodes_are_those_that_a_plain_environment_played(closing, monkeypatch, capsys):
    monkeypatch.setattr(Walk, "played", [])
    keys = {"collect.episodes": 4, "collect.closing_frame": closing, "out": "walks"}
    etude.collect("collect", keys, env=Walk)
    fell, *timed_out = Walk.played
    assert fell[2] and [len(rewards) for _, rewards, _ in timed_out] == [5, 5, 5]
    if not closing:
        fell = [0, -1, -1], [-1, -2], True
        timed_out = [(obs[:-1], rewards[:-1], False) for obs, rewards, _ in timed_out]
    assert told("walks", LINE) == told("walks") == [fell, *timed_out]
    assert (opened("walks").observation_space, opened("walks").action_space) == LINE
    assert told("walks", LINE, True, keep="successes") == [
        ([0, 0.5, 1, 1.5, 2], [0, 0, 0, 1], True),
        ([0, 1, 2], [0, 1], True),
    ]
    assert all(e.terminated for e in read("walks", time_limit=6))
    assert read("walks", (Dict(position=LINE[0]), LINE[1]))[0].obs["position"][1] == -1
    assert "Warning" not in capsys.readouterr().err
    read("walks", (LINE[0], Box(-2, 2, (1,))))
    assert "not rescaled" in capsys.readouterr().err


def test_cameras_take_the_structure_of_the_environment(demos, monkeypatch):
    monkeypatch.setattr("etude.data.transitions.lerobot._DECODED_BYTES", 400)
    env, front = Point(), picture(8, 8, 3)
    state, actions = env.observation_space["state"], env.action_space
    assert opened(demos).observation_space == Dict(state=state, images=Dict(front=front))
    episodes = read(demos)
    assert len(episodes) == 20 and all(e.terminated and e.reward[-1] == 1 for e in episodes)
    for episode in episodes:
        env.task, (env.x,) = "left", episode.obs["state"][0]
        for step, action in enumerate(episode.action, start=1):
            env.x += 0.5 * action[0]
            assert_allclose(episode.obs["state"][step], env.x, atol=1e-6)
            assert_array_equal(
                episode.obs["images"]["front"][step], env.observe()["images"]["front"]
            )
    first = episodes[0].obs
    assert_array_equal(read(demos, (state, actions), limit=1)[0].obs, first["state"])
    assert_array_equal(read(demos, (front, actions), limit=1)[0].obs, first["images"]["front"])
    renamed = Dict(joints=state, top=picture(16, 16, 3)), actions
    (episode,) = read(demos, renamed, limit=1, cameras={"front": "top"}, image_size=(16, 16))
    assert_allclose(episode.obs["top"].mean(), first["images"]["front"].mean(), atol=1)
    assert opened(demos, cameras={"front": None}).observation_space == state
    refused(r"(?s)obs\['top'\].*obs\['images'\]\['front'\].*data.cameras", demos, renamed)
    refused(r"action space Box.*\(2,\).*\(1,\)", demos, LINE)
    refused(f"Did you mean {demos}", Path(demos, "meta"))
    assert opened(shutil.copytree(demos, "copy")).fingerprint() == opened(demos).fingerprint()


def test_video_is_read():
    collect({"collect.episodes": 1, "collect.video": True})
    (episode,) = read("data")
    columns = episode.obs["images"]["front"].mean((1, 3)).argmax(1)
    assert_array_equal(columns, np.clip(episode.obs["state"][:, 0] * 3 + 4, 0, 7).astype(int))


def lerobot(path, **columns):
    """One episode of three frames, as another recorder might label it."""
    x = np.arange(3, dtype=np.float32)[:, None]
    writer = Writer(Path(path), Embodiment({}, 1, 1), video=False, notes={})
    columns = {name.replace("_", "."): np.array(values) for name, values in columns.items()}
    writer.add(images={}, state=x, action=x, instruction=[""] * 3, columns=columns, notes={})
    return path


def test_the_flags_of_other_recorders():
    last, paid = [False, False, True], {"next_reward": [1.0, 2.0, 3.0]}
    ended, cut = [([0, 1, 2, 2], [1, 2, 3], True)], [([0, 1, 2], [1, 2], False)]
    assert told(lerobot("a", **paid)) == cut
    assert told(lerobot("b", **paid, next_done=last)) == cut
    assert told(lerobot("c", **paid, next_done=last, next_success=last)) == ended
    assert told(lerobot("d", **paid, next_done=last, next_truncated=[False] * 3)) == ended
    assert told(lerobot("e", **paid, next_done=last, next_truncated=last), time_limit=9) == cut
    assert opened("a").action_space == Box(0, 1, (1,))
    assert told(lerobot("f", won=last), sparse=True, success_key="won") == [
        ([0, 1, 2], [0, 1], True)
    ]
    assert told("f", reward_key="won", success_key="won") == [([0, 1, 2], [0, 1], False)]
    refused("has no rewards", "f")


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Write Minari data sets with Minari: a terminated episode of 3 steps, a truncated one of 2."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))

    def draw(space, count):
        def rows(leaf):
            if isinstance(leaf, Box) and leaf.dtype == np.uint8:  # which JPEG nearly keeps
                return np.stack([np.full(leaf.shape, 40 * i, np.uint8) for i in range(count)])
            samples = [leaf.sample() for _ in range(count)]
            return samples if isinstance(leaf, spaces.Text) else np.stack(samples)

        if isinstance(space, Dict):
            return {key: draw(part, count) for key, part in space.items()}
        return (
            tuple(draw(p, count) for p in space) if isinstance(space, spaces.Tuple) else rows(space)
        )

    def create(
        form, observations=LINE[0], actions=LINE[1], name="test/walk-v0", infos=True, **more
    ):
        observations.seed(0), actions.seed(0)
        buffers = [
            EpisodeBuffer(
                observations=draw(observations, steps + 1),
                actions=draw(actions, steps),
                rewards=np.arange(1.0, steps + 1),
                terminations=np.arange(steps) == 2,
                truncations=np.arange(steps) == (1 if steps == 2 else -1),
                infos={"success": np.arange(steps + 1) >= 2 * (5 - steps) - 2} if infos else None,
            )
            for steps in (3, 2)
        ]
        with warnings.catch_warnings(action="ignore"):  # that it names no author
            made = minari.create_dataset_from_buffers(
                name,
                buffers,
                observation_space=observations,
                action_space=actions,
                data_format=form,
                **more,
            )
        return made.storage.data_path, buffers

    return create


def edit_metadata(folder, **changes):
    path = folder / "metadata.json"
    metadata = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: x for key, x in metadata.items() if x is not None}))


@pytest.mark.parametrize("jpeg", [True, False])
@pytest.mark.parametrize("form", STORES)
def test_minari_gives_what_its_own_loader_does(store, form, jpeg):
    inner = spaces.Tuple(
        [Discrete(3, start=1), Box(-1, 1, (2, 2), np.float64), spaces.MultiBinary(2)]
    )
    kept = {"colour": picture(32, 40, 3), "grey": picture(32, 32), "grid": picture(7, 7, 3)}
    kept |= {"inner": inner, "dice": spaces.MultiDiscrete([2, 6])}
    actions = Box(-2, 2, (2, 3)) if jpeg else Discrete(4)
    # Minari's loader fails on an info of one number for each step, where Arrow stored it.
    store(
        form,
        Dict(kept | {"mission": spaces.Text(5)}),
        actions,
        infos=form == "hdf5",
        jpeg_encoding=jpeg,
    )
    data = opened("test/walk-v0")
    assert (data.observation_space, data.action_space) == (Dict(kept), actions)
    episodes = read("test/walk-v0", (Dict(kept), actions))
    for ours, theirs in zip(episodes, minari.load_dataset("test/walk-v0"), strict=True):
        tree_map(assert_allclose, ours.obs, theirs.observations)
        assert_array_equal(ours.action, theirs.actions)
        assert_array_equal(ours.reward, theirs.rewards)
    assert [episode.terminated for episode in episodes] == [True, False]
    assert_allclose(episodes[0].obs["colour"].mean((1, 2, 3)), [0, 40, 80, 120], atol=1)
    refused(
        "Discrete.*Discrete", "test/walk-v0", (Dict(inner=spaces.Tuple([Discrete(3)])), actions)
    )


@pytest.mark.parametrize("form", STORES)
def test_minari_by_any_path_and_with_its_success_flags(store, form):
    folder, buffers = store(form)
    expected = [([*buffers[0].observations[:3, 0]], [0, 1], True)]
    for path in ("test/walk-v0", folder, folder.parent, folder / "metadata.json"):
        assert told(path, LINE, True, keep="successes") == expected
    first = opened(folder).fingerprint()
    assert opened(shutil.copytree(folder.parent, "copy")).fingerprint() == first
    assert opened(store(form, LINE[1], name="test/other-v0")[0]).fingerprint() != first
    refused("downloads none.*Did you mean 'test/walk-v0'", "test/walk-v1")
    refused("Did you mean .*other-v0", "test")


@pytest.mark.parametrize("form", STORES[:2])
def test_the_environment_that_minari_data_names_is_not_imported(store, form, monkeypatch):
    space = spaces.Tuple([LINE[0], Dict(goal=Box(-np.inf, np.inf, (2,)))])
    folder, buffers = store(form, space)
    Path("named_in_data.py").touch()
    monkeypatch.syspath_prepend(".")
    spec = gym.envs.registration.EnvSpec("Named-v0", "named_in_data:Env").to_json()
    edit_metadata(folder, env_spec=spec, observation_space=None, action_space=None)
    assert opened(folder).observation_space == space
    for ours, theirs in zip(
        leaves(read(folder)[0].obs), leaves(buffers[0].observations), strict=True
    ):
        assert_array_equal(ours, theirs)
    assert "named_in_data" not in sys.modules


def test_minari_under_the_home_folder_and_with_half_stated_bounds(store, monkeypatch, tmp_path):
    actions = Box(np.float32([-1, -np.inf]), np.float32([1, np.inf]))
    _, buffers = store("hdf5", actions=actions)
    shutil.copytree("minari", ".minari/datasets")
    monkeypatch.delenv("MINARI_DATASETS_PATH")
    monkeypatch.setenv("HOME", str(tmp_path))
    free = np.concatenate([buffer.actions[:, 1] for buffer in buffers])
    space = opened("test/walk-v0").action_space
    assert_array_equal([space.low, space.high], [[-1, free.min()], [1, free.max()]])


@pytest.mark.parametrize("form", STORES)
def test_damaged_minari_data(store, form):
    folder, _ = store(form)
    edit_metadata(folder, total_episodes=3)
    refused("has no 'episode_2'|2/part-0.* is missing", folder)
    file = max(folder.rglob(f"*.{form}"))
    file.write_bytes(file.read_bytes()[:-30])
    refused("can't be read", folder)
    for changes, message in [
        ({"action_space": '{"type": "Graph"}'}, "describes no space"),
        ({"total_episodes": 0}, "counts no episodes"),
        ({"data_format": "pickle"}, "has the data_format 'pickle'"),
    ]:
        edit_metadata(folder, **changes)
        refused(message, folder)


def test_broken_images_and_nested_actions_in_minari(store):
    folder, _ = store("hdf5", picture(32, 32, 3))
    with h5py.File(folder / "main_data.hdf5", "a") as file:
        frames = file["episode_1/observations"]
        frames[2] = np.zeros_like(frames[2])
    episodes = opened(folder).episodes()  # opening decodes no image, and reading only those due
    assert len(next(episodes).obs) == 4
    with pytest.raises(InputError, match="episode 1: observation 2 is not a whole JPEG"):
        next(episodes)
    refused("as one Box", store("hdf5", actions=Dict(arm=LINE[1]), name="test/nested-v0")[0])


def test_the_libraries_are_imported_when_used(monkeypatch):
    code = (
        "import sys, etude.data.transitions; print({'h5py', 'minari', 'pyarrow'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
    path = flat()
    monkeypatch.setitem(sys.modules, "h5py", None)
    refused("extra `offline` with `pip install .*'h5py>=", path)


def test_the_example_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/offline-data.md").read_text()
    exec(page.split("```python\n")[1].split("```")[0], {})
    assert told("walk.hdf5") == [([0, 1, 2], [0, 1], True), ([0, -1, -2], [0, 0], False)]
    assert [key for key in TransitionsConfig.model_fields if f"{key}`" not in page] == []
