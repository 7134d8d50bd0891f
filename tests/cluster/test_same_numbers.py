"""A placement changes where the work is done, and not what comes of it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.cluster import assert_agree, model, placed
from support.runs import metrics, stop_after, train

import etude

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("shared_ray")]


def cases(names, long):
    return [pytest.param(name, marks=[pytest.mark.long] * (name in long)) for name in names]


# 7 environments divide by no number of workers, and their 112 rows by no minibatch.
UNEVEN = {"env.num_envs": 7, "algorithm.minibatch_size": 37, "eval.episodes": 3}
PPO = {
    "collocated ddp, compiled": placed(2, actor="0-1", env="0-1") | {"train.compile": True},
    "disaggregated ddp on one rank": placed(4, actor=0, rollout="1-2", env=3)
    | {"backend.name": "ddp", "backend.cpu_offload": True},
    "hybrid fsdp": placed(3, actor="0-1", rollout=2, env="0-1")
    | {"backend.name": "fsdp", "rollout.pipeline_stages": 2, "backend.micro_batch_size": 18},
}


@pytest.mark.parametrize("name", cases(PPO, long=["collocated ddp, compiled"]))
def test_ppo(name, capfd):
    here = train(UNEVEN | {"out": "here"})
    there = train(UNEVEN | PPO[name])
    assert_agree("run", "here", iterations=6)
    torch.testing.assert_close(model("run"), model("here"), rtol=1e-3, atol=1e-5)
    assert there.summary["eval"] == here.summary["eval"]
    assert "uncompiled" not in capfd.readouterr().err


def test_sac_with_replay_on_two_ranks():
    keys = UNEVEN | {"env.id": "Pendulum-v1", "env.max_episode_steps": 7, "eval.video": False}
    keys |= {"algorithm.rollout_steps": 8, "algorithm.cycle_steps": 4, "algorithm.n_step": 2}
    keys |= {"algorithm.start_steps": 20, "algorithm.updates_per_step": 0.25, "train.iterations": 4}
    keys |= {"policy.hidden": [16], "algorithm.critic_hidden": [16], "train.checkpoint_every": 1}
    etude.train("sac", keys | {"out": "here"})
    keys |= {"out": "run"}
    etude.train("sac", keys | placed(3, actor="0-1", rollout=2), callbacks=stop_after(3))
    etude.train("sac", keys | {"backend.name": "single"})
    assert_agree("run", "here", iterations=4)


GRPO = {
    "collocated ddp": placed(2, actor="0-1", reward=0) | {"backend.micro_batch_tokens": 30},
    "disaggregated": placed(4, actor=0, rollout=1, reward="2-3"),
    "hybrid fsdp": placed(2, actor="0-1", rollout=1, reward=0)
    | {"backend.name": "fsdp", "rollout.pipeline_stages": 2, "backend.micro_batch_size": 3}
    | {"backend.activation_checkpointing": True, "cluster.bucket_mb": 0.003},
}


@pytest.mark.parametrize("name", cases(GRPO, long=["disaggregated", "collocated ddp"]))
def test_grpo(grpo, name):
    uneven = {"algorithm.prompts": 5, "algorithm.minibatch_size": 7, "algorithm.kl_coef": 0.1}
    here = etude.train("grpo", grpo | uneven | {"out": "here"})
    there = etude.train("grpo", grpo | uneven | GRPO[name])
    assert_agree("run", "here", iterations=2)
    assert model("run").keys() == model("here").keys()
    assert there.summary["eval_before"] == here.summary["eval_before"]
    assert Path("run/samples.md").is_file()


def test_an_agent(grpo):
    keys = grpo | {"agent.name": "support.agents:twice", "agent.patience": 30}
    keys |= {"algorithm.average": "agent", "train.iterations": 2, "eval.episodes": 2}
    etude.train("grpo", keys | {"out": "here"})
    etude.train("grpo", keys | placed(2, actor="0-1", rollout="0-1", reward=0))
    assert_agree("run", "here", iterations=2)
    assert "Iteration 2" in Path("run/traces.html").read_text()


@pytest.mark.long
def test_a_sharded_checkpoint_resumes_on_any_number_of_ranks():
    settings = UNEVEN | {"backend.name": "fsdp", "eval.episodes": 0, "train.iterations": 8}
    train(settings | {"out": "here", "backend.name": "single"})
    train(settings | placed(2, actor="0-1", rollout=0), callbacks=stop_after(2))
    checkpoint = Path("run/checkpoints/00000002")
    assert json.loads((checkpoint / "checkpoint.json").read_text())["format"] == 2
    assert len(list(checkpoint.glob("shard-*.safetensors"))) == 2
    whole = etude.load(checkpoint).state_dict()
    torch.testing.assert_close({name: whole[name] for name in model("run")}, model("run"))

    train(settings | placed(3, actor="0-2", rollout=0), callbacks=stop_after(4))
    train(settings, callbacks=stop_after(6))  # one rank, without Ray
    train(settings | {"backend.name": "single"})
    assert_agree("run", "here", iterations=8)


def test_own_parts_callbacks_offloading_and_the_timeline(capfd):
    Path("ours").mkdir()
    Path("ours/__init__.py").write_text("")
    Path("ours/parts.py").write_text(
        "import etude\nfrom support.envs import Target\n"
        "class Mine(etude.PPO):\n"
        "    def prepare(self, batch, ctx):\n"
        "        ctx.log('rows', ctx.sum(batch['weight']))\n"
        "        return super().prepare(batch, ctx)\n"
    )
    actions = []

    def watch(line, policy):
        actions.append(policy.predict([100.0]))
        return {"seen": len(actions)}

    settings = {"env.id": "ours.parts:Target", "algorithm.name": "ours.parts:Mine"}
    extra = {"cluster.offload": True, "train.profile": True, "eval.every": 3}
    train(settings | placed(2, actor="0-1", rollout=0, env=1) | extra, callbacks=[watch])
    assert [(line["rows"], line["seen"]) for line in metrics()] == [(64, n) for n in range(1, 7)]
    assert set(actions) <= {5, 6} and Path("run/best/model.safetensors").is_file()
    assert "Where the time went" in capfd.readouterr().err

    events = json.loads(Path("run/profile.json").read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert sorted(names.values()) == ["actor 0", "actor 1", "env 0", "rollout 0"]
    spans = sorted((e["ts"], e["dur"], names[e["pid"]], e["name"]) for e in events if "ts" in e)
    assert sum(name == "simulate" for *_, name in spans) >= 6 * 16
    # Whenever the rollout comes onto the device both ranks have left it, and the other way round.
    present, turns = {"actor 0", "actor 1"}, 0
    moves = [
        (t + (d if n == "offload" else 0), who, n) for t, d, who, n in spans if n[-4:] == "load"
    ]
    for _, who, name in sorted(moves):
        if name == "onload":
            assert not any(other[0] != who[0] for other in present)
            turns += who == "rollout 0"
        (present.add if name == "onload" else present.discard)(who)
    assert turns == 6 + 2


SCRIPT = """
import sys
import gymnasium as gym, numpy as np
import etude

class Large(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (400_000,)), gym.spaces.Discrete(2)
    zebra, aardvark = 1, 2

    def reset(self, *, seed=None, options=None):
        return np.zeros(400_000, np.float32), {}

    def step(self, action):
        return self.reset()[0], float(action), False, False, {}

    def close(self):
        open(f"closed-{'ray' in sys.modules}", "w").close()

settings = {"env.num_envs": 8, "algorithm.rollout_steps": 2, "algorithm.epochs": 1, "out": "run"}
settings |= {"policy.hidden": [2], "eval.episodes": 0, "rollout.pipeline_stages": 2}
etude.train("ppo", settings | {"train.iterations": 1}, env=Large)
cluster = {"train.iterations": 3, "cluster.component_placement.env": 0, "cluster.timeout": "5s"}
etude.train("ppo", settings | cluster, env=Large)
"""


@pytest.mark.long
def test_a_script_s_own_class_resumes_on_a_cluster_with_observations_that_fill_a_socket():
    Path("script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.returncode == 0 and "after iteration 1." in done.stderr, done.stderr
    assert "replaced" not in done.stderr and Path("closed-True").exists()
