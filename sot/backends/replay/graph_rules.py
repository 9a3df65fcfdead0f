"""The ATen operators that a device graph may hold. What is not listed here runs eagerly."""

from functools import cache

import torch

from sot.backends.replay.driver import Refusal
from sot.backends.replay.rules import names, operator_name
from sot.ir.plan import Kernel, Plan, View, leaves

# Besides pointwise operators. An in-place or foreach form counts as its plain one.
CAPTURABLE = names("""
    mm bmm addmm baddbmm addbmm mv addmv dot vdot addr _addmm_activation _trilinear
    convolution _convolution cudnn_convolution im2col col2im
    _scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_cudnn_attention _scaled_dot_product_flash_attention_for_cpu
    _thnn_fused_lstm_cell _thnn_fused_gru_cell _cudnn_rnn mkldnn_rnn_layer
    native_layer_norm native_group_norm native_batch_norm cudnn_batch_norm _fused_rms_norm
    _native_batch_norm_legit _native_batch_norm_legit_no_training _weight_norm_interface
    _softmax _log_softmax _safe_softmax gelu glu elu celu silu mish relu leaky_relu hardtanh
    hardswish hardsigmoid hardshrink softshrink softplus threshold log_sigmoid_forward _prelu_kernel
    max_pool1d max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d
    _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_bicubic2d upsample_trilinear3d grid_sampler_2d pixel_shuffle pixel_unshuffle
    constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
    sum nansum mean prod amax amin aminmax max min argmax argmin any all var std var_mean std_mean
    logsumexp norm linalg_vector_norm cumsum cumprod cummax cummin logcumsumexp sort topk
    nll_loss_forward nll_loss2d_forward mse_loss smooth_l1_loss huber_loss binary_cross_entropy
    binary_cross_entropy_with_logits
    embedding index _unsafe_index index_select gather scatter scatter_add scatter_reduce index_add
    index_copy index_put masked_fill where bucketize searchsorted
    clone copy _to_copy cat stack repeat flip roll tril triu diag_embed floor_divide rsub
    empty empty_like empty_strided new_empty new_empty_strided zeros zeros_like new_zeros zero
    ones ones_like new_ones full full_like new_full fill scalar_tensor arange linspace eye
    rand rand_like randn randn_like randint randint_like uniform normal bernoulli exponential
    native_dropout _assert_async
    _fused_sgd _fused_adam _fused_adamw _amp_foreach_non_finite_check_and_unscale _amp_update_scale
""") | names("""
    convolution_backward _cudnn_rnn_backward mkldnn_rnn_layer_backward
    _thnn_fused_lstm_cell_backward_impl _thnn_fused_gru_cell_backward
    _scaled_dot_product_flash_attention_backward _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_flash_attention_for_cpu_backward
    native_layer_norm_backward native_group_norm_backward native_batch_norm_backward
    cudnn_batch_norm_backward _fused_rms_norm_backward _weight_norm_interface_backward
    _softmax_backward_data _log_softmax_backward_data gelu_backward glu_backward elu_backward
    silu_backward mish_backward leaky_relu_backward hardtanh_backward hardswish_backward
    hardsigmoid_backward hardshrink_backward softshrink_backward softplus_backward
    threshold_backward log_sigmoid_backward _prelu_kernel_backward native_dropout_backward
    max_pool2d_with_indices_backward max_pool3d_with_indices_backward avg_pool2d_backward
    avg_pool3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward
    adaptive_max_pool2d_backward adaptive_max_pool3d_backward upsample_nearest1d_backward
    upsample_nearest2d_backward upsample_nearest3d_backward upsample_linear1d_backward
    upsample_bilinear2d_backward upsample_bicubic2d_backward upsample_trilinear3d_backward
    grid_sampler_2d_backward reflection_pad1d_backward reflection_pad2d_backward
    replication_pad1d_backward replication_pad2d_backward
    nll_loss_backward nll_loss2d_backward mse_loss_backward smooth_l1_loss_backward
    huber_loss_backward binary_cross_entropy_backward embedding_dense_backward
    select_backward slice_backward diagonal_backward unfold_backward
""")
# Overloads of those that check a tensor's values on the host.
CHECKING_OVERLOADS = names("""
    normal.Tensor_Tensor normal.float_Tensor normal.Tensor_Tensor_out normal.float_Tensor_out
    masked_fill.Tensor masked_fill_.Tensor linspace.Tensor_Tensor linspace.Tensor_Scalar
    linspace.Scalar_Tensor randint_like.Tensor
""")


def objection(kernel: Kernel, plan: Plan) -> Refusal | None:
    op, arguments = kernel.op, kernel.arguments
    name = operator_name(op).removeprefix("_foreach_").removesuffix("_")
    if op.__name__ in CHECKING_OVERLOADS:
        return Refusal("host-read", f"{op} reads a tensor's values on the host")
    if name == "index_put" and _has_mask(arguments["indices"], plan):
        return Refusal("host-read", "writing through a mask counts its elements on the host")
    if name == "_cudnn_rnn" and arguments["dropout"] and arguments["train"]:
        return Refusal("uncapturable", "cuDNN keeps its own random state for dropout")
    if name == "_scaled_dot_product_efficient_attention" and arguments["compute_log_sumexp"]:
        # Its backward takes the seed from the host outside a capture, and from the device inside.
        return Refusal("uncapturable", "efficient attention saves a seed on the host for training")
    if name == "topk" and torch.version.hip:
        return Refusal("uncapturable", "topk cannot be captured on ROCm")
    banned = torch.Tag.cudagraph_unsafe in op.tags
    if banned or not (name in CAPTURABLE or _is_pointwise(name) or torch.Tag.pointwise in op.tags):
        return Refusal("uncapturable", f"{op} is not known to be safe in a CUDA graph")
    return None


@cache
def _is_pointwise(name: str) -> bool:
    """In-place and foreach forms do not all carry the tag."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return bool(overloads) and any(torch.Tag.pointwise in op.tags for op in overloads)


def _has_mask(indices: list[View | None], plan: Plan) -> bool:
    views = [view for view in leaves(indices) if view is not None]
    return any(plan.buffers[view.buffer].dtype in (torch.bool, torch.uint8) for view in views)
