"""Turns the reads and guards of a hot segment into a table for the native runtime.

The table is made from the same symbols as the segment's source, and checks the same things in the
same order. A form that has no code of its own is called as a Python function.
"""

import operator
import re
import sys
from collections.abc import Callable
from enum import IntEnum
from functools import cache
from typing import Any

import torch

from sot.runtime.isolation import SCOPE
from sot.trace.codegen import Source
from sot.trace.symbols import Constant, Guard, Parameter, Symbol, Tree
from sot.trace.values import class_mro


class Code(IntEnum):
    """The order is that of `Guards::Code` in `guards.h`."""

    (ITEM, ATTRIBUTE, CODE, GLOBALS, LIST, LENGTH, TUPLE, CALL) = range(8)
    (TYPE_IS, IS, EQUALS, CONTAINS, TRUE, HAS_LENGTH, HAS_KEYS, HAS_MRO) = range(8, 16)
    (DTYPE, STRIDED, ON_CPU, REQUIRES_GRAD, SIZES, STRIDES) = range(16, 22)


_READS = {"{0}[{1}]": Code.ITEM, "[*{0}]": Code.LIST, "len({0})": Code.LENGTH}
_TESTS = {
    "type({0}) is {1}": Code.TYPE_IS,
    "{0} is {1}": Code.IS,
    "{0} == {1}": Code.EQUALS,
    "{1} in {0}": Code.CONTAINS,
    "{0}": Code.TRUE,
    "len({0}) == {1}": Code.HAS_LENGTH,
    "{{*map(type, {0})}} <= {{str}} and [*{0}] == {1}": Code.HAS_KEYS,
    "{1}({0}) is {2}": Code.HAS_MRO,
    "{0}.dtype is {1}": Code.DTYPE,
    "{0}.layout is {1}": Code.STRIDED,
    "{0}.is_cpu": Code.ON_CPU,
    "{0}.requires_grad": Code.REQUIRES_GRAD,
    "{0}.shape == {1}": Code.SIZES,
    "{0}.stride() == {1}": Code.STRIDES,
}
_NEGATIONS = {"{0} is not {1}": "{0} is {1}", "{1} not in {0}": "{1} in {0}"}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "{0} + {1}": operator.add,
    "{0} - {1}": operator.sub,
    "{0} * {1}": operator.mul,
    "{0} < {1}": operator.lt,
    "{0} <= {1}": operator.le,
    "{0} > {1}": operator.gt,
    "{0} >= {1}": operator.ge,
    "tuple.__getitem__({0}, {1})": tuple.__getitem__,
}
_FIELDS = {"__code__": Code.CODE, "__globals__": Code.GLOBALS}
_CALL = re.compile(r"\{\d+\}\((\{\d+\}(, \{\d+\})*)?\)")
_ATTRIBUTE = re.compile(r"\{0\}\.(\w+)")

Operand = tuple[int, int]
"""Which group of registers, and the position in it."""
_CONSTANTS, _PARAMETERS, _RESULTS = range(3)


def table_of(source: Source, arity: int) -> tuple[Any, ...]:
    return _GuardTable(source).finish(arity)


