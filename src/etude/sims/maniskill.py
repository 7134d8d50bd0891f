"""ManiSkill, with a scene for each slot on the CPU, or one for them all on a GPU."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np

from .base import Facts, Package, SimError, Simulator, cameras_of, known, tasks_of, to_numpy
from .batched import Batched
from .copies import Copies, Scene
from .engines import bounds
from .graphics import use_vulkan, vulkan_hint

_SEEDS, _NO_LIMIT = 2**32, 1000
_JOINTS = [f"panda_joint{number}" for number in range(1, 8)]
_PANDA_ARM = {  # the names of its actions, and some that raise the hand
    "pd_joint_delta_pos": (_JOINTS, [0, -0.5, 0, 0, 0, 0, 0]),
    "pd_joint_pos": (_JOINTS, [0, 0.2, 0, -1.96, 0, 2.36, 0.79]),
    "pd_ee_delta_pos": (["dx", "dy", "dz"], [0, 0, 0.5]),
    "pd_ee_delta_pose": (["dx", "dy", "dz", "drx", "dry", "drz"], [0, 0, 0.5, 0, 0, 0]),
}
_REPAINTED = ("PushT-v1",)  # these change their looks while they are built, so they need Vulkan
_PAINTERS = (
    "sapien.render",
    "sapien.pysapien.render",
    "sapien.wrapper.urdf_loader",
    "mani_skill.utils.building._mjcf_loader",
)


class _Unpainted:
    """Takes the place of a material or a texture, whose making needs Vulkan."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __getattr__(self, name: str) -> Any:
        return _Unpainted


@contextlib.contextmanager
def _unpainted() -> Iterator[None]:
    """Tasks make their materials even when they are told that nothing will be drawn."""
    with contextlib.ExitStack() as stack:
        for module in filter(None, map(sys.modules.get, _PAINTERS)):
            for name in ("RenderMaterial", "RenderTexture2D"):
                stack.enter_context(mock.patch.object(module, name, _Unpainted))
        yield


def _refuse_download(question: str) -> None:
    """It would wait for an answer. Its questions begin `Environment ID` or `Robot ID`."""
    name = question.split()[1]
    command = shlex.join([sys.executable, "-m", "mani_skill.utils.download_asset", name])
    raise SimError(f"ManiSkill lacks the assets of {name}. Run `{command}`.")


def _register(module: str) -> None:
    """Import a module of the user's, which is found from the working directory."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise SimError(
            f"env.id names the module {module}, and {sys.executable} lacks '{error.name}'. Run "
            "from the folder that holds it, or install it there."
        ) from None


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


@dataclass(frozen=True)
class _Changes:
    """How states, actions and rewards differ from the task's own, as `ManiSkill` describes it."""

    joints_only: bool
    opens_above: float | None
    pay: Mapping[str, float] | None
    pay_change: bool

    def __post_init__(self) -> None:
        if not (self.opens_above is None or _is_number(self.opens_above)):
            raise SimError(f"env.kwargs.opens_above={self.opens_above} is no number. Give one.")
        pay = {} if self.pay is None else self.pay
        if not (isinstance(pay, dict) and all(map(_is_number, pay.values()))):
            raise SimError(f"env.kwargs.pay={pay} names no amounts. Give {{success: 1}} or such.")

    def actions(self, actions: np.ndarray) -> np.ndarray:
        if self.opens_above is not None:
            actions[:, -1] = np.where(actions[:, -1] > self.opens_above, 1, -1)
        return actions

    def reward(self, own: np.ndarray, info: Mapping[str, Any]) -> np.ndarray:
        if self.pay is None:
            return own
        total = np.zeros(len(own))
        for condition, amount in self.pay.items():
            names = [known("env.kwargs.pay", name, info) for name in condition.split("_and_")]
            total += amount * np.prod([to_numpy(info[name]) for name in names], 0)
        return total


