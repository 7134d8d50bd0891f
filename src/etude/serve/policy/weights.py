"""Follows a model on disk. A new version is loaded beside the old, and then takes its place."""

import contextlib
import threading
from pathlib import Path
from typing import Any

from etude.core.console import say, warn
from etude.core.errors import EtudeError, InputError, first_line
from etude.run.stored import Checkpoints
from etude.serve.policy.model import Model


def _stamp(path: Path) -> list[Any]:
    """Return what changes when `path` comes to stand for other weights."""
    found = []
    with contextlib.suppress(OSError):  # a folder that is being replaced differs again next time
        for folder in (path, path / "model", *Checkpoints(path).all()[-1:]):
            for file in sorted([*folder.glob("*.safetensors"), *folder.glob("*.json")]):
                status = file.stat()
                found.append((file, status.st_ino, status.st_size, status.st_ctime_ns))
    return found


class Weights:
    def __init__(self, path: Path, device: str, trust: bool) -> None:
        self._path, self._trust, self._loading = path, trust, threading.Lock()
        self._seen = _stamp(path)
        self.model = Model(path, device, trust)

    def reload(self) -> str:
        """Return the version that serves from now on, or raise why the old one stays."""
        with self._loading:
            self._seen, old = _stamp(self._path), self.model
            try:
                self.model = new = self._successor(old)
            except Exception as error:
                reason = error if isinstance(error, EtudeError) else f"{first_line(error)}."
                stays = f"Version {old.facts['version']} goes on serving. {reason}"
                raise EtudeError(stays) from None
            if new.facts != old.facts:
                say(f"Serving version {new.facts['version']}.")
            return new.facts["version"]

    def _successor(self, old: Model) -> Model:
        new = Model(self._path, str(old.runtime.device), self._trust)
        for key, before in old.facts.items():
            if key != "version" and new.facts.get(key) != before:
                raise InputError(
                    f"{self._path} now has another {key}, which clients don't expect. Restart the "
                    "server to serve it."
                )
        return new

    def follow(self, seconds: float, stopped: threading.Event) -> None:
        while not stopped.wait(seconds):
            if _stamp(self._path) == self._seen:
                continue
            try:
                self.reload()
            except EtudeError as error:
                if _stamp(self._path) == self._seen:  # or else it was still being written
                    warn(str(error))
