"""A graph on DTensors: recorded once for each layout, and then run on local tensors."""

import logging
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.fx import GraphModule, Node

from sot import private_torch
from sot.distributed import boundary, listing
from sot.distributed.backward import Backward, new_tensors
from sot.distributed.local import compile_local
from sot.distributed.recording import Recording, is_operand
from sot.distributed.tape import Tape, root_of
from sot.flags import IrMode
from sot.ir import modes
from sot.ir.lowering.aten import call_name
from sot.ir.lowering.layouts import Modes, Unlowerable, constant_key
from sot.ir.lowering.modules import Backend, report_fault
from sot.ir.subgraph import Subgraph, call_node, to_function
from sot.private_torch import dtensor
from sot.report import logger, note

MOST_LAYOUTS = 16
_MOST_SIGHTINGS = 64


class Program:
    """Whichever way a call takes, it makes eager's collectives in eager's order."""

    def __init__(self, graph_module: GraphModule, ir_mode: IrMode, backend: Backend) -> None:
        self.subgraph, self.ir_mode, self.backend = Subgraph.whole(graph_module), ir_mode, backend
        self.latest: Lowered | None = None
        self._eager = to_function(self.subgraph)
        self._lowered: list[Lowered] = []
        self._refused: deque[Any] = deque(maxlen=_MOST_SIGHTINGS)
        self._seen: deque[Any] = deque(maxlen=_MOST_SIGHTINGS)
        graph_module.meta["distributed"] = self

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        if watcher := private_torch.interposed_mode() or private_torch.autograd_observer():
            self.pass_over(f"the graph runs under {watcher}")
            return self._eager(*inputs)
        key, operands = boundary.unwrap(inputs)
        key += Modes.current(), torch.is_inference_mode_enabled(), dtensor.switches()
        for lowered in self._lowered:
            if lowered.key == key and lowered.fits(inputs):
                self.latest = lowered
                if lowered.backward is None or lowered.backward.may_attach(inputs):
                    return lowered.run(inputs, operands)
                return self._eager(*inputs)
        return self._record(key, inputs) if self._is_due(key, inputs) else self._eager(*inputs)

    def _is_due(self, key: Any, inputs: Sequence[Any]) -> bool:
        """The first layout is recorded at once, and any other when it comes again."""
        if key in self._refused:
            return False
        if len(self._lowered) >= MOST_LAYOUTS:
            self.pass_over(f"the graph has been lowered for {MOST_LAYOUTS} layouts already")
            return False
        pinned = sorted({position for lowered in self._lowered for position in lowered.pinned})
        sighting = [constant_key(inputs[position]) for position in pinned], key
        if self._lowered and sighting not in self._seen:
            self._seen.append(sighting)
            self.pass_over("the graph meets sizes or numbers that it has not met before")
            return False
        try:
            boundary.check_inputs(inputs)
        except Unlowerable as refusal:
            self._refused.append(key)
            self.pass_over(f"the graph {refusal}")
            return False
        return True

    def _record(self, key: Any, inputs: Sequence[Any]) -> tuple[Any, ...]:
        before, tape = _Before(inputs), Tape()
        recording = Recording(self.subgraph, inputs, tape)
        outputs = recording.run()
        try:
            if tape.refusal is None:
                self.latest = Lowered(self, key, recording, before, inputs, outputs)
                self._lowered.append(self.latest)
                if logger.isEnabledFor(logging.DEBUG):
                    logger.debug("Graph on local tensors:\n%s", self.latest)
                return outputs
            reason, node = tape.refusal
            self.pass_over(f"{call_name(node) if node else 'the graph'} {reason}", node)
        except Unlowerable as refusal:
            self.pass_over(f"the graph {refusal}")
        except Exception as error:
            report_fault("lowering", error, self.subgraph.place)
        self._refused.append(key)
        return outputs

    def pass_over(self, reason: str, node: Node | None = None) -> None:
        place = self.subgraph.place if node is None else node.meta.get("place")
        note("refusal", "not-lowered", f"{reason}, so the graph runs on DTensors", place)


