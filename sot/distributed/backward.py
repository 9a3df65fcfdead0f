"""The backward pass of a local graph whose outputs need gradients.

Its collectives depend on the placements of the cotangents, so it is recorded when they arrive.
Eager autograd runs that first pass, on a history that is rebuilt without computing or sending.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.tensor import DTensor
from torch.fx import Node

from sot import private_torch
from sot.distributed import boundary
from sot.distributed.local import compile_local
from sot.distributed.recording import Recording
from sot.distributed.tape import FLOATS, Tape, root_of
from sot.ir.lowering.layouts import Modes, Unlowerable
from sot.ir.lowering.modules import Run
from sot.ir.subgraph import Subgraph
from sot.private_torch import Operator, dtensor
from sot.trees import tensors_in

if TYPE_CHECKING:
    from sot.distributed.program import Program

_MOST_PASSES = 8
_FREED = (
    "Trying to backward through the graph a second time, after its saved tensors were freed. "
    "Specify retain_graph=True in the first backward pass."
)
_CHANGED = (
    "one of the variables needed for gradient computation has been modified by an inplace operation"
)


@dataclass(slots=True)
class _Call:
    """What one forward run leaves for its backward pass."""

    inputs: Sequence[Any]
    saved: Sequence[torch.Tensor]
    versions: dict[Node, list[tuple[torch.Tensor, int]]] = field(default_factory=dict)
    """By the owner of some memory, the caller's tensors on it and their versions."""


@dataclass(slots=True)
class _Pass:
    key: Any
    graph: Subgraph
    reads: list[Node]
    """The forward graph's nodes that it takes after the cotangents."""
    outputs: boundary.Outputs
    run: Run


