"""`etude doctor`."""

import platform
import tempfile
from importlib import metadata, util
from pathlib import Path

import numpy as np
import torch

import etude
from etude.cli.simulators import simulators
from etude.core import extras
from etude.core.compiler import find_compiler
from etude.core.devices import ACCELERATORS
from etude.core.errors import InputError
from etude.envs import pool
from etude.envs.factory import EnvConfig, EnvFactory
from etude.envs.render import write_gif


def _extra(name: str) -> str:
    try:
        return ", ".join(f"{each} {metadata.version(each)}" for each in extras.packages(name))
    except metadata.PackageNotFoundError:
        return f"missing. Run `{extras.install_command(name)}`."


def _rendering() -> str:
    """Draw a frame for real, as having the libraries does not mean that they work."""
    try:
        factory = EnvFactory(EnvConfig(id="Hopper-v5"))
    except InputError:
        return "not tried, as it needs the extra `sim`"
    with tempfile.TemporaryDirectory() as folder:
        return (
            write_gif(factory, 0, np.zeros((1, 3), np.float32), Path(folder, "try.gif")) or "works"
        )


def _nodes() -> dict[str, str]:
    """Describe each node of the Ray cluster that runs here, if one does."""
    if not all(map(util.find_spec, ("ray", "psutil"))):
        return {}
    from etude.cluster.connection import connected, running_address
    from etude.cluster.survey import survey
    from etude.run.cluster_config import ClusterConfig

    try:
        if (address := running_address()) is None:
            return {"cluster": "none runs, so a cluster block starts a private one"}
        with connected(address):
            machines = survey(ClusterConfig(), everyone=True)
    except InputError as error:
        return {"cluster": str(error)}
    return {"cluster": address} | {f"  node {m.node.rank}": m.describe() for m in machines}


def report() -> str:
    devices = [
        f"{count} × {row.kind} ({row.vendor}, {row.backend})"
        for row in ACCELERATORS[:-1]
        if (count := row.count())
    ]
    rows = {
        "etude": etude.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": str(torch.__version__),
        "gymnasium": metadata.version("gymnasium"),
        "devices": ", ".join([*devices, f"cpu ({pool.available_cores()} cores)"]),
        **{f"  {row.name}": problem for row in ACCELERATORS if (problem := row.problem())},
        "compiler": find_compiler()
        or "none, so small networks train slowly. Install g++ or clang.",
        "rendering": _rendering(),
        **{f"[{name}]": _extra(name) for name in extras.requirements() if name != "dev"},
        **simulators(),
        **_nodes(),
    }
    return "\n".join(f"{name:<15}{text}" for name, text in rows.items())
