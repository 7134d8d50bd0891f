"""`etude plan`."""

from collections.abc import Mapping
from typing import Any

from etude.cluster import planner, profiler
from etude.core import devices
from etude.core.errors import InputError
from etude.core.recipe import read_recipe, to_yaml
from etude.envs.pool import available_cores
from etude.run.job import Job

_SHOWN = 8


def plan(recipe: str, overrides: Mapping[str, Any], nodes: int | None, each: int | None) -> str:
    """Return YAML to add to the recipe, with the profile and the runners-up as comments."""
    for flag, count in (("--nodes", nodes), ("--devices", each)):
        if count is not None and not 0 < count <= 65_536:
            raise InputError(f"{flag} {count} is not a number of them. Give 1 to 65536.")
    job = Job(read_recipe(recipe, overrides))
    cluster, helper, (row, found) = job.recipe.cluster, job.task.helper, devices.detect()
    on_cpu = row.name == "cpu"
    nodes = nodes or cluster.nodes
    each = each or (cluster.cpu_slots or available_cores() if on_cpu else found)
    profile = profiler.measure(job)
    ranked = planner.ranked(job, profile, nodes * each)

    costs = {
        "rollout": profile.turns * profile.act(profile.units),
        helper: profile.turns * profile.helper(profile.units),
        "actor": planner.learning_seconds(job, profile, 1),
    }
    lines = [
        f"One batch on one {'core' if on_cpu else 'device'} of this machine: "
        + ", ".join(f"{name} {seconds:.3g} s" for name, seconds in costs.items()),
        f"Predicted for {nodes} × {each} {'CPU slots' if on_cpu else 'devices'}, "
        f"{min(len(ranked), _SHOWN)} of {len(ranked)} placements:",
    ]
    for layout, speed in ranked[:_SHOWN]:
        places = " ".join(f"{name}={spec}" for name, spec in layout.placement(helper).items())
        lines.append(f"{speed:>12,.1f} steps/s  {places} pipeline_stages={layout.stages}")
    best = ranked[0][0]
    block: dict[str, Any] = {"num_nodes": nodes, "component_placement": best.placement(helper)}
    if on_cpu and each > available_cores():
        block["cpu_slots"] = each
    settings = {"cluster": block, "rollout": {"pipeline_stages": best.stages}}
    return "".join(f"# {line}\n" for line in lines) + to_yaml(settings).rstrip()
