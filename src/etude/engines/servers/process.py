"""A server's processes, which never outlive this one."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from etude.core import devices
from etude.core.console import printable
from etude.core.errors import InputError, first_line

HOST = "127.0.0.1"
_GRACE_S = 5
# A watcher joins the server's group and reads a pipe, which ends when this process does, however
# it dies. It is no child of ours, as whoever kills a process and its children would get it too.
_WATCHED = f"""
exec 3<&0
( (trap '' TERM; read _ <&3; kill -s TERM 0; sleep {_GRACE_S}; rm -rf "$0"; kill -s KILL 0) & )
exec "$@" </dev/null 3<&-
"""


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


def find_python(python: str | None, package: str) -> str:
    """Return the interpreter that `rollout.server.python` names, if it has `package`."""
    path = python or sys.executable
    fix = (
        f"Install it apart, as it brings its own torch: `python -m venv .venv-{package} && "
        f".venv-{package}/bin/pip install {package}`. Then set "
        f"rollout.server.python=.venv-{package}/bin/python, or give a running one's rollout.url."
    )
    test = f"import importlib.util as u; raise SystemExit(not u.find_spec({package!r}))"
    try:
        missing = subprocess.run([path, "-P", "-c", test], capture_output=True).returncode
    except OSError as error:
        raise InputError(
            f"rollout.server.python={path} can't be run ({first_line(error)}). It is to be a "
            f"Python with the package '{package}'. {fix}"
        ) from None
    if missing:
        raise InputError(f"rollout.engine={package} needs a package that {path} lacks. {fix}")
    return path


def private_variables(accelerator: devices.Accelerator, indices: Sequence[int]) -> dict[str, str]:
    """Return the variables that keep a server on its devices, on loopback and off the hub."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    interfaces = (devices.by_name("cpu").interface, accelerator.interface)
    quiet = ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK")
    variables = {name: loopback for name in interfaces if name} | dict.fromkeys(quiet, "1")
    return variables | accelerator.showing(indices, os.environ)


class Process:
    """Runs a command in a group of its own, so that Ctrl-C does not reach it.

    Args:
        scratch: A folder that is removed if this process dies first.
    """

    def __init__(
        self, command: Sequence[str], variables: Mapping[str, str], log: Path, scratch: Path
    ) -> None:
        with log.open("ab") as file:
            self._leader = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHED, scratch, *command],
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                env={**os.environ, **variables},
                start_new_session=True,
            )
        self.pid = self._leader.pid

    def ending(self) -> str | None:
        """Say how it ended, if it has."""
        if (status := self._leader.poll()) is None:
            return None
        return f"it exited with status {status}" if status >= 0 else f"it got signal {-status}"

    def stop(self) -> None:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._signal(signal.SIGTERM)
                self._leader.wait(_GRACE_S)
        finally:
            self._signal(signal.SIGKILL)
            self._leader.communicate()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS, for zombies
            os.killpg(self.pid, number)


def excerpt(log: Path, lines: int = 30) -> str:
    """Quote the end of a log, after the first error in it, which those that follow often hide."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 2**18))
        text = [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    start = next((n for n, line in enumerate(text) if "Traceback (most" in line), len(text))
    first = [line for line in text[start:-lines] if re.search(r"\w+(Error|Exception): ", line)]
    shown = [*first[:1], "..."] * bool(first) + text[-lines:]
    quoted = "".join(f"\n  {line[:300]}" for line in shown)
    return printable(f"Its log, {log}, {'ends:' if shown else 'is empty.'}{quoted}")
