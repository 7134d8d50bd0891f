"""Reads recipes: YAML files, what they extend, overrides and `${...}` references."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from etude.core import cluster_keys
from etude.core.errors import InputError, first_line, suggest
from etude.core.text import read_text
from etude.core.tree import pick, tree_map

# Of each set, the key that is given last holds.
_SETS = (("train.steps", "train.iterations", "train.epochs"), ("data.path", "data.task"))
_RIVALS = {key: [other for other in keys if other != key] for keys in _SETS for key in keys}
# PyYAML lets out whatever int() and the like raise.
_UNREADABLE = (yaml.YAMLError, OmegaConfBaseException, ValueError, LookupError, RecursionError)
# A line's indentation, dash and key. Copied from a web page, its spaces may be unbreakable ones.
_LAYOUT = re.compile(r"(?m)^[ \xa0]*(-[ \xa0]+)?([\w.]+:[ \xa0]+)?")


def shipped() -> dict[str, Path]:
    folder = Path(str(resources.files("etude") / "recipes"))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


class _Typed(str):
    """A value as it was typed on the command line, before anyone knows its key's type."""


def parse_arguments(arguments: Collection[str]) -> dict[str, Any]:
    """Turn `key=value` words into overrides."""
    overrides: dict[str, Any] = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        word = r"[\w,-]+" if key.startswith(f"{cluster_keys.PLACEMENT}.") else r"[\w-]+"
        if not equals or not re.fullmatch(rf"{word}(\.{word})*", key):
            raise InputError(f"'{argument}' is not a setting. Write key=value, such as seed=1.")
        overrides.pop(key, None)  # the order decides between rival keys
        overrides[key] = _Typed(value)
    return overrides


@dataclass(frozen=True)
class Layer:
    """One file's settings, or the overrides."""

    settings: Mapping[str, Any]
    origin: str = ""
    folder: Path | None = None


@dataclass
class Draft:
    """A recipe before validation: dotted keys in the order they were set, and where."""

    name: str
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    layers: list[Layer] = field(default_factory=list)
    """What `read_recipe` merged, for a recipe whose stages each merge it again."""

    def update(self, settings: Mapping[str, Any], origin: str = "", prefix: str = "") -> None:
        if not prefix:
            cluster_keys.release(self.values, self.origins, settings)
        for name, value in settings.items():
            key = f"{prefix}{name}"
            cluster_keys.open_up(self.values, key)
            # Sections merge key by key. So do constructor arguments, but not what is inside one.
            # All of a robot merges, but for a part that is given a driver.
            merges = isinstance(value, Mapping) and all(map(_is_name, value))
            of_robot = key.startswith("env.robot.")
            merges = merges and ("driver" not in value if of_robot else key.count(".") < 2)
            if merges and (value or "." not in key):
                self.values.setdefault(key, {})
                self.update(value, origin, f"{key}.")
                continue
            has_keys = any(k.startswith(f"{key}.") for k in self.values)
            if value is None and has_keys and not (prefix or of_robot):
                continue  # a heading with nothing under it
            for old in [k for k in self.values if k == key or k.startswith(f"{key}.")]:
                del self.values[old]
            self.values[key] = str(value) if isinstance(value, Path) else value
            self.origins[key] = origin
            if key in _RIVALS and value not in (None, "null"):
                self.values |= {rival: None for rival in _RIVALS[key] if rival in self.values}

    def lookup(self, key: str) -> str | None:
        """Return the text of one key, before the recipe as a whole can be resolved."""
        value = self.values.get(key)
        if isinstance(value, str) and "${" in value:
            plain = {k: v for k, v in self.values.items() if k.split(".")[0] != "stages"}
            value = pick(Draft("", plain).resolve([key]), tuple(key.split(".")))
        return None if value is None or value == "null" or value == {} else str(value)

    def resolve(self, text_keys: Collection[str] = ()) -> dict[str, Any]:
        """Return nested plain data, with references filled in."""
        nested: dict[str, Any] = {}
        for key, value in self.values.items():
            *sections, name = key.split(".")
            node = nested
            for section in sections:
                if node.get(section) is None:
                    node[section] = {}
                # A value in place of a section stays, for validation to refuse.
                node = node[section] if isinstance(node[section], dict) else {}
            if isinstance(value, _Typed):
                value = _read_typed(cluster_keys.keep_text(value, key), as_text=key in text_keys)
            value = tree_map(_plain, value)
            if value != {} or name not in node:  # an empty heading leaves its keys alone
                node[name] = value
        try:
            resolved: Any = OmegaConf.to_container(OmegaConf.create(nested), resolve=True)
        except OmegaConfBaseException as error:
            fix = (
                "Use text, numbers, lists and dicts."
                if "supported" in str(error)
                else "Refer to a key that the recipe sets, or write \\${ for the text itself."
            )
            raise InputError(f"{error.full_key}: {first_line(error)}. {fix}") from None
        return resolved


