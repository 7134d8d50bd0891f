"""The grammar of cluster.component_placement, and how its ranks map onto resources."""

import bisect
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from etude.core.errors import InputError, suggest

KEY = "cluster.component_placement"
COMPONENTS = ("actor", "rollout", "env", "reward")
MAX_RANKS = 65_536  # more than any cluster has, and few enough to list

Kind = Literal["device", "cpu", "node", "hardware"]
NOUNS: dict[Kind, str] = {
    "device": "device",
    "cpu": "CPU slot",
    "node": "whole node",
    "hardware": "hardware unit",
}


@dataclass(frozen=True)
class Segment:
    resources: range | None
    """None is `all`."""
    processes: int | None
    """How many. None is one for each resource."""


@dataclass(frozen=True)
class Entry:
    """One line of the mapping."""

    names: tuple[str, ...]
    spec: str
    groups: tuple[str, ...] = ()

    def refuse(self, problem: object) -> InputError:
        return InputError(f"{KEY}.{','.join(self.names)}={self.spec}: {problem}")


@dataclass(frozen=True)
class Pool:
    """The resources that one node gives to one group, as indices on that node."""

    node: int
    kind: Kind
    slots: range


def spans(ranks: Iterable[int], most: int = 4) -> str:
    """Write ranks as the grammar does, such as 0-3,7, leaving out the middle of a long list."""
    parts = []
    for _, pairs in itertools.groupby(enumerate(sorted(set(ranks))), lambda p: p[1] - p[0]):
        first, *rest = (rank for _, rank in pairs)
        parts.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(parts if len(parts) <= most else [*parts[: most - 1], "...", parts[-1]])


def named(noun: str, ranks: Iterable[int]) -> str:
    """Return 'node 0' or 'nodes 0-3'."""
    distinct = set(ranks)
    return f"{noun}{'s' * (len(distinct) > 1)} {spans(distinct)}"


def parse_range(text: str) -> range:
    match = re.fullmatch(r"0*([0-9]+)(?:\s*-\s*0*([0-9]+))?", text := text.strip())
    if not match:
        raise InputError(f"'{text}' is not a rank. Write a number or a range, such as 2 or 0-3.")
    first, last = match[1], match[2] or match[1]
    if any(len(end) > 9 or int(end) >= MAX_RANKS for end in (first, last)):
        raise InputError(f"{text} is too large. Use ranks below {MAX_RANKS}.")
    if int(first) > int(last):
        raise InputError(f"{text} runs backwards. Write {last}-{first}.")
    return range(int(first), int(last) + 1)


def _parts(text: str) -> list[str]:
    if parts := [part.strip() for part in text.split(",") if part.strip()]:
        return parts
    raise InputError("it is empty. Write ranks, such as 0, 0-3 or all.")


def parse_ranks(text: str, everything: Iterable[int]) -> set[int]:
    """Read a set of node ranks, such as `0-3,7` or `all`."""
    if text.strip().lower() == "all":
        return set(everything)
    return set().union(*map(parse_range, _parts(text)))


def parse_spec(spec: str) -> list[Segment]:
    """Read `resources[:processes],...`, checking all that needs no count of the resources."""
    parts, segments = _parts(spec), list[Segment]()
    free = started = 0
    for part in parts:
        left, colon, right = (piece.strip() for piece in part.partition(":"))
        if ":" in right:
            raise InputError(f"'{part}' has more than one colon. Write resources:processes.")
        if right.lower() == "all":
            raise InputError("only resources can be 'all'. Number the processes, as in all:0-3.")
        resources = None if left.lower() == "all" else parse_range(left)
        processes = parse_range(right) if colon else None
        if resources is None and len(parts) > 1:
            raise InputError("'all' leaves nothing for other segments. Use it alone, or a range.")
        if processes and processes.start != started:
            hint = " A comma starts a new segment: 0,1:0-3 is not 0-1:0-3." if segments else ""
            raise InputError(
                f"the processes of '{part}' start at {processes.start}. Start them at {started}, "
                f"as process ranks run from 0 without gaps or repeats.{hint}"
            )
        if resources:
            if resources.start < free:
                raise InputError(
                    f"'{part}' does not come after resource {free - 1}. List resources once each, "
                    "in ascending order. For several processes on one, write 0:0-1."
                )
            _check_even(len(resources), len(processes or resources))
            free, started = resources.stop, started + len(processes or resources)
        segments.append(Segment(resources, len(processes) if processes else None))
    return segments


