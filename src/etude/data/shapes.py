"""Generated pictures of one coloured shape in a corner, such as "red cross, top left"."""

import functools
import itertools

import torch
from torch import Tensor

from etude.core.rng import Rng

SIDE = 8
_COLOURS = {
    "red": (1, 0, 0),
    "green": (0, 1, 0),
    "blue": (0, 0, 1),
    "yellow": (1, 1, 0),
    "cyan": (0, 1, 1),
    "magenta": (1, 0, 1),
}
_SHAPES = {
    "square": "### ### ###",
    "triangle": "#.. ##. ###",
    "plus": ".#. ### .#.",
    "cross": "#.# .#. #.#",
}
_PLACES = {"top left": (0, 0), "top right": (0, 4), "bottom left": (4, 0), "bottom right": (4, 4)}
_OFFSETS = list(itertools.product((0, 1), repeat=2))  # within the corner; no prompt speaks of it

TRAITS = {"colour": list(_COLOURS), "shape": list(_SHAPES), "place": list(_PLACES)}
WORDS = [*_COLOURS, *_SHAPES, "top", "bottom", "left", "right"]


def rows() -> list[dict[str, str]]:
    """Return every prompt, with its traits as columns."""
    each = (dict(zip(TRAITS, row, strict=True)) for row in itertools.product(*TRAITS.values()))
    return [{"prompt": "{colour} {shape}, {place}".format(**row), **row} for row in each]


@functools.cache
def pictures() -> Tensor:
    """Return all that there are, as uint8 [colour, shape, place, offset, H, W, 3]."""
    drawn = []
    for colour, shape, (top, left), (down, right) in itertools.product(
        _COLOURS.values(), _SHAPES.values(), _PLACES.values(), _OFFSETS
    ):
        mask = torch.tensor([[dot == "#" for dot in line] for line in shape.split()])
        picture = torch.zeros(SIDE, SIDE, 3, dtype=torch.uint8)
        picture[top + down :, left + right :][:3, :3] = mask[..., None] * torch.tensor(colour) * 255
        drawn.append(picture)
    return torch.stack(drawn).unflatten(0, (*map(len, TRAITS.values()), len(_OFFSETS)))


def examples(asked: list[dict[str, str]], keys: Tensor, looseness: float) -> Tensor:
    """Return a picture for each row. Each trait is drawn at random with the chance `looseness`."""
    rng, every = Rng(keys), pictures()
    named = torch.tensor([[known.index(row[t]) for t, known in TRAITS.items()] for row in asked])
    random = (rng.uniform(4) * torch.tensor(every.shape[:4])).long()
    traits = random[:, :3].where(rng.uniform(3) < looseness, named)
    return every[*traits.T, random[:, 3]]
