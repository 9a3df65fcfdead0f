"""An `assert` becomes an `if`, so that on a tensor it is a requirement of the graph."""

import ast

from dy2st.ast_mode.passes import syntax
from dy2st.ast_mode.passes.syntax import Labels, at


def run(scope: ast.AST, labels: Labels) -> None:
    _Asserts(labels).generic_visit(scope)


class _Asserts(syntax.Transformer):
    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        failure = ast.copy_location(ast.Assert(at(ast.Constant(False), node.test), node.msg), node)
        test = at(ast.If(node.test, [at(ast.Pass(), node)], [failure]), node)
        return at(ast.If(syntax.load("__debug__"), [test], []), node)
