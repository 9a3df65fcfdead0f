"""A graph as a sequence of stages. Each is lowered per key, or stays at torch level.

A stage that meets a node it cannot lower is replaced by the stages before, at and after the node.
Order never changes, so writes, random draws and errors stay where they were.
"""

from collections.abc import Collection, Hashable, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from torch.fx import GraphModule, Node

from sot.flags import IrMode
from sot.ir.checks import CheckFailed
from sot.ir.lowering.aten import Cut, call_name, is_arithmetic
from sot.ir.lowering.layouts import Modes, Unlowerable, check_call, describe
from sot.ir.lowering.modules import Backend, Compiled, Run, report_fault, to_module
from sot.ir.lowering.passes import Lowering
from sot.ir.modes import MODE_SWITCHES
from sot.ir.subgraph import Subgraph, substitute, to_function
from sot.report import note

MOST_KEYS = 16
_MOST_SIGHTINGS = 2048
_FEWEST_BETWEEN_FLOATS = 10
"""Fewer nodes between two uses of a changing float, as in an optimizer, are not worth a stage."""


class Program:
    def __init__(
        self, graph_module: GraphModule, ir_mode: IrMode, backend: Backend, role: str = "forward"
    ) -> None:
        def lower_again(backward: GraphModule) -> Run:
            return Program(backward, ir_mode, backend, "backward")

        self._whole = whole = Subgraph.whole(graph_module)
        lowering = Lowering(ir_mode, backend, lower_again, role)
        dynamic = bool(graph_module.meta.get("dynamic"))
        self._first = _Stage(whole.part(whole.nodes), lowering, dynamic)
        self._first.cut([node for node in whole.nodes if node.target in MODE_SWITCHES])

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        values = dict(zip(self._whole.inputs, inputs, strict=True))
        pending = [self._first]
        while pending:
            stage = pending.pop()
            given = [values[node] for node in stage.subgraph.inputs]
            if (run := stage.select(given)) is None:
                pending += reversed(stage.parts)
                continue
            values.update(zip(stage.subgraph.outputs, run(*given), strict=True))
            for node in stage.dead:
                del values[node]
        return tuple(substitute(list(self._whole.outputs), values))


class _Stage:
    def __init__(
        self, subgraph: Subgraph, lowering: Lowering, dynamic: bool, kept: bool = False
    ) -> None:
        self.subgraph, self._lowering, self._dynamic, self._kept = subgraph, lowering, dynamic, kept
        self.parts: list[_Stage] = []
        """The stages that have replaced this one."""
        self.dead: list[Node] = []
        """The inputs that nothing needs afterwards."""
        self._lowered: dict[Hashable, Run] = {}
        self._seen: set[int] = set()

    def select(self, inputs: Sequence[Any]) -> Run | None:
        """Return the function for this call, or None if `parts` take over."""
        if self.parts:
            return None
        if self._kept:
            return self._at_torch_level
        if float in map(type, inputs):
            self._cut_at_floats(inputs)
            return None
        modes = Modes.current()
        key = modes, describe(inputs)
        return self._lowered.get(key) or self._lower_if_due(key, inputs, modes)

    def _lower_if_due(self, key: Hashable, inputs: Sequence[Any], modes: Modes) -> Run | None:
        try:
            check_call(inputs, modes)
        except Unlowerable as refusal:
            return self._pass_over(f"the graph {refusal}")
        if len(self._lowered) >= MOST_KEYS:
            return self._pass_over(f"the graph has been lowered for {MOST_KEYS} layouts already")
        if self._dynamic and self._lowered and hash(key) not in self._seen:
            if len(self._seen) >= _MOST_SIGHTINGS:
                self._seen.clear()
            self._seen.add(hash(key))
            return self._pass_over("the graph meets sizes or integers that it has not met before")
        try:
            run = self._lowering.lower(self.subgraph, inputs, modes)
        except CheckFailed:
            run = self._at_torch_level  # it raises in the right place, after the right effects
        except Cut as cut:
            for node, reason in cut.reasons.items():
                _note_kept(node, reason)
            self.cut(cut.reasons)
            return None
        except Exception as error:
            report_fault("lowering", error, self.subgraph.place)
            run = self._at_torch_level
        return self._lowered.setdefault(key, run)

    def _cut_at_floats(self, inputs: Sequence[Any]) -> None:
        """A float input changes between calls, and tracing would freeze it into the operators."""
        given = dict(zip(self.subgraph.inputs, inputs, strict=True))
        numbers = {node for node, value in given.items() if type(value) in (int, float)}
        changing = {node for node in numbers if type(given[node]) is float}
        kept: list[Node] = []
        nodes, previous = self.subgraph.nodes, None
        for position, node in enumerate(nodes):
            if changing.isdisjoint(node.all_input_nodes):
                continue
            if is_arithmetic(node) and numbers.issuperset(node.all_input_nodes):
                numbers.add(node)
                changing.add(node)
            else:
                _note_kept(node, "takes a float that changes")
            is_near = previous is not None and position - previous <= _FEWEST_BETWEEN_FLOATS
            kept += nodes[previous if is_near else position : position + 1]
            previous = position
        self.cut(kept)

    def _pass_over(self, reason: str) -> Run:
        note("refusal", "not-lowered", f"{reason}, so it runs at torch level", self.subgraph.place)
        return self._at_torch_level

    def cut(self, kept: Collection[Node]) -> None:
        """Split around nodes that stay at torch level."""
        if not kept:
            return
        parts = [
            _Stage(self.subgraph.part(list(group)), self._lowering, self._dynamic, is_kept)
            for is_kept, group in groupby(self.subgraph.nodes, set(kept).__contains__)
        ]
        needed_later = {*self.subgraph.outputs, *self.subgraph.inputs} - set(self.dead)
        for part in reversed(parts):
            part.dead = [node for node in part.subgraph.inputs if node not in needed_later]
            needed_later.update(part.subgraph.inputs)
        self.parts = parts

    @cached_property
    def _at_torch_level(self) -> Run:
        if all(node.target in MODE_SWITCHES for node in self.subgraph.nodes):
            return to_function(self.subgraph)
        module = to_module(self.subgraph, IrMode.TORCH, self._lowering.role, self._dynamic)
        return Compiled(module, self._lowering.backend)


def _note_kept(node: Node, reason: str) -> None:
    text = f"{call_name(node)} {reason}, so it runs at torch level"
    note("refusal", "not-lowered", text, node.meta.get("place"))
