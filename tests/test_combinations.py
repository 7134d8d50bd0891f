"""Every sensible combination trains, resumes and exports. Any other is refused, with the reason.

DRAWS, RAY_DRAWS and DRAW_SEED choose how many are drawn, and which. PAIRS=all tries each algorithm
with each policy.
"""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from cluster.conftest import shared_ray  # noqa: F401
from safetensors.torch import load_file
from support import combinations
from support.combinations import PLACEMENTS, PRETRAINED, draws, is_at_hand, kind_of
from support.embodied import Point
from support.runs import metrics
from support.tiny import Stock, install_fake_sglang, shrunk

import etude

DRAWS, SEED = int(os.environ.get("DRAWS", 6)), int(os.environ.get("DRAW_SEED", 1))
LOCAL = draws(DRAWS, SEED)
if os.environ.get("PAIRS") == "all":
    LOCAL += combinations.pairs()
ON_RAY = draws(int(os.environ.get("RAY_DRAWS", 2)), SEED, list(PLACEMENTS)[1:])
RUN = {"train.iterations": 3, "train.checkpoint_every": 1, "train.keep": 3, "train.compile": False}


@pytest.fixture(scope="module", autouse=True)
def stock(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        install_fake_sglang(tmp_path_factory.mktemp("site"), patch)
        yield Stock(tmp_path_factory.mktemp("stock"))


def weights(folder):
    files = sorted(Path(folder).rglob("*.safetensors"))
    assert files
    return {str(file.relative_to(folder)): load_file(file) for file in files}


def is_bound_to_train(draw):
    return draw.is_meant and is_at_hand(draw.policy) and not draw.objections()


def attempt(draw, stock, record):
    keys = draw.keys(stock) | RUN | {"out": "whole"}
    (recipe := Path("recipe.yaml")).write_text("seed: 0")
    try:
        keys = shrunk(recipe, keys)
        etude.train(recipe, keys)
    except etude.InputError as error:
        if is_bound_to_train(draw):
            raise
        record("outcome", f"refused: {error}")
        return assert_refused_well(draw, str(error))
    assert not draw.objections()
    lines = metrics("whole")
    assert len(lines) == 3 and any(line.get("grad_norm") for line in lines)
    assert_resumes(draw, recipe, keys)
    assert_serves(draw)
    record("outcome", "trained")


def assert_refused_well(draw, message):
    assert os.listdir() == ["recipe.yaml"], message
    reasons = list(map(re.escape, draw.objections()))
    if not draw.is_meant:
        reasons += [r"(algorithm|policy)\.name\b", "A world model learns by sft"]
    if not is_at_hand(draw.policy):
        reasons += ["pretrained (video )?model", "improves a trained policy"]
    assert re.search("|".join(reasons), message), message


def assert_resumes(draw, recipe, keys):
    """From what `kill -9` would have left in the second iteration."""
    later = shutil.ignore_patterns("00000002", "00000003", "model", "summary.json")
    shutil.copytree("whole", "run", ignore=later)
    etude.train(recipe, keys | {"out": "run"})
    lines, unbroken = metrics("run"), metrics("whole")
    assert [line["iteration"] for line in lines] == [1, 2, 3]
    assert lines[0] == unbroken[0] and lines[1] != unbroken[1]  # which took its own time
    if draw.is_exact:
        torch.testing.assert_close(weights("run/model"), weights("whole/model"), rtol=0, atol=0)


# Each policy is exported once, as that takes several times as long as the rest of a draw. In a
# usual run, vla is left to tests/serve/test_onnx.py.
IN_ONNX = set() if "DRAWS" in os.environ else {"vla"}


def assert_serves(draw):
    kind, policy = kind_of(draw.policy), etude.load("run")
    if kind == "worlds" or draw.rating_head:  # they neither act nor have a format
        assert etude.evaluate("run")["episodes"] > 0
        return
    if kind == "control":
        assert policy.action_space.contains(policy.predict(policy.observation_space.sample()))
    elif kind == "embodied":
        assert np.isfinite(policy.predict(Point().reset(seed=0, options={"task": "left"})[0])).all()
    else:
        assert policy.predict("red") is not None
    if draw.policy in ("lm", "diffusion", "pi0", "pi05") and not draw.steering:
        for form in ("hf", "adapter")[: 1 + (draw.option == "lora")]:
            assert weights(etude.export("run", form, form))
    elif draw.policy not in PRETRAINED and draw.policy not in IN_ONNX:
        assert (etude.export("run", "onnx", "onnx") / "policy.onnx").is_file()
        IN_ONNX.add(draw.policy)


def test_most_draws_are_bound_to_train_and_every_algorithm_can_be_drawn():
    many = draws(300, SEED, list(PLACEMENTS))
    for some in (many, draws(DRAWS, SEED)):
        assert sum(map(is_bound_to_train, some)) > len(some) / 2
    trained = [draw for draw in many if is_bound_to_train(draw)]
    assert {draw.algorithm for draw in trained} == set(combinations.ALGORITHMS)
    assert {draw.policy for draw in trained} == set(filter(is_at_hand, combinations.POLICIES))
    assert {draw.backend for draw in trained} == set(combinations.BACKENDS)


@pytest.mark.parametrize("draw", LOCAL, ids=str)
def test_a_draw(draw, stock, record_property):
    attempt(draw, stock, record_property)


@pytest.mark.ray
@pytest.mark.long
@pytest.mark.usefixtures("shared_ray")
@pytest.mark.parametrize("draw", ON_RAY, ids=str)
def test_a_draw_on_ray(draw, stock, record_property):
    attempt(draw, stock, record_property)
