"""Where an arm's tip is, and which small change of its joints moves it somewhere."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from etude.core.errors import InputError, first_line, suggest

Vector = Sequence[float] | np.ndarray
X, Y, Z = (1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0)


def rotation(vector: Vector) -> np.ndarray:
    """Return the matrix of a turn about a vector, by its length."""
    x, y, z = vector
    if (angle := np.sqrt(x * x + y * y + z * z)) < 1e-12:
        return np.eye(3)
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]]) / angle
    return np.eye(3) + np.sin(angle) * cross + (1 - np.cos(angle)) * cross @ cross


def rotation_vector(matrix: np.ndarray) -> np.ndarray:
    """The inverse of `rotation`."""
    sines = (matrix - matrix.T)[[2, 0, 1], [1, 2, 0]] / 2
    sine, cosine = np.linalg.norm(sines), (np.trace(matrix) - 1) / 2
    if sine > 1e-6:
        return sines * np.arctan2(sine, cosine) / sine
    if cosine > 0:
        return sines
    return np.pi * np.linalg.eigh(matrix + matrix.T)[1][:, -1]


def frame(xyz: Vector = (0, 0, 0), rpy: Vector = (0, 0, 0)) -> np.ndarray:
    """Return [4, 4] for an origin as URDF gives it: roll, pitch and yaw about fixed axes."""
    roll, pitch, yaw = (rotation(turn) for turn in np.diag(rpy))
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = yaw @ pitch @ roll, xyz
    return pose


def difference(goal: np.ndarray, pose: np.ndarray) -> np.ndarray:
    """Return [6], the shift and the turn along the base's axes that lead from `pose` to `goal`."""
    turn = rotation_vector(goal[:3, :3] @ pose[:3, :3].T)
    return np.concatenate([goal[:3, 3] - pose[:3, 3], turn])


def moved(pose: np.ndarray, change: np.ndarray) -> np.ndarray:
    """The inverse of `difference`. A change of three numbers is a shift alone."""
    goal = pose.copy()
    goal[:3, 3] += change[:3]
    if len(change) > 3:
        goal[:3, :3] = rotation(change[3:]) @ pose[:3, :3]
    return goal


@dataclass(frozen=True)
class Link:
    origin: np.ndarray
    """[4, 4]: the joint's frame, in that of the joint before it."""
    axis: Vector = Z
    slides: bool = False


class Chain:
    def __init__(self, links: Sequence[Link], tip: np.ndarray | None = None) -> None:
        self.links, self._tip = list(links), np.eye(4) if tip is None else tip

    @classmethod
    def from_dh(cls, rows: Iterable[Vector], tip: np.ndarray | None = None) -> "Chain":
        """Take Craig's modified parameters: a, alpha, d and the offset of theta."""
        origins = (
            frame((a, 0, 0), (alpha, 0, 0)) @ frame((0, 0, d), (0, 0, theta))
            for a, alpha, d, theta in rows
        )
        return cls([Link(origin) for origin in origins], tip)

    @classmethod
    def from_urdf(cls, path: Path, tip: str | None) -> "Chain":
        """Take the joints from the root to the link `tip`."""
        try:
            joints = ElementTree.parse(path).findall("joint")
            leading = {_attribute(joint, "child", "link", ""): joint for joint in joints}
            if tip not in leading:
                raise InputError(
                    f"Set the arm's `tip` to a link of {path}. {suggest(tip or '', leading)}"
                )
            found: list[ElementTree.Element] = []
            while tip in leading:
                found.insert(0, leading.pop(tip))
                tip = _attribute(found[0], "parent", "link", "")
            links, origin = [], np.eye(4)
            for joint in found:
                origin = origin @ frame(*(_vector(joint, "origin", k) for k in ("xyz", "rpy")))
                if (kind := joint.get("type")) != "fixed":
                    axis = _vector(joint, "axis", "xyz", "1 0 0")
                    links.append(Link(origin, axis / np.linalg.norm(axis), kind == "prismatic"))
                    origin = np.eye(4)
        except InputError:
            raise
        except (OSError, ValueError, ElementTree.ParseError) as error:
            raise InputError(
                f"Can't read {path} ({first_line(error)}). Give a URDF file, without xacro."
            ) from None
        return cls(links, origin)

    def extended(self, offset: Vector) -> "Chain":
        return Chain(self.links, self._tip @ frame(offset))

    def _frames(self, positions: np.ndarray) -> list[np.ndarray]:
        poses = [np.eye(4)]
        for link, position in zip(self.links, positions, strict=True):
            motion, along = np.eye(4), np.multiply(link.axis, position)
            if link.slides:
                motion[:3, 3] = along
            else:
                motion[:3, :3] = rotation(along)
            poses.append(poses[-1] @ link.origin @ motion)
        return [*poses[1:], poses[-1] @ self._tip]

    def tip(self, positions: np.ndarray) -> np.ndarray:
        """Return its pose [4, 4] in the base's frame."""
        return self._frames(positions)[-1]

    def _jacobian(self, frames: list[np.ndarray]) -> np.ndarray:
        joints = np.array(frames[:-1])
        axes = np.einsum("nij,nj->ni", joints[:, :3, :3], [link.axis for link in self.links])
        sweeps = np.cross(axes, frames[-1][:3, 3] - joints[:, :3, 3])
        slides = np.array([[link.slides] for link in self.links])
        return np.hstack([np.where(slides, axes, sweeps), axes * ~slides]).T

    def reach(self, positions: np.ndarray, goal: np.ndarray, turning: float = 1.0) -> np.ndarray:
        """Return positions near these that bring the tip toward a pose, by damped least squares.

        Args:
            turning: How many metres a radian of error counts for.
        """
        weights = np.repeat([1.0, turning], 3)
        for _ in range(2):
            frames = self._frames(positions)
            jacobian = weights[:, None] * self._jacobian(frames)
            error = weights * difference(goal, frames[-1])
            damped = jacobian @ jacobian.T + 1e-4 * np.eye(6)
            positions = positions + jacobian.T @ np.linalg.solve(damped, error)
        return positions


def _attribute(joint: ElementTree.Element, tag: str, name: str, default: str) -> str:
    return default if (found := joint.find(tag)) is None else found.get(name, default)


def _vector(joint: ElementTree.Element, tag: str, name: str, default: str = "0 0 0") -> np.ndarray:
    return np.array(_attribute(joint, tag, name, default).split(), float).reshape(3)
