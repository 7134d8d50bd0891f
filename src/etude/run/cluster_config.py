"""The `cluster` section of a recipe, and every check of it that needs no running node."""

import functools
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from etude.core.config import Config, seconds
from etude.core.errors import InputError, suggest
from etude.run.placement_grammar import (
    KEY,
    MAX_RANKS,
    Entry,
    Pool,
    lay_out,
    named,
    parse_ranks,
    read_entries,
)

RESERVED = ("cluster", "node")


def _text(value: Any) -> Any:
    return str(value).strip() if isinstance(value, str | int | float) else value


def _ranks(value: Any) -> str:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    parse_ranks(text, ())
    return text


def _variables(value: Any) -> dict[str, str]:
    found: dict[str, str] = {}
    for item in value if isinstance(value, list) else [] if value is None else [value]:
        if not isinstance(item, Mapping):
            raise ValueError(f"{item!r} is not a name with a value. Write `- NAME: value`.")
        for key, setting in item.items():
            if (name := str(key)) in found:
                raise ValueError(f"{name} is set twice. Keep one.")
            if not name or "=" in name or "\0" in f"{name}{setting}":
                raise ValueError(f"{name!r} can't be set as it is. Write `- NAME: value`.")
            if not isinstance(setting, str | int | float):
                raise ValueError(f"{name} is {setting!r}. Give it text or a number.")
            found[name] = str(setting)
    return found


class EnvConfig(Config):
    node_ranks: Annotated[str, BeforeValidator(_ranks)]
    """Some of the group's nodes, by their ranks in the cluster, or all."""
    python_interpreter_path: str | None = None
    """The Python that runs workers on them."""
    env_vars: Annotated[dict[str, str], BeforeValidator(_variables)] = Field(default_factory=dict)
    """Variables that workers on them get."""


