"""Real architectures, at a tiny size, through every stage."""

import shutil

import pytest
import torch
import transformers
from support.cluster import model
from support.embodied import Point, train
from support.runs import cli, metrics
from support.vla_models import save_tiny_encoder, save_tiny_pi0, save_tiny_vlm

import etude
from etude.data.recordings import Recordings, RecordingsConfig

pytestmark = pytest.mark.extras
ONE_STEP = {"train.iterations": 2, "algorithm.minibatch_size": None, "algorithm.epochs": 1}


def reinforce(keys):
    for start, recipe in (("sft", "vla-ppo"), ("vla-ppo", "vla-grpo")):
        every_group = {"algorithm.skip_equal_groups": False} if recipe == "vla-grpo" else {}
        train(recipe, ONE_STEP | every_group | keys | {"policy.model": start, "out": recipe})
        assert all(line["approx_kl"] < 1e-6 for line in metrics(recipe))
        assert any(line["grad_norm"] for line in metrics(recipe))


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("pi0", {"policy.freeze": ["backbone"]}),
        ("pi05", {"policy.lora": 2, "policy.flow_noise": "learned"}),
    ],
)
def test_pi_is_fine_tuned_reinforced_and_exported(kind, keys, demos, capsys):
    base = str(save_tiny_pi0("base", kind))
    own = {
        "policy.model": base,
        "policy.chunk": 3,
        "policy.flow_steps": 2,
        "policy.prompt_tokens": 32,
    }
    summary = train(
        "sft",
        own | {"data.path": demos, "algorithm.lr": 0.003, "train.iterations": 20, "out": "sft"},
    ).summary
    assert summary["eval"]["action_error"] < summary["eval_before"]["action_error"]
    shutil.rmtree(base)
    reinforce(keys)
    assert cli("export", "vla-grpo", "--format", "hf", "--to", "exported") == 0
    theirs = getattr(transformers, f"{kind.upper()}ForConditionalGeneration").from_pretrained(
        "exported"
    )
    weight = model("vla-grpo")["network.model.action_out_proj.weight"]
    assert torch.equal(theirs.action_out_proj.weight, weight)
    assert not torch.equal(weight, model("sft")["network.model.action_out_proj.weight"])
    obs = Point().reset(seed=0, options={"task": "left"})[0]
    chunks = [etude.load(name).predict(obs) for name in ("exported", "vla-grpo")]
    torch.testing.assert_close(*chunks, atol=1e-4, rtol=0)
    with pytest.raises(etude.InputError, match=r"wrist.*front"):
        train("vla-ppo", {"policy.model": "exported", "env.kwargs.camera": "wrist"})
    if "policy.lora" in keys:
        etude.export("vla-grpo", "adapter", "adapter")
        assert "--format hf --to BASE" in capsys.readouterr().err
    again = train("sft", {"policy.model": "exported", "data.path": demos, "train.iterations": 1})
    expected = etude.evaluate(
        "vla-grpo", {"data.path": demos, "data.held_out": 0.1, "eval.episodes": 4}, trust=True
    )
    assert again.summary["eval_before"]["action_error"] == pytest.approx(
        expected["action_error"], 1e-3
    )


def test_changes_are_measured_as_far_ahead_as_pi_predicts(demos):
    keys = {"policy.model": str(save_tiny_pi0("base", "pi0")), "policy.relative_actions": 1}
    keys |= {"policy.chunk": 1, "policy.prompt_tokens": 32, "data.path": demos, "data.held_out": 0}
    policy = etude.load(train("sft", keys | ONE_STEP | {"algorithm.minibatch_size": 8}).out)
    data = Recordings(RecordingsConfig(path=demos, held_out=0))
    near, far = (data.normalization("mean_std", 1, ahead) for ahead in (1, policy.horizon))
    assert near != far == policy.normalization


@pytest.mark.parametrize(
    ("save", "keys"),
    [(save_tiny_encoder, {"policy.freeze": ["backbone"]}), (save_tiny_vlm, {"policy.lora": 2})],
)
def test_a_pretrained_backbone_is_fine_tuned_and_reinforced(save, keys, demos):
    own = {"policy.backbone": str(save("base")), "policy.head": "tokens", "policy.bins": 5}
    train("sft", own | keys | {"data.path": demos, "out": "sft"})
    shutil.rmtree("base")
    reinforce(keys)
