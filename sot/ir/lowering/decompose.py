"""Rewrite a graph of ATen operators in primitives, wherever nobody could tell the difference."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from sot.ir import prims
from sot.ir.lowering import fragments, nodes
from sot.ir.lowering.layouts import Modes, Unlowerable
from sot.ir.prims.primitives import decomposition

aten = torch.ops.aten


def decompose(graph: Graph, modes: Modes) -> dict[Node, Node]:
    """Return, for each value that is gone, the value that took its place."""
    replaced: dict[Node, Node] = {}
    pending = nodes.operations(graph)[::-1]
    while pending:
        pending += reversed(_decompose(pending.pop(), modes, replaced))
    for old, new in replaced.items():
        while new in replaced:
            new = replaced[new]
        replaced[old] = new
    return replaced


def _decompose(operation: Node, modes: Modes, replaced: dict[Node, Node]) -> list[Node]:
    """Replace one operation, if it can be, and return those that came in its place."""
    op: Any = operation.target
    differentiated = modes.grad and nodes.is_differentiable(operation)
    function = None if prims.has_rule(op) else decomposition(op, differentiated)
    old = nodes.results(operation)
    tensors = [v for v in (*operation.all_input_nodes, *old) if isinstance(v, Node)]
    if function is None or any(nodes.layout(value).dtype.is_complex for value in tensors):
        return []
    flags = [value is not None and nodes.layout(value).requires_grad for value in old]
    try:
        fragment, copies = fragments.trace(
            modes, _apply, function, flags, *operation.args, **operation.kwargs
        )
    except Unlowerable:
        return []
    if not _is_faithful(operation, fragment):
        return []
    graph = operation.graph
    with graph.inserting_before(operation):
        new = fragments.paste(graph, fragment, copies, fragments.provenance(operation))
    for value, successor in zip(old, new, strict=True):
        if value is not None:
            value.replace_all_uses_with(successor)
            replaced[value] = successor
            if not operation.meta["aliases"] and successor.target is aten.view.default:
                # Users must not see a view where eager gives none.
                successor.target = aten._unsafe_view.default
                successor.meta["aliases"] = False
    nodes.erase(operation)
    return [copies[node] for node in nodes.operations(fragment.graph)]


def _apply(
    function: Callable[..., Any], differentiable: list[bool], /, *args: Any, **kwargs: Any
) -> Any:
    result = function(*args, **kwargs)
    if result is NotImplemented:
        return []
    results = result if isinstance(result, list | tuple) else [result]
    return [
        item.detach() if torch.is_grad_enabled() and item.requires_grad and not flag else item
        for item, flag in zip(results, differentiable, strict=True)
    ]


def _is_faithful(operation: Node, fragment: fragments.Fragment) -> bool:
    """Whether the fragment's results have the layouts and the aliasing of the operation's."""
    old, new = nodes.results(operation), fragment.result
    inside = nodes.operations(fragment.graph)
    if any(node.target is operation.target or node.meta.get("writes") for node in inside):
        return False
    if len(new) != len(old) or len(set(new)) != len(new):
        return False
    for value, successor in zip(old, new, strict=True):
        if not isinstance(successor, Node) or successor.op == "placeholder" or value is None:
            return False
        if nodes.layout(value) != nodes.layout(successor):
            return False
        if operation.meta["aliases"] != (nodes.owner(successor).op == "placeholder"):
            return False
        is_view = nodes.is_alias(successor) and successor.target is not aten.detach.default
        if is_view and not operation.meta["aliases"] and successor.target is not aten.view.default:
            return False
    return True
