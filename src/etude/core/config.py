"""The base of every config class, and validation errors in plain words."""

import re
import types
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic.fields import FieldInfo

from etude.core.errors import InputError, suggest

C = TypeVar("C", bound="Config")


def _accepted(annotation: Any) -> set[Any]:
    """Return the plain types in an annotation, with `Literal` standing for any fixed choice."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _accepted(arguments[0])
    if origin in (Union, types.UnionType):
        return set().union(*map(_accepted, arguments))
    return {origin or annotation} - {type(None)}


class Config(BaseModel):
    """A section of a recipe. Its fields are keys, and their docstrings are the keys' help."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        ser_json_inf_nan="constants",
    )

    free: ClassVar[tuple[str, ...] | Literal["all"]] = ()
    """The keys that don't shape learning, and so may change when a run resumes."""
    added_keys: ClassVar[tuple[str, ...]] = ()
    """The keys that earlier runs lack. At their defaults, they leave a run's folder as it was."""
    earlier: ClassVar[dict[str, Any]] = {}
    """The same for keys whose default is not what those runs did, with the value that is."""
    needs: ClassVar[tuple[tuple[str, ...], ...]] = ()
    """(KEY, OTHER, *VALUES): KEY does nothing unless OTHER is one of these, or without any, is on.

    Both may be dotted. Those of the base classes hold too, for the keys that a class is silent on.
    """

    @model_validator(mode="before")
    @classmethod
    def _read_loosely(cls, data: Any) -> Any:
        if data is None:  # a heading with nothing under it
            return {}
        if not isinstance(data, dict):
            return data
        return {key: _loosen(cls.model_fields.get(key), value) for key, value in data.items()}


def _loosen(field: FieldInfo | None, value: Any) -> Any:
    accepted = _accepted(field.annotation) if field else set()
    if isinstance(value, bool):  # pydantic would take it for 0 or 1
        return str(value).lower() if accepted & {int, float} and bool not in accepted else value
    if accepted == {list} and isinstance(value, str | int | float):
        return [part.strip() for part in str(value).split(",")]
    if int in accepted and isinstance(value, str) and re.fullmatch(r"[\d.]+[eE]\+?\d+", value):
        return float(value) if value.count(".") < 2 else value
    return value


def fields(cls: type[Config], prefix: str = "") -> Iterator[tuple[str, FieldInfo, bool]]:
    """Yield each dotted key with its field, and whether it is free to change."""
    for name, field in cls.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Config):
            yield from fields(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field, cls.free == "all" or name in cls.free


def help_of(cls: type[Config], key: str) -> str:
    """A subclass that only changes a default keeps the help of its base."""
    *sections, name = key.split(".")
    for section in sections:
        cls = cls.model_fields[section].annotation  # type: ignore[assignment]
    owners = (c for c in cls.__mro__ if issubclass(c, Config) and name in c.model_fields)
    return next(filter(None, (owner.model_fields[name].description for owner in owners)), "")


def added_defaults(cls: type[Config], prefix: str = "") -> dict[str, Any]:
    found = {prefix + name: cls.model_fields[name].default for name in cls.added_keys}
    found |= {prefix + name: value for name, value in cls.earlier.items()}
    for name, field in cls.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Config):
            found |= added_defaults(field.annotation, f"{prefix}{name}.")
    return found


def text_keys(cls: type[Config]) -> set[str]:
    """Return the keys whose values are text, however much they look like YAML."""
    return {key for key, field, _ in fields(cls) if _accepted(field.annotation) == {str}}


def validate(cls: type[C], data: Mapping[str, Any], origins: Mapping[str, str] = {}) -> C:
    """Build a config, or raise one error that lists each wrong key with where it was set."""
    try:
        config = cls.model_validate(data)
    except ValidationError as error:
        known = [key for key, _, _ in fields(cls)]
        problems: dict[str, list[Any]] = {}
        for detail in error.errors():
            path = ".".join(map(str, detail["loc"]))
            key = next((k for k in known if path.startswith(k + ".")), path)
            problems.setdefault(key, []).append(detail)
        lines = []
        for key, details in problems.items():
            origin = next((o for k, o in origins.items() if f"{k}.".startswith(f"{key}.")), "")
            lines.append((f"{origin}: " if origin else "") + _explain(key, details, known))
        raise InputError("\n".join(lines)) from None
    if idle := list(_idle_keys(config, origins)):
        raise InputError("\n".join(idle))
    return config


