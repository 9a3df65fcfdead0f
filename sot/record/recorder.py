"""Run a subgraph once, for real, and learn either its plan or the nodes that prevent one."""

import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from sot import private_torch
from sot.ir import callbacks
from sot.ir.callbacks import BackwardPass, Callback
from sot.ir.checkpoints import Checkpoint, end_checkpoint
from sot.ir.culprits import accuse
from sot.ir.functions import Attach
from sot.ir.modes import MODE_SWITCHES, TRANSFORM_STEPS
from sot.ir.nodes import TRUSTED, WITHIN, call_name, is_differentiation, is_pure
from sot.ir.plan import Kernel, Output, is_plain
from sot.ir.subgraph import Subgraph, arguments_of, call_node, last_uses, substitute
from sot.ops.calls import METADATA
from sot.private_torch import Interceptor, Operator, maker_of, transforms
from sot.private_torch.modes import set_inference_mode
from sot.record import judging
from sot.record.lineage import Edge, Lineage, edges_of
from sot.record.slots import Slots, as_tensor_operand
from sot.record.tape import Tape
from sot.record.target import Target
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


def is_unpacking(node: Node, args: Sequence[Any]) -> bool:
    return (
        node.target is operator.getitem
        and isinstance(args[0], list | tuple)
        and type(node.args[1]) is int
    )


