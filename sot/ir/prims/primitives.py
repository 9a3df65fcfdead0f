"""The primitive set, and the composite operators that decompose into it.

An operator that is in neither table stays whole, as matrix products, convolutions and attention do.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from sot.private_torch import Operator, decomposition_of

aten = torch.ops.aten


def _operators(text: str) -> frozenset[Operator]:
    names = [name.partition(".") for name in text.split()]
    return frozenset(getattr(getattr(aten, op), overload or "default") for op, _, overload in names)


PRIMITIVES = _operators("""
    add.Tensor sub.Tensor mul.Tensor div.Tensor neg reciprocal abs sign maximum minimum
    pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar sqrt rsqrt exp log sin cos tanh sigmoid erf

    eq.Tensor ne.Tensor lt.Tensor le.Tensor gt.Tensor ge.Tensor
    eq.Scalar ne.Scalar lt.Scalar le.Scalar gt.Scalar ge.Scalar
    bitwise_and.Tensor bitwise_or.Tensor bitwise_not where.self

    sum.dim_IntList mean.dim amax max max.dim

    view _unsafe_view permute expand squeeze.dims unsqueeze slice.Tensor select.int
    split_with_sizes cat clone _to_copy alias detach

    gather scatter_add index_select index_add index.Tensor index_put slice_scatter select_scatter

    full full_like scalar_tensor arange
""")

# A decomposition is listed only if it keeps the operator's errors and its special values.
# These keep its gradient too.
_DIFFERENTIABLE = _operators("""
    _softmax _log_softmax native_layer_norm _fused_rms_norm relu leaky_relu gelu silu glu
    _prelu_kernel mse_loss rsub.Scalar rsub.Tensor addcmul addcdiv masked_fill.Scalar tril triu
    sum t transpose.int squeeze squeeze.dim stack split.Tensor repeat pixel_shuffle
    zeros ones zeros_like ones_like new_zeros new_ones new_full
""")
# Differentiating through these would give NaN where torch does not, or another slope at a kink.
_FORWARD_ONLY = _operators("""
    _safe_softmax logsumexp smooth_l1_loss
    select_backward slice_backward threshold_backward native_dropout_backward
""")


def _variance_and_mean(
    x: torch.Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> Any:
    dims = dim or range(x.ndim)
    count = math.prod(x.shape[d] for d in dims) if x.ndim else 0
    freedom = count - (1 if correction is None else correction)
    if x.dtype not in (torch.float32, torch.float64) or freedom <= 0 or not x.numel():
        return NotImplemented
    mean = x.mean(list(dims), keepdim=True)
    # A second pass makes the mean of equal values exact, as that of torch's kernel is.
    mean = mean + (x - mean).detach().mean(list(dims), keepdim=True)
    deviation = x - mean
    variance = (deviation * deviation).sum(list(dims), keepdim=keepdim) / freedom
    return variance, mean if keepdim else aten._unsafe_view(mean, variance.shape)


def _variance(*args: Any, **kwargs: Any) -> Any:
    both = _variance_and_mean(*args, **kwargs)
    return both if both is NotImplemented else both[0]


def _deviation(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """The CPU's kernel works in doubles, so a result can be finite although its square is not."""
    wide = x.double() if x.is_cpu else x
    return aten.var.correction(wide, *args, **kwargs).sqrt().to(x.dtype)


# For these, torch's table leads to operators that exist only for its own compiler.
_OWN: dict[Operator, Callable[..., Any]] = {
    aten.add.Scalar: lambda x, y, alpha=1: torch.add(x, y, alpha=alpha),
    aten.sub.Scalar: lambda x, y, alpha=1: torch.sub(x, y, alpha=alpha),
    aten.mul.Scalar: torch.mul,
    aten.div.Scalar: torch.div,
    aten.mean.default: lambda x, dtype=None: x.mean(list(range(x.ndim)), dtype=dtype),
    aten.var_mean.correction: _variance_and_mean,
    aten.var.correction: _variance,
}


def decomposition(op: Any, differentiated: bool) -> Callable[..., Any] | None:
    """The function that expresses an operator in simpler ones. It may return NotImplemented."""
    if op in _DIFFERENTIABLE or (op in _FORWARD_ONLY and not differentiated):
        return decomposition_of(op)
    return _deviation if op is aten.std.correction and not differentiated else _OWN.get(op)
