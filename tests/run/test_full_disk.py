"""The kernel refuses the writes here: by a limit on a file's size, or from /dev/full."""

import contextlib
import os
import resource
from pathlib import Path

import numpy as np
import pytest
from support.embodied import collect
from support.runs import QUICK, assert_same_run, cli, metrics, train, words

from etude.core import store
from etude.core.errors import EtudeError
from etude.data.lerobot import Dataset
from etude.envs.render import save_gif
from etude.run.folder import MetricsFile

SHORT = {"train.iterations": 2, "policy.hidden": [4]}


@contextlib.contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_line_of_metrics_is_whole_or_absent():
    with contextlib.closing(MetricsFile(Path(), Path(), 0)) as file:
        file.log({"iteration": 1})
        with pytest.raises(OSError, match="too large"), room_for(25):
            file.log({"iteration": 2})
        file.log({"iteration": 3})
    assert metrics(".") == [{"iteration": 1}, {"iteration": 3}]


@pytest.mark.parametrize(
    "write",
    [
        lambda path: store.write_json(path, list(range(99))),
        lambda path: save_gif(path, [np.zeros((8, 8, 3), np.uint8)] * 2, 40),
    ],
)
def test_the_earlier_file_stays_and_no_draft_does(write):
    Path("file").write_text("earlier")
    with pytest.raises(OSError, match="too large"), room_for(20):
        write(Path("file"))
    assert os.listdir() == ["file"] and Path("file").read_text() == "earlier"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it is Linux's")
def test_a_run_whose_summary_did_not_fit_is_finished_by_the_same_command(capsys):
    Path("run").mkdir()
    Path("run/.summary.json.partial").symlink_to("/dev/full")
    command = ["train", "ppo", *words(QUICK | SHORT)]
    assert cli(*command) == 1 and "No space left" in capsys.readouterr().err
    assert not Path("run/summary.json").exists()
    assert cli(*command) == 0
    train(SHORT | {"out": "whole"})
    assert_same_run("run", "whole")


def test_a_plot_that_does_not_fit_is_explained(capsys):
    train(SHORT)
    with room_for(20):
        status = cli("plot", "run", "--to", "a.csv")
    assert status == 1 and "Free some space" in capsys.readouterr().err
    assert os.listdir() == ["run"]


def test_a_recording_goes_on_if_its_first_episode_did_not_fit():
    keys = {"collect.episodes": 2, "log.progress": False}
    collect(keys | {"out": "whole"})
    size = Path("whole/config.yaml").stat().st_size
    with pytest.raises(EtudeError, match="Free some space"), room_for(size):
        collect(keys)
    assert Path("data/config.yaml").exists()
    collect(keys)
    assert Dataset("data").fingerprint() == Dataset("whole").fingerprint()
