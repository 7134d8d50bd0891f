"""What GR00T, Dexbotic and DreamZero share: upstream's own code scales states and actions.

Upstream reads how from a description of the robot. With `policy.robot` that is the checkpoint's,
which may make actions relative or encode angles, and Etude scales nothing. Without it, Etude scales
by the data, and upstream gets a description that changes nothing, until an export fills it in.
"""

import contextlib
import importlib
import io
import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Self

import numpy as np
import torch
import yaml
from torch import Tensor, nn

from etude.core import store
from etude.core.embodiment import Embodiment, Normalization, Observation, unpack_texts
from etude.core.errors import DamagedError, InputError, first_line, suggest
from etude.core.rng import Rng
from etude.policies import checkpoints
from etude.policies.embodied.families.base import Family, FamilyConfig
from etude.policies.embodied.flow import Flow
from etude.policies.embodied.network import Origin, Percept

Files = dict[str, Any]
"""What a checkpoint's small files hold, by their paths in it."""
NOTE = "robot.json"


class RobotConfig(FamilyConfig):
    robot: str | None = None
    """A robot of the checkpoint, to act with its statistics. null: a new one, with the data's."""
    libero_gripper: bool | None = None
    """Turn the last action from 0 (shut) to 1 (open) into LIBERO's. null: for a LIBERO robot."""