class _World:
    """An environment of ManiSkill's, without its time limit, that draws only when it is asked."""

    def __init__(self, spec: Any, cameras: Sequence[str], changes: _Changes, settings: Any) -> None:
        self.task, self._drawing = spec.uid, settings["render_backend"] != "none"
        downloads = ManiSkill.need("mani_skill.utils.download_asset")
        try:
            with mock.patch.object(downloads, "prompt_yes_no", _refuse_download), self._building():
                env = self.env = spec.make(**settings)
        except (AssertionError, RuntimeError, TypeError) as error:
            if re.search(r"__init__\(\) (got an unexpected|missing)", str(error)):
                raise SimError(f"env.kwargs.options do not fit {self.task}: {error}.") from None
            if "supported modes" in str(error):
                raise SimError(f"env.kwargs.control_mode: {error}") from None
            if "download_asset" in str(error):
                raise SimError(f"{self.task}, under {sys.executable}: {error}") from None
            if re.search("(rendering|physical) device|vk::", str(error)):
                raise SimError(f"ManiSkill can't draw ({error}). {vulkan_hint()}") from None
            raise
        if env.agent is None:
            raise SimError(f"{self.task} has no robot. Set env.kwargs.robot.")
        self._draw, env._get_obs_sensor_data = env._get_obs_sensor_data, lambda *_: {}
        env.get_sensor_params = dict
        self.cameras = sorted(known("env.kwargs.cameras", name, env._sensors) for name in cameras)
        self._flatten = ManiSkill.need("mani_skill.utils.common").flatten_state_dict
        space = env.single_action_space
        self._robots = dict(getattr(space, "spaces", {}))
        self.boxes = list(self._robots.values()) or [space]
        self._changes, self.paid = changes, np.zeros(env.num_envs)
        self._keep(env.get_obs())

    def _building(self) -> Any:
        return contextlib.nullcontext() if self._drawing else _unpainted()

    def _keep(self, obs: Any) -> None:
        if self._changes.joints_only:
            obs = self.env.agent.robot.get_qpos().clone()
        elif isinstance(obs, dict):
            obs = self._flatten({key: obs[key] for key in ("agent", "extra")}, use_torch=True)
        self.state = obs
        self._images: dict[str, Any] = {}

    def forget_contacts(self) -> None:
        """Move all bodies to a new PhysX scene, which costs far less than building them again.

        A used one reports the last episode's grasp, and solves contacts in an order that it keeps.
        """
        if self._drawing:
            return
        sapien, scene = ManiSkill.need("sapien"), self.env.scene
        self.env._set_scene_config()  # it is global, and may be another task's
        physics = sapien.physx.PhysxCpuSystem()
        physics.timestep = scene.px.timestep
        (used,), fresh = scene.sub_scenes, sapien.Scene([physics])
        entities = list(used.entities)
        for entity in reversed(entities):
            used.remove_entity(entity)
        for entity in entities:
            fresh.add_entity(entity)
        scene.sub_scenes[0], scene.px = fresh, physics

    def reset(self, rows: Any, **arguments: Any) -> None:
        self.paid[rows] = 0
        with self._building():  # some tasks build new objects for every episode
            self._keep(self.env.reset(**arguments)[0])

    def step(self, actions: Any, ends: bool) -> list[np.ndarray]:
        actions = self._changes.actions(actions)
        if self._robots:
            cuts = np.cumsum([box.shape[0] for box in self.boxes])[:-1]
            actions = dict(zip(self._robots, np.split(actions, cuts, 1)))
        obs, reward, terminated, truncated, info = self.env.step(actions)
        self._keep(obs)
        won = info.get("success", np.full(len(reward), np.nan))
        columns = [to_numpy(column) for column in (reward, terminated, truncated, won)]
        reward = self._changes.reward(columns[0], info)
        if self._changes.pay_change:
            reward, self.paid = reward - self.paid, reward.copy()
        return [reward, columns[1] & ends, *columns[2:]]

    def images(self) -> dict[str, Any]:
        if self.cameras and not self._images:
            self._images = self._draw()
        return {name: self._images[name]["rgb"] for name in self.cameras}

    def instructions(self) -> list[str]:
        if hasattr(self.env, "get_language_instruction"):
            return list(self.env.get_language_instruction())
        words = re.sub("(?<=[a-z0-9])(?=[A-Z])|-", " ", re.sub(r"^MS-|-v\d+$", "", self.task))
        return [words.lower()] * self.env.num_envs

    def body(self) -> dict[str, Any]:
        low, high = (np.concatenate([getattr(b, x) for b in self.boxes]) for x in ("low", "high"))
        configs = {name: self.env._sensors[name].config for name in self.cameras}
        body = {
            "cameras": {name: [config.height, config.width] for name, config in configs.items()},
            "state_size": self.state.shape[1],
            "action_size": len(low),
            "fps": self.env.control_freq,
        }
        body.update(bounds(low, high))
        if "_pos" in (mode := str(self.env.control_mode)):
            body["action_mode"] = "relative" if "delta" in mode else "absolute"
        return body

    def advice(self) -> np.ndarray:
        env = self.env
        move, grip = _EXPERTS[self.task](env, to_numpy(env.agent.tcp.pose.p))
        actions = np.zeros((len(move), self.boxes[0].shape[0]), np.float32)
        actions[:, :3], actions[:, -1] = np.clip(10 * move, -1, 1), grip  # 1 is a tenth of a metre
        return actions


def _length(vectors: np.ndarray) -> np.ndarray:
    return np.linalg.norm(vectors, axis=1, keepdims=True)


def _from_above(gap: np.ndarray) -> np.ndarray:
    return gap + np.minimum(_length(gap[:, :2]), 0.06) * [0, 0, 1]


