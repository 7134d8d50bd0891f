"""Builds a network without the values of its weights, so that it can be sharded before it loads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from etude.core.errors import InputError


class Unloaded(nn.Parameter):
    """Has a shape and no values. It and its copies remember which weight they stand for."""

    origin: str | None = None
    changes = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> "Unloaded":
        copied = super().__deepcopy__(memo)
        copied.origin, copied.changes = self.origin, copied._version
        return copied


@contextmanager
def without_weights() -> Iterator[None]:
    """Make every new parameter `Unloaded`. Buffers, which may be computed, stay real."""

    def hollow(module: nn.Module, name: str, parameter: Any) -> Any:
        if not isinstance(parameter, Unloaded):  # or else it is being tied to another
            return Unloaded(parameter.detach().to("meta"), parameter.requires_grad)
        return parameter

    with register_module_parameter_registration_hook(hollow):
        yield


def name_origins(policy: nn.Module) -> None:
    for name, parameter in policy.named_parameters():
        if isinstance(parameter, Unloaded):
            parameter.origin, parameter.changes = name, parameter._version


def origins(models: nn.Module) -> dict[str, str]:
    """Return the policy's weight that each unloaded parameter of `models` starts from."""
    found = {}
    for name, parameter in models.named_parameters():
        if parameter.is_meta:
            origin = getattr(parameter, "origin", None)
            if origin is None or parameter._version != getattr(parameter, "changes", 0):
                raise InputError(
                    f"With backend.name=fsdp the policy has no values yet in models(), so '{name}' "
                    "can't be computed from it. Leave copies of the policy's layers as they are, "
                    "and build new layers for new values."
                )
            found[name] = origin
    return found