class Robot(ABC):
    """Upstream's transforms for one robot. States are [B, S].

    Attributes:
        horizon: The actions of a chunk that was demonstrated.
    """

    horizon: int

    @abstractmethod
    def encode(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Turn [B, horizon, D] into what the model is taught. Only what is returned is."""

    @abstractmethod
    def decode(self, chunks: np.ndarray, state: np.ndarray) -> np.ndarray:
        """The inverse, for [B, horizon, the model's width]."""


class RobotFlow(Flow):
    """A flow in the model's units, with chunks in the robot's. A summary ends with the state."""

    def __init__(self, network: "RobotFamily", padded: tuple[int, int]) -> None:
        config, body = network.config, network.embodiment
        super().__init__(network.width, (config.chunk, body.action_size), padded, config)
        self.robot, self.states = network.robot, body.state_size
        named = f"{config.robot} {getattr(config, 'data_config', '')}".lower()
        self.libero = "libero" in named if config.libero_gripper is None else config.libero_gripper

    def _through(self, transform: Callable[..., np.ndarray], x: Tensor, seen: Percept) -> Tensor:
        arrays = (y.detach().float().cpu().numpy() for y in (x, seen.summary[:, -self.states :]))
        return torch.tensor(transform(*arrays), dtype=torch.float32, device=x.device)

    def _executed(self, chunk: Tensor, percept: Percept) -> Tensor:
        steps = torch.arange(self.robot.horizon).clamp(max=self.shape[0] - 1)
        whole = nn.functional.pad(chunk[:, steps], (0, self.padded[1] - self.shape[1]))
        actions = self._scored(self._through(self.robot.decode, whole, percept))
        if self.libero:
            actions[..., -1] = -(2 * actions[..., -1] - 1).sign()
        return actions

    def _taught(self, actions: Tensor, percept: Percept) -> Tensor:
        if self.libero:
            actions = torch.cat([actions[..., :-1], (1 - actions[..., -1:]) / 2], 2)
        return self._through(self.robot.encode, actions, percept)

    def sample(self, percept: Percept, rng: Rng | None) -> tuple[Tensor, Tensor, Tensor]:
        drawn, chunk, logprob = super().sample(percept, rng)
        return drawn, self._executed(chunk, percept), logprob

    def decode(self, percept: Percept, noise: Tensor) -> Tensor:
        return self._executed(super().decode(percept, noise), percept)

    def imitate(self, percept: Percept, target: Tensor, rng: Rng) -> Tensor:
        """π0's loss, on the entries that upstream does not mask."""
        target = self._taught(target, percept)
        _, steps, width = target.shape
        target = nn.functional.pad(target, (0, self.padded[1] - width, 0, self.padded[0] - steps))
        t, noise = rng.uniform(1) ** (1 / 1.5) * 0.999 + 0.001, rng.normal(*self.padded)
        velocity = self._velocity(percept)(target.lerp(noise, t[..., None])[:, None], t)[:, 0]
        return (velocity.float() - (noise - target))[:, :steps, :width].square().mean(2)


class RobotFamily(Family):
    """Builds upstream's modules, and keeps the files that describe them.

    Attributes:
        model: Upstream's modules, whose weights keep their names.
        paths: The small files of a checkpoint. A run keeps them without their folders.
        noted: The keys without which the weights would mean something else.
        untrained: Parts of the names of weights that no loss reaches.
    """

    Config: ClassVar[type[RobotConfig]] = RobotConfig
    paths: ClassVar[tuple[str, ...]]
    noted: ClassVar[tuple[str, ...]] = ("robot",)
    untrained: ClassVar[tuple[str, ...]]
    statistics: ClassVar[str] = "min_max"
    model: Any
    robot: Robot

    def __init__(self, embodiment: Embodiment, config: Any, origin: Origin) -> None:
        super().__init__()
        self.embodiment, self.config = embodiment, config
        folder = self.source(config, origin)
        self._require_coherent(folder if origin.folder else None)
        self.files = _read(folder, self.paths)
        described = self.files if config.robot else self._described(_unscaled(embodiment))
        with contextlib.redirect_stdout(io.StringIO()):  # upstream lists what it would train
            self._open(folder, described)
        self.horizon = self.robot.horizon
        self.require_at_most("policy.chunk", config.chunk, self.horizon)
        for name, weight in self.model.float().named_parameters():  # a tied one has its first name
            weight.requires_grad_(not any(part in name for part in self.untrained))
        if origin.weights and not origin.folder:
            checkpoints.load_exactly(self.model, self._tensors(folder), str(folder))
        self.eval()

    def _tensors(self, folder: Path) -> dict[str, Tensor]:
        return checkpoints.read_model(folder)

    def _require_coherent(self, run: Path | None) -> None:
        config = self.config
        if not (self.embodiment.cameras and self.embodiment.state_size):
            raise InputError(f"{self.kind} needs a camera and a state. Add them, or use vla.")
        if config.normalize != "auto":
            raise InputError(f"{self.kind} has a normalisation of its own. Unset policy.normalize.")
        if config.libero_gripper and not config.robot:
            raise InputError("A new robot learns its gripper. Unset policy.libero_gripper.")
        for key, value in self.noted_keys(run).items() if run else ():
            if getattr(config, key) != value:
                raise InputError(f"{run} was trained with policy.{key}={value}. Leave it unset.")

    @abstractmethod
    def _open(self, folder: Path, files: Files) -> None:
        """Set `model`, whose weights are yet to come, `robot`, `width` and `head`."""

    @abstractmethod
    def _described(self, scale: Normalization) -> Files:
        """Return the checkpoint's files as they would be for this new robot."""

    @classmethod
    def noted_keys(cls, folder: Path) -> dict[str, Any]:
        keys = _note(folder).get("keys", {})
        return {key: keys[key] for key in cls.noted if key in keys}

    @classmethod
    def normalization_kind(cls, config: Any) -> str:
        if config.robot:
            raise InputError(
                f"policy.robot={config.robot} acts with the checkpoint's statistics, and "
                "fine-tuning takes those of the data. Set policy.robot=null."
            )
        return cls.statistics

    @classmethod
    def published(cls, config: Any, embodiment: Embodiment) -> Normalization:
        if config.robot:
            return _unscaled(embodiment)
        note = _note(folder := cls.source(config))
        if "scale" not in note:
            known = ", ".join(cls.robots(_read(folder, cls.paths))) or "none"
            raise InputError(
                f"Set policy.robot to one of the robots that {config.model} knows: {known}. For "
                "a new robot, fine-tune it first with the recipe sft."
            )
        return Normalization(**note["scale"])

    @classmethod
    @abstractmethod
    def robots(cls, files: Files) -> list[str]:
        """Return what `policy.robot` can be."""

    def known_robot(self, files: Files, new: str) -> str:
        """Return upstream's name of the robot, which is `new` for a new one."""
        name, known = self.config.robot or new, self.robots(files)
        if name not in known:
            raise InputError(
                f"policy.robot={name} is not in the checkpoint. {suggest(name, known)}"
            )
        return name

    def require_body(self, cameras: list[str], states: int, actions: int) -> None:
        body, robot = self.embodiment, f"policy.robot={self.config.robot}"
        if set(cameras) != body.cameras.keys():
            raise InputError(
                f"{robot} has the cameras {', '.join(cameras)}, and not {', '.join(body.cameras)}. "
                "Rename each with env.cameras.OLD=NEW, or drop it with OLD=null."
            )
        if (states, actions) != (body.state_size, body.action_size):
            raise InputError(
                f"{robot} has states of size {states} and actions of size {actions}, and not "
                f"{body.state_size} and {body.action_size}. Choose another, or fine-tune."
            )

    def require_at_most(self, what: str, size: int, most: int) -> None:
        if size > most:
            raise InputError(
                f"{what} is {size}, and this {self.kind} model takes up to {most}. Lower it, or "
                "use another model."
            )

    def require_room(self, states: int, actions: int) -> None:
        self.require_at_most("The size of the state", self.embodiment.state_size, states)
        self.require_at_most("The size of an action", self.embodiment.action_size, actions)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)  # dropout would take the ratio away from 1

    def save_assets(self, folder: Path) -> None:
        self._write(folder, {Path(path).name: held for path, held in self.files.items()})

    def export(self, weights: dict[str, Tensor], scale: Normalization, folder: Path) -> None:
        if self.config.robot:
            self._write(folder, self.files)
        else:
            self._write(folder, self._described(scale), scale=asdict(scale))
        mine = {n.removeprefix("model."): x for n, x in weights.items() if n.startswith("model.")}
        checkpoints.write_tensors(mine, folder / "model.safetensors")

    def _write(self, folder: Path, files: Files, **more: Any) -> None:
        for name, held in files.items():
            (path := folder / name).parent.mkdir(exist_ok=True)
            path.write_text((yaml.safe_dump if path.suffix == ".yaml" else json.dumps)(held))
        keys = {key: getattr(self.config, key) for key in self.noted}
        store.write_manifest(folder / NOTE, 1, [], keys=keys, **more)


def upstream(module: str, source: str) -> ModuleType:
    """Import from a package that its makers publish as the repository `source`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs the module '{error.name}', which is missing. Install {source} as "
            "docs/families-groot.md says."
        ) from None


def stated_config(folder: Path) -> dict[str, Any]:
    """Return a `config.json`, or nothing where it can't be told whose it is."""
    try:
        return checkpoints.read_json(folder / "config.json")
    except (OSError, DamagedError):
        return {}


def statistics(scale: Normalization, part: str) -> dict[str, list[float]]:
    """Return statistics that give `scale` for "state" or "action", whichever pair is read."""
    mean, std = (np.array(getattr(scale, f"{part}_{name}")) for name in ("shift", "scale"))
    low, high = mean - std, mean + std
    named = {"mean": mean, "std": std, "min": low, "max": high, "q01": low, "q99": high}
    return {name: values.tolist() for name, values in named.items()}


def split(values: np.ndarray, sizes: dict[str, int]) -> dict[str, np.ndarray]:
    parts = np.split(values, np.cumsum(list(sizes.values()))[:-1], -1)
    return {name: part.copy() for name, part in zip(sizes, parts, strict=True)}


def on_host(obs: Observation) -> tuple[dict[str, np.ndarray], np.ndarray, list[str]]:
    """Return the images, the states and each row's instruction."""
    texts, rows = unpack_texts(obs["instruction"].cpu().numpy())
    images = {name: x.cpu().numpy() for name, x in obs["images"].items()}
    return images, obs["state"].float().cpu().numpy(), [texts[row] for row in rows]


def summary(tokens: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of the tokens [B, L, width] that `mask` keeps."""
    return tokens.float().where(mask[..., None], 0).sum(1) / mask.sum(1, keepdim=True)


def _unscaled(embodiment: Embodiment) -> Normalization:
    states, actions = embodiment.state_size, embodiment.action_size
    return Normalization("none", [0.0] * states, [1.0] * states, [0.0] * actions, [1.0] * actions)


def _note(folder: Path) -> dict[str, Any]:
    return store.read_manifest(folder / NOTE, 1) if (folder / NOTE).is_file() else {}


def _read(folder: Path, paths: tuple[str, ...]) -> Files:
    """Leave out what is missing: a model that was never fine-tuned may describe no robot."""
    files = {}
    for name in paths:
        path = folder / name if (folder / name).is_file() else folder / Path(name).name
        if path.is_file() and path.suffix == ".yaml":
            try:
                files[name] = yaml.safe_load(path.read_bytes())
            except yaml.YAMLError as error:
                raise DamagedError(f"{path} is damaged ({first_line(error)}).") from None
        elif path.is_file():
            files[name] = checkpoints.read_json(path)
    return files


def needed(files: Files, name: str) -> Any:
    if not files.get(name):
        raise InputError(f"The checkpoint has no {name}. Give a whole one.")
    return files[name]
