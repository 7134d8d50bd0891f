import json
import math
import os
import random
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import imageio.v3 as imageio
import numpy as np
import pytest
import torch
import yaml
from support.envs import Target
from support.networks import Plain, RootOfZero
from support.runs import QUICK, assert_same_run, cli, metrics, snapshot, stop_after, train, words

import etude
from etude.core.interfaces import AlgorithmConfig
from etude.run.loop import learning_rate
from etude.run.samples import write_samples


@pytest.mark.plots
def test_the_run_folder(capsys):
    result = train({"out": None, "eval.episodes": 7, "eval.video": True})
    assert result.out.parent == Path("runs") and result.out.name.startswith("ppo-")
    summary = json.loads((result.out / "summary.json").read_text())
    assert summary == result.summary and (summary["steps"], summary["iterations"]) == (384, 6)
    assert (
        summary["eval"].keys() == {"episodes", "reward", "reward_ci"} and summary["steps_per_s"] > 0
    )
    assert {"etude", "torch"} <= summary["versions"].keys()
    assert {"iteration", "steps", "elapsed_s", "reward", "loss", "grad_norm"} <= metrics(
        result.out
    )[2].keys()
    assert imageio.imread(result.out / "episode.gif").shape[0] > 3
    assert imageio.imread(result.out / "curves.png").std() > 0
    stored = {path.suffix for path in result.out.glob("*/**/*.*")}
    assert stored == {".json", ".safetensors"}
    printed = capsys.readouterr()
    assert "on device cpu" in printed.err and "steps/s" in printed.err and "\x1b" not in printed.err
    assert "Before:" in printed.out and "After:" in printed.out

    config = yaml.safe_load((result.out / "config.yaml").read_text())
    assert (config["device"], config["env"]["engine"], config["train"]["compile"]) == (
        "cpu",
        "gymnasium",
        False,
    )
    assert cli("train", result.out / "config.yaml", "out=again") == 0
    assert_same_run(result.out, "again")


def test_the_default_folder_follows_only_what_shapes_learning():
    changes = ({}, {"train.iterations": 7, "eval.every": 3}, {"seed": 1})
    first, longer, other = (train(change | {"out": None}).out for change in changes)
    assert first == longer != other


def test_validation_keeps_the_best_model_and_changes_nothing():
    saved = {}

    def note(line, policy):
        saved[line["iteration"]] = snapshot(policy)

    settings = {
        "algorithm.lr": 1e-2,
        "eval.every": 2,
        "eval.validation_episodes": 5,
        "train.iterations": 9,
    }
    summary = train(settings, policy=Plain, callbacks=[note]).summary
    scores = {m["iteration"]: m["validation/reward"] for m in metrics() if "validation/reward" in m}
    assert list(scores) == [2, 4, 6, 8, 9] and summary["best"]["iteration"] == max(
        scores, key=scores.get
    )
    torch.testing.assert_close(
        snapshot(etude.load("run/best", policy=Plain)), saved[summary["best"]["iteration"]]
    )
    train(settings | {"eval.every": 0, "out": "quiet"}, policy=Plain)
    torch.testing.assert_close(
        snapshot(etude.load("quiet", policy=Plain)), saved[9], rtol=0, atol=0
    )


def test_training_validation_and_evaluation_meet_different_episodes():
    met = []

    class Noting(Target):
        def reset(self, *, seed=None, options=None):
            met.append(seed)
            return super().reset(seed=seed)

    train({"eval.every": 3, "eval.episodes": 30}, env=Noting)
    assert {seed % 4 for seed in met} == {0, 1, 2}  # the low bits name the split


def test_callbacks_add_metrics_and_stop_the_run():
    def add(line, policy):
        line["norm"] = next(policy.parameters()).norm()
        return {"odd": np.float32("nan")}

    result = train(callbacks=[add, *stop_after(2)])
    assert result.finished and len(metrics()) == 2 and Path("run/model").is_dir()
    assert metrics()[1]["norm"] > 0 and metrics()[1]["odd"] is None


def test_the_callers_generators_and_threads_are_left_as_they_were():
    def draws():
        return torch.rand(()).item(), np.random.rand(), random.random(), torch.get_num_threads()

    results = []
    for work in (lambda: None, lambda: train({"train.threads": 2})):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        work()
        results.append(draws())
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nan_reward", "reward is nan in environment 0 at its step 3"),
        ("nan_obs", r"observation\[0\] is nan in environment 0 at its step 3"),
        ("nan_final", "is nan in environment 0 at the end of an episode"),
    ],
)
def test_nan_from_the_environment_stops_the_run_with_its_place(fault, message):
    with pytest.raises(etude.NonFiniteError, match=message):
        train(env=lambda: Target(fault))


def test_a_nan_gradient_stops_the_run_and_the_last_checkpoint_stays_good():
    class Late(etude.PPO):
        def loss(self, outputs, minibatch):
            return super().loss(outputs, minibatch)["loss"] / (minibatch["progress"] < 0.5)

    with pytest.raises(etude.NonFiniteError, match=r"gradient of the update 'policy' .* batch 4"):
        train({"train.checkpoint_every": 1}, algorithm=Late)
    assert max(os.listdir("run/checkpoints")) == "00000003"
    assert all(p.isfinite().all() for p in etude.load("run").parameters())
    with pytest.raises(etude.NonFiniteError, match=r"not finite: grad_norm\)"):
        train({"out": "other"}, policy=RootOfZero)


