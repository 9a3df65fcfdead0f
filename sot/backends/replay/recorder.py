"""Run a subgraph once, for real, and learn either its plan or the nodes that prevent one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from sot import private_torch
from sot.backends.replay import foreach, rules
from sot.backends.replay.driver import Driver, Refusal, Refused
from sot.backends.replay.history import Edge, History, edges_of, maker_of
from sot.backends.replay.tape import Tape
from sot.ir.modes import MODE_SWITCHES
from sot.ir.plan import Kernel, Output, Slot, leaves, map_leaves, tensors_in
from sot.ir.subgraph import Subgraph, arguments_of, call_node, last_uses, substitute


@dataclass(frozen=True, slots=True)
class Returned:
    """Stands for one of the plan's outputs."""

    index: int


@contextmanager
def recording_modes(inputs: Sequence[torch.Tensor]) -> Iterator[None]:
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled() or any(tensor.is_inference() for tensor in inputs):
            stack.enter_context(private_torch.composites_expanded())
        # A backward pass stays on this thread, whose library handles a capture will use.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        # A cast that autocast has cached would be missing from the plan.
        torch.clear_autocast_cache()
        yield


class Recorder:
    """`varying` are the inputs, all numbers, that a replay should take anew on each call."""

    def __init__(
        self, subgraph: Subgraph, inputs: Sequence[Any], varying: set[Node], driver: Driver
    ) -> None:
        self.refusals: dict[Node, Refusal] = {}
        self.busy: set[Node] = set()
        """Nodes that called a kernel."""
        self.pinned: set[Node] = set()
        """Varying ints that turned out to shape the plan."""
        self.arithmetic: list[Node] = []
        """Nodes that compute from varying numbers alone."""
        self.slots: dict[Node, type] = {}
        """The varying numbers that kernels take, in the order of their slots."""
        self.known: dict[Node, Any] = {}
        """The Python values that the key fixes."""
        self.template: list[Any] = []
        """The outputs, with `Returned` for each tensor and a node for each varying value."""
        self.switches: list[Node] = []
        self.differentiable: dict[int, Edge] = {}
        """The plan's outputs that have a history of the graph's making, by index."""
        self.eager_views: set[Node] = set()
        """Nodes whose results must be views in autograd's eyes, which only eager can make."""
        self._subgraph, self._driver = subgraph, driver
        self._values = dict(zip(subgraph.inputs, inputs, strict=True))
        self._origins = {node: frozenset([node]) for node in varying}
        self._float_inputs = {node for node in varying if type(self._values[node]) is float}
        self._tensors = tensors_in(inputs)
        self.tape = Tape(driver, self._tensors)
        self.plan = self.tape.plan
        self.history = History(self._tensors)
        self._grad_seen = torch.is_grad_enabled()
        for node, value in self._values.items():
            if node not in varying and not tensors_in(value):
                self.known[node] = value

    def run(self) -> tuple[Any, ...]:
        nodes, versions = self._subgraph.nodes, list(map(private_torch.version, self._tensors))
        with recording_modes(self._tensors):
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
        return outputs

    def _run_node(self, node: Node) -> None:
        args, kwargs = arguments_of(node, self._values)
        if node.target in MODE_SWITCHES:
            self._values[node] = call_node(node, args, kwargs)
            self.switches.append(node)
            self._grad_seen |= torch.is_grad_enabled()
            return
        operands = [*args, *kwargs.values()]
        tensors, first = tensors_in(operands), len(self.plan.kernels)
        self.tape.begin(node)
        if refusal := self.history.begin(node, tensors) or rules.call_objection(node, tensors):
            result = call_node(node, args, kwargs)
        else:
            with self.tape, rules.dispatch_for(node, args, kwargs):
                result = call_node(node, args, kwargs)
            refusal = self.tape.refusal or self._objection(node, operands, tensors, result)
        self._values[node] = result
        made, kernels = tensors_in(result), self.plan.kernels[first:]
        tracked = self.history.end(node, tensors, made)
        if tracked:
            refusal = refusal or self.history.objection_to_write(node, self._written(kernels))
        varying = [arg for arg in node.all_input_nodes if arg in self._origins]
        if varying and not (tensors or made or refusal):
            self._origins[node] = frozenset().union(*(self._origins[arg] for arg in varying))
            self.arithmetic.append(node)
            return
        if varying and not (refusal or tracked) and self._bind_foreach(node, kernels):
            varying = []
        for number in varying:
            refusal = refusal or self._bind(node, number, operands, kernels, tracked)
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
        self, node: Node, operands: list[Any], tensors: list[torch.Tensor], result: Any
    ) -> Refusal | None:
        """Judge a node by what it returned, to catch what happened out of the tape's sight."""
        name, made = rules.call_name(node), tensors_in(result)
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
            understood = all(v is None or isinstance(v, torch.Tensor) for v in leaves(result))
            understood = understood or name in rules.METADATA
        elif name == "requires_grad_":
            understood = not any(tensor is made[0] for tensor in self._tensors)
        elif made:
            passed_on = {id(tensor) for tensor in made} <= {id(tensor) for tensor in tensors}
            understood = passed_on and (name.startswith("__") or not name.endswith("_"))
        else:
            understood = name in rules.METADATA if tensors else rules.is_pure(node)
        if understood and not any(isinstance(arg, torch.Generator) for arg in operands[:1]):
            return None
        return Refusal("host-effect", f"{name} does its work outside of torch's kernels")

    def _bind(
        self, node: Node, number: Node, operands: list[Any], kernels: list[Kernel], tracked: bool
    ) -> Refusal | None:
        """Turn a varying number into a slot, if exactly one argument of one kernel can be it.

        `tracked` says that autograd recorded the node, and so may have frozen the number.
        """
        value = self._values[number]

        def is_it(other: Any) -> bool:
            return type(other) is type(value) and repr(other) == repr(value)

        if type(value) in (int, float) and rules.consumes_numbers(node):
            uses = [(k, name) for k in kernels for name, arg in k.arguments.items() if is_it(arg)]
            direct = sum(map(is_it, operands)) == sum(map(is_it, leaves(operands))) == 1
            if tracked:
                is_shift = rules.call_name(node).strip("_") in rules.SHIFTS
                direct = direct and is_shift and [name for _, name in uses] == ["other"]
            if direct and len(uses) == 1 and self._driver.can_vary(*uses[0], self.plan):
                uses[0][0].arguments[uses[0][1]] = self._slot(number)
                return None
        if self._origins[number] & self._float_inputs:
            return Refusal("changing-float", f"{rules.call_name(node)} takes a float that changes")
        self.pinned |= self._origins[number]
        return None

    def _bind_foreach(self, node: Node, kernels: list[Kernel]) -> bool:
        """A foreach call's numbers are often equal, so they are told apart by position."""
        if len(kernels) != 1 or (expanded := foreach.expand(kernels[0])) is None:
            return False
        parts, name = expanded
        last: Any = [*node.args, *node.kwargs.values()][-1]
        numbers = list(last) if isinstance(last, list | tuple) else [last] * len(parts)
        varying = {arg for arg in node.all_input_nodes if arg in self._origins}
        plain = all(type(self._values[number]) in (int, float) for number in varying)
        if not (plain and varying.issubset(numbers) and len(numbers) == len(parts)):
            return False
        if not all(self._driver.can_vary(part, name, self.plan) for part in parts):
            return False
        for part, number in zip(parts, numbers, strict=True):
            if number in varying:
                part.arguments[name] = self._slot(number)
        self.plan.kernels[-1:] = parts
        return True

    def _slot(self, number: Node) -> Slot:
        self.slots.setdefault(number, type(self._values[number]))
        return Slot(list(self.slots).index(number))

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
            if isinstance(output, Node) and output in self._origins:
                self.template.append(output)
                continue
            try:
                self.template.append(map_leaves(describe, value))
            except Refused as refused:
                self.refusals[output] = refused.refusal
        if self._grad_seen and not self.refusals:
            self._judge_histories(described)

    def _judge_histories(self, described: list[tuple[Node, torch.Tensor]]) -> None:
        """A replay can give a history to an output that has its memory to itself."""
        sharers = Counter(output.view.buffer for output in self.plan.outputs)
        for index, (node, tensor) in enumerate(described):
            output = self.plan.outputs[index]
            if not tensor.requires_grad or (output.input is not None and not output.is_view):
                continue
            if maker_of(tensor) is None:
                maker = self.history.leaf_makers.get(id(tensor), node)
                self.refusals[maker] = Refusal("gradient", "an output is a new leaf of autograd")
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
