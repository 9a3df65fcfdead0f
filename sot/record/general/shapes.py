"""The sizes of kernels' results. Their dtypes and the order of their strides come from the tape.

A rule gets a call's arguments by the schema's names, and gives a shape for each result, or None for
one that no size changes. Where a loop may replace the kernel, or a pass may drop it, the rule also
checks all that the kernel would. Any other kernel still raises its own errors.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace as Call
from typing import Any

import torch

from sot import private_torch
from sot.ir import views
from sot.ir.expressions import apply, kind_of
from sot.ir.plan import View
from sot.ir.sizes import Size, pinned, product, require
from sot.ir.views import check, put
from sot.ops import names
from sot.ops.kernels import facts_of
from sot.private_torch import Operator
from sot.trees import leaves

Shape = Sequence[Size]
Rule = Callable[[Any], Sequence[Shape | None]]
_MAX_OF_BAG = 2


def same(first: Shape, *others: Shape) -> Shape:
    for other in others:
        for a, b in zip(first, other, strict=True):
            check(a == b)
    return first


def broadcast(*shapes: Shape) -> Shape:
    found: list[Size] = []
    for shape in shapes:
        found[:0] = [1] * (len(shape) - len(found))
        for dim, size in enumerate(shape, len(found) - len(shape)):
            if require(found[dim] == 1):
                found[dim] = size
            elif require(size != 1):
                check(size == found[dim])
    return found


def pointwise(a: Any) -> list[Shape]:
    operands = [x for name, x in vars(a).items() if type(x) is View and name != "out"]
    return [broadcast(*[x.size for x in operands])] * 3


def _within(shape: Shape, operand: Any) -> Shape:
    """The operand, if it is a tensor, must broadcast to this shape."""
    return same(shape, broadcast(shape, operand.size)) if type(operand) is View else shape


def _like(*arguments: str) -> Rule:
    """Each result has the shape of one argument, which is a tensor or a list of sizes."""

    def rule(a: Any) -> list[Shape]:
        given = [getattr(a, name) for name in arguments]
        return [x.size if type(x) is View else x for x in given]

    return rule


def _made(a: Any) -> list[Shape]:
    for size in a.size:
        check(size >= 0)
    return [a.size]


def _dims(x: View, dim: Any) -> set[int]:
    every = range(len(x.size))
    return {every[d] for d in ([dim] if isinstance(dim, int) else dim or every) if every}


def _reduced(x: View, dim: Any, keeps: bool) -> Shape:
    gone = _dims(x, dim)
    return [1 if d in gone else n for d, n in enumerate(x.size) if keeps or d not in gone]


def _reduction(a: Any) -> list[Shape]:
    if hasattr(a, "other"):
        return pointwise(a)
    return [_reduced(a.self, getattr(a, "dim", None), getattr(a, "keepdim", False))] * 2


def _product(left: View, right: View, bias: Any = None) -> list[Shape]:
    same([*left.size[:-2], left.size[-1]], right.size[:-1] or right.size)
    return [_within([*left.size[:-1], *right.size[1:][-1:]], bias)]


def _cat(a: Any) -> list[Shape]:
    parts = [x.size for x in a.tensors if len(x.size) != 1 or require(x.size[0] != 0)]
    if not parts:
        return [[0]]
    same(*[put(part, a.dim, 0) for part in parts])
    return [put(parts[0], a.dim, sum(part[a.dim] for part in parts))]


def _stack(a: Any) -> list[Shape]:
    shape = list(same(*[x.size for x in a.tensors]))
    shape.insert(a.dim % (len(shape) + 1), len(a.tensors))
    return [shape]


def _indexed(x: View, indices: Sequence[View | None]) -> Shape:
    dims = [d for d, index in enumerate(indices) if index is not None]
    chosen = broadcast(*[index.size for index in indices if index is not None])
    rest = [n for d, n in enumerate(x.size) if d not in dims]
    at = dims[0] if dims[-1] - dims[0] + 1 == len(dims) else 0
    return [*rest[:at], *chosen, *rest[at:]]


def _fits_index(x: View, index: View, dim: int | None) -> None:
    for d, (have, need) in enumerate(zip(x.size, index.size, strict=True)):
        if dim is None or d != dim % len(x.size):
            check(need <= have)


def _gather(a: Any) -> list[Shape]:
    _fits_index(a.self, a.index, a.dim)
    return [a.index.size]


def _scatter(a: Any) -> list[Shape]:
    _fits_index(a.self, a.index, a.dim)
    if type(getattr(a, "src", None)) is View:
        _fits_index(a.src, a.index, None)
    return [a.self.size]


def _index_write(a: Any) -> list[Shape]:
    same(a.source.size, put(a.self.size, a.dim, product(a.index.size)))
    return [a.self.size]


def _embedding_backward(a: Any) -> list[Shape]:
    same(a.indices.size, a.grad_output.size[:-1])
    return [[a.num_weights, a.grad_output.size[-1]]]


def _arange(a: Any) -> list[Shape]:
    start, end, step = getattr(a, "start", 0), a.end, getattr(a, "step", 1)
    if {kind_of(number) for number in (start, end, step)} != {int}:
        if a.dtype is torch.int64:
            raise NotImplementedError  # releases differ in when they round
        check((end - start) * step >= 0)
        return [[apply("ceil", (apply("float", end) - start) / step)]]
    span, step = (end - start, step) if require(step > 0) else (start - end, -step)
    check((span >= 0) & (step > 0))
    return [[(span + step - 1) // step]]


def _view_backward(view: Callable[[Any, View], View]) -> Rule:
    def rule(a: Any) -> list[Shape]:
        whole = View(0, tuple(a.input_sizes), (0,) * len(a.input_sizes), 0)
        same(a.grad_output.size, view(a, whole).size)
        return [a.input_sizes]

    return rule


def _layer_norm(a: Any) -> list[Shape]:
    count = len(a.normalized_shape)
    same(a.normalized_shape, a.input.size[-count:], *[x.size for x in (a.weight, a.bias) if x])
    if hasattr(a, "grad_out"):
        same(a.mean.size, a.rstd.size, [*a.input.size[:-count], *[1] * count])
        return [same(a.input.size, a.grad_out.size), a.normalized_shape, a.normalized_shape]
    return [a.input.size, *[[*a.input.size[:-count], *[1] * count]] * 2]


def _batch_norm(a: Any) -> list[Shape]:
    channels = a.input.size[1:2]
    same(channels, *[x.size for x in (a.weight, a.bias, a.running_mean, a.running_var) if x])
    return [a.input.size, channels, channels]


def _each(values: Any, count: int) -> list[Any]:
    values = [values] if isinstance(values, int) else list(values)
    return values * count if len(values) == 1 else values


def _windows(size: Shape, kernel: Shape, a: Any) -> Shape:
    count = len(kernel)
    settings = a.stride or kernel, a.padding, getattr(a, "dilation", 1)
    found = []
    for n, k, stride, pad, gap in zip(
        size[-count:], kernel, *[_each(x, count) for x in settings], strict=True
    ):
        span = n + 2 * pad - gap * (k - 1) - 1
        length = (span + (stride - 1 if getattr(a, "ceil_mode", False) else 0)) // stride + 1
        if getattr(a, "ceil_mode", False) and require((length - 1) * stride >= n + pad):
            length -= 1
        check(length > 0)
        found.append(length)
    return found


def _pool(count: int) -> Rule:
    return lambda a: (
        [[*a.self.size[:-count], *_windows(a.self.size, _each(a.kernel_size, count), a)]] * 2
    )


def _convolution(a: Any) -> list[Shape]:
    size, (outer, inner, *kernel) = a.input.size, a.weight.size
    if not a.transposed:
        return [[size[0], outer, *_windows(size, kernel, a)]]
    settings = [_each(x, len(kernel)) for x in (a.stride, a.padding, a.dilation, a.output_padding)]
    grown = [
        (n - 1) * stride - 2 * pad + gap * (k - 1) + extra + 1
        for n, k, stride, pad, gap, extra in zip(size[2:], kernel, *settings, strict=True)
    ]
    return [[size[0], inner * a.groups, *grown]]


def _padded(x: View, pad: Shape) -> list[Shape]:
    size = list(x.size)
    for width in pad:
        require(width > 0)  # with nothing to add, the result is a clone, and keeps its strides
    for at in range(len(pad) // 2):
        size[-1 - at] += pad[2 * at] + pad[2 * at + 1]
    return [size]


def _resized(a: Any) -> list[Shape]:
    return [[*a.self.size[: -len(a.output_size)], *a.output_size]] * 2


def _repeat(a: Any) -> list[Shape]:
    size = [*[1] * (len(a.repeats) - len(a.self.size)), *a.self.size]
    for times in a.repeats:
        check(times >= 0)
    return [[n * times for n, times in zip(size, a.repeats, strict=True)]]


def _attention(a: Any) -> list[Shape]:
    query, key, value = a.query.size, a.key.size, a.value.size
    same([query[0], query[3]], [key[0], key[3]])
    same(key, value)
    if require(query[1] != key[1]):
        pinned(query[1]), pinned(key[1])
    _within([*query[:3], key[2]], a.attn_mask)
    return [query, query[:3]]


def _efficient_attention(a: Any) -> list[Shape]:
    query = a.query.size
    sums = (query[2] + 31) // 32 * 32 if a.compute_log_sumexp else 0
    return [put(query, 3, a.value.size[3]), [*query[:2], sums], [], []]


def _flash_attention(a: Any) -> list[Shape | None]:
    if a.return_debug_mask:
        raise NotImplementedError
    return [put(a.query.size, 3, a.value.size[3]), a.query.size[:3], *[None] * 7]


def _cudnn_attention(a: Any) -> list[Shape | None]:
    output, _, *rest = _flash_attention(a)
    return [output, [*a.query.size[:3], 1], *rest]


def _loss(a: Any) -> list[Shape]:
    shape = broadcast(a.self.size, a.target.size)
    return [shape if a.reduction == 0 else []]


def _nll_loss(a: Any) -> list[Shape]:
    return [a.target.size if a.reduction == 0 and len(a.self.size) > 1 else [], []]


def _grouped_product(a: Any) -> list[Shape]:
    left, right = a.self.size, a.mat2.size
    groups = {(2, 2): a.offs and a.offs.size, (3, 3): left[:1]}.get((len(left), len(right)), ())
    return [[*groups, left[-2], right[-1]]]


def _foreach(a: Any) -> list[Shape]:
    lists = [x for x in vars(a).values() if isinstance(x, list) and type(x[0]) is View]
    return [broadcast(*[x.size for x in operands]) for operands in zip(*lists, strict=True)]


def _bags(a: Any) -> list[Shape]:
    output = [a.offsets.size[0] - int(a.include_last_offset), a.weight.size[1]]
    return [output, a.indices.size, output[:1], output if a.mode == _MAX_OF_BAG else output[:1]]


def _fused_gru_backward(a: Any) -> list[Shape]:
    batch, width = a.grad_hy.size
    return [*[[batch, 3 * width]] * 2, [batch, width], *[[3 * width]] * 2]


def _copy_of(view: Callable[..., Any]) -> Rule:
    return lambda a: [x.size for x in leaves(view(*vars(a).values()))]


def _square(a: Any) -> tuple[Shape, Shape, Shape]:
    """The shapes of a factorisation's first operand, of a value for each row, and of its batch."""
    size = next(iter(vars(a).values())).size
    return size, size[:-1], size[:-2]


