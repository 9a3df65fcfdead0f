"""Wrap a replay in its host work: arithmetic, mode switches, autograd, the outputs' structure."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from sot import private_torch
from sot.drivers.driver import LoadedPlan
from sot.ir.nodes import call_name
from sot.ir.source import FunctionWriter, Name
from sot.ir.subgraph import Subgraph, to_function
from sot.record.pairs import Pair
from sot.record.recorder import Recorder, Returned
from sot.refusals import Refusal, Refused, Unreplayable
from sot.trees import map_leaves

Reporter = Callable[[Refusal], None]
Harness = Callable[[LoadedPlan, Sequence[Any]], tuple[Any, ...] | None]


def harness(
    subgraph: Subgraph, recorder: Recorder, pair: Pair | None, forced: bool, report: Reporter
) -> Harness | None:
    """Return a function of a replay and the inputs, or None if the replay needs no help."""
    slots, arithmetic = recorder.slots.kinds, recorder.slots.arithmetic
    returned = [Returned(index) for index in range(len(recorder.plan.outputs))]
    passed = [output for output in recorder.template if isinstance(output, Node)]
    flat = all(type(output) is Returned for output in recorder.template)
    work = slots or arithmetic or recorder.switches or recorder.sealed or recorder.lineage.is_active
    if flat and recorder.template == returned and not work:
        return None
    writer = FunctionWriter("harness", ["replay", "inputs"])
    if recorder.lineage.is_active:
        check = partial(_needs_eager_autograd, subgraph, pair, forced, report)
        writer.line(f"if {writer.constant(check)}(inputs): return None")
    numbers = [*slots, *passed]
    if numbers or arithmetic:
        used = {arg for node in arithmetic for arg in node.all_input_nodes}
        known = {node: recorder.known[node] for node in used if node in recorder.known}
        compute = to_function(Subgraph(subgraph.inputs, arithmetic, numbers), known=known)
        # The arithmetic is pure, so an eager run raises the same error at its proper place.
        writer.line(f"try: numbers = {writer.constant(compute)}(*inputs)")
        writer.line("except Exception: return None")
    for slot, kind in enumerate(slots.values()):
        writer.line(f"if type(numbers[{slot}]) is not {kind.__name__}: return None")
    run = f"tensors = replay.run(inputs, {'numbers' if slots else '()'})"
    if recorder.turns_grad_on and any(output.is_view for output in recorder.plan.outputs):
        # Autograd refuses differentiable writes to a view that was made without grad mode.
        run = f"with {writer.constant(torch.enable_grad)}(): {run}"
    writer.line(run)
    writer.line("if tensors is None: return None")
    for index, origin in recorder.sealed.items():
        seal = writer.constant(private_torch.set_view_origin)
        writer.line(writer.call(seal, [Name(f"tensors[{index}]"), origin], {}))
    if pair is not None:
        writer.line(f"tensors = {writer.constant(pair)}.attach(tensors, inputs)")
    for node in recorder.switches:
        writer.line(writer.call(writer.constant(node.target), node.args, node.kwargs))

    positions = {node: at for at, node in enumerate(numbers)}

    def refer(leaf: Any) -> Any:
        if isinstance(leaf, Returned):
            return Name(f"tensors[{leaf.index}]")
        return Name(f"numbers[{positions[leaf]}]") if isinstance(leaf, Node) else leaf

    writer.line(f"return {writer.expression(map_leaves(refer, tuple(recorder.template)))}")
    return writer.build()


def _needs_eager_autograd(
    subgraph: Subgraph, pair: Pair | None, forced: bool, report: Reporter, inputs: Sequence[Any]
) -> bool:
    if pair is not None and pair.culprits:
        reason = f"the backward of {call_name(subgraph.nodes[pair.culprits[0]])} cannot be replayed"
        raise Unreplayable(dict.fromkeys(pair.culprits, Refusal("gradient", reason)))
    if pair is not None and pair.obstacle is not None and not forced:
        raise Refused(*pair.obstacle)
    refusal = None if pair is None else pair.objection(inputs)
    if observer := private_torch.autograd_observer():
        refusal = Refusal("mode", f"{observer} is active")
    if refusal:
        report(refusal)
    return refusal is not None