class Backward:
    def __init__(
        self,
        program: "Program",
        tape: Tape,
        sources: dict[Node, int],
        outputs: boundary.Outputs,
        inputs: Sequence[Any],
        made: list[torch.Tensor],
    ) -> None:
        """`sources` has the position among the inputs of each placeholder on the tape."""
        self._program, self._sources, self._modes = program, sources, Modes.current()
        self._wanted = [at for at, v in enumerate(inputs) if getattr(v, "requires_grad", False)]
        _check_history(program.subgraph, inputs, [t for t in made if t.requires_grad])
        self._tracked, self._roots = outputs.tracked, outputs.roots()
        self._script = tape.calls
        # Beside the outputs, only autograd still holds memory that the run allocated.
        self.saved = [node for node in tape.storages.values() if node.op != "placeholder"]
        self._passes: list[_Pass] = []
        self._placements: dict[int, Any] = {}
        """Those of the latest gradient of each DTensor input."""

    def graphs(self) -> list[Subgraph]:
        return [found.graph for found in self._passes]

    def may_attach(self, inputs: Sequence[Any]) -> bool:
        """Whether delivering all gradients at the end leaves the collectives in eager's order."""
        for position in self._wanted:
            tensor = inputs[position]
            if tensor.is_leaf:
                if private_torch.has_gradient_hooks(tensor):
                    self._program.pass_over("a parameter has a hook that may communicate")
                    return False
                old = getattr(tensor.grad, "placements", None)
                if old is not None and old != self._placements.get(position, old):
                    self._program.pass_over("adding to an earlier gradient may communicate")
                    return False
        return True

    def attach(
        self, items: list[Any], inputs: Sequence[Any], saved: Sequence[torch.Tensor]
    ) -> None:
        """Give a history to the items that need one."""
        call = _Call(inputs, saved)
        fresh = [items[at] for at in self._tracked]
        fresh = [item if type(item) is DTensor else item.detach() for item in fresh]
        wanted = [inputs[position] for position in self._wanted]
        with torch.enable_grad():
            attached = LocalGraph.apply(self, call, fresh, *wanted)
        for at, tensor in zip(self._tracked, attached, strict=True):
            items[at] = tensor
        watched = [(node, inputs[position]) for node, position in self._sources.items()]
        # An alias shares the version counter, and makes no cycle through the history.
        for root, item in zip(self._roots, items, strict=True):
            if root is not None and isinstance(item, torch.Tensor):
                watched.append((root, item.detach()))
        for node, value in watched:
            if isinstance(value, torch.Tensor):
                call.versions.setdefault(node, []).append((value, private_torch.version(value)))

    def run(self, call: _Call, cotangents: Sequence[Any], needs: list[bool]) -> list[Any]:
        is_plain = not (torch.is_grad_enabled() or private_torch.interposed_mode())
        try:
            boundary.check_inputs(cotangents)
        except Unlowerable:
            is_plain = False
        key, operands = boundary.unwrap(cotangents) if is_plain else ([], [])
        key += needs, dtensor.switches(), Modes.current()
        found = next((known for known in self._passes if known.key == key), None)
        if found is None:
            gradients = self._run_eagerly(call, cotangents, needs, key if is_plain else None)
        else:
            _check_versions(call, found.reads)
            values = dict(zip(self.saved, call.saved, strict=True))
            for node in found.reads:
                if node not in values:
                    values[node] = dtensor.local_of(call.inputs[self._sources[node]])
            results = found.run(*operands, *[values[node] for node in found.reads])
            gradients = found.outputs.arrange(found.outputs.wrap(results, cotangents))
        pending = iter(gradients)
        given = [next(pending) if need else None for need in needs]
        for position, gradient in zip(self._wanted, given, strict=True):
            if type(gradient) is DTensor:
                self._placements[position] = gradient.placements
        return given

    def _run_eagerly(
        self, call: _Call, cotangents: Sequence[Any], needs: list[bool], key: Any
    ) -> Sequence[Any]:
        """Run the pass through eager autograd, and keep a graph of it if there is a key."""
        creates_graph = torch.is_grad_enabled()
        tape = _Playback(self._script, dict(zip(self.saved, call.saved, strict=True)))
        aliases: dict[int, Any] = {}
        inputs = [aliases.setdefault(id(v), _stand_in(v, creates_graph)) for v in call.inputs]
        with _adopted(self._modes):
            recording = Recording(self._program.subgraph, inputs, tape)
            made = new_tensors(inputs, recording.run())
        tape.finish(dict(zip(recording.inputs, self._sources, strict=True)))
        seeds = [tape.placeholder(c, "cotangent") for c in cotangents if c is not None and key]
        roots = zip([t for t in made if t.requires_grad], cotangents, strict=True)
        pairs = [(root, cotangent) for root, cotangent in roots if cotangent is not None]
        targets = [inputs[at] for at, need in zip(self._wanted, needs, strict=True) if need]
        if not pairs or not targets:
            return [None] * len(targets)
        # A tensor that is two of the inputs gets its gradient once.
        distinct = list({id(target): target for target in targets}.values())
        with tape, torch.autograd.set_multithreading_enabled(False):
            found = torch.autograd.grad(
                [root for root, _ in pairs],
                distinct,
                [cotangent for _, cotangent in pairs],
                create_graph=creates_graph,
                allow_unused=True,
            )
            for gradient in tensors_in(found):
                dtensor.local_of(gradient)  # The graph must end with every wait.
        by_target = dict(zip(map(id, distinct), found, strict=True))
        gradients = [by_target.pop(id(target), None) for target in targets]
        _check_versions(call, [tape.twins[node] for node in tape.reads([])])
        if key and len(self._passes) < _MOST_PASSES:
            try:
                self._keep(key, tape, seeds, cotangents, gradients)
            except Unlowerable as refusal:
                self._program.pass_over(f"the backward pass {refusal}")
        return gradients

    def _keep(
        self,
        key: Any,
        tape: "_Playback",
        seeds: list[Node],
        cotangents: Sequence[Any],
        gradients: Any,
    ) -> None:
        if tape.refusal is not None:
            raise Unlowerable(tape.refusal[0])
        outputs = boundary.Outputs(tape, cotangents, gradients, [None] * len(gradients))
        reads = tape.reads(outputs.nodes)
        twins = [tape.twins[node] for node in reads]
        if not all(twin in self._sources or twin in self.saved for twin in twins):
            raise Unlowerable("reads a tensor that autograd did not save")
        graph = Subgraph([*seeds, *reads], tape.later(), outputs.nodes)
        run = compile_local(graph, self._program.ir_mode, self._program.backend, "backward")
        self._passes.append(_Pass(key, graph, twins, outputs, run))


class LocalGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Backward, call: _Call, outputs: list[Any], *inputs: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.owner, ctx.call = backward, call
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        call = ctx.call
        if call is None:
            raise RuntimeError(_FREED)
        if not private_torch.backward_keeps_graph():
            ctx.call = None
        needs = [private_torch.backward_reaches(node) for node, _ in ctx.next_functions]
        return None, None, None, *ctx.owner.run(call, cotangents, needs)