def _fft(a: Any) -> list[Shape]:
    last = a.self.size[a.dim[-1]]
    halved = last // 2 + 1 if getattr(a, "onesided", False) else last
    return [put(a.self.size, a.dim[-1], getattr(a, "last_dim_size", halved))]


def _diag_embed(a: Any) -> list[Shape]:
    *shape, length = a.self.size
    for dim in sorted(d % (len(shape) + 2) for d in (a.dim1, a.dim2)):
        shape.insert(dim, length + abs(a.offset))
    return [shape]


def _columns(a: Any) -> list[Shape]:
    *batch, channels = a.self.size[:-2]
    return [
        [
            *batch,
            channels * product(a.kernel_size),
            product(_windows(a.self.size, a.kernel_size, a)),
        ]
    ]


_RULES: dict[str, Rule] = {
    """
    _softmax _safe_softmax _log_softmax _to_copy clone empty_like ones_like zeros_like full_like
    rand_like randn_like randint_like zero fill cumsum cumprod logcumsumexp flip roll tril triu
    bernoulli normal uniform exponential cauchy log_normal geometric random poisson index_fill
    index_put _index_put_impl _unsafe_index_put masked_scatter put bucketize searchsorted renorm
    hardswish hardsigmoid hardtanh elu celu softplus mish leaky_relu gelu hardshrink softshrink
    threshold channel_shuffle cholesky cholesky_inverse linalg_matrix_exp _standard_gamma
    rrelu_with_noise
    """: _like("self"),
    "sort cummax cummin log_sigmoid_forward": _like("self", "self"),
    "native_dropout": _like("input", "input"),
    """
    gelu_backward native_dropout_backward hardtanh_backward leaky_relu_backward elu_backward
    softplus_backward hardswish_backward hardsigmoid_backward mish_backward softshrink_backward
    hardshrink_backward _prelu_kernel _prelu_kernel_backward floor_divide rsub complex polar
    masked_fill linalg_cross
    """: pointwise,
    "_softmax_backward_data _log_softmax_backward_data": lambda a: [
        same(a.output.size, a.grad_output.size)
    ],
    "copy": lambda a: [_within(a.self.size, a.src)],
    """
    empty zeros ones full rand randn randint new_empty new_zeros new_ones new_full empty_strided
    new_empty_strided empty_permuted
    """: _made,
    "scalar_tensor dot vdot trace dist _is_all_true _is_any_true": lambda a: [[]],
    "_assert_async _linalg_check_errors _assert_tensor_metadata": lambda a: [],
    "arange": _arange,
    "linspace logspace": lambda a: [[a.steps]],
    "randperm": lambda a: [[a.n]],
    "eye": lambda a: [[a.n, getattr(a, "m", a.n)]],
    """
    sum nansum mean prod amax amin aminmax max min argmax argmin all any var std var_mean std_mean
    logsumexp linalg_vector_norm norm median nanmedian mode kthvalue count_nonzero
    """: _reduction,
    "topk": lambda a: [put(a.self.size, a.dim, a.k)] * 2,
    "multinomial": lambda a: [put(a.self.size, -1, a.num_samples)],
    "histc": lambda a: [[a.bins]],
    "nonzero_static": lambda a: [[a.size, len(a.self.size)]],
    "isin": _like("elements"),
    "mm bmm _int_mm": lambda a: _product(a.self, a.mat2),
    "mv": lambda a: _product(a.self, a.vec),
    "addmm _addmm_activation": lambda a: _product(a.mat1, a.mat2, a.self),
    "addmv": lambda a: _product(a.mat, a.vec, a.self),
    "baddbmm": lambda a: _product(a.batch1, a.batch2, a.self),
    "addbmm": lambda a: [[a.batch1.size[1], a.batch2.size[2]]],
    "addr": lambda a: [[*a.vec1.size, *a.vec2.size]],
    "_grouped_mm": _grouped_product,
    "_cdist_forward _euclidean_dist": lambda a: [
        [*broadcast(a.x1.size[:-2], a.x2.size[:-2]), a.x1.size[-2], a.x2.size[-2]]
    ],
    "linalg_cholesky_ex linalg_inv_ex": lambda a: _square(a)[::2],
    "_linalg_det": lambda a: [_square(a)[at] for at in (2, 0, 1)],
    "_linalg_slogdet": lambda a: [_square(a)[at] for at in (2, 2, 0, 1)],
    "_fft_r2c _fft_c2r _fft_c2c": _fft,
    "cat": _cat,
    "stack": _stack,
    "repeat": _repeat,
    "diag_embed": _diag_embed,
    **{f"{name}_copy": _copy_of(view) for name, view in views.RULES.items()},
    "embedding": lambda a: [[*a.indices.size, *a.weight.size[1:]]],
    "embedding_dense_backward": _embedding_backward,
    "_embedding_bag _embedding_bag_forward_only": _bags,
    "_embedding_bag_backward _embedding_bag_dense_backward": lambda a: [
        [a.num_weights, a.grad.size[1]]
    ],
    "index _unsafe_index": lambda a: [_indexed(a.self, a.indices)],
    "index_select": lambda a: [put(a.self.size, a.dim, product(a.index.size))],
    "take": _like("index"),
    "gather": _gather,
    "scatter scatter_add scatter_reduce": _scatter,
    "index_add index_copy index_reduce": _index_write,
    "slice_backward": _view_backward(lambda a, x: views.slice_(x, a.dim, a.start, a.end, a.step)),
    "select_backward": _view_backward(lambda a, x: views.select(x, a.dim, a.index)),
    "diagonal_backward unfold_backward": _like("input_sizes"),
    "masked_scatter_backward": _like("sizes"),
    "native_layer_norm native_layer_norm_backward": _layer_norm,
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": lambda a: [a.input.size, *[a.input.size[1:2]] * 2],
    "native_group_norm": lambda a: [a.input.size, *[[a.N, a.group]] * 2],
    "native_group_norm_backward": lambda a: [a.input.size, [a.C], [a.C]],
    "convolution": _convolution,
    "convolution_backward": lambda a: [a.input.size, a.weight.size, a.grad_output.size[1:2]],
    "im2col": _columns,
    "max_pool1d": _pool(1),
    "max_pool2d_with_indices avg_pool2d": _pool(2),
    "max_pool3d_with_indices avg_pool3d": _pool(3),
    """
    _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d max_unpool2d
    max_unpool3d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d
    upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d _upsample_bilinear2d_aa
    _upsample_bicubic2d_aa
    """: _resized,
    """
    upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
    upsample_linear1d_backward upsample_bilinear2d_backward upsample_bicubic2d_backward
    upsample_trilinear3d_backward _upsample_nearest_exact1d_backward
    _upsample_nearest_exact2d_backward _upsample_nearest_exact3d_backward
    _upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa_backward
    """: _like("input_size"),
    """
    max_pool2d_with_indices_backward max_pool3d_with_indices_backward avg_pool2d_backward
    avg_pool3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward glu_backward
    adaptive_max_pool2d_backward adaptive_max_pool3d_backward reflection_pad1d_backward
    reflection_pad2d_backward reflection_pad3d_backward replication_pad1d_backward
    replication_pad2d_backward replication_pad3d_backward nll_loss_backward nll_loss2d_backward
    mse_loss_backward smooth_l1_loss_backward huber_loss_backward binary_cross_entropy_backward
    soft_margin_loss_backward log_sigmoid_backward multi_margin_loss_backward
    """: _like("self"),
    "_cdist_backward": lambda a: [[*broadcast(a.x1.size[:-2], a.x2.size[:-2]), *a.x1.size[-2:]]],
    "constant_pad_nd": lambda a: _padded(a.self, a.pad),
    """
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d
    """: lambda a: _padded(a.self, a.padding),
    "glu": lambda a: [put(a.self.size, a.dim, a.self.size[a.dim] // 2)],
    "grid_sampler_2d grid_sampler_3d": lambda a: [[*a.input.size[:2], *a.grid.size[1:-1]]],
    "grid_sampler_2d_backward grid_sampler_3d_backward": _like("input", "grid"),
    """
    mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits
    soft_margin_loss
    """: _loss,
    "nll_loss_forward nll_loss2d_forward multi_margin_loss": _nll_loss,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _like("query", "key", "value"),
    "_scaled_dot_product_efficient_attention": _efficient_attention,
    "_scaled_dot_product_efficient_attention_backward": _like("query", "key", "value", "attn_bias"),
    "_scaled_dot_product_flash_attention": _flash_attention,
    "_scaled_dot_product_cudnn_attention": _cudnn_attention,
    """
    _scaled_dot_product_flash_attention_backward _scaled_dot_product_cudnn_attention_backward
    """: _like("query", "key", "value"),
    "_transformer_encoder_layer_fwd": _like("src"),
    "mkldnn_rnn_layer": lambda a: [put(a.input.size, 2, a.hidden_size), a.hx_.size, a.cx_.size],
    "_thnn_fused_gru_cell": lambda a: [a.hx.size, [a.hx.size[0], 5 * a.hx.size[1]]],
    "_thnn_fused_gru_cell_backward": _fused_gru_backward,
    "_thnn_fused_lstm_cell": _like("cx", "cx", "input_gates"),
    "_thnn_fused_lstm_cell_backward_impl": lambda a: [
        a.workspace.size,
        a.cx.size,
        a.workspace.size[1:],
    ],
}
RULES = {name: rule for text, rule in _RULES.items() for name in names(text)}


def shapes_of(op: Operator, arguments: dict[str, Any]) -> Sequence[Any]:
    """Raises, for an operator with no rule or for a case that its rule does not know."""
    facts, given = facts_of(op), private_torch.defaults(op) | arguments
    call = Call(**{name: given[name] for name in facts.parameters})
    stem = facts.name.removesuffix("_")
    if stem.startswith("_foreach_") and stem not in ("_foreach_norm", "_foreach_max"):
        return _foreach(call)
    return (pointwise if facts.is_pointwise and stem not in RULES else RULES[stem])(call)
