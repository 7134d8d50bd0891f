"""A pretrained vision encoder as a backbone, which all cameras share."""

from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import nn

from etude.core import store
from etude.core.embodiment import Observation
from etude.core.errors import DamagedError, InputError
from etude.policies.embodied.loading import image_settings, load_model, repeated_layers
from etude.policies.embodied.network import Backbone, Features, Origin
from etude.policies.embodied.pixels import Pixels
from etude.policies.pretrained import Files

_CONVOLUTIONAL = ("resnet", "convnext")
_OF_ONE_SIZE = ("vit", "siglip_vision_model", "clip_vision_model")  # unless they are told otherwise
ENCODERS = (*_CONVOLUTIONAL, "dinov2", "dinov2_with_registers", *_OF_ONE_SIZE)


class Encoder(Backbone):
    """Sees the whole image as a square: a classifier's crop would hide the edge of the table."""

    def __init__(self, files: Files, config: Any, image_size: int | None, origin: Origin) -> None:
        super().__init__()
        self.settings = image_settings(files)
        if not self.settings:
            raise DamagedError(
                f"The model {files.name} has no preprocessor_config.json, which says how its "
                "images are normalised. Save its image processor into the same folder."
            )
        self.pixels, kind = Pixels(self.settings), config.model_type
        self.side = image_size or _own_side(self.settings) or getattr(config, "image_size", 224)
        self.patch = None if kind in _CONVOLUTIONAL else config.patch_size
        if self.patch and self.side % self.patch:
            raise InputError(
                f"An image of side {self.side} can't be cut into this encoder's patches of "
                f"{self.patch}. Set policy.image_size to a multiple of {self.patch}."
            )
        self.channels = config.hidden_size if self.patch else config.hidden_sizes[-1]
        self.options = {"interpolate_pos_encoding": True} if kind in _OF_ONE_SIZE else {}
        if kind == "siglip_vision_model":
            config.vision_use_head = False
        pooling = {"add_pooling_layer": False} if kind == "vit" else {}
        self.model = load_model(
            files, transformers.AutoModel, config, "vision encoder", origin, **pooling
        )

    def train(self, mode: bool = True) -> Self:
        """With batch statistics or dropout, acting and learning would disagree."""
        return super().train(False)

    def forward(self, obs: Observation) -> Features:
        images, size = obs["images"], (self.side, self.side)
        pixels = torch.cat([self.pixels(image, size) for image in images.values()])
        hidden = self.model(pixel_values=pixels, **self.options).last_hidden_state.float()
        if self.patch:
            cells = self.side // self.patch
            grids = hidden[:, -(cells**2) :].unflatten(1, (cells, cells))  # class tokens go first
        else:
            grids = hidden.permute(0, 2, 3, 1)
        return {"grids": dict(zip(images, grids.unflatten(0, (len(images), -1)), strict=True))}

    def blocks(self) -> list[nn.Module]:
        if self.patch:
            return repeated_layers(self.model)
        return [layer for stage in self.model.encoder.stages for layer in stage.layers]

    def save_assets(self, folder: Path) -> None:
        self.model.config.save_pretrained(folder)
        store.write_json(folder / "preprocessor_config.json", self.settings)


def _own_side(settings: dict[str, Any]) -> int | None:
    size = (settings.get("do_center_crop") and settings.get("crop_size")) or settings.get("size")
    return size.get("height") or size.get("shortest_edge") if isinstance(size, dict) else size
