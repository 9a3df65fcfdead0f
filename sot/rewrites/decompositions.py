"""The operators that decompose into primitives.

One that is not here stays whole, as matrix products, convolutions and attention do.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from sot.ops import operators
from sot.private_torch import Operator, decomposition_of

aten = torch.ops.aten


# One of torch's decompositions is listed only if it keeps the operator's errors and special values.
FROM_TORCH = operators("""
    _softmax _log_softmax native_layer_norm _fused_rms_norm relu leaky_relu gelu silu glu
    _prelu_kernel mse_loss rsub.Scalar rsub.Tensor addcmul addcdiv masked_fill.Scalar tril triu
    sum t transpose.int squeeze squeeze.dim stack split.Tensor repeat pixel_shuffle
    zeros ones zeros_like ones_like new_zeros new_ones new_full _safe_softmax logsumexp
    smooth_l1_loss

    select_backward slice_backward threshold_backward native_dropout_backward tanh_backward
    sigmoid_backward gelu_backward silu_backward leaky_relu_backward glu_backward mse_loss_backward
    _prelu_kernel_backward _softmax_backward_data _log_softmax_backward_data
    native_layer_norm_backward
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
    mean = mean + (x - mean).mean(list(dims), keepdim=True)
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
    aten.std.correction: _deviation,
}


def decomposition(op: Operator) -> Callable[..., Any] | None:
    """The function that expresses an operator in simpler ones. It may return NotImplemented."""
    return decomposition_of(op) if op in FROM_TORCH else _OWN.get(op)
