"""The embodied pipeline under a cluster block."""

import pytest
import torch
from support.cluster import assert_agree, model, placed
from support.embodied import train
from support.runs import metrics
from support.vla_models import save_tiny_pi0

import etude

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("shared_ray")]
HYBRID = placed(2, actor="0-1", rollout=1, env=0)
HYBRID |= {"backend.name": "fsdp", "rollout.pipeline_stages": 2}


def assert_same_lines(run, expected):
    for line, other in zip(metrics(run), metrics(expected), strict=True):
        assert line | {"elapsed_s": 0} == pytest.approx(other | {"elapsed_s": 0}, 1e-3, 1e-5)


@pytest.mark.long
def test_the_demo_runs_unchanged_with_fsdp_in_hybrid_mode():
    tiny = {"stages.demos.collect.episodes": 5, "train.iterations": 2, "env.num_envs": 5}
    tiny |= {"eval.episodes": 9, "eval.video": False, "stages.sft.data.held_out": 1}
    tiny |= {"stages.sft.algorithm.examples": 256}  # a hundred steps of Adam blow rounding up
    here = etude.train("vla-tabletop", tiny | {"out": "here"})
    there = etude.train("vla-tabletop", tiny | HYBRID | {"out": "run"})
    for stage in ("sft", "rl"):
        assert_same_lines(f"run/stages/{stage}", f"here/stages/{stage}")
    assert list(there.summary["stages"]) == list(here.summary["stages"])
    assert there.summary["eval"] == here.summary["eval"]


@pytest.mark.long
def test_pi0_is_sharded_for_grpo(demos):
    keys = {"policy.model": str(save_tiny_pi0("base")), "policy.chunk": 3, "policy.flow_steps": 2}
    keys |= {"data.path": demos, "algorithm.demo_coef": 0.1, "train.iterations": 2}
    train("vla-grpo", keys | {"out": "here"})
    train("vla-grpo", keys | HYBRID | {"backend.activation_checkpointing": True})
    assert_agree("run", "here")
    torch.testing.assert_close(model("run"), model("here"), rtol=0, atol=2e-3)


@pytest.mark.long
def test_dagger_keeps_every_ranks_labels(demos):
    train("dagger", {"data.path": demos, "out": "here"})
    train("dagger", {"data.path": demos} | placed(2, actor="0-1"))
    assert_same_lines("run", "here")


@pytest.mark.long
def test_a_world_model_lives_where_env_is_placed(demos):
    keys = {"data.path": demos, "policy.hidden": [8], "train.iterations": 2, "eval.video": False}
    etude.train("world-model", keys | {"out": "world"})
    inside = {"env.id": "world", "env.world.model": "world", "env.world.data": demos}
    train("vla-ppo", inside | {"out": "here"})
    train("vla-ppo", inside | HYBRID | {"backend.name": "ddp"})
    assert_same_lines("run", "here")
