"""Turns the reads and guards of a segment into a table for the native runtime.

The table is made from the same symbols as the segment's source, and checks the same things in the
same order. A form that has no step of its own is called as a Python function.
"""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from sot.runtime.isolation import SCOPE
from sot.trace.codegen import Source
from sot.trace.forms import Form, NativeStep
from sot.trace.symbols import Constant, Guard, Parameter, Symbol, Tree

Register = int
"""The parameters count from zero, and the results follow them. The constants count down from -1."""
_CALL, _TRUE, _TENSOR = NativeStep.CALL, NativeStep.TRUE, NativeStep.TENSOR
_BRANCHES = frozenset({tuple, list, slice, dict})


def table_of(source: Source) -> tuple[Any, ...]:
    table = _GuardTable(source.arity)
    lines = {symbol: line for line, symbol in source.lines.items()}
    registers, table.line = table.registers, min(source.lines, default=1)
    for symbol in source.reads:
        table.line = lines.get(symbol, table.line)
        if type(symbol) is Guard:
            table.guard(symbol)
        elif type(symbol) is Parameter:
            registers[symbol] = symbol.path
        else:
            registers[symbol] = table.read(symbol.form, symbol.args)
    exported = [registers[symbol] for symbol in source.exported]
    return table.constants[::-1], source.arity, table.size, table.steps, exported


class _GuardTable:
    def __init__(self, arity: int) -> None:
        self.constants: list[Any] = []
        self.registers: dict[Symbol, Register] = {}
        self.size = arity
        self.steps: list[tuple[int, ...]] = []
        """Each is a step, what it must give, its line, the register of its result, and operands."""
        self.line = 1
        self._positions: dict[int, Register] = {}

    def guard(self, guard: Guard) -> None:
        step, args = guard.form.test, guard.args
        if step is _TENSOR:
            operands = [self._operand(args[0]), self._constant(args[1:])]
        elif step is not None and (step is not NativeStep.EQUALS or _equals_in_c(args[1])):
            operands = [*map(self._operand, args)]
        else:
            step, operands = _TRUE, [self.read(guard.form, args)]
        self.steps.append((step, guard.holds, self.line, operands[0], *operands))

    def read(self, form: Form, args: tuple[Tree, ...]) -> Register:
        if form.attribute is not None:
            return self._compute(form.read, args[0], sys.intern(form.attribute))
        if form.read is not _CALL:
            return self._compute(form.read, *args)
        if not form.operands:
            return self._compute(_CALL, function_of(form, len(args)), *args)
        callee = [] if form.function is None else [form.function]
        return self._compute(_CALL, *callee, *[args[at] for at in form.operands])

    def _compute(self, step: NativeStep, *args: Tree) -> Register:
        operands = [*map(self._operand, args)]
        self.steps.append((step, True, self.line, self.size, *operands))
        self.size += 1
        return self.size - 1

    def _operand(self, tree: Tree) -> Register:
        kind = type(tree)
        if kind is Constant:
            return self._constant(tree.value)
        if isinstance(tree, Symbol):
            return self.registers[tree]
        if kind not in _BRANCHES or not _has_symbol(tree):
            return self._constant(tree)
        if kind is tuple:
            return self._compute(NativeStep.TUPLE, None, *tree)
        if kind is slice:
            return self._compute(_CALL, slice, tree.start, tree.stop, tree.step)
        return self._compute(_CALL, kind, tuple(tree.items() if kind is dict else tree))

    def _constant(self, value: Any) -> Register:
        register = self._positions.get(id(value))
        if register is None:
            self.constants.append(value)
            register = self._positions[id(value)] = -len(self.constants)
        return register


def _equals_in_c(expected: Tree) -> bool:
    """C takes an object to equal itself, which nan does not."""
    value = expected.value if isinstance(expected, Constant) else expected
    return type(value) in (int, str, list, torch.device) or type(value) is float and value == value


def _has_symbol(tree: Tree) -> bool:
    kind = type(tree)
    if kind is slice:
        return _has_symbol((tree.start, tree.stop, tree.step))
    if kind is dict:
        return _has_symbol(tuple(tree.items()))
    return any(map(_has_symbol, tree)) if kind in (tuple, list) else isinstance(tree, Symbol)


@cache
def function_of(form: Form, count: int) -> Callable[..., Any]:
    names = [f"a{index}" for index in range(count)]
    return eval(f"lambda {', '.join(names)}: {form.spelling.format(*names)}", SCOPE)
