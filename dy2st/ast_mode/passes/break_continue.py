"""`break` and `continue` set flags, and a loop's `else` moves behind the loop."""

import ast

from dy2st.ast_mode.passes import syntax
from dy2st.ast_mode.passes.flags import JumpLowering
from dy2st.ast_mode.passes.syntax import Block, Labels, assign, at, load, marker, negated
from sot.whole import markers


def run(function: ast.FunctionDef, labels: Labels) -> None:
    _Loops(labels).generic_visit(function)


def is_stop(node: ast.AST) -> bool:
    """Whether this is the `if flag: break` that ends the body of a lowered `for`."""
    return getattr(node, "stops_loop", False)


class _Loops(syntax.Transformer):
    def visit_While(self, loop: ast.For | ast.While) -> Block:
        self.generic_visit(loop)
        after, loop.orelse = loop.orelse, []
        breaks, continues = (syntax.holds(loop.body, kind) for kind in (ast.Break, ast.Continue))
        if not breaks and not continues:
            return [loop, *after]
        stop = self.labels.variable("break") if breaks else None
        jumps = _Jumps(stop, self.labels.variable("continue") if continues else None)
        loop.body = jumps.block(loop.body)
        if continues:
            loop.body.insert(0, assign(jumps.flag, False, loop))
        if stop is None:
            return [loop, *after]
        if isinstance(loop, ast.While):
            loop.test = at(ast.BoolOp(ast.And(), [negated(stop, loop.test), loop.test]), loop.test)
        else:
            loop.body.append(at(ast.If(load(stop), [at(ast.Break(), loop)], []), loop))
            loop.body[-1].stops_loop = True  # type: ignore[attr-defined]
        return [assign(stop, False, loop), loop, *_Jumps(stop, None).unless_jumped(after, loop)]

    def visit_For(self, node: ast.For) -> Block:
        return self.visit_While(node)


class _Jumps(JumpLowering):
    jumps = (ast.Break, ast.Continue)
    marker = staticmethod(markers.skipping)

    def __init__(self, stop: str | None, skip: str | None) -> None:
        self._flags = [name for name in (skip, stop) if name is not None]
        self.flag = self._flags[0]

    def replace(self, jump: ast.Break | ast.Continue) -> Block:
        names = self._flags if isinstance(jump, ast.Break) else [self.flag]
        return [assign(name, marker(markers.skipping, jump), jump) for name in names]

    def cancel(self, origin: ast.stmt) -> Block:
        return [assign(name, False, origin) for name in self._flags]
