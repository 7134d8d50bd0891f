"""RL for images and videos gives the local run's numbers when its parts are spread out."""

from pathlib import Path

import pytest
import torch
from support.cluster import assert_agree, placed
from support.runs import metrics

import etude

pytestmark = [pytest.mark.ray, pytest.mark.long, pytest.mark.usefixtures("shared_ray")]


def test_nft_on_a_sharded_wan_whose_ranks_need_different_transformers():
    from support import diffusion

    keys = diffusion.settings(diffusion.saved(diffusion.wan(), "wan"), "wan")
    keys |= {"algorithm.trail_ramp": 0.3, "algorithm.minibatch_size": None}
    keys |= {"backend.micro_batch_size": 2, "algorithm.lr": 1e-3}
    here = etude.train("nft", keys | {"out": "here"}).summary
    spread = placed(2, actor="0-1", rollout="0-1") | {"backend.name": "fsdp"}
    there = etude.train("nft", keys | spread).summary
    assert_agree("run", "here")
    assert metrics()[1]["drift"] == pytest.approx(metrics("here")[1]["drift"], 0.01)
    assert there["eval"]["reward"] == pytest.approx(here["eval"]["reward"], 1e-3)
    torch.testing.assert_close(*map(diffusion.trained_weights, ("run", "here")), rtol=0, atol=1e-3)
    assert Path("run/samples.png").exists()
