"""zeroRL's package and its README name some arguments differently. Both names work."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from etude.core.errors import InputError

T = TypeVar("T")


def also_named(**others: str) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Let a function take each keyword of `others` for the argument that it maps to."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(function)
        def renaming(*arguments: Any, **options: Any) -> T:
            for other in others.keys() & options.keys():
                if others[other] in options:
                    raise InputError(f"{other}= is another name for {others[other]}=. Give one.")
                options[others[other]] = options.pop(other)
            return function(*arguments, **options)

        return renaming

    return decorate
