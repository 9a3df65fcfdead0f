"""What a dry run calls in place of a function that would read its sizes as plain integers.

A twin must call the same kernels, which the real tape verifies, and check what the original would.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sot.ir.checks import check as check_node
from sot.ir.expressions import Expr, apply, kind_of
from sot.ir.sizes import pinned, require
from sot.ir.views import check
from sot.record.general.symbols import compute, from_torch, map_symbols, to_torch

_aten = torch.ops.aten


def _arithmetic(op: str) -> Callable[[Any, Any], Any]:
    return lambda a, b: compute(op, a, b)


def _expect(value: Any, expected: Any) -> None:
    check(kind_of(value) is kind_of(expected))
    check(value == expected)


_ON_NUMBERS: dict[Any, Callable[..., Any]] = {
    **{
        getattr(operator, prefix + op): _arithmetic(op)
        for op in "add sub mul truediv floordiv mod pow".split()
        for prefix in ("", "i")
    },
    **{getattr(operator, op): getattr(operator, op) for op in "eq ne lt le gt ge neg".split()},
    **{getattr(math, op): lambda a, op=op: apply(op, a) for op in "sqrt floor ceil trunc".split()},
    **dict.fromkeys((int, operator.index), lambda a: apply("trunc", a)),
    **dict.fromkeys((bool, operator.truth), lambda a: a != 0),
    operator.not_: lambda a: a == 0,
    float: lambda a: apply("float", a),
    abs: lambda a: -a if require(a < 0) else a,
    check_node: _expect,
}
_CARRY_SYMBOLS = (
    *(operator.getitem, operator.add, operator.iadd, operator.eq, operator.ne, operator.contains),
    *(len, min, max, sum, tuple, list, torch.Size, math.prod, check_node),
)
"""These give for symbols, and for sequences of them, what they give for numbers."""


def on_numbers(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A call that involves no tensor."""
    plain = from_torch(list(args))
    if target in _ON_NUMBERS and not kwargs and {*map(kind_of, plain)} <= {int, float}:
        if Expr in map(type, plain):
            return to_torch(_ON_NUMBERS[target](*plain))
    if target == "numel":
        return math.prod(args[0])
    if target not in _CARRY_SYMBOLS:
        args = map_symbols(pinned, list(args))
        kwargs = {name: map_symbols(pinned, value) for name, value in kwargs.items()}
    if isinstance(target, str):
        return getattr(args[0], target)(*args[1:], **kwargs)
    return target(*args, **kwargs)


def _gates(x: Tensor, weight: Tensor, bias: Tensor | None, count: int, h: Tensor) -> Tensor:
    check(from_torch(x.shape[0] == h.shape[0]))
    check(from_torch(weight.shape[0] == count * h.shape[1]))
    return functional.linear(x, weight, bias)


def gru_cell(
    x: Tensor, h: Tensor, w_x: Tensor, w_h: Tensor, b_x: Any = None, b_h: Any = None
) -> Any:
    if not x.is_cpu:
        return torch.gru_cell(x, h, w_x, w_h, b_x, b_h)
    given = _gates(x, w_x, b_x, 3, h).unsafe_split(h.shape[1], 1)
    own = _gates(h, w_h, b_h, 3, h).unsafe_split(h.shape[1], 1)
    reset, update = own[0].add_(given[0]).sigmoid_(), own[1].add_(given[1]).sigmoid_()
    new = given[2].add(own[2].mul_(reset)).tanh_()
    return (h - new).mul_(update).add_(new)


def lstm_cell(
    x: Tensor, state: Any, w_x: Tensor, w_h: Tensor, b_x: Any = None, b_h: Any = None
) -> Any:
    if not x.is_cpu:
        return torch.lstm_cell(x, state, w_x, w_h, b_x, b_h)
    h, c = state
    gates = _gates(h, w_h, b_h, 4, c).add_(_gates(x, w_x, b_x, 4, h)).unsafe_split(h.shape[1], 1)
    enter, keep, new, leave = (
        gates[0].sigmoid_(),
        gates[1].sigmoid_(),
        gates[2].tanh_(),
        gates[3].sigmoid_(),
    )
    c = (keep * c).add_(enter * new)
    return leave * c.tanh(), c


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    rank = input.ndim - 2
    name = f"upsample_{mode}{rank}d"
    if recompute_scale_factor or antialias or not hasattr(_aten, name):
        settings = mode, align_corners, recompute_scale_factor, antialias
        return functional.interpolate(input, size, scale_factor, *settings)
    given = scale_factor if size is None else size
    each, scales = given if isinstance(given, list | tuple) else [given] * rank, []
    if size is None:
        scales = [float(scale) for scale in each]
        pairs = zip(from_torch([*input.shape[2:]]), scales, strict=True)
        each = [to_torch(apply("trunc", n * scale)) for n, scale in pairs]
    corners = [] if mode == "nearest" else [bool(align_corners)]
    return getattr(_aten, name).default(input, each, *corners, *scales)


TWINS: dict[Any, Callable[..., Any]] = {
    len: lambda x: x.shape[0] if isinstance(x, Tensor) else len(x),
    torch.gru_cell: gru_cell,
    torch.lstm_cell: lstm_cell,
    functional.interpolate: interpolate,
}