def _check_even(resources: int, processes: int) -> None:
    if max(resources, processes) % min(resources, processes):
        raise InputError(
            f"{processes} processes can't share {resources} resources evenly. "
            "Make one count a multiple of the other; a range includes both of its ends."
        )


def lay_out(entry: Entry, pools: Sequence[Pool]) -> list[Pool]:
    """Return what each process holds, when the resources of `pools` are numbered in order."""
    starts = [0, *itertools.accumulate(len(pool.slots) for pool in pools)]
    held: list[Pool] = []
    try:
        for segment in parse_spec(entry.spec):
            resources = segment.resources or range(max(starts[-1], 1))
            if resources.stop > starts[-1]:
                raise InputError(_too_few(entry, resources[-1], pools))
            processes = segment.processes or len(resources)
            _check_even(len(resources), processes)
            width = max(len(resources) // processes, 1)
            for process in range(processes):
                first = resources[process * len(resources) // processes]
                index = bisect.bisect_right(starts, first) - 1
                pool, offset = pools[index], first - starts[index]
                if offset + width > len(pool.slots):
                    raise InputError(
                        f"process {len(held)} would hold resources {first}-{first + width - 1}, "
                        f"but those of node {pool.node} end at {starts[index + 1] - 1}. A process "
                        "stays on one node and in one group: use more processes or fewer resources."
                    )
                held.append(Pool(pool.node, pool.kind, pool.slots[offset : offset + width]))
    except InputError as error:
        raise entry.refuse(error) from None
    return held


def _too_few(entry: Entry, wanted: int, pools: Sequence[Pool]) -> str:
    found, total = [], 0
    for kind in dict.fromkeys(pool.kind for pool in pools):
        alike = [pool for pool in pools if pool.kind == kind]
        count = sum(len(pool.slots) for pool in alike)
        nodes = named("node", (pool.node for pool in alike))
        found.append(f"{count} {NOUNS[kind]}{'s' * (count != 1)} on {nodes}")
        total += count
    owner = f"node group {','.join(entry.groups)}" if entry.groups else "the cluster"
    more = "raise cluster.cpu_slots" if any(p.kind == "cpu" for p in pools) else "add resources"
    return (
        f"it needs resource {wanted}, but {owner} has {' and '.join(found) or 'none'}. Use ranks "
        f"below {total}, {more}, or let processes share: 0-1:0-3 puts four on two resources."
    )


def read_entries(mapping: Mapping[Any, Any]) -> list[Entry]:
    """Read the whole mapping. A null value places nothing, so an override can undo a line."""
    entries, seen = [], set[str]()
    for key, value in mapping.items():
        names = tuple(name.strip() for name in str(key).split(","))
        for name in names:
            _check_name(f"{KEY}.{key}", name, seen)
            seen.add(name)
        if value is not None:
            entries.append(_read_entry(names, value))
    return entries


def _check_name(key: str, name: str, seen: set[str]) -> None:
    if name in ("inference", "critic", "agent"):
        raise InputError(f"{key}: Etude has no separate {name} component. Remove '{name}'.")
    if name not in COMPONENTS:
        raise InputError(f"{key}: '{name}' is not a component. {suggest(name, COMPONENTS)}")
    if name in seen:
        raise InputError(f"{key}: '{name}' is placed twice. Keep it in one key.")


def _read_entry(names: tuple[str, ...], value: Any) -> Entry:
    key = f"{KEY}.{','.join(names)}"
    given = value if isinstance(value, Mapping) else {"placement": value}
    for name in given:
        if name not in (known := ("placement", "node_group")):
            raise InputError(f"Unknown key '{key}.{name}'. {suggest(str(name), known)}")
    spec, groups = given.get("placement"), given.get("node_group")
    if spec is None:
        raise InputError(f"{key} has no placement. Add one, such as `placement: all`.")
    if isinstance(spec, bool) or not isinstance(spec, int | str):
        raise InputError(f"{key}={spec!r} is not a placement. Write ranks, such as 0-3 or 0,2.")
    listed = groups if isinstance(groups, list | tuple) else str(groups).split(",")
    labels = () if groups is None else tuple(str(label).strip() for label in listed)
    if len(set(labels)) < len(labels):
        raise InputError(f"{key}.node_group names a group twice. List each once.")
    entry = Entry(names, str(spec).strip(), labels)
    try:
        parse_spec(entry.spec)
    except InputError as error:
        raise entry.refuse(error) from None
    return entry
