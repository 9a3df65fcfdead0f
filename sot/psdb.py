"""Calls to put into traced code while debugging it. Outside a trace they are harmless."""

import builtins
import functools
import gc
import inspect
import weakref
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, TypeVar

import torch

from sot.executor import Translation
from sot.executor.base import Executor
from sot.executor.python.mappings import pairs_of
from sot.executor.python.sequences import items_of
from sot.executor.pytorch import deferred, tensors
from sot.executor.pytorch.tensor_table import describe
from sot.executor.table import native
from sot.report import Record
from sot.trace import forms
from sot.trace.signals import Break, Fallback, Stop
from sot.trace.symbols import JOURNAL, START, Constant, Symbol, Tree
from sot.trace.values import NONE, TENSORS, TRUE, Var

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

_SHOW_NO_TENSOR = (type, FrameType, FunctionType, ModuleType, torch.nn.Module)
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
    """Print without a break. A cached segment prints copies of tensors once its graph has run."""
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
    shown = tuple(_as_of_now(ex, var, ()) for var in values)
    print(*[var.value for var in values], **{name: var.value for name, var in options.items()})
    args = shown, {name: var.symbol for name, var in options.items()}
    ex.trace.effects.append(Symbol(JOURNAL, forms.CALL_SPREAD_KEYWORDS, (Constant(print), *args)))
    return NONE


def _as_of_now(ex: Executor, var: Var, enclosing: tuple[int, ...]) -> Tree:
    """What the journal prints for a value, so that it shows no later write to a tensor."""
    trace, kind, held = ex.trace, type(var.value), _tensors_in(var.value)
    if not held:
        return var.symbol
    trace.use(var)
    if kind in TENSORS:
        copy = var
        for name in ("detach", "clone"):
            method = getattr(torch.Tensor, name)
            copy = tensors.apply(ex, describe(name, name, total=True), method, [copy], {})
        history: Tree = _history(var.value)
        if var.symbol.stage == START and "history written" not in trace.memo:
            history = Symbol(START, forms.call(1), (Constant(_history), var.symbol))
        return Symbol(
            JOURNAL, forms.call(3), (Constant(_like), copy.symbol, Constant(kind), history)
        )
    if id(var.value) not in enclosing:
        inner = (*enclosing, id(var.value))
        if kind in (list, tuple):
            return kind(_as_of_now(ex, item, inner) for item in items_of(trace, var))
        if kind is dict:
            return {key.symbol: _as_of_now(ex, item, inner) for key, item in pairs_of(trace, var)}
    # No copy can be put into another object, so a write to one of its tensors ends the segment.
    for tensor in held:
        deferred.keep_unwritten(trace, tensor)
    return var.symbol


def _tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors that a value's text may show."""
    found, pending, seen = [], [value], set()
    while pending:
        kind = type(item := pending.pop())
        if kind in TENSORS:
            found.append(item)
        elif id(item) not in seen and not issubclass(kind, _SHOW_NO_TENSOR):
            seen.add(id(item))
            pending += gc.get_referents(item) if kind.__repr__ is not object.__repr__ else ()
    return found


def _history(tensor: torch.Tensor) -> str | bool:
    """The name of a tensor's `grad_fn`, or else whether it requires grad."""
    return tensor.requires_grad if tensor.grad_fn is None else type(tensor.grad_fn).__name__


def _like(copy: torch.Tensor, kind: type, history: str | bool) -> torch.Tensor:
    """A tensor with the copy's values, which prints as one of this class and history."""
    with torch.inference_mode(False), torch.enable_grad():
        leaf = copy.clone().requires_grad_(bool(history))
        if isinstance(history, str):
            return _named_step(history).apply(leaf)
    return kind(leaf, history) if kind is torch.nn.Parameter else leaf


@functools.cache
def _named_step(name: str) -> Any:
    """An autograd function whose results have a `grad_fn` of this name."""
    step: Any = type(name, (torch.autograd.Function,), {"forward": lambda ctx, leaf: leaf.clone()})
    type(step.apply(torch.zeros((), requires_grad=True)).grad_fn).__name__ = name
    return step


@native(breakpoint)
def _breakpoint(ex: Executor) -> Var:
    frame = ex.frames[-1]
    names = frame.program.slot_names
    variables = {name: var.value for name, var in zip(names, frame.slots, strict=True)}  # noqa: F841
    builtins.breakpoint()  # `variables` has the traced frame's locals, and `ex.trace` the record.
    return NONE
