"""What every trainer does: start a run of Etude's, play episodes, and save the agent."""

import contextlib
import functools
import io
import itertools
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from etude import launch
from etude.core.console import say
from etude.core.devices import Runtime
from etude.core.disk import write_bytes
from etude.core.errors import InputError
from etude.envs.base import EpisodeSeeds
from etude.envs.factory import EnvConfig, EnvFactory
from etude.envs.render import write_gif
from etude.policies.control import ControlPolicy
from etude.sources.acting import Acting
from etude.sources.play import play
from etude.zero import envs
from etude.zero.config import AlgoConfig, TrainConfig, require_runnable
from etude.zero.spellings import also_named

_LONGEST_EPISODE = 10_000


def draw_seed() -> int:
    """zeroRL has no seed of its own, so `torch.manual_seed` is what makes a script repeat."""
    return int(torch.randint(2**62, ()))


class Trainer(ABC):
    """
    Attributes:
        episode_rewards: The return of each training episode that has ended.
        out: The folder of the latest run.
    """

    agent: nn.Module
    samples_in_tests = True

    def __init__(
        self, env: Any, config: TrainConfig, algo_config: AlgoConfig | None, render_mode: str | None
    ) -> None:
        if not isinstance(config, TrainConfig):
            raise InputError(f"config is {config!r}. Pass a TrainConfig, and then an AlgoConfig.")
        self.config = config
        self.algo_config = AlgoConfig() if algo_config is None else algo_config
        self.env: Any = envs.get_env(env, config.num_envs, render_mode)
        self.num_envs = self.env.num_envs
        self.episode_rewards: list[float] = []
        self.out: Path | None = None

    @abstractmethod
    def _run(self, settings: dict[str, Any]) -> None:
        """Call `_launch`, with these settings and more."""

    @abstractmethod
    def _policy(self) -> ControlPolicy:
        """Return the agent as it acts on raw observations."""

    def _launch(self, recipe: str, settings: dict[str, Any], **parts: Any) -> None:
        launch.train(recipe, settings, env=envs.lend(self.env, self.episode_rewards), **parts)

    @also_named(model_save="save_model")
    def train(
        self, *, save_model: bool = False, use_wandb: bool = False, use_tb: bool = False
    ) -> None:
        """Start a new run from the agent's present weights."""
        config = self.config
        require_runnable(config)
        if config.num_envs != self.num_envs:
            raise InputError(
                f"config.num_envs is {config.num_envs}, and the trainer has {self.num_envs} "
                "environments. Set it before building them, and pass it to get_env()."
            )
        trackers = {"tensorboard": use_tb, "wandb": use_wandb}
        self.out = self._new_folder()
        settings = {
            "seed": draw_seed(),
            "out": str(self.out),
            "device": str(config.device),
            "env.num_envs": self.num_envs,
            "train.profile": bool(config.profile),
            "eval.episodes": 0,
            "log.to": [name for name, wanted in trackers.items() if wanted],
            "log.project": config.project_name,
        }
        try:
            with torch.autograd.set_detect_anomaly(config.debug or torch.is_anomaly_enabled()):
                self._run(settings)
        finally:
            with contextlib.suppress(OSError):  # it is empty only after bad input
                self.out.rmdir()
        if save_model:
            self.save_model()
        if envs.is_plain(self.env):  # any other is all that test() has to play in
            self.env.close()

    def _new_folder(self) -> Path:
        base = Path(self.config.model_save_path).expanduser() / self.config.model_name
        folders = (Path(f"{base}-{number}") for number in itertools.count(1))
        try:
            base.parent.mkdir(parents=True, exist_ok=True)
            while True:
                with contextlib.suppress(FileExistsError):
                    (folder := next(folders)).mkdir()
                    return folder
        except OSError as error:
            raise InputError(
                f"Can't write to {base.parent}: {error.strerror}. Choose another model_save_path."
            ) from None

    def test(self, iterations: int = 1, gif_path: str | None = None) -> list[float]:
        """Play episodes, draw each as `NAME_i.gif`, and return their returns."""
        plain = envs.is_plain(self.env)
        given = functools.partial(envs.another, self.env.env_fns[0]) if plain else None
        factory = EnvFactory(EnvConfig(id="The environment"), given or envs.lend(self.env, []))
        draws = plain and type(self.env.envs[0].unwrapped).render is not gym.Env.render
        acting = Acting(self._policy(), Runtime(torch.device(self.config.device)))
        returns = []
        for index in range(iterations):
            seeds = EpisodeSeeds(draw_seed(), "test")
            key = seeds.base if self.samples_in_tests else None
            with contextlib.closing(factory.vector(1, seeds)) as vector, evaluating(self.agent):
                scores = play(vector, acting, 1, max_steps=_LONGEST_EPISODE, key=key)
            returns += scores.rewards
            path = Path(f"{gif_path or self.config.project_name}_{index}.gif")
            reason: str | None = "it takes single environments that have a render() method."
            if draws:
                path.parent.mkdir(parents=True, exist_ok=True)
                reason = write_gif(factory, seeds(0, 0), np.array(scores.first_actions), path)
            drawn = f"No {path}: {reason}" if reason else f"Wrote {path}."
            say(f"Episode {index + 1}: reward {returns[-1]:.4g}. {drawn}")
        return returns

    def save_model(self) -> None:
        """Write the agent's state dict to `config.model_path`."""
        path = Path(self.config.model_path).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(self.agent.state_dict(), file := io.BytesIO())  # it words a full disk obscurely
        write_bytes(path, file.getvalue())


@contextlib.contextmanager
def evaluating(agent: nn.Module) -> Any:
    modes = {module: module.training for module in agent.modules()}
    agent.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
