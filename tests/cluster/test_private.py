"""The Ray that Etude starts for itself."""

import ipaddress
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from support.cluster import placed, until
from support.runs import ENDLESS, QUICK, metrics, spawn, wait_for_iteration, words

pytestmark = pytest.mark.ray

ADDRESS = re.compile(r'inet_addr\("([^"]+)"\)|inet_pton\(AF_INET6, "([^"]+)"')


@pytest.fixture
def temporary(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield lambda: list(Path(folder).glob("etude*"))


@pytest.mark.parametrize("end", ["signal", "budget"])
def test_it_stays_on_loopback_and_is_removed(temporary, end):
    calls = "connect,bind,sendto,sendmsg,sendmmsg"
    watch = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", f"trace={calls}", "-s0", "-o", "calls"]
    budget = ENDLESS if end == "signal" else {}
    settings = words(QUICK | budget | placed(2, actor="0-1", rollout=0, env=1))
    command = [*watch, "-I", "never", sys.executable, "-m", "etude", "train", "ppo", *settings]
    watcher = subprocess.Popen(command, start_new_session=True)
    if end == "signal":  # to the whole group, which Ray must outlive
        wait_for_iteration(watcher, "run", 3)
        os.killpg(watcher.pid, signal.SIGTERM)
        assert watcher.wait(120) == 128 + signal.SIGTERM  # strace waits for every process
    else:
        assert watcher.wait(120) == 0 and len(metrics()) == 6
    assert Path(f"run/checkpoints/{len(metrics()):08d}").is_dir()
    lines = [line for line in Path("calls").read_text().splitlines() if ADDRESS.search(line)]
    assert sum("connect(" in line for line in lines) > 20 and any("bind(" in x for x in lines)

    def is_local(line):
        address = ipaddress.ip_address(next(filter(None, ADDRESS.search(line).groups())))
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    assert [line for line in lines if not is_local(line) or "htons(53)" in line] == []
    assert temporary() == []


def test_killing_the_driver_leaves_no_process_behind(temporary):
    endless = ENDLESS | {"env.workers": 1, "train.max_staleness": 1}
    driver = spawn("train", "ppo", *words(QUICK | placed(env=0) | endless), start_new_session=True)
    wait_for_iteration(driver, "run", 3)
    family = psutil.Process(driver.pid).children(recursive=True)
    assert len(family) > 7 and temporary()
    os.killpg(driver.pid, signal.SIGKILL)
    driver.communicate(timeout=60)

    def lives(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    until(lambda: not any(map(lives, family)) and not temporary(), seconds=20)
