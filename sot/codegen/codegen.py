"""Write a group's loops as one C function.

The text holds only formulas from this package's tables. Sizes, strides, addresses and numbers are
arguments, so one function serves every layer and every length, and nothing of the user's is code.
"""

import re
from functools import lru_cache
from typing import NamedTuple

import torch

from sot.codegen.loops import C_TYPES, COLUMN, LOAD, NUMBER, REDUCTIONS, SUM, Value

FIXED, DENSE, STRIDED = range(3)
"""How an operand moves along a row."""


class Shape(NamedTuple):
    """All that a function's text depends on. The source of a load or a number is its position."""

    operands: tuple[tuple[torch.dtype, int], ...]
    values: tuple[Value, ...]
    stores: tuple[tuple[int, int, bool], ...]
    """The operand, the value, and whether to add."""


@lru_cache(maxsize=4096)
def function_body(shape: Shape) -> str:
    return _Writer(shape).text()


class _Writer:
    """A row takes one pass for each level of reductions, and a last one that stores."""

    def __init__(self, shape: Shape) -> None:
        self._shape, self._values = shape, shape.values
        self._levels: list[int] = []
        self._uniform: list[bool] = []
        for value in shape.values:
            reduces = value.text in REDUCTIONS
            self._levels.append(max((self._levels[a] for a in value.args), default=0) + reduces)
            if value.text == LOAD:
                self._uniform.append(shape.operands[value.source][1] == FIXED)
            else:
                alike = value.text != COLUMN and all(self._uniform[a] for a in value.args)
                self._uniform.append(reduces or alike)
        self._homes: dict[int, int] = {}
        """The pass that computes each value which varies along the row."""
        self._kept: set[int] = set()
        """Those that a later pass needs too."""

    def text(self) -> str:
        shape, last = self._shape, max(self._levels)
        numbers = [i for i, value in enumerate(self._values) if value.text == NUMBER]
        along = [store for store in shape.stores if shape.operands[store[0]][1] != FIXED]
        passes = [self._gather(self._reductions(level), level) for level in range(last)]
        passes.append(self._gather([value for _, value, _ in along], last))
        head = [self._statement(index) for index in numbers]
        head += [f"RESERVE({len(self._kept)});"] if self._kept else []
        for at, index in enumerate(sorted(self._kept)):
            head.append(f"{self._type(index)} *kept{index} = RESERVED({self._type(index)}, {at});")
        row, count = [], len(shape.operands)
        for k, (dtype, kind) in enumerate(shape.operands):
            stored = "uint8_t" if dtype == torch.bool else C_TYPES[dtype]
            head.append(f"char *base{k} = data[{k}]; int64_t down{k} = strides[{count + k}];")
            if kind == STRIDED:
                head.append(f"int64_t step{k} = strides[{k}] / sizeof({stored});")
            row.append(f"{stored} *p{k} = ({stored} *)(base{k} + row * down{k});")
        for level, members in enumerate(passes):
            row += [self._statement(index) for index in self._uniform_values(level)]
            row += self._pass(level, members, along if level == last else [])
        row += [self._store(*store) for store in shape.stores if store not in along]
        lines = [*head, "for (int64_t row = 0; row < rows; row++) {", *_indented(row), "}"]
        return "\n".join(_indented([*lines, "RELEASE();"] if self._kept else lines))

    def _reductions(self, level: int) -> list[int]:
        """Those that the pass of this level completes."""
        values = enumerate(self._values)
        return [i for i, v in values if v.text in REDUCTIONS and self._levels[i] == level + 1]

    def _uniform_values(self, level: int) -> list[int]:
        return [
            index
            for index, value in enumerate(self._values)
            if self._uniform[index]
            and self._levels[index] == level
            and value.text not in (NUMBER, *REDUCTIONS)
        ]

    def _gather(self, roots: list[int], level: int) -> list[int]:
        """The values that a pass computes, loads or takes over from an earlier pass."""
        members: set[int] = set()
        reduces = level < max(self._levels)
        todo = [self._values[root].args[0] if reduces else root for root in roots]
        while todo:
            index = todo.pop()
            if self._uniform[index] or index in members:
                continue
            members.add(index)
            if not self._values[index].args or self._homes.setdefault(index, level) == level:
                todo += self._values[index].args
            else:
                self._kept.add(index)
        return sorted(members)

    def _pass(
        self, level: int, members: list[int], stores: list[tuple[int, int, bool]]
    ) -> list[str]:
        before, clauses, body = [], "", []
        for index in members:
            if self._homes.get(index, level) != level:
                body.append(f"{self._type(index)} v{index} = kept{index}[i];")
                continue
            body.append(self._statement(index))
            if index in self._kept:
                body.append(f"kept{index}[i] = v{index};")
        for index in self._reductions(level):
            kind, (term,) = self._values[index].text, self._values[index].args
            start = "0" if kind == SUM else f"{kind.upper()}_START(({self._type(index)})0)"
            before.append(f"{self._type(index)} v{index} = {start};")
            clauses += f" reduction({'+' if kind == SUM else kind} : v{index})"
            update = f"v{index} + v{term}" if kind == SUM else f"{kind.upper()}(v{index}, v{term})"
            body.append(f"v{index} = {update};")
        body += [self._store(*store) for store in stores]
        if not body:
            return []
        opening = [f"#pragma omp simd{clauses}", "for (int64_t i = 0; i < n; i++) {"]
        return [*before, *opening, *_indented(body), "}"]

    def _type(self, index: int) -> str:
        return C_TYPES[self._values[index].dtype]

    def _element(self, operand: int) -> str:
        position = {FIXED: "0", DENSE: "i", STRIDED: f"i * step{operand}"}
        return f"p{operand}[{position[self._shape.operands[operand][1]]}]"

    def _statement(self, index: int) -> str:
        value, kind = self._values[index], self._type(index)
        if value.text == LOAD:
            text = self._element(value.source)
            text = f"TRUTH({text})" if value.dtype == torch.bool else text
        elif value.text == NUMBER:
            text = f"numbers[{value.source}]"
        elif value.text == COLUMN:
            text = "i"
        else:
            text = re.sub(r"\bT\b", kind, value.text).format(*[f"v{arg}" for arg in value.args])
            text = re.sub(r"LIBM\((\w+)\)", r"\1f" if kind == "float" else r"\1", text)
        return f"{kind} v{index} = {text};"

    def _store(self, operand: int, value: int, adds: bool) -> str:
        return f"{self._element(operand)} {'+=' if adds else '='} v{value};"


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]
