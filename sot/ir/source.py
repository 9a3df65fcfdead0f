"""Write a Python function line by line, remembering which graph node each line stands for."""

import keyword
from collections.abc import Callable, Iterable
from typing import Any

from torch.fx import GraphModule, Node

_LINES = "__nodes_by_line__"
_LITERALS = (int, bool, str, type(None))


class Name(str):
    """Source text, as opposed to a string constant."""

    __slots__ = ()


class FunctionWriter:
    """The source of one function, and the objects that it refers to."""

    def __init__(self, name: str, parameters: Iterable[str]) -> None:
        self._name = name
        self._lines = [f"def {name}({', '.join(parameters)}):"]
        self._nodes: dict[int, Node] = {}
        self._globals: dict[str, Any] = {_LINES: self._nodes, "__name__": __name__}

    def line(self, text: str, node: Node | None = None) -> None:
        self._lines.append(f"    {text}")
        if node is not None:
            self._nodes[len(self._lines)] = node

    def constant(self, value: object) -> Name:
        name = Name(f"c{id(value):x}")
        self._globals[name] = value
        return name

    def expression(self, value: Any) -> str:
        """Spell a value. Containers are rebuilt, so they may hold names."""
        if isinstance(value, Name):
            return value
        if type(value) in _LITERALS:
            return repr(value)
        if isinstance(value, slice):
            return f"slice{self.expression((value.start, value.stop, value.step))}"
        if not isinstance(value, list | tuple):
            return self.constant(value)
        items = "".join(f"{self.expression(item)}, " for item in value)
        if isinstance(value, list):
            return f"[{items}]"
        if type(value) is tuple:
            return f"({items})"
        return f"{self.constant(getattr(value, '_make', type(value)))}(({items}))"

    def call(self, callee: str, args: Iterable[Any], kwargs: dict[str, Any]) -> str:
        parts = [self.expression(arg) for arg in args]
        for key, arg in kwargs.items():
            text = self.expression(arg)
            parts.append(f"**{{{key!r}: {text}}}" if keyword.iskeyword(key) else f"{key}={text}")
        return f"{callee}({', '.join(parts)})"

    def build(self) -> Callable[..., Any]:
        exec(compile("\n".join(self._lines), f"<dy2st {self._name}>", "exec"), self._globals)
        # Left in its own globals, the function would be a cycle that only the collector frees.
        function: Callable[..., Any] = self._globals.pop(self._name)
        return function


def blame(error: BaseException, graph_module: GraphModule) -> Node | None:
    """Return the node of this graph that raised, if the traceback passes through one.

    Code that runs nodes without a line for each names the culprit in a local, `failed_node`.
    Calling a `GraphModule` itself, and not its `forward`, discards the traceback.
    """
    found, entry = None, error.__traceback__
    while entry is not None:
        frame, node = entry.tb_frame, None
        if _LINES in frame.f_globals:
            node = frame.f_globals[_LINES].get(entry.tb_lineno)
        elif frame.f_code is graph_module.forward.__code__:
            node = _node_of_statement(graph_module, entry.tb_lineno)
        elif "failed_node" in frame.f_code.co_varnames:
            node = frame.f_locals.get("failed_node")
        if isinstance(node, Node) and node.graph is graph_module.graph:
            found = node
        entry = entry.tb_next
    return found


def _node_of_statement(graph_module: GraphModule, line: int) -> Node | None:
    """fx writes one line for each call node, in order, just before the `return`."""
    lines = graph_module.code.splitlines()
    last = max(n for n, text in enumerate(lines, 1) if text.lstrip().startswith("return"))
    calls = [node for node in graph_module.graph.nodes if node.op not in ("placeholder", "output")]
    return calls[line - last] if 0 < last - line <= len(calls) else None
