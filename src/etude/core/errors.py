"""Errors that are shown without a traceback, and helpers that word them."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class EtudeError(Exception):
    """A failure whose message says all there is to say."""

    exit_status = 1


class InputError(EtudeError, ValueError):
    """A recipe, file or name is wrong. The message gives the cause and the fix."""

    exit_status = 2


class DamagedError(InputError):
    """A stored file is incomplete or differs from its checksum."""


class NonFiniteError(EtudeError, ArithmeticError):
    """A reward, observation, action or gradient is NaN or infinite."""


class Interrupted(Exception):
    """A wait of unknown length was given up, as the run is to stop. It can still be saved."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that proposes the closest known name, or lists a few."""
    by_lower = {option.lower(): option for option in sorted(known)}
    if close := difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.65):
        return f"Did you mean '{by_lower[close[0]]}'?"
    if 0 < len(by_lower) <= 20:
        return f"Choose from: {', '.join(by_lower.values())}."
    return ""


def first_line(error: BaseException) -> str:
    """Return the start of another library's message, to quote in one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def install_hint(extra: str) -> str:
    from etude.core.extras import install_command  # which would slow `etude --help`

    return f"Install the extra `{extra}` with `{install_command(extra)}`."


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs the package '{error.name}', which is missing. {install_hint(extra)}"
        ) from None
