"""The two mutable configs of a zeroRL script."""

import math
import numbers
import sys
from dataclasses import dataclass
from typing import Any

import torch

from etude.core.devices import choose_device
from etude.core.errors import InputError
from etude.zero.spellings import also_named


def _require_count(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Integral) or value < 1:
        raise InputError(f"{name}={value!r} is not valid. It should be a whole number from 1.")


@dataclass(init=False)
class TrainConfig:
    """What to run and where to keep it. `num_update` and `model_path` follow the rest until set."""

    model_name: str
    project_name: str
    model_save_path: str
    total_timesteps: int
    rollout_steps: int
    num_envs: int
    normalize: bool
    profile: bool
    debug: bool
    device: torch.device

    @also_named(timestamp="total_timesteps")
    def __init__(
        self,
        model_name: str,
        project_name: str,
        model_save_path: str = ".checkpoints",
        total_timesteps: int = 1_000_000,
        rollout_steps: int = 2048,
        num_envs: int = 1,
        normalize: bool = False,
        profile: bool = False,
        debug: bool = False,
        device: torch.device | str | None = None,
        num_update: int | None = None,
        model_path: str | None = None,
    ) -> None:
        self.model_name, self.project_name = model_name, project_name
        self.model_save_path, self.total_timesteps = model_save_path, total_timesteps
        self.rollout_steps, self.num_envs = rollout_steps, num_envs
        self.normalize, self.profile, self.debug = normalize, profile, debug
        # zeroRL keeps to a Mac's CPU.
        self.device = choose_device(str(device or "auto"), small=sys.platform == "darwin")
        self._num_update, self._model_path = num_update, model_path
        require_runnable(self)

    @property
    def timestamp(self) -> int:
        return self.total_timesteps

    @timestamp.setter
    def timestamp(self, steps: int) -> None:
        self.total_timesteps = steps

    @property
    def num_update(self) -> int:
        if self._num_update is not None:
            return self._num_update
        return int(self.total_timesteps // (self.rollout_steps * self.num_envs))

    @num_update.setter
    def num_update(self, count: int) -> None:
        self._num_update = count

    @property
    def model_path(self) -> str:
        return self._model_path or f"{self.model_save_path}/{self.model_name}.pt"

    @model_path.setter
    def model_path(self, path: str) -> None:
        self._model_path = path


def require_runnable(config: TrainConfig) -> None:
    _require_count("rollout_steps", config.rollout_steps)
    _require_count("num_envs", config.num_envs)
    if config.num_update < 1:
        raise InputError(
            f"num_update is {config.num_update}, with total_timesteps={config.total_timesteps} and "
            f"{config.rollout_steps} × {config.num_envs} steps in each rollout. Raise "
            "total_timesteps, or lower rollout_steps."
        )


@dataclass(init=False)
class AlgoConfig:
    """Hyperparameters, which are read anew for each update. Any other keyword is kept too."""

    lr: float = 3e-4
    gamma: float = 0.99
    batch_size: int = 64
    gae_lambda: float = 0.95
    clip_eps: float = 0.2
    ent_coef: float = 0.01
    value_coef: float = 0.5
    epochs: int = 10
    tau: float = 0.005

    def __init__(self, **values: Any) -> None:
        vars(self).update({name: getattr(self, name) for name in self.__dataclass_fields__})
        vars(self).update(values)

    def to_dict(self) -> dict[str, Any]:
        return vars(self)


def require_sound(config: AlgoConfig) -> None:
    """Check the values as they are now, since a script may assign to them at any time."""
    _require_count("batch_size", config.batch_size)
    _require_count("epochs", config.epochs)
    limits = {"lr": math.inf, "clip_eps": math.inf, "gamma": 1, "gae_lambda": 1, "tau": 1}
    for name, most in limits.items():
        if not 0 <= (value := getattr(config, name)) <= most:
            wanted = "0 or more" if most > 1 else "from 0 to 1"
            raise InputError(f"{name}={value!r} is not valid. It should be {wanted}.")
