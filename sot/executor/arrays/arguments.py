"""The arguments of a NumPy call: their trees, and the stage from which on they all exist."""

from collections import deque
from collections.abc import Sequence

import torch

from sot.executor.arrays.kinds import (
    ARRAYS,
    DTYPES,
    NUMBERS,
    ArrayFacts,
    ArrayMemory,
    is_plain_dtype,
    number_of,
)
from sot.executor.python.fields import field
from sot.executor.python.sequences import items_of
from sot.executor.table import NO_KEYWORDS, Keywords, kind_of, unsupported
from sot.trace import forms
from sot.trace.symbols import CONST, Constant, Tree, symbols_in
from sot.trace.trace import Trace, tree_of
from sot.trace.values import Var

SEQUENCES = (list, tuple, torch.Size, deque)
_CONSTANTS = (type(None), type(Ellipsis), range)
_DEEPEST = 8


def plain_array(trace: Trace, var: Var) -> ArrayFacts:
    """The facts of a typed array. Any that may hold objects, text or complex numbers is a break."""
    facts: ArrayFacts = var.contents or ArrayFacts(ArrayMemory())
    var.contents = facts
    if not facts.is_plain:
        dtype = var.value.dtype
        trace.guard(forms.EQUALS, field(trace, var, "dtype").symbol, Constant(dtype))
        if not is_plain_dtype(dtype):
            raise unsupported(f"an array of {dtype.name}")
        facts.is_plain = True
    return facts


class ArrayArguments:
    def __init__(self, trace: Trace, args: Sequence[Var], kwargs: Keywords = NO_KEYWORDS) -> None:
        self.trace = trace
        self.arrays: list[Var] = []
        self.free: list[Var] = []
        """The numbers that change, as Python's."""
        self.trees = tuple([self._read(arg, 0) for arg in args])
        self.keywords = {name: self._read(var, 0) for name, var in kwargs.items()}
        self.symbols = list(symbols_in((self.trees, self.keywords)))
        self.stage = max((var.symbol.stage for var in self.arrays + self.free), default=CONST)

    def _read(self, var: Var, depth: int) -> Tree:
        trace = self.trace
        kind = trace.use(var)
        if kind in ARRAYS:
            plain_array(trace, var)
            self.arrays.append(var)
            return var.symbol
        if (number := number_of(trace, var)) is not None:
            return Constant(var.value) if self._settle(number) else var.symbol
        if kind in (int, float, bool) and not var.slots:
            self._settle(var)
            return tree_of(var)
        if kind is str:
            return trace.pin(var)
        is_dtype = kind is type and (var.value in NUMBERS or var.value in (int, float, bool))
        if kind in DTYPES or var.known and (kind in _CONSTANTS or is_dtype):
            return var.symbol
        if kind is slice:
            parts = [field(trace, var, name) for name in ("start", "stop", "step")]
            return slice(*[self._read(part, depth + 1) for part in parts])
        if kind in SEQUENCES and depth < _DEEPEST:
            items = items_of(trace, var)
            self._free_floats_together(items)
            trees = [self._read(item, depth + 1) for item in items]
            return tuple(trees) if issubclass(kind, tuple) else trees
        raise unsupported(f"a NumPy call that gets a {kind_of(var)}")

    def _free_floats_together(self, items: Sequence[Var]) -> None:
        """In a log of measurements, each would else cost a trace when it first changes."""
        history = self.trace.history
        floats = [v for v in items if type(v.value) is float and not (v.known or v.symbolic)]
        if any(history.varies(var.symbol.path, var.value) for var in floats):
            for var in floats:
                history.expect_change(var.symbol.path)

    def _settle(self, number: Var) -> bool:
        if not self.trace.settle(number):
            self.free.append(number)
        return number.known
