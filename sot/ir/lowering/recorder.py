"""Record the ATen operators that a function calls on fake tensors, as an `fx.Graph`."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from sot import private_torch
from sot.ir.lowering import nodes, strides
from sot.ir.lowering.layouts import Layout, Unlowerable, is_strided
from sot.private_torch import Operator
from sot.trees import leaves, map_leaves, tensors_in

aten = torch.ops.aten

# Fake tensors predict wrong sizes or strides for these, which cannot run on made-up values.
_MISJUDGED = frozenset(
    """mkldnn_rnn_layer _cudnn_rnn miopen_rnn _embedding_bag _embedding_bag_forward_only normal
    max_unpool2d max_unpool3d _native_batch_norm_legit _batch_norm_with_update""".split()
)
# These act on a tensor's storage or on its place in autograd.
_BEYOND_VALUES = frozenset("resize_ resize_as_ set_ _resize_output_ detach_".split())


class _History(torch.autograd.Function):
    """Makes a tensor that needs a gradient and may be written to, which a leaf may not."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, layout: Layout) -> torch.Tensor:
        return layout.empty()


class Recorder(private_torch.Interceptor):
    """Use it under a fake mode: make each `placeholder`, call inside `with`, then `finish`."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.severs = False
        """Whether something turned grad mode off for an operator that it would have applied to."""
        self._grad = torch.is_grad_enabled()
        self._nodes: dict[int, Node] = {}
        self._alive: list[Any] = []
        self._unsettled: dict[int, torch.Tensor] = {}
        """Results that autograd may adopt, which it does after they have left `intercept`."""

    def placeholder(self, layout: Layout | None) -> torch.Tensor | torch.Generator:
        """Return the stand-in for a tensor with this layout, or for a generator."""
        node = self.graph.placeholder(f"input_{len(self.graph.nodes)}")
        if layout is None:
            generator = torch.Generator()
            self._nodes[private_torch.generator_identity(generator)] = node
            self._alive.append(generator)
            return generator
        if layout.requires_grad:
            with torch.enable_grad():
                tensor = _History.apply(torch.empty(0, device="cpu", requires_grad=True), layout)
        else:
            tensor = layout.empty()
        self._bind(tensor, node, False)
        node.meta["layout"] = layout
        return tensor

    def finish(self, result: Any) -> Any:
        """Return the function's result with nodes in place of tensors."""
        for tensor in list(self._unsettled.values()):
            self._settle(tensor)
        for tensor in tensors_in(result):
            is_view_under_no_grad = not self._grad and private_torch.base_of(tensor) is not tensor
            if tensor.requires_grad and tensor.is_leaf and not is_view_under_no_grad:
                raise Unlowerable("makes a new leaf that needs a gradient")
        tree = map_leaves(self._refer, result)
        self.graph.output(tuple(nodes.nodes_in(tree)))
        nodes.prune(node for node in nodes.operations(self.graph) if nodes.is_alias(node))
        return tree

    def intercept(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.namespace == "prim":  # how a fake tensor answers for its device
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:
            return self._constant(args[0])
        self._check(op, args, kwargs)
        given = [leaf for leaf in leaves([args, [*kwargs.values()]]) if _is_operand(leaf)]
        names = [argument.name for argument in private_torch.arguments(op)]
        named = dict(zip(names, args, strict=False)) | kwargs
        targets = tensors_in([named.get(a.name) for a in private_torch.arguments(op) if a.written])
        for target in targets:
            self._settle(target)
        before = [Layout.of(target) for target in targets]
        result = op(*args, **kwargs)
        if result is not None and not tensors_in(result):
            return result  # a question about layouts
        if not targets:
            result = strides.corrected(op, args, kwargs, result)
        if op is aten.detach.default and self._is_being_returned(args[0]):
            self._bind(result, self._nodes[id(args[0])], False)
            return result
        keywords = {name: map_leaves(self._refer, value) for name, value in kwargs.items()}
        node = self.graph.call_function(op, map_leaves(self._refer, tuple(args)), keywords)
        tracked = self._is_tracked(op, tensors_in(given))
        if targets:
            node.meta["writes"] = [_position(target, given) for target in targets]
            if args and result is args[0] and len(targets) == 1:
                node.meta["updates"] = True
                self._bind(result, node, tracked)
                return result
            if before != [Layout.of(target) for target in targets]:
                raise Unlowerable(f"resizes a tensor in {op}")
        self._bind_results(node, result, tensors_in(given), tracked)
        return result

    def _check(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        name = op.__name__.partition(".")[0]
        if torch.Tag.data_dependent_output in op.tags:
            raise Unlowerable("reads a tensor's values on the host")
        if name in _MISJUDGED or op.namespace == "prims":
            raise Unlowerable(f"calls {op}, whose layout only a real run shows")
        if name in _BEYOND_VALUES:
            raise Unlowerable(f"changes more than a tensor's values in {op}")
        if name.startswith("as_strided") and nodes.owner(self._refer(args[0])).op == "placeholder":
            raise Unlowerable("depends on where a tensor lies in memory")

    def _is_being_returned(self, tensor: torch.Tensor) -> bool:
        """Under an interceptor, a factory detaches its new tensor on the way out."""
        node = self._refer(tensor)
        is_new = node.op == "call_function" and not node.users and nodes.owner(node) is node
        return is_new and not tensor.requires_grad and id(tensor) not in self._unsettled

    def _is_tracked(self, op: Operator, tensors: list[torch.Tensor]) -> bool:
        """Whether autograd is watching this call."""
        if op is aten.detach.default or not any(tensor.requires_grad for tensor in tensors):
            return False
        # A custom operator's autograd wrapper turns grad mode off around its kernel.
        if self._grad and not torch.is_grad_enabled() and op.namespace == "aten":
            self.severs = True
            return False
        return self._grad

    def _bind_results(
        self, node: Node, result: Any, given: list[torch.Tensor], tracked: bool
    ) -> None:
        made = [tensor for tensor in tensors_in(result) if id(tensor) not in self._nodes]
        shared = [private_torch.shares_storage(new, old) for new in made for old in given[:1]]
        node.meta["aliases"] = any(shared) and node.target is not aten._unsafe_view.default
        if not node.meta.get("writes") and len(made) != len(tensors_in(result)):
            raise Unlowerable(f"calls {node.target}, which returns its argument")
        if isinstance(result, torch.Tensor):
            if made:
                self._bind(result, node, tracked)
        elif result is not None:
            if len(leaves(result)) != len(result):
                raise Unlowerable(f"calls {node.target}, which returns nested lists")
            node.meta["items"] = [torch.Tensor if _is_operand(item) else item for item in result]
            for index, item in enumerate(result):
                if any(item is tensor for tensor in made):
                    value = self.graph.call_function(operator.getitem, (node, index))
                    self._bind(item, value, tracked)

    def _constant(self, data: torch.Tensor) -> torch.Tensor:
        """Python data became a tensor. Each run makes its own, since it may be written to."""
        with private_torch.real_tensors():
            contents = data.tolist()
        layout = Layout.of(data)
        if layout != layout.contiguous() or 0 in layout.shape[:-1]:
            raise Unlowerable("makes a tensor that its values do not describe")
        make = torch.tensor if layout.shape else aten.scalar_tensor.default
        options: dict[str, Any] = {"dtype": layout.dtype, "device": layout.device}
        result = layout.empty()
        node = self.graph.call_function(make, (contents,), options)
        node.meta["constant"] = True
        self._bind(result, node, False)
        return result

    def _bind(self, tensor: torch.Tensor, node: Node, tracked: bool) -> None:
        if not is_strided(tensor):
            raise Unlowerable("makes a tensor that is not plain and strided")
        node.meta["layout"] = Layout.of(tensor).needing_gradient(False)
        self._nodes[id(tensor)] = node
        self._alive.append(tensor)
        if tracked:
            self._unsettled[id(tensor)] = tensor

    def _settle(self, tensor: torch.Tensor) -> None:
        if self._unsettled.pop(id(tensor), None) is not None:
            node = self._nodes[id(tensor)]
            node.meta["layout"] = nodes.layout(node).needing_gradient(tensor.requires_grad)

    def _refer(self, leaf: Any) -> Any:
        if not _is_operand(leaf):
            return leaf
        is_tensor = isinstance(leaf, torch.Tensor)
        node = self._nodes.get(id(leaf) if is_tensor else private_torch.generator_identity(leaf))
        if node is None:
            raise Unlowerable("uses a tensor or generator that is not among its arguments")
        # Autograd detaches what it saves, and gives it back its history afterwards.
        while is_tensor and leaf.requires_grad and node.target is aten.detach.default:
            node = nodes.first_operand(node)
        return node


def _is_operand(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor | torch.Generator)


def _position(tensor: torch.Tensor, among: list[Any]) -> int:
    return next(index for index, other in enumerate(among) if other is tensor)
