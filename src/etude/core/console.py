"""Messages for the person at the terminal."""

import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out control characters, so that data or a model can't drive the terminal."""
    return _CONTROL.sub(lambda match: repr(match.group())[1:-1], text)


def say(message: str) -> None:
    """Print a notice. Standard output is left to results."""
    print(printable(message), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"Warning: {message}")


def show(result: str) -> None:
    """Print a result, with a stand-in for any character that the output can't encode."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(printable(result).encode(encoding, "replace").decode(encoding), flush=True)
