"""Saving and loading through `torch.distributed.checkpoint`, so that a crash loses nothing.

A directory holds numbered checkpoints. torch writes a checkpoint's `.metadata` once every rank has
finished, and only then are the older ones removed.
"""

import json
import os
import re
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from dy2st.distributed.state import listed

T = TypeVar("T")
Location = str | os.PathLike[str]

_NUMBERED = re.compile(r"checkpoint-(\d+)")
_MARKER, _EXTRA = ".metadata", "extra.json"


class CheckpointError(RuntimeError):
    """A checkpoint could not be written, is unfinished or damaged, or does not fit the model."""


def save(state: dict[str, Any], directory: Location, extra: Mapping[str, Any] | None) -> Path:
    root = Path(directory)
    try:
        text = json.dumps(dict(extra or {}))
    except (TypeError, ValueError) as error:
        raise TypeError(f"extra must be a mapping that JSON can hold: {error}") from None

    def begin() -> Path:
        folder = root / f"checkpoint-{max(_numbered(root), default=0) + 1}"
        folder.mkdir(parents=True)
        with open(folder / _EXTRA, "w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        return folder

    def prune() -> None:
        for older in _numbered(root).values():
            if older != folder:
                (older / _MARKER).unlink(missing_ok=True)
                shutil.rmtree(older)

    folder = _on_first_rank(begin, f"Cannot save to {root}")
    with _reporting(f"Cannot save to {folder}"):
        dcp.save(state, checkpoint_id=folder)
    _on_first_rank(prune, f"{folder} is saved, but an older checkpoint cannot be removed")
    return folder


def load(like: dict[str, Any], directory: Location) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return new tensors that are placed as those of `like`, and what was saved beside them."""

    def find() -> tuple[Path, dict[str, Any]]:
        folder = _newest(Path(directory))
        has_extra = (folder / _EXTRA).exists()
        return folder, json.loads((folder / _EXTRA).read_text()) if has_extra else {}

    folder, extra = _on_first_rank(find, f"Cannot load from {directory}")
    with _reporting(f"Cannot load {folder}"):
        saved = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    # Pipeline stages look for different names, and must all give up together.
    problems = [_misfit(like, saved)]
    if dist.is_initialized():
        ours, problems = problems[0], [None] * dist.get_world_size()
        dist.all_gather_object(problems, ours)
    if problem := next(filter(None, problems), None):
        raise CheckpointError(f"Cannot load {folder}: {problem}.")
    state = {k: torch.empty_like(v) if isinstance(v, torch.Tensor) else v for k, v in like.items()}
    with _reporting(f"Cannot load {folder}, which may be damaged"):
        dcp.load(state, checkpoint_id=folder)
    return state, extra


def _numbered(root: Path) -> dict[int, Path]:
    matches = [(_NUMBERED.fullmatch(path.name), path) for path in root.glob("checkpoint-*")]
    return {int(match[1]): path for match, path in matches if match and path.is_dir()}


def _newest(root: Path) -> Path:
    folders = [path for _, path in sorted(_numbered(root).items(), reverse=True)] + [root]
    if found := next((folder for folder in folders if (folder / _MARKER).is_file()), None):
        return found
    if len(folders) > 1 or any(root.glob("*.distcp")) or (root / _EXTRA).exists():
        raise OSError(f"the checkpoint is unfinished, since its save wrote no {_MARKER}")
    raise OSError("there is no checkpoint")


def _misfit(like: dict[str, Any], saved: Mapping[str, Any]) -> str | None:
    tensors = {name: value for name, value in like.items() if isinstance(value, torch.Tensor)}
    if missing := [name for name in tensors if name not in saved]:
        return f"it has no {listed(missing)}"
    for name, tensor in tensors.items():
        if (shape := tuple(getattr(saved[name], "size", [None]))) != tuple(tensor.shape):
            return f"{name} has shape {shape} there, but {tuple(tensor.shape)} in the model"
    return None


def _on_first_rank(action: Callable[[], T], context: str) -> T:
    """Give every rank the action's result, or its error."""
    outcome: list[Any] = [None, None]
    if not dist.is_initialized() or dist.get_rank() == 0:
        try:
            outcome[0] = action()
        except (OSError, ValueError) as error:
            outcome[1] = str(error)
    if dist.is_initialized():
        dist.broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise CheckpointError(f"{context}: {outcome[1]}.")
    return outcome[0]


@contextmanager
def _reporting(context: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as failure:  # It is no `Exception`.
        rank, (error, _) = next(iter(failure.failures.items()))
        raise CheckpointError(f"{context}: rank {rank} raised {error!r}.") from failure
    except Exception as error:
        raise CheckpointError(f"{context}: {error!r}.") from error
