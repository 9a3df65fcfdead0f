"""Run a subgraph once, for real, and learn either its plan or the nodes that prevent one."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from sot import private_torch
from sot.backends.replay import rules
from sot.backends.replay.driver import Driver, Refusal, Refused
from sot.backends.replay.tape import Tape
from sot.ir.plan import Kernel, Output, Slot, leaves, map_leaves, tensors_in
from sot.ir.subgraph import Subgraph, arguments_of, call_node, last_uses, substitute


@dataclass(frozen=True, slots=True)
class Returned:
    """Stands for one of the plan's outputs."""

    index: int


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
        self._subgraph, self._driver = subgraph, driver
        self._values = dict(zip(subgraph.inputs, inputs, strict=True))
        self._origins = {node: frozenset([node]) for node in varying}
        self._float_inputs = {node for node in varying if type(self._values[node]) is float}
        self._tensors = tensors_in(inputs)
        self._tape = Tape(driver, self._tensors)
        self.plan = self._tape.plan
        for node, value in self._values.items():
            if node not in varying and not tensors_in(value):
                self.known[node] = value

    def run(self) -> tuple[Any, ...]:
        nodes, versions = self._subgraph.nodes, list(map(private_torch.version, self._tensors))
        with self._recording_modes():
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

    @contextmanager
    def _recording_modes(self) -> Iterator[None]:
        with ExitStack() as stack:
            if torch.is_inference_mode_enabled() or any(t.is_inference() for t in self._tensors):
                stack.enter_context(private_torch.composites_expanded())
            # A cast that autocast has cached would be missing from the plan.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            yield

    def _run_node(self, node: Node) -> None:
        args, kwargs = arguments_of(node, self._values)
        operands = [*args, *kwargs.values()]
        tensors, first = tensors_in(operands), len(self.plan.kernels)
        self._tape.begin(node)
        if refusal := rules.call_objection(node, tensors):
            result = call_node(node, args, kwargs)
        else:
            whole = rules.call_name(node) in rules.KEPT_WHOLE and not _needs_gradient(tensors)
            with self._tape, private_torch.composites_whole() if whole else nullcontext():
                result = call_node(node, args, kwargs)
            refusal = self._tape.refusal or self._objection(node, operands, tensors, result)
        self._values[node] = result
        made, kernels = tensors_in(result), self.plan.kernels[first:]
        varying = [arg for arg in node.all_input_nodes if arg in self._origins]
        if varying and not (tensors or made or refusal):
            self._origins[node] = frozenset().union(*(self._origins[arg] for arg in varying))
            self.arithmetic.append(node)
            return
        for number in varying:
            refusal = refusal or self._bind(node, number, operands, kernels)
        if refusal:
            self.refusals[node] = refusal
            for tensor in made:
                self._tape.tolerate(tensor)
        elif kernels:
            self.busy.add(node)
        if not made:
            self.known[node] = result

    def _objection(
        self, node: Node, operands: list[Any], tensors: list[torch.Tensor], result: Any
    ) -> Refusal | None:
        """Judge a node by what it returned, to catch what happened out of the tape's sight."""
        name, made = rules.call_name(node), tensors_in(result)
        try:
            views = [self._tape.view(tensor) for tensor in made]
        except Refused as refused:
            return refused.refusal
        for tensor, view in zip(made, views, strict=True):
            from_input = self.plan.buffers[view.buffer].input is not None
            if tensor.requires_grad and (torch.is_grad_enabled() or not from_input):
                return Refusal("gradient", f"the result of {name} needs a gradient")
        if self._tape.lifted:
            nested = tensors_in([arg for arg in operands if isinstance(arg, list | tuple)])
            if any(tensor.numel() == 1 for tensor in nested) or (nested and name != "getitem"):
                return Refusal("host-read", f"{name} reads tensors in a list on the host")
        if self._tape.calls:
            understood = all(v is None or isinstance(v, torch.Tensor) for v in leaves(result))
            understood = understood or name in rules.METADATA
        elif made:
            passed_on = {id(tensor) for tensor in made} <= {id(tensor) for tensor in tensors}
            understood = passed_on and (name.startswith("__") or not name.endswith("_"))
        else:
            understood = name in rules.METADATA if tensors else rules.is_pure(node)
        if understood and not any(isinstance(arg, torch.Generator) for arg in operands[:1]):
            return None
        return Refusal("host-effect", f"{name} does its work outside of torch's kernels")

    def _bind(
        self, node: Node, number: Node, operands: list[Any], kernels: list[Kernel]
    ) -> Refusal | None:
        """Turn a varying number into a slot, if exactly one argument of one kernel can be it."""
        value = self._values[number]

        def is_it(other: Any) -> bool:
            return type(other) is type(value) and repr(other) == repr(value)

        if type(value) in (int, float) and rules.consumes_numbers(node):
            uses = [(k, name) for k in kernels for name, arg in k.arguments.items() if is_it(arg)]
            direct = sum(map(is_it, operands)) == sum(map(is_it, leaves(operands))) == 1
            if direct and len(uses) == 1 and self._driver.can_vary(*uses[0], self.plan):
                self.slots.setdefault(number, type(value))
                uses[0][0].arguments[uses[0][1]] = Slot(list(self.slots).index(number))
                return None
        if self._origins[number] & self._float_inputs:
            return Refusal("changing-float", f"{rules.call_name(node)} takes a float that changes")
        self.pinned |= self._origins[number]
        return None

    def _describe_outputs(self, outputs: tuple[Any, ...]) -> None:
        indices: dict[int, Returned] = {}
        bases: dict[int, torch.Tensor] = {}

        def describe(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            if id(value) not in indices:
                indices[id(value)] = Returned(len(self.plan.outputs))
                self.plan.outputs.append(self._output(value, bases))
            return indices[id(value)]

        for output, value in zip(self._subgraph.outputs, outputs, strict=True):
            if isinstance(output, Node) and output in self._origins:
                self.template.append(output)
                continue
            try:
                self.template.append(map_leaves(describe, value))
            except Refused as refused:
                self.refusals[output] = refused.refusal

    def _output(self, tensor: torch.Tensor, bases: dict[int, torch.Tensor]) -> Output:
        view, base = self._tape.view(tensor), private_torch.base_of(tensor)
        if self.plan.buffers[view.buffer].input is None:
            if bases.setdefault(view.buffer, base) is not base:
                raise Refused("detached-output", "outputs share memory without being views")
            self.plan.bases[view.buffer] = self._tape.view(base)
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


def _needs_gradient(tensors: list[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
