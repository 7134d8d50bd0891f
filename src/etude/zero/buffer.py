"""The buffer that `update_weights` reads: named float tensors of [steps, environments, ...]."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from etude.core.errors import InputError
from etude.zero.config import TrainConfig


class Buffer:
    """Holds `config.rollout_steps` steps. `data` gives the shape of one sample under each name."""

    def __init__(self, data: Mapping[str, Sequence[int]], config: TrainConfig) -> None:
        self.config, self.step, self.num_envs = config, config.rollout_steps, config.num_envs
        self.slice = 0
        self.data = {
            name: torch.zeros(self.step, self.num_envs, *shape, device=config.device)
            for name, shape in data.items()
        }

    @property
    def size(self) -> int:
        return self.slice

    @property
    def device(self) -> torch.device:
        return self.config.device

    def insert(self, **values: Any) -> None:
        """Add one step of every environment."""
        _write(self, {name: torch.as_tensor(x)[None] for name, x in values.items()}, 1)

    def get_all(self, reshape: bool = False) -> dict[str, Tensor]:
        """Return views of what is filled. `reshape` merges the first two axes."""
        filled = {name: x[: self.slice] for name, x in self.data.items()}
        return {name: x.flatten(0, 1) for name, x in filled.items()} if reshape else filled

    def clear(self) -> None:
        self.slice = 0


def require_fields(buffer: Buffer, *names: str) -> None:
    if missing := [name for name in names if name not in buffer.data]:
        raise InputError(f"The buffer has no '{missing[0]}'. Add it to Buffer(data=...).")


def _write(buffer: Buffer, columns: Mapping[str, Tensor], steps: int) -> None:
    require_fields(buffer, *columns)
    if buffer.slice + steps > buffer.step:
        raise InputError(
            f"The buffer is full: it holds {buffer.step} steps, and was given "
            f"{buffer.slice + steps}. Clear it, or set rollout_steps before building it."
        )
    for name, values in columns.items():
        place = buffer.data[name][buffer.slice : buffer.slice + steps]
        try:
            place.copy_(values.reshape(place.shape) if values.numel() == place.numel() else values)
        except RuntimeError:
            raise InputError(
                f"The buffer's '{name}' takes steps of shape {list(place.shape[1:])}, and got "
                f"{list(values.shape[1:])}. Correct its shape in Buffer(data=...)."
            ) from None
    buffer.slice += steps


def extend(buffer: Buffer, columns: Mapping[str, Tensor], steps: int) -> None:
    """Add the [steps, environments, ...] columns that the buffer has a field for."""
    wanted = {name: values for name, values in columns.items() if name in buffer.data}
    if type(buffer).insert is Buffer.insert:
        _write(buffer, wanted, steps)
    else:
        for step in range(steps):
            buffer.insert(**{name: values[step] for name, values in wanted.items()})


def _fields(state: Sequence[int], action: Sequence[int], *scalars: str) -> dict[str, Sequence[int]]:
    names = ("reward", "done", "truncated", *scalars)
    return {"state": state, "action": action} | dict.fromkeys(names, ())


def get_actor_critic_buffer(
    state_space: Sequence[int], action_space: Sequence[int], config: TrainConfig
) -> Buffer:
    scalars = ("entropy", "value", "return", "log_prob", "advantage")
    return Buffer(_fields(state_space, action_space, *scalars), config)


def get_policy_buffer(
    state_space: Sequence[int], action_space: Sequence[int], config: TrainConfig
) -> Buffer:
    return Buffer(_fields(state_space, action_space, "log_prob"), config)


def get_replay_buffer(
    state_space: Sequence[int], action_space: Sequence[int], config: TrainConfig
) -> Buffer:
    return Buffer(_fields(state_space, action_space) | {"next_state": state_space}, config)
