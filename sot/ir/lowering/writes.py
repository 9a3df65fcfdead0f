"""In-place operators. A write that nobody else can see becomes an operator that returns a value.

Any other write stays in the graph, in its place, unless gradients depend on it.
"""

from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node

from sot.ir.lowering import fragments, nodes
from sot.ir.lowering.layouts import Modes, Unlowerable
from sot.ir.lowering.saving import Unit, inspect

aten = torch.ops.aten


def resolve_writes(graph: Graph, modes: Modes, training: bool) -> dict[Node, str]:
    """Return the operations that cannot stay, each with the reason.

    When `training`, each differentiable operation also gets its `Unit`, as `meta["unit"]`.
    """
    position = {node: index for index, node in enumerate(graph.nodes)}
    needed_until: dict[Node, int] = defaultdict(int)
    """By owner: the last use of any value so far that shares its memory."""
    saved: set[Node] = set()
    """Owners whose memory eager autograd keeps for its backward."""
    differentiated: set[Node] = set()
    """Owners whose memory any backward might read."""
    refusals: dict[Node, str] = {}
    for operation in nodes.operations(graph):
        try:
            if targets := nodes.written(operation):
                owners = {nodes.owner(target) for target in targets}
                unseen = owners.isdisjoint(saved) and all(
                    owner.op != "placeholder" and needed_until[owner] <= position[operation]
                    for owner in owners
                )
                if not (unseen and _make_functional(operation, modes)):
                    _check_kept(operation, training, not owners.isdisjoint(differentiated))
            if training and nodes.is_differentiable(operation):
                unit: Unit = inspect(operation, modes)
                operation.meta["unit"] = unit
                saved.update(map(nodes.owner, unit.watched))
                touched = *operation.all_input_nodes, *nodes.values(operation)
                differentiated.update(map(nodes.owner, touched))
        except Unlowerable as refusal:
            refusals[operation] = str(refusal)
        for value in nodes.values(operation):
            owner = nodes.owner(value)
            needed_until[owner] = max(
                [needed_until[owner], *map(position.__getitem__, value.users)]
            )
    return refusals


def _make_functional(operation: Node, modes: Modes) -> bool:
    op: Any = operation.target
    name, _, overload = op.__name__.partition(".")
    args, kwargs = operation.args, operation.kwargs
    if not nodes.is_update(operation) or torch.Tag.nondeterministic_seeded in op.tags:
        return False
    functional = getattr(getattr(aten, name.removesuffix("_"), None), overload or "default", None)
    if name in ("squeeze_", "unsqueeze_"):  # unlike `squeeze`, these do not make a view
        functional, args = aten._unsafe_view.default, (args[0], list(nodes.layout(operation).shape))
    elif functional is None or functional is op:
        return False
    # Without a gradient, copying a large tensor to change a few elements would only cost time.
    is_cheap = torch.Tag.pointwise in functional.tags or torch.Tag.inplace_view in op.tags
    if not (is_cheap or nodes.is_differentiable(operation)):
        return False
    try:
        fragment, _ = fragments.trace(modes, functional, *args, **kwargs)
    except Unlowerable:
        return False
    found = nodes.operations(fragment.graph)
    if found != [fragment.result] or nodes.layout(found[0]) != nodes.layout(operation):
        return False
    if found[0].target is not functional or found[0].meta.get("writes"):
        return False
    operation.target, operation.args = functional, args
    operation.meta.update(writes=None, updates=False, aliases=found[0].meta["aliases"])
    return True


def _check_kept(operation: Node, training: bool, is_read_by_backward: bool) -> None:
    op: Any = operation.target
    if torch.Tag.inplace_view in op.tags:
        raise Unlowerable("changes the shape of a tensor that others can see")
    if training and (is_read_by_backward or any(map(_needs_gradient, operation.all_input_nodes))):
        raise Unlowerable("writes to a tensor that others can see and that gradients depend on")


def _needs_gradient(value: Node) -> bool:
    return "layout" in value.meta and nodes.layout(value).requires_grad


def detach_writes(graph: Graph) -> None:
    """Let later nodes name the tensor that was written to, as the tracer's graphs do."""
    for operation in nodes.operations(graph):
        if nodes.is_update(operation):
            operation.replace_all_uses_with(nodes.first_operand(operation))
