"""The tensor operations of a segment, and the `torch.fx` graph made from them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch

from sot.collector import uncollected
from sot.ir.callbacks import nest
from sot.ir.checks import check
from sot.trace import forms
from sot.trace.signals import Break
from sot.trace.symbols import GRAPH, Constant, Node, Symbol, Tree, symbols_in

# How much of a tensor's layout the guards fix.
FIXED, BY_SIZES, BY_DATA = range(3)
Switches = list[tuple[Callable[..., Any], tuple[Any, ...]]]
"""Setters of modes, each with its arguments."""


@dataclass(slots=True)
class TensorFacts:
    layout: int = FIXED
    outer: bool = False
    """Whether it may share storage with a tensor that existed before the segment."""
    guarded: bool = True
    free: tuple[bool, ...] | None = None
    """For a source, which sizes are symbolic."""
    sizes: Any = None
    """The Vars of the sizes, once read."""
    count: tuple[float, float] | None = None
    """For a counter, its value at the start and what the graph has added."""
    is_written: bool = False
    base: Symbol | None = None
    """The source that it is, or is a view of, if that is known."""


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        """What must run. A node that only computes a number runs if something needs it."""
        self.size = 0
        """The number of tensor operations."""
        self.dynamic = False
        self.free: dict[Symbol, tuple[bool, ...]] = {}
        """For each source with symbolic sizes or strides, which sizes are."""
        self.has_array_work = False
        """Whether the guards do NumPy work, which a call that skips the segment would repeat."""
        self.is_distributed = False
        """Whether it computes with DTensors."""
        self.is_final = False
        """Whether it has done something that nothing can make up for."""
        self.writes: list[Symbol] = []
        """The sources with writes that `undoing` could make up for, but has not."""
        self.expectations: list[tuple[Symbol, bool]] = []
        """Tensors whose truth is tested once the graph has run."""
        self.replays = False
        """Whether its backend is one of ours that replay, which keep every node in its place."""
        self.early_effects: set[Symbol] = set()
        """The journal entries that may precede a failure after which the graph cannot restart."""
        self.pauses: list[int] = []
        """The nodes, by their order, at which those entries leave a state that eager can leave."""
        self.first_written: Symbol | None = None
        """The source whose version shows whether an interrupted graph has begun to write."""
        self.differentiable: list[Any] = []
        """The Vars of the leaves that require grad: sources, and those that the graph makes."""
        self.continues_history = False
        """Whether it reads a tensor that autograd made before the segment."""
        self.generators: list[Tree] = []
        """The random generators that the graph draws from."""
        self.modes: Switches = []
        """Calls that put the modes back as they were at the start."""

    @property
    def wrote_outer(self) -> bool:
        """Whether running the segment again from its start would repeat a write."""
        return self.is_final or bool(self.writes)

    @wrote_outer.setter
    def wrote_outer(self, is_final: bool) -> None:
        self.is_final, self.writes = is_final, []

    @staticmethod
    def source_facts() -> TensorFacts:
        return TensorFacts(outer=True, guarded=False)

    def ensure_checkable(self, symbol: Symbol | None = None) -> None:
        if isinstance(symbol, Node) and symbol.on_data:
            raise Break("data-dependent-size", "this needs a size that depends on tensor values")
        if self.wrote_outer:
            raise Break("size-after-write", "this needs a changing size after an in-place write")

    def check(self, symbol: Symbol, expected: Any) -> None:
        self.nodes.append(Node(check, (symbol, expected)))


class LazyModule(torch.fx.GraphModule):
    """Writes and compiles its `forward` on first use. Most backends read only the graph."""

    def __init__(self, root: torch.nn.Module, graph: torch.fx.Graph) -> None:
        vars(self)["_is_deferring"] = True
        super().__init__(root, graph)
        self._is_deferring = False

    def recompile(self) -> Any:
        if vars(self).get("_is_deferring"):
            return None
        code = super().recompile()
        # fx's own `__call__` prints every error, even one that the user's code goes on to handle.
        type(self).__call__ = torch.nn.Module.__call__  # type: ignore[method-assign]
        return code

    def forward(self, *inputs: Any) -> Any:
        return self.compiled().forward(*inputs)

    @property
    def code(self) -> str:
        self.compiled()
        return super().code

    def __str__(self) -> str:
        self.compiled()
        return super().__str__()

    def compiled(self) -> Self:
        """Itself, with the real `forward`, as users and their backends should get it."""
        if "forward" not in vars(type(self)):
            self.recompile()
        return self


@uncollected
def build_graph(
    nodes: Iterable[Node],
    inputs: list[Symbol],
    outputs: list[Symbol],
    dynamic: bool,
    is_routine: bool = False,
) -> LazyModule:
    graph = torch.fx.Graph()
    made: dict[Symbol, torch.fx.Node] = {}
    for index, symbol in enumerate(inputs):
        made[symbol] = graph.placeholder(f"input_{index}")
        made[symbol].meta["static"] = _is_attribute(symbol)

    def convert(tree: Tree) -> Any:
        if isinstance(tree, Symbol):
            return tree.value if isinstance(tree, Constant) else made[tree]
        if type(tree) in (tuple, list):
            return type(tree)(map(convert, tree))
        if type(tree) is slice:
            return slice(convert(tree.start), convert(tree.stop), convert(tree.step))
        return tree

    for node in nodes:
        kind = "call_method" if isinstance(node.target, str) else "call_function"
        # Arguments that come later are spared fx's slow search for symbolic sizes.
        made[node] = graph.create_node(kind, node.target)
        made[node].args = convert(node.args)
        if node.kwargs:
            made[node].kwargs = {name: convert(value) for name, value in node.kwargs.items()}
        made[node].meta.update(
            place=node.place, stack=node.stack, modes=node.modes, order=node.order
        )
    graph.output(tuple(made[symbol] for symbol in outputs))
    nest(graph, is_routine)
    module = LazyModule(torch.nn.Module(), graph)
    module.meta["dynamic"] = dynamic
    return module


def graph_inputs(nodes: Iterable[Node]) -> list[Symbol]:
    used = (symbol for node in nodes for symbol in symbols_in(node.operands))
    return list({symbol: None for symbol in used if symbol.stage != GRAPH})


def _is_attribute(symbol: Symbol) -> bool:
    """Whether a source is reached through some object's attributes, as weights are."""
    while symbol.stage and symbol.args and isinstance(symbol.args[0], Symbol):
        if symbol.form is forms.DICT:
            return True
        symbol = symbol.args[0]
    return False