def _idle_keys(config: Config, origins: Mapping[str, str], prefix: str = "") -> Iterator[str]:
    """Complain of each key that was set in vain.

    Whoever sets the key that it needs may turn it off on purpose, as a sweep or a stored run does.
    """
    classes = reversed(type(config).__mro__)
    needs = {name: rest for cls in classes for name, *rest in vars(cls).get("needs", ())}
    for name, (other, *values) in needs.items():
        if prefix + name not in origins or prefix + other in origins:
            continue
        (value, default), (found, _) = _with_default(config, name), _with_default(config, other)
        if value != default and not (found in values if values else found):
            origin, fix = origins[prefix + name], f" to {' or '.join(values)}" if values else ""
            yield (
                f"{origin}{': ' if origin else ''}{prefix}{name}={value} has no effect while "
                f"{prefix}{other} is {found}. Set {prefix}{other}{fix}, or leave the key out."
            )
    for name, section in config:
        if isinstance(section, Config):
            yield from _idle_keys(section, origins, f"{prefix}{name}.")


def _with_default(config: Config, key: str) -> tuple[Any, Any]:
    """Return a dotted key's value and its default, or None for both if there is no such key."""
    name, _, rest = key.partition(".")
    if (field := type(config).model_fields.get(name)) is None:
        return None, None
    value = getattr(config, name)
    return _with_default(value, rest) if rest else (value, field.default)


def _explain(key: str, details: list[Any], known: list[str]) -> str:
    kind, value = details[0]["type"], details[0]["input"]
    if kind == "extra_forbidden":
        section, _, name = key.rpartition(".")
        prefix = f"{section}." if section else ""
        siblings = {k.removeprefix(prefix).split(".")[0] for k in known if k.startswith(prefix)}
        spellings = (f".{name}", "." + name.replace("_", ".", 1))
        moved = [k for k in known if f".{k}".endswith(spellings) and "." in k]
        moved += [k for k in known if name == "learning_rate" and k == "algorithm.lr"]
        hint = f"Did you mean '{moved[0]}'?" if moved else suggest(name, siblings)
        hint = hint if moved else hint.replace("mean '", f"mean '{prefix}")
        if f"{prefix}kwargs" in known and not hint.startswith("Did"):
            hint = f"If it is an argument, write {prefix}kwargs.{name}. {hint}".rstrip()
        return f"Unknown key '{key}'. {hint or '`etude recipes NAME` lists the keys.'}"
    if kind == "missing":
        return f"{key} has no default. Set it with {key}=VALUE."
    if kind == "model_type":
        example = next((k for k in known if k.startswith(key + ".")), key)
        return f"'{key}' is a section, not a value. Set one of its keys, such as {example}."
    if kind == "value_error":
        reason = details[0]["ctx"]["error"]
        return str(reason) if isinstance(value, dict) else f"{key}={value!r}: {reason}"
    wanted = dict.fromkeys(
        d["msg"].removeprefix("Input should be ").split(", un")[0] for d in details
    )
    message = f"{key}={value!r} is not valid. It should be {' or '.join(wanted)}."
    if kind == "literal_error" and isinstance(value, str):
        hint = suggest(value, re.findall(r"'([^']*)'", details[0]["ctx"]["expected"]))
        message += f" {hint}" if hint.startswith("Did") else ""
    # 10,000 and 0,001 are each one number.
    if isinstance(value, str) and re.fullmatch(r"[\w.+-]+(,(?!0\d)[\w.+-]+)+", value):
        message += " To train with each of several values, add --sweep."
    return message


def seconds(duration: str) -> float:
    """Return the length of a duration such as '3h50m', '90s' or '1.5h'."""
    units = {"d": 86400, "h": 3600, "m": 60, "s": 1}
    part = r"(\d+(?:\.\d+)?)\s*([dhms])\s*"
    total = sum(float(number) * units[unit] for number, unit in re.findall(part, duration))
    if not re.fullmatch(f"(?:{part})+", duration) or total <= 0:
        raise ValueError("write a time with its units, such as 3h50m, 15m or 90s.")
    return total
