"""Python functions: making them, and binding a call's arguments to a new frame."""

import inspect
import re
from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import Any

from sot.executor import callees
from sot.executor.frames import Frame, is_tracer_file
from sot.executor.python import mappings
from sot.executor.python.fields import field
from sot.executor.python.sequences import items_of, make_tuple
from sot.executor.table import Keywords
from sot.instructions import Program, decode, errors
from sot.trace import forms
from sot.trace.signals import Abandon, Break, Fallback
from sot.trace.trace import Trace
from sot.trace.values import NONE, NULL, Var, literal

_VARARGS, _VARKEYWORDS = inspect.CO_VARARGS, inspect.CO_VARKEYWORDS


def make_function(trace: Trace, code: Var, scope: Var, parts: dict[str, Var]) -> Var:
    if any(part.virtual for part in parts.values()):
        raise Fallback("unsupported", "an iterator as a default value is not traced")
    trace.use(code)
    names = literal(tuple(parts))
    function = trace.create(_function, code, scope, names, *parts.values())
    real = function.value
    function.slots = {"__code__": code, "__globals__": scope}
    function.slots |= dict.fromkeys(("__defaults__", "__kwdefaults__", "__closure__"), NONE)
    function.slots |= {name: part for name, part in parts.items() if name != "__annotations__"}
    function.slots |= {name: literal(getattr(real, name)) for name in ("__name__", "__qualname__")}
    return function


def _function(code: CodeType, scope: dict[str, Any], names: tuple[str, ...], *values: Any) -> Any:
    parts = dict(zip(names, values, strict=True))
    function = FunctionType(code, scope, None, None, parts.pop("__closure__", None))
    if flat := parts.pop("__annotations__", None):
        function.__annotations__ = dict(zip(flat[::2], flat[1::2], strict=True))
    for name, value in parts.items():
        setattr(function, name, value)
    return function


def make_frame(trace: Trace, function: Var, args: Sequence[Var], kwargs: Keywords) -> Frame:
    """The frame of a call of a typed Python function."""
    assert function.slots is not None
    key = ("function", id(function.value))
    parts = None if function.fresh else trace.memo.get(key)
    if parts is None:
        parts = _examine(trace, function)
        if not function.fresh:
            trace.memo[key] = parts
    program, scope, cells = parts
    slots = _bind(trace, function, program, args, kwargs)
    if cells:
        slots[-len(cells) :] = cells
    frame = Frame(program, scope, slots)
    if program.code.co_flags & inspect.CO_GENERATOR:
        frame.names = [field(trace, function, name) for name in ("__name__", "__qualname__")]
    return frame


def _examine(trace: Trace, function: Var) -> tuple[Program, Var, list[Var]]:
    real = function.value
    code = real.__code__
    if callees.shares_code_with_marked(real) and not function.fresh:
        trace.fix(function)
    ours = function.known and is_tracer_file(code.co_filename)
    if not ours:
        trace.use(field(trace, function, "__code__"))
    if code.co_name == "set_trace" and re.search("[bp]db", code.co_filename):
        raise Abandon("interpreter-setting", "a debugger starts here")
    if real.__globals__ is vars(errors):
        raise Break("error", "this builds the message of an error")
    reason = callees.why_not_traced(real)
    if reason is not None:
        raise Break("not-traced", reason)
    if not ours:
        trace.fix(field(trace, function, "__globals__"))
    if not code.co_freevars:
        cells = []
    elif function.fresh:
        cells = list(items_of(trace, field(trace, function, "__closure__")))
    else:
        closure = enumerate(real.__closure__)
        cells = [trace.load(cell, forms.CLOSURE_CELL, function.symbol, at) for at, cell in closure]
    return decode(code), trace.constant(real.__globals__), cells


def _bind(
    trace: Trace, function: Var, program: Program, args: Sequence[Var], kwargs: Keywords
) -> list[Var]:
    code, names = program.code, program.slot_names
    positional, flags = code.co_argcount, code.co_flags
    named = positional + code.co_kwonlyargcount
    slots = list(args[:positional])
    filled = len(slots)
    slots += [NULL] * (len(names) - filled)
    if flags & _VARARGS:
        slots[named] = make_tuple(list(args[positional:]))
    elif len(args) > positional:
        raise _mismatch(code)
    surplus = {}
    for name, value in kwargs.items():
        if name in names[code.co_posonlyargcount : named]:
            slot = names.index(name, code.co_posonlyargcount)
            if slots[slot] is not NULL:
                raise _mismatch(code)
            slots[slot] = value
        else:
            surplus[name] = value
    if flags & _VARKEYWORDS:
        slots[named + bool(flags & _VARARGS)] = mappings.make_keywords(trace, surplus)
    elif surplus:
        raise _mismatch(code)
    for slot in range(filled, named):
        if slots[slot] is NULL:
            slots[slot] = _default(trace, function, program, slot)
    return slots


def _default(trace: Trace, function: Var, program: Program, slot: int) -> Var:
    code, found = program.code, None
    if slot < code.co_argcount:
        defaults = field(trace, function, "__defaults__")
        if trace.use(defaults) is tuple:
            values = items_of(trace, defaults)
            if code.co_argcount - slot <= len(values):
                found = values[slot - code.co_argcount]
    else:
        defaults = field(trace, function, "__kwdefaults__")
        if trace.use(defaults) is dict:
            found = mappings.find_name(trace, defaults, program.slot_names[slot])
    if found is None:
        raise _mismatch(code)
    return found


def _mismatch(code: CodeType) -> Break:
    return Break("error", f"the arguments do not fit {code.co_name}")
