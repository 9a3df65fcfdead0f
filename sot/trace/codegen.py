"""Turn a finished trace into the Python source of one function.

The function takes the state at the segment's point. On a miss it returns the number of the line
that failed. Otherwise it runs the graph and the journal, and returns the segment's result.
"""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from operator import attrgetter
from types import ModuleType
from typing import Any

import torch

from sot.collector import uncollected
from sot.ir.checks import UNEXPECTED
from sot.trace import forms
from sot.trace.conditions import Condition
from sot.trace.graph import Graph, graph_inputs
from sot.trace.symbols import (
    GRAPH,
    JOURNAL,
    START,
    Constant,
    Guard,
    Node,
    Parameter,
    Readout,
    Symbol,
    Tree,
    symbols_in,
)

_DEEPEST_INLINING = 12
_MOST_DESCRIBED = 80
_NUMBERS = frozenset({id(int), id(float)})
_GRAPH = "(labelled if profiler._is_profiler_enabled else graph)"


@dataclass(slots=True)
class Recording:
    """A finished trace. It holds no witness."""

    arity: int
    checks: list[Symbol]
    graph: Graph
    effects: list[Symbol]
    result: Tree
    assumed: frozenset[Condition] = frozenset()


@dataclass
class Source:
    arity: int
    text: str
    """The function. Its guards and reads are blank lines if they were not spelled out."""
    constants: dict[str, Any]
    lines: dict[int, Symbol]
    """The guard or read on each line that can miss."""
    reads: list[Symbol]
    """The guards and reads, in order."""
    exported: list[Symbol]
    """The reads that the rest of the function uses."""
    variant: str
    """The same function, with a call of `guards` in place of its guards and reads."""
    nodes: list[Node]
    inputs: list[Symbol]
    outputs: list[Symbol]


@uncollected
def generate(recording: Recording, after_guards: list[str], spells_guards: bool = True) -> Source:
    """The caller supplies `graph` and the other names that `_graph` writes."""
    return _SegmentWriter(recording).write(after_guards, spells_guards)


def _numbers_first(reads: list[Symbol]) -> list[Symbol]:
    """Move the guards on plain numbers in the state to the front.

    A counter or a flag is what usually tells the segments of a loop apart, so a miss ends at once.
    Behind the guard on its type, such a test runs no user code and relies on no other guard.
    """
    numbers: set[Symbol] = set()

    def is_number(arg: Tree) -> bool:
        if isinstance(arg, Symbol) and arg.stage:
            return arg in numbers
        return id(type(arg.value if isinstance(arg, Constant) else arg)) in _NUMBERS

    def is_later(read: Symbol) -> bool:
        if read.form is forms.TYPE_IS and isinstance(read.args[0], Parameter):
            if isinstance(read, Guard) and id(getattr(read.args[1], "value", None)) in _NUMBERS:
                numbers.add(read.args[0])
                return False
        elif numbers and read.form in forms.CHEAP_ON_NUMBERS and all(map(is_number, read.args)):
            numbers.add(read)
            return False
        return not isinstance(read, Parameter)

    return sorted(reads, key=is_later)


def _readouts(journal: list[Symbol]) -> list[Symbol]:
    """The readouts, with all that they need of the journal's stage, in order."""
    needed: set[Symbol] = set()
    for symbol in reversed(journal):
        if type(symbol) is Readout or symbol in needed:
            needed.update((symbol, *symbols_in(symbol.args)))
    return [symbol for symbol in journal if symbol in needed]


