"""Off-policy runs, from the recipe to the checkpoint."""

import contextlib
import json
import shutil
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import envs
from support.ranks import learn, on_two_ranks
from support.runs import (
    assert_same_run,
    cli,
    metrics,
    spawn,
    stop_after,
    wait_for_iteration,
    words,
)

import etude
from etude.core.recipe import read_recipe
from etude.run.job import Job
from etude.run.learner import Learner
from etude.run.stored import read_checkpoint

SMALL = {
    "env.id": "Pendulum-v1",
    "env.num_envs": 2,
    "env.max_episode_steps": 7,
    "policy.hidden": [16],
    "algorithm.rollout_steps": 8,
    "algorithm.cycle_steps": 4,
    "algorithm.updates_per_step": 0.25,
    "algorithm.minibatch_size": 16,
    "algorithm.start_steps": 20,
    "algorithm.buffer_size": 50,
    "algorithm.n_step": 3,
    "train.iterations": 6,
    "eval.episodes": 0,
    "eval.video": False,
    "out": "run",
}
CRITICS = {"algorithm.critic_hidden": [16]}
ALGORITHMS = ["sac", "crossq", "sac-flow", "ddpg", "td3", "dqn", "rlpd", "iql"]


def write_data(path="data.hdf5", rows=60, sizes=(3, 1)):
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        file["observations"] = rng.uniform(-1, 1, (rows, sizes[0]))
        file["actions"] = rng.uniform(-1, 1, (rows, sizes[1]))
        file["rewards"], file["terminals"] = np.full(rows, 100.0), np.arange(rows) % 10 == 9
    return str(Path(path).resolve())


def keys_for(name):
    keys = SMALL | {"algorithm.name": name}
    keys |= {"env.id": "CartPole-v1", "env.max_episode_steps": 12} if name == "dqn" else CRITICS
    keys |= {"algorithm.offline_steps": 32} if name == "iql" else {}
    return keys | ({"data.path": write_data()} if name in ("rlpd", "iql") else {})


def train(changes=None, name="sac", **objects):
    return etude.train("sac", keys_for(name) | (changes or {}), **objects)


@contextlib.contextmanager
def source_of(changes, name="sac", **objects):
    job = Job(read_recipe("sac", keys_for(name) | changes), objects)
    with job.running(), contextlib.ExitStack() as cleanup:
        yield Learner(job, cleanup).source


@pytest.mark.parametrize("name", ALGORITHMS)
def test_each_algorithm_is_checked_resumes_exactly_and_loads(name):
    assert [f for f in etude.check("sac", keys_for(name)) if f.status == "problem"] == []
    train({"out": "whole"}, name)
    train({}, name, callbacks=stop_after(1))  # before the first update
    train({}, name, callbacks=stop_after(4))  # after the ring has wrapped
    train({"algorithm.buffer_folder": "."}, name)
    assert_same_run("run", "whole")
    assert [line["steps"] for line in metrics()] == list(range(16, 97, 16))
    env = gym.make(keys_for(name)["env.id"])
    assert env.action_space.contains(etude.load("run").predict(env.reset(seed=0)[0]))
    assert etude.evaluate("run/checkpoints/00000006", {"eval.episodes": 2})["episodes"] == 2
    etude.train("whole/config.yaml", {"out": "again"})
    assert_same_run("again", "whole")


def test_a_killed_run_resumes_to_identical_weights():
    keys = keys_for("sac") | {"train.iterations": 60, "train.checkpoint_every": 1}
    wait_for_iteration(process := spawn("train", "sac", *words(keys)), "run", 5)
    process.kill()
    process.communicate()
    assert len(metrics()) < 60
    train(keys | {"train.checkpoint_every": 100})
    train(keys | {"out": "whole", "train.checkpoint_every": 100})
    assert_same_run("run", "whole")


