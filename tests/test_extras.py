"""Installation, the trackers and the real pretrained model."""

import json
import os
import site
import subprocess
import sys
from pathlib import Path

import pytest
from support.runs import QUICK, metrics, spawn, stop_after, train, words

import etude

pytestmark = pytest.mark.extras
ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_an_installed_copy_trains_outside_the_checkout(origin, tmp_path):
    def run(*command):
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    if origin == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", ROOT)
    package = next(Path("dist").glob("*.whl")) if origin == "wheel" else f"git+{ROOT.as_uri()}"
    # The new environment borrows the dependencies, but not the editable install's path file.
    run(sys.executable, "-m", "venv", "fresh")
    (packages,) = Path("fresh").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    options = ("--no-deps", "--no-build-isolation", "--ignore-installed", "--no-index")
    run("fresh/bin/python", "-m", "pip", "install", *options, package)
    assert str(tmp_path) in run("fresh/bin/python", "-c", "import etude; print(etude.__file__)")
    run("fresh/bin/etude", "train", "ppo-cartpole", *words(QUICK | {"env.workers": 1}))
    assert json.loads(run("fresh/bin/etude", "eval", "run", "--json"))["episodes"] == 100


def test_tensorboard_gets_every_iteration_across_a_resume():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train({"log.to": "tensorboard"}, callbacks=stop_after(2))
    train({"log.to": "tensorboard"})
    events = EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    assert [event.step for event in events] == [line["steps"] for line in metrics()]
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in metrics()])


@pytest.mark.parametrize("name", ["wandb", "swanlab"])
def test_a_hosted_tracker_records_offline(name, tmp_path):
    offline = {"WANDB_MODE": "offline", "SWANLAB_MODE": "offline", "HOME": str(tmp_path)}
    process = spawn("train", "ppo", *words(QUICK), f"log.to={name}", env=os.environ | offline)
    assert process.communicate() and process.returncode == 0
    records = [path.read_bytes() for path in Path("run", name).rglob(f"*.{name}")]
    assert any(record.count(b"clip_fraction") >= 6 for record in records)


@pytest.mark.long
def test_the_arithmetic_recipe_checks_out_on_the_real_model():
    findings = {
        finding.name: finding
        for finding in etude.check("grpo-arithmetic", {"backend.micro_batch_size": 8})
    }
    assert "<|im_start|>user" in findings["sample 1"].message
    assert [findings[name].status for name in ("ratio", "gradients", "length")] == ["ok"] * 3
