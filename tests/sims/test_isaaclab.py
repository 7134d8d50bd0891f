import random
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import isaac
from support.isaac import DIRECT, MANAGED, STACK, DirectRLEnv, ManagerBasedRLEnv, config
from support.runs import QUICK, metrics
from support.sims import assert_conforms, played, scenes

import etude
from etude import InputError
from etude.envs.base import EpisodeSeeds
from etude.envs.factory import EnvConfig, EnvFactory
from etude.sims.base import SimError
from etude.sims.isaaclab import IsaacLab, is_isaac_lab
from etude.sources.embodied.drivers import Exploring

UP, STILL = [0, 0, 1, 0, 0, 0, 1], [0] * 7
BOTH_KINDS = pytest.mark.parametrize("kind", [ManagerBasedRLEnv, DirectRLEnv])


@pytest.fixture
def launches(monkeypatch):
    isaac.in_this_process(monkeypatch, IsaacLab)
    return isaac.install(monkeypatch)


def start(simulator, rows, seeds):
    simulator.reset(np.array(rows), np.array(seeds), np.zeros(len(rows), int))
    return simulator.observe(np.arange(simulator.count))["state"]


def step(simulator, *actions):
    rows = np.arange(simulator.count)
    return *simulator.step(rows, np.float32(actions)), simulator.observe(rows)["state"]


def test_it_conforms(launches):
    assert_conforms(f"isaaclab/{STACK}", size=32)
    assert_conforms(f"isaaclab/{MANAGED}", unchecked=["images", "gripper"])
    assert_conforms(f"isaaclab/{DIRECT}", unchecked=["images", "gripper", "success"])
    assert [each["enable_cameras"] for each in launches] == [True, False, False]


def test_with_cameras_the_state_is_the_hand_and_without_them_every_term(launches):
    hand = start(IsaacLab(STACK, 1, size=16), [0], [3])[0]
    whole = start(IsaacLab(STACK, 1, cameras=[], size=16), [0], [3])[0]
    np.testing.assert_allclose(hand[3:], [2 * np.pi / 3, 0, 0, 0.04, -0.04], atol=1e-6)
    np.testing.assert_allclose(whole, [*[0.9] * 9, *hand[:3], 0.5, 0.75**0.5, 0, 0, 0.04, -0.04])


def test_a_chunk_draws_only_its_last_frame(launches):
    with scenes(f"isaaclab/{STACK}", size=32) as opened:
        played(opened, 1, [])
        sim = opened.simulator.env.unwrapped.sim
        sim.renders = 0
        obs = opened.run(np.array([0]), np.float32([[UP] * 4]))["obs"]
    assert sim.renders == 3
    expected = isaac.picture(obs["state"][0, 2], (32, 32))
    np.testing.assert_array_equal(obs["images"]["table_cam"][0], expected)


@BOTH_KINDS
def test_an_episode_is_upstreams_but_ends_on_its_real_last_observation(kind):
    ours, theirs = IsaacLab.around(kind(config(1))), kind(config(1))
    first = start(ours, [0], [7])
    np.testing.assert_array_equal(first, theirs.reset(seed=7)[0]["policy"])
    for climb, ends in ((1, False), (9, True)):
        reward, terminated, _, success, state = step(ours, np.multiply(UP, climb))
        obs, paid, ended, _, _ = theirs.step(torch.tensor([UP]) * climb)
        assert (reward[0], terminated[0]) == (paid[0], ended[0]) and terminated[0] == ends
        assert np.allclose(state, obs["policy"]) != ends
    np.testing.assert_allclose(state - first, [[0, 0, 1]], atol=1e-6)
    np.testing.assert_equal(success, [True if kind is ManagerBasedRLEnv else np.nan])


def test_a_failure_is_no_success_and_other_time_outs_pass():
    simulator = IsaacLab.around(ManagerBasedRLEnv(config(2)))
    start(simulator, [0, 1], [1, 2])
    _, *flags, _ = step(simulator, [0, 0, -9, 0, 0, 0, 0], [9, 0, 0, 0, 0, 0, 0])
    np.testing.assert_equal(flags, [[True, False], [False, True], [False, False]])


def test_a_direct_task_may_report_success_in_its_extras():
    simulator = IsaacLab.around(env := DirectRLEnv(config(2)))
    env.extras["success"] = torch.tensor([False, True])
    assert step(simulator, STILL, STILL)[3].tolist() == [False, True]


@pytest.mark.parametrize(
    ("task", "limit", "steps"), [(MANAGED, None, 20), (DIRECT, None, 19), (DIRECT, 30, 30)]
)
def test_the_time_limit_is_the_tasks_or_the_users(launches, task, limit, steps):
    with scenes(f"isaaclab/{task}", keys={"max_episode_steps": limit}) as opened:
        first = played(opened, 1, [])["state"]
        report = opened.run(np.array([0]), np.zeros((1, 40, 7), np.float32))
    assert report["mask"].sum() == steps and report["truncated"][0]
    np.testing.assert_array_equal(report["obs"]["state"], first)


@BOTH_KINDS
def test_a_seed_gives_one_start_in_any_slot_and_any_company(kind):
    simulator = IsaacLab.around(kind(config(3)))
    first, second = start(simulator, [0, 1, 2], [5, 6, 2**40]), start(simulator, [0, 2], [2**40, 5])
    np.testing.assert_array_equal(second, first[::-1])
    assert len(np.unique(first, axis=0)) == 3


def test_slots_may_reset_in_one_call():
    simulator = IsaacLab.around(DirectRLEnv(config(2)), seed_each=False)
    theirs = DirectRLEnv(config(2)).reset(seed=5)[0]["policy"]
    np.testing.assert_array_equal(start(simulator, [0, 1], [5, 6]), theirs)


