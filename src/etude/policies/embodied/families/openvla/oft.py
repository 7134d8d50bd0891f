"""OpenVLA-OFT (arXiv:2502.19645), after moojink/openvla-oft at 213c5ff: a chunk in one pass.

Each dimension of each action has an empty embedding after the prompt, and attention runs both ways.
The hidden states go to upstream's L1 head, or to the action tokens that SimpleVLA-RL reinforces.
"""

import io
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from etude.core.embodiment import Embodiment, Normalization, Observation
from etude.core.errors import InputError
from etude.policies import checkpoints
from etude.policies.embodied.config import ChunkConfig
from etude.policies.embodied.families.openvla import conventions
from etude.policies.embodied.families.openvla.heads import Gripper, PredictedMean, Prediction
from etude.policies.embodied.families.openvla.prismatic import (
    Prismatic,
    PrismaticConfig,
    upstream,
    variant,
)
from etude.policies.embodied.network import Features, Origin, Percept

_STOP = 2  # Llama 2's </s>
_ABSENT = {"vision_backbone": "FiLM", "noisy_action_projector": "a diffusion head"}


class OpenVlaOftConfig(PrismaticConfig, conventions.ExploringConfig):
    noted = (*PrismaticConfig.noted, "horizon", "action_dims", "stop_token")

    name: str = "openvla-oft"
    """vla (a backbone and a head), or a published family such as openvla-oft."""
    chunk: PositiveInt = 8
    """Actions that are executed for each observation."""
    horizon: PositiveInt | None = None
    """Actions that the model was trained to predict, which no checkpoint says; null is chunk."""
    head: Literal["regression", "parallel_tokens"] = "regression"
    """Upstream's L1 head, or the language model's own action tokens."""
    proprio: bool = False
    """Show the model the robot's state, through its projector."""
    action_dims: list[NonNegativeInt] = []  # noqa: RUF012 - pydantic copies it
    """Which of the model's dimensions the robot takes, ending in its last, such as [0, 1, 2, 6]."""
    stop_token: bool = True
    """End the sequence as upstream does. RLinf leaves that token out."""

    def dimensions(self, embodiment: Embodiment) -> list[int]:
        chosen, size = self.action_dims, embodiment.action_size
        if chosen and (len(chosen) != size or chosen != sorted(set(chosen))):
            raise InputError(
                f"policy.action_dims={chosen} does not fit actions of size {size}. List {size} of "
                "the model's dimensions in rising order, or none to take all."
            )
        return chosen or list(range(size))


def _files(folder: Path, part: str) -> list[Path]:
    return sorted(folder.glob(f"{part}--*checkpoint.pt"))


def _keys_of_parts(folder: Path) -> dict[str, Any]:
    head = "regression" if _files(folder, "action_head") else "parallel_tokens"
    return {"head": head, "proprio": bool(_files(folder, "proprio_projector"))}