def test_a_checkpoint_writes_only_the_new_rows_and_stands_alone():
    keys = {"train.checkpoint_every": 1, "train.keep": 9}
    train(keys, callbacks=stop_after(3))
    train(keys)
    written, stop = {}, 0
    for folder in sorted(Path("run/checkpoints").iterdir()):
        files = sorted(folder.glob("replay-*"))
        (new,) = [file for file in files if file.stat().st_ino not in written]
        assert int(new.stem.split("-")[1]) == stop
        written[new.stat().st_ino], stop = new, int(new.stem.split("-")[2])
        assert (
            len(files) <= 4 and json.loads((folder / "checkpoint.json").read_text())["format"] == 3
        )
    shutil.copytree("run/checkpoints/00000004", "copy")
    train({"train.resume_from": "copy", "out": "branch"})
    assert (
        Path("branch/model/model.safetensors").read_bytes()
        == Path("run/model/model.safetensors").read_bytes()
    )


def test_a_damaged_buffer_stops_a_resume_but_leaves_the_policy_to_open():
    train({"train.keep": 1}, callbacks=stop_after(3))
    next(Path("run/checkpoints").glob("*/replay-*")).write_bytes(b"")
    assert etude.load("run/checkpoints/00000003").predict(np.zeros(3)).shape == (1,)
    with pytest.raises(etude.InputError, match=r"replay-.* is damaged"):
        train()


def test_other_environments_do_not_continue_the_episodes_in_flight():
    keys = {"algorithm.buffer_size": 999, "env.max_episode_steps": None, "algorithm.n_step": 1}
    keys |= {"algorithm.minibatch_size": 512}
    train(keys, env=lambda: envs.Counter(99), callbacks=stop_after(2))
    state = read_checkpoint(Path("run/checkpoints/00000002"))["source"]
    with source_of(keys | {"env.num_envs": 4}, env=lambda: envs.Counter(99)) as source:
        source.load_state_dict(state)
        batch = source.collect(0)
    assert (batch["next_obs"] - batch["obs"])[:, 0].eq(1).all()


def test_rows_are_written_again_where_files_cannot_be_linked(monkeypatch):
    def refuse(*_):
        raise PermissionError

    train({"out": "whole"})
    monkeypatch.setattr("os.link", refuse)
    train({"train.checkpoint_every": 1}, callbacks=stop_after(4))
    train()
    assert_same_run("run", "whole")


@pytest.mark.parametrize("ends_by", ["terminated", "truncated"])
@pytest.mark.parametrize("autoreset", [None, "NextStep"])
def test_returns_cross_cycles_and_stop_with_their_episode(ends_by, autoreset):
    def env():
        single = [lambda: envs.Counter(6, ends_by)] * 2
        return gym.vector.SyncVectorEnv(single) if autoreset else single[0]()

    keys = {"algorithm.gamma": 0.5, "algorithm.buffer_size": 999, "env.max_episode_steps": None}
    with source_of(keys | {"algorithm.minibatch_size": 256}, env=env) as source:
        for _ in range(6):
            batch = source.collect(0)
    time, reached = batch["obs"][:, 0], batch["next_obs"][:, 0]
    steps = reached - time
    assert (
        set(time.tolist()) == set(range(6))
        and (steps == (6 - time).clamp(max=3)).float().mean() > 0.85
    )
    assert torch.equal(batch["reward"], 2 - 2 * 0.5**steps)
    assert torch.equal(batch["discount"], 0.5**steps * ((reached < 6) | (ends_by == "truncated")))


def test_every_minibatch_has_its_share_of_demonstrations():
    shares = []

    class Counting(etude.SAC):
        def prepare_step(self, minibatch, ctx):
            assert torch.equal(minibatch["recorded"], minibatch["reward"] > 50)
            assert len(minibatch["minibatch_key"].unique()) == 1
            shares.append(minibatch["recorded"].float().mean().item())
            return minibatch

    keys = {"data.path": write_data(), "algorithm.demo_share": 0.25, "algorithm.offline_steps": 16}
    train(keys, algorithm=Counting)
    # Two minibatches a cycle, but for two cycles of start. The critics and the actor see each.
    assert shares[::2] == shares[1::2] == [1.0] * 4 + [0.25] * 16


