"""A recorded graph as a function: runs of local kernels go to a backend, between collectives."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from sot import private_torch
from sot.distributed.tape import FLOATS
from sot.flags import IrMode
from sot.ir.lowering.modules import Backend, Compiled, Run, to_module
from sot.ir.lowering.program import Program
from sot.ir.subgraph import Step, Subgraph, to_function
from sot.private_torch import dtensor


def is_collective(node: Node) -> bool:
    target = node.target
    return isinstance(target, private_torch.Operator) and dtensor.is_collective(target)


def compile_local(recorded: Subgraph, ir_mode: IrMode, backend: Backend, role: str) -> Run:
    """Every kernel and collective keeps its place in the order."""
    subgraph, groups = _regroup(recorded)

    def lower(module: GraphModule, inputs: list[Any]) -> Run:
        return Program(module, ir_mode, backend, role)

    steps: list[Step] = []
    for communicates, nodes in groups:
        part = subgraph.part(nodes)
        if communicates:
            steps.append((part, _below_autograd(to_function(part))))
        else:
            module = to_module(part, IrMode.ATEN, role)
            steps.append((part, Compiled(module, lower if ir_mode is IrMode.PRIM else backend)))
    grouped = {node for _, nodes in groups for node in nodes}
    run = to_function(subgraph, [*steps, *[n for n in subgraph.nodes if n not in grouped]])

    def call(*inputs: Any) -> tuple[Any, ...]:
        with torch.no_grad(), private_torch.autocast_off():
            return run(*inputs)

    return call


def _regroup(recorded: Subgraph) -> tuple[Subgraph, list[tuple[bool, Sequence[Node]]]]:
    """Copy the graph so that each group makes its own views, and only whole buffers cross."""
    graph = Graph()
    copies = {node: graph.node_copy(node) for node in recorded.inputs if node.op == "placeholder"}
    copies |= {n: graph.placeholder(f"saved_{n.name}") for n in recorded.inputs if n not in copies}
    made: list[Node] = []
    floating: dict[Node, Node] = {}

    def refer(node: Node) -> Node:
        if node not in copies and node not in floating:
            floating[node] = graph.node_copy(node, refer)
            made.append(floating[node])
        return copies.get(node) or floating[node]

    groups: list[tuple[bool, Sequence[Node]]] = []
    for communicates, nodes in groupby(
        (n for n in recorded.nodes if FLOATS not in n.meta), is_collective
    ):
        first = len(made)
        for node in nodes:
            copies[node] = graph.node_copy(node, refer)
            made.append(copies[node])
        groups.append((communicates, made[first:]))
        floating.clear()
    outputs = map_arg(tuple(recorded.outputs), refer)
    graph.output(outputs)
    return Subgraph([copies[node] for node in recorded.inputs], made, outputs), groups


def _below_autograd(run: Run) -> Run:
    """The collectives have autograd wrappers in Python, which cost more than launching them."""

    def call(*inputs: Any) -> tuple[Any, ...]:
        with private_torch.kernels_only():
            return run(*inputs)

    return call