def test_running_out_of_memory_names_the_keys():
    class Greedy(etude.PPO):
        def prepare(self, batch, ctx):
            return torch.empty(2**60, dtype=torch.uint8)

    with pytest.raises(
        etude.EtudeError, match=r"micro_batch_size.*activation_checkpointing.*precision"
    ):
        train(algorithm=Greedy)


def test_mixed_precision_trains_in_an_environment_with_a_ratio_of_one():
    train({"backend.precision": "bf16", "algorithm.lr": 0})
    assert all(line["approx_kl"] < 1e-6 and line["grad_norm"] > 0 for line in metrics())


def test_schedules():
    def rate(progress, iteration=99, **config):
        return learning_rate(AlgorithmConfig(lr=2, **config), progress, iteration)

    assert [rate(0.25, lr_schedule=name) for name in ("constant", "linear", "cosine")] == [
        2,
        1.5,
        1 + math.cos(math.pi / 4),
    ]
    assert [rate(0, iteration, warmup=3) for iteration in range(5)] == [0.5, 1, 1.5, 2, 2]


def test_a_saved_policy_scores_the_same_in_a_plain_gymnasium_loop():
    seeds = []

    class Noting(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    train({"env.id": "Pendulum-v1"})
    scored = etude.evaluate(
        "run", {"eval.episodes": 3}, env=lambda: Noting(gym.make("Pendulum-v1"))
    )
    policy, env, total = etude.load("run"), gym.make("Pendulum-v1"), 0
    for seed in seeds[:3]:
        obs, _ = env.reset(seed=seed)
        for _ in range(200):
            obs, reward, *_ = env.step(policy.predict(obs))
            total += reward
    assert total / 3 == pytest.approx(scored["reward"], rel=1e-4)


def test_a_run_starts_from_anothers_weights_and_keeps_frozen_parts():
    train({"out": "first"})
    train({"policy.model": "first", "policy.freeze": ["actor"]})
    first, second, rebuilt = (
        etude.load(p).network for p in ("first", "run", "run/checkpoints/00000006")
    )
    assert torch.equal(first.actor[0].weight, second.actor[0].weight)
    assert not torch.equal(first.critic[0].weight, second.critic[0].weight)
    torch.testing.assert_close(snapshot(rebuilt), snapshot(second))


def test_registered_names_and_the_extension_module(monkeypatch):
    Path("my_extension.py").write_text(
        "import etude\n"
        "from support import envs, networks\n"
        "etude.register_env('target', envs.Target)\n"
        "etude.register_model('plain', networks.Plain)\n"
        "etude.register_algorithm('mine', etude.PPO)\n"
        "etude.register_advantage('reward', lambda batch, config: batch['reward'] * 0 + 2)\n"
        "@etude.register_loss('constant')\n"
        "def constant(outputs, minibatch, config):\n"
        "    return minibatch['advantage'] + 0 * outputs['logprob']\n"
    )
    monkeypatch.setenv("ETUDE_EXT_MODULE", "my_extension")
    names = {"env.id": "target", "policy.name": "plain", "algorithm.name": "mine"}
    parts = {"algorithm.advantage": "reward", "algorithm.loss": "constant"}
    train(names | parts | {"algorithm.normalize_advantage": False})
    assert metrics()[0]["policy_loss"] == pytest.approx(2)
    assert isinstance(etude.load("run").network, Plain)


def test_a_plugin_registers_through_its_entry_point(grpo):
    Path("plug-1.dist-info").mkdir()
    Path("plug-1.dist-info/METADATA").write_text("Name: plug\nVersion: 1\n")
    Path("plug-1.dist-info/entry_points.txt").write_text("[etude.plugins]\nplug = plug\n")
    Path("plug.py").write_text(
        "import etude\netude.register_reward('parts', lambda c, r: {'a': 1, 'b': 2})\n"
    )
    command = [
        sys.executable,
        "-m",
        "etude",
        "train",
        "grpo",
        *words(grpo | {"reward.name": "parts"}),
    ]
    subprocess.run(command, check=True)
    assert [metrics()[0][name] for name in ("reward", "reward/a", "reward/b")] == [3, 1, 2]


def test_nothing_connects_anywhere(grpo):
    code = (
        "import sys, etude\n"
        "def refuse(event, arguments):\n"
        "    if event in ('socket.connect', 'socket.getaddrinfo', 'socket.sendto'):\n"
        "        print('NETWORK', event)\n"
        "        raise OSError\n"
        "sys.addaudithook(refuse)\n"
        f"etude.train('ppo', {QUICK | {'env.workers': 1, 'out': 'a'}})\n"
        f"etude.train('grpo', {grpo})\n"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.count("Trained") == 2 and "NETWORK" not in output


def test_completions_stay_text_in_samples():
    sample = {"prompt": "p", "answers": [], "completion": "````\n<script>\x1b[2J", "reward": 0}
    write_samples(Path("samples.md"), [], [sample])
    assert "`````text\n````\n<script>\\x1b[2J\n`````" in Path("samples.md").read_text()
