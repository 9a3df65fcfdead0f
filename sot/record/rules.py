"""What no driver can replay, and where a changing number may flow. All of it is data."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch.fx import Node

from sot import private_torch
from sot.ir.checks import check
from sot.ir.layers import operations_in
from sot.ir.plan import Plan
from sot.ops import names, operator_name
from sot.private_torch import Operator
from sot.refusals import Refusal
from sot.trees import tensors_in

TRUSTED = "replay_trusted"
"""In a node's `meta`: its target is ours, and does nothing but call torch."""

# Torch-level calls, by name.

# These read values, or skip a check of values, in a way that a recording cannot see.
HIDDEN_READS = names("""
    tolist numpy ctc_loss quantile nanquantile _pack_padded_sequence _pad_packed_sequence
    pack_padded_sequence pad_packed_sequence histogramdd fake_quantize_per_channel_affine
    fused_moving_avg_obs_fake_quant _sobol_engine_draw _sobol_engine_ff_ _sobol_engine_scramble_
    _sobol_engine_initialize_state_ _saturate_weight_to_fp16 choose_qparams_optimized
""")
# These do so when a further tensor follows this many.
READS_EXTRA_TENSORS = {"tensor_split": 1, "tensordot": 2}
# With packed input, the second argument holds the batch sizes.
RECURRENT = names("lstm gru rnn_tanh rnn_relu")
# These depend on where a tensor lies in its storage, which no key records.
STORAGE_READS = names("""
    as_strided as_strided_ as_strided_copy as_strided_scatter slice_scatter select_scatter
    diagonal_scatter pin_memory
""")
# Under an interceptor these expand to other kernels than in eager, so they are recorded whole.
KEPT_WHOLE = names("""
    max_pool1d linalg_svdvals linalg_eigvals linalg_eigvalsh linalg_cond linalg_matrix_norm
    linalg_matrix_rank nuclear_norm norm
""")
# Autocast has no rule for these, but applies to the operators that their kernels call.
AUTOCAST_INSIDE = names("""
    bilinear _trilinear linalg_pinv pinverse _native_multi_head_attention
    _transformer_encoder_layer_fwd
""")
# The key fixes what these return.
METADATA = names("""
    size shape dim ndim ndimension numel nelement len __len__ stride is_contiguous dtype device
    layout element_size itemsize nbytes is_floating_point is_complex is_cuda is_cpu result_type
    is_same_size
""")
# These hand a number to one kernel as it is, whatever its value.
NUMBER_CONSUMERS = names("""
    add sub subtract rsub mul multiply div divide truediv true_divide floordiv floor_divide mod
    remainder fmod pow iadd isub imul itruediv ifloordiv imod ipow radd rmul rtruediv rdiv rpow
    eq ne lt le gt ge addcmul addcdiv lerp clamp clip clamp_min clamp_max where masked_fill fill
    full full_like new_full scalar_tensor leaky_relu
""")
# No derivative of these depends on a number that they add.
SHIFTS = names("add sub subtract rsub iadd isub radd")
PRODUCTS = names("mul multiply imul rmul")
QUOTIENTS = names("div divide truediv true_divide itruediv")
# A tensor can stand for a number in these. Others would round it sooner than eager does.
WIDE_FLOATS = (torch.float32, torch.float64)
_PURE_MODULES = names("_operator operator math builtins")
_PURE_FUNCTIONS: frozenset[Callable[..., Any]] = frozenset(
    {check, torch.Size, torch.broadcast_shapes, torch.promote_types, torch.device}
)

# ATen operators, by name.

# The commonest views, which a recording need not examine.
VIEWS = names("""
    t transpose permute expand select slice squeeze unsqueeze detach alias unbind split
    split_with_sizes view _unsafe_view
""")
UNTAGGED_DYNAMIC_SHAPES = names("_pack_padded_sequence _ctc_loss _histogramdd_bin_edges")
CHANGES_STORAGE = names("resize_ resize_as_ set_ _resize_output_")
# A recurrent network makes a new tensor into a window on its flat weights with these.
POINTS_AT_STORAGE = names("set_.source_Storage set_.source_Storage_storage_offset")
# These return a list of tensors that lie side by side in one new storage.
RETURN_PARTS = names("_cudnn_rnn_backward")
SHAPE_QUERIES = names("is_same_size _fused_sdp_choice")
# Beside their tensors, these return ints that only repeat the sizes of their inputs.
RETURN_SIZES = names("""
    _scaled_dot_product_flash_attention _scaled_dot_product_cudnn_attention
    _scaled_dot_product_fused_attention_overrideable
""")
INDEXING = names("index _unsafe_index")
# These return a workspace for their backward only in grad mode.
READ_GRAD_MODE = names("mkldnn_rnn_layer")
_RUNNING_STATISTICS = ("running_mean", "running_var")
UNDECLARED_WRITES = dict.fromkeys(
    names("native_batch_norm cudnn_batch_norm miopen_batch_norm batch_norm_update_stats"),
    _RUNNING_STATISTICS,
) | {"_cudnn_rnn_backward": ("reserve",)}


