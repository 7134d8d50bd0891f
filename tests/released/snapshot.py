"""Describes what users rely on. `python tests/released/snapshot.py` writes it to snapshot.txt."""

import ast
import importlib
import inspect
import pkgutil
import re
import runpy
import signal
import tomllib
import types
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Literal, Union, get_args, get_origin

import typer.main
from pydantic import BaseModel

import etude
from etude.agents.tools.config import BUILT_IN as TOOLS
from etude.cli.main import app
from etude.core import registry
from etude.core.devices import ACCELERATORS
from etude.robots import catalog
from etude.run.stages.plan import JOBS
from etude.run.stopping import OUT_OF_TIME, _exit
from etude.sims.catalog import ADAPTERS

FILE = Path(__file__).with_suffix(".txt")
ROOT, SOURCE = Path(__file__).parents[2], Path(etude.__file__).parent
API = (ROOT / "docs/api.md").read_text()
MODULES = ("etude", "etude.robots", "etude.zero")
# Users are handed these, and never import them.
HANDED = {
    "A finding": "etude.run.checks.finding:Finding",
    "A control policy": "etude.policies.control:ControlPolicy",
    "An embodied policy": "etude.policies.embodied.policy:EmbodiedPolicy",
    "A diffusion policy": "etude.policies.diffusion.policy:DiffusionPolicy",
    "A server's client": "etude.policies.served:ServedPolicy",
    "An algorithm's context": "etude.core.interfaces:Context",
    "An eager algorithm's context": "etude.backends.eager:EagerBackend",
    "A tool's result": "etude.agents.tools.base:Observation",
}
SERVERS = {
    "serve/policy/routes.py": "policy",
    "serve/routes.py": "completion",
    "agents/endpoint.py": "agent",
}
# By these Etude tells its own processes something.
PRIVATE_VARIABLES = {"ETUDE_COMPONENT", "ETUDE_CPU_SLOTS", "ETUDE_REAL_HOME"}


def public():
    """Return what may be imported, by its dotted name."""
    modules = map(importlib.import_module, MODULES)
    return {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}


class _Named(str):
    __repr__ = str.__str__


def _signature(function):
    """Without annotations, which name private types and read differently in each Python."""
    parameters = []
    for each in inspect.signature(function).parameters.values():
        default = each.default
        if callable(default) and default is not each.empty:
            default = _Named(default.__name__)
        if each.name != "self":
            parameters.append(each.replace(annotation=each.empty, default=default))
    return str(inspect.Signature(parameters))


def _own(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith("etude.")]


def names():
    everything = public()
    for name, thing in everything.items():
        if not inspect.isclass(thing):
            yield name + _signature(thing)
            continue
        is_config = issubclass(thing, BaseModel)
        built = not is_config and any("__init__" in vars(base) for base in _own(thing))
        # Etude builds these itself.
        built &= not issubclass(thing, etude.Episode | etude.LanguagePolicy | etude.Result)
        yield name + (_signature(thing.__init__) if built else "")
        for other, base in (everything | {"ValueError": ValueError}).items():
            if inspect.isclass(base) and base is not thing and issubclass(thing, base):
                yield f"{name} derives from {other}"
        if is_config:
            yield from _keys(f"{name}: ", {"": thing})


def members():
    """Those that docs/api.md lists."""
    table = API.partition("## Members")[2].partition("\n## ")[0]
    for owner, listed in re.findall(r"(?m)^\| `?(.+?)`? \| (`.+) \|$", table):
        cls = pkgutil.resolve_name(HANDED.get(owner, owner))
        source = "".join(map(inspect.getsource, _own(cls)))
        for name in re.findall(r"`(\w+)`", listed):
            found = inspect.getattr_static(cls, name, None)
            if inspect.isfunction(found):
                kind = "async " * inspect.iscoroutinefunction(found)
                yield f"{owner}: {kind}{name}{_signature(found)}"
            elif found is not None or re.search(rf"(?m)\bself\.{name}\b|^    {name}:", source):
                yield f"{owner}: {name}"


def commands(command=None, name="etude"):
    command = command or typer.main.get_command(app)
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    words = [each.name.upper() + "..." * (each.nargs < 0) for each in arguments]
    words = [w if each.required else f"[{w}]" for w, each in zip(words, arguments, strict=True)]
    yield " ".join([name, *words])
    for each in (each for each in command.params if each not in arguments):
        value = "" if each.is_flag else " VALUE" + "..." * each.multiple
        if each.required or (value and each.default is not None):
            value += ", required" if each.required else f", by default {each.default}"
        yield f"{name} {' '.join(each.opts)}{value}"
    for word, child in getattr(command, "commands", {}).items():
        yield from commands(child, f"{name} {word}")


def exit_statuses():
    for error in (etude.EtudeError, etude.InputError, etude.NonFiniteError):
        yield f"{error.__name__}: {error.exit_status}"
    yield f"Out of time: {OUT_OF_TIME}"
    yield f"SIGTERM: {_exit(signal.SIGTERM).code}"


def _sources():
    return {p.relative_to(SOURCE).as_posix(): p.read_text() for p in SOURCE.rglob("*.py")}


def variables():
    found = re.findall(r'"((?:ETUDE|RLINF)_[A-Z_]+)"', "".join(_sources().values()))
    return set(found) - PRIVATE_VARIABLES


