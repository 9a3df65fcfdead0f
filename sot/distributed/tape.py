"""Write the kernels and collectives of a real run into an `fx.Graph`.

The run is eager DTensor's own, so it applies torch's sharding rules, and a rank that records sends
what a rank that replays or runs eagerly sends.
"""

import operator
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.distributed.tensor import DTensor
from torch.fx import Graph, Node
from torch.utils.weak import WeakIdKeyDictionary

from sot import private_torch
from sot.ir.lowering.layouts import Layout, Unlowerable, is_plain
from sot.ops import operator_name
from sot.private_torch import Operator, dtensor
from sot.record import rules
from sot.trees import leaves, map_leaves, tensors_in

aten = torch.ops.aten

FLOATS = "floats"
"""In a node's `meta`: it is a view or arithmetic, which can be repeated wherever it is needed."""


def root_of(node: Node) -> Node:
    """The node that owns a tensor's memory."""
    return node.meta.get("root", node)


class Tape(dtensor.Observer):
    """It keeps no tensor alive, so peak memory is eager's."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.source: Node | None = None
        """The torch-level node that is running."""
        self.refusal: tuple[str, Node | None] | None = None
        self.calls: list[Node | None] = []
        """For each intercepted call, its node if it has one."""
        self.storages: WeakKeyDictionary[Any, Node] = WeakKeyDictionary()
        self._nodes = WeakIdKeyDictionary()

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or (reason, self.source)

    def placeholder(self, value: Any, name: str) -> Node:
        node = self.graph.placeholder(name)
        node.target = node.name
        if isinstance(value, torch.Tensor):
            local = dtensor.local_of(value)
            node.meta["layout"] = Layout.of(local)
            self._nodes.setdefault(local, node)
            self.storages.setdefault(local.untyped_storage(), node)
            self.label(value, node)
        return node

    def node_of(self, tensor: torch.Tensor) -> Node:
        node = self._nodes.get(dtensor.local_of(tensor))
        if node is None:
            raise Unlowerable("uses a tensor that the graph did not get or make")
        return node

    def label(self, tensor: torch.Tensor, node: Node | None = None) -> None:
        """Note a DTensor's placements on the node of its local tensor, for people to read."""
        if type(tensor) is DTensor:
            node = node or self._nodes.get(dtensor.shard_of(tensor))
            if node is not None:
                node.meta.setdefault("spec", dtensor.spec_of(tensor))

    def on_dtensors(self, op: Operator, args: Any, kwargs: Any, result: Any) -> None:
        if dtensor.seeds_on_host(op):
            self.refuse("draws random numbers at offsets that DTensor sets on the host")
        for tensor in tensors_in(result):
            self.label(tensor)

    def intercept(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self.compute(op, args, kwargs)
        self.calls.append(None)
        if self.refusal is None:
            try:
                self._write(op, args, kwargs, result)
            except Unlowerable as refusal:
                self.refuse(str(refusal))
        return result

    def compute(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def _write(
        self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> None:
        if op is aten.lift_fresh.default:
            return self._constant(result)
        _check(op, args, kwargs, result)
        if result is not None and not tensors_in(result):
            return None  # a question about layouts
        operands = map_leaves(self._refer, tuple(args))
        if op is aten.detach.default:
            self._nodes[result] = operands[0]
            return None
        if torch.Tag.inplace_view in op.tags:
            op = _out_of_place(op, operands[0])
            del self._nodes[result]
        elif op is aten._unsafe_view.default:
            op = aten.view.default
        keywords = {name: map_leaves(self._refer, value) for name, value in kwargs.items()}
        node = self._add(op, operands, keywords)
        self._bind_results(op, node, operands, result)

    def _add(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
        node = self.calls[-1] = self.graph.call_function(target, args, kwargs)
        node.meta["reshard"] = self.reshard
        if self.source is not None:
            node.meta.update(origin=self.source, place=self.source.meta.get("place"))
        return node

    def _bind_results(self, op: Operator, node: Node, operands: Any, result: Any) -> None:
        made = [tensor for tensor in tensors_in(result) if tensor not in self._nodes]
        views = [tensor.untyped_storage() in self.storages for tensor in made]
        if any(views) and dtensor.is_collective(op):  # a wait
            self._nodes[made[0]] = operands[0]
            return
        if any(views):
            if not all(views) or any(a.written for a in private_torch.arguments(op)):
                raise Unlowerable(f"calls {op}, which gives both new tensors and views")
            if op.__name__.startswith("as_strided") and root_of(operands[0]).op == "placeholder":
                raise Unlowerable("depends on where a tensor lies in memory")
            node.meta[FLOATS] = True
        results: list[Node | None] = [None] * len(leaves(result))
        for position, tensor in enumerate(leaves(result)):
            if not any(tensor is new for new in made):
                continue
            value = node
            if tensor is not result:
                value = self.graph.call_function(operator.getitem, (node, position))
                value.meta.update(node.meta)
            value.meta["layout"] = Layout.of(tensor)
            self._nodes[tensor] = results[position] = value
            if any(views):
                value.meta["root"] = root_of(operands[0])
            else:
                self.storages[tensor.untyped_storage()] = value
        if made:
            node.meta["results"] = results
            node.meta["numbers"] = [None if tensors_in(v) else v for v in leaves(result)]

    def _constant(self, data: torch.Tensor) -> None:
        """Python data became a tensor. Each run makes its own, since it may be written to."""
        if not data.numel() or not data.is_contiguous():
            raise Unlowerable("makes a tensor that its values do not describe")
        node = self._add(
            torch.tensor, (data.tolist(),), {"dtype": data.dtype, "device": data.device}
        )
        node.meta.update(layout=Layout.of(data), results=[node])
        self._nodes[data] = self.storages[data.untyped_storage()] = node

    def _refer(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Generator):
            raise Unlowerable("draws from a generator of its own")
        return self.node_of(leaf) if isinstance(leaf, torch.Tensor) else leaf


def _check(op: Operator, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
    if op.namespace not in dtensor.FUNCTIONAL:
        names = [argument.name for argument in private_torch.arguments(op)]
        if refusal := rules.kernel_objection(op, dict(zip(names, args, strict=False)) | kwargs):
            raise Unlowerable(f"cannot be recorded ({refusal.reason})")
        if operator_name(op) in rules.READ_GRAD_MODE:
            raise Unlowerable(f"calls {op}, which depends on grad mode")
    if not all(map(is_plain, tensors_in(result))):
        raise Unlowerable("makes a tensor that is not plain and strided")


def _out_of_place(op: Operator, target: Node) -> Operator:
    name, _, overload = op.__name__.partition(".")
    twin = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
    if twin is None or target.op == "placeholder":
        raise Unlowerable(f"changes a tensor's layout in {op}")
    return twin
