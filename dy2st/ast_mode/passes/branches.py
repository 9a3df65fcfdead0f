"""`if` statements and conditional expressions get a marker at their test and at their end."""

import ast

from dy2st.ast_mode.passes import syntax
from dy2st.ast_mode.passes.break_continue import is_stop
from dy2st.ast_mode.passes.syntax import Block, Labels, marker
from sot.whole import markers


def run(scope: ast.AST, labels: Labels) -> None:
    _Branches(labels).generic_visit(scope)


class _Branches(syntax.Transformer):
    def visit_If(self, node: ast.If) -> Block:
        self.generic_visit(node)
        if syntax.is_constant(node.test) or is_stop(node):
            return [node]
        return [node, syntax.statement(marker(markers.join, node, self._mark_test(node)))]

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        return marker(markers.join, node, self._mark_test(node), node)

    def _mark_test(self, node: ast.If | ast.IfExp) -> int:
        label = self.labels.next()
        node.test = marker(markers.cond, node.test, label, node.test)
        return label
