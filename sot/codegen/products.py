"""Choose the matrix products that `csrc/products.h` computes faster than a call into torch."""

from dataclasses import replace

import torch

from sot import native
from sot.codegen.loops import Memory, Unfusable
from sot.codegen.terms import broadcast_strides
from sot.codegen.work import Product
from sot.ir.plan import Kernel, View
from sot.ir.sizes import hint, is_empty, known
from sot.ops import operator_name

FACTORS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}
_FEW_ROWS = 16
"""With so few rows, reading the weights once is most of the work, and packing them cannot pay."""
_DEEP, _DEEP_ELEMENTS = 256, 96 << 10
"""A deep dot product spends little on adding up its lanes, and pays while its rows stay cached."""
# Multiply-adds below which a call's overhead matters more than its blocking.
_SMALL_BY_ROWS, _SMALL_BY_DOTS, _SMALL_BY_ELEMENTS = 1 << 19, 1 << 15, 1 << 10


def lower(kernel: Kernel, memory: Memory) -> Product:
    factors, given = FACTORS[operator_name(kernel.op)], kernel.arguments
    if kernel.writes or not given.keys() <= {"self", *factors} or kernel.results[0] is None:
        raise Unfusable
    names = factors if "self" in factors else (*factors, "self")
    found = _described(memory, kernel.results[0], *[memory.view(given[name]) for name in names])
    return found if known(found.pays) else replace(found, kernel=kernel)


def product(memory: Memory, *views: View) -> Product:
    """A part of a larger kernel. The views are the result, two factors and, optionally, a bias."""
    found = _described(memory, *views)
    if not hint(found.pays):
        raise Unfusable
    return replace(found, pays=True)


def _described(memory: Memory, *views: View) -> Product:
    runtime = native.runtime()
    if runtime is None or not runtime.can_multiply():
        raise Unfusable
    if any(memory.dtype(view) != torch.float32 or is_empty(view.size) for view in views):
        raise Unfusable
    *batch, rows, columns = (1, 1, *views[0].size)[-4:]
    depth, strides = views[1].size[-1], [[0, 0, 0, 0, *broadcast_strides(v)][-4:] for v in views]
    dense = known(columns == 1) or all(known(own[3] == 1) for own in [strides[0], *strides[3:]])
    by_dots = known(strides[1][3] == 1) and known(strides[2][2] == 1)
    by_rows = known(columns == 1) or known(strides[2][3] == 1)
    # These routines use vectors of eight. Where BLAS has sixteen, they keep only the least work.
    outpaced = runtime.is_blas_wide()
    weight, inputs = 4 if outpaced else 1, rows * depth
    few, work = rows * weight <= _FEW_ROWS, inputs * columns * weight
    if by_dots:
        deep = (depth >= _DEEP) & (inputs <= _DEEP_ELEMENTS) & (not outpaced)
        pays = few | deep | (work <= _SMALL_BY_DOTS)
    elif by_rows:
        pays = (few & (rows > 1) & (not outpaced)) | (work <= _SMALL_BY_ROWS)
    else:
        pays = work <= _SMALL_BY_ELEMENTS
    if pays is False or not dense:
        raise Unfusable
    return Product(
        buffers=[view.buffer for view in views],
        offsets=[view.offset * 4 for view in views],
        sizes=[*batch, rows, columns, depth],
        strides=[stride for own in strides for stride in own],
        pays=pays,
    )
