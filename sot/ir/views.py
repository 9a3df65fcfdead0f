"""The layouts of ATen's views, in sizes that may be expressions.

Each function takes an operator's arguments, with a `View` for the tensor. What torch would check
becomes a condition too, since a plan has no view operators left to raise an error.
"""

from collections.abc import Callable, Sequence
from typing import Any

from sot.ir.plan import View
from sot.ir.sizes import Claim, Size, hint, is_empty, pinned, product, require

Sizes = Sequence[Size]


def check(claim: Claim) -> None:
    """Something that held in the recorded call, or torch would have raised."""
    if not require(claim):
        raise ValueError(f"{claim} does not hold")


def put(sizes: Sequence[Any], dim: int, size: Any) -> list[Any]:
    return [size if d == dim % len(sizes) else n for d, n in enumerate(sizes)]


def dense_strides(size: Sizes, order: Sequence[int] | None = None) -> list[Size]:
    """`order` has the dimensions from the innermost outwards."""
    strides: list[Size] = [0] * len(size)
    step: Size = 1
    for dim in reversed(range(len(size))) if order is None else order:
        strides[dim] = step
        step *= size[dim] if require(size[dim] > 0) else 1
    return strides


def as_strided(x: View, size: Sizes, stride: Sizes, offset: Size | None = None) -> View:
    return View(x.buffer, tuple(size), tuple(stride), x.offset if offset is None else offset)


def permute(x: View, dims: Sequence[int]) -> View:
    return as_strided(x, [x.size[d] for d in dims], [x.stride[d] for d in dims])


def transpose(x: View, one: int = 0, other: int = -1) -> View:
    dims = range(len(x.size))
    return permute(x, put(put(dims, one, dims[other]), other, dims[one])) if dims else x


def select(x: View, dim: int, index: Size) -> View:
    index = index + x.size[dim] if require(index < 0) else index
    check((index >= 0) & (index < x.size[dim]))
    rest = permute(x, [d for d in range(len(x.size)) if d != dim % len(x.size)])
    return as_strided(x, rest.size, rest.stride, x.offset + index * x.stride[dim])


def squeeze(x: View, dims: int | Sequence[int] | None = None) -> View:
    every = range(len(x.size))
    asked = every if dims is None else [dims] if isinstance(dims, int) else dims
    gone = {every[d] for d in asked if every and require(x.size[d] == 1)}
    return permute(x, [d for d in every if d not in gone])


def unsqueeze(x: View, dim: int) -> View:
    size, stride, dim = list(x.size), list(x.stride), dim % (len(x.size) + 1)
    stride.insert(dim, size[dim] * stride[dim] if dim < len(size) else 1)
    size.insert(dim, 1)
    return as_strided(x, size, stride)


def slice_(x: View, dim: int = 0, start: Any = None, end: Any = None, step: Size = 1) -> View:
    size, stride = x.size[dim], x.stride[dim]

    def clamp(at: Size) -> Size:
        if require(at < 0):
            return at + size if require(at >= -size) else 0
        return at if require(at <= size) else size

    check(step > 0)
    start, end = 0 if start is None else clamp(start), size if end is None else clamp(end)
    length = (end - start + step - 1) // step if require(end >= start) else 0
    layout = put(x.size, dim, length), put(x.stride, dim, stride * step)
    return as_strided(x, *layout, x.offset + start * stride)


def split_with_sizes(x: View, lengths: Sizes, dim: int = 0) -> list[View]:
    parts, start = [], 0
    for length in lengths:
        check(length >= 0)
        offset = x.offset + start * x.stride[dim]
        parts.append(as_strided(x, put(x.size, dim, length), x.stride, offset))
        start += length
    check(start == x.size[dim])
    return parts


def split(x: View, length: Size, dim: int = 0) -> list[View]:
    size = x.size[dim]
    if require(size == 0):
        check(length >= 0)
        return [x]
    check(length > 0)
    whole = (hint(size) - 1) // hint(length)  # a plan has a fixed number of values
    last = size - whole * length
    check((last > 0) & (last <= length))
    return split_with_sizes(x, [*[length] * whole, last], dim)


def unbind(x: View, dim: int = 0) -> list[View]:
    return [select(x, dim, index) for index in range(pinned(x.size[dim]))]


def expand(x: View, wanted: Sizes, implicit: bool = False) -> View:
    size, stride = list(wanted), list[Size]([0] * len(wanted))
    for d in range(-1, -len(size) - 1, -1) if x.size else ():
        is_new = -d > len(x.size)
        old, step = (1, size[d + 1] * stride[d + 1]) if is_new else (x.size[d], x.stride[d])
        size[d] = old if require(size[d] == -1) else size[d]
        if require(size[d] == old):
            stride[d] = step
        else:
            check(old == 1)
    for length in size:
        check(length >= 0)
    return as_strided(x, size, stride)


def view(x: View, wanted: Sizes) -> View:
    count, size = product(x.size), list(wanted)
    for dim, length in enumerate(size):
        if require(length < 0):
            others = product(put(size, dim, 1))
            check((length == -1) & (others > 0))
            size[dim] = count // others
    check(product(size) == count)
    if is_empty(x.size):
        return x if tuple(size) == x.size else as_strided(x, size, dense_strides(size))
    runs = [[1, x.stride[-1] if x.size else 1]]  # of evenly spaced elements, innermost first
    for length, stride in zip(x.size[::-1], x.stride[::-1], strict=True):
        if require(length != 1) and require(stride != product(runs[-1])):
            runs.append([1, stride])
        runs[-1][0] *= length
    strides: list[Size] = []
    used: Size = 1
    for length in reversed(size):
        while require(length != 1) and require(used == runs[0][0]):
            runs, used = runs[1:], 1
        strides.append(used * runs[0][1])
        used *= length
    return as_strided(x, size, strides[::-1])


def diagonal(x: View, shift: int = 0, one: int = 0, other: int = 1) -> View:
    one, other = one % len(x.size), other % len(x.size)
    a, b = x.size[one] - max(-shift, 0), x.size[other] - max(shift, 0)
    length = a if require(a <= b) else b
    length, start = (length, shift) if require(length > 0) else (0, 0)
    offset = x.offset + (start * x.stride[other] if start > 0 else -start * x.stride[one])
    rest = permute(x, [d for d in range(len(x.size)) if d not in (one, other)])
    stride = *rest.stride, x.stride[one] + x.stride[other]
    return as_strided(x, (*rest.size, length), stride, offset)


def unfold(x: View, dim: int, length: int, step: int) -> View:
    if not x.size:
        return as_strided(x, [length], [1])
    check(x.size[dim] >= length)
    size = put(x.size, dim, (x.size[dim] - length) // step + 1)
    return as_strided(
        x, [*size, length], [*put(x.stride, dim, x.stride[dim] * step), x.stride[dim]]
    )


RULES: dict[str, Callable[..., View | list[View]]] = {
    **{rule.__name__: rule for rule in (as_strided, permute, transpose, select, squeeze, unbind)},
    **{rule.__name__: rule for rule in (unsqueeze, split, split_with_sizes, expand, view)},
    **dict.fromkeys(("alias", "detach"), lambda x: x),
    "diagonal": diagonal,
    "unfold": unfold,
    "slice": slice_,
    "t": transpose,
    "_unsafe_view": view,
    "_reshape_alias": as_strided,
    "unsafe_split": split,
    "unsafe_split_with_sizes": split_with_sizes,
}