def call_name(node: Node) -> str:
    target = node.target
    if isinstance(target, str):
        return target
    if target is getattr:
        return str(node.args[1])
    return str(getattr(target, "__name__", target)).partition(".")[0]


def launches(plan: Plan) -> int:
    """An estimate of the device kernels behind a plan's calls."""
    return sum(operations_in(operator_name(kernel.op)) for kernel in plan.kernels)


def consumes_numbers(node: Node) -> bool:
    return call_name(node).removeprefix("_foreach_").strip("_") in NUMBER_CONSUMERS


def is_pure(node: Node) -> bool:
    """Whether a call that involves no tensor is plain arithmetic."""
    if node.op == "call_method" or node.target in _PURE_FUNCTIONS:
        return True
    owner = getattr(node.target, "__objclass__", node.target)
    return getattr(owner, "__module__", None) in _PURE_MODULES


def _is_torchs_own(node: Node) -> bool:
    target = node.target
    if isinstance(target, Operator):
        return target.namespace == "aten"
    if isinstance(target, private_torch.OperatorPacket):
        return private_torch.packet_name(target).startswith("aten::")
    module = getattr(getattr(target, "__objclass__", target), "__module__", None) or ""
    return module.partition(".")[0] == "torch" and not module.startswith(
        ("torch.ops", "torch.distributed", "torch.cuda", "torch._library")
    )


def call_objection(node: Node, tensors: list[torch.Tensor]) -> Refusal | None:
    """Judge a node before it runs."""
    name = call_name(node)
    if not (is_pure(node) or _is_torchs_own(node) or TRUSTED in node.meta):
        return Refusal("unknown-operator", f"{name} is not one of torch's own operators")
    packed = name in RECURRENT and len(tensors) > 1 and not tensors[1].is_floating_point()
    if name in HIDDEN_READS or packed or len(tensors) > READS_EXTRA_TENSORS.get(name, len(tensors)):
        return Refusal("host-read", f"{name} reads a tensor's values on the host")
    if name in STORAGE_READS:
        return Refusal("storage", f"{name} depends on where a tensor lies in memory")
    if name in AUTOCAST_INSIDE and any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
        return Refusal("autocast", f"autocast acts inside {name}, where a recording cannot see")
    # Expanding composites would make autograd track what it ignores in eager.
    if _is_tracked([t for t in tensors if t.is_inference() or torch.is_inference_mode_enabled()]):
        return Refusal("gradient", f"{name} mixes inference with a tensor that requires grad")
    return None


def dispatch_for(
    node: Node, args: Sequence[Any], kwargs: dict[str, Any]
) -> AbstractContextManager[None]:
    """What makes an interceptor see the kernels that eager runs for this call."""
    tensors = tensors_in([args, list(kwargs.values())])
    if call_name(node) in KEPT_WHOLE and not _is_tracked(tensors):
        return private_torch.composites_whole()
    if torch.is_inference_mode_enabled() or any(tensor.is_inference() for tensor in tensors):
        return private_torch.composites_expanded()
    return nullcontext()


def _is_tracked(tensors: list[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def kernel_objection(op: Operator, arguments: dict[str, Any]) -> Refusal | None:
    """Judge an ATen call, given its real arguments."""
    if operator_name(op) in INDEXING:
        masks = (torch.bool, torch.uint8)
        if all(index is None or index.dtype not in masks for index in arguments["indices"]):
            return None
        return Refusal("dynamic-shape", "indexing with a mask gives a shape that depends on values")
    return _operator_objection(op)


@cache
def _operator_objection(op: Operator) -> Refusal | None:
    name = operator_name(op)
    if op.namespace != "aten":
        return Refusal("unknown-operator", f"{op} is not one of torch's own operators")
    if torch.Tag.data_dependent_output in op.tags:
        return Refusal("host-read", f"{op} reads a tensor's values on the host")
    if torch.Tag.dynamic_output_shape in op.tags or name in UNTAGGED_DYNAMIC_SHAPES:
        return Refusal("dynamic-shape", f"the shape of {op} depends on values")
    if name in CHANGES_STORAGE:
        return Refusal("storage", f"{op} changes a tensor's storage")
    return None


def written_arguments(op: Operator, arguments: dict[str, Any]) -> tuple[str, ...]:
    declared, undeclared = _writes(op)
    return declared + undeclared if arguments.get("training", True) else declared


@cache
def _writes(op: Operator) -> tuple[tuple[str, ...], tuple[str, ...]]:
    declared = tuple(argument.name for argument in private_torch.arguments(op) if argument.written)
    return declared, UNDECLARED_WRITES.get(operator_name(op), ())


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether storage, sizes and strides say everything about a tensor's values."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not private_torch.is_wrapper(tensor)
    )
