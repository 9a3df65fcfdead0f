"""The files under SOT_CACHE_DIR. The folder may be one of the user's, so only ours are touched."""

import contextlib
import re
import time
from pathlib import Path

from sot import flags

_RUNTIME = re.compile(r"runtime-[0-9a-f]{16}(\.\d+)?\.(so|log|lock|partial)")
_LOOPS = re.compile(r"loop_[0-9a-f]{24}|loops-[0-9a-f]{16}(\.\d+)?\.(c|so|log|lock|partial)")
_IN_USE_SECONDS = 60
"""A younger file may belong to a build that another process is waiting for."""


def files() -> list[Path]:
    folder = flags.SOT_CACHE_DIR.get()
    found = [path for path in folder.glob("runtime-*") if _RUNTIME.fullmatch(path.name)]
    return found + [path for path in folder.glob("loops/loop*") if _LOOPS.fullmatch(path.name)]


def size() -> int:
    return sum(length for _, length, _ in _by_age())


def _by_age() -> list[tuple[float, int, Path]]:
    found = []
    for path in files():
        with contextlib.suppress(FileNotFoundError):  # Another process may be pruning too.
            status = path.lstat()
            found.append((status.st_mtime, status.st_size, path))
    return sorted(found)


def clear() -> int:
    """Delete every file, and return how many there were."""
    found = files()
    for path in found:
        path.unlink(missing_ok=True)
    return len(found)


def prune() -> None:
    """Delete the oldest loops until the cache fits SOT_CACHE_LIMIT."""
    found = _by_age()
    excess = sum(length for _, length, _ in found) - (flags.SOT_CACHE_LIMIT.get() << 20)
    for written, length, path in found:
        if excess <= 0 or written > time.time() - _IN_USE_SECONDS:
            return
        if _LOOPS.fullmatch(path.name) and path.suffix != ".lock":
            with contextlib.suppress(OSError):
                path.unlink()
                excess -= length
