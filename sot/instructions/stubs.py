"""Code for frames that stand in for a traced frame in tracebacks, warnings and log records."""

import dis
from collections.abc import Callable
from functools import cache
from itertools import islice
from types import CodeType
from typing import Any

from sot.instructions.opcodes import Op, Program
from sot.instructions.tables import Location, write_location_table

_PREFIXES = frozenset(dis.opmap.get(name) for name in "CACHE EXTENDED_ARG KW_NAMES PRECALL".split())
_LOAD_CONST = dis.opmap["LOAD_CONST"]


def _stub(call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Some C callables, such as string.templatelib.Template, refuse even an empty `**`.
    return call(*args, **kwargs) if kwargs else call(*args)


_TEMPLATE = _stub.__code__


def stub_code(program: Program, index: int) -> CodeType:
    """The code of `stub(call, args, kwargs)`, which appears to be at instruction `index`."""
    stub = program.derived.get(("stub", index))
    if stub is None:
        stub = program.derived["stub", index] = _placed(_TEMPLATE, program, index)
    return stub


def caller_code(program: Program, index: int) -> CodeType:
    """The code of a function that appears to be at instruction `index`, with the same locals.

    Its one free variable holds `(values, unbound, take)`. It binds each slot whose value is not
    `unbound`, and calls the result of `take()`, which should empty that variable.
    """
    caller = program.derived.get(("caller", index))
    if caller is None:
        template = _caller_template(len(program.slot_names))
        named = template.replace(co_varnames=program.slot_names, co_freevars=(".frame",))
        caller = program.derived["caller", index] = _placed(named, program, index)
    return caller


@cache
def _caller_template(slots: int) -> CodeType:
    names = [f"v{slot}" for slot in range(slots)]
    body = [
        f"[{', '.join(names)}] = frame[0]",
        *[f"if {name} is frame[1]: del {name}" for name in names],
        "return frame[2]()()",
    ]
    scope: dict[str, Any] = {}
    exec("\n  ".join(["def outer(frame):\n def caller():", *body]) + "\n return caller", scope)
    code: CodeType = scope["outer"](None).__code__
    return code


def _placed(template: CodeType, program: Program, index: int) -> CodeType:
    code, span = program.code, (len(template.co_code), _location(program, index))
    return template.replace(
        co_filename=code.co_filename,
        co_name=code.co_name,
        co_qualname=code.co_qualname,
        co_firstlineno=code.co_firstlineno,
        co_linetable=write_location_table(code.co_firstlineno, [span]),
    )


def _location(program: Program, index: int) -> Location:
    instruction = program.instructions[index]
    raw, offset = program.code.co_code, instruction.origin
    may_fold_constant = instruction.op is not Op.LOAD_CONST
    while raw[offset] in _PREFIXES or (may_fold_constant and raw[offset] == _LOAD_CONST):
        offset += 2
    line, *extent = next(islice(program.code.co_positions(), offset // 2, None))
    return Location(line, *extent) if line == instruction.line else Location(instruction.line)
