"""Build the explicit backward graph of a block, by applying `vjp` to its operations in reverse."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from sot.ir.lowering import fragments, nodes
from sot.ir.lowering.blocks import Block, differentiable
from sot.ir.lowering.layouts import Layout, Modes
from sot.ir.lowering.saving import Unit, inputs_of, stops_except
from sot.ir.prims.registry import apply_rule
from sot.trees import leaves

aten = torch.ops.aten


@dataclass
class BackwardGraph:
    graph: Graph
    """From the cotangents and then the `saved` values, to the gradients of `reached`."""
    saved: list[Node]
    reached: list[Node]
    units: list[Unit]
    """The nodes that eager autograd would run."""


def backward_graph(
    block: Block, cotangents: Mapping[Node, Layout], wanted: Collection[Node], modes: Modes
) -> BackwardGraph:
    graph = Graph()
    gradients = {
        value: fragments.placeholder(graph, at, "grad") for value, at in cotangents.items()
    }
    saved: dict[Node, Node] = {}
    for operation in block.operations:
        for value in nodes.nodes_in([inputs_of(operation), nodes.values(operation)]):
            if value not in saved:
                saved[value] = fragments.placeholder(graph, nodes.layout(value), value.name)
                saved[value].meta["static"] = nodes.owner(value).meta.get("static", False)
    leads_to_wanted = set(wanted)
    for operation in block.operations:
        if not leads_to_wanted.isdisjoint(operation.all_input_nodes):
            leads_to_wanted.update(differentiable(nodes.values(operation)))

    def emit(operation: Node, function: Any, *args: Any) -> Any:
        fragment, copies = fragments.trace(modes, function, *args)
        return fragments.paste(graph, fragment, copies, fragments.provenance(operation))

    units: dict[Unit, None] = {}
    for operation in reversed(block.operations):
        inputs, outputs = inputs_of(operation), nodes.results(operation)
        given = [gradients.pop(v, None) if isinstance(v, Node) else None for v in outputs]
        if not any(given) or leads_to_wanted.isdisjoint(operation.all_input_nodes):
            continue
        units[operation.meta["unit"]] = None
        stops = stops_except(inputs, leads_to_wanted.__contains__)
        call = map_arg((inputs, outputs), saved.__getitem__)
        rule = operation.meta["rule"]
        found = emit(operation, apply_rule, rule, operation.target, *call, given, stops)
        for argument, result in zip(inputs, found, strict=True):
            for value, gradient in zip(leaves(argument), leaves(result), strict=False):
                if gradient is not None:
                    if value in gradients:
                        gradient = emit(operation, aten.add.Tensor, gradients[value], gradient)
                    gradients[value] = gradient
    reached = [value for value in wanted if value in gradients]
    graph.output(tuple(gradients[value] for value in reached))
    _tidy(graph, modes.grad)
    for value, node in list(saved.items()):
        if not node.users:
            graph.erase_node(saved.pop(value))
    return BackwardGraph(graph, list(saved), reached, list(units))


def _tidy(graph: Graph, differentiated: bool) -> None:
    """Drop the aliases that only served autograd's bookkeeping, and what nothing reads."""
    for operation in nodes.operations(graph):
        is_idle_detach = operation.target is aten.detach.default and not differentiated
        if operation.target is aten.alias.default or is_idle_detach:
            operation.replace_all_uses_with(nodes.first_operand(operation))
    nodes.prune(node for node in nodes.operations(graph) if not node.meta.get("writes"))
