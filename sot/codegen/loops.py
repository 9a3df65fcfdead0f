"""A loop: typed operations that run once for each element of a domain, with reductions over rows.

A domain is only a number of elements in an order. Each access says how that order walks through
its buffer, in as few dimensions as possible, so loops over `(2, 3, 4)` and `(6, 4)` can be fused.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, get_args

import torch

from sot.ir.plan import Buffer, Kernel, Plan, Slot, View
from sot.ir.sizes import Size, known, require

Leaf = Literal["load", "number", "literal", "column"]
Arithmetic = Literal["add", "sub", "mul", "div", "neg", "abs", "sqrt", "maximum", "minimum"]
Transcendental = Literal["exp", "log", "tanh", "erf", "sin", "cos", "log1p", "expm1", "pow"]
Bitwise = Literal["bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"]
Comparison = Literal["eq", "ne", "lt", "le", "gt", "ge"]
Reduction = Literal["sum", "most", "least"]
Indexing = Literal["gather", "checked"]
"""A load from this many elements further on, and an index that must lie below a limit."""
Choice = Literal["cast", "where"]
Opcode = Literal[Leaf, Arithmetic, Transcendental, Bitwise, Comparison, Reduction, Indexing, Choice]
"""One with the name of an ATen operator computes what that operator does."""
COMPARISONS, REDUCTIONS = get_args(Comparison), get_args(Reduction)
HALVES = torch.float16, torch.bfloat16
"""They are only read, stored and cast from and to `float32`, which does their computing."""


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


class Unfusable(Exception):
    """The kernel stays with torch."""


def constant(size: Size) -> int:
    """For unrolling, or for a table. Fusion never narrows a general plan to one size."""
    if not isinstance(size, int):
        raise Unfusable
    return size


class Value(NamedTuple):
    """One operation. Its arguments have its dtype, except in comparisons, casts and conditions."""

    op: Opcode
    dtype: torch.dtype
    args: tuple[int, ...] = ()
    """The positions of earlier values."""
    source: int = 0
    """Which operand a load or a gather reads, or which of the loop's numbers this is."""
    literal: float = 0
    """A constant of one of this package's formulas. The user's are numbers."""


class Store(NamedTuple):
    operand: int
    value: int
    adds: bool
    """Whether it adds to what is there, as a sum over the outer dimensions does."""


class LoopBody(NamedTuple):
    """What a loop computes, free of sizes and of buffers."""

    values: tuple[Value, ...]
    stores: tuple[Store, ...]


class Access(NamedTuple):
    buffer: int
    offset: Size
    dims: tuple[tuple[Size, Size], ...]
    """Sizes and strides, innermost first."""

    @property
    def step(self) -> Size:
        return self.dims[0][1] if self.dims else 0

    def cuts(self) -> set[Size]:
        """The numbers of elements after which the walk changes its stride."""
        found, count = set(), 1
        for size, _ in self.dims[:-1]:
            count *= size
            found.add(count)
        return found

    def stride_after(self, count: Size) -> Size:
        """How far the walk moves in `count` elements, where no cut lies inside a step."""
        for size, stride in self.dims:
            if require(count < size):
                return count * stride
            count //= size
        return 0


def coalesced(dims: Iterable[tuple[Size, Size]]) -> tuple[tuple[Size, Size], ...]:
    merged: list[tuple[Size, Size]] = []
    for size, stride in dims:
        if require(size == 1):
            continue
        if merged and known(merged[-1][0] * merged[-1][1] == stride):
            merged[-1] = merged[-1][0] * size, merged[-1][1]
        else:
            merged.append((size, stride))
    return tuple(merged)


@dataclass(slots=True)
class Loop:
    device: torch.device
    count: Size
    row: Size | None
    """The elements that a reduction covers."""
    body: LoopBody
    operands: list[Access]
    numbers: list[Size | float | Slot]
    origin: int = 0
    """The position in the plan of the kernel that it comes from."""

    @property
    def adds(self) -> bool:
        return any(store.adds for store in self.body.stores)

    def per_row(self, row: Size) -> "Loop":
        """The same loop, as a part of one that has a row for each of its elements."""
        operands = [a._replace(dims=coalesced([(row, 0), *a.dims])) for a in self.operands]
        return replace(self, count=self.count * row, row=row, operands=operands)


class Memory:
    """A plan's buffers, followed by those that fusion adds: constants and temporaries."""

    def __init__(self, plan: Plan, numbers: Sequence[Any]) -> None:
        self.buffers = list(plan.buffers)
        self.constants: dict[int, torch.Tensor] = {}
        self.numbers = [number if type(number) in (int, float) else None for number in numbers]
        """One call's values of the slots. Their types are those of every call."""
        self.used = {*plan.bases, *(v.buffer for k in plan.kernels for v in k.operands())}
        """The buffers that a kernel takes or the caller receives."""
        self.frozen: set[int] = set()
        """The buffers that hold frozen weights, or what is derived from those alone."""
        self.derived: list[Kernel] = []
        """The kernels that run only when such weights have changed."""
        self.room = 0
        """The bytes that further results of theirs may take."""
        self._views: dict[int, View] = {}

    def derive(self, kernel: Kernel) -> None:
        self.derived.append(kernel)
        self.frozen.update(view.buffer for view in kernel.results if view)

    def view(self, operand: View | torch.Tensor) -> View:
        if isinstance(operand, View):
            return operand
        if id(operand) not in self._views:
            view = View(len(self.buffers), tuple(operand.shape), operand.stride(), 0)
            self.buffers.append(Buffer(operand.dtype, operand.device, view.end, view))
            self.constants[view.buffer], self._views[id(operand)] = operand, view
        return self._views[id(operand)]

    def temporary(self, like: View, size: tuple[Size, ...]) -> View:
        """A new contiguous buffer on the device of `like`, in the dtype that computes for it."""
        stride = tuple(math.prod(size[dim + 1 :]) for dim in range(len(size)))
        view = View(len(self.buffers), size, stride, 0)
        self.buffers.append(Buffer(widened(self.dtype(like)), self.device(like), view.end, view))
        return view

    def dtype(self, operand: View | torch.Tensor) -> torch.dtype:
        return self.buffers[operand.buffer].dtype if isinstance(operand, View) else operand.dtype

    def device(self, view: View) -> torch.device:
        return self.buffers[view.buffer].device

    def is_on_gpu(self, view: View) -> bool:
        return self.device(view).type == "cuda"
