"""Chooses among a format's episodes, and says where each ends and what its steps are worth."""

from collections.abc import Iterator

import numpy as np
from gymnasium import Space

from etude.core.console import warn
from etude.core.errors import InputError, suggest
from etude.core.spaces import require_supported, space_tree
from etude.core.tree import fill, walk
from etude.data.numbers import episode_numbers
from etude.data.transitions import fitting
from etude.data.transitions.base import Episode, Transitions
from etude.data.transitions.reader import Reader, Stored, until


def _require_columns(reader: Reader, sparse: bool) -> None:
    if reader.success_key is None and (sparse or reader.config.keep == "successes"):
        why = "A sparse reward" if sparse else "data.keep=successes"
        raise InputError(
            f"{why} needs a success flag, and {reader.path} has none. Set data.success_key to what "
            f"is above 0 at a success. {suggest('success', reader.names)}".strip()
        )
    if reader.reward_key is None and not sparse:
        hint = suggest(reader.success_key or "reward", reader.names)
        raise InputError(
            f"{reader.path} has no rewards. Name them with data.reward_key. {hint}".strip()
        )


class Selection(Transitions):
    """Opening checks all but the observations, which are checked as they are read."""

    def __init__(self, reader: Reader, spaces: tuple[Space, Space] | None, sparse: bool) -> None:
        self._reader, self._config, self._sparse = reader, reader.config, sparse
        name, stated = str(reader.path), reader.action_space
        _require_columns(reader, sparse)
        if spaces is None:
            self.observation_space = fitting.without_text(reader.observation_space)
            if not fitting.parts_of(self.observation_space):
                raise InputError(f"{name} has no observations that are numbers. Record some.")
        else:
            require_supported(*spaces)
            self.observation_space, self.action_space = spaces
            if stated is not None:
                fitting.match_actions(stated, self.action_space, name)
        self._layout = space_tree(self.observation_space)
        self._sources = fitting.match_observations(
            reader.observation_space, self.observation_space, name
        )
        self._numbers: list[int] = []
        self.rows, seen = 0, fitting.ActionRange(stated)
        for number, stored, steps in self._survey():
            where, known = reader.where(number), spaces[1] if spaces else stated
            self._rewards(stored, steps, where)
            action = stored.action[:steps]
            if known is not None:
                action = fitting.fit_actions(action, known, where)
            if spaces is None:
                seen.add(action, where)
            self._numbers.append(number)
            self.rows += steps + 1
        if spaces is None:
            self.action_space = seen.space()

    def _survey(self) -> Iterator[tuple[int, Stored, int]]:
        """Yield the episodes to use, with their steps."""
        reader, config = self._reader, self._config
        numbers = (
            episode_numbers(config.episodes, reader.numbers, "data.episodes", reader.path)
            or reader.numbers
        )
        kept, successes, late = 0, 0, 0
        for number, stored in zip(numbers, reader.read(numbers), strict=True):
            end = until(stored.terminated | stored.truncated)
            won = stored.success is not None and bool(stored.success[:end].any())
            if (steps := self._ending(stored)[0]) and (won or config.keep == "all"):
                yield number, stored, steps
                kept, successes = kept + 1, successes + won
                late += len(stored.action) > end + 1
                if kept == config.limit:
                    break
        if not successes and (self._sparse or config.keep == "successes"):
            raise InputError(
                f"'{reader.success_key}' marks no success in the chosen episodes of {reader.path}. "
                "Choose others, record some that succeed, or set data.success_key."
            )
        if not kept:
            raise InputError(
                f"The chosen episodes of {reader.path} hold no step whose outcome is known. "
                "Choose longer ones. If they terminated, set data.time_limit above their length."
            )
        if late:
            warn(f"{late} episodes of {reader.path} go on after they are done. That is left out.")
        if config.limit and kept < config.limit:
            warn(f"data.limit is {config.limit}, and {reader.path} has only {kept} to use.")

    def _ending(self, stored: Stored) -> tuple[int, bool]:
        """Return the steps to use, and whether the last terminates."""
        steps = until(stored.terminated | stored.truncated)
        if self._sparse and stored.success is not None and stored.success[:steps].any():
            return until(stored.success), True
        if steps and stored.terminated[steps - 1]:
            return steps, True
        return max(0, min(steps, len(stored.action) + stored.closed - 1)), False

    def _rewards(self, stored: Stored, steps: int, where: str) -> np.ndarray:
        values = stored.success if self._sparse else stored.reward
        assert values is not None
        scaled = values[:steps].astype(np.float64) * self._config.reward_scale
        return fitting.finite(scaled + self._config.reward_shift, "the reward", where)

    def episodes(self) -> Iterator[Episode]:
        for number, stored in zip(self._numbers, self._reader.read(self._numbers), strict=True):
            where, (steps, terminated) = self._reader.where(number), self._ending(stored)
            count, parts = min(steps + 1, len(stored.action) + stored.closed), []
            for path, space in walk(self._layout):
                values = stored.observe(self._sources[path], count)
                if count == steps:  # it terminated, so what came next has no value
                    values = np.concatenate([values, values[-1:]])
                parts.append(fitting.fit_observations(values, space, path, where))
            action = fitting.fit_actions(stored.action[:steps], self.action_space, where)
            reward = self._rewards(stored, steps, where)
            yield Episode(fill(self._layout, parts), action, reward, terminated)

    def fingerprint(self) -> str:
        return self._reader.fingerprint()
