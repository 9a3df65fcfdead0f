"""Expressions as a table of steps, which `csrc/formulas.h` runs for each new set of sizes."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

from sot.ir.expressions import Expr


class Formulas:
    """Each line fills one cell, from a variable, a number or earlier cells."""

    def __init__(self, conditions: Iterable[Expr] = ()) -> None:
        self.lines: list[tuple[str, Any, int]] = []
        self._cells: dict[Any, int] = {}
        self.conditions = list(map(self.cell, conditions))
        """The cells that must be true."""

    def cell(self, value: Any) -> int:
        """Where the value of a number or an expression will be."""
        key = value if type(value) is Expr else repr(value)
        if (found := self._cells.get(key)) is None:
            found = self._cells[key] = self._add(value)
        return found

    def _add(self, value: Any) -> int:
        if type(value) is not Expr:
            return self._line("number", value)
        if value.op == "variable":
            return self._line("variable", value.args[0])
        if value.op != "sum":
            return self._line(value.op, *map(self.cell, value.args))
        terms = [self._fold("mul", map(self.cell, (f, *atoms))) for atoms, f in value.args]
        return self._fold("add", terms)

    def _fold(self, op: str, cells: Iterable[int]) -> int:
        return reduce(lambda a, b: self._line(op, a, b), cells)

    def _line(self, op: str, first: Any, second: int = 0) -> int:
        self.lines.append((op, first, second))
        return len(self.lines) - 1
