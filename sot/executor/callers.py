"""The frames under which a break's operation runs. They show the traced frames' locals."""

import operator
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType
from typing import Any

from sot.executor.shapes import FrameShape
from sot.instructions import NULL, caller_code

Thunk = Callable[[], Any]


class Caller:
    """Stands in for one traced frame at one exit."""

    __slots__ = ("_cells", "_places", "_scope", "code")

    def __init__(self, frame: FrameShape) -> None:
        program = frame.program
        self.code = caller_code(program, max(frame.pc - 1, 0))
        self._scope = frame.scope.value
        self._places = [spec if type(spec) is int else -1 for spec in frame.slots]
        cells = program.code.co_cellvars + program.code.co_freevars
        self._cells = [slot for slot, name in enumerate(program.slot_names) if name in cells]

    def around(self, call: Thunk, read: Callable[[int], Any]) -> Thunk:
        values = [*map(read, self._places)]
        for slot in self._cells:
            if type(values[slot]) is CellType:
                try:
                    values[slot] = values[slot].cell_contents
                except ValueError:
                    values[slot] = NULL
        cell = CellType()

        def take() -> Thunk:
            del cell.cell_contents
            return call

        cell.cell_contents = values, NULL, take
        return FunctionType(self.code, self._scope, None, None, (cell,))


def call_under(
    callers: tuple[Caller, ...], state: list[Any], function: Any, args: Any, kwargs: Any
) -> Thunk:
    """A callable, to call once, that makes the call from these frames, innermost first."""
    call: Thunk = partial(operator.call, function, *args, **kwargs)
    read = [*state, NULL].__getitem__
    for caller in callers:
        call = caller.around(call, read)
    return call
