"""Free sizes in a graph that is to be saved. It keeps no guard, so their tests must be nodes."""

import torch

from sot.trace import forms
from sot.trace.symbols import START, Constant, Node, Symbol, Tree, symbols_in

_MEASURES = (torch.Tensor.numel, torch.Tensor.nelement)


def in_graph(symbol: Symbol) -> Symbol:
    """The node that computes what a guard would, if that depends on a free size."""
    if symbol.stage != START or not symbol.args:
        return symbol
    first, *rest = symbol.args
    if symbol.form is forms.ITEM and getattr(first, "form", None) is forms.SHAPE:
        return Node("size", (first.args[0], rest[0]))
    if symbol.form.is_operator and symbol.form.function is not None:
        function, operands = symbol.form.function, symbol.args
    elif isinstance(first, Constant) and symbol.form.is_call:
        function, operands = first.value, tuple(rest)
    else:
        return symbol
    if any(function is measure for measure in _MEASURES):
        return Node("numel", operands)
    trees = _all_in_graph(operands)
    return Node(function, trees) if any(isinstance(s, Node) for s in symbols_in(trees)) else symbol


def _all_in_graph(tree: Tree) -> Tree:
    if type(tree) in (tuple, list):
        return type(tree)(map(_all_in_graph, tree))
    return in_graph(tree) if isinstance(tree, Symbol) else tree
