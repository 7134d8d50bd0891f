"""Ray clusters of two nodes, started as a user or as Slurm would start them."""

import json
import shlex
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest
from support.cluster import assert_agree, until
from support.network import PATH, two_hosts
from support.runs import ENDLESS, QUICK, metrics, train, wait_for_iteration, words

from etude.cluster.private import QUIET

pytestmark = pytest.mark.ray

SCRIPT = Path(__file__).parents[2] / "examples/slurm.sbatch"
ENV = """
import os
from pathlib import Path
from support.envs import Target

class Mine(Target):
    def __init__(self):
        from lazily import NAME
        if "ETUDE_COMPONENT" in os.environ:
            assert os.environ["SIMULATOR"] == NAME and os.environ["THROUGH"] == "wrapper"
        super().__init__()
"""
EXTENSION = """
import etude

def register():
    etude.register_algorithm("extended", type("Extended", (etude.PPO,), {}))
"""
RECIPE = """
extends: ppo
cluster:
  num_nodes: 2
  cpu_slots: 1
  component_placement:
    actor: 0-1
    rollout: 1
    env: {node_group: sim, placement: 1}
  node_groups:
    - label: sim
      node_ranks: 0-1
      env_configs:
        - node_ranks: 0-1
          python_interpreter_path: PYTHON
          env_vars:
            - SIMULATOR: mine
"""


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as both:
        yield both


@pytest.fixture
def ray_variables(hosts):
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield QUIET | {"HOME": home, "RAY_TMPDIR": home, "RAY_AUTH_MODE": "disabled"}
        for host in hosts:
            host.power_off()


@pytest.mark.long
def test_a_job_spans_two_nodes_and_outlives_one(hosts, ray_variables, monkeypatch):
    first, second = hosts
    wrapper = Path("python").absolute()
    wrapper.write_text(f'#!/bin/sh\nTHROUGH=wrapper exec {sys.executable} "$@"\n')
    wrapper.chmod(0o755)
    files = {"mine.py": ENV, "lazily.py": "NAME = 'mine'", "extension.py": EXTENSION}
    for name, text in (files | {"two.yaml": RECIPE.replace("PYTHON", str(wrapper))}).items():
        (first.folder / name).write_text(text)
    assert second.run("ls", first.folder) == (0, "")
    settings = QUICK | {"env.id": "mine:Mine", "train.iterations": 12, "backend.name": "fsdp"}
    monkeypatch.chdir(first.folder)
    train(settings | {"out": "here", "backend.name": "single"})

    def start_ray(host, rank, *options):
        command = ["ray", "start", f"--node-ip-address={host.address}", *options]
        quiet = ["sh", "-c", f"{shlex.join(command)} >log 2>&1 || cat log"]
        assert host.run(*quiet, **ray_variables, **rank) == (0, "")

    start_ray(first, {"RLINF_NODE_RANK": "0"}, "--head", "--include-dashboard=false")
    settings |= {"algorithm.name": "extended", "train.checkpoint_every": 2}
    command = ["etude", "train", "two.yaml", *words(settings)]
    variables = ray_variables | {"RLINF_EXT_MODULE": "extension"}
    began = time.monotonic()
    status, output = first.run(*command, "cluster.wait=1s", **variables)
    assert status == 2 and "Ray has only 1" in output and time.monotonic() - began < 30

    start_ray(second, {"ETUDE_NODE_RANK": "1"}, f"--address={first.address}:6379")
    report = first.run("etude", "doctor", **ray_variables)[1]
    assert f"node 0       {first.address}" in report and f"node 1       {second.address}" in report

    status, output = first.run(*command, "cluster.component_placement.actor=1", **variables)
    assert status == 2 and "does not see" in output, output

    # The second node's shard goes to the first, and comes back on resuming.
    status, output = first.run(*command, "train.max_time=1s", **variables)
    assert status == 75, output
    assert len(list(Path("run/checkpoints/00000001").glob("shard-*"))) == 2
    training = first.start(*command, **variables)
    wait_for_iteration(training, "run", 5)
    second.power_off()
    output = training.communicate(timeout=280)[0]
    assert training.returncode == 0, output
    for moved in ("actor rank 1", "rollout rank 0", "env rank 0"):
        assert f"{moved} moves to node 0" in output
    assert_agree("run", "here", iterations=12)
    until(lambda: not [p for p in first.processes() if "ray::etude" in " ".join(p.cmdline())])


SLURM = {
    "scontrol": """
if [ "$1" = show ]; then echo "$3" | tr , '\\n'; else echo "$@" >> REQUEUED; fi
""",
    # Like Slurm's, it ends every process of its step when it is told to stop.
    "srun": """
while [ "${1#--}" != "$1" ]; do
  case $1 in --nodelist=*) node=${1#*=} ;; esac
  shift
done
setsid nsenter --target="$node" --net "$@" &
trap 'kill -TERM -$!; sleep 1; pkill -KILL -s $!' TERM
wait
""",
}


@pytest.mark.long
def test_the_sbatch_script_forwards_signals_and_requeues(hosts, ray_variables):
    first, tools, requeued = hosts[0], Path("slurm").absolute(), Path("requeued").absolute()
    tools.mkdir()
    for name, text in SLURM.items():
        (tools / name).write_text("#!/usr/bin/env bash" + text.replace("REQUEUED", str(requeued)))
        (tools / name).chmod(0o755)
    job = {
        "PATH": f"{tools}:{PATH}",
        "RAY_TMPDIR": ray_variables["RAY_TMPDIR"],
        "SLURM_JOB_ID": "77",
        "SLURM_JOB_NODELIST": ",".join(str(host.pid) for host in hosts),
    }
    placement = {"cluster.cpu_slots": 1, "cluster.component_placement": {"actor": 0, "rollout": 1}}
    settings = words(QUICK | placement | ENDLESS)
    run = first.folder / "run"

    ends = {"SLURM_JOB_END_TIME": str(int(time.time()) + 240 + 25)}
    status, output = first.run(SCRIPT, "ppo", *settings, "--fresh", **job, **ends)
    assert status == 75, output
    assert "rollout: 1 process on CPU slot 0 of node 1" in output
    assert requeued.read_text() == "requeue 77\n"
    until(lambda: not any(host.processes() for host in hosts))

    done = len(metrics(run))
    again = first.start(SCRIPT, "ppo", *settings, "--fresh", **job, SLURM_RESTART_COUNT="1")
    wait_for_iteration(again, run, done + 1)
    again.send_signal(signal.SIGTERM)
    output = again.communicate(timeout=120)[0]
    assert again.returncode == 128 + signal.SIGTERM, output
    assert f"after iteration {done}." in output and requeued.read_text() == "requeue 77\n"
    newest = max((run / "checkpoints").iterdir())
    assert json.loads((newest / "state.json").read_text())["position"]["iteration"] == len(
        metrics(run)
    )
