"""A world model that a CPU trains in minutes: it repaints one window of each picture in a step.

A fixed camera sees little change but around the robot. So one small network learns from the
state and the action where the picture changes, and another sees and repaints only that. It also
gives the next state, and says whether the episode ends there, and with success.
"""

import math
from collections.abc import Iterator
from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from etude.core.embodiment import Embodiment, Observation
from etude.core.errors import InputError
from etude.core.rng import Rng
from etude.policies.embodied.layers import perceptron
from etude.policies.embodied.network import Origin
from etude.policies.embodied.readout import Words
from etude.policies.linear import use_fast_linear
from etude.policies.worlds.model import Dynamics, DynamicsConfig

_FLAGS = ("ended", "success")
_FOCUS, _JUDGE = 64, 128
_PIXELS = 30.0  # their weight in the loss, as most of a window stays as it is


class SmallConfig(DynamicsConfig):
    context: Literal[1] = 1
    """Frames that it is given."""
    hidden: list[PositiveInt] = Field([256, 256], min_length=1)
    """Widths of its layers."""
    window: PositiveInt = 14
    """The side in pixels of what it sees and repaints. Make it wider than all that moves."""
    judges: bool | Literal["auto"] = "auto"
    """Learn when episodes end and succeed. auto does if some recorded frame shows a success."""


class Small(Dynamics):
    Config = SmallConfig

    def __init__(self, embodiment: Embodiment, config: SmallConfig, origin: Origin) -> None:
        super().__init__()
        if not embodiment.state_size:
            raise InputError(
                "policy.name=world finds the robot in a picture by its state, and the data has "
                "none. Record one, or use policy.name=wan-world."
            )
        self.cameras, self.side, self.horizon = embodiment.cameras, config.window, config.chunk
        self.judges = config.judges is not False
        told, cameras = embodiment.state_size + embodiment.action_size, len(self.cameras)
        self.focus = perceptron([told, _FOCUS, 2 * cameras]) if cameras else None
        seen, self.width = told + cameras * (3 * self.side**2 + 2), config.hidden[-1]
        self.backbone = perceptron([seen, *config.hidden], activated=True)
        self.paint = nn.ModuleList(nn.Linear(self.width, 4 * self.side**2) for _ in self.cameras)
        self.motion = perceptron([seen, *config.hidden, embodiment.state_size + 1])
        self.words, self.sight = Words(_JUDGE), nn.Linear(seen, _JUDGE)
        self.success = perceptron([2 * _JUDGE, _JUDGE, 1])
        use_fast_linear(self)

    def _pixels(self, name: str, centre: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return a window's pixels [B, side²], which lie inside, and its centre's offset [B, 2]."""
        height, width = self.cameras[name]
        exact = (centre + 0.5) * centre.new_tensor([height, width]) - self.side / 2
        corner = exact.round()
        y, x = (corner.long()[..., None] + torch.arange(self.side, device=centre.device)).unbind(1)
        inside = ((y >= 0) & (y < height))[:, :, None] & ((x >= 0) & (x < width))[:, None]
        index = (y[:, :, None] * width + x[:, None]).where(inside, height * width)
        return index.flatten(1)[..., None].expand(-1, -1, 3), inside.flatten(1), exact - corner

    def _steps(self, past: Observation, actions: Tensor) -> Iterator[dict]:
        """Each step starts from what the last has imagined, so it learns to mend its own faults."""
        pictures = {name: _canvas(past["images"][name][:, -1]) for name in self.cameras}
        state, words = past["state"][:, -1], self.words(past["instruction"])
        for action in actions.unbind(1):
            told = torch.cat([state, action], 1)
            centres = self.focus(told).float().split(2, 1) if self.focus else ()
            seen, windows = [told], {}
            for name, centre in zip(self.cameras, centres, strict=True):
                index, inside, offset = self._pixels(name, centre.detach())
                old = pictures[name].gather(1, index) * inside[..., None]
                windows[name] = {"centre": centre, "index": index, "inside": inside, "old": old}
                seen += [old.flatten(1), 4 * offset]
            hidden = self.backbone(everything := torch.cat(seen, 1))
            for (name, window), paint in zip(windows.items(), self.paint, strict=True):
                keep, add = paint(hidden).float().unflatten(1, (-1, 4)).split([1, 3], 2)
                window["new"] = window["old"] * keep.sigmoid() + add / 4
                painted = window["new"].detach().clamp(0, 1)
                pictures[name] = pictures[name].scatter(1, window["index"], painted)
            moved = self.motion(everything).float()
            state, sight = state + moved[:, 1:], self.sight(everything)
            success = self.success(torch.cat([sight * words, sight], 1).relu())[:, 0].float()
            step = {"state": state, "ended": moved[:, 0] - 3, "success": success - 3}
            yield step | {"windows": windows, "images": dict(pictures)}
            state = state.detach()

    def imagine(self, past: Observation, actions: Tensor, rng: Rng) -> Observation:
        steps = list(self._steps(past, actions))
        flags = _FLAGS if self.judges else ()
        clip = {key: torch.stack([s[key] for s in steps], 1) for key in ("state", *flags)}
        images = {
            name: torch.stack([(s["images"][name][:, :-1] * 255 + 0.5).byte() for s in steps], 1)
            for name in self.cameras
        }
        shaped = {name: x.unflatten(2, self.cameras[name]) for name, x in images.items()}
        return clip | {flag: clip[flag] > 0 for flag in flags} | {"images": shaped}

    def error(self, past: Observation, actions: Tensor, future: Observation, rng: Rng) -> Tensor:
        losses, before = [], {name: x[:, -1] for name, x in past["images"].items()}
        for time, step in enumerate(self._steps(past, actions)):
            state = functional.smooth_l1_loss(
                step["state"], future["state"][:, time], reduction="none", beta=0.01
            )
            loss = state.sum(1) + sum(
                functional.binary_cross_entropy_with_logits(
                    step[flag], future[flag][:, time].float(), reduction="none"
                )
                for flag in _FLAGS
            )
            for name, window in step["windows"].items():
                after = future["images"][name][:, time]
                loss = loss + _misplaced(window["centre"], before[name], after)
                loss = loss + _PIXELS * _mispainted(window, after)
                before[name] = after
            losses.append(loss)
        return torch.stack(losses, 1)


def _canvas(image: Tensor) -> Tensor:
    """Return [B, H W + 1, 3]. The last pixel takes what is painted outside of the picture."""
    return functional.pad(image.flatten(1, 2), (0, 0, 0, 1)) / 255


def _misplaced(centre: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """Return how far a window's centre is from that of the change, if there is any."""
    change = sum((after.float() - before).abs_().unbind(3), torch.zeros(()))
    total, places = change.sum((1, 2)), []
    for marginal in (change.sum(2), change.sum(1)):
        axis = (torch.arange(size := marginal.shape[1], device=centre.device) + 0.5) / size - 0.5
        places.append((marginal * axis).sum(1) / total.clamp(min=1))
    return (centre - torch.stack(places, 1)).abs().sum(1) * (total > 0)


def _mispainted(window: dict[str, Tensor], after: Tensor) -> Tensor:
    index = window["index"].clamp(max=math.prod(after.shape[1:3]) - 1)
    target = after.flatten(1, 2).gather(1, index) / 255
    # Beyond black and white is as good as those, as a picture is clipped.
    error = window["new"] - target
    counts = (
        window["inside"][..., None] & ((target > 0) | (error > 0)) & ((target < 1) | (error < 0))
    )
    return functional.smooth_l1_loss(error * counts, 0 * target, reduction="none", beta=0.2).mean(
        (1, 2)
    )
