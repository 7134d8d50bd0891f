import contextlib
import pickle

import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from support.embodied import Point

import etude
from etude.core.embodiment import unpack_texts
from etude.core.errors import InputError
from etude.envs.embodied.factory import SceneConfig, SceneFactory
from etude.envs.embodied.simulated import Simulated
from etude.envs.embodied.tabletop import Tabletop
from etude.sims.metaworld_tasks import INSTRUCTIONS

THREE = "metaworld/drawer-open-v3,plate-slide-v3,reach-v3"


def slots(count, env=None, **keys):
    return contextlib.closing(SceneFactory(SceneConfig(**keys), env).slots(count, advises=True))


def successes(scenes, rows, advise):
    won = np.zeros(len(rows), bool)
    while len(rows):
        report = scenes.run(rows, advise(rows)[:, None])
        won[rows] = report["success"] > 0
        rows = rows[~(report["terminated"] | report["truncated"])]
    return won


def started(count, tasks):
    table, rows = Tabletop(count), np.arange(count)
    return table, rows, table.start(rows, rows, tasks)["obs"]


def test_the_tabletop_expert_always_succeeds():
    table, rows, _ = started(900, np.arange(900) % 9)
    assert successes(table, rows, table.advise).all()


def test_the_tabletop_needs_the_instruction():
    """Nothing else tells the task, and doing another one perfectly never succeeds."""
    table, rows, obs = started(90, np.arange(90) % 9)
    other, _, other_obs = started(90, (np.arange(90) % 9 + np.arange(90) % 8 + 1) % 9)
    torch.testing.assert_close(obs | {"instruction": 0}, other_obs | {"instruction": 0})
    other.places, other.held = table.places, table.held
    assert not successes(table, rows, other.advise).any()
    assert unpack_texts(obs["instruction"])[0][1] == "put the red block on the cyan plate"


def test_the_tabletop_needs_the_image():
    """Even knowing where blocks and plates lie, but not their colours, leaves one in nine."""
    table, rows, obs = started(1800, np.zeros(1800, np.int64))
    assert np.array_equal(obs["state"][:, :2], table.places[:, 6])
    blind = Tabletop(1800)
    blind.places, blind.held = table.places, table.held
    blind.task = table.places[:, :3, 0].argmin(1) * 3 + table.places[:, 3:6, 0].argmin(1)
    assert successes(table, rows, blind.advise).mean() == pytest.approx(1 / 9, abs=0.025)


def test_the_tabletop_draws_each_block_where_it_is():
    table, rows, obs = started(20, np.zeros(20, np.int64))
    for block in range(3):
        x, y = (table.places[:, block] * 32).astype(int).T
        assert (obs["images"]["top"][rows, y, x] == np.eye(3)[block] * 255).all()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_tabletop_is_a_gymnasium_environment_too():
    check_env(env := etude.make_env("tabletop", size=16), skip_render_check=True)
    obs, done = env.reset(seed=0, options={"task": "blue-on-pink"})[0], False
    while not done:
        _, reward, done, _, info = env.step(env.expert())
    assert (obs["instruction"], reward) == ("put the blue block on the pink plate", 1)
    assert info["success"]


def test_an_episode_that_ends_inside_a_chunk_masks_the_rest():
    rows, chunks = np.arange(3), np.zeros((3, 6, 2), np.float32)
    chunks[:, :, 0] = [[1], [-1], [0]]
    with slots(3, Point, id="given", max_episode_steps=5) as scenes:
        x = scenes.start(rows, rows * 0, rows * 0 + 1)["obs"]["state"][0, 0]
        report = scenes.run(rows, chunks)
        lengths = [int(np.ceil((1 - x) / 0.5)), int(np.ceil((1 + x) / 0.5)), 5]
        assert [env.unwrapped.time for env in scenes.scenes.envs] == lengths
    assert report["mask"].tolist() == [[t < n for t in range(6)] for n in lengths]
    assert np.argwhere(report["rewards"]).tolist() == [[0, lengths[0] - 1]]
    assert report["terminated"].tolist() == [True, True, False] == (~report["truncated"]).tolist()


@pytest.mark.parametrize("env", ["tabletop", THREE, "support.embodied:Point"])
def test_a_seed_gives_one_episode_in_any_slot_after_any_other(env):
    rows = np.arange(3)
    with slots(3, id=env) as scenes:
        first = scenes.start(rows, np.array([7, 7, 8]), rows * 0)
        after = scenes.run(rows, first["advice"][:, None].repeat(2, 1))["obs"]["state"]
        scenes.start(rows[2:], np.array([7]), np.array([0]))
        again = scenes.run(rows[2:], first["advice"][:1, None].repeat(2, 1))["obs"]["state"]
    assert np.array_equal(after[0], after[1]) and np.array_equal(after[0], again[0])
    assert not np.array_equal(after[0], after[2])