def _push(env: Any, hand: np.ndarray) -> tuple[np.ndarray, Any]:
    cube = to_numpy(env.obj.pose.p)
    ahead = (to_numpy(env.goal_region.pose.p) - cube) * [1, 1, 0]
    ahead /= np.maximum(_length(ahead), 1e-6)
    gap = cube - 0.045 * ahead - hand
    return np.where(_length(gap) < 0.025, gap + 0.06 * ahead, _from_above(gap)), -1


def _pick(env: Any, hand: np.ndarray) -> tuple[np.ndarray, Any]:
    cube, held = to_numpy(env.cube.pose.p), to_numpy(env.agent.is_grasping(env.cube))
    move = np.where(held[:, None], to_numpy(env.goal_site.pose.p) - cube, _from_above(cube - hand))
    return move, np.where(held | (_length(cube - hand)[:, 0] < 0.012), -1, 1)


_EXPERTS = {"PushCube-v1": _push, "PickCube-v1": _pick}


class _Scene(Scene):
    def __init__(self, world: _World, ends: bool) -> None:
        self.world, self._ends = world, ends

    def reset(self, seed: int) -> None:
        self.world.forget_contacts()
        self.world.reset(0, seed=seed % _SEEDS)

    def step(self, action: np.ndarray) -> Any:
        return [column[0] for column in self.world.step(action[None].copy(), self._ends)]

    def state(self) -> np.ndarray:
        return to_numpy(self.world.state)[0]

    def image(self, camera: str) -> np.ndarray:
        return to_numpy(self.world.images()[camera])[0]

    def instruction(self) -> str:
        return self.world.instructions()[0]

    def advice(self) -> np.ndarray:
        return self.world.advice()[0]

    def close(self) -> None:
        self.world.env.close()


class _OnCpu(Copies):
    def __init__(self, worlds: list[_World], make: Callable[[str], _World], ends: bool) -> None:
        super().__init__()
        self._make, self._ends = make, ends
        self._spare = [(world.task, _Scene(world, ends)) for world in worlds]

    def open(self, task: str) -> Scene:
        return _Scene(self._make(task), self._ends)


class _OnGpu(Batched):
    """ManiSkill draws all the starts of a reset from one seed, so here it draws them in turn."""

    def __init__(self, world: _World, ends: bool) -> None:
        super().__init__(world.env.num_envs)
        self._world, self._ends, self._torch = world, ends, ManiSkill.need("torch")

    def begin(self, rows: np.ndarray, seeds: np.ndarray, tasks: np.ndarray) -> None:
        env, torch = self._world.env, self._torch
        initialize, slots = env._initialize_episode, torch.arange(self.count, device=env.device)

        def in_turn(_: Any, options: dict[str, Any]) -> None:
            for row, seed in zip(rows.tolist(), (seeds % _SEEDS).tolist()):
                env.scene._reset_mask = slots == row
                env._episode_rng = env._batched_episode_rng.rngs[row] = np.random.RandomState(seed)
                torch.manual_seed(seed)
                initialize(slots[row : row + 1], options)

        with torch.random.fork_rng(), mock.patch.object(env, "_initialize_episode", in_turn):
            self._world.reset(rows, options={"env_idx": slots[rows.tolist()]})

    def advance(self, actions: np.ndarray) -> Sequence[Any]:
        return self._world.step(actions, self._ends)

    def look(self) -> dict[str, Any]:
        world = self._world
        return {"images": world.images(), "state": world.state, "instruction": world.instructions()}

    def advise(self, rows: np.ndarray) -> np.ndarray:
        return self._world.advice()[rows]

    def close(self) -> None:
        self._world.env.close()


