"""What the passes share: making nodes, and walking one scope."""

import ast
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any, TypeVar

from sot.whole import markers

Block = list[ast.stmt]
N = TypeVar("N", bound=ast.AST)

MARKER_PREFIX = "dy2st."
"""A marker is a name that no program can spell, until compiling puts the function in its place."""
LOOPS = (ast.For, ast.While)
TRIES = (ast.Try, ast.TryStar)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.GeneratorExp)


class Labels:
    """Numbers that are unique in one function."""

    def __init__(self) -> None:
        self.next = count(1).__next__

    def variable(self, role: str) -> str:
        return f"{markers.PREFIX}{role}_{self.next()}"


class Transformer(ast.NodeTransformer):
    """Leaves nested functions alone. Each is converted when the tracer needs it."""

    def __init__(self, labels: Labels) -> None:
        self.labels = labels

    def visit(self, node: ast.AST) -> Any:
        return node if isinstance(node, _SCOPES) else super().visit(node)


def at(node: N, origin: ast.AST) -> N:
    """Put a new node where `origin` starts, so that errors name the user's line."""
    ast.copy_location(node, origin)
    if isinstance(origin, ast.stmt):
        node.end_lineno, node.end_col_offset = origin.lineno, origin.col_offset  # type: ignore[attr-defined]
    return node


def marker(function: Callable[..., Any], origin: ast.AST, *args: ast.expr | int) -> ast.Call:
    given = [arg if isinstance(arg, ast.expr) else ast.Constant(arg) for arg in args]
    return at(ast.Call(load(MARKER_PREFIX + function.__name__), given, []), origin)


def statement(call: ast.Call) -> ast.stmt:
    return ast.copy_location(ast.Expr(call), call)


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def negated(name: str, origin: ast.AST) -> ast.expr:
    return at(ast.UnaryOp(ast.Not(), load(name)), origin)


def assign(name: str, value: ast.expr | bool, origin: ast.AST) -> ast.stmt:
    value = value if isinstance(value, ast.expr) else ast.Constant(value)
    return at(ast.Assign([ast.Name(name, ast.Store())], value), origin)


def is_constant(test: ast.expr) -> bool:
    return isinstance(test, ast.Constant) or isinstance(test, ast.Name) and test.id == "__debug__"


def blocks_of(node: ast.AST) -> Iterator[Block]:
    """The lists of statements directly inside a statement of this scope."""
    if isinstance(node, _SCOPES):
        return
    for part in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
        for name in ("body", "orelse", "finalbody"):
            if block := getattr(part, name, None):
                yield block


def holds(block: Block, kinds: Any) -> bool:
    """Whether a `return` of this function, or a jump of the loop around it, is in this block."""
    for node in block:
        if isinstance(node, kinds):
            return True
        is_inner_loop = isinstance(node, LOOPS) and kinds is not ast.Return
        inside = [node.orelse] if is_inner_loop else blocks_of(node)  # type: ignore[attr-defined]
        if any(holds(each, kinds) for each in inside):
            return True
    return False


def statements(block: Block) -> Iterator[ast.stmt]:
    for node in block:
        yield node
        for inner in blocks_of(node):
            yield from statements(inner)


def jumps_out_of_finally(function: ast.FunctionDef) -> bool:
    finals = [node.finalbody for node in statements(function.body) if isinstance(node, TRIES)]
    return any(holds(b, ast.Return) or holds(b, (ast.Break, ast.Continue)) for b in finals)


def never_ends(block: Block, trusts_with: bool = True) -> bool:
    """Whether every path jumps out of the block. A trusted `with` swallows no exception."""
    jumps = partial(never_ends, trusts_with=trusts_with)
    for node in block:
        if isinstance(node, ast.Return | ast.Raise | ast.Break | ast.Continue):
            return True
        if isinstance(node, ast.If) and jumps(node.body) and jumps(node.orelse):
            return True
        if isinstance(node, ast.With) and trusts_with and jumps(node.body):
            return True
        if isinstance(node, TRIES) and jumps(node.body + node.orelse):
            if all(jumps(handler.body) for handler in node.handlers):
                return True
        if isinstance(node, LOOPS) and not holds(node.body, ast.Break):
            test = getattr(node, "test", None)
            if isinstance(test, ast.Constant) and test.value or jumps(node.orelse):
                return True
    return False
