"""Backends turn a traced graph into a callable. This module finds one by name."""

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from sot.ir.source import blame
from sot.ir.subgraph import Subgraph, to_function

__all__ = ["Backend", "blame", "resolve", "settle"]

Backend = Callable[[GraphModule, list[Any]], Callable[..., tuple[Any, ...]]]


def eager(graph_module: GraphModule, inputs: list[Any]) -> Callable[..., tuple[Any, ...]]:
    """Call the graph's operations one by one."""
    return to_function(Subgraph.whole(graph_module))


_OURS: dict[str, Backend] = dict.fromkeys(("auto", "eager", "hostgraph", "cudagraph"), eager)


def resolve(spec: str | Backend) -> Backend:
    """Return the backend that a name or a callable stands for."""
    if callable(spec):
        return spec
    if spec in _OURS:
        return _OURS[spec]
    raise ValueError(f"unknown backend {spec!r}; valid names are {', '.join(_OURS)}")


def settle() -> None:
    """Wait for background builds."""