class Hardware(Config):
    type: Annotated[str, BeforeValidator(_text)]
    """What the units are, such as Franka."""
    configs: list[dict[str, Any]]
    """One for each unit, with its node_rank and whatever else describes it."""

    @field_validator("configs")
    @classmethod
    def _has_nodes(cls, configs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if not configs or any(type(unit.get("node_rank")) is not int for unit in configs):
            raise ValueError("each unit needs its node's number. List them as `- node_rank: 0`.")
        return configs


class NodeGroup(Config):
    label: Annotated[str, BeforeValidator(_text)]
    """The name that node_group uses in a placement."""
    node_ranks: Annotated[str, BeforeValidator(_ranks)]
    """Its nodes, such as 0-3,7 or all."""
    env_configs: list[EnvConfig] | None = None
    """Interpreters and variables, each for different nodes."""
    hardware: Hardware | None = None
    """Robots or other units, which placements then count instead of accelerators."""
    ignore_hardware: bool = False
    """Count CPU slots even where there are accelerators."""

    @field_validator("label")
    @classmethod
    def _can_be_named(cls, label: str) -> str:
        if label in RESERVED:
            raise ValueError(f"'{label}' is reserved. Choose another label.")
        if not label or "," in label:
            raise ValueError(f"'{label}' can't be named in node_group. Use a word without commas.")
        return label


def _read_group(key: str, data: Any) -> NodeGroup:
    """Validate a group. The recipe's own wording of errors does not reach inside a list."""
    try:
        return NodeGroup.model_validate(data)
    except ValidationError as error:
        # A misspelt key is also a missing one, and says more.
        detail = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    path, kind = detail["loc"], detail["type"]
    key += "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    if kind == "extra_forbidden":
        owner = NodeGroup if len(path) == 1 else Hardware if path[0] == "hardware" else EnvConfig
        raise InputError(f"Unknown key '{key}'. {suggest(str(path[-1]), owner.model_fields)}")
    if kind == "missing":
        raise InputError(f"{key} is missing. Add it.")
    if kind == "value_error":
        raise InputError(f"{key}: {detail['ctx']['error']}")
    wanted = {
        "model_type": "Write it as lines of `key: value`",
        "list_type": "Write it as a list, with '- ' before each item",
    }.get(kind, detail["msg"])
    raise InputError(f"{key}={detail['input']!r} is not valid. {wanted}.")


@functools.lru_cache(maxsize=256)
def _members(ranks: str, nodes: int) -> frozenset[int]:
    return frozenset(parse_ranks(ranks, range(nodes)))


class ClusterConfig(Config):
    free = "all"

    num_nodes: Annotated[PositiveInt, Field(le=MAX_RANKS)] | None = None
    """How many nodes the run uses; null is 1."""
    component_placement: dict[str, Any] | Literal["auto"] | None = None
    """Where actor, rollout, env and reward run, such as {actor: 0-1, rollout: 2-3}, or auto."""
    node_groups: list[NodeGroup] | None = None
    """Labelled sets of nodes, with their interpreters, variables and hardware."""
    cpu_slots: Annotated[PositiveInt, Field(le=MAX_RANKS)] | None = None
    """Slots on each node without accelerators; null is one for each core."""
    wait: str = "10s"
    """How long to wait for missing nodes."""
    timeout: str = "1m"
    """A worker has hung when a call takes longer than this and ten times its slowest so far."""
    max_restarts: NonNegativeInt = 3
    """How often one worker may restart without a new iteration in between."""
    offload: bool | Literal["auto"] = "auto"
    """Actor and rollout leave a device between turns. auto does where they share an accelerator."""
    bucket_mb: float = Field(128.0, gt=0)
    """Weights travel in pieces of at most this size."""

    @property
    def enabled(self) -> bool:
        return bool(self.num_nodes or self.component_placement or self.node_groups)

    @property
    def nodes(self) -> int:
        return self.num_nodes or 1

    @property
    def bucket_bytes(self) -> int:
        return max(1, int(self.bucket_mb * 2**20))

    def entries(self) -> list[Entry]:
        """Return the placements that are written out: none for null or auto."""
        placement = self.component_placement
        return read_entries(placement) if isinstance(placement, Mapping) else []

    def group(self, label: str) -> NodeGroup | None:
        return next((group for group in self.node_groups or () if group.label == label), None)

    def members(self, label: str) -> frozenset[int]:
        """Return the ranks of a group's nodes. The reserved groups have every node."""
        group = self.group(label)
        return _members(group.node_ranks if group else "all", self.nodes)

    def hardware(self, node: int) -> list[tuple[NodeGroup, dict[str, Any]]]:
        """Return a node's units with their groups. A hardware slot is an index into these."""
        return [
            (group, unit)
            for group in self.node_groups or ()
            for unit in (group.hardware.configs if group.hardware else ())
            if unit["node_rank"] == node
        ]

    def declared(self, label: str) -> list[Pool] | None:
        """Return a group's resources, or None where only its nodes can tell."""
        group, ranks = self.group(label), sorted(self.members(label))
        if label == "node":
            return [Pool(rank, "node", range(1)) for rank in ranks]
        if group and group.hardware:
            owned = {
                rank: [i for i, (owner, _) in enumerate(self.hardware(rank)) if owner is group]
                for rank in ranks
            }
            return [Pool(r, "hardware", range(i[0], i[-1] + 1)) for r, i in owned.items() if i]
        if group and group.ignore_hardware and self.cpu_slots:
            return [Pool(rank, "cpu", range(self.cpu_slots)) for rank in ranks]
        return None

    def setup(self, node: int) -> tuple[str | None, dict[str, str]]:
        """Return the interpreter and the variables that the node groups give a node."""
        merged: dict[str | None, tuple[str, str]] = {}
        for label, name, value in self._settings(node):
            first, other = merged.setdefault(name, (value, label))
            if first != value:
                raise InputError(
                    f"cluster.node_groups: on node {node}, {name or 'python_interpreter_path'} is "
                    f"'{first}' in group {other} and '{value}' in group {label}. Keep one value."
                )
        variables = {name: value for name, (value, _) in merged.items() if name}
        return merged[None][0] if None in merged else None, variables

    def _settings(self, node: int) -> Iterator[tuple[str, str | None, str]]:
        """Yield a label, a variable's name (None for the interpreter) and its value."""
        for group in self.node_groups or ():
            for env in group.env_configs or ():
                if node in self._covered(group, env):
                    if env.python_interpreter_path:
                        yield group.label, None, env.python_interpreter_path
                    yield from ((group.label, *pair) for pair in env.env_vars.items())

    def _covered(self, group: NodeGroup, env: EnvConfig) -> frozenset[int]:
        whole = env.node_ranks.strip().lower() == "all"
        return _members(group.node_ranks if whole else env.node_ranks, self.nodes)

    @field_validator("wait", "timeout", mode="before")
    @classmethod
    def _is_a_time(cls, value: object) -> object:
        seconds(str(value))
        return value

    @field_validator("component_placement", mode="before")
    @classmethod
    def _read_placement(cls, value: Any) -> Any:
        if value is None or value == "auto":
            return value
        if not isinstance(value, Mapping):
            raise ValueError(f"write auto, or name a component, as in {KEY}.actor=0-1.")
        return {
            ",".join(entry.names): (
                {"node_group": list(entry.groups), "placement": entry.spec}
                if entry.groups
                else entry.spec
            )
            for entry in read_entries(value)
        } or None

    @model_validator(mode="before")
    @classmethod
    def _read_groups(cls, data: Any) -> Any:
        if not isinstance(data, dict) or (groups := data.get("node_groups")) is None:
            return data
        key = "cluster.node_groups"
        if not isinstance(groups, list | tuple):
            raise InputError(f"{key} is not a list. Give all groups, each starting `- label: `.")
        return data | {"node_groups": [_read_group(f"{key}[{i}]", g) for i, g in enumerate(groups)]}

    @model_validator(mode="after")
    def _fits_together(self) -> "ClusterConfig":
        owners: dict[tuple[int, str], str] = {}
        labels = list(RESERVED)
        for index, group in enumerate(self.node_groups or ()):
            key = f"cluster.node_groups[{index}]"
            if group.label in labels:
                raise InputError(f"{key}.label: two groups are called '{group.label}'. Rename one.")
            labels.append(group.label)
            self._check_nodes(key, group)
            self._check_hardware(f"{key}.hardware", group, owners)
        for node in range(self.nodes):
            self.setup(node)
        for entry in self.entries():
            for label in entry.groups:
                if label not in labels:
                    hint = suggest(label, labels) or "Use a label from cluster.node_groups."
                    raise entry.refuse(f"no node group is labelled '{label}'. {hint}")
            known = [self.declared(label) for label in entry.groups]
            if known and None not in known:
                lay_out(entry, [pool for pools in known for pool in pools or ()])
        return self

    def _check_nodes(self, key: str, group: NodeGroup) -> None:
        members, covered = self.members(group.label), set[int]()
        if (last := max(members)) >= self.nodes:
            raise InputError(
                f"{key}.node_ranks: the cluster has {named('node', range(self.nodes))}, and no "
                f"node {last}. Lower the ranks, or set cluster.num_nodes={last + 1}."
            )
        for index, env in enumerate(group.env_configs or ()):
            ranks, where = self._covered(group, env), f"{key}.env_configs[{index}].node_ranks"
            if outside := ranks - members:
                raise InputError(
                    f"{where}: group {group.label} does not have {named('node', outside)}. "
                    f"Choose among its {named('node', members)}."
                )
            if twice := ranks & covered:
                raise InputError(
                    f"{where}: an earlier entry covers {named('node', twice)}. "
                    "Give each node of a group one entry."
                )
            covered |= ranks

    def _check_hardware(
        self, key: str, group: NodeGroup, owners: dict[tuple[int, str], str]
    ) -> None:
        if group.hardware is None:
            return
        if group.ignore_hardware:
            raise InputError(f"{key} is given with ignore_hardware: true. Remove one of them.")
        members, kind = self.members(group.label), group.hardware.type
        for index, unit in enumerate(group.hardware.configs):
            node, where = unit["node_rank"], f"{key}.configs[{index}].node_rank"
            if node not in members:
                raise InputError(
                    f"{where}: group {group.label} does not have node {node}. "
                    f"Choose among its {named('node', members)}."
                )
            if (owner := owners.setdefault((node, kind), group.label)) != group.label:
                raise InputError(
                    f"{where}: group {owner} already has the {kind} units of node {node}. "
                    "List them all in one group."
                )
