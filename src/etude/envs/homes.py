"""Python environments of the simulators' own, which `etude doctor --install` builds."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from etude.core.console import say
from etude.core.errors import EtudeError, InputError
from etude.sims.base import Package, Simulator

FOLDER_VARIABLE = "ETUDE_SIMS"
_READY = "etude-ready.txt"


def home(name: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "etude/sims")
    return Path(os.environ.get(FOLDER_VARIABLE) or cache).expanduser().absolute() / name


def installed_python(name: str) -> str | None:
    python = home(name) / "bin/python"
    return str(python) if python.exists() and (home(name) / _READY).exists() else None


def _fitting_python(name: str, package: Package) -> str:
    first, last = package.pythons
    if first <= sys.version_info.minor <= last:
        return sys.executable
    for minor in range(last, first - 1, -1):
        if found := shutil.which(f"python3.{minor}"):
            return found
    raise InputError(
        f"{name} needs Python 3.{first} to 3.{last}, and none is on the PATH. Install one, such as "
        f"with `uv python install 3.{last}`, or name it with --python."
    )


def install(adapter: type[Simulator], python: str | None = None) -> str:
    """Build it, unless it is there with these pins. Return its Python."""
    name, package, folder = adapter.name, adapter.package, home(adapter.name)
    if not package.requirements:
        raise InputError(f"pip can't install {name}. {adapter.remedy()}")
    pins = "\n".join([*package.requirements, *package.without_dependencies])
    if installed_python(name) and (folder / _READY).read_text() == pins and not python:
        return str(folder / "bin/python")
    pip = [str(folder / "bin/python"), "-m", "pip", "install", "--quiet"]
    commands = [[python or _fitting_python(name, package), "-m", "venv", str(folder)]]
    commands.append([*pip, *package.requirements])
    if package.without_dependencies:
        commands.append([*pip, "--no-deps", *package.without_dependencies])
    (folder / _READY).unlink(missing_ok=True)
    for command in commands:
        say(shlex.join(command))
        try:
            subprocess.run(command, check=True, stdin=subprocess.DEVNULL)
        except (OSError, subprocess.CalledProcessError) as error:
            why = getattr(error, "strerror", None) or "see above"
            raise EtudeError(f"That failed ({why}). The same command tries again.") from None
    (folder / _READY).write_text(pins)
    return pip[0]