def test_the_start_is_uniform_and_then_the_policy_acts():
    keys = {"algorithm.cycle_steps": 500, "algorithm.rollout_steps": 500, "policy.log_std": -20}
    with source_of(keys | {"algorithm.start_steps": 1000}) as source:
        first, second = (source.inner.collect(0)["executed"] for _ in range(2))
    assert torch.histc(first, 4, -2, 2).min() > 200 and second.std() < 0.5


@pytest.mark.parametrize(
    ("name", "actions"), [("td3", spaces.Box(0, 3, (2, 2))), ("dqn", spaces.Discrete(3, start=-1))]
)
def test_any_observations(name, actions):
    train({"train.iterations": 3}, name, env=lambda: envs.Spaces(envs.ODD_OBSERVATIONS, actions))
    assert actions.contains(etude.load("run").predict(envs.ODD_OBSERVATIONS.sample()))


def test_dqn_reaches_the_values_of_value_iteration():
    class Chain(gym.Env):
        """Going right from the last of four places pays 1 and ends. Going left starts over."""

        observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.place = 0
            return 0, {}

        def step(self, action):
            self.place = (self.place + 1) * action
            return self.place % 4, float(self.place == 4), self.place == 4, False, {}

    keys = {"algorithm.n_step": 1, "algorithm.gamma": 0.8, "algorithm.epsilon": 1.0}
    keys |= {"algorithm.lr": 0.02, "algorithm.lr_schedule": "linear", "algorithm.target_period": 20}
    keys |= {"algorithm.buffer_size": 9999, "algorithm.minibatch_size": 64, "train.iterations": 120}
    train(keys, "dqn", env=Chain)
    q = etude.load("run").evaluate(torch.arange(4), torch.zeros(4))["q"]
    wanted = torch.tensor([[0.8**4, 0.8 ** (3 - place)] for place in range(4)])
    torch.testing.assert_close(q, wanted, atol=0.01, rtol=0)


def test_iql_needs_no_environment_and_can_go_on_in_one():
    keys = keys_for("iql") | {"algorithm.offline_steps": "all", "eval.episodes": "auto"}
    summary = etude.train("iql", keys | {"env.id": None}).summary
    assert "eval" not in summary and summary["steps"] == 96
    assert etude.load("run").predict(np.zeros(3)).shape == (1,)
    assert etude.evaluate("run", {"env.id": "Pendulum-v1", "eval.episodes": 2})["episodes"] == 2
    etude.train("iql", keys | {"out": "offline", "eval.episodes": 0})
    online = {"algorithm.offline_steps": 96, "train.iterations": 8, "train.resume_from": "offline"}
    train(online | {"out": "online"}, "iql")
    assert ["reward" in line for line in metrics("online")] == [False] * 6 + [True] * 2
    write_data(rows=70)
    with pytest.raises(etude.InputError, match="the data has changed"):
        etude.train("iql", keys | {"out": "offline", "train.iterations": 7})


def test_collection_runs_ahead_at_the_set_ratio():
    train({"train.max_staleness": 2})
    assert 0 < max(line["max_staleness"] for line in metrics()) <= 2
    state = json.loads(Path("run/checkpoints/00000006/state.json").read_text())
    assert state["backend"]["optimisers"]["critics"]["steps"] == (96 - 16) * 0.25
    train({"train.max_staleness": 2, "train.iterations": 8})
    assert metrics()[-1]["steps"] == 128


@pytest.mark.parametrize("name", ["iql", "td3"])
@pytest.mark.parametrize("key", ["train.resume_from", "policy.model"])
def test_weights_from_narrow_data_act_the_same_in_a_wider_environment(name, key):
    rng = np.random.default_rng(0)
    with h5py.File("narrow.hdf5", "w") as file:
        file["observations"], file["actions"] = (
            rng.normal(size=(40, 3)),
            rng.uniform(0.5, 1, (40, 1)),
        )
        file["rewards"], file["terminals"] = np.zeros(40), np.arange(40) % 10 == 9
    keys = {"data.path": "narrow.hdf5", "algorithm.rollout_steps": 4, "eval.episodes": 0}
    keys |= {"algorithm.minibatch_size": 8, "policy.normalize_obs": False}
    etude.train(name, keys | {"algorithm.offline_steps": "all", "train.steps": 4, "out": "before"})
    online = {"env.id": "Pendulum-v1", "algorithm.offline_steps": 4, "algorithm.lr": 0}
    etude.train(name, keys | online | {"train.steps": 8, key: "before", "out": "after"})
    before, after, obs = etude.load("before"), etude.load("after"), rng.normal(size=(5, 3))
    assert after.action_space.high > before.action_space.high
    assert after.predict(obs) == pytest.approx(before.predict(obs))


