"""The numbered checkpoints in a directory: which is the newest, and which files are ours.

A stamp goes into a checkpoint's folder before anything else, and proves that we made it.
"""

import contextlib
import hashlib
import itertools
import json
import re
from pathlib import Path
from typing import Any

from sot.private_torch.checkpoint import INDEX, read_index
from sot.writing import replacing

STAMP, NOTES = "dy2st.json", "dy2st.zip"
_NUMBERED = re.compile(r"checkpoint-(\d+)")
_WRITTEN = re.compile(rf"__\d+_\d+\.distcp|{INDEX}\.tmp|{NOTES}|\.[0-9a-f]{{32}}\.tmp")


def begin(root: Path) -> Path:
    """Make a folder that is newer than all that could be loaded."""
    used = [n for n, path in _numbered(root) if (path / INDEX).exists() or _is_ours(path)]
    root.mkdir(parents=True, exist_ok=True)
    folders = (root / f"checkpoint-{n}" for n in itertools.count(max(used, default=0) + 1))
    folder = next(path for path in folders if not path.exists() and not path.is_symlink())
    folder.mkdir()
    try:
        _write_stamp(folder, {})
    except OSError:
        folder.rmdir()
        raise
    return folder


def finish(folder: Path) -> None:
    """Note the index's checksum, which torch does not, and remove our other checkpoints."""
    _write_stamp(folder, _identity(folder))
    for _, older in _numbered(folder.parent):
        if older != folder and _is_ours(older):
            remove(older)


def remove(folder: Path) -> None:
    """What others have put into the folder stays."""
    written = [path for path in folder.iterdir() if _WRITTEN.fullmatch(path.name)]
    for path in [folder / INDEX, *written, folder / STAMP]:
        path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()


def newest(root: Path) -> Path:
    folders = [path for _, path in reversed(_numbered(root))] + [root]
    if found := next((folder for folder in folders if (folder / INDEX).is_file()), None):
        return found
    if any((folder / STAMP).exists() or any(folder.glob("*.distcp")) for folder in folders):
        raise OSError(f"the checkpoint is unfinished, since its save wrote no {INDEX}")
    raise OSError("there is no checkpoint")


def ensure_whole(folder: Path) -> None:
    found, stamp = _identity(folder), _stamp(folder)
    if stamp.get("save") == found["save"] and stamp.get("sha256") != found["sha256"]:
        raise ValueError(f"the checksum of {INDEX} is wrong")
    if stamp and not (folder / NOTES).exists():
        raise ValueError(f"{NOTES} is missing")


def _numbered(root: Path) -> list[tuple[int, Path]]:
    matches = [(_NUMBERED.fullmatch(path.name), path) for path in root.glob("checkpoint-*")]
    return sorted((int(match[1]), path) for match, path in matches if match and path.is_dir())


def _is_ours(folder: Path) -> bool:
    """A link, or a copy under another name, is the user's."""
    return not folder.is_symlink() and _stamp(folder).get("folder") == folder.name


def _identity(folder: Path) -> dict[str, str]:
    save = getattr(read_index(folder).storage_meta, "save_id", None)
    return {"save": str(save), "sha256": hashlib.sha256((folder / INDEX).read_bytes()).hexdigest()}


def _stamp(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / STAMP).read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}


def _write_stamp(folder: Path, facts: dict[str, str]) -> None:
    with replacing(folder / STAMP) as file:
        file.write(json.dumps({"folder": folder.name, **facts}).encode())
