"""Expand a run of torch-level nodes into ATen operators, for one layout of its inputs."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from sot import private_torch
from sot.ir import prims
from sot.ir.lowering import fragments, nodes
from sot.ir.lowering.layouts import Layout, Modes, Unlowerable
from sot.ir.subgraph import Subgraph, arguments_of, substitute
from sot.trees import leaves, map_leaves

# These change or read how a tensor stands to autograd or to its memory, and no operator shows it.
_UNSEEN = frozenset(
    "requires_grad_ detach_ retain_grad data grad storage_offset data_ptr setattr".split()
)
# These check a tensor's values on the host, and skip the check when they are being traced.
_CHECKED_ONLY_FOR_REAL = frozenset(
    "one_hot quantile nanquantile ctc_loss istft fake_quantize_per_channel_affine".split()
)
_HOST_MODULES = frozenset("builtins math operator _operator sot.ir.checks".split())
# The functions of these do nothing but call operators, or compute on the host.
_MODULES = _HOST_MODULES | frozenset(
    "torch torch._C torch._tensor torch._jit_internal torch.functional torch.nn.functional".split()
)


class Cut(Exception):
    """These torch-level nodes must run as they are, each for its reason."""

    def __init__(self, reasons: dict[Node, str]) -> None:
        self.reasons = reasons


@dataclass
class Expansion:
    graph: Graph
    """Its inputs are the subgraph's tensors and generators. Its outputs are all tensors."""
    template: list[Any]
    """The subgraph's outputs, with an `Output` for each tensor."""


@dataclass(frozen=True, slots=True)
class Output:
    position: int


def call_name(node: Node) -> str:
    if node.target is getattr:
        return str(node.args[1])
    return str(getattr(node.target, "__name__", node.target))


def is_arithmetic(node: Node) -> bool:
    """Whether a node gives a Python value when it is given numbers."""
    return getattr(node.target, "__module__", None) in _HOST_MODULES


def operands_in(inputs: Sequence[Any]) -> list[Any]:
    """The inputs of the lowered graph. Everything else is part of its key."""
    return [leaf for leaf in leaves(inputs) if isinstance(leaf, torch.Tensor | torch.Generator)]


def expand(subgraph: Subgraph, inputs: Sequence[Any], modes: Modes, by_rules: bool) -> Expansion:
    graph = Graph()
    storages: dict[int, Node] = {}
    latest: dict[Node, Node] = {}
    """For a tensor that was written to, the node of the write."""

    def placeholder(source: Node, leaf: Any) -> Any:
        if isinstance(leaf, torch.Generator):
            return fragments.placeholder(graph, None, "generator")
        if not isinstance(leaf, torch.Tensor):
            return leaf
        node = fragments.placeholder(graph, Layout.of(leaf), source.name)
        node.meta["storage"] = storages.setdefault(private_torch.storage_identity(leaf), node)
        node.meta["static"] = source.meta.get("static", False)
        return node

    def newest(leaf: Any) -> Any:
        while isinstance(leaf, Node) and leaf in latest:
            leaf = latest[leaf]
        return leaf

    found = {
        source: map_leaves(lambda leaf, source=source: placeholder(source, leaf), value)
        for source, value in zip(subgraph.inputs, inputs, strict=True)
    }
    for node in subgraph.nodes:
        found.update({arg: map_leaves(newest, found[arg]) for arg in node.all_input_nodes})
        args, kwargs = arguments_of(node, found)
        if node.target is operator.getitem and isinstance(args[0], list | tuple):
            if not nodes.nodes_in(args[1]):
                found[node] = args[0][args[1]]
                continue
        try:
            _check(node, by_rules)
            fragment, copies = fragments.trace(modes, _call, node.target, *args, **kwargs)
            _check_constants(fragment, [*args, *kwargs.values()])
        except Unlowerable as refusal:
            raise Cut({node: str(refusal)}) from None
        meta = {"origin": node} | fragments.provenance(node)
        found[node] = fragments.paste(graph, fragment, copies, meta | {"source": node})
        for copy in copies.values():
            if copy.meta.get("source") is node and nodes.is_update(copy):
                latest[nodes.first_operand(copy)] = copy
    results = map_leaves(newest, substitute(list(subgraph.outputs), found))
    outputs = {node: Output(at) for at, node in enumerate(dict.fromkeys(nodes.nodes_in(results)))}
    graph.output(tuple(outputs))
    template = map_leaves(lambda v: outputs[v] if isinstance(v, Node) else v, results)
    return Expansion(graph, template)


def _call(target: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(target, str):
        return getattr(args[0], target)(*args[1:], **kwargs)
    return target(*args, **kwargs)


def _check(node: Node, by_rules: bool) -> None:
    """Refuse, before it runs on fake tensors, a call whose effects a trace would miss."""
    if node.target is torch.autograd.grad:
        raise Unlowerable("has autograd's engine call the backward graphs")
    if call_name(node) in _UNSEEN:
        raise Unlowerable("works on a tensor's bookkeeping")
    if call_name(node).partition(".")[0] in _CHECKED_ONLY_FOR_REAL:
        raise Unlowerable("checks a tensor's values on the host")
    if not _is_traceable(node.target, by_rules):
        raise Unlowerable("is not one of torch's own operators")


def _is_traceable(target: Any, by_rules: bool) -> bool:
    if isinstance(target, private_torch.OperatorPacket):
        return all(_is_traceable(getattr(target, name), by_rules) for name in target.overloads())
    if isinstance(target, private_torch.Operator):
        return target.namespace == "aten" or (by_rules and prims.has_rule(target))
    module = getattr(getattr(target, "__objclass__", target), "__module__", None) or ""
    return isinstance(target, str) or module in _MODULES or module.startswith("torch._C.")


def _check_constants(fragment: fragments.Fragment, arguments: list[Any]) -> None:
    """Making a tensor from a list reads the tensors in the list, out of the recorder's sight."""
    if any("constant" in node.meta for node in fragment.graph.nodes):
        if any(nodes.nodes_in(arg) for arg in arguments if isinstance(arg, list | tuple)):
            if not all(node.users for node in fragment.inputs):
                raise Unlowerable("reads tensors in a list on the host")