def test_two_ranks_take_the_steps_of_one(tmp_path):
    problems = {name: ("sac", keys_for(name), {}) for name in ("rlpd", "td3", "dqn", "iql")}
    cases = {
        (name, backend): (recipe, keys | {"backend.name": backend}, parts)
        for name, (recipe, keys, parts) in problems.items()
        for backend in ("ddp", "fsdp")
    }
    expected = {name: learn(*problem)[0] for name, problem in problems.items()}
    for (name, backend), (lines, _) in on_two_ranks(cases, tmp_path).items():
        for line, other in zip(lines, expected[name], strict=True):
            assert line == pytest.approx(other, 1e-3, 1e-5), (name, backend)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("sac", {"env.id": "CartPole-v1"}, "Use the recipe dqn or ppo"),
        ("dqn", {"env.id": "Pendulum-v1"}, "Use the recipe sac, td3 or ppo"),
        ("dqn", {"policy.name": "mlp"}, "Leave policy.name unset"),
        ("crossq", {"backend.name": "ddp"}, "sac with algorithm.critic_layer_norm"),
        ("crossq", {"backend.micro_batch_size": 4}, "whole minibatch"),
        (
            "crossq",
            {"cluster.component_placement.actor": "0-1", "cluster.cpu_slots": 2},
            "whole minibatch",
        ),
        ("sac", {"algorithm.buffer_size": 10**12}, "algorithm.buffer_folder"),
        ("sac", {"algorithm.buffer_size": 10**14, "algorithm.buffer_folder": "."}, "larger disk"),
        ("sac", {"algorithm.buffer_folder": "nowhere"}, "is not a folder"),
        ("sac", {"algorithm.buffer_size": 8}, "too small"),
        ("sac", {"algorithm.minibatch_size": 10**11}, "Lower algorithm.cycle_steps"),
        ("sac", {"algorithm.updates_per_step": 0.3}, "whole number"),
        ("sac", {"algorithm.cycle_steps": 3}, "multiple of algorithm.cycle_steps"),
        ("sac", {"algorithm.offline_steps": 5}, "Set data.path"),
        ("sac", {"policy.name": "lstm"}, "has a memory"),
        ("sac", {"env.sparse": True}, "reports none"),
        ("rlpd", {"data.path": None}, "Set data.path"),
        ("rlpd", {"algorithm.critics": 1}, "target_critics"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(name, changes, message, capsys):
    assert cli("train", "sac", *words(keys_for(name) | changes)) == 2
    assert message in " ".join(capsys.readouterr().err.split()) and not Path("run").exists()


def test_unbounded_actions_are_refused():
    free = spaces.Box(-np.inf, np.inf, (1,))
    with pytest.raises(etude.InputError, match="finite bounds"):
        train(env=lambda: envs.Spaces(free, free))


@pytest.mark.extras
@pytest.mark.long
@pytest.mark.parametrize("name", ["rlpd", "crossq"])
def test_compiled_updates_are_the_eager_ones(name, capsys):
    keys = {"algorithm.actor_delay": 2}
    train(keys | {"out": "eager"}, name)
    train(keys | {"train.compile": True}, name)
    assert "uncompiled" not in capsys.readouterr().err
    for line, other in zip(metrics(), metrics("eager"), strict=True):
        assert line | {"elapsed_s": 0} == pytest.approx(other | {"elapsed_s": 0}, 2e-3, 1e-4)
