"""What an operator's backward needs: which values eager autograd saves, and which a rule reads."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from sot import private_torch
from sot.ir.lowering import fragments, nodes
from sot.ir.lowering.layouts import Modes, Unlowerable
from sot.ir.prims.derivative import all_arguments, derivative, requests
from sot.ir.prims.registry import Rule, apply_rule
from sot.private_torch import Operator
from sot.trees import tensors_in


@dataclass(eq=False)
class Unit:
    """One node of eager autograd. An operator keeps its unit when it is decomposed."""

    watched: list[Node]
    """What eager saves. Changing one of these in place makes the backward raise."""
    single_use: bool
    """Whether eager refuses a second backward through it, unless the first retained the graph."""


def inputs_of(operation: Node) -> list[Any]:
    """All arguments, in the order of the schema. No derivative reads a generator."""
    op: Any = operation.target
    given = map_arg((operation.args, operation.kwargs), lambda n: n if "layout" in n.meta else None)
    return list(all_arguments(op, given[0], **given[1]).values())


def stops_except(inputs: list[Any], wanted: Any) -> list[Any]:
    """The `stop_gradients` that leave only the nodes for which `wanted` is true."""
    return [
        stops_except(list(value), wanted)
        if isinstance(value, list | tuple)
        else not (isinstance(value, Node) and wanted(value))
        for value in inputs
    ]


def _full_backward(operation: Node) -> tuple[Any, ...]:
    """The arguments of `vjp` with every cotangent given and every gradient wanted."""
    inputs, outputs, scratch = inputs_of(operation), nodes.results(operation), Graph()
    cotangents = [
        fragments.placeholder(scratch, nodes.layout(value).contiguous())
        if isinstance(value, Node) and nodes.layout(value).requires_grad
        else None
        for value in outputs
    ]
    stops = stops_except(inputs, lambda value: nodes.layout(value).requires_grad)
    return operation.target, inputs, outputs, cotangents, stops


def inspect(operation: Node, modes: Modes) -> Unit:
    """Learn what eager autograd does for a differentiable operation."""
    op, inputs, outputs, cotangents, stops = _full_backward(operation)
    candidates = nodes.nodes_in([inputs, outputs])
    if op.namespace != "aten":  # it has a rule, and may have no other derivative
        return Unit(candidates, True)
    try:
        fragment, _ = fragments.trace(
            modes._replace(grad=False), _probe, op, inputs, outputs, cotangents, stops
        )
    except Unlowerable as refusal:
        raise Unlowerable(f"has a derivative that {refusal}") from None
    positions, single_use = fragment.result
    return Unit([candidates[position] for position in positions], single_use)


def _probe(op: Operator, inputs: Any, outputs: Any, cotangents: Any, stops: Any) -> Any:
    packed: list[torch.Tensor] = []

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        packed.append(tensor)
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        pull = derivative(op, inputs, outputs, requests(inputs, stops))
    pull(cotangents)
    try:
        pull(cotangents)
        single_use = False
    except RuntimeError:
        single_use = True
    candidates = enumerate(tensors_in([inputs, outputs]))
    positions = [
        at for at, t in candidates if any(private_torch.shares_storage(t, p) for p in packed)
    ]
    return positions, single_use


def reads(operation: Node, rule: Rule | None, modes: Modes) -> list[Node]:
    """The values that an operation's backward may read, whichever gradients are wanted."""
    call = _full_backward(operation)
    candidates = nodes.nodes_in(call[1:3])
    found = inspect(operation, modes).watched if rule is None else []
    for grad in (False, True):
        try:
            fragment, given = fragments.trace(modes._replace(grad=grad), apply_rule, rule, *call)
        except Unlowerable as refusal:
            raise Unlowerable(f"has a derivative that {refusal}") from None
        if fragment.severs:
            raise Unlowerable("has a derivative that turns grad mode off")
        found += [given[node] for node in fragment.inputs if node.users]
        if rule is not None and rule.built_in:
            break  # these are the same in both grad modes
    if rule is not None and not rule.built_in:
        return candidates
    return [value for value in candidates if value in found]
