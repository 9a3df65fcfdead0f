"""A loop: scalar code that runs once for each element of a domain, with reductions over rows.

A domain is only a number of elements in an order. Each access says how that order walks through
its buffer, in as few dimensions as possible, so loops over `(2, 3, 4)` and `(6, 4)` can be fused.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from sot.ir.plan import Buffer, Plan, Slot, View

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.int16: "int16_t",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
    torch.bool: "flag",
}
LOAD, NUMBER, COLUMN = "load", "number", "column"
SUM, MOST, LEAST = REDUCTIONS = ("sum", "most", "least")
_EXACT_IN_DOUBLE = 2**53


class Unfusable(Exception):
    """The kernel stays with torch."""


class Access(NamedTuple):
    buffer: int
    offset: int
    dims: tuple[tuple[int, int], ...]
    """Sizes and strides, innermost first."""

    def cuts(self) -> set[int]:
        """The numbers of elements after which the walk changes its stride."""
        found, count = set(), 1
        for size, _ in self.dims[:-1]:
            count *= size
            found.add(count)
        return found

    def stride_after(self, count: int) -> int:
        """How far the walk moves in `count` elements, where no cut lies inside a step."""
        for size, stride in self.dims:
            if count < size:
                return count * stride
            count //= size
        return 0

    def per_row(self, row: int) -> "Access":
        """The same walk, staying on each element for a whole row."""
        return Access(self.buffer, self.offset, _coalesced([(row, 0), *self.dims]))

    def overlaps_itself(self) -> bool:
        reach = 0
        for size, stride in sorted(self.dims, key=lambda dim: dim[1]):
            if stride <= reach:
                return True
            reach += (size - 1) * stride
        return False


def _coalesced(dims: Iterable[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    merged: list[tuple[int, int]] = []
    for size, stride in dims:
        if size == 1:
            continue
        if merged and merged[-1][0] * merged[-1][1] == stride:
            merged[-1] = merged[-1][0] * size, merged[-1][1]
        else:
            merged.append((size, stride))
    return tuple(merged)


class Value(NamedTuple):
    text: str
    """One of the names above, or a C expression with `{0}`, `{1}` and so on for its arguments."""
    dtype: torch.dtype
    args: tuple[int, ...] = ()
    source: Any = None
    """The access of a load, or the number or slot of a number."""


class Store(NamedTuple):
    access: Access
    value: int
    adds: bool = False
    """Whether it adds to what is there, as a sum over the outer dimensions does."""


class Memory:
    """A plan's buffers, followed by those that fusion adds: constants and temporaries."""

    def __init__(self, plan: Plan, numbers: Sequence[Any]) -> None:
        self.buffers = list(plan.buffers)
        self.constants: dict[int, torch.Tensor] = {}
        self.numbers = [number if type(number) in (int, float) else None for number in numbers]
        """One call's values of the slots. Their types are those of every call."""
        self.used = {*plan.bases, *(v.buffer for k in plan.kernels for v in k.operands())}
        """The buffers that a kernel takes or the caller receives."""
        self._views: dict[int, View] = {}

    def view(self, operand: View | torch.Tensor) -> View:
        if isinstance(operand, View):
            return operand
        if id(operand) not in self._views:
            view = View(len(self.buffers), tuple(operand.shape), operand.stride(), 0)
            self.buffers.append(Buffer(operand.dtype, operand.device, view.end, view))
            self.constants[view.buffer], self._views[id(operand)] = operand, view
        return self._views[id(operand)]

    def temporary(self, size: tuple[int, ...]) -> View:
        stride = tuple(math.prod(size[dim + 1 :]) for dim in range(len(size)))
        view = View(len(self.buffers), size, stride, 0)
        self.buffers.append(Buffer(torch.float32, torch.device("cpu"), view.end, view))
        return view

    def dtype(self, operand: View | torch.Tensor) -> torch.dtype:
        return self.buffers[operand.buffer].dtype if isinstance(operand, View) else operand.dtype


