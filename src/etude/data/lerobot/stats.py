"""The statistics with which lerobot's policies normalise, in its shapes and by its rules."""

import numpy as np

Stats = dict[str, np.ndarray]

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}


def measure(values: np.ndarray) -> Stats:
    """Describe an episode's [T] or [T, n] numbers, or the colours of its [T, H, W, 3] images."""
    count, shape = len(values), [-1]
    if values.ndim == 4:
        height, width = values.shape[1:3]
        sample = values[:: -(-count // 100), :: -(-height // 64), :: -(-width // 64)]
        rows, shape = sample.reshape(-1, 3) / 255, [3, 1, 1]
    else:
        rows = values.reshape(count, -1).astype(np.float64)
    found = {"min": rows.min(0), "max": rows.max(0), "mean": rows.mean(0), "std": rows.std(0)}
    found.update(zip(QUANTILES, np.quantile(rows, list(QUANTILES.values()), axis=0), strict=True))
    return {name: x.reshape(shape) for name, x in found.items()} | {"count": np.array([count])}


def merge(parts: Stats) -> Stats:
    """Join statistics that are stacked along their first axis."""
    counts = parts["count"][:, 0]
    mean = np.average(parts["mean"], 0, counts)
    variance = np.average(parts["std"] ** 2 + (parts["mean"] - mean) ** 2, 0, counts)
    found = {"min": parts["min"].min(0), "max": parts["max"].max(0), "mean": mean}
    found["std"] = np.sqrt(variance)
    # Quantiles can't be joined exactly. Like lerobot, take the outermost of the episodes'.
    for name, level in QUANTILES.items():
        found[name] = parts[name].min(0) if level <= 0.5 else parts[name].max(0)
    return found | {"count": counts.sum(keepdims=True)}


def extend(total: Stats | None, more: Stats) -> Stats:
    return merge({name: np.stack([total[name], more[name]]) for name in more}) if total else more
