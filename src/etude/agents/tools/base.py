"""What a tool is, and how a typed Python function becomes one."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import json
import re
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import pydantic
from pydantic_core import to_jsonable_python

from etude.core.errors import InputError, first_line
from etude.rewards import limits

T = TypeVar("T")
_SCHEMAS_BY_NAME = ("properties", "$defs", "definitions", "patternProperties")
_VALUES = ("default", "const", "enum", "examples")


class ToolError(Exception):
    """A call has failed. The message goes to the model as it is, after "Error: "."""


@dataclass(frozen=True)
class Observation:
    text: str
    failed: bool


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]
    """The JSON schema of the arguments."""
    call: Callable[[dict[str, Any]], Awaitable[str]]

    @property
    def schema(self) -> dict[str, Any]:
        """The tool as OpenAI's API and chat templates describe one."""
        about = {"name": self.name, "description": self.description}
        return {"type": "function", "function": about | {"parameters": _compact(self.parameters)}}


class SelfTimed(Tool):
    """Keeps its own time limit, as waiting for a turn or for a server is not the model's fault."""


class Delegating(SelfTimed):
    """Waits for sub-agents, which have budgets of their own."""


def _compact(schema: Any) -> Any:
    """Drop the titles, but no argument or value that happens to be called so."""
    if isinstance(schema, list):
        return [_compact(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            kept[key] = {name: _compact(part) for name, part in value.items()}
        elif key != "title":
            kept[key] = value if key in _VALUES else _compact(value)
    return kept


def cut(text: str, most: int) -> str:
    """Return at most `most` characters: the start and the end."""
    mark = "\n[...]\n"
    if len(text) <= most or most <= len(mark):
        return text[:most]
    end = (most - len(mark)) // 2
    return text[: most - len(mark) - end] + mark + text[len(text) - end :]


async def in_thread(function: Callable[[], T], *, interrupt: bool = False) -> T:
    """Call it on a thread that holds up neither other calls nor the exit.

    Args:
        interrupt: Whether to stop it once nobody waits for it.
    """
    future: Future[tuple[Any, BaseException | None]] = Future()
    context = contextvars.copy_context()

    def attempt() -> tuple[Any, BaseException | None]:
        try:
            return context.run(function), None
        except BaseException as error:  # asyncio's futures can't carry every kind
            return None, error

    def work() -> None:
        with contextlib.suppress(BaseException):  # an interruption just as the call ends
            limits.settle(attempt, future)

    thread = threading.Thread(target=work, name="tool", daemon=True)
    thread.start()
    try:
        result, error = await asyncio.wrap_future(future)
    finally:
        if interrupt and future.running():
            limits.interrupt(thread)
    if error is not None:
        raise error
    return result


def tool_of(function: Callable[..., Any]) -> Tool:
    """Return the tool that a function's name, annotations and docstring describe."""
    inner = function.func if isinstance(function, functools.partial) else function
    name = getattr(inner, "__name__", type(inner).__name__)
    description, notes = _read_docstring(inspect.getdoc(inner) or "")
    try:
        signature = inspect.signature(function, eval_str=True)
        listed = [
            parameter
            for parameter in signature.parameters.values()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        model = _model_of(name, listed)
        parameters = _compact(model.model_json_schema())
    except (NameError, TypeError, ValueError, pydantic.PydanticUserError) as error:
        raise InputError(
            f"{name} can't be a tool ({first_line(error)}). Give a function whose arguments have "
            "types that JSON can hold, such as str, int or list[float]."
        ) from None
    del parameters["additionalProperties"]
    for argument in notes.keys() & parameters["properties"].keys():
        parameters["properties"][argument].setdefault("description", notes[argument])

    async def call(arguments: dict[str, Any]) -> str:
        try:
            values = [value for _, value in model.model_validate(arguments)]
        except pydantic.ValidationError as error:
            raise ToolError(_wrong_arguments(name, error)) from None
        pairs = list(zip(listed, values, strict=True))
        bound = functools.partial(
            function,
            *(value for parameter, value in pairs if parameter.kind is parameter.POSITIONAL_ONLY),
            **{each.name: value for each, value in pairs if each.kind is not each.POSITIONAL_ONLY},
        )
        plain = not inspect.iscoroutinefunction(function)
        result = await in_thread(bound, interrupt=True) if plain else bound()
        return _as_text(await result if inspect.isawaitable(result) else result)

    return Tool(name, description, parameters, call)


def delegating(function: Callable[..., Any]) -> Tool:
    """Return a tool that runs sub-agents. It has no time limit, as they have budgets."""
    return Delegating(**vars(tool_of(function)))


def _model_of(name: str, parameters: list[inspect.Parameter]) -> type[pydantic.BaseModel]:
    """The fields go by aliases, as pydantic keeps names such as `json` and `copy` for itself."""
    fields: dict[str, Any] = {
        f"field{index}": (
            Any if parameter.annotation is parameter.empty else parameter.annotation,
            ... if parameter.default is parameter.empty else parameter.default,
        )
        for index, parameter in enumerate(parameters)
    }
    aliases = dict(zip(fields, (parameter.name for parameter in parameters), strict=True))
    config = pydantic.ConfigDict(
        extra="forbid", coerce_numbers_to_str=True, alias_generator=aliases.__getitem__
    )
    return pydantic.create_model(name, __config__=config, **fields)


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """Return the description, and what an `Args:` section says of each argument."""
    description, *sections = re.split(r"^(Args|Arguments|Returns|Raises):\s*$", text, flags=re.M)
    named = dict(zip(sections[::2], sections[1::2], strict=True))
    block = inspect.cleandoc("\n" + named.get("Args", named.get("Arguments", "")))
    entries = re.findall(r"^(\w+)(?: \(.*?\))?:(.*(?:\n\s+.*)*)", block, flags=re.M)
    return description.strip(), {name: " ".join(note.split()) for name, note in entries}


def _wrong_arguments(name: str, error: pydantic.ValidationError) -> str:
    problems = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
    return f"wrong arguments for {name}. {'; '.join(problems[:5])}."


def _as_text(result: Any) -> str:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    if isinstance(result, str):
        return result
    try:
        value = to_jsonable_python(result, fallback=plain)
    except ValueError:
        return str(result)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
