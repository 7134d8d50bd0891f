"""What reading a recipe does differently for the keys of `cluster`."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

PLACEMENT = "cluster.component_placement"
_ENTRY = re.compile(r"cluster\.component_placement\.([^.]+)(\..+)?")
_TEXT = re.compile(
    r"cluster\.(component_placement\..+|node_groups\.(label|node_ranks|env_configs\..+))"
)


def keep_text(source: str, key: str = "") -> str:
    """Quote placements in the YAML value of `key`, which would read 2:0 as 120 and 010 as 8."""
    if not _may_hold_text(key):
        return source
    try:
        root = yaml.compose(source, yaml.SafeLoader)
    except yaml.YAMLError:
        return source
    if root is None:
        return '""' if _TEXT.fullmatch(key) else source
    for run in reversed(list(_runs(source, root, key, set()))):
        start, end = run[0].start_mark.index, run[-1].end_mark.index
        if source[start] in "&!":  # an anchor or a tag stays in front
            start = run[0].end_mark.index - len(run[0].value)
        text = json.dumps(",".join(node.value for node in run), ensure_ascii=False)
        source = source[:start] + text + source[end:]
    return source


def _may_hold_text(key: str) -> bool:
    return key.partition(".")[0] in ("", "cluster")


def _runs(source: str, node: Any, key: str, seen: set[Any], after: int = 0) -> Iterator[list[Any]]:
    """Yield, in order, the scalars that make up each piece of text that needs quotes."""
    if node in seen or node.start_mark.index < after or not _may_hold_text(key):
        return  # an alias is read as it was at its anchor
    seen.add(node)
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _runs(source, item, key, seen, max(after, node.start_mark.index))
    elif isinstance(node, yaml.MappingNode):
        for names, values in _pairs(source, node, key):
            inner = f"{key}.{','.join(str(name.value) for name in names)}".lstrip(".")
            if len(names) > 1:
                yield names
            if len(values) > 1 and _TEXT.fullmatch(inner):
                yield values
            else:
                yield from _runs(source, values[0], inner, seen, names[-1].end_mark.index)
    elif _TEXT.fullmatch(key) and not node.tag.endswith((":str", ":null")):
        yield [node]


def _pairs(source: str, node: Any, key: str) -> list[tuple[list[Any], list[Any]]]:
    """Rejoin what commas split in an inline mapping, such as {actor,rollout: 0,2}."""
    pairs: list[tuple[list[Any], list[Any]]] = []
    names: list[Any] = []
    for name, value in node.value:
        bare = _is_plain(name) and source[name.end_mark.index :].lstrip()[:1] in (",", "}")
        if bare and key == PLACEMENT and not name.value[0].isdigit():
            names.append(name)
        elif bare and pairs and not names and _is_plain(pairs[-1][1][0]):
            pairs[-1][1].append(name)
        else:
            pairs.append(([*names, name] if _is_plain(name) else [name], [value]))
            names = []
    return pairs


def _is_plain(node: Any) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style and bool(node.value)


def release(values: dict[str, Any], origins: dict[str, str], layer: Mapping[str, Any]) -> None:
    """Take the components that a new layer places out of the keys of earlier layers."""
    for new in filter(None, map(_ENTRY.fullmatch, _keys(layer))):
        earlier = list(filter(None, map(_ENTRY.fullmatch, values)))
        for old in earlier:
            rest = ",".join(name for name in _names(old) if name not in _names(new))
            if old[1] == new[1] or set(_names(old)).isdisjoint(_names(new)):
                continue
            if any(other[1] == rest for other in earlier):
                continue  # that layer names a component twice, for validation to refuse
            # Setting only `placement` or `node_group` keeps the other.
            inherits = new[2] and set(_names(new)) <= set(_names(old))
            value, origin = values.pop(old[0]), origins.pop(old[0], "")
            for names in filter(None, [rest, new[1] if inherits else ""]):
                key = f"{PLACEMENT}.{names}{old[2] or ''}"
                values[key], origins[key] = value, origin


def _names(entry: re.Match[str]) -> list[str]:
    return [name.strip() for name in entry[1].split(",")]


def _keys(settings: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if key in ("cluster", PLACEMENT) and isinstance(value, Mapping):
            yield from _keys(value, f"{key}.")
        else:
            yield key


def open_up(values: dict[str, Any], key: str) -> None:
    """Turn the values above a placement's key into sections, or the key would be lost."""
    if not (entry := _ENTRY.fullmatch(key)):
        return
    if str(values.get(PLACEMENT)).strip("'\" ") == "auto":
        values[PLACEMENT] = {}
    parent = f"{PLACEMENT}.{entry[1]}"
    short = values.get(parent)
    if entry[2] and isinstance(short, str | int) and not str(short).lstrip().startswith("{"):
        values[f"{parent}.placement"] = values.pop(parent)
