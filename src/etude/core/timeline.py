"""Records what this process spends its time on, once `start` has been called."""

import functools
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

_KEPT = 20_000  # spans of each name; later ones only add to the totals


@dataclass
class Timeline:
    spans: list[tuple[str, str, float, float]] = field(default_factory=list)
    """Each has its thread, its name, and its start and length in seconds of the wall clock."""
    seconds: defaultdict[str, float] = field(default_factory=functools.partial(defaultdict, float))
    """The total of each name, less the spans inside it."""
    busy: defaultdict[str, float] = field(default_factory=functools.partial(defaultdict, float))
    """The processor time that the process used during each name's spans."""
    counts: Counter[str] = field(default_factory=Counter)


_recording: Timeline | None = None
_threads = threading.local()


def start() -> None:
    global _recording
    _recording = Timeline()


def stop() -> Timeline:
    global _recording
    recorded, _recording = _recording, None
    return recorded or Timeline()


@contextmanager
def span(name: str) -> Iterator[None]:
    if (timeline := _recording) is None:
        yield
        return
    before, _threads.inside = getattr(_threads, "inside", 0.0), 0.0
    began, used = time.time(), time.process_time()
    try:
        yield
    finally:
        length = time.time() - began
        timeline.seconds[name] += length - _threads.inside
        _threads.inside = before + length
        timeline.busy[name] += time.process_time() - used
        timeline.counts[name] += 1
        if timeline.counts[name] <= _KEPT:
            timeline.spans.append((threading.current_thread().name, name, began, length))


def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` with a span around each call, or as it is, for a hot path."""
    if _recording is None:
        return function

    @functools.wraps(function, updated=())
    def recorded(*arguments: Any) -> Any:
        with span(name):
            return function(*arguments)

    return recorded