class _Before:
    """What a run may change about its inputs and the thread, beside values."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self.ambient = modes.ambient()
        self.tensors = {
            position: (private_torch.version(value), _placements(value), _history(value))
            for position, value in enumerate(inputs)
            if isinstance(value, torch.Tensor)
        }

    def written(self, inputs: Sequence[Any]) -> list[int]:
        """The DTensors whose versions have advanced. A plain tensor's own kernels see to that."""
        found = []
        for position, (version, placements, history) in self.tensors.items():
            tensor = inputs[position]
            if _placements(tensor) != placements:
                raise Unlowerable("changes the placements of an input")
            if _history(tensor) is not history:
                raise Unlowerable("writes to an input that gradients flow through")
            if type(tensor) is DTensor and private_torch.version(tensor) != version:
                found.append(position)
        return found


def _placements(tensor: torch.Tensor) -> Any:
    return tensor.placements if type(tensor) is DTensor else None


def _history(tensor: torch.Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view that was made under no_grad, of a base that has been written
        return None


class Lowered:
    """The local graph for one key."""

    def __init__(
        self,
        program: Program,
        key: Any,
        recording: Recording,
        before: _Before,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
    ) -> None:
        source, tape = program.subgraph, recording.tape
        self.key = key
        self.pinned = {position: constant_key(inputs[position]) for position in recording.pinned}
        self._written = before.written(inputs)
        self._switches = _lasting_switches(source) if modes.ambient() != before.ambient else []
        numbers = [
            recording.numbers.get(n) if isinstance(n, Node) else None for n in source.outputs
        ]
        self._outputs = boundary.Outputs(tape, inputs, outputs, numbers)
        made = new_tensors(inputs, outputs)
        _check_views(tape, made)
        self.backward: Backward | None = None
        results = list(self._outputs.nodes)
        if self._outputs.tracked:
            if self._switches:
                raise Unlowerable("leaves a mode switched and an output that needs a gradient")
            positions = [at for at, value in enumerate(inputs) if is_operand(value)]
            sources = dict(zip(recording.inputs, positions, strict=True))
            self.backward = Backward(program, tape, sources, self._outputs, inputs, made)
            results += self.backward.saved
        tape.graph.output(tuple(results))
        calls = [node for node in tape.graph.nodes if node.op.startswith("call")]
        self.graph = Subgraph(recording.inputs, calls, results)
        self._run = compile_local(self.graph, program.ir_mode, program.backend, "forward")

    def fits(self, inputs: Sequence[Any]) -> bool:
        return all(constant_key(inputs[at]) == value for at, value in self.pinned.items())

    def run(self, inputs: Sequence[Any], operands: Sequence[Any]) -> tuple[Any, ...]:
        results = self._run(*operands)
        if self._written:
            torch.autograd.graph.increment_version([inputs[at] for at in self._written])
        items = self._outputs.wrap(results, inputs)
        if self.backward is not None:
            self.backward.attach(items, inputs, results[len(self._outputs.nodes) :])
        for node in self._switches:
            call_node(node, node.args, {})
        return self._outputs.arrange(items)

    def __str__(self) -> str:
        graphs = [] if self.backward is None else self.backward.graphs()
        texts = [listing.render(graph, "backward") for graph in graphs]
        return "\n\n".join([listing.render(self.graph, "forward"), *texts])


def _lasting_switches(subgraph: Subgraph) -> list[Node]:
    switches = [node for node in subgraph.nodes if node.target in modes.MODE_SWITCHES]
    if any(node.all_input_nodes for node in switches):
        raise Unlowerable("switches a mode by a value that changes")
    return switches


def _check_views(tape: Tape, made: list[torch.Tensor]) -> None:
    """Only eager can make a DTensor, or a differentiable tensor, a view in autograd's eyes."""
    roots = [root_of(tape.node_of(tensor)) for tensor in made]
    for tensor, root in zip(made, roots, strict=True):
        is_shared = root.op == "placeholder" or roots.count(root) > 1
        is_view = type(tensor) is DTensor and private_torch.base_of(tensor) is not tensor
        if is_shared and (is_view or tensor.requires_grad and root.op == "placeholder"):
            raise Unlowerable("gives a view of an input or of another output")


build = Program
