"""Tracebacks that begin in the user's own code, where there is any."""

import site
import sysconfig
import traceback
from pathlib import Path
from types import TracebackType


def from_own_code(error: BaseException) -> TracebackType | None:
    """Leave out the frames of Etude, Python and installed packages that led up to that code."""
    folders = [Path(__file__).parents[1], sysconfig.get_path("stdlib"), site.getusersitepackages()]
    libraries = ("<", *(f"{folder}/" for folder in (*folders, *site.getsitepackages())))
    entry = error.__traceback__
    while entry and entry.tb_frame.f_code.co_filename.startswith(libraries):
        entry = entry.tb_next
    return entry or error.__traceback__


def formatted(error: BaseException) -> str:
    return "".join(traceback.format_exception(type(error), error, from_own_code(error)))
