"""Run a subgraph once, for real, and learn either its plan or the nodes that prevent one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from sot import private_torch
from sot.ir.modes import MODE_SWITCHES
from sot.ir.plan import Kernel, Output
from sot.ir.subgraph import Subgraph, arguments_of, call_node, last_uses, substitute
from sot.private_torch import Operator
from sot.record import rules
from sot.record.history import Edge, History, edges_of, maker_of
from sot.record.slots import Slots, as_tensor_operand
from sot.record.tape import Judge, Tape
from sot.refusals import Refusal, Refused
from sot.trees import leaves, map_leaves, tensors_in


@dataclass(frozen=True, slots=True)
class Returned:
    """Stands for one of the plan's outputs."""

    index: int


@contextmanager
def recording_modes() -> Iterator[None]:
    # A backward pass stays on this thread, whose library handles a capture will use.
    with torch.autograd.set_multithreading_enabled(False):
        # A cast that autocast has cached would be missing from the plan.
        torch.clear_autocast_cache()
        yield


class Recorder:
    """`varying` are the inputs, all numbers, that a replay should take anew on each call."""

    def __init__(
        self,
        subgraph: Subgraph,
        inputs: Sequence[Any],
        varying: set[Node],
        driver: Judge,
        banned: dict[Node | Operator, Refusal],
    ) -> None:
        self.refusals = {node: why for node, why in banned.items() if isinstance(node, Node)}
        self.busy: set[Node] = set()
        """Nodes that called a kernel."""
        self.known: dict[Node, Any] = {}
        """The Python values that the key fixes."""
        self.template: list[Any] = []
        """The outputs, with `Returned` for each tensor and a node for each varying value."""
        self.switches: list[Node] = []
        self.differentiable: dict[int, Edge] = {}
        """The plan's outputs that have a history of the graph's making, by index."""
        self.eager_views: set[Node] = set()
        """Nodes whose results must be views in autograd's eyes, which only eager can make."""
        self.sealed: dict[int, Any] = {}
        """By index: the origins of views that autograd refuses differentiable writes to."""
        self._subgraph = subgraph
        self._values = dict(zip(subgraph.inputs, inputs, strict=True))
        self._tensors = tensors_in(inputs)
        self.tape = Tape(driver, self._tensors, banned)
        self.plan = self.tape.plan
        self.slots = Slots({node: self._values[node] for node in varying}, driver, self.plan)
        self.history = History(self._tensors)
        self._grad_at_first = self._grad_seen = torch.is_grad_enabled()
        for node, value in self._values.items():
            if node not in varying and not tensors_in(value):
                self.known[node] = value

    @property
    def turns_grad_on(self) -> bool:
        return self._grad_seen and not self._grad_at_first

    def run(self) -> tuple[Any, ...]:
        nodes, versions = self._subgraph.nodes, list(map(private_torch.version, self._tensors))
        with recording_modes():
            for node, dead in zip(nodes, last_uses(nodes, self._subgraph.results()), strict=True):
                try:
                    self._run_node(node)
                except BaseException:
                    failed_node = node  # noqa: F841 - `blame` reads it from the traceback
                    raise
                for finished in dead:
                    del self._values[finished]
        now = map(private_torch.version, self._tensors)
        self.plan.bumped = [i for i, new in enumerate(now) if new != versions[i]]
        outputs = substitute(tuple(self._subgraph.outputs), self._values)
        if not self.refusals:
            self._describe_outputs(outputs)
        self._values, self._tensors = {}, []
        self.tape.forget_layouts()
        return outputs

    def _run_node(self, node: Node) -> None:
        args, kwargs = arguments_of(node, self._values)
        if node.target in MODE_SWITCHES:
            self._values[node] = call_node(node, args, kwargs)
            self.switches.append(node)
            self._grad_seen |= torch.is_grad_enabled()
            return
        operands, varies = [*args, *kwargs.values()], self.slots.used_by(node)
        tensors, first = tensors_in(operands), len(self.plan.kernels)
        self.tape.begin(node)
        refusal = self.history.begin(node, tensors) or self.refusals.get(node)
        if refusal := refusal or rules.call_objection(node, tensors):
            result = call_node(node, args, kwargs)
            made = tensors_in(result)
        else:
            is_factor = varies and self.slots.is_factor(node, args)
            with self.tape, rules.dispatch_for(node, args, kwargs):
                result = call_node(node, as_tensor_operand(args) if is_factor else args, kwargs)
            made = tensors_in(result)
            refusal = self.tape.refusal or self._objection(node, operands, tensors, result, made)
        self._values[node], kernels = result, self.plan.kernels[first:]
        tracked = self.history.end(node, tensors, made)
        if kernels and torch.is_grad_enabled():
            refusal = refusal or self.history.objection_to_write(node, self._written(kernels))
        if varies and not (tensors or made or refusal):
            self.slots.derive(node, result)
            return
        if varies:
            refusal = refusal or self.slots.bind(node, operands, kernels, tracked)
        if refusal:
            self.refusals[node] = refusal
            for tensor in made:
                self.tape.tolerate(tensor)
        elif kernels:
            self.busy.add(node)
        if not made:
            self.known[node] = result

    def _written(self, kernels: list[Kernel]) -> list[int]:
        """The positions of the input tensors on the buffers that these kernels write."""
        buffers = {view.buffer for kernel in kernels for view in kernel.writes}
        views = enumerate(self.plan.inputs if buffers else ())
        return [position for position, view in views if view and view.buffer in buffers]

    def _objection(
        self,
        node: Node,
        operands: list[Any],
        tensors: list[torch.Tensor],
        result: Any,
        made: list[torch.Tensor],
    ) -> Refusal | None:
        """Judge a node by what it returned, to catch what happened out of the tape's sight."""
        name = rules.call_name(node)
        try:
            for tensor in made:
                self.tape.view(tensor)
        except Refused as refused:
            return refused.refusal
        if self.tape.lifted:
            nested = tensors_in([arg for arg in operands if isinstance(arg, list | tuple)])
            if any(tensor.numel() == 1 for tensor in nested) or (nested and name != "getitem"):
                return Refusal("host-read", f"{name} reads tensors in a list on the host")
        if self.tape.calls:
            understood = len(made) == sum(value is not None for value in leaves(result))
            understood = understood or name in rules.METADATA
        elif name == "requires_grad_":
            understood = not any(tensor is made[0] for tensor in self._tensors)
        elif made:
            passed_on = {id(tensor) for tensor in made} <= {id(tensor) for tensor in tensors}
            understood = passed_on and (name.startswith("__") or not name.endswith("_"))
        else:
            understood = name in rules.METADATA if tensors else rules.is_pure(node)
        if understood and not (operands and isinstance(operands[0], torch.Generator)):
            return None
        return Refusal("host-effect", f"{name} does its work outside of torch's kernels")

    def _describe_outputs(self, outputs: tuple[Any, ...]) -> None:
        indices: dict[int, Returned] = {}
        bases: dict[int, torch.Tensor] = {}
        described: list[tuple[Node, torch.Tensor]] = []

        def describe(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            if id(value) not in indices:
                self.plan.outputs.append(self._output(value, bases))
                indices[id(value)] = Returned(len(described))
                described.append((output, value))
            return indices[id(value)]

        for output, value in zip(self._subgraph.outputs, outputs, strict=True):
            if isinstance(output, Node) and output in self.slots.origins:
                self.template.append(output)
                continue
            try:
                self.template.append(map_leaves(describe, value))
            except Refused as refused:
                self.refusals[output] = refused.refusal
        if not self.refusals:
            self._judge_histories(described)

    def _judge_histories(self, described: list[tuple[Node, torch.Tensor]]) -> None:
        """A replay can give a history to an output that has its memory to itself."""
        sharers = Counter(output.view.buffer for output in self.plan.outputs)
        for index, (node, tensor) in enumerate(described):
            output = self.plan.outputs[index]
            # Without grad mode, a view of an input gets its flag from that input.
            is_inherited = output.input is not None and not (output.is_view and self._grad_seen)
            if not tensor.requires_grad or is_inherited:
                is_tracked = output.is_view and self._grad_seen and not tensor.is_inference()
                if is_tracked and private_torch.forbids_writes(tensor):
                    self.sealed[index] = private_torch.view_origin(tensor)
                continue
            if maker_of(tensor) is None:
                maker = self.history.leaf_makers.get(id(tensor), node)
                self.refusals[maker] = Refusal("gradient", "an output is a new leaf of autograd")
            elif output.is_view and node not in self.busy and private_torch.forbids_writes(tensor):
                self._leave_view_eager(node)
            elif output.input is None and sharers[output.view.buffer] == 1:
                (self.differentiable[index],) = edges_of([tensor])
            elif output.is_view and node not in self.busy:
                self._leave_view_eager(node)
            elif not any(n not in self.busy for n in self._sharing(output, described)):
                self.refusals[node] = Refusal("gradient", "differentiable outputs share memory")

    def _sharing(self, output: Output, described: list[tuple[Node, torch.Tensor]]) -> list[Node]:
        """The nodes of the differentiable views on the same buffer as this output."""
        return [
            node
            for other, (node, tensor) in zip(self.plan.outputs, described, strict=True)
            if other.view.buffer == output.view.buffer and other.is_view and tensor.requires_grad
        ]

    def _leave_view_eager(self, node: Node) -> None:
        inside = set(self._subgraph.nodes)
        while node in inside and node not in self.busy and node.all_input_nodes:
            self.eager_views.add(node)
            node = node.all_input_nodes[0]

    def _output(self, tensor: torch.Tensor, bases: dict[int, torch.Tensor]) -> Output:
        view, base = self.tape.view(tensor), private_torch.base_of(tensor)
        if self.plan.buffers[view.buffer].input is None:
            if bases.setdefault(view.buffer, base) is not base:
                raise Refused("detached-output", "outputs share memory without being views")
            self.plan.bases[view.buffer] = self.tape.view(base)
            return Output(view, tensor is not base, None)
        sharing = [i for i, v in enumerate(self.plan.inputs) if v and v.buffer == view.buffer]
        for position in sharing:
            if self._tensors[position] is tensor:
                return Output(view, False, position)
        for position in sharing:
            given = self._tensors[position]
            related = given.is_inference() or private_torch.base_of(given) is base
            if related and given.requires_grad == tensor.requires_grad:
                return Output(view, True, position)
        raise Refused(
            "detached-output", "an output shares an input's memory without being its view"
        )
