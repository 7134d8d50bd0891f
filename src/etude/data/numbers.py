"""Lists of episodes as users write them, such as [0-9, 15]."""

import bisect
import re
from collections.abc import Iterable, Sequence

from etude.core.errors import InputError


def episode_numbers(
    entries: Iterable[int | str], known: Sequence[int], key: str, where: object
) -> list[int]:
    """Return those of the ascending `known` that the value of `key` names."""
    chosen = set[int]()
    for entry in map(str, entries):
        if not (span := re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", entry.replace(" ", ""))):
            raise InputError(f"{key}: '{entry}' is no episode. Write such as [0-9, 15].")
        first, last = int(span[1]), int(span[2] or span[1])
        named = known[bisect.bisect_left(known, first) : bisect.bisect_right(known, last)]
        if not named or (named[0], named[-1]) != (first, last):
            raise InputError(
                f"{key} names {entry}, and {where} has episodes {known[0]} to {known[-1]}. "
                "Choose among those."
            )
        chosen.update(named)
    return sorted(chosen)
