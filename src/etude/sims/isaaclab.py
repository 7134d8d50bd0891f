"""Isaac Lab 2.3: its registered tasks, or an environment that the user has built."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .base import Facts, Package, SimError, cameras_of, to_numpy
from .batched import Batched
from .engines import GlobalRandom, bounds, one_task, replaced

_DRAWN = re.compile("Blueprint|Camera|Depth|RGB|Vision|Visuomotor")
_RESET_ALL = re.compile("Isaac-(AutoMate|Factory|Forge)-")
_HAND = ("eef_pos", "eef_quat", "gripper_pos")
_FRANKA_BY_HAND = "Isaac-Stack-Cube-Franka-IK-Rel"


def _is_a(value: Any, package: str, *names: str) -> bool:
    return any(
        cls.__name__ in names and cls.__module__.partition(".")[0] == package
        for cls in type(value).__mro__
    )


def is_isaac_lab(env: Any) -> bool:
    """Whether `env` is an environment of Isaac Lab, or wraps one. Nothing is imported."""
    return _is_a(getattr(env, "unwrapped", env), "isaaclab", "ManagerBasedRLEnv", "DirectRLEnv")


def _terms(group: Any, name: str = "policy") -> dict[str, Any]:
    if isinstance(group, (tuple, list)):
        group = dict(enumerate(group))
    if not isinstance(group, Mapping):
        return {name: group}
    return {k: v for key, part in group.items() for k, v in _terms(part, str(key)).items()}


def _is_camera(config: Any) -> bool:
    return "rgb" in getattr(config, "data_types", ())


def _rotation_vectors(wxyz: np.ndarray) -> np.ndarray:
    """Angles run to 2π, as in LIBERO, so that a hand which points down has no jump."""
    angles = 2 * np.arccos(wxyz[:, :1].clip(-1, 1))
    return wxyz[:, 1:] * angles / np.linalg.norm(wxyz[:, 1:], axis=1, keepdims=True).clip(1e-8)


class IsaacLab(Batched):
    """Success is the termination term `success`, or else `extras["success"]`.

    Args:
        cameras: Sensors of the scene; null takes them all if the task's policy sees images.
            With any, the state of a task that observes its hand is only that: the position, the
            rotation vector and the fingers. Otherwise it is the group `policy`, without images.
        size: null keeps each camera's own.
        instruction: null is the task's id.
        seed_each: false resets slots in one call, which is faster, but then a start depends on
            the slot and groups share none.
    """

    name, alone = "isaaclab", True
    package = Package(
        "isaaclab",
        by_hand="On a machine with an NVIDIA RTX GPU, install Isaac Sim 5.1 and accept its "
        "licence, and run `git clone --branch v2.3.0 https://github.com/isaac-sim/IsaacLab && "
        "IsaacLab/isaaclab.sh --install none`.",
    )

    def __init__(
        self,
        task: str,
        count: int,
        cameras: Sequence[str] | None = None,
        size: int | None = None,
        instruction: str | None = None,
        seed_each: bool = True,
        device: str = "cuda:0",
    ) -> None:
        if size is not None:
            cameras_of((), (), size)
        if _RESET_ALL.match(task):
            raise SimError(f"{task} can only reset all its environments at once. Choose another.")
        drawn = bool(cameras or _DRAWN.search(task))
        # The rest of Isaac Lab can be imported only once the application runs.
        launcher = self.need("isaaclab.app").AppLauncher
        self._launcher = launcher(headless=True, enable_cameras=drawn, device=device)
        parse, gym = self.need("isaaclab_tasks.utils").parse_env_cfg, self.need("gymnasium")
        ids = [name for name, spec in gym.registry.items() if "env_cfg_entry_point" in spec.kwargs]
        task = one_task(task, ids)
        config = parse(task, device=device, num_envs=count)
        config.seed = 0
        for part in (*vars(config).values(), *vars(config.scene).values()):
            if size and _is_camera(part):
                part.height = part.width = size
        env = gym.make(task, cfg=config)
        self._adopt(env, task, cameras, instruction, seed_each, owned=True)

    @classmethod
    def around(
        cls,
        env: Any,
        cameras: Sequence[str] | None = None,
        instruction: str | None = None,
        seed_each: bool = True,
    ) -> IsaacLab:
        """Adapt an environment that stays its builder's. It renders as they have set it to.

        Its wrappers see every step, and see the reset of any slot as a call of `reset`.
        """
        if env is not getattr(env, "unwrapped", env) and not _is_a(env, "gymnasium", "Wrapper"):
            raise SimError(f"{type(env).__name__} is for another library. Pass env.unwrapped.")
        self = cls.__new__(cls)
        task = getattr(getattr(env, "spec", None), "id", None)
        task = task or type(getattr(env, "unwrapped", env)).__name__
        self._adopt(env, task, cameras, instruction, seed_each, owned=False)
        return self

    def _adopt(
        self,
        env: Any,
        task: str,
        cameras: Sequence[str] | None,
        instruction: str | None,
        seed_each: bool,
        owned: bool,
    ) -> None:
        if not is_isaac_lab(env):
            raise SimError(f"{task} is neither a ManagerBasedRLEnv nor a DirectRLEnv. Give one.")
        if not hasattr(env.action_space, "low"):
            raise SimError(f"{task} has the actions {env.action_space}. Give it a Box.")
        self.env, self._core, self._owned, self._seed_each = env, env.unwrapped, owned, seed_each
        super().__init__(self._core.num_envs)
        self._torch, self._managed = self.need("torch"), hasattr(self._core, "termination_manager")
        self._instructions = [task if instruction is None else instruction] * self.count
        self._images: dict[str, Any] | None = None

        with GlobalRandom(self._torch):
            obs = env.reset()[0]
        terms = _terms(obs["policy"])
        sees = any(term.ndim == 4 for term in terms.values())
        sensors = {n: s.cfg for n, s in self._core.scene.sensors.items() if _is_camera(s.cfg)}
        asked = list(sensors) if cameras is None and sees else cameras or ()
        seen = {n: [sensors[n].height, sensors[n].width] for n in cameras_of(asked, sensors, 16)}
        # A policy that sees no images may still see features of them, which need every frame.
        self._defers = owned and sees
        self._by_hand = owned and bool(seen) and all(name in terms for name in _HAND)
        self._state = self._state_of(obs)
        if not (seen or self._state.shape[1]):
            raise SimError(f"{task} has no state and no colour camera. Choose another, or add one.")

        low, high = env.action_space.low[0], env.action_space.high[0]
        body = {
            "cameras": seen,
            "state_size": self._state.shape[1],
            "action_size": low.size,
            "fps": 1 / self._core.step_dt,
            **bounds(low, high),
        }
        # Direct tasks time out a step early.
        limit = int(self._core.max_episode_length) - (not self._managed)
        self.facts = Facts([task], [limit], body, lockstep=True)
        if self._by_hand and task.startswith(_FRANKA_BY_HAND):
            body["action_mode"] = "relative"
            body["action_names"] = ["dx", "dy", "dz", "drx", "dry", "drz", "grip"]
            self.facts.rise = ("table_cam", [0, 0, 0.1, 0, 0, 0, 1])
            self.facts.grip = ([0.0] * 6 + [1], [0.0] * 6 + [-1], 6)

    def _state_of(self, obs: Any) -> np.ndarray:
        terms = _terms(obs["policy"])
        if self._by_hand:
            place, turn, fingers = (to_numpy(terms[name]) for name in _HAND)
            parts = [place, _rotation_vectors(turn), fingers]
        else:
            parts = [to_numpy(t).reshape(self.count, -1) for t in terms.values() if t.ndim < 4]
        return np.concatenate([np.zeros((self.count, 0), np.float32), *parts], axis=1)

    @contextlib.contextmanager
    def _histories_kept(self, ids: Any) -> Iterator[None]:
        """A reset adds an observation to the history of every slot, and not only of `ids`."""
        groups = (
            self._core.observation_manager._group_obs_term_history_buffer if self._managed else {}
        )
        rings = [ring for group in groups.values() for ring in group.values()]
        before = [(r._pointer, r._buffer.clone(), r._num_pushes.clone()) for r in rings]
        yield
        for ring, (pointer, frames, pushes) in zip(rings, before):
            frames[:, ids], pushes[ids] = ring._buffer[:, ids], ring._num_pushes[ids]
            ring._pointer, ring._buffer, ring._num_pushes = pointer, frames, pushes

    def begin(self, rows: np.ndarray, seeds: np.ndarray, tasks: np.ndarray) -> None:
        core, reset = self._core, self._core._reset_idx
        ids = self._torch.as_tensor(rows, dtype=self._torch.int64, device=core.device)

        def only_these(_: Any) -> None:
            for part, seed in zip(ids.split(1) if self._seed_each else [ids], seeds.tolist()):
                chance.seed(seed)
                reset(part)
            core.episode_length_buf[ids] = 0  # some tasks start the clock at random

        # Neither direct environments nor wrappers can be asked to reset only some slots.
        # It must be free to render, which is how it waits for textures.
        chance = GlobalRandom(self._torch)
        with chance, self._histories_kept(ids), replaced(core, "_reset_idx", only_these):
            obs = self.env.reset()[0]
        self._state[rows], self._images = self._state_of(obs)[rows], None

    def advance(self, actions: np.ndarray) -> Sequence[Any]:
        core = self._core
        action = self._torch.as_tensor(actions, device=core.device)
        undrawn = replaced(core.sim, "render") if self._defers else contextlib.nullcontext()
        with replaced(core, "_reset_idx"), undrawn:
            stepped = self.env.step(action.reshape(self.env.action_space.shape))
        obs, reward, terminated, truncated, extras = stepped
        self._state, self._images = self._state_of(obs), None
        # The time limit is ignored and not changed, since curricula and observations read it.
        in_time = core.episode_length_buf < self.facts.limits[0]
        if self._managed and "success" in core.termination_manager.active_terms:
            # Some versions leave a term set until the next episode's end.
            success = core.termination_manager.get_term("success") & (terminated | truncated)
        elif np.shape(extras.get("success")) == (self.count,):
            success = extras["success"]
        else:
            success = np.full(self.count, np.nan)
        return reward, terminated, truncated & in_time, success

    def look(self) -> dict[str, Any]:
        if self._images is None:
            sensors = {name: self._core.scene.sensors[name] for name in self.facts.body["cameras"]}
            if self._defers and sensors:
                # The renderer blends frames, so one alone would show traces of the last.
                for _ in range(max(2, getattr(self._core.cfg, "num_rerenders_on_reset", 0))):
                    self._core.sim.render()
                for sensor in sensors.values():
                    sensor.reset()  # or it would give the frame that the step has read
            self._images = {name: s.data.output["rgb"][..., :3] for name, s in sensors.items()}
        return {"images": self._images, "state": self._state, "instruction": self._instructions}

    def close(self) -> None:
        if self._owned:
            self.env.close()
