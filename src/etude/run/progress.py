"""Shows how training goes: a bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections import deque
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from etude.core.console import say
from etude.run.loop import Budget, Position

_SECONDS_BETWEEN_LINES = 10


class ProgressDisplay:
    def __init__(self, budget: Budget, position: Position) -> None:
        self._budget, self._position = budget, position
        self._history = deque([self._now()], maxlen=20)
        self._recent: dict[str, deque[float]] = {n: deque(maxlen=5) for n in ("reward", "success")}
        self._last_line = -float("inf")
        self._bar: Progress | None = None
        self._ends = bool(budget.steps or budget.iterations)
        if sys.stderr.isatty() and self._ends:
            columns = (BarColumn(20), TaskProgressColumn(), TextColumn("{task.description}"))
            self._bar = Progress(*columns, console=Console(stderr=True), refresh_per_second=2)
            self._task = self._bar.add_task("starting", total=1)
            self._bar.start()

    def _now(self) -> tuple[float, int, float]:
        return time.monotonic(), self._position.steps, self._budget.spent(self._position)

    def log(self, metrics: dict[str, Any]) -> None:
        self._history.append(self._now())
        seconds, steps, gained = (
            b - a for a, b in zip(self._history[0], self._history[-1], strict=True)
        )
        now, _, spent = self._history[-1]
        for name, values in self._recent.items():
            if metrics.get(name) is not None:
                values.append(metrics[name])
        if not (self._bar or spent >= 1 or now - self._last_line >= _SECONDS_BETWEEN_LINES):
            return
        self._last_line = now
        left = timedelta(seconds=round(max(0, 1 - spent) * seconds / gained) if gained else 0)
        speed = steps / seconds
        parts = [f"{name} {sum(v) / len(v):.4g}" for name, v in self._recent.items() if v]
        if not parts and metrics.get("loss") is not None:  # learning from data has no reward
            parts = [f"loss {metrics['loss']:.4g}"]
        pace = [f"{speed:,.{0 if speed > 100 else 1}f} steps/s", f"{left} left"]
        text = "  ".join(parts + pace if self._ends else parts)
        if self._bar:
            self._bar.update(self._task, completed=spent, description=text)
        else:
            place = f"iteration {metrics['iteration']}  steps {metrics['steps']:,}"
            say(f"{min(spent, 1):4.0%}  {place}  {text}" if self._ends else f"{place}  {text}")

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
