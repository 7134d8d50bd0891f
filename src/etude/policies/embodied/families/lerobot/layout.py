"""The files of a lerobot checkpoint besides its weights, and how they change for another robot.

They are the policy's config, two pipelines of steps, and the statistics and tokenizers of steps.
"""

import copy
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from etude.core.console import warn
from etude.core.embodiment import Embodiment, Normalization
from etude.core.errors import DamagedError, InputError, first_line
from etude.policies.embodied.families.pi0.statistics import read_statistics

STATE, ACTION, IMAGES = "observation.state", "action", "observation.images."
_DOCUMENTS = ("config.json", "policy_preprocessor.json", "policy_postprocessor.json")
_STORED = "lerobot."  # starts these files' names in a model folder of Etude's
_GROOT_IN, _GROOT_OUT = "groot_n1_7_pack_inputs_v1", "groot_action_unpack_unnormalize_v2"
_BOUNDS = {"MIN_MAX": ("min", "max"), "QUANTILES": ("q01", "q99"), "QUANTILE10": ("q10", "q90")}
# What makes the robot's action more than a shift and a scale of the model's, and its value if off.
_CONVENTIONS: dict[str, Any] = {
    "use_relative_actions": False,
    "use_relative_action": False,
    "binarize_gripper": False,
    "toggle_action_dimensions": [],
    "toggle_dimensions": [],
    "action_decode_transform": None,
    "libero_gripper_action": False,
    "joint_signs": None,
    "joint_offsets": None,
}
_RELATIVE = ("relative_actions_processor", "absolute_actions_processor")