class _Playback(Tape):
    """Until `finish`, kernels and collectives are skipped, and give what the real run saved."""

    def __init__(self, script: list[Node | None], saved: dict[Node, torch.Tensor]) -> None:
        super().__init__()
        self._script, self._saved = script, saved
        self._is_live = False
        self.twins: dict[Node, Node] = {}
        """For each forward value that owns memory, its node on the real run's tape."""

    def compute(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        node = None if self._is_live else self._script[len(self.calls)]
        if node is None or FLOATS in node.meta or node.target is torch.tensor:
            return op(*args, **kwargs)
        if node.target is not op:
            raise RuntimeError(f"dy2st expected {node.target} in a repeated run, but met {op}")
        if "results" not in node.meta:  # a write or a wait
            return kwargs.get("out", args[0]) if private_torch.returns_one_tensor(op) else None
        pairs = zip(node.meta["results"], node.meta["numbers"], strict=True)
        values = [number if result is None else self._value(result) for result, number in pairs]
        return values[0] if node.meta["results"] == [node] else values

    def _value(self, node: Node) -> torch.Tensor:
        return self._saved[node].data if node in self._saved else node.meta["layout"].empty()

    def finish(self, placeholders: dict[Node, Node]) -> None:
        if self.refusal is not None or len(self.calls) != len(self._script):
            raise RuntimeError("dy2st could not repeat the forward run of a graph on DTensors")
        self._is_live, self._forward = True, set(self.graph.nodes)
        self.twins.update(placeholders)
        for ours, theirs in zip(self.calls, self._script, strict=True):
            if ours is not None and theirs is not None and "results" in ours.meta:
                self.twins.update(zip(ours.meta["results"], theirs.meta["results"], strict=True))

    def later(self) -> list[Node]:
        """The calls of the backward pass."""
        return [n for n in self.graph.nodes if n not in self._forward and n.op != "placeholder"]

    def reads(self, outputs: list[Node]) -> list[Node]:
        """The owners of the forward run's memory that the backward pass uses."""
        used = [*outputs, *[arg for node in self.later() for arg in node.all_input_nodes]]
        return list(dict.fromkeys(root_of(node) for node in used if node in self._forward))


def new_tensors(inputs: Sequence[Any], outputs: Sequence[Any]) -> list[torch.Tensor]:
    given = set(map(id, inputs))
    return list({id(t): t for t in tensors_in(outputs) if id(t) not in given}.values())


def _stand_in(value: Any, stays_attached: bool) -> Any:
    """The same values, with a history and a version of their own."""
    if not isinstance(value, torch.Tensor):
        return value
    if stays_attached and value.requires_grad:
        return torch.ops.aten.alias(value)
    local = dtensor.local_of(value).data
    if type(value) is DTensor:
        return dtensor.wrap(local, dtensor.spec_of(value), value.requires_grad)
    return local.requires_grad_(value.requires_grad)


@contextmanager
def _adopted(modes: Modes) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(modes.grad))
        for device, dtype in Modes.current().autocast:
            stack.enter_context(torch.autocast(device, dtype, enabled=False))
        for device, dtype in modes.autocast:
            stack.enter_context(torch.autocast(device, dtype))
        for default in modes.default_devices:
            stack.enter_context(default)
        yield


def _check_versions(call: _Call, reads: list[Node]) -> None:
    for node in reads:
        for tensor, version in call.versions.get(node, ()):
            if private_torch.version(tensor) != version:
                raise RuntimeError(_CHANGED)


def _check_history(subgraph: Subgraph, inputs: Sequence[Any], outputs: list[torch.Tensor]) -> None:
    """One autograd node must be able to stand for all that the run recorded."""
    if any(tensor.grad_fn is None for tensor in outputs):
        raise Unlowerable("gives a new leaf of autograd")
    uses_autocast = Modes.current().autocast or any(
        node.target is torch.set_autocast_enabled for node in subgraph.nodes
    )
    for node, value in zip(subgraph.inputs, inputs, strict=True):
        if uses_autocast and getattr(value, "requires_grad", False) and value.is_leaf:
            if len(node.users) > 1:
                raise Unlowerable("may share autocast's cast of a weight between two uses")
    edges = {(tensor.grad_fn, tensor.output_nr) for tensor in outputs}
    seen = {tensor.grad_fn for tensor in tensors_in(inputs) if not tensor.is_leaf}
    pending: list[Any] = [tensor.grad_fn for tensor in outputs]
    while pending:
        function = pending.pop()
        if function is not None and function not in seen:
            seen.add(function)
            if not edges.isdisjoint(function.next_functions):
                raise Unlowerable("has one differentiable output that feeds another")
            pending += [following for following, _ in function.next_functions]
