"""The VJP rules of the primitives. Each is made of primitives, so rules compose to any order.

In a formula, `c` is the call. Where a derivative is not unique, the choice is torch's.
"""

import math
from typing import Any

import torch
from torch import Tensor

from sot.ir.prims.registry import Formula
from sot.private_torch import Operator

aten = torch.ops.aten


def _scaled(gradient: Tensor, factor: float) -> Tensor:
    return gradient if factor == 1 else gradient * factor


def _zeros(c: Any, like: Tensor) -> Tensor:
    """Reads only the shape of `like`, so a backward graph need not keep its values."""
    zeros: Tensor = c.grad.new_zeros(like.shape)
    return zeros


def _same(c: Any) -> Any:
    return c.grad


def _reshaped(c: Any) -> Any:
    return c.grad.reshape(c.self.shape)


def _power_by_base(c: Any) -> Any:
    if not isinstance(c.exponent, Tensor) and c.exponent == 0:
        return _zeros(c, c.self)
    slope = c.grad * (c.exponent * c.self.pow(c.exponent - 1))
    return torch.where(c.exponent == 0, 0.0, slope) if isinstance(c.exponent, Tensor) else slope


def _power_by_exponent(c: Any) -> Any:
    base = c.self if isinstance(c.self, Tensor) else c.grad.new_full((), c.self)
    slope = c.result * base.to(c.result.dtype).log()
    return c.grad * torch.where((base == 0) & (c.exponent >= 0), 0.0, slope)


def _extremum(c: Any, loses: Tensor) -> Tensor:
    """The winner takes the gradient, and a tie halves it."""
    return torch.where(loses, 0.0, torch.where(c.self == c.other, c.grad / 2, c.grad))


def _reduced_dims(c: Any) -> list[int]:
    rank = c.self.ndim
    dims = [c.dim] if isinstance(c.dim, int) else c.dim or range(rank)
    return sorted(dim % rank for dim in dims) if rank else []


def _unreduced(c: Any, reduced: Tensor) -> Tensor:
    """Put back, with size 1, the dimensions that a reduction dropped."""
    for dim in [] if c.keepdim else _reduced_dims(c):
        reduced = reduced.unsqueeze(dim)
    return reduced


def _mean(c: Any) -> Tensor:
    count = math.prod(c.self.shape[dim] for dim in _reduced_dims(c))
    return _unreduced(c, c.grad).expand(c.self.shape) / count


def _amax(c: Any) -> Any:
    winners = c.self == _unreduced(c, c.result)
    return _unreduced(c, c.grad) / winners.sum(_reduced_dims(c), keepdim=True) * winners


def _max(c: Any) -> Tensor:
    winners = (c.self == c.result) | (c.self != c.self)  # NaN beats every number
    return torch.where(winners, c.grad / winners.sum(), 0.0)


def _max_along(c: Any) -> Tensor:
    positions = _unreduced(c, c.results[1])
    return _zeros(c, c.self).scatter_add(c.dim, positions, _unreduced(c, c.grad))


def _by_right_matrix(c: Any, left: Tensor, right: Tensor) -> Any:
    """For a transposed weight, the product is laid out so that it can become `.grad` as it is."""
    if right.stride() == (1, right.shape[0]):
        return c.grad.t().mm(left).t()
    return left.t().mm(c.grad)


def _permute(c: Any) -> Any:
    return c.grad.permute(sorted(range(len(c.dims)), key=lambda at: c.dims[at] % len(c.dims)))


def _cat(c: Any, index: int) -> Any:
    # `cat` ignores an empty vector, whatever the rank of the others.
    lengths = [0 if part.shape == (0,) else part.shape[c.dim] for part in c.tensors]
    if c.tensors[index].shape == (0,):
        return _zeros(c, c.tensors[index])
    return c.grad.narrow(c.dim, sum(lengths[:index]), lengths[index])


def _split(c: Any) -> Tensor:
    given = next(grad for grad in c.grads if grad is not None)
    parts = zip(c.grads, c.results, strict=True)
    return torch.cat([given.new_zeros(y.shape) if g is None else g for g, y in parts], c.dim)


def _window(c: Any) -> tuple[Any, ...]:
    return c.dim, c.start, c.end, c.step


def _index_put_by_self(c: Any) -> Any:
    return c.grad if c.accumulate else aten.index_put(c.grad, c.indices, _zeros(c, c.values))