class ManiSkill(Simulator):
    """What is left at None is the task's own choice.

    Args:
        task: Ids, after `MODULE:` if a module of the user's registers them.
        cameras: With any, the state lacks what has to be seen, such as where the object is.
        reward: Most tasks have `normalized_dense`, `dense` and `sparse`.
        ignore_terminations: Whether an episode goes on after it has succeeded or failed.
        backend: `cpu`, or `gpu`, which steps all slots at once and takes one task. There a slot
            keeps its objects' shapes, and any reset moves every slot's `*_target_*` controller to
            where its arm is.
        joints_only: Whether the state is only the positions of the robot's joints.
        opens_above: The last action becomes 1 above this, and else -1.
        pay: A reward in place of the task's: an amount for each entry of a step's `info`, or for
            the product of several, as in `success_and_is_grasped`.
        pay_change: Whether a step pays only what the reward has changed by, from 0 at the start.
        options: Further arguments of the task's class.
    """

    name = "maniskill"
    package = Package(
        "mani_skill", ["mani_skill==3.0.1", "sapien==3.0.3", "torch==2.13.0"], (10, 12)
    )

    def __init__(
        self,
        task: str,
        count: int,
        cameras: Sequence[str] = (),
        size: int | None = None,
        control_mode: str | None = None,
        robot: str | None = None,
        reward: str | None = None,
        ignore_terminations: bool = False,
        backend: str = "cpu",
        joints_only: bool = False,
        opens_above: float | None = None,
        pay: Mapping[str, float] | None = None,
        pay_change: bool = False,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        on_gpu = known("env.kwargs.backend", backend, ("cpu", "gpu")) == "gpu"
        changes = _Changes(joints_only, opens_above, pay, pay_change)
        if not isinstance(options or {}, dict):
            raise SimError(
                f"env.kwargs.options={options} names no arguments. Give {{NAME: VALUE}}."
            )
        settings = {**(options or {}), "control_mode": control_mode, "sim_backend": backend}
        if size is not None:
            cameras_of((), (), size)
            sensors = settings.get("sensor_configs", {})
            settings["sensor_configs"] = {**sensors, "width": size, "height": size}
        cameras = [cameras] if isinstance(cameras, str) else cameras or ()
        if drawing := bool(cameras) or any(name in task for name in _REPAINTED):
            use_vulkan()
        self.need("mani_skill.envs")
        module, _, task = task.rpartition(":")
        if module:
            _register(module)
        self._specs = self.need("mani_skill.utils.registration").REGISTERED_ENVS
        tasks = tasks_of(task, self._specs)
        if robot is not None:
            robots = self.need("mani_skill.agents.registration").REGISTERED_AGENTS
            settings["robot_uids"] = known("env.kwargs.robot", robot, robots)
        has_gpu = (on_gpu or drawing) and self.need("torch").cuda.is_available()
        settings["render_backend"] = ("gpu" if has_gpu else "cpu") if drawing else "none"
        if on_gpu and not (has_gpu and len(tasks) == 1):
            raise SimError("env.kwargs.backend=gpu takes one task, and torch with CUDA. Use cpu.")
        if on_gpu:
            settings.update(num_envs=count, reconfiguration_freq=0)
        make = functools.partial(self._make, cameras, reward, changes, settings)
        worlds, ends = [make(task) for task in tasks], not ignore_terminations
        self._slots = _OnGpu(worlds[0], ends) if on_gpu else _OnCpu(worlds, make, ends)
        self.facts = self._slots.facts = self._describe(worlds)
        self.facts.lockstep = on_gpu

    def _make(
        self, cameras: Sequence[str], reward: str | None, changes: _Changes, more: Any, task: str
    ) -> _World:
        spec = self._specs[task]
        modes = spec.cls.SUPPORTED_OBS_MODES
        if not cameras and "state" not in modes:
            raise SimError(f"{task} has no state to observe. Set env.kwargs.cameras.")
        if reward is not None:
            known("env.kwargs.reward", reward, spec.cls.SUPPORTED_REWARD_MODES)
        visual = "rgb" if "any_textures" in modes else modes[0]
        obs_mode = visual if cameras else "state"
        return _World(spec, cameras, changes, dict(more, obs_mode=obs_mode, reward_mode=reward))

    def _describe(self, worlds: list[_World]) -> Facts:
        tasks, body, env = [world.task for world in worlds], worlds[0].body(), worlds[0].env
        for world in worlds:
            if differing := [key for key, value in world.body().items() if value != body.get(key)]:
                self.close()
                raise SimError(
                    f"{tasks[0]} and {world.task} differ in {', '.join(differing)}, so one policy "
                    "can't do both. Run them apart."
                )
        limits = [self._specs[task].max_episode_steps or _NO_LIMIT for task in tasks]
        facts = Facts(tasks, limits, body)
        if env.robot_uids in ("panda", "panda_wristcam") and env.control_mode in _PANDA_ARM:
            names, up = _PANDA_ARM[env.control_mode]
            body["action_names"] = [*names, "gripper"]
            facts.rise, facts.grip = ("base_camera", [*up, 1]), ([*up, 1], [*up, -1], 7)
            facts.has_expert = "dx" in names and set(tasks) <= set(_EXPERTS)
        return facts

    def reset(self, rows: np.ndarray, seeds: np.ndarray, tasks: np.ndarray) -> None:
        self._slots.reset(rows, seeds, tasks)

    def step(self, rows: np.ndarray, actions: np.ndarray) -> Sequence[np.ndarray]:
        return self._slots.step(rows, actions)

    def observe(self, rows: np.ndarray) -> dict[str, Any]:
        return self._slots.observe(rows)

    def advise(self, rows: np.ndarray) -> np.ndarray:
        return self._slots.advise(rows)

    def close(self) -> None:
        self._slots.close()
