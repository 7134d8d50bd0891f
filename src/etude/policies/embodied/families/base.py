"""What every published family of policies has in common."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from etude.core import registry
from etude.core.embodiment import Normalization
from etude.core.errors import InputError, require
from etude.policies import checkpoints
from etude.policies.embodied.config import ChunkConfig
from etude.policies.embodied.network import Network, Origin

_OF_THE_USER = ("remote_code", *ChunkConfig.of_one_run)  # no file has a say in these


class FamilyConfig(ChunkConfig):
    free = (*ChunkConfig.free, "remote_code")  # type: ignore[assignment]

    remote_code: bool = False
    """Allow code that comes with policy.model to run, in the families that need some."""


class Family(Network):
    """A network that starts from a checkpoint in upstream's layout, and can write one.

    Attributes:
        kind: Its `policy.name`.
        formats: What `etude export --format` calls upstream's layout, then `adapter` if it has
            `export_adapter`.
    """

    Config: ClassVar[type[ChunkConfig]] = FamilyConfig
    reads_own_format = True
    kind: ClassVar[str]
    formats: ClassVar[tuple[str, ...]] = ("hf",)

    @classmethod
    @abstractmethod
    def stated_keys(cls, folder: Path) -> dict[str, Any] | None:
        """Return the keys of `policy` that a checkpoint implies, or None for another family's.

        Every family may be asked about a folder, so this only reads small files.
        """

    @abstractmethod
    def export(self, weights: dict[str, Tensor], scale: Normalization, folder: Path) -> None:
        """Fill an empty folder. `weights` are this network's by name, with adapters merged."""

    def export_adapter(self, scale: Normalization, folder: Path, base: str | None) -> None:
        """Fill an empty folder with adapters. `base` is the published model under them, if any."""
        raise NotImplementedError

    @classmethod
    def locate(cls, name: str) -> Path:
        """Return where the checkpoint of a folder or a hub name lies."""
        return checkpoints.locate(name)

    @classmethod
    def model_name(cls, config: ChunkConfig) -> str:
        if not config.model:
            raise InputError(
                f"policy.name={cls.kind} starts from a pretrained model. Set policy.model to a "
                "run, or to a folder or a hub name in the layout of its makers."
            )
        return config.model

    @classmethod
    def source(cls, config: ChunkConfig, origin: Origin | None = None) -> Path:
        """Return the folder to build from: one of Etude's, or a checkpoint of this family."""
        if origin and origin.folder:
            return origin.folder
        folder = cls.locate(cls.model_name(config))
        if cls.stated_keys(folder) is None:
            other = recognise(folder).get("name")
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


def recognise(folder: Path) -> dict[str, Any]:
    """Return the `name` of a checkpoint's family with the keys that it implies, or nothing."""
    if _is_language_model(checkpoints.read_json(folder / "config.json")):
        return {}
    for name in registry.built_in("model", __package__):
        family = registry.find("model", name, "policy.name")
        if (keys := family.stated_keys(folder)) is not None:
            return {key: keys[key] for key in keys if key not in _OF_THE_USER} | {"name": name}
    return {}


def _is_language_model(config: dict[str, Any]) -> bool:
    """A family may call itself a causal model too, but is then none that `transformers` has."""
    if "ForCausalLM" not in str(config.get("architectures")):
        return False
    known = require("transformers.models.auto.configuration_auto", "llm").CONFIG_MAPPING_NAMES
    return str(config.get("model_type")) in known
