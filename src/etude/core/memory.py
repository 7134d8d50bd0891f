"""Arrays that may be larger than memory, and how much of that there is."""

import contextlib
import mmap
import os
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np

_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def free_bytes(folder: Path | None = None) -> int:
    """Return what a folder's disk has free, or else what this process may still take of memory."""
    if folder is not None:
        return shutil.disk_usage(folder).free
    bounds = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with contextlib.suppress(OSError):
        found = re.findall(r"MemAvailable:\s+(\d+) kB", Path("/proc/meminfo").read_text())
        bounds += [int(size) * 1024 for size in found]
    for limit in _LIMITS:
        with contextlib.suppress(OSError, ValueError):
            bounds.append(int(Path(limit).read_text()))
    return min(bounds)


def zeros(rows: int, dtype: np.dtype, folder: Path | None) -> np.ndarray:
    """Return an array in memory, or in a nameless file that goes with it however a run ends."""
    if folder is None:
        return np.zeros(rows, dtype)
    size = max(1, rows * dtype.itemsize)
    with tempfile.TemporaryFile(dir=folder) as file:
        file.truncate(size)
        if hasattr(os, "posix_fallocate"):  # writing to a hole in a full disk kills the process
            os.posix_fallocate(file.fileno(), 0, size)
        mapped = mmap.mmap(file.fileno(), size)
    mapped.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(mapped, dtype, rows)
