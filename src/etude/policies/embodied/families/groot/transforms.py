"""GR00T N1.5's chain of transforms and its `metadata.json`, which DreamZero took over."""

import copy
from typing import Any

import numpy as np
import torch

from etude.core.embodiment import Embodiment, Normalization, Observation
from etude.core.errors import InputError
from etude.policies.embodied.families.robots import (
    Robot,
    RobotFamily,
    on_host,
    split,
    statistics,
)

METADATA = "experiment_cfg/metadata.json"


class Chain(Robot):
    """Runs the transforms as at inference: the crop is central, and the colours stay.

    Args:
        chain: Upstream's `ComposedModalityTransform`, whose last one is the model's own.
        schema: Upstream's `DatasetMetadata`.
        relative: The groups of actions that are changes from the state's group of that name.
    """

    def __init__(
        self, network: RobotFamily, chain: Any, schema: Any, metadata: Any, relative: list[str]
    ) -> None:
        order = next(step for step in chain.transforms if hasattr(step, "video_concat_order"))
        metadata, cameras = copy.deepcopy(metadata), network.embodiment.cameras
        groups = metadata["modalities"]
        try:
            self.states, self.actions = (
                {key: groups[part][key.partition(".")[2]]["shape"][0] for key in keys}
                for part, keys in (
                    ("state", order.state_concat_order),
                    ("action", order.action_concat_order),
                )
            )
        except KeyError as error:
            raise InputError(
                f"policy.robot={network.config.robot} has no statistics of {error}, which its "
                "transforms need. Name the robot and the transforms that it was trained with."
            ) from None
        names = [key.removeprefix("video.") for key in order.video_concat_order]
        network.require_body(names, sum(self.states.values()), sum(self.actions.values()))
        if len(set(map(tuple, cameras.values()))) > 1:
            raise InputError(
                f"{network.kind} crops all cameras alike, and they have the sizes {cameras}. Give "
                "them one, with data.image_size or env.kwargs."
            )
        groups["video"] = _videos(network.embodiment)
        chain.set_metadata(schema.model_validate(metadata))
        chain.eval()
        self.chain, self.horizon = chain, chain.transforms[-1].action_horizon
        self.relative = [name for name in relative if f"action.{name}" in self.actions]
        blank = np.ones((1, self.horizon, network.embodiment.action_size), np.float32)
        taught = self.encode(blank, np.ones((1, network.embodiment.state_size), np.float32))
        if taught.shape != blank.shape:
            raise InputError(
                f"policy.robot={network.config.robot} turns actions of size {blank.shape[2]} into "
                f"ones of size {taught.shape[2]}, which Etude can't score. Fine-tune instead."
            )

    def inputs(self, obs: Observation) -> dict[str, Any]:
        """Return what the model is given, on the device of `obs`."""
        images, state, texts = on_host(obs)
        batch = {f"video.{name}": x[:, None] for name, x in images.items()}
        batch |= split(state[:, None], self.states) | {"annotation.task.text": np.array(texts)}
        return {key: x.to(obs["state"].device) for key, x in self.chain(batch).items()}

    def _moved(self, groups: dict[str, Any], state: np.ndarray, sign: int) -> dict[str, Any]:
        states = split(state[:, None], self.states)
        return groups | {
            f"action.{name}": np.asarray(groups[f"action.{name}"]) + sign * states[f"state.{name}"]
            for name in self.relative
        }

    def encode(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        groups = self._moved(split(actions, self.actions), state, -1)
        for step in self.chain.transforms:
            if self.actions.keys() & set(step.apply_to):
                groups = step(groups)
        return np.concatenate([groups[key] for key in self.actions], -1)

    def decode(self, chunks: np.ndarray, state: np.ndarray) -> np.ndarray:
        groups = self._moved(self.chain.unapply({"action": torch.tensor(chunks)}), state, 1)
        return np.concatenate([groups[key] for key in self.actions], -1)


def plain_steps(body: Embodiment, size: tuple[int, int], mode: str) -> list[tuple[str, Any]]:
    """Return the names and arguments of a new robot's transforms, all but the model's own."""
    videos = [f"video.{name}" for name in body.cameras]
    resize = {"height": size[0], "width": size[1], "interpolation": "linear"}
    steps: list[tuple[str, Any]] = [
        ("VideoToTensor", {"apply_to": videos}),
        ("VideoCrop", {"apply_to": videos, "scale": 0.95}),
        ("VideoResize", {"apply_to": videos, **resize}),
        ("VideoToNumpy", {"apply_to": videos}),
    ]
    for key in ("state.all", "action.all"):
        steps.append(("StateActionToTensor", {"apply_to": [key]}))
        steps.append(
            ("StateActionTransform", {"apply_to": [key], "normalization_modes": {key: mode}})
        )
    orders = {"video": videos, "state": ["state.all"], "action": ["action.all"]}
    return [*steps, ("ConcatTransform", {f"{k}_concat_order": v for k, v in orders.items()})]


def plain_metadata(tag: str, body: Embodiment, scale: Normalization) -> dict[str, Any]:
    sizes = {"state": body.state_size, "action": body.action_size}
    groups = {
        part: {"all": {"absolute": True, "shape": [size], "continuous": True}}
        for part, size in sizes.items()
    }
    return {
        "embodiment_tag": tag,
        "modalities": groups | {"video": _videos(body)},
        "statistics": {part: {"all": statistics(scale, part)} for part in sizes},
    }


def _videos(body: Embodiment) -> dict[str, Any]:
    return {
        name: {"resolution": [width, height], "channels": 3, "fps": body.fps or 30}
        for name, (height, width) in body.cameras.items()
    }
