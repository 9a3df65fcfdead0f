"""A run of a graph's nodes, and the Python function that executes it in order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from sot.ir.nodes import WITHIN
from sot.ir.source import FunctionWriter, Name
from sot.report import Place
from sot.trees import map_leaves


@dataclass(frozen=True, eq=False)
class Subgraph:
    """Nodes of one `fx.Graph`, which is never edited, so errors name the tracer's own nodes."""

    inputs: Sequence[Node]
    nodes: Sequence[Node]
    outputs: Sequence[Any]
    """Nodes and constants."""

    @classmethod
    def whole(cls, graph_module: GraphModule) -> "Subgraph":
        *nodes, output = graph_module.graph.nodes
        return cls(
            [node for node in nodes if node.op == "placeholder"],
            [node for node in nodes if node.op != "placeholder"],
            tuple(output.args[0]),
        )

    @property
    def place(self) -> Place | None:
        return next((node.meta["place"] for node in self.nodes if "place" in node.meta), None)

    def results(self) -> list[Node]:
        """The nodes that the outputs mention."""
        found: list[Node] = []
        map_arg(tuple(self.outputs), found.append)
        return found

    def part(self, nodes: Sequence[Node]) -> "Subgraph":
        """Cut out consecutive nodes, with what they read and what later nodes read of them."""
        inside = set(nodes)
        inputs = {arg: None for node in nodes for arg in node.all_input_nodes if arg not in inside}
        return Subgraph(list(inputs), nodes, [n for n in nodes if not inside.issuperset(n.users)])


Run = Callable[..., tuple[Any, ...]]
Backend = Callable[[GraphModule, list[Any]], Run]
Stage = Node | tuple[Subgraph, Callable[..., Any]]
"""A node to call, or a part of the graph together with a callable that stands in for it."""


def last_uses(steps: Sequence[Stage], kept: Sequence[Node]) -> list[list[Node]]:
    """For each step, the values that nothing needs after it."""
    seen, dead = set(kept), []
    for step in reversed(steps):
        if isinstance(step, Node):
            touched = [step, *step.all_input_nodes]
        else:
            touched = [*step[0].outputs, *step[0].inputs]
        dead.append([node for node in touched if node not in seen])
        seen.update(touched)
    return dead[::-1]


def to_function(
    subgraph: Subgraph,
    steps: Sequence[Stage] | None = None,
) -> Callable[..., tuple[Any, ...]]:
    """A function of the inputs that runs `steps` (by default the nodes), freeing as it goes."""
    steps = subgraph.nodes if steps is None else steps
    writer = FunctionWriter("graph", map(_variable, subgraph.inputs))
    for step, dead in zip(steps, last_uses(steps, subgraph.results()), strict=True):
        if isinstance(step, Node):
            text = f"{_variable(step)} = {_call(writer, step)}"
        else:
            part, callee = step
            call = writer.call(writer.constant(callee), map(_variable, part.inputs), {})
            text = f"[{', '.join(map(_variable, part.outputs))}] = {call}"
        if freed := [_variable(node) for node in dead]:
            text += f"; del {', '.join(freed)}"
        writer.line(text, step if isinstance(step, Node) else None)
    writer.line(f"return {writer.expression(map_arg(tuple(subgraph.outputs), _variable))}")
    return writer.build()


def substitute(value: Any, values: Mapping[Node, Any]) -> Any:
    """Replace nodes by their values. Unlike fx's own helper, it gives ordinary lists."""
    if isinstance(value, Node):
        return values[value]
    if isinstance(value, slice):
        return slice(*substitute((value.start, value.stop, value.step), values))
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return map_leaves(lambda leaf: substitute(leaf, values), value)
    return value


def arguments_of(node: Node, values: Mapping[Node, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    args = [values[arg] if type(arg) is Node else substitute(arg, values) for arg in node.args]
    kwargs = {name: substitute(arg, values) for name, arg in node.kwargs.items()}
    return tuple(args), kwargs


def call_node(node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    callee = node.target
    if isinstance(callee, str):
        callee, args = getattr(args[0], callee), args[1:]
    within = node.meta.get(WITHIN)
    return callee(*args, **kwargs) if within is None else within(callee, *args, **kwargs)


def _variable(node: Node) -> Name:
    return Name(f"v_{node.name}")


def _call(writer: FunctionWriter, node: Node) -> str:
    args, kwargs = map_arg(node.args, _variable), map_arg(node.kwargs, _variable)
    if node.op == "call_function":
        callee = writer.constant(node.target)
    elif node.op == "call_method":
        callee, args = Name(f"({writer.expression(args[0])}).{node.target}"), args[1:]
    else:
        raise ValueError(f"a traced graph has no {node.op} nodes, but {node.name} is one")
    if WITHIN in node.meta:
        callee, args = writer.constant(node.meta[WITHIN]), (callee, *args)
    return writer.call(callee, args, kwargs)
