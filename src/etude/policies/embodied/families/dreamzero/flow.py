"""DreamZero's flow, which denoises the next frames of a video together with the actions.

A point holds both: the chunk in its first rows, and the video's latents, flat, in the rest.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from etude.core.errors import InputError
from etude.core.rng import Rng
from etude.policies.denoising import Steps, sde_deviation
from etude.policies.embodied.families.robots import RobotFamily, RobotFlow
from etude.policies.embodied.network import Percept

# Upstream fixes these in its code: of its 16 steps, the others repeat the last velocity.
_SHIFT, _SEED, _STEPS, _EVALUATED = 5.0, 1140, 16, {0, 1, 2, 6, 10, 13, 14, 15}


def _shifted(t: Tensor) -> Tensor:
    return _SHIFT * t / (1 + (_SHIFT - 1) * t)


class JointFlow(RobotFlow):
    """Explores by Euler's steps on upstream's grid, and otherwise acts by upstream's solver.

    Args:
        actions: The model's steps and width.
        video: The channels, frames, height and width of the latents.
        solver: Upstream's UniPC scheduler.
    """

    def __init__(
        self, network: RobotFamily, actions: tuple[int, int], video: tuple[int, ...], solver: Any
    ) -> None:
        if network.config.flow_noise != "sde":
            raise InputError("dreamzero explores by Flow-SDE only. Set policy.flow_noise=sde.")
        rows = actions[0] + math.ceil(math.prod(video) / actions[1])
        super().__init__(network, (rows, actions[1]))
        self.actions, self.video, self.solver = actions, video, solver

    def joined(self, actions: Tensor, video: Tensor) -> Tensor:
        """Return [N, *padded] for [N, *self.actions] and [N, *self.video]."""
        flat = torch.cat([actions.flatten(1).float(), video.flatten(1).float()], 1)
        rest = math.prod(self.padded) - flat.shape[1]
        return nn.functional.pad(flat, (0, rest)).unflatten(1, self.padded)

    def parted(self, x: Tensor) -> tuple[Tensor, Tensor]:
        video = x[:, self.actions[0] :].flatten(1)[:, : math.prod(self.video)]
        return x[:, : self.actions[0]], video.unflatten(1, self.video)

    def _steps(self, percept: Percept) -> Steps:
        grid = _shifted(torch.linspace(1, 0, self.steps + 1, device=percept.summary.device))
        grid = grid.expand(len(percept.summary), -1)
        times, rates = grid[:, :-1], -1 / grid.diff()
        deviations = sde_deviation(times, rates, self.noise_level, float(1 - grid[0, 1]))
        each = deviations[..., None, None].expand(-1, -1, *self.shape)
        return Steps(times, rates, each, self._scored)

    def sample(self, percept: Percept, rng: Rng | None) -> tuple[Tensor, Tensor, Tensor]:
        """Without `rng`, start from upstream's one noise. A video can't be made from 0."""
        if rng is not None:
            return super().sample(percept, rng)
        chunk = self.decode(percept, self._noise(percept, self.actions))
        unscored = chunk.new_zeros(len(chunk), self.steps + 1, *self.padded)
        return unscored, chunk, torch.zeros_like(chunk)

    def _noise(self, percept: Percept, shape: tuple[int, ...]) -> Tensor:
        device = percept.summary.device
        generator = torch.Generator(device).manual_seed(_SEED)
        noise = torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)
        return noise.float().expand(len(percept.summary), *shape)

    def decode(self, percept: Percept, noise: Tensor) -> Tensor:
        x = self.joined(noise.expand(-1, *self.actions), self._noise(percept, self.video))
        solver, field = self.solver(shift=1), self._velocity(percept)
        solver.set_timesteps(_STEPS, x.device, shift=_SHIFT)
        for index, step in enumerate(solver.timesteps):
            if index in _EVALUATED:
                velocity = field(x[:, None], (step / 1000).expand(len(x), 1))[:, 0]
            x = solver.step(velocity, step, x, index, return_dict=False)[0]
        return self._executed(self._scored(x), percept)

    def imitate(self, percept: Percept, target: Tensor, rng: Rng) -> Tensor:
        """Upstream's loss on actions. The frames to come are the model's own guess at them."""
        target, field = self._taught(target, percept), self._velocity(percept)
        width, t, noise = target.shape[2], _shifted(rng.uniform(1)), rng.normal(*self.padded)
        with torch.no_grad():
            guess = noise - field(noise[:, None], torch.ones_like(t))[:, 0]
        target = nn.functional.pad(target, (0, self.actions[1] - width))
        clean = self.joined(target, self.parted(guess)[1])
        error = field(clean.lerp(noise, t[..., None])[:, None], t)[:, 0] - (noise - clean)
        return error[:, : self.actions[0], :width].square().mean(2) * _weight(t)


def _weight(t: Tensor) -> Tensor:
    """A bell over time that is 0 at both ends, and 1 on average."""

    def bell(t: Tensor) -> Tensor:
        return (-2 * (t - 0.5).square()).exp() - math.exp(-0.5)

    return bell(t) / bell(_shifted(torch.arange(1, 1001, device=t.device) / 1000)).mean()