class _SegmentWriter:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.names: dict[Symbol, str] = {}
        self.constants: dict[str, Any] = {}
        self.constant_names: dict[int, str] = {}
        self.text: list[str] = []
        self.lines: dict[int, Symbol] = {}
        self.uses: defaultdict[Symbol, int] = defaultdict(int)
        self.named: set[Symbol] = set()
        """Symbols that a later stage uses."""
        self.depths: dict[Symbol, int] = {}

    def write(self, after_guards: list[str], spells_guards: bool) -> Source:
        recording = self.recording
        stages = self._live()
        self.text.append(f"def segment({', '.join(f's{i}' for i in range(recording.arity))}):")
        self._guards(stages[START], spells_guards)
        exported = [s for s in stages[START] if s in self.named and not isinstance(s, Parameter)]
        variant, body = self._native_head(exported), len(self.text)
        self.text += [f"    {line}" for line in after_guards]
        nodes = [node for node in stages[GRAPH] if isinstance(node, Node)]
        inputs = graph_inputs(nodes)
        outputs: list[Symbol] = [node for node in nodes if node in self.named]
        if nodes or recording.graph.expectations:
            self._graph(nodes, inputs, outputs, _readouts(stages[JOURNAL]))
        cancelled = recording.graph.early_effects.difference(recording.effects)
        for entry in stages[JOURNAL]:
            if entry in self.names or entry in cancelled and not self.uses[entry]:
                continue
            code = self._fill(entry)
            self.text.append(
                f"    {self._name(entry)} = {code}" if self.uses[entry] else f"    {code}"
            )
        self.text.append(f"    return {self._render(recording.result)}\n")
        reads = self.lines, stages[START], exported, "\n".join(variant + self.text[body:])
        text = "\n".join(self.text)
        return Source(recording.arity, text, self.constants, *reads, nodes, inputs, outputs)

    def _native_head(self, exported: list[Symbol]) -> list[str]:
        return [
            self.text[0],
            f"    found = guards({self.text[0].partition('(')[2].removesuffix(':')}",
            "    if type(found) is int: return found",
            f"    [{', '.join(self.names[symbol] for symbol in exported)}] = found",
        ]

    def _live(self) -> dict[int, list[Symbol]]:
        """The symbols that the segment needs, by stage and in order."""
        recording, uses, named = self.recording, self.uses, self.named
        graph = recording.graph
        results = list(symbols_in((recording.result, graph.generators, graph.expectations)))
        for result in results:
            uses[result] += 1
        named.update(results)
        pending = [*recording.checks, *graph.nodes, *recording.effects, *results]
        pending += graph.early_effects
        live: set[Symbol] = set()
        while pending:
            symbol = pending.pop()
            if symbol in live:
                continue
            live.add(symbol)
            stage = symbol.stage
            tree = symbol.operands if type(symbol) is Node else symbol.args
            for needed in symbols_in(tree):
                uses[needed] += 1
                pending.append(needed)
                if needed.stage != stage:
                    named.add(needed)
            if symbol.writes:
                pending += symbol.writes
        stages: dict[int, list[Symbol]] = {START: [], GRAPH: [], JOURNAL: []}
        for symbol in sorted(live, key=attrgetter("order")):
            stages[symbol.stage].append(symbol)
        stages[START] = _numbers_first(stages[START])
        return stages

    def _guards(self, symbols: list[Symbol], spells: bool) -> None:
        text = self.text
        text.append("    try:")
        start = len(text)
        for symbol in symbols:
            if isinstance(symbol, Parameter):
                self.names[symbol] = f"s{symbol.path}"
                continue
            code = self._fill(symbol) if spells else ""
            if type(symbol) is Guard:
                test = f"not ({code})" if symbol.holds else code
                line = f"        if {test}: return {len(text) + 1}"
            elif self._inlines(symbol):
                self.names[symbol] = f"({code})" if symbol.form.is_operator else code
                continue
            else:
                line = f"        {self._name(symbol)} = {code}"
            text.append(line if spells else "")
            self.lines[len(text)] = symbol
        if len(text) == start:
            text.pop()
        else:
            text.append("    except (LookupError, AttributeError, ArithmeticError, ValueError,")
            text.append("            TypeError, RuntimeError) as error:")
            text.append("        return error.__traceback__.tb_lineno")

    def _inlines(self, symbol: Symbol) -> bool:
        if self.uses[symbol] != 1 or symbol in self.named:
            return False
        below = (self.depths.get(arg, 0) for arg in symbol.args if isinstance(arg, Symbol))
        depth = 1 + max(below, default=0)
        if depth > _DEEPEST_INLINING:
            return False
        self.depths[symbol] = depth
        return True

    def _graph(
        self, nodes: list[Node], inputs: list[Symbol], outputs: list[Symbol], readouts: list[Symbol]
    ) -> None:
        call = f"{_GRAPH}({', '.join(self.names[symbol] for symbol in inputs)})"
        generators = self.recording.graph.generators
        targets = "".join(f"{self._name(output)}, " for output in outputs)
        saved, early = "()", sorted(self.recording.graph.early_effects, key=attrgetter("order"))
        if generators:
            self.text.append(f"    saved = save_generators({self._render(tuple(generators))})")
            saved = "saved"
        wrote, first = "False", self.recording.graph.first_written
        if early and first is not None:
            self.text.append(f"    before = version({self._render(first)})")
            wrote = f"before != version({self._render(first)})"
        self.text += [
            "    try:",
            *[f"        {targets}= {call}" if outputs else f"        {call}"] * bool(nodes),
            *[
                f"        if {'not ' * holds}{self.names[tensor]}: raise Unexpected({UNEXPECTED!r})"
                for tensor, holds in self.recording.graph.expectations
            ],
            *[f"        {self._name(read)} = {self._fill(read)}" for read in readouts],
            "    except BaseException as error:",
            *[f"        reached = failed_at(error, {wrote})"] * bool(early),
            *[f"        if reached > {entry.order}: {self._fill(entry)}" for entry in early],
            f"        return graph_failed(error, {saved})",
        ]

    def _name(self, symbol: Symbol) -> str:
        name = self.names[symbol] = f"{' vtn'[symbol.stage]}{len(self.names)}"
        return name

    def _fill(self, symbol: Symbol) -> str:
        return symbol.form.spelling.format(*map(self._render, symbol.args))

    def _render(self, tree: Tree) -> str:
        if isinstance(tree, Symbol):
            return self._constant(tree.value) if isinstance(tree, Constant) else self.names[tree]
        return _display(tree, self._render) or self._constant(tree)

    def _constant(self, value: Any) -> str:
        text = _literal(value)
        if text is not None:
            return text
        name = self.constant_names.get(id(value))
        if name is None:
            name = self.constant_names[id(value)] = f"{_label(value)}_{len(self.constants)}k"
            self.constants[name] = value
        return name


