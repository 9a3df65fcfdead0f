"""Reading a graph of ATen operators.

A *value* is a node that stands for one tensor, and has `meta["layout"]`. An *operation* is a call
of an operator. One that returns a single tensor is its own value; any other has a `getitem` node
for each. These entries of `meta` describe an operation:

- `items`: what it returns, if that is a sequence, with `torch.Tensor` in place of each tensor
- `aliases`: whether its results share the memory of its first argument
- `writes`: the positions, among its `operands`, of the tensors that it changes
- `updates`: whether it changes only its first argument, and stands for it from then on
"""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from sot.ir.lowering.layouts import Layout

aten = torch.ops.aten


def layout(value: Node) -> Layout:
    found: Layout = value.meta["layout"]
    return found


def is_differentiable(node: Node) -> bool:
    return any(layout(value).requires_grad for value in values(node))


def operations(graph: Graph) -> list[Node]:
    return [n for n in graph.nodes if n.op == "call_function" and n.target is not operator.getitem]


def producer(value: Node) -> Node:
    return first_operand(value) if value.target is operator.getitem else value


def first_operand(node: Node) -> Node:
    return node.all_input_nodes[0]


def nodes_in(tree: Any) -> list[Node]:
    found: list[Node] = []
    map_arg(tree, found.append)
    return found


def operands(operation: Node) -> list[Node]:
    """The nodes among the arguments, in order, repeats included."""
    return nodes_in((operation.args, operation.kwargs))


def results(operation: Node) -> list[Any]:
    """What an operation returns, as a list of values and constants."""
    if "items" not in operation.meta:
        return [operation] if "layout" in operation.meta else []
    found = {user.args[1]: user for user in operation.users}
    items = enumerate(operation.meta["items"])
    return [found.get(index) if item is torch.Tensor else item for index, item in items]


def values(operation: Node) -> list[Node]:
    return [result for result in results(operation) if isinstance(result, Node)]


def written(operation: Node) -> list[Node]:
    positions = operation.meta.get("writes")
    return [operands(operation)[position] for position in positions] if positions else []


def is_alias(value: Node) -> bool:
    return bool(producer(value).meta.get("aliases"))


def is_update(node: Node) -> bool:
    return bool(node.meta.get("updates"))


def owner(value: Node) -> Node:
    """The value that brought this one's memory into the graph."""
    while is_alias(value) or is_update(value) or value.target is aten._unsafe_view.default:
        value = first_operand(producer(value))
    first: Node = value.meta.get("storage", value)
    return first


def erase(operation: Node) -> None:
    for node in (*operation.users, operation):
        operation.graph.erase_node(node)


def prune(candidates: Iterable[Node]) -> None:
    """Erase those of these operations, given in order, whose results nothing uses. Checks stay."""
    for operation in reversed(list(candidates)):
        made = values(operation)
        if made and not any(value.users for value in made):
            erase(operation)