def _is_name(key: Any) -> bool:
    return isinstance(key, str)


def _plain(value: Any) -> Any:
    """Unwrap NumPy numbers and arrays, as a sweep over `np.logspace` gives."""
    return value.tolist() if hasattr(value, "tolist") else value


def _read_typed(text: str, as_text: bool) -> Any:
    if as_text:
        return None if text == "null" else str(text)
    try:
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
    except _UNREADABLE:
        return str(text)  # validation will say what the key wants instead
    return parsed["value"]


def read_yaml(path: Path) -> dict[str, Any]:
    text = _LAYOUT.sub(lambda found: found[0].replace("\xa0", " "), read_text(path))
    try:
        if not isinstance(yaml.compose(text, yaml.SafeLoader), yaml.MappingNode):
            raise InputError(f"{path} is not a recipe. It should hold lines like `seed: 1`.")
        settings: Any = OmegaConf.to_container(OmegaConf.create(cluster_keys.keep_text(text)))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(
            f"{path}, line {line}: broken YAML ({error.problem}). Check the indentation (spaces, "
            "not tabs), and put quotes around text that holds ':', '{' or '#'."
        ) from None
    except InputError:
        raise
    except _UNREADABLE as error:
        raise InputError(f"{path}: broken YAML ({first_line(error)}). Fix or quote it.") from None
    return settings


def _locate(name: str, beside: Path) -> Path:
    known, path = shipped(), beside / Path(name).expanduser()
    if name in known:
        return known[name]
    if path.suffix == ".py":
        raise InputError(
            f"{name} is code, not a recipe. Name what is in it by a key, as in `etude train ppo "
            f"env.id={path.stem}:Class`, or with algorithm.name or reward.name."
        )
    if path.is_file():
        return path
    if re.match(r"[\w.]+=", name):
        raise InputError(
            f"A recipe comes before {name}, as in `etude train ppo KEY=VALUE` or `etude collect "
            "collect KEY=VALUE`. `etude recipes` lists them."
        )
    if (path / "config.yaml").is_file():
        raise InputError(f"{path} is a folder. Its recipe is {path / 'config.yaml'}.")
    raise InputError(f"'{name}' is neither a shipped recipe nor a file. {suggest(name, known)}")


def read_recipe(
    recipe: str | Path, overrides: Mapping[str, Any] | None = None, beside: Path | None = None
) -> Draft:
    """Merge a recipe over those that it extends, then `overrides` over it."""
    path: Path | None = _locate(str(recipe), beside or Path())
    layers: dict[Path, tuple[Path, dict[str, Any]]] = {}
    while path is not None:
        if path.resolve() in layers:
            raise InputError(f"{path} ends up extending itself. Remove one `extends:` line.")
        settings = read_yaml(path)
        layers[path.resolve()] = path, settings
        parent = settings.pop("extends", None)
        path = None if parent is None else _locate(str(parent), path.parent)
    draft = Draft(Path(recipe).stem)
    for path, settings in reversed(layers.values()):
        origin = "" if path in shipped().values() else str(path)
        draft.layers.append(Layer(settings, origin, path.parent))
    draft.layers.append(Layer(overrides or {}))
    for layer in draft.layers:
        draft.update(layer.settings, layer.origin)
    return draft


def section_of(recipe: str | Path, name: str) -> dict[str, Any]:
    """Return one section of a recipe, as overrides. Its stages have no say."""
    draft = read_recipe(recipe)
    shared = {key: value for key, value in draft.values.items() if key.split(".")[0] != "stages"}
    if not isinstance(section := Draft("", shared).resolve().get(name), dict):
        raise InputError(f"{recipe} has no section `{name}`. Give a recipe that does.")
    return escape(section)


def escape(data: Any) -> Any:
    """Protect `${` in resolved text, so that reading it again changes nothing."""
    if isinstance(data, dict):
        return {key: escape(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [escape(value) for value in data]
    if isinstance(data, str):
        return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + "\\${", data)
    return data


def to_yaml(settings: Mapping[str, Any], *, escaped: bool = False) -> str:
    return OmegaConf.to_yaml(
        OmegaConf.create(dict(settings) if escaped else escape(dict(settings)))
    )
