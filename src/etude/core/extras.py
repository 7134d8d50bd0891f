"""What each extra needs, as the installed package states it."""

import contextlib
import re
from importlib import metadata


def requirements() -> dict[str, list[str]]:
    """Return them by extra. There are none if Etude runs without being installed."""
    found: dict[str, list[str]] = {}
    with contextlib.suppress(metadata.PackageNotFoundError):
        for line in metadata.requires("etude") or ():
            if stated := re.fullmatch(r"(.+?) ?;.*extra == ['\"](.+?)['\"]", line):
                found.setdefault(stated[2], []).append(stated[1])
    return found


def packages(extra: str) -> list[str]:
    """Return the names of its packages. `gymnasium[mujoco]` stands for mujoco."""
    names = (re.split(r"[^\w.-]", line)[0] for line in requirements().get(extra, ()))
    return ["mujoco" if name == "gymnasium" else name for name in names]


def install_command(extra: str) -> str:
    """Name its packages, as that works wherever Etude came from: a clone, a wheel or a git URL."""
    needed = requirements().get(extra, [f".[{extra}]"])
    return "pip install " + " ".join(f"'{line}'" for line in needed)
