"""Replacing a jump by a flag, with the statements after it under a test of that flag."""

import ast
from collections.abc import Callable
from typing import Any

from dy2st.ast_mode.passes import syntax
from dy2st.ast_mode.passes.syntax import LOOPS, TRIES, Block, at


class JumpLowering:
    """Lowers the jumps of one function or of one loop."""

    jumps: Any
    flag: str
    """Is true from a jump until its target."""
    marker: Callable[[], bool]

    def replace(self, jump: Any) -> Block:
        raise NotImplementedError

    def cancel(self, origin: ast.stmt) -> Block:
        """What forgets a jump."""
        raise NotImplementedError

    def loop(self, loop: ast.For | ast.While, is_protected: bool) -> Block:
        loop.orelse[:] = self.block(loop.orelse, is_protected)
        return [loop]

    def block(self, block: Block, is_protected: bool = False) -> Block:
        """`is_protected` says whether a `try` or `with` around it may handle an exception."""
        for position, node in enumerate(block):
            if not syntax.holds([node], self.jumps):
                continue
            before, rest = block[:position], block[position + 1 :]
            if not isinstance(node, self.jumps):
                lowered = self._compound(node, is_protected)
                return [
                    *before,
                    *lowered,
                    *self.unless_jumped(self.block(rest, is_protected), node),
                ]
            # Code that cannot run still decides which names are local.
            dead = [at(ast.If(ast.Constant(False), rest, []), node)] if rest else []
            return [*before, *self.replace(node), *dead]
        return block

    def unless_jumped(self, block: Block, origin: ast.stmt) -> Block:
        # Setting the flag once more lets the tracer see that it is true on this path.
        otherwise = [syntax.assign(self.flag, syntax.marker(self.marker, origin), origin)]
        return block and [at(ast.If(syntax.negated(self.flag, origin), block, otherwise), origin)]

    def _compound(self, node: ast.stmt, is_protected: bool) -> Block:
        if isinstance(node, LOOPS):
            return self.loop(node, is_protected)
        skips_else = isinstance(node, TRIES) and syntax.holds(node.body, self.jumps)
        for block in syntax.blocks_of(node):
            block[:] = self.block(block[:], is_protected or isinstance(node, (ast.With, *TRIES)))
        if skips_else:
            node.orelse = self.unless_jumped(node.orelse, node)  # type: ignore[attr-defined]
        if is_protected and (isinstance(node, ast.With) or getattr(node, "finalbody", None)):
            # The clean-up may raise, and then the jump never happens.
            handler = ast.ExceptHandler(None, None, [*self.cancel(node), ast.Raise(None, None)])
            return [at(ast.Try([node], [at(handler, node)], [], []), node)]
        return [node]
