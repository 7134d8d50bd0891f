"""Finds the nodes of a cluster, gives them their ranks, and asks each what it has."""

import json
import platform
import time
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import etude
from etude.cluster import machine
from etude.cluster.placement import Node
from etude.core.config import seconds
from etude.core.errors import InputError, first_line
from etude.run.cluster_config import ClusterConfig

_ANSWER_SECONDS = 120  # importing torch from a cold network disk


@dataclass(frozen=True)
class Machine:
    node: Node
    id: str
    address: str
    found: dict[str, Any]
    """What `machine.look` gave, and the `python` that gave it under `executable`."""

    def describe(self) -> str:
        node, found = self.node, self.found
        has = f"{node.devices} × {node.accelerator} ({found['vendor']}), " if node.devices else ""
        versions = f"Python {found['python']}, Etude {found['etude']}, Ray {found['ray']}"
        problems = "".join(f"; {problem}" for problem in found["problems"])
        return f"{self.address}: {has}{node.cpus} cores; {versions}{problems}"


def on(node_id: str) -> dict[str, Any]:
    """Return Ray's options for running on a node. Etude shares out its devices itself."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, False)}


def this_machine() -> Machine:
    found = machine.look()
    node = Node(0, found["cores"], found["accelerator"], found["devices"])
    return Machine(node, "", "127.0.0.1", found)


def _on_each(function: Any, calls: list[tuple[Any, ...]]) -> list[Any]:
    task = ray.remote(function)
    asked = [task.options(**on(node["NodeID"]), max_retries=0).remote(*a) for node, *a in calls]
    deadline, answers = time.monotonic() + _ANSWER_SECONDS, []
    for (node, *_), reference in zip(calls, asked, strict=True):
        try:
            answers.append(ray.get(reference, timeout=max(1, deadline - time.monotonic())))
        except ray.exceptions.RayError as error:
            raise InputError(
                f"The node at {node['NodeManagerAddress']} does not answer ({first_line(error)}). "
                "Start Ray on it again."
            ) from None
    return answers


def _present(count: int, wait: float) -> list[dict[str, Any]]:
    deadline = time.monotonic() + wait
    while len(nodes := [node for node in ray.nodes() if node["Alive"]]) < count:
        if time.monotonic() > deadline:
            raise InputError(
                f"cluster.num_nodes={count}, and Ray has only {len(nodes)}, at "
                f"{', '.join(node['NodeManagerAddress'] for node in nodes)}. Run `ray start "
                "--address=HEAD:PORT` on the others, raise cluster.wait, or lower num_nodes."
            )
        time.sleep(0.2)
    return nodes


def _ranked(nodes: list[dict[str, Any]], config: ClusterConfig) -> list[dict[str, Any]]:
    def declared() -> str | None:  # nested, so that it needs no Etude on the node
        import os

        return os.environ.get("ETUDE_NODE_RANK") or os.environ.get("RLINF_NODE_RANK") or None

    ranks = _on_each(declared, [(node,) for node in nodes]) if len(nodes) > 1 else ["0"]
    fix = "Export ETUDE_NODE_RANK (or RLINF_NODE_RANK) as 0, 1, ... on each before `ray start`."
    if not any(ranks):
        if config.node_groups and config.nodes > 1:
            raise InputError(f"cluster.node_groups names nodes by rank, and they have none. {fix}")
        here = ray.get_runtime_context().get_node_id()
        return sorted(nodes, key=lambda n: (n["NodeID"] != here, n["NodeManagerAddress"]))
    given = [int(rank) if rank and rank.strip().isdecimal() else -1 for rank in ranks]
    if -1 in given or len(set(given)) < len(given) or set(range(config.nodes)) - set(given):
        listed = (
            f"{r or 'none'} at {n['NodeManagerAddress']}" for r, n in zip(ranks, nodes, strict=True)
        )
        raise InputError(
            f"The nodes' ranks are {', '.join(listed)}, and the run needs 0 to {config.nodes - 1}, "
            f"each once. {fix}"
        )
    return [node for _, node in sorted(zip(given, nodes, strict=True), key=lambda pair: pair[0])]


def survey(config: ClusterConfig, *, everyone: bool = False) -> list[Machine]:
    """Return the run's nodes by rank, as the interpreters of their groups see them."""

    def look(python: str | None, variables: dict[str, str]) -> tuple[str, str, str]:
        import os
        import shutil
        import subprocess
        import sys

        if "ETUDE_REAL_HOME" in os.environ:
            os.environ["HOME"] = os.environ["ETUDE_REAL_HOME"]
        if (found := shutil.which(os.path.expanduser(python or sys.executable))) is None:
            return str(python), "", "there is no such program"
        command = [os.path.abspath(found), "-P", "-m", "etude.cluster.machine"]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
        return command[0], "" if done.returncode else done.stdout, done.stderr

    nodes = _ranked(_present(config.nodes, seconds(config.wait)), config)
    nodes = nodes if everyone else nodes[: config.nodes]
    answers = _on_each(look, [(node, *config.setup(rank)) for rank, node in enumerate(nodes)])
    machines = []
    for rank, (node, (python, output, errors)) in enumerate(zip(nodes, answers, strict=True)):
        where = f"On node {rank} ({node['NodeManagerAddress']}), {python}"
        if not output.strip():
            reason = (errors.strip().splitlines() or ["it printed nothing"])[-1]
            raise InputError(
                f"{where} can't run Etude ({reason}). Install Etude there with the extra "
                "`cluster`, or give the node's group another python_interpreter_path."
            )
        found = json.loads(output.splitlines()[-1]) | {"executable": python}
        theirs = found["python"].split(".")[:2], found["etude"], found["ray"]
        mine = platform.python_version().split(".")[:2], etude.__version__, ray.__version__
        if theirs != mine and not everyone:
            raise InputError(
                f"{where} has Python {found['python']}, Etude {theirs[1]} and Ray {theirs[2]}. "
                f"Give it {'.'.join(mine[0])}, {mine[1]} and {mine[2]}, as here."
            )
        cpus = int(node["Resources"].get("CPU", 0)) or found["cores"]
        has = Node(rank, cpus, found["accelerator"], found["devices"])
        machines.append(Machine(has, node["NodeID"], node["NodeManagerAddress"], found))
    return machines
