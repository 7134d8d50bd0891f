"""What can't work is said before Ray starts."""

import socket
import time
from pathlib import Path

import pytest
from support.cluster import placed
from support.runs import QUICK, cli, words

from etude.cluster import connection


@pytest.fixture(autouse=True)
def _no_ray(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(connection, "private_ray", lambda: pytest.fail("Ray was started."))


def refusal(settings, capsys):
    began = time.monotonic()
    assert cli("train", "ppo", *words(QUICK | settings)) == 2
    assert time.monotonic() - began < 20 and not Path("run").exists()
    return " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (placed(2, actor="0-3"), "2 CPU slots"),
        (placed(2, actor="0-1:0-2"), "component_placement"),
        (placed(2, critic=0), "critic"),
        (placed(8, actor="0-7"), "actor has 8 processes, and env.num_envs=4"),
        (placed(2, actor="0-1") | {"backend.name": "single"}, "single is for one process"),
        (placed(actor=0) | {"cluster.offload": True, "train.max_staleness": 1}, "take turns"),
        ({"cluster.num_nodes": 2}, "no Ray cluster runs here"),
    ],
)
def test_an_impossible_placement(settings, message, capsys):
    assert message in refusal(settings, capsys)


def test_an_address_at_which_nothing_answers(capsys, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{deaf.getsockname()[1]}")
        assert "Nothing answers at RAY_ADDRESS" in refusal(placed(actor=0), capsys)
