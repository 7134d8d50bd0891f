"""One of Etude's embodied environments as a plain Gymnasium one, for the user's own loops."""

import string
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from etude.core.embodiment import Observation, single_observation
from etude.core.errors import InputError, suggest
from etude.envs.embodied.factory import SceneConfig, SceneFactory

_ROW = np.zeros(1, np.int64)


class SingleScene(gym.Env):
    def __init__(self, factory: SceneFactory) -> None:
        self._served, self.tasks = factory.scenes(1), factory.world.tasks
        body, self.render_mode = factory.world.embodiment, "rgb_array"
        stated = ("state_names", "action_names", "action_units", "action_mode")
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": body.fps}
        self.metadata |= {key: getattr(body, key) for key in stated}
        cameras = {n: spaces.Box(0, 255, (*size, 3), np.uint8) for n, size in body.cameras.items()}
        self.observation_space = spaces.Dict(
            images=spaces.Dict(dict(cameras)),
            state=spaces.Box(-np.inf, np.inf, (body.state_size,)),
            instruction=spaces.Text(4096, min_length=0, charset=string.printable),
        )
        low, high = body.action_low or -np.inf, body.action_high or np.inf
        self.action_space = spaces.Box(np.float32(low), np.float32(high), (body.action_size,))  # type: ignore[arg-type]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict]:
        super().reset(seed=seed)
        start, task = self.np_random.integers([2**31, len(self.tasks)])
        if (name := (options or {}).get("task", self.tasks[task])) not in self.tasks:
            raise InputError(f"There is no task '{name}'. {suggest(str(name), self.tasks)}")
        report = self._served.start(_ROW, _ROW + start, _ROW + self.tasks.index(name))
        return single_observation(report["obs"], 0), {}

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        report = self._served.run(_ROW, np.asarray(action, np.float32)[None, None])
        ends = bool(report["terminated"][0]), bool(report["truncated"][0])
        info = {"success": bool(report["success"][0] > 0)}
        return single_observation(report["obs"], 0), float(report["rewards"][0, 0]), *ends, info

    def expert(self) -> np.ndarray:
        scenes = self._served.scenes
        return scenes.embodiment.clip(scenes.advise(_ROW))[0]

    def render(self) -> Any:
        return self._served.scenes.draw(_ROW)[0]

    def close(self) -> None:
        self._served.close()


def make_env(env_id: str, *, max_episode_steps: int | None = None, **kwargs: Any) -> gym.Env:
    """Return `tabletop` or `metaworld/TASK` under the observation contract."""
    config = SceneConfig(id=env_id, max_episode_steps=max_episode_steps, kwargs=kwargs)
    return SingleScene(SceneFactory(config))
