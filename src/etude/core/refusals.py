"""Checks that are written as a table."""

from collections.abc import Mapping

from etude.core.errors import InputError


def refuse_first(refusals: Mapping[str, object]) -> None:
    """Raise the first message whose condition holds."""
    for message, holds in refusals.items():
        if holds:
            raise InputError(message)
