"""Each `return` stores its value and sets a flag, and the function returns once, at its end."""

import ast

from dy2st.ast_mode.passes import syntax
from dy2st.ast_mode.passes.flags import JumpLowering
from dy2st.ast_mode.passes.syntax import Block, Labels, assign, at, load, marker
from sot.whole import markers

_RETURNED = markers.PREFIX + "returned"


def run(function: ast.FunctionDef, labels: Labels) -> None:
    body, last = function.body, function.body[-1]
    if not syntax.holds(body[:-1] if isinstance(last, ast.Return) else body, ast.Return):
        return
    if not syntax.never_ends(body):
        body.append(at(ast.Return(None), last))
    elif not syntax.never_ends(body, trusts_with=False):
        body.append(at(ast.Expr(marker(markers.swallowed, last)), last))
    lowering = _Returns(in_loop=False)
    end = at(ast.Return(load(markers.RESULT)), last)
    function.body = [*lowering.cancel(body[0]), *lowering.block(body), end]


class _Returns(JumpLowering):
    """In a loop, a `return` also becomes a `break`, which the next pass lowers."""

    jumps, flag = ast.Return, _RETURNED
    marker = staticmethod(markers.returning)

    def __init__(self, in_loop: bool) -> None:
        self._in_loop = in_loop

    def replace(self, jump: ast.Return) -> Block:
        stores = [
            assign(markers.RESULT, jump.value or ast.Constant(None), jump),
            assign(_RETURNED, marker(markers.returning, jump), jump),
        ]
        return [*stores, at(ast.Break(), jump)] if self._in_loop else stores

    def cancel(self, origin: ast.stmt) -> Block:
        unset = marker(markers.unset, origin)
        return [assign(markers.RESULT, unset, origin), assign(_RETURNED, False, origin)]

    def unless_jumped(self, block: Block, origin: ast.stmt) -> Block:
        return block if self._in_loop else super().unless_jumped(block, origin)

    def loop(self, loop: ast.For | ast.While, is_protected: bool) -> Block:
        loop.body = _Returns(in_loop=True).block(loop.body, is_protected)
        lowered = super().loop(loop, is_protected)
        if self._in_loop:
            leave = [
                assign(_RETURNED, marker(markers.returning, loop), loop),
                at(ast.Break(), loop),
            ]
            lowered.append(at(ast.If(load(_RETURNED), leave, []), loop))
        return lowered