def call_watched(
    target: Target,
    interceptor: Interceptor,
    node: Node,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> tuple[Any, list[torch.Tensor]]:
    """Run a node so that the interceptor gets eager's kernels. Give its result, and the cores."""
    with target.watch(interceptor), judging.dispatch_for(node, args, kwargs):
        result = call_node(node, args, kwargs)
        return result, list(map(target.core, plain_tensors(result)))


def plain_tensors(values: Any) -> list[torch.Tensor]:
    """The tensors among them, without the wrappers of `torch.func`."""
    return list(map(transforms.unwrapped, tensors_in(values)))


def _can_be_base(output: Output) -> bool:
    """The gradient of a later write is laid out as the base is, so its elements must lie apart."""
    return not (output.is_view and output.view.overlaps_itself())


class Recorder:
    """`varying` are the inputs, all numbers, that a replay should take anew on each call."""

    def __init__(
        self,
        subgraph: Subgraph,
        inputs: Sequence[Any],
        varying: set[Node],
        target: Target,
        banned: dict[int | Operator, Refusal],
    ) -> None:
        self.target = target
        self.refusals = {
            subgraph.nodes[at]: why for at, why in banned.items() if isinstance(at, int)
        }
        self.read_by_refused: dict[Node, set[int]] = {}
        """The buffers of each refused node's operands."""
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
        self.inference: list[int] = []
        """The outputs that were made in an inference mode which the graph itself entered."""
        self._subgraph, self._position, self._in_routine = subgraph, 0, False
        self._open: list[Node] = []
        """The nodes that began the transforms and checkpoints which have not ended."""
        passes: list[Any] = [n.target for n in subgraph.nodes if type(n.target) is BackwardPass]
        self._calls = sum([each.calls() for each in passes], Counter[Callback]())
        self._was_inference = torch.is_inference_mode_enabled()
        self._values = dict(zip(subgraph.inputs, inputs, strict=True))
        self._tensors = tensors_in(inputs)
        self.tape = Tape(target, list(map(target.core, self._tensors)), banned)
        self.plan = self.tape.plan
        self.plan.places = [node.meta.get("place") for node in subgraph.nodes]
        self.slots = Slots({node: self._values[node] for node in varying}, target, self.plan)
        self.lineage = Lineage(self._tensors)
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
            for position, dead in enumerate(last_uses(nodes, self._subgraph.results())):
                try:
                    self._run_node(position, nodes[position])
                except BaseException as error:
                    accuse(error, nodes[position])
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

    def _run_node(self, position: int, node: Node) -> None:
        self._position = position
        self._values[node] = self._call(node, *arguments_of(node, self._values))

    def _call(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if node.target in MODE_SWITCHES:
            return self._switch(node, args, kwargs)
        if node.target in TRANSFORM_STEPS:
            return self._step(node, args, kwargs)
        if is_unpacking(node, args) and not self.slots.used_by(node):
            return self._unpack(node, call_node(node, args, kwargs))
        if type(node.target) is Checkpoint or node.target is end_checkpoint:
            return self._bracket(node, args, kwargs)
        return self._watch(node, args, kwargs)

    def _watch(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        operands, is_pass = [*args, *kwargs.values()], type(node.target) is BackwardPass
        varies = [] if is_pass else self.slots.used_by(node)
        tensors, first = plain_tensors(operands), len(self.plan.kernels)
        self.tape.begin(self._position, call_name(node))
        refusal = self.lineage.begin(node, tensors) or self.refusals.get(node)
        if refusal := refusal or self._objection_to_call(node, tensors):
            with callbacks.running_with(None):
                result = call_node(node, args, kwargs)
            made = plain_tensors(result)
        else:
            if varies and self.slots.is_factor(node, args):
                with self.tape:
                    args = as_tensor_operand(args)
            with self._routines_of(node) if is_pass else nullcontext():
                result, cores = call_watched(self.target, self.tape, node, args, kwargs)
            made = plain_tensors(result)
            refusal = self.refusals.get(node) or self.tape.refusal
            refusal = refusal or self._objection(node, operands, tensors, result, cores)
        kernels = self.plan.kernels[first:]
        tracked = self.lineage.end(node, tensors, made)
        if type(node.target) is Attach:
            refusal = refusal or self.lineage.objection_to_write(node, range(len(self._tensors)))
        elif kernels and torch.is_grad_enabled():
            refusal = refusal or self.lineage.objection_to_write(node, self._written(kernels))
        if varies and not (tensors or made or refusal or self._in_routine):
            self.slots.derive(node, result)
            return result
        if varies:
            refusal = refusal or self.slots.bind(node, operands, kernels, tracked)
        if refusal:
            self.refusals[node] = refusal
            self.read_by_refused[node] = self.tape.buffers_of(map(self.target.core, tensors))
            for tensor in made:
                self.tape.tolerate(self.target.core(tensor))
        elif kernels:
            self.busy.add(node)
        if not made:
            self.known[node] = result
        return result

    def _objection_to_call(self, node: Node, tensors: list[torch.Tensor]) -> Refusal | None:
        callback = node.target
        if not isinstance(callback, Callback):
            return judging.call_objection(node, tensors)
        if type(callback) is Attach and callback.foreseen is not None:
            return None
        if not callback.is_enclosed or callback.calls != self._calls[callback]:
            return Refusal("gradient", f"a pass outside the replay may call this {callback}")
        if type(callback) is Checkpoint and callback.keeps_random:
            return Refusal("host-effect", "a checkpoint rewinds the generator of a device")
        return None

    @contextmanager
    def _routines_of(self, node: Any) -> Iterator[None]:
        """The nodes of a pass's routines are judged like others, and the pass answers for them."""
        self.slots.alias(node.target.captured, node.args[0])
        self.plan.barriers.add(self._position)
        lineage = Lineage(self._tensors)

        def run(inner: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            outer = self.lineage, self._in_routine
            self.lineage, self._in_routine = lineage, True
            try:
                with self.tape.interrupted():
                    return self._call(inner, args, kwargs)
            finally:
                self.lineage, self._in_routine = outer

        with callbacks.running_with(run):
            yield
        for inner in node.target.nodes:
            if inner in self.refusals:
                self.refusals.setdefault(node, self.refusals.pop(inner))

    def _switch(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = call_node(node, args, kwargs)
        if not self._in_routine:  # autograd puts the modes back
            self.switches.append(node)
        self._grad_seen |= torch.is_grad_enabled()
        if node.target is set_inference_mode and self._was_inference:
            self.refusals[node] = Refusal("mode", "the graph leaves inference mode")
        return result

    def _step(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Open or close a transform. One that stays open is refused, and so is all inside it."""
        if not transforms.are_active():
            self.refusals[node] = Refusal("mode", "a torch.func transform is cut in two")
            self._open.append(node)
        result = call_node(node, args, kwargs)
        self.slots.pin(node)
        if not transforms.are_active():
            del self.refusals[self._open.pop()]
        return result

    def _bracket(self, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Begin or end a checkpoint."""
        with self.tape:
            call_node(node, args, kwargs)
        if node.target is not end_checkpoint:
            self.refusals[node] = Refusal("mode", "a checkpoint is cut in two")
            self._open.append(node)
        elif refusal := self._objection_to_call(start := self._open.pop(), []):
            self.refusals[start] = self.refusals[node] = refusal
        else:
            del self.refusals[start]

    def _unpack(self, node: Node, item: Any) -> Any:
        """Take an item of a tuple, at a cost that does not grow with the tuple."""
        tensors = plain_tensors(item)
        self.lineage.begin(node, tensors)
        self.lineage.end(node, tensors, tensors)
        if not tensors:
            self.known[node] = item
        return item

    def _written(self, kernels: list[Kernel]) -> list[int]:
        """The positions of the input tensors on the buffers that these kernels write."""
        buffers = {view.buffer for kernel in kernels for view in kernel.writes}
        return [position for buffer in buffers for position in self.tape.positions.get(buffer, ())]

    def _objection(
        self,
        node: Node,
        operands: list[Any],
        tensors: list[torch.Tensor],
        result: Any,
        made: list[torch.Tensor],
    ) -> Refusal | None:
        """Judge a node by what it returned, to catch what happened out of the tape's sight.

        `made` has the cores of its result.
        """
        name = call_name(node)
        try:
            for tensor in made:
                self.tape.view(tensor)
        except Refused as refused:
            return refused.refusal
        if self.tape.lifted and not (TRUSTED in node.meta or is_differentiation(node)):
            nested = tensors_in([arg for arg in operands if isinstance(arg, list | tuple)])
            is_index = name.strip("_") in ("getitem", "setitem")
            if any(tensor.numel() == 1 for tensor in nested) or (nested and not is_index):
                return Refusal("host-read", f"{name} reads tensors in a list on the host")
        if node.meta.get(WITHIN) is callbacks.until_stopped or type(node.target) is Attach:
            return None
        if self.tape.calls:
            understood = len(made) == sum(value is not None for value in leaves(result))
            understood = understood or name in METADATA or type(node.target) is BackwardPass
        elif name == "requires_grad_":
            understood = not any(tensor is result for tensor in self._tensors)
        elif made:
            passed_on = set(map(id, made)) <= set(map(id, map(self.target.core, tensors)))
            understood = passed_on and (name.startswith("__") or not name.endswith("_"))
        else:
            understood = name in METADATA if tensors else is_pure(node)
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
            # A wrapper's core may be a view where the wrapper is none.
            has_origin = output.is_view and private_torch.base_of(tensor) is not tensor
            if output.input is None and tensor.is_inference() > self._was_inference:
                self.inference.append(index)
            elif has_origin > self._was_inference and private_torch.is_view_from_inference(tensor):
                self.refusals[node] = Refusal("mode", "an output is a view from inference mode")
            # Without grad mode, a view of an input gets its flag from that input.
            is_inherited = output.input is not None and not (output.is_view and self._grad_seen)
            if not tensor.requires_grad or is_inherited:
                is_tracked = has_origin and self._grad_seen and not tensor.is_inference()
                if is_tracked and private_torch.forbids_writes(tensor):
                    self.sealed[index] = private_torch.view_origin(tensor)
                continue
            if maker_of(tensor) is None:
                maker = self.lineage.leaf_makers.get(id(tensor), node)
                self.refusals[maker] = Refusal("gradient", "an output is a new leaf of autograd")
            elif has_origin and node not in self.busy and private_torch.forbids_writes(tensor):
                self._leave_view_eager(node)
            elif output.input is None and sharers[output.view.buffer] == 1 and _can_be_base(output):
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
        core, label = self.target.core(tensor), self.target.label(tensor)
        view, base = self.tape.view(core), private_torch.base_of(core)
        buffer = self.plan.buffers[view.buffer]
        if buffer.input is None and label is None and tensor.is_inference():
            self.plan.bases[view.buffer] = buffer.root  # nothing tells its views from it
            return Output(view, view != buffer.root, None)
        if buffer.input is None:
            # A wrapper has its memory to itself, since only eager can make it a view.
            owner = base if label is None else tensor
            if bases.setdefault(view.buffer, owner) is not owner:
                raise Refused("detached-output", "outputs share memory without being views")
            self.plan.bases[view.buffer] = self.tape.view(base)
            return Output(view, core is not base, None, label)
        sharing = self.tape.positions[view.buffer]
        for position in sharing:
            if self._tensors[position] is tensor:
                return Output(view, False, position, label)
        for position in sharing if label is None else ():
            given = self._tensors[position]
            related = given.is_inference() or private_torch.base_of(given) is base
            if related and given.requires_grad == tensor.requires_grad and is_plain(given):
                return Output(view, True, position)
        raise Refused(
            "detached-output", "an output shares an input's memory without being its view"
        )