class OpenVlaOft(Prismatic):
    Config = OpenVlaOftConfig
    kind = "openvla-oft"
    attention = "sdpa"

    def __init__(self, embodiment: Embodiment, config: OpenVlaOftConfig, origin: Origin) -> None:
        super().__init__(embodiment, config, origin)
        self.horizon, self.dimensions = (
            config.horizon or config.chunk,
            config.dimensions(embodiment),
        )
        self.size, shape = self.dimensions[-1] + 1, (config.chunk, embodiment.action_size)
        self.parts = nn.ModuleDict()  # what upstream keeps in a file each
        if config.head == "regression":
            layers = upstream("models.action_heads").MLPResNet
            regression = layers(2, self.size * self.width, self.width, self.size)
            self.parts["action_head"] = nn.ModuleDict({"model": regression})
            self.head = PredictedMean(shape, config.log_std, Gripper(config.opening), limit=1)
        else:
            self.head = self.tokens(shape)
        if config.proprio:
            projector = upstream("models.projectors").ProprioProjector
            self.parts["proprio_projector"] = projector(self.width, embodiment.state_size)
        for name, part in self.parts.items() if self.pretrained else ():
            for file in _files(self.folder, name):  # without one, fine-tuning starts it anew
                tensors = checkpoints.read_tensors(file)
                named = {key.removeprefix("module."): x for key, x in tensors.items()}
                checkpoints.load_exactly(part, named, str(file))

    def require_fit(self, embodiment: Embodiment) -> None:
        config = self.config
        for part, what in _ABSENT.items():
            if _files(self.folder, part):
                raise InputError(
                    f"{config.model} was trained with {what}, which Etude lacks. Give a checkpoint "
                    "with the L1 head or with action tokens, and without FiLM."
                )
        for part in ("action_head", "proprio_projector"):
            if len(found := _files(self.folder, part)) > 1:
                names = ", ".join(file.name for file in found)
                raise InputError(f"{config.model} has {names}. Keep the one that its weights fit.")
        if config.chunk > (config.horizon or config.chunk):
            raise InputError(
                f"policy.chunk={config.chunk} is more than the model predicts. Set it to "
                f"policy.horizon={config.horizon} or less."
            )
        if config.proprio and not embodiment.state_size:
            raise InputError("policy.proprio=true needs a state, and there is none. Set it false.")

    @classmethod
    def stated_keys(cls, folder: Path) -> dict[str, Any] | None:
        if variant(folder) != cls.kind:
            return None
        return conventions.read_notes(folder, OpenVlaOftConfig) | _keys_of_parts(folder)

    @classmethod
    def source(cls, config: ChunkConfig, origin: Origin | None = None) -> Path:
        """Fine-tuning starts from OpenVLA, and a checkpoint with tokens may look just like one."""
        located = config.model and not (origin and origin.folder)
        if located and variant(folder := checkpoints.locate(str(config.model))):
            return folder
        return super().source(config, origin)

    @classmethod
    def published(cls, config: OpenVlaOftConfig, embodiment: Embodiment) -> Normalization:
        """It is about to act as it is, so it must have the parts that the recipe wants."""
        for key, value in _keys_of_parts(cls.source(config)).items():
            if getattr(config, key) != value:
                raise InputError(
                    f"By its action_head and proprio_projector files, {config.model} has "
                    f"policy.{key}={str(value).lower()}. Set that, or first fine-tune it with sft."
                )
        chosen, states = config.dimensions(embodiment), embodiment.state_size
        kind, entry, actions = cls.published_actions(config, embodiment, chosen[-1] + 1)
        state = conventions.unscaled(states)
        if config.proprio:
            state = conventions.scaling(entry, "proprio", kind, states, config.model)
        return Normalization(kind, *state, *([each[i] for i in chosen] for each in actions))

    @property
    def backbone(self) -> Any:
        model = self.model
        proprio = [self.parts["proprio_projector"]] if self.config.proprio else []
        return nn.ModuleList(
            [model.vision_backbone, model.projector, model.get_decoder(), *proprio]
        )

    def perceive(self, obs: Observation) -> Features:
        """`hidden` is [B, T, D, width]. As in a language model, each is read one place early."""
        seen = self.model.projector(self.patches(obs))
        if self.config.proprio:
            state = self.parts["proprio_projector"](obs["state"].float().clamp(-1, 1))
            seen = torch.cat([seen, state[:, None]], 1)
        prefix, mask = self.prefix(seen, obs)
        start, count = prefix.shape[1] - 1, self.horizon * self.size
        sequence = nn.functional.pad(prefix, (0, 0, 0, count))
        if self.config.stop_token:
            stop = torch.full((len(mask), 1), _STOP, device=mask.device)
            sequence = torch.cat([sequence, self.embed(stop)], 1)
        mask = nn.functional.pad(mask, (0, sequence.shape[1] - mask.shape[1]), value=True)
        hidden = self.read(sequence, mask, causal=False)[:, start : start + count]
        return {"hidden": hidden.unflatten(1, (self.horizon, self.size)).float()}

    def think(self, features: Features, obs: Observation) -> Percept:
        hidden = features["hidden"]
        if self.config.head == "regression":
            actions = self.parts["action_head"].get_submodule("model")(hidden.flatten(2))
            values = actions[..., self.dimensions].float()
        else:
            values = self.model.get_output_embeddings()(hidden[:, :, self.dimensions].flatten(1, 2))
        return Prediction(hidden[:, 0, 0], values=values)

    def export(self, weights: dict[str, Tensor], scale: Normalization, folder: Path) -> None:
        shifts, scales = np.array(conventions.unscaled(self.size))
        shifts[self.dimensions], scales[self.dimensions] = scale.action_shift, scale.action_scale
        whole = replace(scale, action_shift=shifts.tolist(), action_scale=scales.tolist())
        super().export(weights, whole, folder)
        for name in self.parts:
            tensors = conventions.part_of(weights, f"parts.{name}")
            torch.save(tensors, file := io.BytesIO())  # it words a full disk obscurely
            (folder / f"{name}--latest_checkpoint.pt").write_bytes(file.getvalue())
