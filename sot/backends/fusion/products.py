"""Choose the matrix products that `csrc/products.h` computes faster than a call into torch."""

import torch

from sot.backends.fusion.loops import Memory
from sot.backends.replay.host_program import Product
from sot.backends.replay.rules import operator_name
from sot.ir.plan import Kernel, View

_FACTORS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}
_FEW_ROWS = 16
"""With so few rows, reading the weights once is most of the work, and packing them cannot pay."""
_SMALL = 1 << 18
"""Multiply-adds below which a call's overhead matters more than its blocking."""
_TINY = 1 << 10
"""The same, for layouts that allow no vector instructions."""


def lower(kernel: Kernel, memory: Memory) -> Product | None:
    factors, given = _FACTORS.get(operator_name(kernel.op)), kernel.arguments
    if factors is None or kernel.writes or not given.keys() <= {"self", *factors}:
        return None
    target, (left, right) = kernel.results[0], (memory.view(given[name]) for name in factors)
    bias = None if "self" in factors else memory.view(given["self"])
    assert target is not None
    views = [target, left, right, *([bias] if bias else [])]
    if any(memory.dtype(view) != torch.float32 or 0 in view.size for view in views):
        return None
    batch, rows, columns = (1, *target.size)[-3:]
    depth, strides = left.size[-1], [_strides(view) for view in views]
    work = rows * columns * depth
    if any(columns > 1 and own[2] != 1 for own in [strides[0], *strides[3:]]):
        return None
    by_dots = depth > 1 and strides[1][2] == strides[2][1] == 1
    by_rows = columns == 1 or strides[2][2] == 1
    if not (work <= _TINY or (by_dots or by_rows) and (rows <= _FEW_ROWS or work <= _SMALL)):
        return None
    return Product(
        buffers=[view.buffer for view in views],
        offsets=[view.offset * 4 for view in views],
        sizes=[batch, rows, columns, depth],
        strides=[stride for own in strides for stride in own],
    )


def _strides(view: View) -> list[int]:
    """Along the batch, the rows and the columns, with 0 wherever the view is broadcast."""
    own = [stride if size > 1 else 0 for size, stride in zip(view.size, view.stride, strict=True)]
    return [0, 0, 0, *own][-3:]
