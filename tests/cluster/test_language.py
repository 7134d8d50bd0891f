"""The language algorithms give the local run's numbers when their parts are spread out."""

from pathlib import Path

import pytest
import torch
from support.cluster import assert_agree, model, placed
from support.language import picture, save_tiny_vlm, write_rows
from support.runs import metrics

import etude

pytestmark = [pytest.mark.ray, pytest.mark.long, pytest.mark.usefixtures("shared_ray")]
SHARDED = placed(2, actor="0-1", rollout="0-1") | {"backend.name": "fsdp"}


def test_ppo_with_lora_and_refills_where_only_some_rows_have_images(grpo):
    Path("a.png").write_bytes(picture(0))
    write_rows(
        "sums.jsonl", ({"prompt": f"{n}?", "images": ["a.png"] * (n % 3 == 0)} for n in range(30))
    )
    keys = grpo | {"policy.model": str(save_tiny_vlm("vlm")), "policy.lora": 2}
    keys |= {"policy.lora_targets": ["qkv", "q_proj"], "backend.micro_batch_size": 2}
    keys |= {"algorithm.name": "ppo", "algorithm.kl_coef": 0.1, "algorithm.refills": 2}
    keys |= {"algorithm.group_size": 2, "rollout.max_new_tokens": 3, "train.iterations": 3}
    etude.train("grpo", keys | {"out": "here"})
    etude.train("grpo", keys | SHARDED)
    assert_agree("run", "here", iterations=3)
    assert any(line["refills"] for line in metrics())
    torch.testing.assert_close(model("run"), model("here"), rtol=0, atol=1e-3)
    assert Path("run/model/adapter/adapter_model.safetensors").exists()


def test_fine_tuning(grpo):
    keys = {key: grpo[key] for key in ("policy.model", "data.path", "out")}
    keys |= {"algorithm.minibatch_size": 7, "train.epochs": 1, "backend.micro_batch_tokens": 30}
    here = etude.train("sft", keys | {"out": "here"}).summary
    there = etude.train("sft", keys | SHARDED).summary
    for line, other in zip(metrics("run"), metrics("here"), strict=True):
        assert line | {"elapsed_s": 0} == pytest.approx(other | {"elapsed_s": 0}, 1e-4)
    assert there["eval"]["loss"] == pytest.approx(here["eval"]["loss"], 1e-4)