@dataclass
class Layout:
    """Is never changed in place."""

    config: dict[str, Any]
    pre: dict[str, Any]
    post: dict[str, Any]
    files: dict[str, bytes]
    """What the steps refer to, by its path in the checkpoint."""

    @classmethod
    def read(cls, folder: Path) -> "Layout":
        """Read a checkpoint of lerobot's, or what `store` wrote."""
        paths = {p.name[len(_STORED) :].replace("+", "/"): p for p in folder.glob(f"{_STORED}*")}
        if _DOCUMENTS[0] not in paths:
            paths = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
        try:
            config, pre, post = (json.loads(paths[name].read_bytes()) for name in _DOCUMENTS)
            layout = cls(config, pre, post, {})
            layout.size(ACTION)
            for step in layout.steps():
                names = [step["state_file"]] if "state_file" in step else []
                for part in step.get("artifacts", {}).values():
                    names += [n for n in paths if f"{n}/".startswith(f"{part}/")] or [part]
                layout.files |= {name: paths[name].read_bytes() for name in names}
                layout._tensors(step)
        except (KeyError, TypeError, ValueError, SafetensorError) as error:
            fault = f"lacks {error}" if isinstance(error, KeyError) else first_line(error)
            raise DamagedError(
                f"{folder} is no whole lerobot checkpoint ({fault}). Copy or download it again, "
                "or migrate it with lerobot if it is older than its processors."
            ) from None
        if any(".." in name.split("/") or name.startswith("/") for name in layout.files):
            raise DamagedError(f"{folder} names files outside of itself. Copy it again.")
        return layout

    def write(self, folder: Path, place: Callable[[str], str] = str) -> None:
        documents = (json.dumps(x, indent=2).encode() for x in (self.config, self.pre, self.post))
        for name, data in (self.files | dict(zip(_DOCUMENTS, documents, strict=True))).items():
            (path := folder / place(name)).parent.mkdir(exist_ok=True, parents=True)
            path.write_bytes(data)

    def store(self, folder: Path) -> None:
        """Write it without folders, and under names that lerobot and Etude's families pass by."""
        self.write(folder, lambda name: _STORED + name.replace("/", "+"))

    def steps(self) -> list[dict[str, Any]]:
        return [*self.pre["steps"], *self.post["steps"]]

    def _sections(self) -> Iterator[dict[str, Any]]:
        yield self.config
        yield from (step.get("config", {}) for step in self.steps())

    def _tensors(self, step: dict[str, Any]) -> dict[str, Tensor]:
        return load(self.files[step["state_file"]]) if "state_file" in step else {}

    def changed(self, **values: Any) -> "Layout":
        """Set each key wherever the config or a step has it."""
        new = copy.deepcopy(self)
        for section in new._sections():
            section |= {key: value for key, value in values.items() if key in section}
        return new

    def configured(self, **values: Any) -> "Layout":
        return replace(self, config=self.config | values)

    def names_code(self) -> bool:
        foreign = (
            not step.get("class", "lerobot.").startswith("lerobot.") for step in self.steps()
        )
        return any(foreign) or any(x.get("trust_remote_code") for x in self._sections())

    def conventions(self) -> list[str]:
        """Name the settings that turn the model's actions by more than a shift and a scale."""
        found = {key for section in self._sections() for key in _CONVENTIONS if section.get(key)}
        if any(
            s.get("registry_name") in _RELATIVE and s["config"]["enabled"] for s in self.steps()
        ):
            found.add("use_relative_actions")
        return sorted(found)

    def size(self, feature: str) -> int:
        features = (self.config["input_features"] or {}) | (self.config["output_features"] or {})
        return features[feature]["shape"][0] if feature in features else 0

    def cameras(self) -> list[str]:
        features = self.config["input_features"] or {}
        return [k for k, x in features.items() if x["type"] == "VISUAL" and "empty_camera" not in k]

    def renamed(self, embodiment: Embodiment) -> dict[str, list[int]]:
        """Return the robot's cameras as the policy gets them."""
        names: Any = next((x["rename_map"] for x in self._sections() if "rename_map" in x), {})
        return {names.get(IMAGES + k, IMAGES + k): x for k, x in embodiment.cameras.items()}

    def statistics(self, embodiment: Embodiment) -> Normalization | None:
        """Return the shift and scale of the steps, or `None` if they are not for these sizes."""
        step = next((step for step in self.pre["steps"] if _scales(step)), None)
        sizes = {STATE: embodiment.state_size, ACTION: embodiment.action_size}
        if step is None or self.size(ACTION) != sizes[ACTION]:
            return None
        tensors, found = self._tensors(step), dict[str, list[float]]()
        modes = step["config"].get("norm_map", {"STATE": "MIN_MAX", "ACTION": "MIN_MAX"})
        for feature, name, kind in ((STATE, "state", "STATE"), (ACTION, "actions", "ACTION")):
            mode, ones = modes.get(kind, "IDENTITY"), torch.ones(sizes[feature])
            keys, plain = (("mean", "std"), 0) if mode == "MEAN_STD" else (("q01", "q99"), -1)
            values = [plain * ones, ones]
            if mode != "IDENTITY" and sizes[feature]:
                given = [tensors.get(f"{feature}.{key}") for key in _BOUNDS.get(mode, keys)]
                if given[0] is None or given[1] is None or self.size(feature) != len(ones):
                    return None
                low, high = (x.flatten()[: len(ones)].float() for x in (given[0], given[1]))
                if feature == STATE and step.get("registry_name") == _GROOT_IN:
                    # It shows 0 for what never moved, as does a range without end.
                    low, high = low.where(low != high, -1e30), high.where(low != high, 1e30)
                scaled = tensors.get(f"{feature}.mask", ones)[: len(ones)].bool()
                values = [low.where(scaled, values[0]), high.where(scaled, values[1])]
            found |= {f"{name}_{key}": x.tolist() for key, x in zip(keys, values, strict=True)}
        scale = read_statistics(found, embodiment, quantiles=True)
        return replace(scale, kind="min_max") if scale and modes["ACTION"] == "MIN_MAX" else scale

    def with_implied_features(self) -> "Layout":
        """Fill in the config's cameras and sizes from what the steps say."""
        inputs: dict[str, Any] = {}
        outputs: dict[str, Any] = {}
        for step in self.pre["steps"]:
            named = step["config"].get("video_modality_keys") or step["config"].get("image_keys")
            for name in named or ():
                inputs[IMAGES + name.removeprefix(IMAGES)] = {"type": "VISUAL", "shape": [3, 1, 1]}
            for name, x in self._tensors(step).items():
                if (feature := name.rpartition(".")[0]) in (STATE, ACTION) and "count" not in name:
                    features, kind = (inputs, "STATE") if feature == STATE else (outputs, "ACTION")
                    features[feature] = {"type": kind, "shape": [x.shape[-1]]}
        return self.configured(input_features=inputs, output_features=outputs)

    def with_cameras(self, embodiment: Embodiment) -> "Layout":
        """Those that the checkpoint knows keep their order, and the others follow."""
        mine, known = self.renamed(embodiment), self.cameras()
        order = [key for key in dict.fromkeys([*known, *mine]) if key in mine]
        features = {key: {"type": "VISUAL", "shape": [3, *mine[key]]} for key in order}
        inputs = self.config["input_features"] or {}
        if mine.keys() == set(known):
            return self.configured(input_features=inputs | features)
        rest = {k: x for k, x in inputs.items() if k == STATE}
        return self.changed(
            input_features=features | rest,
            camera_keys=order,
            image_keys=order,
            video_modality_keys=None,
            empty_cameras=0,
        )

    def scaled(self, scale: Normalization) -> "Layout":
        """Return it for a robot whose states and actions are shifted and scaled, and no more."""
        sizes = {STATE: len(scale.state_shift), ACTION: len(scale.action_shift)}
        inputs = {k: x for k, x in self.config["input_features"].items() if k != STATE}
        inputs |= {STATE: {"type": "STATE", "shape": [sizes[STATE]]}} if sizes[STATE] else {}
        outputs = {ACTION: {"type": "ACTION", "shape": [sizes[ACTION]]}}
        new = self.changed(
            **_CONVENTIONS,
            input_features=inputs,
            output_features=outputs,
            features=inputs | outputs,
            action_dim=sizes[ACTION],
            env_action_dim=sizes[ACTION],
            postprocess_action_dim=None,
            normalization_masks=None,
            normalize_gripper=True,
            raw_stats=None,
            modality_config=None,
        )
        for index, step in enumerate(new.steps()):
            if step.get("registry_name") in _RELATIVE:
                step["config"]["enabled"] = False
            if step.get("registry_name") == "groot_n1_7_action_decode_v1":  # it reads `raw_stats`
                step["registry_name"] = _GROOT_OUT
                step["config"] = {"env_action_dim": sizes[ACTION], "clip_normalized_action": True}
            if not _scales(step):
                continue
            if modes := step["config"].get("norm_map"):
                modes |= {k: "MIN_MAX" for k in ("STATE", "ACTION") if modes.get(k) == "IDENTITY"}
            others = {k: x for k, x in new._tensors(step).items() if k.startswith(IMAGES)}
            name = step.setdefault("state_file", f"statistics_{index}.safetensors")
            new.files[name] = save(others | _every_statistic(scale))
        return new

    def require_same_robot(self, embodiment: Embodiment, model: str) -> None:
        """Refuse to act with the statistics of a checkpoint on cameras that it can't place."""
        mine, known = self.renamed(embodiment), self.cameras()
        if not mine.keys() <= set(known) and (len(mine), len(known)) != (1, 1):
            theirs = ", ".join(key.removeprefix(IMAGES) for key in known)
            raise InputError(
                f"policy.model={model} was trained with the cameras {theirs}, and the robot has "
                f"{', '.join(embodiment.cameras)}. Rename one with env.cameras.OLD=NEW, or drop it "
                "with OLD=null; or fine-tune it with the recipe sft."
            )
        if len(mine) < len(known):
            warn(f"policy.model={model} knows {len(known)} cameras, and gets only {len(mine)}.")


def unscaled(embodiment: Embodiment) -> Normalization:
    return Normalization.from_bounds(replace(embodiment, action_low=None, action_high=None))


def _scales(step: dict[str, Any]) -> bool:
    return "norm_map" in step.get("config", {}) or step.get("registry_name") in (
        _GROOT_IN,
        _GROOT_OUT,
    )


def _every_statistic(scale: Normalization) -> dict[str, Tensor]:
    """Return statistics that give the same shift and scale in each of lerobot's modes."""
    tensors: dict[str, Tensor] = {}
    for feature, part in ((STATE, "state"), (ACTION, "action")):
        middle, half = (torch.tensor(getattr(scale, f"{part}_{k}")) for k in ("shift", "scale"))
        values = {"mean": middle, "std": half}
        for low, high in _BOUNDS.values():
            values |= {low: middle - half, high: middle + half}
        tensors |= {f"{feature}.{key}": x for key, x in values.items() if len(x)}
    return tensors