def test_a_reset_leaves_the_history_of_other_slots():
    simulator = IsaacLab.around(ManagerBasedRLEnv(config(2, history=3)))
    old = start(simulator, [0, 1], [1, 2])[1, 2]
    step(simulator, UP, UP)
    new = start(simulator, [0], [3])[0, 2]
    expected = [[new, new, new + 0.1], [old, old + 0.1, old + 0.2]]
    np.testing.assert_allclose(step(simulator, UP, UP)[-1][:, 3:], expected, atol=1e-6)


def test_a_reset_leaves_the_trainers_random_numbers():
    def states():
        return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()

    before = states()
    start(IsaacLab.around(DirectRLEnv(config(2))), [0, 1], [1, 2])
    np.testing.assert_equal(states(), before)


@BOTH_KINDS
def test_a_users_wrappers_apply_and_their_environment_is_left_as_it_was(kind):
    class Doubled(gym.ObservationWrapper):
        def observation(self, obs):
            return {"policy": 2 * obs["policy"]}

    env = kind(config(3))
    simulator = IsaacLab.around(Doubled(gym.wrappers.OrderEnforcing(env)))
    assert simulator.count == 3 and simulator.facts.tasks == [kind.__name__]
    np.testing.assert_array_equal(start(simulator, [0, 1, 2], [1, 2, 3]), 2 * env.hand)
    np.testing.assert_array_equal(step(simulator, UP, UP, UP)[-1], 2 * env.hand)
    simulator.close()
    obs, _, terminated, _, _ = env.step(9 * torch.tensor([UP] * 3))
    assert not env.closed and terminated.all() and (obs["policy"][:, 2] < 0.5).all()


def test_a_users_cameras_are_seen_beside_their_whole_state():
    body = IsaacLab.around(ManagerBasedRLEnv(config(1, cameras=True))).facts.body
    assert body["cameras"] == {"table_cam": [200, 200], "wrist_cam": [200, 200]}
    assert body["state_size"] == 18 and body["fps"] == 20 and "action_low" not in body


def test_it_is_told_from_other_environments():
    env, namesake = DirectRLEnv(config()), type("DirectRLEnv", (), {})()
    assert is_isaac_lab(env) and is_isaac_lab(gym.Wrapper(ManagerBasedRLEnv(config())))
    assert not any(map(is_isaac_lab, [gym.make("CartPole-v1"), namesake, DirectRLEnv, "id", None]))


def test_what_it_cannot_drive_is_refused():
    env = DirectRLEnv(config())
    with pytest.raises(SimError, match=r"Pass env\.unwrapped"):
        IsaacLab.around(SimpleNamespace(unwrapped=env))
    env.action_space = gym.spaces.MultiDiscrete([3, 3])
    with pytest.raises(SimError, match="Give it a Box"):
        IsaacLab.around(env)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("Isaac-Cartpol-Direct-v0", {}, f"Did you mean '{DIRECT}'"),
        (f"{DIRECT},{MANAGED}", {}, "loads one"),
        ("Isaac-Factory-PegInsert-Direct-v0", {}, "all its environments at once"),
        (STACK, {"cameras": ["table"]}, "Did you mean 'table_cam'"),
        (STACK, {"size": 0}, "16 pixels"),
    ],
)
def test_wrong_names_are_refused(launches, task, options, message):
    with pytest.raises(InputError, match=message):
        scenes(f"isaaclab/{task}", **options)


@BOTH_KINDS
@pytest.mark.parametrize("recipe", ["ppo", "vla-ppo"])
def test_a_users_own_environment_trains_and_is_validated_in_between(kind, recipe):
    keys = QUICK | {"eval.episodes": 6, "eval.every": 1, "eval.validation_episodes": 2}
    keys |= {"train.iterations": 2, "eval.video": True}
    del keys["env.id"]
    summary = etude.train(recipe, keys, env=kind(config(4))).summary
    assert summary["eval"]["episodes"] == 6 and summary["steps"] >= 100
    assert all("validation/reward" in line for line in metrics())
    with pytest.raises(InputError, match="as it is"):
        etude.train(recipe, keys | {"env.workers": 2}, env=kind(config(4)))


def test_an_evaluation_cuts_the_episodes_of_training_short_and_is_no_experience():
    factory = EnvFactory(EnvConfig(id="own"), ManagerBasedRLEnv(config(2)))
    training, other = (factory.vector(9, EpisodeSeeds(0, split)) for split in ("train", "test"))
    training.reset()
    last = training.step(np.float32([UP, UP]))[0].copy()
    other.reset()
    *_, truncated, info = training.step(np.float32([UP, UP]))
    assert truncated.all() and info["idle"].all()
    np.testing.assert_equal(list(info["final_obs"]), list(last))
    assert not training.step(np.float32([UP, UP]))[3].any()


def test_images_reach_the_policy_as_the_simulators_tensors(launches, monkeypatch):
    kinds, decide = set(), Exploring.decide

    def noting(self, turn):
        kinds.update(map(type, turn.obs["images"].values()))
        return decide(self, turn)

    monkeypatch.setattr(Exploring, "decide", noting)
    keys = QUICK | {"env.id": f"isaaclab/{STACK}", "env.kwargs.size": 16, "train.iterations": 1}
    summary = etude.train(
        "vla-ppo", keys | {"env.max_episode_steps": 6, "eval.episodes": 5}
    ).summary
    assert kinds == {torch.Tensor} and summary["eval"]["episodes"] == 5
