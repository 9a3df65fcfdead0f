"""Wrap a replay in the host arithmetic that feeds it, and in the structure of its outputs."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Node

from sot.backends.replay.driver import Replay
from sot.backends.replay.recorder import Recorder, Returned
from sot.ir.plan import map_leaves
from sot.ir.source import FunctionWriter, Name
from sot.ir.subgraph import Subgraph, to_function

Run = Callable[[Replay, Sequence[Any]], tuple[Any, ...] | None]


def harness(subgraph: Subgraph, recorder: Recorder) -> Run | None:
    """Return a function of a replay and the inputs, or None if the replay needs no help."""
    returned = [Returned(index) for index in range(len(recorder.plan.outputs))]
    passed = [output for output in recorder.template if isinstance(output, Node)]
    flat = all(type(output) is Returned for output in recorder.template)
    if flat and recorder.template == returned and not (recorder.slots or recorder.arithmetic):
        return None
    writer = FunctionWriter("harness", ["replay", "inputs"])
    numbers = [*recorder.slots, *passed]
    if numbers or recorder.arithmetic:
        used = {arg for node in recorder.arithmetic for arg in node.all_input_nodes}
        known = {node: recorder.known[node] for node in used if node in recorder.known}
        compute = to_function(Subgraph(subgraph.inputs, recorder.arithmetic, numbers), known=known)
        # The arithmetic is pure, so an eager run raises the same error at its proper place.
        writer.line(f"try: numbers = {writer.constant(compute)}(*inputs)")
        writer.line("except Exception: return None")
    for slot, kind in enumerate(recorder.slots.values()):
        writer.line(f"if type(numbers[{slot}]) is not {kind.__name__}: return None")
    writer.line(f"tensors = replay.run(inputs, {'numbers' if recorder.slots else '()'})")
    writer.line("if tensors is None: return None")

    def refer(leaf: Any) -> Any:
        if isinstance(leaf, Returned):
            return Name(f"tensors[{leaf.index}]")
        return Name(f"numbers[{numbers.index(leaf)}]") if isinstance(leaf, Node) else leaf

    writer.line(f"return {writer.expression(map_leaves(refer, tuple(recorder.template)))}")
    return writer.build()
