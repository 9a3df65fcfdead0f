"""A `while` gets a marker at its test, where every turn starts and ends."""

import ast

from dy2st.ast_mode.passes import syntax
from dy2st.ast_mode.passes.syntax import Labels, marker
from sot.whole import markers


def run(scope: ast.AST, labels: Labels) -> None:
    _Whiles(labels).generic_visit(scope)


class _Whiles(syntax.Transformer):
    def visit_While(self, node: ast.While) -> ast.While:
        self.generic_visit(node)
        if not syntax.is_constant(node.test):
            node.test = marker(markers.while_loop, node.test, self.labels.next(), node.test)
        return node
