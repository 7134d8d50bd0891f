"""Nested dicts and tuples of arrays, as Dict and Tuple observations are."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

Path = tuple[Any, ...]


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` to each leaf of `tree` and the leaves at the same place in `others`."""
    if isinstance(tree, dict):
        return type(tree)(
            {key: tree_map(function, tree[key], *(o[key] for o in others)) for key in tree}
        )
    if isinstance(tree, tuple):
        return tuple(tree_map(function, *parts) for parts in zip(tree, *others, strict=True))
    return function(tree, *others)


def walk(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each leaf with the keys that lead to it."""
    if isinstance(tree, dict | tuple):
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from walk(child, (*path, key))
    else:
        yield path, tree


def leaves(tree: Any) -> list[Any]:
    return [leaf for _, leaf in walk(tree)]


def fill(template: Any, values: Iterable[Any]) -> Any:
    """Return `template` with its leaves replaced by `values`, in order."""
    remaining = iter(values)
    return tree_map(lambda _: next(remaining), template)


def pick(tree: Any, path: Path) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def spell(root: str, path: Path) -> str:
    """Write a path as Python would index it: obs['arm'][0]."""
    return root + "".join(f"[{key!r}]" for key in path)
