"""Describe matrix products and convolutions for `csrc/products.h`."""

from dataclasses import replace
from typing import Any

import torch

from sot import native
from sot.codegen import packing
from sot.codegen.loops import Memory, Unfusable, constant
from sot.codegen.terms import broadcast_strides
from sot.codegen.work import Product
from sot.ir.plan import Kernel, View
from sot.ir.sizes import Size, dense_count, exceeds, is_empty, known
from sot.ops import operator_name

_FACTORS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}
OPERATORS = {*_FACTORS, "convolution"}
TYPES = torch.float32, torch.bfloat16, torch.float16
_DEEPEST = 1 << 15
"""The runtime lays out no deeper panels."""
_FEWEST_FILTERS = 8
"""Fewer in a group do not repay laying out the image."""


def lower(kernel: Kernel, memory: Memory) -> Product:
    name, given, target = operator_name(kernel.op), kernel.arguments, kernel.results[0]
    if kernel.writes or target is None:
        raise Unfusable
    if name == "convolution":
        found = replace(_convolution(memory, target, given), kernel=kernel)
        return packing.transform_filters(found, memory, kernel)
    factors = _FACTORS[name]
    if not given.keys() <= {"self", *factors}:
        raise Unfusable
    names = factors if "self" in factors else (*factors, "self")
    views = [target, *[memory.view(given[name]) for name in names]]
    found = replace(described(memory, *views), kernel=kernel)
    rows, _, depth = found.sizes[2:]
    if exceeds(depth, _DEEPEST) and exceeds(rows, packing.FEW_ROWS):
        raise Unfusable
    return packing.pack_weights(found, memory, views[2], _panel_width())


def described(memory: Memory, *views: View) -> Product:
    """The views are the result, two factors and, optionally, a bias of the result's dtype."""
    dtypes = [memory.dtype(view) for view in views]
    if not _panel_width() or not set(dtypes) <= set(TYPES) or any(is_empty(v.size) for v in views):
        raise Unfusable
    *batch, rows, columns = (1, 1, *views[0].size)[-4:]
    strides = [[0, 0, 0, 0, *broadcast_strides(view)][-4:] for view in views]
    if not (known(columns == 1) or known(strides[0][3] == 1)):
        raise Unfusable
    return Product(
        buffers=[view.buffer for view in views],
        offsets=[view.offset * dtype.itemsize for view, dtype in zip(views, dtypes, strict=True)],
        sizes=[*batch, rows, columns, views[1].size[-1]],
        strides=[stride for own in strides for stride in own],
        types=[TYPES.index(dtype) for dtype in dtypes],
    )


def _panel_width() -> int:
    runtime = native.runtime()
    return 0 if runtime is None else runtime.panel_width()


def _merged(view: View, first: int) -> Size:
    """The size of the dimensions from `first` on, which must lie as one dense run."""
    if (count := dense_count(view.size[first:], view.stride[first:])) is None:
        raise Unfusable
    return count


def _convolution(memory: Memory, target: View, given: dict[str, Any]) -> Product:
    image, weight = memory.view(given["input"]), memory.view(given["weight"])
    groups, dims = constant(given["groups"]), len(weight.size) - 2
    filters, channels = constant(weight.size[0]) // groups, weight.size[1]
    pixels, depth = _merged(target, 2), constant(_merged(weight, 1))
    if given["transposed"] or dims > 2 or memory.dtype(image) != torch.float32:
        raise Unfusable
    if is_depthwise := groups > 1 and filters == 1 and known(channels == 1):
        groups, filters = 1, groups
    if filters < _FEWEST_FILTERS or depth > _DEEPEST or is_empty(image.size):
        raise Unfusable

    def grouped(view: View, outer: Size, step: Size, rows: Size, columns: Size) -> View:
        size = target.size[0], groups, rows, columns
        return View(view.buffer, size, (outer, rows * step, step, 1), view.offset)

    views = [
        grouped(target, target.stride[0], target.stride[1], filters, pixels),
        grouped(weight, 0, weight.stride[0], filters, depth),
        grouped(image, image.stride[0], image.stride[1], filters if is_depthwise else channels, 1),
    ]
    if given["bias"] is not None:
        bias = memory.view(given["bias"])
        views.append(grouped(bias, 0, bias.stride[0], filters, 1))

    def pair(values: Any, above: int) -> list[Size]:
        """A signal is an image of one row. One number stands for every dimension."""
        return [above, values[0]] if dims == 1 else [values[0], values[-1]]

    window = [*pair(image.size[2:], 1), *pair(image.stride[2:], 0), *pair(weight.size[2:], 1)]
    window += [*pair(given["stride"], 1), *pair(given["padding"], 0), *pair(given["dilation"], 1)]
    if not all(isinstance(number, Size) for number in window):
        raise Unfusable
    return replace(described(memory, *views), window=[*window, target.size[-1], is_depthwise])
