"""The frames under which a break's operation runs. They show the traced frames' locals."""

import operator
from collections.abc import Callable
from functools import partial
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from sot.executor.frames import Frame
from sot.executor.shapes import FrameShape
from sot.instructions import NULL, caller_code

Thunk = Callable[[], Any]
_EMPTY_CELL = (ValueError, AttributeError)


class Caller(NamedTuple):
    """Stands in for one traced frame at one exit."""

    code: CodeType
    scope: dict[str, Any]


def caller_of(frame: Frame, shape: FrameShape) -> Caller:
    places = tuple(
        spec if type(spec) is int and not (var.known and var.value is NULL) else None
        for var, spec in zip(frame.slots, shape.slots, strict=True)
    )
    return Caller(caller_code(frame.program, max(frame.pc - 1, 0), places), frame.globals.value)


def call_under(
    callers: tuple[Caller, ...], state: list[Any], function: Any, args: Any, kwargs: Any
) -> Thunk:
    """A callable, to call once, that makes the call from these frames, innermost first."""
    cell = CellType()
    closure = (cell,)
    calls: list[Thunk] = [partial(operator.call, function, *args, **kwargs)]
    for code, scope in callers:
        calls.append(FunctionType(code, scope, None, None, closure))

    def take() -> Thunk:
        if len(calls) == 1:
            del cell.cell_contents
        return calls.pop()

    cell.cell_contents = state, NULL, take, _EMPTY_CELL
    return calls.pop()
