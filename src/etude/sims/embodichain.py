"""EmbodiChain 0.2.4, whose tasks are built from configuration files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from .base import Facts, Package, SimError, cameras_of, to_numpy
from .batched import Batched
from .engines import GlobalRandom, bounds, one_task, replaced

_CONFIGS = {
    "CartPoleRL": "agents/rl/basic/cart_pole/gym_config.json",
    "PushCubeRL": "agents/rl/push_cube/gym_config.json",
    "BlocksRankingRGB-v1": "gym/blocks_ranking_rgb/cobot_magic_3cam.json",
    "BlocksRankingSize-v1": "gym/blocks_ranking_size/cobot_magic_3cam.json",
    "MatchObjectContainer-v1": "gym/match_object_container/cobot_magic_3cam.json",
    "PlaceObjectDrawer-v1": "gym/place_object_drawer/cobot_magic_3cam.json",
    "PourWater-v3": "gym/pour_water/gym_config.json",
    "ScoopIce-v1": "gym/scoop_ice/gym_config.json",
    "StackBlocksTwo-v1": "gym/stack_blocks_two/cobot_magic_3cam.json",
    "StackCups-v1": "gym/stack_cups/cobot_magic_3cam.json",
}


def _leaves(tree: Any) -> list[Any]:
    """In the order of the package's own trainer, and without what the sensors give."""
    if not hasattr(tree, "keys"):
        return [tree]
    return [leaf for key in sorted(tree.keys()) if key != "sensor" for leaf in _leaves(tree[key])]


def _instruction(settings: dict[str, Any]) -> str:
    for recorder in (settings["env"].get("dataset") or {}).values():
        if text := recorder.get("params", {}).get("instruction", {}).get("lang"):
            return text
    return settings["id"]


class EmbodiChain(Batched):
    """Tasks for RL end when they succeed. The others have no reward, and are judged at the end.

    Args:
        cameras: null takes all of the task's. With any, the state is only the joints' positions.
        config: A file in place of the task's own, such as for another task or size of camera.
        instruction: null is the configuration's, or else the task's id.
    """

    name, alone = "embodichain", True
    package = Package(
        "embodichain",
        by_hand="On a machine with an NVIDIA GPU, run `pip install embodichain==0.2.4 "
        "--extra-index-url INDEX`, with the index of DexForce that EmbodiChain's guide names.",
    )

    def __init__(
        self,
        task: str,
        count: int,
        cameras: Sequence[str] | None = None,
        config: str | None = None,
        instruction: str | None = None,
        device: str = "cuda:0",
    ) -> None:
        super().__init__(count)
        if config is not None and not os.path.isfile(config):
            raise SimError(f"env.kwargs.config={config} is no file. Give a gym config's path.")
        path = config or f"embodichain_tasks/configs/{_CONFIGS[one_task(task, _CONFIGS)]}"
        settings = self.need("embodichain.utils.utility").load_config(path)
        task = one_task(task, [settings["id"]])
        sensors = {s["uid"]: s for s in settings.get("sensor", ()) if "Camera" in s["sensor_type"]}
        self._cameras = list(cameras_of(list(sensors) if cameras is None else cameras, sensors, 16))
        text = _instruction(settings) if instruction is None else instruction
        self._instructions, self._torch = [text] * count, self.need("torch")
        self._seen: dict[str, Any] | None = None
        self.env = env = self._build(settings, device)

        plain = self.need("embodichain.lab.gym.envs").EmbodiedEnv
        self._ends = type(env).compute_task_state is not plain.compute_task_state
        self._judged = not self._ends and type(env).is_task_success is not plain.is_task_success
        seen = self.look()
        body = {
            "cameras": {name: list(all_.shape[1:3]) for name, all_ in seen["images"].items()},
            "state_size": seen["state"].shape[1],
            "fps": env.control_freq,
        }
        if env.action_manager is None:
            space = env.single_action_space
            body.update(action_size=space.low.size, action_mode="absolute")
            body.update(bounds(space.low, space.high))
        else:  # its space holds the joints' limits, even where an action is a change
            body["action_size"] = env.action_manager.total_action_dim
            if {term["func"] for term in settings["env"]["actions"].values()} == {"DeltaQposTerm"}:
                body["action_mode"] = "relative"
        self.facts = Facts(
            [task], [env.max_episode_steps], body, success_at_end=self._judged, lockstep=True
        )

    def _build(self, settings: dict[str, Any], device: str) -> Any:
        registry = self.need("embodichain.lab.gym.utils.registration")
        tools = self.need("embodichain.lab.gym.utils.gym_utils")
        registry.discover_task_packages()
        registry.execute_init_hooks()
        events = settings["env"].get("events", {})
        for name in [name for name, e in events.items() if e["func"].startswith("record_camera")]:
            del events[name]  # they write videos
        config = tools.config_to_cfg(settings, manager_modules=tools.get_manager_modules())
        config.num_envs, config.seed, config.filter_dataset_saving = self.count, 0, True
        config.sim_cfg.headless, config.sim_cfg.sim_device = True, device
        config.sim_cfg.gpu_id = self._torch.device(device).index or 0
        env = registry.build_env(settings["id"], base_env_cfg=config)
        env._replay_no_auto_reset = True
        return env

    def _undrawn(self) -> Any:
        return replaced(self.env.sim, "render_camera_group")

    def begin(self, rows: np.ndarray, seeds: np.ndarray, tasks: np.ndarray) -> None:
        ids = self._torch.as_tensor(rows, dtype=self._torch.int32, device=self.env.device)
        with GlobalRandom(self._torch) as chance, self._undrawn():
            for one, seed in zip(ids.split(1), seeds.tolist()):
                chance.seed(seed)
                self.env.reset(options={"reset_ids": one})
        self._seen = None

    def advance(self, actions: np.ndarray) -> Sequence[Any]:
        env, self._seen = self.env, None
        with self._undrawn():
            stepped = env.step(self._torch.as_tensor(actions, device=env.device))
        obs, reward, terminated, _, info = stepped
        success = (
            info["success"] if self._ends else env.is_task_success() if self._judged else np.nan
        )
        # The time limit is ignored and not changed, since a rule of success may read it.
        truncated = env.check_truncated(obs=obs, info=info)
        return reward, terminated, truncated, np.broadcast_to(to_numpy(success), self.count)

    def look(self) -> dict[str, Any]:
        if self._seen is None:
            if self._cameras:
                obs = self.env.get_obs()
                state = obs["robot"]["qpos"]
            else:
                with self._undrawn():
                    obs = self.env.get_obs()
                state = self._torch.cat([x.reshape(self.count, -1) for x in _leaves(obs)], dim=1)
            images = {name: obs["sensor"][name]["color"][..., :3] for name in self._cameras}
            self._seen = {"images": images, "state": state, "instruction": self._instructions}
        return self._seen

    def close(self) -> None:
        self.env.sim.destroy(exit_process=False)  # `env.close` would end the process
