"""What every `transformers` model needs before it can be a part of an embodied network."""

from typing import Any

import transformers
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto.image_processing_auto import get_image_processor_config

from etude.core.errors import InputError
from etude.policies.embodied.network import Origin
from etude.policies.pretrained import Files


def load_model(
    files: Files, auto: Any, config: Any, kind: str, origin: Origin, **arguments: Any
) -> Any:
    """Return a model in eval mode. One of Etude's own folders gives only its shape."""
    if getattr(config, "quantization_config", None):
        raise InputError(f"{files.name} is quantised. Give the {kind} that it was made from.")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # or it lists the heads that are left unread
    try:
        weights = origin.weights and origin.folder is None
        model = files.model(auto, config, kind, weights=weights, **arguments)
    finally:
        transformers.logging.set_verbosity(verbosity)
    _buffers_to_parameters(model)
    return model.eval()


def _buffers_to_parameters(model: nn.Module) -> None:
    """Batch norm's statistics are pretrained too, and a sharded network loads only parameters."""
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_floating_point() and name not in module._non_persistent_buffers_set:
                setattr(module, name, nn.Parameter(buffer, requires_grad=False))


def repeated_layers(model: nn.Module) -> list[nn.Module]:
    """Return the outermost modules that `transformers` itself would recompute."""
    if isinstance(model, GradientCheckpointingLayer):
        return [model]
    return [layer for child in model.children() for layer in repeated_layers(child)]


def image_settings(files: Files) -> dict[str, Any]:
    """Return the image processor's config, or nothing. Building one may need torchvision."""
    return get_image_processor_config(files.name, local_files_only=files.local)
