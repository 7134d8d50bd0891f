import gc
import os
import time
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("etude", derandomize=True, deadline=None, max_examples=40, database=None)
settings.register_profile("long", settings.get_profile("etude"), max_examples=600)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "etude"))
gc.set_threshold(50_000)  # at the usual 700, the collector takes a fifth of the imports
torch.set_num_threads(1)  # tests run side by side
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTHONPATH"] = str(Path(__file__).parent)  # commands can name support.envs:Class
OUT_OF_TIME = "No time is left for this test. Run: make test-extras test-cluster"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _curves_are_not_rendered(request, monkeypatch):
    """That takes twice as long as a small run. A test that looks at them is marked `plots`."""
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, to, **__: to.touch())


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from support.language import save_tiny_model

    return str(save_tiny_model(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="session")
def demos(tmp_path_factory):
    """The expert's episodes in `support.embodied.Point`."""
    from support.embodied import collect

    folder = str(tmp_path_factory.mktemp("demos") / "data")
    collect({"collect.episodes": 20, "collect.closing_frame": True, "out": folder})
    return folder


@pytest.fixture
def grpo(tiny_model):
    """Settings of a GRPO run that takes a moment."""
    from support.language import write_sums

    return {
        "policy.model": tiny_model,
        "data.path": str(write_sums("sums.jsonl")),
        "reward.name": "support.language:count_sevens",
        "rollout.max_new_tokens": 6,
        "algorithm.prompts": 3,
        "algorithm.group_size": 4,
        "algorithm.lr": 1e-3,
        "train.iterations": 4,
        "out": "run",
    }


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    if time.time() > float(os.environ.get("TESTS_UNTIL", "inf")):
        pytest.skip(OUT_OF_TIME)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI") and OUT_OF_TIME not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"CI allows no skip: {report.longrepr}"
    return report
