"""Code for frames that stand in for a traced frame in tracebacks, warnings and log records."""

import dis
from collections.abc import Callable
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
        code = program.code
        span = (len(_TEMPLATE.co_code), _location(program, index))
        stub = program.derived["stub", index] = _TEMPLATE.replace(
            co_filename=code.co_filename,
            co_name=code.co_name,
            co_qualname=code.co_qualname,
            co_firstlineno=code.co_firstlineno,
            co_linetable=write_location_table(code.co_firstlineno, [span]),
        )
    return stub


def _location(program: Program, index: int) -> Location:
    instruction = program.instructions[index]
    raw, offset = program.code.co_code, instruction.origin
    may_fold_constant = instruction.op is not Op.LOAD_CONST
    while raw[offset] in _PREFIXES or (may_fold_constant and raw[offset] == _LOAD_CONST):
        offset += 2
    line, *extent = next(islice(program.code.co_positions(), offset // 2, None))
    return Location(line, *extent) if line == instruction.line else Location(instruction.line)
