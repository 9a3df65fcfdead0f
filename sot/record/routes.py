"""Walk a graph of autograd nodes: what lies below some roots, and what a backward pass runs."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from sot.record.lineage import Edge

End = Tensor | GradientEdge
"""Where a backward pass starts or stops."""


def edge_of(end: End) -> Edge:
    edge = get_gradient_edge(end) if isinstance(end, Tensor) else end
    return edge.node, edge.output_nr


def walk(roots: Sequence[End]) -> Iterator[tuple[Any, Sequence[Edge]]]:
    """Each autograd node with its edges, after the nodes that they lead to."""
    seen: set[Any] = {None}
    pending: list[tuple[Any, Any]] = [(edge_of(root)[0], None) for root in roots]
    while pending:
        node, children = pending.pop()
        if children is not None:
            yield node, children
        elif node not in seen:
            seen.add(node)
            children = node.next_functions
            pending += [(node, children), *[(child, None) for child, _ in children]]


def edges_below(roots: Sequence[End]) -> set[Edge]:
    return {edge for _, children in walk(roots) for edge in children}


def nodes_between(roots: Sequence[End], targets: Sequence[End] | None) -> set[Any]:
    if targets is None:
        return {node for node, _ in walk(roots)}
    ends, found = set(map(edge_of, targets)), set[Any]()
    for node, children in walk(roots):
        if any(edge in ends or edge[0] in found for edge in children):
            found.add(node)
    return found
