"""Changes several files of a folder in an order that survives a crash."""

import shutil
from pathlib import Path

from etude.core.disk import sync

_DRAFTS = ".episode.partial"


def clear_drafts(root: Path) -> None:
    shutil.rmtree(root / _DRAFTS, ignore_errors=True)


def publish(root: Path, contents: dict[str, bytes]) -> None:
    """Replace files: the first before any other, and the last once all others are on disk.

    All are drafted before any is replaced, so a full disk as a rule changes nothing.
    """
    drafts = {name: root / _DRAFTS / str(number) for number, name in enumerate(contents)}
    changed = {new.parent for new in (root, *root.parents) if not new.exists()}
    try:
        (root / _DRAFTS).mkdir(parents=True, exist_ok=True)
        for name, draft in drafts.items():
            draft.write_bytes(contents[name])
            sync(draft)
        first, *middle, last = drafts
        for names in ([first], middle, [last]):
            for name in names:
                path = root / name
                changed |= {path.parent} | {new.parent for new in path.parents if not new.exists()}
                path.parent.mkdir(parents=True, exist_ok=True)
                drafts[name].replace(path)
            while changed:
                sync(changed.pop())
    finally:
        clear_drafts(root)
