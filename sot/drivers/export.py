"""Write a plan as an `fx.Graph` of ATen calls, with its views put back."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from sot import private_torch
from sot.ir.plan import Kernel, Plan, Slot, View
from sot.ir.subgraph import Subgraph
from sot.ops import names
from sot.ops.kernels import PREDICATES, facts_of, positional
from sot.private_torch import Operator
from sot.refusals import Refusal
from sot.trees import map_leaves

_aten = torch.ops.aten
_TAKE_NUMBERS_AS_TENSORS = names("add sub mul div")


class Export:
    """`subgraph` maps what `operands` stand for to the roots of the plan's bases.

    A node's `meta` has its `view`, the kernel that is its `origin`, and the `group` that `group_of`
    gives that kernel. Each run of one group makes its own views, so only whole buffers pass on.
    """

    def __init__(
        self,
        plan: Plan,
        static: Sequence[bool],
        group_of: Callable[[Kernel], Hashable] = lambda _: None,
    ) -> None:
        self._plan, self._static, self._graph = plan, static, Graph()
        self._positions = plan.input_positions()
        self._inputs: dict[Any, tuple[tuple[int, int], Any, Node]] = {}
        """By what an operand is: its rank among the inputs, itself, and its placeholder."""
        self._roots: dict[int, Node] = {}
        self._views: dict[int, dict[View, Node]] = {}
        self._meta: dict[str, Any] = {"group": None}
        for kernel in plan.kernels:
            if (group := group_of(kernel)) != self._meta["group"]:
                self._views.clear()
            place = plan.places[kernel.node] if plan.places else None
            self._meta = {"origin": kernel, "place": place, "group": group}
            self._add(kernel)
        ranked = sorted(self._inputs.values(), key=lambda found: found[0])
        self.operands = [operand for _, operand, _ in ranked]
        """Views of inputs, slots, and the plan's own tensors and generators."""
        outputs = [self._roots[buffer] for buffer in plan.bases]
        calls = [node for node in self._graph.nodes if node.op != "placeholder"]
        self._graph.output(tuple(outputs))
        self.subgraph = Subgraph([node for _, _, node in ranked], calls, outputs)

    def _add(self, kernel: Kernel) -> None:
        op, results = kernel.op, kernel.results
        if functional := _out_of_place(kernel, self._plan):
            op, results = functional, [kernel.writes[0]]
        for view, node in self._call(op, kernel, results).items():
            self._roots[view.buffer] = node
            self._views.pop(view.buffer, None)

    def _call(
        self, op: Operator, kernel: Kernel, results: Sequence[View | None]
    ) -> dict[View, Node]:
        named = {name: map_leaves(self._refer, value) for name, value in kernel.arguments.items()}
        call = self._node(op, *positional(op, named))
        if private_torch.returns_one_tensor(op):
            return {view: self._annotated(call, view) for view in results if view}
        return {
            view: self._annotated(self._node(operator.getitem, (call, at), {}), view)
            for at, view in enumerate(results)
            if view
        }

    def _node(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Node:
        node = self._graph.call_function(target, tuple(args), kwargs)
        node.meta.update(self._meta)
        return node

    def _annotated(self, node: Node, view: View) -> Node:
        from torch.fx.passes.shape_prop import TensorMetadata  # slow to import

        dtype = self._plan.buffers[view.buffer].dtype
        facts: Any = torch.Size(view.layout[0]), dtype, False, view.stride, None, False, {}
        node.meta.update(view=view, tensor_meta=TensorMetadata(*facts))
        return node

    def _refer(self, operand: Any) -> Any:
        if isinstance(operand, View):
            return self._view(operand)
        if isinstance(operand, Slot):
            return self._input(operand, operand, (2, operand.slot), f"number_{operand.slot}")
        if isinstance(operand, torch.Generator):
            identity = private_torch.generator_identity(operand)
            return self._input(identity, operand, (3, len(self._inputs)), "generator")
        if isinstance(operand, torch.Tensor):
            return self._input(id(operand), operand, (3, len(self._inputs)), "constant")
        return operand

    def _input(self, identity: Any, operand: Any, rank: tuple[int, int], name: str) -> Node:
        if identity not in self._inputs:
            self._inputs[identity] = rank, operand, self._graph.placeholder(name)
        return self._inputs[identity][2]

    def _view(self, wanted: View) -> Node:
        """Repeat the calls that made a view, from the last of its sources that has a node."""
        known = self._views.setdefault(wanted.buffer, {})
        buffer, view, calls = self._plan.buffers[wanted.buffer], wanted, []
        while view not in known and view != buffer.root and view not in self._positions:
            if (call := self._plan.views.get(view)) is None:
                break
            calls.append(call)
            view = call.operands()[0]
        if view not in known:
            known[view] = self._source(view)
        for call in reversed(calls):
            for made, node in self._call(call.op, call, call.results).items():
                known.setdefault(made, node)
        return known[wanted]

    def _source(self, view: View) -> Node:
        """A view that no known call has made."""
        buffer = self._plan.buffers[view.buffer]
        if buffer.input is not None:  # where it lies in its storage is not known
            at = self._positions.get(view)
            rank, name = (
                ((1, len(self._inputs)), "view") if at is None else ((0, at), f"input_{at}")
            )
            node = self._input(view, view, rank, name)
            node.meta["static"] = self._static[buffer.input]
            return self._annotated(node, view)
        if view == buffer.root:
            return self._roots[view.buffer]
        layout = self._roots[view.buffer], view.size, view.stride, view.offset
        return self._annotated(self._node(_aten.as_strided.default, layout, {}), view)


def unexportable(kernel: Kernel) -> Refusal | None:
    if kernel.grad_mode:
        return Refusal("gradient", f"{kernel.op} depends on grad mode")
    types = private_torch.result_types(kernel.op)
    if len(types) > 1 and any(kind.startswith("List") for kind in types):
        return Refusal("tensor-kind", f"{kernel.op} returns nested lists")
    return None


def _out_of_place(kernel: Kernel, plan: Plan) -> Operator | None:
    """For an elementwise write to the whole of a temporary: the operator that gives a new one."""
    facts = facts_of(kernel.op)
    name, target = facts.name.removesuffix("_"), kernel.arguments.get("self")
    if kernel.writes != [target] or name == facts.name or name in PREDICATES or facts.is_random:
        return None
    buffer = plan.buffers[kernel.writes[0].buffer]
    dtypes = {plan.buffers[view.buffer].dtype for view in kernel.operands()} - {torch.bool}
    is_whole = buffer.input is None and target == buffer.root and _is_contiguous(buffer.root)
    if not (is_whole and buffer.dtype.is_floating_point and dtypes == {buffer.dtype}):
        return None
    overload = kernel.op.__name__.partition(".")[2]
    overload = "Tensor" if name in _TAKE_NUMBERS_AS_TENSORS and overload == "Scalar" else overload
    twin: Operator | None = getattr(getattr(_aten, name, None), overload, None)
    if twin is None or facts_of(twin).parameters != facts.parameters:
        return None
    # The overloads of one name may differ, as `pow.Scalar` takes its base as the number.
    takes_tensor = private_torch.arguments(twin)[0].type == "Tensor"
    return twin if takes_tensor and facts_of(twin).is_pointwise else None


def _is_contiguous(view: View) -> bool:
    """In the strict sense, in which a result has the very same strides."""
    step = 1
    for size, stride in zip(reversed(view.size), reversed(view.stride), strict=True):
        if stride != step:
            return False
        step *= size
    return True
