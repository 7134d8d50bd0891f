"""The same command finds what earlier commits stored, which had far fewer keys."""

import shutil
from pathlib import Path

import pytest
import torch
from support.cluster import assert_agree, model
from support.runs import metrics

import etude
from etude.core.recipe import read_recipe
from etude.run.stages.run import Stages

STORED = Path(__file__).parent / "stored"
SETTINGS = {"env.id": "CartPole-v1", "env.num_envs": 2, "policy.hidden": [4], "eval.episodes": 0}
SETTINGS |= {"algorithm.rollout_steps": 32, "algorithm.epochs": 2, "train.iterations": 4}


def test_the_same_command_finds_a_stopped_run_and_finishes_it():
    """It is `ppo` with SETTINGS, stopped by a callback after two iterations."""
    shutil.copytree(STORED / "0e31a66", "runs")
    (folder,) = Path("runs").iterdir()
    before, weights = metrics(folder), model(folder)
    for opened in (folder, folder / "checkpoints/00000002"):
        loaded = etude.load(opened).state_dict()
        torch.testing.assert_close({name: loaded[name] for name in weights}, weights)
    assert etude.train("ppo", SETTINGS).out == folder
    assert metrics(folder)[:2] == before
    etude.train("ppo", SETTINGS | {"out": "unbroken"})
    assert_agree(folder, "unbroken", iterations=4)


@pytest.mark.parametrize(
    ("recipe", "folder"),
    [
        ("vla-tabletop", "vla-tabletop-8201a3ac"),
        ("vla-metaworld", "vla-metaworld-60c2b782"),
        ("l.yaml", "l-063a56e5"),
    ],
)
def test_a_recipe_with_stages_keeps_the_folder_that_c0e7ff3_gave_it(recipe, folder):
    Path("l.yaml").write_text("stages: [{name: a, extends: grpo-arithmetic}]")
    assert Stages(read_recipe(recipe), {}, 0).folder.name == folder
