"""Cuts a sequence into consecutive parts, for workers, ranks and micro-batches."""

import bisect
import itertools
from collections.abc import Sequence


def evenly(items: range, parts: int) -> list[range]:
    """Return parts whose lengths differ by at most one, the longer ones first."""
    size, extra = divmod(len(items), parts)
    edges = [part * size + min(part, extra) for part in range(parts + 1)]
    return [range(items.start + a, items.start + b) for a, b in itertools.pairwise(edges)]


def greedily(costs: Sequence[int], most: float, longest: int | None = None) -> list[range]:
    """Return the fewest parts of at most `most` cost and `longest` items. A dearer one is alone."""
    totals, parts, start = [0, *itertools.accumulate(costs)], [], 0
    while start < len(costs):
        stop = max(bisect.bisect_right(totals, totals[start] + most) - 1, start + 1)
        parts.append(range(start, min(stop, start + (longest or len(costs)))))
        start = parts[-1].stop
    return parts


def balanced(costs: Sequence[int], parts: int, longest: int | None = None) -> list[range]:
    """Return `parts` parts of at most `longest` items, of which the dearest is as cheap as can be.

    A part is empty only if there are fewer items than parts.
    """
    if len(set(costs)) <= 1:
        return evenly(range(len(costs)), parts)
    bound = bisect.bisect_left(
        range(sum(costs)), True, key=lambda most: len(greedily(costs, most, longest)) <= parts
    )
    found = greedily(costs, bound, longest)
    while len(found) < min(parts, len(costs)):
        index = max(range(len(found)), key=lambda i: len(found[i]))
        found[index : index + 1] = evenly(found[index], 2)
    return found + [range(len(costs), len(costs))] * (parts - len(found))


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), max(a.start, b.start, min(a.stop, b.stop)))