def routes():
    """Read from the source, as a server can't be built without a model."""
    for file, source in _sources().items():
        for call in ast.walk(ast.parse(source)) if "_route(" in source else ():
            verb = getattr(getattr(call, "func", None), "attr", "")
            if verb in ("add_route", "add_websocket_route"):
                module = importlib.import_module(f"etude.{registry.module_name(file)}")
                path = eval(ast.unparse(call.args[0]), vars(module))
                methods = ast.literal_eval(call.args[2]) if verb == "add_route" else ["WebSocket"]
                yield from (f"{SERVERS[file]} server: {path} {method}" for method in methods)


def built_in():
    """Return the names that a recipe may give, for each kind of part."""
    kinds = {kind: list(named) for kind, named in registry._BUILT_IN.items()}
    kinds |= {kind.__name__.lower(): list(named) for kind, named in catalog.DRIVERS.items()}
    kinds |= {"simulator": list(ADAPTERS), "tool": list(TOOLS), "job": list(JOBS)}
    return kinds | {"accelerator": [row.name for row in ACCELERATORS]}


def registered():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    kinds = built_in() | {"extra": extras.keys() - {"dev"}}
    return (f"{kind} {name}" for kind, listed in kinds.items() for name in listed)


def recipes():
    return (path.stem for path in (SOURCE / "recipes").glob("*.yaml"))


def _choices(annotation):
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _choices(arguments[0])
    if origin in (Union, types.UnionType):
        return sorted({choice for each in arguments for choice in _choices(each)})
    if origin is Literal:
        return sorted(map(repr, arguments))
    if arguments:
        inner = (" or ".join(_choices(each)) for each in arguments)
        return [f"{origin.__name__}[{', '.join(inner)}]"]
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        return ["section"]
    return [{type(None): "null", ...: "..."}.get(annotation) or annotation.__name__]


def _sections(annotation):
    """Return the config classes in the type of a key that lists some."""
    if (
        not get_args(annotation)
        and inspect.isclass(annotation)
        and issubclass(annotation, BaseModel)
    ):
        return {annotation}
    return set().union(*map(_sections, get_args(annotation)))


_WALK = runpy.run_path(str(ROOT / "docs/keys.py"))


def _keys(prefix, classes):
    users, inner = defaultdict(list), set()
    for key in _WALK["keys"](prefix, classes):
        if key.name in ("policy.name", "algorithm.name"):
            key = key._replace(default="its own")
        inner |= {(f"{key.name}[].", cls) for cls in _sections(key.type)}
        line = f"{key.name}: {' | '.join(_choices(key.type))} = {key.default}"
        users[line.replace('"PydanticUndefined"', "required") + " ↻" * key.free].append(key.owner)
    for line, owners in users.items():
        yield line + (f"  for {', '.join(owners)}" if any(owners) else "")
    for name, cls in inner:
        yield from _keys(name, {"": cls})


def recipe_keys():
    for prefix, classes in _WALK["owners"]().items():
        yield from _keys(prefix, classes)
    for kind, drivers in catalog.DRIVERS.items():
        classes = {n: pkgutil.resolve_name(f"etude.robots.{p}").Config for n, p in drivers.items()}
        classes["any"] = catalog._ENTRIES.get(kind, catalog.Entry)
        yield from _keys(f"{kind.__name__.upper()}.", classes)


SECTIONS = {
    "Names": names,
    "Members": members,
    "Commands": commands,
    "Exit statuses": exit_statuses,
    "Environment variables": variables,
    "Routes": routes,
    "Built-in names": registered,
    "Recipes": recipes,
    "Keys": recipe_keys,
}


def text():
    sections = ("\n".join([f"# {title}", *sorted(of())]) for title, of in SECTIONS.items())
    return "\n\n".join(sections) + "\n"


def _promises(line):
    """Split a line into what must stay true. A longer signature or a wider key keeps all of it."""
    if key := re.fullmatch(r"(.+?): ([^=]+) = (.+?)( ↻)?(?:  for (.+))?", line):
        facts = [*key[2].split(" | "), f"= {key[3]}", *filter(None, [key[4]])]
        return {(key[1], owner, fact) for owner in (key[5] or "").split(", ") for fact in facts}
    if not (call := re.fullmatch(r"([^(]+)(\(.*\))", line)):
        return {line}
    given = ast.parse(f"def f{call[2]}: ...").body[0].args
    places = [*given.posonlyargs, *given.args]
    defaults = [*[None] * (len(places) - len(given.defaults)), *given.defaults, *given.kw_defaults]
    named = dict(zip((each.arg for each in places + given.kwonlyargs), defaults, strict=True))
    facts = [(place, each.arg) for place, each in enumerate(places)]
    facts += [(name, default and ast.unparse(default)) for name, default in named.items()]
    facts += [frozenset(name for name, default in named.items() if default is None)]
    facts += ["*"] * bool(given.vararg) + ["**"] * bool(given.kwarg)
    return {(call[1], fact) for fact in facts}


def difference(old, new):
    """Say how two snapshots differ, and whether that breaks what users have."""
    before, after = (dict.fromkeys(each.splitlines()) for each in (old, new))
    kept = set().union(*map(_promises, after))
    broken = [f"- {line}" for line in before if not _promises(line) <= kept]
    added = [f"+ {line}" for line in after if line not in before]
    if broken:
        return "\n".join(
            ["A BREAK: these were removed or changed. Bring them back.", *broken, *added]
        )
    said = "Only added. If it is to stay for good, run: python tests/released/snapshot.py"
    return "\n".join([said, *added])


if __name__ == "__main__":
    FILE.write_text(text(), encoding="utf-8")