@dataclass(slots=True)
class Loop:
    count: int
    row: int
    """The elements that a reduction covers, or 0."""
    values: list[Value] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)

    def loads(self) -> list[Access]:
        return [value.source for value in self.values if value.text == LOAD]

    def per_row(self, row: int) -> "Loop":
        """The same loop, as a part of one that has a row for each of its elements."""
        values = [
            v._replace(source=v.source.per_row(row)) if v.text == LOAD else v for v in self.values
        ]
        stores = [store._replace(access=store.access.per_row(row)) for store in self.stores]
        return Loop(self.count * row, row, values, stores)


class Builder:
    """Writes the loop over the shape of `like`, in the order of its memory.

    `reduced` dimensions go innermost, and make up the row.
    """

    def __init__(self, memory: Memory, like: View, reduced: Sequence[int] = ()) -> None:
        self._memory, self._shape = memory, like.size
        self._order = sorted(
            range(len(like.size)), key=lambda d: (d not in reduced, like.stride[d] or math.inf)
        )
        row = math.prod(like.size[dim] for dim in reduced) if reduced else 0
        self.loop = Loop(math.prod(like.size), row)
        if row == 1 or not self.loop.count:
            raise Unfusable

    def dtype(self, value: int) -> torch.dtype:
        return self.loop.values[value].dtype

    def compute(self, text: str, dtype: torch.dtype, *args: int, source: Any = None) -> int:
        if dtype not in C_TYPES:
            raise Unfusable
        self.loop.values.append(Value(text, dtype, args, source))
        return len(self.loop.values) - 1

    def read(self, operand: Any, dtype: torch.dtype | None = None) -> int:
        """The value of a tensor, a slot or a number. Only a tensor has a dtype of its own."""
        if isinstance(operand, View | torch.Tensor):
            access = self._access(self._memory.view(operand))
            value = self.compute(LOAD, self._memory.dtype(operand), source=access)
            return value if dtype is None else self.cast(value, dtype)
        assert dtype is not None
        self._check_number(operand, dtype)
        return self.compute(NUMBER, dtype, source=operand)

    def cast(self, value: int, dtype: torch.dtype) -> int:
        if (own := self.dtype(value)) == dtype:
            return value
        if dtype == torch.bool:
            return self.compute("{0} != 0", dtype, value)
        if own.is_floating_point and not dtype.is_floating_point:
            raise Unfusable  # C leaves the result for NaN and for large values undefined
        return self.compute("{0}", dtype, value)

    def total(self, value: int) -> int:
        """A row's sum. Doubles keep a long sum of floats as exact as torch's tree of sums."""
        dtype = self.dtype(value)
        wide = torch.float64 if dtype.is_floating_point else torch.int64
        return self.cast(self.compute(SUM, wide, value), dtype)

    def extreme(self, kind: str, value: int) -> int:
        return self.compute(kind, self.dtype(value), value)

    def store(self, view: View, value: int, adds: bool = False) -> None:
        value = self.cast(value, self._memory.dtype(view))
        access = self._access(view)
        if adds and not access.stride_after(1):
            raise Unfusable  # along a row, only a reduction can add
        self.loop.stores.append(Store(access, value, adds))

    def _access(self, view: View) -> Access:
        lead = len(self._shape) - len(view.size)
        if lead < 0:
            raise Unfusable
        dims = [
            (self._shape[d], view.stride[d - lead] if d >= lead and view.size[d - lead] > 1 else 0)
            for d in self._order
        ]
        return Access(view.buffer, view.offset, _coalesced(dims))

    def _check_number(self, operand: Any, dtype: torch.dtype) -> None:
        """Numbers travel as doubles, and torch has its own rules for those that do not fit."""
        varies = isinstance(operand, Slot)
        number = self._memory.numbers[operand.slot] if varies else operand
        if type(number) is float:
            fits = dtype.is_floating_point
        elif type(number) not in (int, bool):
            fits = False
        elif dtype.is_floating_point or dtype == torch.int64:
            fits = varies or abs(number) <= _EXACT_IN_DOUBLE
        elif dtype == torch.bool:
            fits = not varies and number in (0, 1)
        else:
            limits = torch.iinfo(dtype) if dtype in C_TYPES and not varies else None
            fits = limits is not None and limits.min <= number <= limits.max
        if not fits:
            raise Unfusable
