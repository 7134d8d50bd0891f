"""Whole runs through Megatron on Ray: its ranks load, publish, save and resume."""

from pathlib import Path

import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load_file
from support.cluster import assert_agree, model, placed
from support.language import picture, save_tiny_model, write_rows
from support.megatron_ranks import layout, save_model
from support.runs import cli, metrics

import etude

pytestmark = pytest.mark.usefixtures("shared_ray")
TWO = placed(2, actor="0-1", rollout="0")


@pytest.mark.ray
@pytest.mark.long
def test_two_ranks_that_split_each_layer_agree_with_one(grpo):
    grpo |= {"algorithm.kl_coef": 0.1, "train.iterations": 2, "eval.episodes": 0}
    etude.train("grpo", grpo | {"out": "here"})
    etude.train("grpo", grpo | TWO | layout(tensor=2))
    assert_agree("run", "here", iterations=2)
    torch.testing.assert_close(model("run"), model("here"), rtol=0, atol=1e-4)


@pytest.mark.megatron
def test_a_run_resumes_under_each_layout_and_its_checkpoint_exports(grpo):
    grpo |= {"policy.model": save_model(Path("moe"), "deepseek-v3"), "algorithm.name": "ppo"}
    grpo |= {"algorithm.kl_coef": 0.1, "backend.micro_batch_size": 3, "eval.episodes": 0}
    grpo |= {"policy.freeze": ["model.norm"], "cluster.bucket_mb": 0.001}
    etude.train("grpo", grpo | {"out": "here"})
    etude.train("grpo", grpo | TWO | layout(pipeline=2) | {"train.iterations": 1})
    taking_turns = TWO | layout(expert=2) | {"cluster.offload": True}
    etude.train("grpo", grpo | taking_turns | {"train.iterations": 2})
    checkpoint = Path("run/checkpoints/00000002")
    assert {file.suffix for file in checkpoint.iterdir()} == {".json", ".safetensors"}
    assert cli("export", str(checkpoint), "--format", "hf", "--to", "exported") == 0
    exported = load_file("exported/model.safetensors")
    torch.testing.assert_close(exported, model("run"), rtol=0, atol=0)
    etude.train("grpo", grpo | layout() | {"train.iterations": 3})
    etude.train("grpo", grpo)
    assert_agree("run", "here", iterations=4)


@pytest.mark.megatron
def test_fine_tuning_a_model_that_sees(grpo):
    Path("a.png").write_bytes(picture(0))
    rows = ({"prompt": f"{n}?", "answer": n, "images": ["a.png"] * (n % 2)} for n in range(30))
    keys = {"data.path": str(write_rows("rows.jsonl", rows)), "out": "run"}
    keys |= {"policy.model": save_model(Path("vlm"), "qwen2.5-vl"), "algorithm.minibatch_size": 7}
    keys |= {"train.epochs": 1, "algorithm.lr": 1e-3, "backend.micro_batch_size": 2}
    here = etude.train("sft", keys | {"out": "here"}).summary
    there = etude.train("sft", keys | TWO | layout(pipeline=2)).summary
    for line, other in zip(metrics("run"), metrics("here"), strict=True):
        assert line | {"elapsed_s": 0} == pytest.approx(other | {"elapsed_s": 0}, 1e-4)
    assert there["eval"]["loss"] == pytest.approx(here["eval"]["loss"], 1e-4)


@pytest.mark.megatron
def test_the_recipe_for_moonlight_runs_at_a_tiny_size():
    write_rows("rows", ({"prompt": f"{n}?", "solutions": [r"\boxed{7}"]} for n in range(10)))
    keys = {"policy.model": str(save_tiny_model("model", "deepseek_v3")), "data.path": "rows"}
    keys |= {"rollout.engine": "builtin", "rollout.max_new_tokens": 4, "algorithm.prompts": 2}
    keys |= {"algorithm.skip_equal_groups": False, "train.iterations": 1, "out": "run"}
    keys |= {"backend.expert_parallel": 2, "cluster.cpu_slots": 2, "eval.episodes": 0}
    etude.train("math-moonlight-megatron", keys)
    (line,) = metrics()
    assert line["entropy"] > 0 and line["reward"] == pytest.approx(10 * line["success"] - 5)


@pytest.mark.megatron
def test_grpo_on_smollm2_in_two_stages(grpo):
    cached = try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json")
    grpo |= {"policy.model": str(Path(cached).parent), "algorithm.lr": 1e-6}
    grpo |= {"reward.name": "support.megatron_ranks:characters", "algorithm.prompts": 2}
    grpo |= {"train.iterations": 2, "eval.episodes": 0, "backend.micro_batch_size": 4}
    etude.train("grpo", grpo | {"out": "here"})
    etude.train("grpo", grpo | TWO | layout(pipeline=2))
    for line, other in zip(metrics("run"), metrics("here"), strict=True):
        assert line["grad_norm"] > 0.1
        assert line | {"elapsed_s": 0} == pytest.approx(other | {"elapsed_s": 0}, 1e-4, 1e-6)
