"""Any Gymnasium environment with a Box of actions, under the observation contract."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from etude.core.embodiment import Embodiment, Observation, pack_texts
from etude.core.errors import InputError
from etude.envs.base import success_of
from etude.envs.embodied.scenes import Scenes, Stepped
from etude.envs.stepper import require_reset_result, require_step_result, reward_number

_PARTS = {"images", "state", "instruction"}
_DESCRIBED = ("state_names", "action_names", "action_units", "action_mode")


def _is_picture(space: Any) -> bool:
    is_box = isinstance(space, spaces.Box)
    return is_box and space.dtype == np.uint8 and len(space.shape) == 3 and space.shape[2] == 3


def _is_vector(space: Any) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 1


def _in_parts(space: Any, obs: Any) -> Any:
    """Take a lone Box for the one camera or for the state."""
    if isinstance(space, spaces.Dict):
        return obs
    return {"images": {"image": obs}} if _is_picture(space) else {"state": obs}


def _describe(env: gym.Env, name: str) -> Embodiment:
    whole, action = env.observation_space, env.action_space
    parts = dict(_in_parts(whole, whole))
    cameras, state = parts.get("images", {}), parts.get("state")
    if not (
        parts.keys() <= _PARTS
        and isinstance(cameras, dict | spaces.Dict)
        and all(map(_is_picture, dict(cameras).values()))
        and (_is_vector(state) or (state is None and len(cameras)))
        and isinstance(parts.get("instruction"), spaces.Text | None)
    ):
        raise InputError(
            f"{name} has the observation space {whole}. An embodied policy needs a Dict with "
            "'images' (a Dict of uint8 Boxes [H, W, 3]), 'state' (a flat Box), or both, and "
            "perhaps 'instruction' (Text). Use a gymnasium.ObservationWrapper."
        )
    if not (isinstance(action, spaces.Box) and _is_vector(action)):
        raise InputError(
            f"{name} has the action space {action}. An embodied policy needs a flat Box."
        )
    stated: dict[str, Any] = {key: env.metadata.get(key) for key in _DESCRIBED}
    if stated["action_mode"] not in (None, "absolute", "relative"):
        raise InputError(f"{name}: metadata['action_mode'] must be 'absolute' or 'relative'.")
    size, states = action.shape[0], state.shape[0] if state else 0
    for key, length in (("state_names", states), ("action_names", size), ("action_units", size)):
        if stated[key] is not None:
            if isinstance(stated[key], str) or len(stated[key]) != length:
                raise InputError(f"{name}: metadata['{key}'] must list {length} texts.")
            stated[key] = list(map(str, stated[key]))
    boxes: dict[str, Any] = dict(cameras)
    bounded = np.abs([action.low, action.high]).max() < 1e6  # huge ones say "unbounded"
    return Embodiment(
        cameras={camera: list(boxes[camera].shape[:2]) for camera in sorted(boxes)},
        state_size=states,
        action_size=size,
        fps=env.metadata.get("render_fps"),
        action_low=action.low.tolist() if bounded else None,
        action_high=action.high.tolist() if bounded else None,
        **stated,
    )


class GymScenes(Scenes):
    """The environment may also have `tasks`, a list of names, and `expert()`, its next action."""

    limit = 10_000

    def __init__(self, make: Callable[[], Any], name: str, count: int) -> None:
        super().__init__(count)
        self.name, self.envs = name, [make() for _ in range(count)]
        first = self.envs[0]
        if not isinstance(first, gym.Env) or len({id(e.unwrapped) for e in self.envs}) < count:
            raise InputError(
                f"Episodes of an embodied policy start one by one, so {name} must give a new "
                "single gymnasium.Env each time, and no VectorEnv."
            )
        self.embodiment = _describe(first, name)
        self._has_tasks = first.has_wrapper_attr("tasks")
        self.tasks = list(map(str, first.get_wrapper_attr("tasks"))) if self._has_tasks else [name]
        if not self.tasks:
            raise InputError(f"{name} has an empty list of tasks. Name one, or remove it.")
        self.has_expert = first.has_wrapper_attr("expert")
        self.rise, self.grip = first.metadata.get("rise"), first.metadata.get("grip")
        self._obs: list[Any] = [None] * count

    def reset(self, rows: np.ndarray, seeds: np.ndarray, tasks: np.ndarray) -> None:
        for row, seed, task in zip(rows, seeds.tolist(), tasks, strict=True):
            options = {"options": {"task": self.tasks[task]}} if self._has_tasks else {}
            self._obs[row] = require_reset_result(self.envs[row].reset(seed=seed, **options))[0]

    def step(self, rows: np.ndarray, actions: np.ndarray) -> Stepped:
        results = []
        for row, action in zip(rows, actions, strict=True):
            env = self.envs[row]
            result = require_step_result(env.step(action.astype(env.action_space.dtype)))
            self._obs[row], reward, terminated, truncated, info = result
            won = float(success_of(info).get("success", np.nan))
            results.append((reward_number(reward), bool(terminated), bool(truncated), won))
        return tuple(map(np.array, zip(*results, strict=True)))  # type: ignore[return-value]

    def advise(self, rows: np.ndarray) -> np.ndarray:
        actions = [self.envs[row].get_wrapper_attr("expert")() for row in rows]
        return self._stacked("expert()", actions, (self.embodiment.action_size,), np.float32)

    def _stacked(self, what: str, values: list[Any], shape: tuple[int, ...], dtype: Any) -> Any:
        for value in values:
            if value is None or np.shape(value) != shape:
                found = "is missing" if value is None else f"has shape {np.shape(value)}"
                raise InputError(
                    f"{what} of {self.name} {found}, but its space says {shape}. Make them agree."
                )
            if dtype is np.uint8 and np.asarray(value).dtype.kind == "f":
                raise InputError(f"{what} of {self.name} holds floats. Give uint8, from 0 to 255.")
        return np.array(values, dtype)

    def observe(self, rows: np.ndarray) -> Observation:
        seen = [_in_parts(self.envs[0].observation_space, self._obs[row]) for row in rows]
        images = {
            camera: self._stacked(
                f"obs['images']['{camera}']",
                [obs.get("images", {}).get(camera) for obs in seen],
                (*size, 3),
                np.uint8,
            )
            for camera, size in self.embodiment.cameras.items()
        }
        states = [obs.get("state") if self.embodiment.state_size else () for obs in seen]
        state = self._stacked("obs['state']", states, (self.embodiment.state_size,), np.float32)
        texts = pack_texts(str(obs.get("instruction", "")) for obs in seen)
        return {"images": images, "state": state, "instruction": texts}

    def draw(self, rows: np.ndarray) -> np.ndarray:
        if self.envs[0].render_mode == "rgb_array":
            return np.stack([self.envs[row].render() for row in rows])
        if not self.embodiment.cameras:
            raise InputError("the environment does not draw. Give it the render_mode 'rgb_array'.")
        return next(iter(self.observe(rows)["images"].values()))

    def close(self) -> None:
        for env in self.envs:
            env.close()
