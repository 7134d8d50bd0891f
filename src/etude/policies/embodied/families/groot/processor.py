"""GR00T N1.6's processor, and the files that describe robots to it."""

from typing import Any

import numpy as np

from etude.core.embodiment import Embodiment, Normalization, Observation
from etude.core.errors import InputError
from etude.policies.embodied.families.robots import (
    Files,
    Robot,
    RobotFamily,
    needed,
    on_host,
    split,
    statistics,
    upstream,
)

SOURCE = "NVIDIA/Isaac-GR00T at n1.6.1-release"
SETTINGS, STATISTICS, SLOTS = "processor_config.json", "statistics.json", "embodiment_id.json"


class Processor(Robot):
    """Runs it as at inference: the crop is central, and the colours stay."""

    def __init__(self, network: RobotFamily, files: Files, tag: str) -> None:
        module = upstream("gr00t.model.gr00t_n1d6.processing_gr00t_n1d6", SOURCE)
        settings = needed(files, SETTINGS)["processor_kwargs"] | {
            "statistics": {tag: files[STATISTICS][tag]},
            "embodiment_id_mapping": dict(files.get(SLOTS, {})),
            "transformers_loading_kwargs": {"trust_remote_code": True},  # the package's own
        }
        self.processor, self.tag = module.Gr00tN1d6Processor(**settings), module.EmbodimentTag(tag)
        self.step = upstream("gr00t.data.types", SOURCE).VLAStepData
        self.processor.eval()
        parts, known = self.processor.modality_configs[tag], files[STATISTICS][tag]
        if any(parts[part].delta_indices != [0] for part in ("video", "state")):
            raise InputError(
                f"policy.robot={tag} looks at earlier frames too, and Etude gives only the newest. "
                "Choose another, or fine-tune."
            )
        self.states, self.actions = (
            {key: len(known[part][key]["mean"]) for key in parts[part].modality_keys}
            for part in ("state", "action")
        )
        sizes = sum(self.states.values()), sum(self.actions.values())
        network.require_body(parts["video"].modality_keys, *sizes)
        self.horizon = len(parts["action"].delta_indices)

    def inputs(self, obs: Observation) -> dict[str, Any]:
        """Return what the model is given, on the device of `obs`."""
        (images, state, texts), rows = on_host(obs), []
        for row, text in enumerate(texts):
            frames = {name: x[row, None] for name, x in images.items()}
            states = split(state[row, None], self.states)
            step = self.step(frames, states, {}, text=text, embodiment=self.tag)
            rows.append(self.processor([{"content": step}]))
        device = obs["state"].device
        return {
            key: [each.to(device) for each in x] if isinstance(x, list) else x.to(device)
            for key, x in self.processor.collator(rows)["inputs"].items()
        }

    def encode(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        apply, tag = self.processor.state_action_processor.apply_action, self.tag.value
        rows = [
            apply(split(chunk, self.actions), tag, split(now[None], self.states))
            for chunk, now in zip(actions, state, strict=True)
        ]
        return np.stack([np.concatenate([row[key] for key in self.actions], -1) for row in rows])

    def decode(self, chunks: np.ndarray, state: np.ndarray) -> np.ndarray:
        groups = self.processor.decode_action(chunks, self.tag, split(state[:, None], self.states))
        return np.concatenate([groups[key] for key in self.actions], -1)


def plain_files(
    files: Files, tag: str, body: Embodiment, scale: Normalization, steps: int
) -> Files:
    """Describe a new robot, and only it, with one group of states and one of absolute actions."""
    keys = {"video": list(body.cameras), "state": ["all"], "language": ["task"]}
    parts = {part: {"delta_indices": [0], "modality_keys": names} for part, names in keys.items()}
    parts["action"] = {"delta_indices": list(range(steps)), "modality_keys": ["all"]}
    settings = needed(files, SETTINGS)
    described = settings["processor_kwargs"] | {"modality_configs": {tag: parts}}
    return files | {
        SETTINGS: settings | {"processor_kwargs": described},
        STATISTICS: {tag: {part: {"all": statistics(scale, part)} for part in ("state", "action")}},
    }