def test_workers_change_nothing():
    reports, rows = [], np.arange(5)
    for workers in (0, 2):
        with slots(5, id="tabletop", workers=workers, cameras={"top": "above"}) as scenes:
            scenes.begin("start", rows, rows, rows)()
            reports.append(scenes.begin("run", rows[1:4], np.ones((3, 2, 3), np.float32))())
    torch.testing.assert_close(*reports, rtol=0, atol=0)
    assert list(reports[0]["obs"]["images"]) == ["above"]


def test_metaworlds_experts_succeed_and_every_task_has_an_instruction():
    from metaworld.env_dict import ALL_V3_ENVIRONMENTS

    assert INSTRUCTIONS.keys() == ALL_V3_ENVIRONMENTS.keys()
    with slots(3, id=THREE) as served:
        scenes, rows = served.scenes, np.arange(3)
        assert len(unpack_texts(scenes.start(rows, rows, rows)["obs"]["instruction"])[0]) == 3
        assert successes(scenes, rows, lambda r: scenes.embodiment.clip(scenes.advise(r))).all()


QUICK = ("window-open-v3", "reach-v3")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "task", [t if t in QUICK else pytest.param(t, marks=pytest.mark.extras) for t in INSTRUCTIONS]
)
def test_a_metaworld_episode_is_the_benchmarks_own_whatever_came_before(task):
    from metaworld.env_dict import ALL_V3_ENVIRONMENTS
    from metaworld.types import Task

    config = SceneConfig(id=f"metaworld/{task}", kwargs={"reward": "dense"})
    scenes, row = Simulated(config, 1), np.zeros(1, int)
    actions = np.random.default_rng(0).uniform(-1, 1, (1, 8, 4)).astype(np.float32)
    for seed in (5, 6):
        first = scenes.start(row, row + seed, row)["obs"]["state"][0]
        report = scenes.run(row, actions)

    ours, base = scenes.simulator.busy[0][1].env, ALL_V3_ENVIRONMENTS[task]
    env = type("Plain", (base,), {"reset_mocap_welds": type(ours).reset_mocap_welds})()
    start = {"env_cls": base, "rand_vec": ours._last_rand_vec, "partially_observable": False}
    env.set_task(Task(task, pickle.dumps(start)))
    np.testing.assert_allclose(first, env.reset()[0], atol=1e-6)
    states, rewards, *_ = zip(*map(env.step, actions[0]), strict=True)
    np.testing.assert_allclose(report["obs"]["state"][0], states[-1], atol=1e-6)
    np.testing.assert_allclose(report["rewards"][0], rewards, atol=1e-5)


def test_metaworld_draws_each_slot_its_own_picture():
    rows, kwargs = np.arange(3), {"cameras": ["corner2"], "size": 32}
    with slots(3, id=THREE, kwargs=kwargs) as scenes:
        obs = scenes.start(rows, rows * 0, np.array([0, 1, 0]))["obs"]
        moved = scenes.run(rows[:1], np.ones((1, 10, 4), np.float32))["obs"]
    images = obs["images"]["corner2"]
    assert (images.shape, images.dtype, obs["state"].shape) == ((3, 32, 32, 3), np.uint8, (3, 4))
    assert np.array_equal(images[0], images[2]) and not np.array_equal(images[0], images[1])
    assert not np.array_equal(images[0], moved["images"]["corner2"][0])


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"id": "metaworld/reach-v3,drawer-opn-v3"}, "drawer-open-v3"),
        ({"id": "metaworld/reach-v3", "kwargs": {"cameras": ["conrer"]}}, "'corner'"),
        ({"id": "tabletop", "kwargs": {"sise": 20}}, "'size'"),
        ({"id": "tabletop", "cameras": {"tip": "a"}}, "'top'"),
        ({"id": "CartPole-v1"}, "needs a flat Box"),
        ({"id": "support.embodied:Point", "kwargs": {"action_units": ["m"]}}, "list 2 texts"),
    ],
)
def test_what_is_wrong_is_named(keys, words):
    with pytest.raises(InputError, match=words):
        SceneFactory(SceneConfig(**keys))
