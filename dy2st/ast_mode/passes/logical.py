"""`and`, `or` and chained comparisons. `not` needs no pass: it has no branch.

Where only the truth matters, the result is a bool, so the operands may be of different types.
"""

import ast
from typing import Any

from dy2st.ast_mode.passes import syntax
from dy2st.ast_mode.passes.syntax import Labels, at, load, marker
from sot.whole import markers

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def run(scope: ast.AST, labels: Labels) -> None:
    _Chains(labels, isinstance(scope, _COMPREHENSIONS)).generic_visit(scope)
    _Logic(labels).generic_visit(scope)


class _Chains(syntax.Transformer):
    """`a < b < c` becomes `a < (t := b) and t < c`."""

    def __init__(self, labels: Labels, in_comprehension: bool) -> None:
        super().__init__(labels)
        self._in_comprehension = in_comprehension

    def visit_ListComp(self, node: ast.AST) -> ast.AST:
        return _Chains(self.labels, True).generic_visit(node)

    visit_SetComp = visit_DictComp = visit_ListComp

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        middle = node.comparators[:-1]
        if not middle or self._in_comprehension and not all(type(m) is ast.Name for m in middle):
            return node  # A comprehension has no variables of its own but its targets.
        left, links = node.left, []
        for operator, right in zip(node.ops, node.comparators, strict=True):
            again = right
            if right is not node.comparators[-1] and not self._in_comprehension:
                name = self.labels.variable("operand")
                right, again = (
                    at(ast.NamedExpr(ast.Name(name, ast.Store()), right), right),
                    load(name),
                )
            links.append(at(ast.Compare(left, [operator], [right]), node))
            left = again
        return at(ast.BoolOp(ast.And(), links), node)  # type: ignore[arg-type]


class _Logic(syntax.Transformer):
    def visit_If(self, node: Any) -> ast.AST:
        node.test = _as_test(node.test)
        return self.generic_visit(node)

    visit_While = visit_IfExp = visit_If

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        node.ifs = list(map(_as_test, node.ifs))
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """The compiler may inline `any` and `all` of a generator, as a loop with no markers."""
        self.generic_visit(node)
        if getattr(node.func, "id", None) in ("any", "all") and len(node.args) == 1:
            if isinstance(node.args[0], ast.GeneratorExp):
                node.args = [marker(markers.join, node, self.labels.next(), node.args[0])]
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        self.generic_visit(node)
        left_of = markers.left_of_and if isinstance(node.op, ast.And) else markers.left_of_or
        *earlier, result = node.values
        for value in reversed(earlier):
            label = self.labels.next()
            pair = at(ast.BoolOp(node.op, [marker(left_of, value, label, value), result]), node)
            result = marker(markers.join, node, label, pair)
        return result


def _as_test(node: ast.expr) -> ast.expr:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        node.operand = _as_test(node.operand)
    elif isinstance(node, ast.IfExp):
        node.body, node.orelse = _as_bool(node.body), _as_bool(node.orelse)
    elif isinstance(node, ast.BoolOp):
        *earlier, last = node.values
        result, is_and = _as_bool(last), isinstance(node.op, ast.And)
        for value in reversed(earlier):
            ways = (result, ast.Constant(False)) if is_and else (ast.Constant(True), result)
            result = at(ast.IfExp(value, *ways), value)
        return result
    return node


def _as_bool(node: ast.expr) -> ast.expr:
    if isinstance(node, ast.Constant):
        return at(ast.Constant(bool(node.value)), node)
    return marker(markers.truth, node, _as_test(node))