FORMULAS: dict[Operator, dict[str, Formula]] = {
    # Elementwise
    aten.add.Tensor: dict(self=_same, other=lambda c: _scaled(c.grad, c.alpha)),
    aten.sub.Tensor: dict(self=_same, other=lambda c: _scaled(-c.grad, c.alpha)),
    aten.mul.Tensor: dict(self=lambda c: c.grad * c.other, other=lambda c: c.grad * c.self),
    aten.div.Tensor: dict(
        self=lambda c: c.grad / c.other,
        other=lambda c: -c.grad * (c.self / c.other / c.other),
    ),
    aten.neg.default: dict(self=lambda c: -c.grad),
    aten.reciprocal.default: dict(self=lambda c: -c.grad * (c.result * c.result)),
    aten.abs.default: dict(self=lambda c: c.grad * c.self.sign()),
    aten.sign.default: dict(self=lambda c: _zeros(c, c.self)),
    aten.maximum.default: dict(
        self=lambda c: _extremum(c, c.self < c.other),
        other=lambda c: _extremum(c, c.self > c.other),
    ),
    aten.minimum.default: dict(
        self=lambda c: _extremum(c, c.self > c.other),
        other=lambda c: _extremum(c, c.self < c.other),
    ),
    aten.pow.Tensor_Tensor: dict(self=_power_by_base, exponent=_power_by_exponent),
    aten.pow.Tensor_Scalar: dict(self=_power_by_base),
    aten.pow.Scalar: dict(exponent=_power_by_exponent),
    aten.sqrt.default: dict(self=lambda c: c.grad / (c.result * 2)),
    aten.rsqrt.default: dict(self=lambda c: c.grad * -0.5 * c.result.pow(3)),
    aten.exp.default: dict(self=lambda c: c.grad * c.result),
    aten.log.default: dict(self=lambda c: c.grad / c.self),
    aten.sin.default: dict(self=lambda c: c.grad * c.self.cos()),
    aten.cos.default: dict(self=lambda c: c.grad * -c.self.sin()),
    aten.tanh.default: dict(self=lambda c: c.grad * (1 - c.result * c.result)),
    aten.sigmoid.default: dict(self=lambda c: c.grad * (1 - c.result) * c.result),
    aten.erf.default: dict(self=lambda c: c.grad * (-c.self.pow(2)).exp() * (2 / math.pi**0.5)),
    aten.where.self: dict(
        self=lambda c: torch.where(c.condition, c.grad, 0.0),
        other=lambda c: torch.where(c.condition, 0.0, c.grad),
    ),
    # Reductions
    aten.sum.dim_IntList: dict(self=lambda c: _unreduced(c, c.grad).expand(c.self.shape)),
    aten.mean.dim: dict(self=_mean),
    aten.amax.default: dict(self=_amax),
    aten.max.default: dict(self=_max),
    aten.max.dim: dict(self=_max_along),
    # Matrix products
    aten.mm.default: dict(
        self=lambda c: c.grad.mm(c.mat2.t()),
        mat2=lambda c: _by_right_matrix(c, c.self, c.mat2),
    ),
    aten.addmm.default: dict(
        self=lambda c: _scaled(c.grad, c.beta),
        mat1=lambda c: _scaled(c.grad.mm(c.mat2.t()), c.alpha),
        mat2=lambda c: _scaled(_by_right_matrix(c, c.mat1, c.mat2), c.alpha),
    ),
    aten.bmm.default: dict(
        self=lambda c: c.grad.bmm(c.mat2.mT),
        mat2=lambda c: c.self.mT.bmm(c.grad),
    ),
    # Shapes
    aten.view.default: dict(self=_reshaped),
    aten._unsafe_view.default: dict(self=_reshaped),
    aten.squeeze.dims: dict(self=_reshaped),
    aten.unsqueeze.default: dict(self=_reshaped),
    aten.permute.default: dict(self=_permute),
    aten.expand.default: dict(self=_same),
    aten.clone.default: dict(self=_same),
    aten.alias.default: dict(self=_same),
    aten._to_copy.default: dict(self=_same),
    aten.slice.Tensor: dict(self=lambda c: _zeros(c, c.self).slice_scatter(c.grad, *_window(c))),
    aten.select.int: dict(self=lambda c: _zeros(c, c.self).select_scatter(c.grad, c.dim, c.index)),
    aten.split_with_sizes.default: dict(self=_split),
    aten.cat.default: dict(tensors=_cat),
    # Indexing
    aten.gather.default: dict(self=lambda c: _zeros(c, c.self).scatter_add(c.dim, c.index, c.grad)),
    aten.scatter_add.default: dict(self=_same, src=lambda c: c.grad.gather(c.dim, c.index)),
    aten.index_select.default: dict(
        self=lambda c: _zeros(c, c.self).index_add(c.dim, c.index, c.grad)
    ),
    aten.index_add.default: dict(
        self=_same, source=lambda c: _scaled(c.grad.index_select(c.dim, c.index), c.alpha)
    ),
    aten.index.Tensor: dict(
        self=lambda c: aten.index_put(_zeros(c, c.self), c.indices, c.grad, True)
    ),
    aten.index_put.default: dict(
        self=_index_put_by_self, values=lambda c: aten.index.Tensor(c.grad, c.indices)
    ),
    aten.slice_scatter.default: dict(
        self=lambda c: c.grad.slice_scatter(_zeros(c, c.src), *_window(c)),
        src=lambda c: aten.slice(c.grad, *_window(c)),
    ),
    aten.select_scatter.default: dict(
        self=lambda c: c.grad.select_scatter(_zeros(c, c.src), c.dim, c.index),
        src=lambda c: c.grad.select(c.dim, c.index),
    ),
}
