"""The files under SOT_CACHE_DIR. The folder may be one of the user's, so only ours are touched."""

import contextlib
import os
import re
import stat
import time
from pathlib import Path

from sot import flags

_RUNTIME = re.compile(r"runtime-[0-9a-f]{16}(\.\d+)?\.(so|log|lock|partial)")
_LOOPS = re.compile(r"loop_[0-9a-f]{24}|loops-[0-9a-f]{16}(\.\d+)?\.(c|so|log|lock|partial)")
_IN_USE_SECONDS = 60
"""A younger file may belong to a build that another process is waiting for."""


def make_folder(folder: Path) -> None:
    """Whatever the umask, others cannot write to what this makes."""
    if not folder.parent.exists():
        make_folder(folder.parent)
    folder.mkdir(0o755, exist_ok=True)


def require_private(library: Path) -> None:
    """Raise PermissionError if another user could have put code at this path, or still could."""
    real = library.resolve()
    for path in filter(Path.exists, (library.parent, real.parent, real)):
        status = path.stat()
        if status.st_uid not in (0, os.geteuid()):
            problem, remedy = "belongs to another user", "set SOT_CACHE_DIR to a folder of yours"
        elif _lets_others_write(status):
            problem, remedy = "can be written by other users", "run `chmod go-w` on it"
        else:
            continue
        raise PermissionError(f"no code is loaded from {path}, which {problem}; {remedy}")


def _lets_others_write(status: os.stat_result) -> bool:
    if status.st_mode & stat.S_IWOTH:
        return True
    return bool(status.st_mode & stat.S_IWGRP) and not _is_own_group(status.st_gid)


def _is_own_group(number: int) -> bool:
    """Many systems give each user a group of their own, and a umask that lets it write."""
    import grp  # absent on Windows, like pwd
    import pwd

    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(number)
    except KeyError:
        return False
    # A container's users often share root's group without being listed in it.
    return number == user.pw_gid != 0 and {group.gr_name, *group.gr_mem} == {user.pw_name}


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
