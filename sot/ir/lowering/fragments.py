"""Fragments: the ATen operators behind one call, traced once and pasted wherever it recurs.

A torch call, a decomposition and a derivative are all traced this way, so a model's repeated
layers cost one trace.
"""

import logging
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from torch.fx import Graph, Node

from sot import private_torch
from sot.ir.checks import CheckFailed
from sot.ir.lowering.layouts import Layout, Modes, Unlowerable, constant_key
from sot.ir.lowering.recorder import Recorder
from sot.ir.subgraph import substitute

_MOST_FRAGMENTS = 4096
_THREAD = "dy2st-lowering"
_PROVENANCE = ("place", "stack", "origin", "source", "unit")
_tracing = threading.Lock()
"""torch's fake mode saves and restores process-wide flags, so only one may be open."""

# A fake kernel logs its failure before raising it. Here that is an answer, and gets reported.
logging.getLogger(private_torch.FAKE_TENSOR_LOGGER).addFilter(
    lambda record: not (record.threadName or "").startswith(_THREAD)
)


@dataclass(frozen=True)
class Fragment:
    graph: Graph
    result: Any
    """What the call returned, with nodes of `graph` for tensors."""
    severs: bool

    @property
    def inputs(self) -> list[Node]:
        return list(self.graph.find_nodes(op="placeholder"))


class _Call:
    """A call, equal to another if their arguments differ only in which nodes they name."""

    def __init__(self, modes: Modes, function: Callable[..., Any], arguments: Any) -> None:
        self.modes, self.function = modes, function
        self.operands: dict[Node, int] = {}
        self.arguments = arguments
        self._key = modes, function, self._describe(arguments)

    def _describe(self, tree: Any) -> Hashable:
        if isinstance(tree, Node):
            return self.operands.setdefault(tree, len(self.operands)), tree.meta.get("layout")
        if isinstance(tree, list | tuple):
            return isinstance(tree, list), *map(self._describe, tree)
        if isinstance(tree, slice):
            return slice, self._describe((tree.start, tree.stop, tree.step))
        return constant_key(tree)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Call) and self._key == other._key

    def record(self) -> Fragment:
        with private_torch.fake_mode(), self.modes.adopted():
            recorder = Recorder()
            fakes = {node: recorder.placeholder(node.meta.get("layout")) for node in self.operands}
            args, keywords = substitute(self.arguments, fakes)
            with recorder:
                result = self.function(*args, **dict(keywords))
            return Fragment(recorder.graph, recorder.finish(result), recorder.severs)


@lru_cache(_MOST_FRAGMENTS)
def _trace(call: _Call) -> Fragment | str:
    """A thread of its own has none of the caller's modes, hooks or running backward passes."""
    try:
        with _tracing, ThreadPoolExecutor(1, _THREAD) as thread:
            return thread.submit(call.record).result()
    except CheckFailed:
        raise
    except Unlowerable as refusal:
        return str(refusal)
    except Exception as error:
        summary = str(error).strip().partition("\n")[0]
        return f"cannot run on shapes alone ({type(error).__name__}: {summary})"
    finally:
        call.arguments, call.operands = None, {}  # the cache must not keep their graph alive


def trace(
    modes: Modes, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[Fragment, dict[Node, Node]]:
    """Return a call's fragment, and for each of its inputs the node among the arguments."""
    call = _Call(modes, function, (args, tuple(kwargs.items())))
    operands = list(call.operands)
    fragment = _trace(call)
    if isinstance(fragment, str):
        raise Unlowerable(fragment)
    return fragment, dict(zip(fragment.inputs, operands, strict=True))


def paste(graph: Graph, fragment: Fragment, copies: dict[Node, Node], meta: dict[str, Any]) -> Any:
    """Add a fragment's nodes to a graph and to `copies`, each with `meta`. Return its result."""
    for node in fragment.graph.nodes:
        if node.op == "call_function":
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta.update(meta)
    return substitute(fragment.result, copies)


def placeholder(graph: Graph, layout: Layout | None, name: str = "input") -> Node:
    """Add an input: a tensor with this layout, or a generator."""
    node = graph.placeholder(name)
    node.target = node.name
    if layout is not None:
        node.meta["layout"] = layout
    return node


def provenance(node: Node) -> dict[str, Any]:
    """What the nodes that stand in for this one inherit from it."""
    return {key: node.meta[key] for key in _PROVENANCE if key in node.meta}
