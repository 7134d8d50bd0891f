"""World models that denoise the latents of a video, of which the first frames are known.

Time runs from 1 (noise) to 0, as in the flow head. Several cameras make one wide picture. The
state is no part of the video, so a small network moves it by the actions alone.
"""

import itertools
from abc import abstractmethod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from etude.core.embodiment import Embodiment, Observation
from etude.core.errors import InputError, require
from etude.core.rng import Rng
from etude.core.store import write_json
from etude.policies import checkpoints
from etude.policies.embodied.layers import perceptron
from etude.policies.embodied.network import Origin
from etude.policies.worlds.model import Dynamics, DynamicsConfig

_MOTION = 128


class Video(Dynamics):
    """A subclass sets the attributes, and then calls `_require_fit`.

    Attributes:
        stride: The frames of one latent frame, after the first.
        shift: How far the grid of times leans toward noise; 1 is even.
        blur: The time to which known frames are noised in training.
    """

    reads_own_format = True
    vae: Any
    stride: int
    shift: float
    blur = 0.0

    def __init__(self, embodiment: Embodiment, config: DynamicsConfig, origin: Origin) -> None:
        super().__init__()
        if not (origin.folder or config.model):
            raise InputError(
                f"policy.name={config.name} starts from a pretrained video model. Set policy.model "
                "to its folder or hub name, or use policy.name=world."
            )
        self.source = origin.folder or checkpoints.locate(config.model or "")
        self.is_published = origin.folder is None
        self._reads = origin.weights and self.is_published
        self.cameras, self.settings, self._configs = embodiment.cameras, config, dict[str, Any]()
        self.horizon, self.width, states = config.chunk, 0, embodiment.state_size
        self.motion = perceptron([states + embodiment.action_size, _MOTION, states or 1])
        for tensor in self.motion[-1].parameters():
            nn.init.zeros_(tensor)

    def _part(self, name: str, kind: str) -> Any:
        """Return a model of `diffusers` from the pipeline's folder `name`."""
        file = f"{name}/config.json" if self.is_published else f"{name}.json"
        self._configs[name] = config = checkpoints.read_json(self.source / file)
        if (found := config.get("_class_name")) != kind:
            raise InputError(
                f"policy.name={self.settings.name} needs a {kind} as {self.source / file}, and "
                f"there is {found or 'none'}. Give a model of that family."
            )
        model = getattr(require("diffusers", "diffusion"), kind).from_config(config)
        if self._reads:
            tensors = checkpoints.read_model(self.source / name, "diffusion_pytorch_model")
            checkpoints.load_exactly(model, tensors, str(self.source / name))
        return model

    def save_assets(self, folder: Path) -> None:
        for name, config in self._configs.items():
            write_json(folder / f"{name}.json", config)

    def _require_fit(self, pixels: int) -> None:
        """`pixels` is the side of what one token stands for."""
        config, sizes = self.settings, self.cameras.values()
        if len({h for h, _ in sizes}) != 1 or any(side % pixels for s in sizes for side in s):
            raise InputError(
                f"policy.name={config.name} needs cameras of one height, with sides that {pixels} "
                f"divides, and there are {dict(self.cameras) or 'none'}. Set data.image_size."
            )
        if config.chunk % self.stride or (config.context - 1) % self.stride:
            raise InputError(
                f"This video model packs {self.stride} frames into one, after the first. Make "
                f"policy.chunk a multiple of {self.stride}, and policy.context one more than one."
            )

    @abstractmethod
    def _encode(self, video: Tensor) -> Tensor:
        """Turn [B, 3, T, H, W] from -1 to 1 into latents [B, C, T', h, w]."""

    @abstractmethod
    def _decode(self, latents: Tensor) -> Tensor:
        """Return at least the last `chunk` frames."""

    @abstractmethod
    def _velocity(self, x: Tensor, known: int, t: Tensor, actions: Tensor) -> Tensor:
        """Return ε - x_0 for latents at the times [B], but for the first `known` frames."""

    def _latents(self, *clips: Observation) -> Tensor:
        wide = [torch.cat([clip["images"][name] for name in self.cameras], 3) for clip in clips]
        with torch.no_grad():
            return self._encode(torch.cat(wide, 1).permute(0, 4, 1, 2, 3) / 127.5 - 1).float()

    def _shifted(self, t: Tensor) -> Tensor:
        return self.shift * t / (1 + (self.shift - 1) * t)

    def _states(self, past: Observation, actions: Tensor) -> Tensor:
        states = [past["state"][:, -1]]
        for action in actions.unbind(1):
            states.append(states[-1] + self.motion(torch.cat([states[-1], action], 1)))
        return torch.stack(states[1:], 1)

    def denoised(self, known: Tensor, noise: Tensor, actions: Tensor) -> Tensor:
        """Return the latents of the known frames, and of those to which the ODE takes `noise`."""
        times = self._shifted(torch.linspace(1, 0, self.settings.flow_steps + 1).to(noise.device))
        x, count = torch.cat([known, noise], 2), known.shape[2]
        for t, following in itertools.pairwise(times):
            velocity = self._velocity(x, count, t.expand(len(x)), actions)
            x[:, :, count:] -= (t - following) * velocity[:, :, count:].float()
        return x

    def imagine(self, past: Observation, actions: Tensor, rng: Rng) -> Observation:
        known = self._latents(past)
        noise = rng.normal(known.shape[1], self.horizon // self.stride, *known.shape[3:])
        video = self._decode(self.denoised(known, noise, actions))[:, :, -self.horizon :].float()
        wide = ((video.clamp(-1, 1) + 1) * 127.5).round().byte().permute(0, 2, 3, 4, 1)
        images = wide.split([width for _, width in self.cameras.values()], 3)
        named = dict(zip(self.cameras, images, strict=True))
        return {"images": named, "state": self._states(past, actions)}

    def error(self, past: Observation, actions: Tensor, future: Observation, rng: Rng) -> Tensor:
        clean = self._latents(past, future)
        known = clean.shape[2] - self.horizon // self.stride
        t, noise = self._shifted(rng.normal().sigmoid()), rng.normal(*clean.shape[1:])
        times = t[:, None].where(torch.arange(clean.shape[2]).to(t.device) >= known, self.blur)
        velocity = self._velocity(
            clean.lerp(noise, times[:, None, :, None, None]), known, t, actions
        )
        missed = (velocity.float() - (noise - clean))[:, :, known:].square().mean((1, 3, 4))
        moved = (self._states(past, actions) - future["state"]).abs().sum(2)
        return missed.repeat_interleave(self.stride, 1) + moved
