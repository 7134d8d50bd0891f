"""What every published family of policies has in common."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from etude.core.embodiment import Normalization
from etude.core.errors import InputError
from etude.policies.embodied.config import ChunkConfig
from etude.policies.embodied.families import checkpoints
from etude.policies.embodied.network import Network, Origin


class FamilyConfig(ChunkConfig):
    free = (*ChunkConfig.free, "remote_code")  # type: ignore[assignment]

    remote_code: bool = False
    """Allow code that comes with policy.model to run, in the families that need some."""


class Family(Network):
    """A network that starts from a checkpoint in upstream's layout, and can write one.

    Attributes:
        kind: Its `policy.name`.
        format: What `etude export --format` calls upstream's layout.
    """

    Config: ClassVar[type[ChunkConfig]] = FamilyConfig
    reads_own_format = True
    kind: ClassVar[str]
    format: ClassVar[str] = "hf"

    @classmethod
    @abstractmethod
    def stated_keys(cls, folder: Path) -> dict[str, Any] | None:
        """Return the keys of `policy` that a checkpoint implies, or None for another family's.

        Every family is asked about every folder, so this only reads small files.
        """

    @abstractmethod
    def export(self, weights: dict[str, Tensor], scale: Normalization, folder: Path) -> None:
        """Fill an empty folder. `weights` are this network's by name, with adapters merged."""

    @classmethod
    def source(cls, config: ChunkConfig, origin: Origin | None = None) -> Path:
        """Return the folder to build from: one of Etude's, or a checkpoint of this family."""
        if origin and origin.folder:
            return origin.folder
        if not config.model:
            raise InputError(
                f"policy.name={cls.kind} starts from a pretrained model. Set policy.model to a "
                "run, or to a folder or a hub name in the layout of its makers."
            )
        folder = checkpoints.locate(config.model)
        if cls.stated_keys(folder) is None:
            other = checkpoints.stated_keys(folder).get("name")
            raise InputError(
                f"policy.model={config.model} is no {cls.kind} checkpoint"
                + (f", but one of {other}. Set policy.name={other}." if other else ". Give one.")
            )
        return folder

    @classmethod
    def require_remote_code(cls, config: Any, what: str) -> None:
        if not config.remote_code:
            raise InputError(
                f"policy.name={cls.kind} would run code that comes with {what}. If you trust it, "
                "set policy.remote_code=true, and open the run later with --trust."
            )
