"""`train.profile`: a timeline that Perfetto opens, and a table of where the time went."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from etude.core import store
from etude.core.timeline import Timeline


def write_trace(path: Path, timelines: dict[str, Timeline]) -> None:
    """Write Chrome's trace event format, with a process for each worker."""
    origin = min((span[2] for t in timelines.values() for span in t.spans), default=0.0)
    events: list[dict[str, Any]] = []
    for pid, (worker, timeline) in enumerate(timelines.items(), start=1):
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": worker}})
        threads: dict[str, int] = {}
        for thread, name, began, length in timeline.spans:
            place = {"pid": pid, "tid": threads.setdefault(thread, 1000 * pid + len(threads))}
            times = {"ts": round((began - origin) * 1e6, 1), "dur": round(length * 1e6, 1)}
            events.append({"ph": "X", "name": name, **place, **times})
        events += (
            {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": thread}}
            for thread, tid in threads.items()
        )
    store.write_text(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))


def where_time_went(timelines: dict[str, Timeline]) -> str:
    by_component: dict[str, list[Timeline]] = {}
    for worker, timeline in timelines.items():
        by_component.setdefault(worker.split()[0], []).append(timeline)
    lines = ["Where the time went, in seconds for each process:"]
    for component, parts in by_component.items():
        seconds: Counter[str] = sum((Counter(part.seconds) for part in parts), Counter())
        total = sum(seconds.values())
        spent = [
            f"{name} {value / len(parts):.2f} ({value / total:.0%})"
            for name, value in seconds.most_common()
            if value >= total / 200
        ]
        lines.append(f"  {component:<8}{', '.join(spent) or 'idle'}")
    return "\n".join(lines)
