"""Calls to put into traced code while debugging it. Outside a trace they are harmless."""

import builtins
import inspect
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

from sot.executor import Translation
from sot.executor.base import Executor
from sot.executor.table import native
from sot.report import Record
from sot.trace import forms
from sot.trace.signals import Break, Fallback, Stop
from sot.trace.symbols import JOURNAL, Constant, Symbol
from sot.trace.values import NONE, TRUE, Var

__all__ = [
    "breakgraph",
    "breakpoint",
    "check_no_breakgraph",
    "check_no_fallback",
    "fallback",
    "in_sot",
    "print",
]

F = TypeVar("F", bound=Callable[..., Any])

_unbroken: weakref.WeakSet[CodeType] = weakref.WeakSet()
_traced: weakref.WeakSet[CodeType] = weakref.WeakSet()


def breakgraph() -> None:
    """End the segment here."""


def fallback() -> None:
    """Give the rest of the calling frame to CPython."""


def in_sot() -> bool:
    """Return True in traced code, and False in code that CPython runs."""
    return False


def print(*values: Any, **options: Any) -> None:
    """Print without a break. In a cached segment this happens once the graph has run."""
    builtins.print(*values, **options)


def breakpoint() -> None:
    """Start the debugger inside the executor, when this line is traced."""


def check_no_breakgraph(function: F) -> F:
    """Make a break or fallback in the function, or in what it calls, raise AssertionError."""
    _unbroken.add(_code_of(function))
    return function


def check_no_fallback(function: F) -> F:
    """Make a fallback in the function, or in what it calls, raise AssertionError."""
    _traced.add(_code_of(function))
    return function


def _code_of(function: Callable[..., Any]) -> CodeType:
    code = getattr(inspect.unwrap(function), "__code__", None)
    if not isinstance(code, CodeType):
        raise TypeError(f"this check takes a Python function, not {type(function).__name__}")
    return code


def enforce(translation: Translation) -> None:
    kind: type[Stop] | None = translation.kind
    if kind is None:
        return
    falls_back = issubclass(kind, Fallback)
    for code in translation.codes:
        if code in _unbroken or falls_back and code in _traced:
            details = translation.code, translation.reason, translation.place
            record = Record("fallback" if falls_back else "break", *details)
            raise AssertionError(f"{record}\n{code.co_qualname} is marked to have none.")


@native(breakgraph)
def _breakgraph(ex: Executor) -> Var:
    raise Break("psdb", "the program asks for a break")


@native(fallback)
def _fallback(ex: Executor) -> Var:
    raise Fallback("psdb", "the program asks for a fallback")


@native(in_sot)
def _in_sot(ex: Executor) -> Var:
    return TRUE


@native(print)
def _print(ex: Executor, /, *values: Var, **options: Var) -> Var:
    print(*[var.value for var in values], **{name: var.value for name, var in options.items()})
    args = tuple(var.symbol for var in values), {name: var.symbol for name, var in options.items()}
    ex.trace.effects.append(Symbol(JOURNAL, forms.CALL_SPREAD_KEYWORDS, (Constant(print), *args)))
    return NONE


@native(breakpoint)
def _breakpoint(ex: Executor) -> Var:
    frame = ex.frames[-1]
    names = frame.program.slot_names
    variables = {name: var.value for name, var in zip(names, frame.slots, strict=True)}  # noqa: F841
    builtins.breakpoint()  # `variables` has the traced frame's locals, and `ex.trace` the record.
    return NONE
