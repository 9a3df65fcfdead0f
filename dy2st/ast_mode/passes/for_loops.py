"""A `for` gets a marker around its iterable, and one at the test of its `break` flag."""

import ast

from dy2st.ast_mode.passes import syntax
from dy2st.ast_mode.passes.break_continue import is_stop
from dy2st.ast_mode.passes.syntax import Block, Labels, marker
from sot.whole import markers


def run(scope: ast.AST, labels: Labels) -> None:
    _Fors(labels).generic_visit(scope)


class _Fors(syntax.Transformer):
    def visit_For(self, node: ast.For) -> Block:
        self.generic_visit(node)
        label, last, iterable = self.labels.next(), node.body[-1], _counted(node.iter)
        if not isinstance(last, ast.If) or not is_stop(last):
            node.iter = marker(markers.for_loop, node.iter, label, iterable)
            return [node]
        node.iter = marker(markers.for_loop, node.iter, label, iterable, True)
        last.test = marker(markers.stops, node, label, last.test)
        return [node, syntax.statement(marker(markers.join, node, label))]


def _counted(node: ast.expr) -> ast.expr:
    """The marker checks that the name still means the builtin."""
    if not isinstance(node, ast.Call) or getattr(node.func, "id", None) not in ("enumerate", "zip"):
        return node
    call = marker(markers.counted, node, node.func, *map(_counted, node.args))
    call.keywords = node.keywords
    return call
