"""Lets a model of the Qwen-VL family read images inside a layout.

Each patch of image number i stands in a sequence as the token -1 - i. So whatever shares equal
tokens shares equal images too, and a placeholder that the model itself wrote stays plain text.
"""

import io
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude.core.errors import InputError, first_line, require
from etude.policies.packing import Tokens, Tree

FAMILIES = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
Images = Sequence[bytes]
_KEPT_BYTES = 2**29  # an image is needed for its size, in sampling and in each update


def opened(file: bytes) -> Any:
    """Return an image upright and on white: what is transparent is often as black as the lines."""
    images, operations = require("PIL.Image", "llm"), require("PIL.ImageOps", "llm")
    upright = operations.exif_transpose(images.open(io.BytesIO(file))).convert("RGBA")
    return images.alpha_composite(images.new("RGBA", upright.size, "white"), upright).convert("RGB")


class Sight:
    """Turns image files into the patches that a model's vision tower takes."""

    def __init__(self, processor: Any, config: Any) -> None:
        self.processor, self.token = processor, int(config.image_token_id)
        self.merge = int(config.vision_config.spatial_merge_size)
        self._recent: dict[bytes, tuple[Tensor, Tensor]] = {}
        self._held = 0

    def patches(self, file: bytes) -> tuple[Tensor, Tensor]:
        """Return an image's [patches, values] and its [1, 3] grid."""
        if (made := self._recent.get(file)) is None:
            if self._held > _KEPT_BYTES:
                self._recent, self._held = {}, 0
            made = self._recent[file] = self._cut(file)
            self._held += len(file) + made[0].nbytes
        return made

    def _cut(self, file: bytes) -> tuple[Tensor, Tensor]:
        too_large = require("PIL.Image", "llm").DecompressionBombError
        try:
            made = self.processor(images=[opened(file)], return_tensors="pt")
        except (OSError, ValueError, SyntaxError, too_large) as error:
            reason = "it is no image file" if "identify" in str(error) else first_line(error)
            raise InputError(f"an image can't be read ({reason}). Save it as PNG.") from None
        return made["pixel_values"], made["image_grid_thw"]

    def shape(self, file: bytes) -> tuple[int, int]:
        """Return the rows and columns of tokens that an image becomes."""
        _, rows, columns = self.patches(file)[1][0].tolist()
        return rows // self.merge, columns // self.merge

    def repeats(self, tokens: Tokens, images: Images) -> list[int]:
        """Return how often the model reads each token: a placeholder, for all of its image."""
        if (found := list(tokens).count(self.token)) != len(images):
            raise InputError(
                f"the prompt has {len(images)} image(s), and its text {found} placeholder(s) for "
                "them. Remove the model's image token from the text, and keep data.chat on."
            )
        sizes = (rows * columns for rows, columns in map(self.shape, images))
        return [next(sizes) if token == self.token else 1 for token in tokens]

    def expand(self, tokens: Tokens, images: Images) -> list[int]:
        return np.repeat(tokens, self.repeats(tokens, images)).tolist()

    def __deepcopy__(self, memo: Any) -> "Sight":
        return self


class Album:
    """The images of one forward pass.

    Attributes:
        sequences: Those given, with each image's own token in place of the placeholder.
    """

    def __init__(self, sight: Sight, sequences: Sequence[Tokens], images: Sequence[Images]) -> None:
        self.sight, self.files = sight, list(dict.fromkeys(itertools.chain(*images)))
        self._patches = [sight.patches(file) for file in self.files]
        self._shapes = [sight.shape(file) for file in self.files]
        self.sequences = list(map(self._marked, sequences, images))

    def _marked(self, tokens: Tokens, images: Images) -> list[int]:
        marked, end = list(tokens), 0
        for number in map(self.files.index, images):
            rows, columns = self._shapes[number]
            start = marked.index(self.sight.token, end)
            end = start + rows * columns
            marked[start:end] = [-1 - number] * (end - start)
        return marked

    def positions(self, sequence: Tokens) -> Tensor:
        """Return [3, length]. An image's tokens count by row and column, and text in all three."""
        parts, at = [], 0
        for kind, run in itertools.groupby(sequence, lambda token: min(token, 0)):
            if kind:
                shape = (1, *self._shapes[-1 - kind])
                places = torch.stack(torch.meshgrid(*map(torch.arange, shape), indexing="ij"))
            else:
                places = torch.arange(len(list(run))).expand(3, -1)
            parts.append(at + places.flatten(1))
            at = int(parts[-1].max()) + 1
        return torch.cat(parts, 1)

    def inputs(self, body: Any, tree: Tree) -> dict[str, Any]:
        """Return the arguments of `body.language_model` for a tree of `sequences`."""
        device, is_patch = tree.tokens.device, tree.tokens < 0
        positions = torch.zeros(3, len(tree.tokens), dtype=torch.long)
        ends = {path[-1]: (path, tokens) for path, tokens in zip(tree.paths, self.sequences)}  # noqa: B905
        for path, tokens in ends.values():
            positions[:, path] = self.positions(tokens)
        embedded = body.get_input_embeddings()(tree.tokens.clamp(min=0))
        inputs = {"position_ids": positions[:, None].to(device), "inputs_embeds": embedded[None]}
        if not self.files:
            return inputs | {"inputs_embeds": (embedded + _nothing_seen(body))[None]}
        pixels, grids = (torch.cat(x).to(device) for x in zip(*self._patches, strict=True))
        seen = body.get_image_features(pixels, grids, return_dict=True)
        order = [-1 - token for token, _ in itertools.groupby(tree.tokens.tolist()) if token < 0]

        def in_order(features: Sequence[Tensor]) -> Tensor:
            return torch.cat([features[number] for number in order]).to(embedded.dtype)

        embedded = embedded.masked_scatter(is_patch[:, None], in_order(seen.pooler_output))
        if deeper := seen.get("deepstack_features"):  # Qwen3-VL adds these to its first layers
            inputs["visual_pos_masks"] = is_patch[None]
            inputs["deepstack_visual_embeds"] = list(map(in_order, deeper))
        return inputs | {"inputs_embeds": embedded[None]}


def _nothing_seen(body: Any) -> Any:
    """Return a 0 that reaches the vision tower, as every rank must send the same gradients."""
    trained = (p for p in body.visual.parameters() if p.requires_grad and torch.is_grad_enabled())
    return sum(p.flatten()[:0].sum() for p in trained)
