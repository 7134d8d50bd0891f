"""The folder through which a server gets the policy's weights."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import nn

from etude.core import store
from etude.core.errors import EtudeError, InputError, first_line
from etude.engines.servers import cpu
from etude.policies.language import LanguagePolicy

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def digest(model: nn.Module) -> str:
    """Tell versions of the trained weights apart by sums of their bits, which nothing rounds."""
    tensors = store.weights(model, frozen=False).values()
    sums = [int(x.view(_BITS[x.element_size()]).sum()) for x in tensors]
    return hashlib.sha256(repr(sums).encode()).hexdigest()[:16]


class Handover:
    """Holds the weights of the current turn, so that a restart need not touch the policy.

    Args:
        apart: Whether the adapter goes over by itself.
        untied: Whether a tied output layer is written out.

    Attributes:
        model: The whole model, or its base if there is an `adapter`.
        stamp: Names what is there.
    """

    def __init__(
        self, policy: LanguagePolicy, parent: str | None, apart: bool, untied: bool
    ) -> None:
        self.policy, self.untied, self.stamp = policy, untied, ""
        try:
            if parent:
                Path(parent).mkdir(parents=True, exist_ok=True)
            self._temporary = tempfile.TemporaryDirectory(prefix="etude-server-", dir=parent)
        except OSError as error:
            raise InputError(
                f"rollout.server.folder={parent} can't be written ({first_line(error)}). Choose "
                "another folder."
            ) from None
        self.folder = Path(self._temporary.name)
        self.model, self.adapter = self.folder / "model", self.folder / "adapter" if apart else None

    def refresh(self) -> None:
        stamp = f"{self.folder.name}-{digest(self.policy.model)}"
        if stamp == self.stamp:
            return
        is_first, self.stamp = not self.stamp, ""
        if self.adapter is None:
            self._write(self._save_whole, self.model)
        else:
            if is_first:
                self._write(self.policy.save_base, self.model)
            self._write(self.policy.save_adapter, self.adapter)
        self.stamp = stamp

    def _save_whole(self, folder: Path) -> None:
        self.policy.save(folder)
        if self.untied:
            cpu.untie(self.policy.model, folder)

    def _write(self, save: Callable[[Path], None], folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)  # a server may still have the old files mapped
        try:
            save(folder)
        except (OSError, SafetensorError) as error:
            raise EtudeError(
                f"The server's weights can't be written to {folder} ({first_line(error)}). Make "
                "room there, or set rollout.server.folder."
            ) from None

    def close(self) -> None:
        self._temporary.cleanup()
