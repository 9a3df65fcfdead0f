"""Loops whose number of turns depends on tensor values: one turn is traced, for all turns.

The first pass through the body finds what a turn changes. Each further pass runs on parameters
that are as general as the passes so far demand, until a pass demands no more.
"""

from collections.abc import Callable, Hashable
from typing import Any

from sot.executor.table import Result
from sot.ir.control import WhileLoop
from sot.trace.symbols import Symbol, Tree
from sot.trace.trace import tree_of
from sot.trace.values import FALSE, NULL, TRUE, Var
from sot.whole import branches, markers, regions
from sot.whole.changes import Change, Changes
from sot.whole.errors import WholeRefusal
from sot.whole.merging import Merger
from sot.whole.regions import Path, PathOutline, Raises
from sot.whole.rehearsal import Rehearsal
from sot.whole.stand_ins import ABSENT, DEAD, Unusable, is_on_data, now
from sot.whole.table import whole

_MOST_PASSES = 12


@whole(markers.while_loop)
def _while_loop(ex: Rehearsal, label: Var, value: Var) -> Result:
    frame, test = ex.frames[-1], branches.test_of(ex, value)
    if test is None and is_open(ex, label.value):
        test = branches.truth(ex, value)
        if test is None:
            raise WholeRefusal(
                "unconverted", "this test is a tensor on one turn and an object on another"
            )
    if test is None:
        return branches.truth(ex, value)
    regions.arrive(ex, label.value, True, test)
    if not is_on_data(test):
        return test
    if roll(ex, label.value, test, lambda: regions.finish_call(frame, branches.OPERANDS, TRUE)):
        return FALSE
    return TRUE


def is_open(ex: Rehearsal, label: int) -> bool:
    frame = ex.frames[-1]
    return any(r.frame is frame and r.label == label and r.is_loop for r in ex.trace.regions)


def roll(ex: Rehearsal, label: int, test: Var, enter: Callable[[], None]) -> bool:
    """Make one node of the remaining turns. `enter` completes the running marker to start a turn.

    False means that one turn must first be traced as plain code.
    """
    frame = ex.frames[-1]
    peel = "peel", ex.site_of(label)
    if peel in ex.hints and (frame, label) not in ex.peeled:
        ex.peeled.add((frame, label))
        otherwise = "this loop has no turn, and so leaves a variable unbound or of another type"
        regions.require(ex, test, True, otherwise)
        return False
    ex.peeled.discard((frame, label))
    _LoopTracer(ex, label, test, enter, peel).trace()
    return True


class _LoopTracer:
    def __init__(
        self, ex: Rehearsal, label: int, test: Var, enter: Callable[[], None], remedy: Hashable
    ) -> None:
        self.ex, self.label, self.test, self.enter, self.remedy = ex, label, test, enter, remedy
        self.start = now()
        self.state: Changes = {}
        """For each place that a turn changes, `new` is its value at the start of any turn."""
        self.initial: dict[Symbol, Tree] = {}
        """The parameters, each with its value before the first turn."""

    def trace(self) -> None:
        ex, graph = self.ex, self.ex.trace.graph
        size = graph.size
        for _ in range(_MOST_PASSES):
            graph.size = size
            path = regions.follow(ex, self.label, True, self._begin)
            if isinstance(path, Raises):
                regions.require(ex, self.test, False, f"a turn of this loop leads to {path.what}")
                return
            merger = Merger(ex.trace, self.start, path.region.writes.owners, True)
            merged = self._merge(path, merger)
            if self._is_stable(merged, merger):
                return self._emit(path, merged, merger)
            self.state = merged
            self.initial = {each.symbol: self._before(each.first) for each in merger.carried}
        raise WholeRefusal(
            "different-types", "the types of this loop's variables change on every turn"
        )

    def _begin(self) -> None:
        for change in self.state.values():
            change.target.write(self.ex.trace, change.new)
        self.enter()

    def _before(self, tree: Tree) -> Tree:
        return self.initial.get(tree, tree) if isinstance(tree, Symbol) else tree

    def _merge(self, path: Path, merger: Merger) -> Changes:
        merged: Changes = {}
        for key, change in (self.state | path.changes).items():
            first = self.state[key].new if key in self.state else change.old
            second = change.new if key in path.changes else change.old
            sides = first, second
            value = regions.merge_change(
                self.ex, merger, change.target, path.pc, sides, self.remedy
            )
            merged[key] = Change(change.target, change.old, value)
        return merged

    def _is_stable(self, merged: Changes, merger: Merger) -> bool:
        firsts = [each.first for each in merger.carried]
        if len(firsts) != len(self.initial) or any(each.has_widened for each in merger.carried):
            return False
        if {id(first) for first in firsts} != set(map(id, self.initial)):
            return False
        before = {key: change.old for key, change in merged.items()}
        before |= {key: change.new for key, change in self.state.items()}
        return all(_role(change.new) is _role(before[key]) for key, change in merged.items())

    def _emit(self, path: Path, merged: Changes, merger: Merger) -> None:
        trace, carried = self.ex.trace, merger.carried
        trace.settle(path.value)
        outline = PathOutline(path, [tree_of(path.value), *(each.second for each in carried)])
        parameters = [each.first for each in carried]
        captured = regions.in_order(outline.reads.difference(parameters))
        body = outline.body([*parameters, *captured], trace.graph.dynamic)
        target = WhileLoop(body, [each.kind for each in carried])
        operands = [tree_of(self.test), *map(self._before, parameters), *captured]
        regions.emit_control(self.ex, target, operands, carried)
        for change in merged.values():
            change.target.write(trace, change.new)


def _role(value: Any) -> object:
    """Tells apart the values that no parameter shows: gaps, and unbound or unusable variables."""
    if type(value) is list:
        return list
    if value is NULL or value is DEAD or value is ABSENT:
        return value
    return Unusable if type(value.contents) is Unusable else Var
