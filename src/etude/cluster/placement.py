"""Turns a cluster section and the nodes that are there into a place for each process."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from etude.core.errors import InputError
from etude.run.cluster_config import RESERVED, ClusterConfig
from etude.run.placement_grammar import COMPONENTS, NOUNS, Entry, Kind, Pool, lay_out, named


@dataclass(frozen=True)
class Node:
    rank: int
    cpus: int
    accelerator: str = "cpu"
    """A row of the accelerator table."""
    devices: int = 0


@dataclass(frozen=True)
class Place:
    node: int
    kind: Kind
    slots: tuple[int, ...]
    """Indices on the node, and none for a whole node. Hardware's index `config.hardware(node)`."""
    groups: tuple[str, ...] = ()
    """The labels that it was placed in."""


def place(
    config: ClusterConfig, nodes: Sequence[Node], most: int | None = None
) -> dict[str, list[Place]]:
    """Return each component's places by process rank. Nodes beyond num_nodes are left spare.

    Args:
        most: How many resources to take if the recipe places nothing.
    """
    if config.component_placement == "auto":
        raise ValueError("component_placement=auto must be resolved before anything is placed.")
    by_rank = {node.rank: node for node in nodes}
    if missing := set(range(config.nodes)) - by_rank.keys():
        raise InputError(
            f"cluster.num_nodes={config.nodes}: the cluster lacks {named('node', missing)}. "
            "Start every node, or lower cluster.num_nodes."
        )
    entries = config.entries()
    if not any("actor" in entry.names for entry in entries):
        entries.append(Entry(("actor",), "0" if entries else "all"))
    places: dict[str, list[Place]] = {}
    for entry in entries:
        labels = entry.groups or ("cluster",)
        pools = [pool for label in labels for pool in _pools(config, label, by_rank)]
        held = [
            Place(p.node, p.kind, () if p.kind == "node" else tuple(p.slots), entry.groups)
            for p in lay_out(entry, pools)
        ]
        places |= dict.fromkeys(entry.names, held if config.component_placement else held[:most])
    places.setdefault("rollout", places["actor"])
    return {name: list(places[name]) for name in COMPONENTS if name in places}


def slots(config: ClusterConfig, nodes: Sequence[Node]) -> list[Place]:
    """Return a place on each of the resources that a placement without node_group counts."""
    return place(config.model_copy(update={"component_placement": None}), nodes)["actor"]


def require_one_group(ranks: Sequence[Place], nodes: Sequence[Node]) -> None:
    """Refuse actor ranks between which no collective could run."""
    kinds = {"cpu" if p.kind == "cpu" else nodes[p.node].accelerator for p in ranks}
    if len(kinds) > 1:
        raise InputError(
            f"The actor's processes are on {' and '.join(sorted(kinds))} devices, which share no "
            "collectives. Place it in a node group of one kind."
        )
    used = Counter((p.node, p.slots[0] if p.kind == "device" else 0) for p in ranks)
    (node, device), count = used.most_common(1)[0]
    if count > 1 and kinds != {"cpu"}:
        raise InputError(
            f"{count} actor processes compute on device {device} of node {node}, and collectives "
            "need a device for each. Place one on each device, or set device=cpu."
        )


def _pools(config: ClusterConfig, label: str, by_rank: Mapping[int, Node]) -> list[Pool]:
    if (declared := config.declared(label)) is not None:
        return declared
    nodes = [by_rank[rank] for rank in sorted(config.members(label))]
    devices = [Pool(node.rank, "device", range(node.devices)) for node in nodes if node.devices]
    if devices and _counts_devices(config, label):
        return devices
    return [Pool(node.rank, "cpu", range(config.cpu_slots or node.cpus)) for node in nodes]


def _counts_devices(config: ClusterConfig, label: str) -> bool:
    group = config.group(label)
    return group is None or not (group.ignore_hardware or group.hardware)


def relocate(
    lost: Place,
    config: ClusterConfig,
    alive: Sequence[Node],
    taken: Sequence[Place],
    accelerator: str,
    apart_from: Sequence[Place] = (),
) -> Place | None:
    """Return the least used place like one whose node has died, or None if there is none.

    It shares no accelerator with the places `apart_from`.
    """
    if lost.kind == "hardware":
        return None
    if lost.groups and not set(lost.groups) & set(RESERVED):
        labels = [g for g in lost.groups if lost.kind != "device" or _counts_devices(config, g)]
        alive = [node for node in alive if any(node.rank in config.members(g) for g in labels)]
    barred = {(p.node, slot) for p in apart_from if p.kind == "device" for slot in p.slots}

    def free(node: Node) -> list[int]:
        if lost.kind == "device":
            return [slot for slot in range(node.devices) if (node.rank, slot) not in barred]
        return list(range(config.cpu_slots or node.cpus))

    if lost.kind == "device":
        alive = [n for n in alive if n.accelerator == accelerator]
        alive = [n for n in alive if len(free(n)) >= len(lost.slots)]
    users = Counter((p.node, slot) for p in taken if p.kind == lost.kind for slot in p.slots)
    processes = Counter(p.node for p in taken)

    def best_on(node: Node) -> Place:
        slots = sorted(free(node), key=lambda slot: users[node.rank, slot])[: len(lost.slots)]
        return Place(node.rank, lost.kind, tuple(sorted(slots)), lost.groups)

    def crowding(new: Place) -> tuple[float, int, int, int]:
        mean = sum(users[new.node, slot] for slot in new.slots) / max(len(new.slots), 1)
        return mean, -len(new.slots), processes[new.node], new.node

    return min(map(best_on, alive), key=crowding, default=None)


def mode(places: Mapping[str, Sequence[Place]]) -> str:
    used = {
        name: {(p.node, p.kind, slot) for p in held for slot in p.slots or (None,)}
        for name, held in places.items()
    }
    actor = used.pop("actor")
    if all(resources == actor for resources in used.values()):
        return "collocated"
    common = actor & set().union(*used.values())
    return "hybrid" if any(slot is not None for _, _, slot in common) else "disaggregated"


def describe(places: Mapping[str, Sequence[Place]]) -> str:
    """Return a short line for each component, however many processes it has."""
    return "\n".join(
        f"{name}: {len(held)} process{'es' * (len(held) != 1)} on {_where(held)}"
        for name, held in places.items()
    )


def _where(held: Sequence[Place]) -> str:
    slots: dict[tuple[Kind, int], set[int]] = defaultdict(set)
    for p in held:
        slots[p.kind, p.node].update(p.slots)
    alike: dict[tuple[Kind, frozenset[int]], list[int]] = defaultdict(list)
    for (kind, node), used in slots.items():
        alike[kind, frozenset(used)].append(node)
    if len(alike) > 3:
        counts = Counter(kind for (kind, _), used in slots.items() for _ in used or (None,))
        totals = " and ".join(f"{n} {NOUNS[kind]}{'s' * (n != 1)}" for kind, n in counts.items())
        return f"{totals} of {named('node', (p.node for p in held))}"
    return " and ".join(
        (f"{named(NOUNS[kind], used)} of " if used else "") + named("node", nodes)
        for (kind, used), nodes in alike.items()
    )
