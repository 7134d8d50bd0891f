"""What `etude doctor` says of the simulators, and does for them."""

from etude.envs import homes
from etude.envs.simulators import is_here, refusals
from etude.sims import catalog


def install_simulator(name: str, python: str | None) -> str:
    with refusals():
        adapter = catalog.adapter(name.lower())
    found = homes.install(adapter, python)
    done = f"env.id={adapter.name}/TASK now runs under {found}."
    return f"{done} {adapter.package.by_hand}".strip()


def simulators() -> dict[str, str]:
    rows = {}
    for adapter in map(catalog.adapter, catalog.ADAPTERS):
        there = "in this Python" if is_here(adapter) else homes.installed_python(adapter.name)
        rows[f"{adapter.name}/"] = there or f"missing. {adapter.remedy()}"
    return rows
