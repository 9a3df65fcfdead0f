"""The hooks through which the executor treats DTensors, without importing them.

`sot.executor.pytorch.dtensors` fills them in, once the program has a process group.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from sot.trace.trace import Trace
from sot.trace.values import Var


class Sharded(NamedTuple):
    """How to trace a tensor type that holds one rank's part of a larger tensor."""

    guard: Callable[[Trace, Var], None]
    local: Callable[[Any], torch.Tensor]
    watcher: Callable[[], Any]
    """Makes a context manager whose `has_communicated` says what happened inside."""


SHARDED: dict[type, Sharded] = {}
STATIC_SIZES = "has sharded tensors"
"""In a point's history: placements may depend on sizes, so each size gets a trace."""


def load() -> None:
    if not SHARDED and "torch.distributed.tensor" in sys.modules:
        if torch.distributed.is_initialized():
            importlib.import_module("sot.executor.pytorch.dtensors")


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor whose storage holds the values."""
    kind = SHARDED.get(type(tensor))
    return tensor if kind is None else kind.local(tensor)


def involved(trace: Trace, tensors: list[Var], is_backward: bool) -> Sharded | None:
    """The kind of sharded tensor that an operation computes with, and so may communicate."""
    if not SHARDED:
        return None
    if is_backward and trace.graph.is_distributed:
        return next(iter(SHARDED.values()))
    return next(filter(None, (SHARDED.get(type(var.value)) for var in tensors)), None)