class _GuardTable:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.constants: list[Any] = []
        self.positions: dict[int, int] = {}
        self.operands: dict[Symbol, Operand] = {}
        self.steps: list[tuple[Code, bool, int, list[Operand]]] = []
        self.results = 0
        lines = {symbol: line for line, symbol in source.lines.items()}
        self.line = min(source.lines, default=1)
        for symbol in source.reads:
            self.line = lines.get(symbol, self.line)
            if isinstance(symbol, Parameter):
                self.operands[symbol] = _PARAMETERS, symbol.path
            elif isinstance(symbol, Guard):
                self._guard(symbol)
            else:
                self.operands[symbol] = self._read(symbol.form, symbol.args)

    def finish(self, arity: int) -> tuple[Any, ...]:
        starts = (0, len(self.constants), len(self.constants) + arity)
        steps = [
            (int(code), expected, line, *[starts[group] + at for group, at in operands])
            for code, expected, line, operands in self.steps
        ]
        exported = [self.operands[symbol] for symbol in self.source.exported]
        registers = starts[_RESULTS] + self.results
        return self.constants, arity, registers, steps, [starts[g] + at for g, at in exported]

    def _guard(self, guard: Guard) -> None:
        form, expected = _affirmed(guard.form)
        code, args = _TESTS.get(form), guard.args
        if code is None or not _suits(code, args):
            code, operands = Code.TRUE, [self._read(form, args)]
        else:
            operands = [self._operand(arg) for arg in args]
        self.steps.append((code, expected, self.line, [operands[0], *operands]))

    def _read(self, form: str, args: tuple[Tree, ...]) -> Operand:
        if form in _READS:
            return self._compute(_READS[form], *args)
        if found := _ATTRIBUTE.fullmatch(form):
            code = _FIELDS.get(found[1], Code.ATTRIBUTE)
            return self._compute(code, args[0], sys.intern(found[1]))
        if _CALL.fullmatch(form):
            return self._compute(Code.CALL, *[args[int(at)] for at in re.findall(r"\d+", form)])
        return self._compute(Code.CALL, _FUNCTIONS.get(form) or function_of(form, len(args)), *args)

    def _compute(self, code: Code, *args: Tree) -> Operand:
        operands = [self._operand(arg) for arg in args]
        result = _RESULTS, self.results
        self.results += 1
        self.steps.append((code, True, self.line, [result, *operands]))
        return result

    def _operand(self, tree: Tree) -> Operand:
        if isinstance(tree, Symbol) and not isinstance(tree, Constant):
            return self.operands[tree]
        if isinstance(tree, Constant) or not _has_symbol(tree):
            return self._constant(tree.value if isinstance(tree, Constant) else tree)
        if type(tree) is tuple:
            return self._compute(Code.TUPLE, None, *tree)
        if type(tree) is slice:
            return self._compute(Code.CALL, slice, tree.start, tree.stop, tree.step)
        return self._compute(
            Code.CALL, type(tree), tuple(tree.items() if type(tree) is dict else tree)
        )

    def _constant(self, value: Any) -> Operand:
        position = self.positions.setdefault(id(value), len(self.constants))
        if position == len(self.constants):
            self.constants.append(value)
        return _CONSTANTS, position


@cache
def _affirmed(form: str) -> tuple[str, bool]:
    """A guard's form without its negation, and what that must give."""
    if form.startswith("not (") and form.endswith(")"):
        return form[5:-1], False
    if form.startswith("not ") and " " not in form[4:]:
        return form[4:], False
    return _NEGATIONS.get(form, form), form not in _NEGATIONS


def _suits(code: Code, args: tuple[Tree, ...]) -> bool:
    last = args[-1].value if isinstance(args[-1], Constant) else args[-1]
    if code is Code.EQUALS:
        # C takes an object to equal itself, which nan does not.
        return type(last) in (int, str, list, torch.device) or type(last) is float and last == last
    if code is Code.HAS_MRO:
        return isinstance(args[1], Constant) and args[1].value is class_mro
    return code is not Code.STRIDED or last is torch.strided


def _has_symbol(tree: Tree) -> bool:
    kind = type(tree)
    if kind is slice:
        return _has_symbol((tree.start, tree.stop, tree.step))
    if kind is dict:
        return _has_symbol(tuple(tree.items()))
    return any(map(_has_symbol, tree)) if kind in (tuple, list) else isinstance(tree, Symbol)


@cache
def function_of(form: str, count: int) -> Callable[..., Any]:
    names = [f"a{index}" for index in range(count)]
    return eval(f"lambda {', '.join(names)}: {form.format(*names)}", SCOPE)
