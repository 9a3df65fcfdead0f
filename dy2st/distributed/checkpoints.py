"""Saving and loading through `torch.distributed.checkpoint`, so that a crash loses nothing.

The tensors are in torch's format. Each rank's `extra` and its `Notes` are in a zip file.
"""

import json
import os
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from dy2st.distributed import data, folders
from dy2st.distributed.optimizers import Notes
from dy2st.distributed.state import State, listed
from sot.private_torch import checkpoint
from sot.writing import replacing

T = TypeVar("T")
Location = str | os.PathLike[str]


class CheckpointError(RuntimeError):
    """A checkpoint could not be written, is unfinished or damaged, or does not fit the model."""


def save(state: State, directory: Location, extra: Mapping[str, Any] | None) -> Path:
    root, tensors = Path(directory).expanduser(), state.tensors("all")
    members = _packed_notes(state, tensors, extra)

    def write_notes() -> None:
        with replacing(folder / folders.NOTES) as file, zipfile.ZipFile(file, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content)

    folder = _on_first_rank(lambda: folders.begin(root), f"Cannot save to {root}")
    try:
        _on_first_rank(write_notes, f"Cannot save to {folder}")
        with _reporting(f"Cannot save to {folder}"):
            checkpoint.write(tensors, folder)
    except CheckpointError as error:
        # After another kind of error, such as a lost rank, some may still be writing.
        if _rank() == 0 and isinstance(error.__cause__, dcp.CheckpointException | None):
            with suppress(OSError):
                folders.remove(folder)
        raise
    _on_first_rank(lambda: folders.finish(folder), f"{folder} is saved, but older ones remain")
    return folder


def load(state: State, directory: Location, mode: str, strict: bool) -> dict[str, Any]:
    """Nothing is written to the state until every rank has read all that it needs."""
    root, own = Path(directory).expanduser(), state.tensors(mode)
    folder = _on_first_rank(lambda: folders.newest(root), f"Cannot load from {root}")
    damaged, failure = f"Cannot load {folder}, which may be damaged", None
    try:
        with _reporting(damaged):
            folders.ensure_whole(folder)
            entries = checkpoint.read_index(folder).state_dict_metadata
            saved = {name: _outline(entry) for name, entry in entries.items()}
            extra, records = _read_notes(folder)
            notes = state.merged(records)
    except CheckpointError as error:
        failure = str(error)
    _agree(failure)
    targets = state.fitted(own, mode, saved, notes)
    whole = {name: notes.values[name] for name in targets if name in notes.values}
    names = [n for k, v in (targets | whole).items() for n in checkpoint.flat_names(k, v)]
    values = checkpoint.blank({k: v for k, v in targets.items() if k not in whole})
    # Pipeline stages take different names, and must all give up together.
    taken = set().union(*_gathered(names))
    problem = _misfit(names, targets, saved)
    if strict and problem is None:
        problem = _loss([name for name in state.covered(saved, mode) if name not in taken])
        if mode != "param" and (mixed := state.regrouped(notes)):
            problem = problem or _loss([f"the settings of {name}" for name in mixed])
    _agree(problem and f"Cannot load {folder}: {problem}.")
    with _reporting(damaged):
        checkpoint.read(values, folder)
    state.restore(values | whole, targets, mode, notes)
    return extra


def _packed_notes(
    state: State, tensors: dict[str, Any], extra: Mapping[str, Any] | None
) -> dict[str, bytes]:
    """The members of the zip file. If one rank cannot give its part, all raise."""
    packed, noted, problem = b"", b"", None
    try:
        packed = data.dumps(dict(extra)) if extra else b""
    except (TypeError, ValueError) as error:
        problem = f"extra must be a mapping of tensors and JSON-like data: {error}."
    _agree(problem, TypeError)
    try:
        noted = data.dumps(vars(state.notes(tensors)))
    except Exception as error:
        problem = f"Cannot save the optimizer's state: {error}."
    _agree(problem)
    extras, notes = zip(*_gathered((packed, noted)), strict=True)
    members = {f"extra-{rank}.pt": each for rank, each in enumerate(extras) if each}
    members |= {f"notes-{at}.pt": each for at, each in enumerate(dict.fromkeys(notes))}
    return members | {"ranks": str(len(extras)).encode()}


def _outline(entry: Any) -> torch.Tensor | None:
    if not isinstance(entry, dcp.TensorStorageMetadata):
        return None
    return torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")


def _read_notes(folder: Path) -> tuple[dict[str, Any], list[Notes]]:
    """This rank's `extra`, or the first rank's, and the notes of all ranks."""
    if not (folder / folders.NOTES).exists():
        as_json = folder / "extra.json"
        return json.loads(as_json.read_bytes()) if as_json.exists() else {}, []
    with zipfile.ZipFile(folder / folders.NOTES) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    rank = _rank() if int(members["ranks"]) == ranks else 0
    extra = members.get(f"extra-{rank}.pt") or members.get("extra-0.pt")
    notes = [Notes(**data.loads(v)) for name, v in members.items() if name.startswith("notes")]
    return data.loads(extra) if extra else {}, notes


def _misfit(names: list[str], targets: dict[str, Any], saved: Mapping[str, Any]) -> str | None:
    if missing := [name for name in names if name not in saved]:
        return f"it has no {listed(missing)}"
    for name, target in targets.items():
        shape = getattr(saved.get(name), "shape", [None])
        if isinstance(target, torch.Tensor) and shape != target.shape:
            return f"{name} has shape {tuple(shape)} there, but {tuple(target.shape)} in the model"
    return None


def _loss(names: list[str]) -> str | None:
    advice = "Pass strict=False to load the rest"
    return f"there is no place for {listed(names)}. {advice}" if names else None


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def _gathered(value: T) -> list[T]:
    if not dist.is_initialized():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _agree(problem: str | None, kind: type[Exception] = CheckpointError) -> None:
    """Raise on every rank if any has a problem."""
    if problem := next(filter(None, _gathered(problem)), None):
        raise kind(problem) from None


def _on_first_rank(action: Callable[[], T], context: str) -> T:
    """Give every rank the action's result, or its error."""
    result: Any = None
    problem = None
    if _rank() == 0:
        try:
            result = action()
        except Exception as error:
            problem = f"{context}: {error}."
    result, problem = _gathered((result, problem))[0]
    if problem is not None:
        raise CheckpointError(problem) from None
    return result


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
