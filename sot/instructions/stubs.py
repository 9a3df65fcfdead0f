"""Code for frames that stand in for a traced frame in tracebacks, warnings and log records."""

import dis
from collections.abc import Callable
from functools import lru_cache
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


def caller_code(program: Program, index: int, places: tuple[int | None, ...]) -> CodeType:
    """The code of a function that appears to be at instruction `index`, with the same locals.

    Its one free variable holds `(state, NULL, take, errors)`. Each slot gets the value at its place
    in the state, unless that is NULL or reading it as a cell raises one of `errors`. Then the
    function calls the result of `take()`, which should empty the free variable.
    """
    caller = program.derived.get(("caller", index, places))
    if caller is None:
        names, cells = program.slot_names, program.code.co_cellvars + program.code.co_freevars
        bound = [slot for slot, place in enumerate(places) if place is not None]
        template = _caller_template(tuple((places[slot], names[slot] in cells) for slot in bound))
        named = template.replace(co_varnames=tuple(names[slot] for slot in bound))
        caller = program.derived["caller", index, places] = _placed(named, program, index)
    return caller


@lru_cache(1024)
def _caller_template(slots: tuple[tuple[int, bool], ...]) -> CodeType:
    body = []
    for slot, (place, is_cell) in enumerate(slots):
        name = f"v{slot}"
        body.append(f"{name} = frame[0][{place}]")
        if is_cell:
            body += [f"try: {name} = {name}.cell_contents", f"except frame[3]: del {name}"]
        else:
            body.append(f"if {name} is frame[1]: del {name}")
    lines = ["def outer(frame):\n def caller():", *body, "return frame[2]()()\n return caller"]
    scope: dict[str, Any] = {}
    exec("\n  ".join(lines), scope)
    code: CodeType = scope["outer"](None).__code__
    return code.replace(co_freevars=(".frame",))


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
