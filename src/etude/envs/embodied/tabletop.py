"""Pick the named block and put it on the named plate, seen from above and drawn without OpenGL.

Blocks and plates lie at random, and the state holds only the gripper. Letting go of a block over
any plate ends the episode, so without the image or the instruction only one try in nine is right.
"""

import numpy as np

from etude.core import seeds as seeding
from etude.core.embodiment import Embodiment, Observation, pack_texts
from etude.core.errors import InputError
from etude.envs.embodied.scenes import Scenes, Stepped

_BLOCKS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}
_PLATES = {"yellow": (200, 200, 0), "cyan": (0, 200, 200), "pink": (200, 0, 200)}
_FINGERS = (130, 130, 130)
_TASKS = [(block, plate) for block in _BLOCKS for plate in _PLATES]
_INSTRUCTIONS = pack_texts(f"put the {b} block on the {p} plate" for b, p in _TASKS)

# Lengths are in sides of the table. Things lie in different cells of a 3 × 3 grid.
_CELLS = np.array([(x, y) for x in (0.18, 0.5, 0.82) for y in (0.18, 0.5, 0.82)])
_JITTER, _SPEED, _GRASP, _ON_PLATE = 0.05, 0.1, 0.09, 0.11
_BLOCK, _PLATE, _RIM = 0.05, 0.11, 0.035
_PICTURE = 96

# Each shape is the product of a mask in x and one in y: blocks, plates, their holes, two fingers.
_OWNERS = [0, 1, 2, 3, 4, 5, 3, 4, 5, 6, 6]
_OFFSETS = np.array([(0, 0)] * 9 + [(-0.07, 0), (0.07, 0)], np.float32)
_HALVES = np.array(
    [(_BLOCK,) * 2] * 3 + [(_PLATE,) * 2] * 3 + [(_PLATE - _RIM,) * 2] * 3 + [(0.016, 0.03)] * 2,
    np.float32,
)
_COLOURS = np.array([*_BLOCKS.values(), *[*_PLATES.values()] * 2, *[_FINGERS] * 2], np.float32)
_COLOURS[6:9] *= -1


class Tabletop(Scenes):
    """An action is a move in x and y, and a grip that closes above 0. Success is worth 1."""

    has_expert, limit = True, 40
    tasks = [f"{block}-on-{plate}" for block, plate in _TASKS]  # noqa: RUF012

    def __init__(self, count: int, size: int = 32) -> None:
        super().__init__(count)
        if not isinstance(size, int) or size < 16:
            raise InputError(f"env.kwargs.size={size} shows nothing. Give 16 pixels or more.")
        self.size = size
        self.embodiment = Embodiment(
            cameras={"top": [size, size]},
            state_size=3,
            action_size=3,
            fps=10,
            state_names=["x", "y", "holding"],
            action_names=["dx", "dy", "grip"],
            action_units=["0.1 table", "0.1 table", "1"],
            action_mode="relative",
            action_low=[-1.0] * 3,
            action_high=[1.0] * 3,
        )
        self.places = np.zeros((count, 7, 2), np.float32)
        """Of three blocks, three plates and the gripper."""
        self.held, self.task = np.zeros((2, count), np.int64)

    def reset(self, rows: np.ndarray, seeds: np.ndarray, tasks: np.ndarray) -> None:
        draws = seeding.keys(0, seeds[:, None] * 32 + np.arange(23)) / 2**63
        cells = _CELLS[draws[:, :9].argsort(1)[:, :7]]
        self.places[rows] = cells + (2 * draws[:, 9:].reshape(-1, 7, 2) - 1) * _JITTER
        self.held[rows], self.task[rows] = -1, tasks

    def step(self, rows: np.ndarray, actions: np.ndarray) -> Stepped:
        places, held, each = self.places[rows], self.held[rows], np.arange(len(rows))
        hand = np.clip(places[:, 6] + _SPEED * np.clip(actions[:, :2], -1, 1), 0, 1)
        places[:, 6], carrying, closed = hand, held >= 0, actions[:, 2] > 0
        places[each[carrying], held[carrying]] = hand[carrying]
        distances = np.abs(places[:, :6] - hand[:, None]).max(2)
        block, plate = distances[:, :3].argmin(1), distances[:, 3:].argmin(1)
        placed = carrying & ~closed & (distances[each, 3 + plate] < _ON_PLATE)
        success = placed & (held * 3 + plate == self.task[rows])
        within_reach = np.where(distances[each, block] < _GRASP, block, -1)
        self.places[rows] = places
        self.held[rows] = np.where(closed, np.where(carrying, held, within_reach), -1)
        return success.astype(np.float32), placed, np.zeros_like(placed), success

    def advise(self, rows: np.ndarray) -> np.ndarray:
        places, held, (block, plate) = (
            self.places[rows],
            self.held[rows],
            divmod(self.task[rows], 3),
        )
        has_it = held == block
        way = places[np.arange(len(rows)), np.where(has_it, 3 + plate, block)] - places[:, 6]
        steps = np.abs(way).max(1) / _SPEED
        move = way / _SPEED / np.maximum(steps, 1)[:, None]
        closes = np.where(has_it, steps > 1, (steps <= 1) & (held < 0))
        # A wrong block must not be let go over a plate.
        ahead = (places[:, 6] + _SPEED * move)[:, None]
        closes |= (held >= 0) & ~has_it & (np.abs(places[:, 3:6] - ahead).max(2) < _ON_PLATE).any(1)
        return np.column_stack([move, np.where(closes, 1, -1)]).astype(np.float32)

    def observe(self, rows: np.ndarray) -> Observation:
        state = np.column_stack([self.places[rows, 6], self.held[rows] >= 0]).astype(np.float32)
        images = {"top": self._painted(rows, self.size)}
        return {"images": images, "state": state, "instruction": _INSTRUCTIONS[self.task[rows]]}

    def draw(self, rows: np.ndarray) -> np.ndarray:
        return self._painted(rows, _PICTURE)

    def _painted(self, rows: np.ndarray, size: int) -> np.ndarray:
        """Add up the shapes' light, by how much of each pixel they cover."""
        centres = (self.places[rows][:, _OWNERS] + _OFFSETS)[..., None] * size
        pixels, halves = np.arange(size, dtype=np.float32), _HALVES[..., None] * size
        cover = np.minimum(centres + halves, pixels + 1) - np.maximum(centres - halves, pixels)
        across, down = np.maximum(cover, 0).transpose(2, 0, 1, 3)
        lit = np.repeat(across, 3, 2) * np.tile(_COLOURS, size)
        image = np.ascontiguousarray(down.transpose(0, 2, 1)) @ lit
        return image.clip(0, 255, out=image).astype(np.uint8).reshape(-1, size, size, 3)
