"""Backends turn a traced graph into a callable. This module finds one by name."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from sot.backends import compilers
from sot.backends.compilers import NamedCompiler
from sot.backends.fusion import library
from sot.backends.replay import choice, native
from sot.ir.source import blame
from sot.ir.subgraph import Subgraph, to_function

__all__ = ["Backend", "blame", "resolve", "settle"]

Backend = Callable[[GraphModule, list[Any]], Callable[..., tuple[Any, ...]]]


def eager(graph_module: GraphModule, inputs: list[Any]) -> Callable[..., tuple[Any, ...]]:
    """Call the graph's operations one by one."""
    return to_function(Subgraph.whole(graph_module))


_by_name: dict[str, Backend] = {**choice.BACKENDS, "eager": eager}


def resolve(spec: str | Backend) -> Backend:
    """Return the backend that a name or a callable stands for, the same object each time."""
    if callable(spec):
        return spec
    if isinstance(spec, str) and spec in _by_name:
        return _by_name[spec]
    theirs = torch.compiler.list_backends(exclude_tags=())
    if spec in theirs:
        return _by_name.setdefault(spec, NamedCompiler(spec))
    names = ", ".join(dict.fromkeys([*_by_name, *theirs]))
    raise ValueError(f"unknown backend {spec!r}; give a callable or one of {names}")


def settle() -> None:
    """Wait for the native runtime, if a graph has asked for it, and for kernels being compiled."""
    if native.loader.wanted:
        native.loader.settle()
    library.shared.settle()
    compilers.settle()