def describe(root: Tree) -> str:
    """Write a guard or source out in the user's terms, such as `self.layers[0].weight`."""
    budget = iter(range(_MOST_DESCRIBED))

    def write(tree: Tree) -> str:
        if next(budget, None) is None:
            return "..."
        if isinstance(tree, Parameter):
            return tree.name
        if isinstance(tree, Constant):
            if type(tree.value) in (tuple, torch.Size):
                return write(tuple(map(Constant, tree.value[:12])))
            return _literal(tree.value) or _label(tree.value)
        if not isinstance(tree, Symbol):
            return _display(tree, write) or _literal(tree) or _label(tree)
        if isinstance(tree, Node):
            return f"<result of {getattr(tree.target, '__name__', tree.target)}>"
        if tree.form is forms.ITEM and _is_module_namespace(tree.args[0]):
            return str(tree.args[1])
        spelling = tree.form.spelling
        if isinstance(tree, Guard) and not tree.holds:
            spelling = tree.form.negation or f"not ({spelling})"
        return spelling.format(*map(write, tree.args))

    text = write(root).replace("<callee>.__self__", "self")
    for holder in ("__dict__", "_modules", "_parameters", "_buffers"):
        text = re.sub(rf"\.{holder}\['(\w+)'\]", r".\1", text)
    return text


def _is_module_namespace(tree: Tree) -> bool:
    return isinstance(tree, Constant) and type(tree.value) is dict and "__builtins__" in tree.value


def _display(tree: Tree, render: Any) -> str | None:
    kind = type(tree)
    if kind is tuple:
        return f"({render(tree[0])},)" if len(tree) == 1 else f"({', '.join(map(render, tree))})"
    if kind is list:
        return f"[{', '.join(map(render, tree))}]"
    if kind is slice:
        return f"slice({render(tree.start)}, {render(tree.stop)}, {render(tree.step)})"
    if kind is dict:
        return f"{{{', '.join(f'{render(k)}: {render(v)}' for k, v in tree.items())}}}"
    return None


def _literal(value: Any) -> str | None:
    kind = type(value)
    if value is None or kind is bool or (kind is str and len(value) < 80):
        return ascii(value)
    if (kind is int and abs(value) < 1 << 64) or (kind is float and math.isfinite(value)):
        return f"({value!r})" if math.copysign(1, value) < 0 else repr(value)
    return None


def _label(value: Any) -> str:
    """A readable identifier for a constant, found without running the user's code."""
    kind = type(value)
    name: Any = None
    if issubclass(kind, type):
        name = type.__dict__["__name__"].__get__(value)
    elif kind is dict:
        name = value.get("__name__", "namespace")
    elif kind is ModuleType:
        name = vars(value).get("__name__")
    elif kind.__module__ == "builtins":
        name = getattr(value, "co_name", None) or getattr(value, "__name__", None)
    name = name if type(name) is str else type.__dict__["__name__"].__get__(kind)
    return re.sub(r"[^A-Za-z0-9_]|^(?=\d)", "_", name)[:40]
