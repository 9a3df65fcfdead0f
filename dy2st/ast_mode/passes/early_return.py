"""What follows an `if` that ends in a jump moves into its `else`, which saves testing a flag."""

import ast

from dy2st.ast_mode.passes.syntax import Block, Labels, blocks_of


def run(function: ast.FunctionDef, labels: Labels) -> None:
    _move(function.body)


def _move(block: Block) -> None:
    for position, node in enumerate(block):
        if isinstance(node, ast.If) and _ends_in_jump(node.body):
            node.orelse += block[position + 1 :]
            del block[position + 1 :]
        for inner in blocks_of(node):
            _move(inner)


def _ends_in_jump(block: Block) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return _ends_in_jump(last.body) and _ends_in_jump(last.orelse)
    return isinstance(last, ast.Return | ast.Break | ast.Continue)
