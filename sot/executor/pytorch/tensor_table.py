"""What the executor knows about torch's callables, by name.

An operation that is in no table is assumed to be the worst of its kind: a non-floating tensor
among its arguments may decide the result's sizes, and may make it fail.
"""

import inspect
import re
import types
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from sot import private_torch


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


HOST_READS = _names("""
    item tolist numpy __bool__ __int__ __float__ __complex__ __index__ __array__ is_nonzero equal
    allclose __contains__ __format__ __repr__""")

# These touch state that is not a tensor's values, or call back into Python.
NOT_TRACED = _names("""
    backward grad retain_grad apply_ map_ map2_ set_ share_memory_ record_stream pin_memory
    from_numpy frombuffer from_file from_dlpack asarray as_subclass new storage untyped_storage
    resolve_conj resolve_neg __new__ _make_subclass _make_wrapper_subclass _assert _assert_async
    rename_ refine_names module_load __deepcopy__ __reduce_ex__ __setstate__ __dlpack__ __dir__
    register_hook register_post_accumulate_grad_hook _print _use_count _weak_use_count""")

# Python functions that are worth tracing into, because they are many operations or none.
INLINED = _names("""
    multi_head_attention_forward __iter__ __len__ __hash__ __reversed__ __torch_function__
    assert_int_or_pair broadcast_shapes""")

# The result's sizes depend on values.
DATA_DEPENDENT = _names("""
    nonzero argwhere masked_select unique unique_consecutive _unique _unique2 unique_dim bincount
    histogram histogramdd lstsq linalg_lstsq _pack_padded_sequence _pad_packed_sequence""")

# An integer tensor among the arguments holds sizes.
SIZES_FROM_INTEGERS = _names("""
    tensor_split split split_with_sizes hsplit vsplit dsplit lstm gru rnn_tanh rnn_relu ctc_loss
    _ctc_loss segment_reduce _segment_reduce unravel_index repeat tile reshape view resize expand
    unflatten index _unsafe_index""")

# Every tensor argument is an operand, and no value can make these fail.
OPERANDS_ONLY = _names("""
    add sub mul rsub radd rmul truediv rtruediv rdiv true_divide neg lt le gt ge eq ne and or xor
    rand ror rxor and_ or_ logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor
    lshift rshift maximum minimum fmax fmin clamp clip clamp_min clamp_max lerp addcmul addcdiv
    atan2 hypot copysign logaddexp isclose isin where masked_fill copy fill cat concat concatenate
    stack hstack vstack matmul rmatmul mm bmm mv dot outer addmm baddbmm einsum linear bilinear
    type_as view_as reshape_as expand_as to broadcast_tensors meshgrid layer_norm group_norm
    rms_norm batch_norm instance_norm conv1d conv2d conv3d scaled_dot_product_attention mse_loss
    l1_loss gradients searchsorted bucketize rpow""")

# Every tensor argument is an operand, but a value can make these fail.
INDEXING = _names("""
    embedding embedding_bag gather take take_along_dim index_select index_add index_copy index_fill
    index_put index_reduce scatter scatter_add scatter_reduce masked_scatter put cross_entropy
    cross_entropy_loss nll_loss nll_loss_nd div divide floor_divide floordiv rfloordiv remainder
    fmod mod rmod pow setitem""")

# Of those two kinds, these also take numbers, and so a tensor in place of one.
TAKES_A_DIM = re.compile("^(cat|concat|concatenate|stack|gather|scatter.*|index_(?!put).*)$")
TAKES_SIZES = re.compile("^conv|layer_norm|rms_norm|along_dim")

# These check floating values on the host, on every device.
VALUE_CHECKED = re.compile(
    "linalg(?!_(vector_|matrix_)?norm)|cholesky|inverse|solve|svd|eig|^lu|multinomial|bernoulli|normal$|poisson|binomial"
    "|binary_cross_entropy$|gaussian_nll|quantile|hist|^cov$|ctc_loss|lowrank|one_hot|bincount"
    "|matrix_power|nuclear_norm|istft|lobpcg"
)

# These refuse a number that is out of their own range.
CHECKS_NUMBERS = _names("isclose group_norm batch_norm instance_norm")
# These refuse a number that their tensor's dtype cannot hold.
CONVERTS_NUMBERS = _names("fill masked_fill where clamp clip clamp_min clamp_max")
NARROW_DTYPES = frozenset({torch.float16, torch.uint8, torch.int8, torch.int16, torch.int32})

RANDOM = re.compile(
    "rand|dropout|bernoulli|normal$|uniform|multinomial|poisson|exponential|geometric|cauchy|gamma"
    "|dirichlet|binomial|rrelu|gumbel|fractional|attention|lstm|gru|rnn|lowrank|lobpcg"
)
# Of those, these draw if their settings say so. For the rest, sizes and values decide.
RANDOM_IF_ASKED = re.compile("dropout|attention|lstm|gru|rnn")

# In place, these change a tensor's sizes or its place in autograd.
RESHAPES_IN_PLACE = _names("""
    resize resize_as as_strided squeeze unsqueeze t transpose swapaxes swapdims detach
    requires_grad""")

# With changing sizes, the rank of these results can change.
RANK_BY_SIZES = _names("squeeze squeeze_copy cov corrcoef")
RANK_BY_ARGUMENTS = _names("flatten tensordot combinations _chunk_cat")

# Depending on sizes and strides, these return a view or a copy.
MAY_ALIAS = _names("reshape reshape_as flatten ravel contiguous to")

_PYTHON_MODULES = {
    "torch.nn.functional",
    "torch.functional",
    "torch._tensor",
    "torch._jit_internal",
}


class TensorOperation(NamedTuple):
    target: Callable[..., Any] | str
    """What the graph calls: a function, or the name of a method."""
    name: str
    stem: str
    """The name without the marks of a special or in-place method."""
    in_place: bool
    parameters: tuple[str, ...] = ()
    """Those of a Python function."""
    not_tensors: frozenset[str] = frozenset()
    """The parameters that are not declared to be tensors."""
    custom: bool = False
    total: bool = False
    """Whether it is known never to fail."""

    @property
    def takes_tensor_first(self) -> bool:
        return hasattr(torch.Tensor, self.name) or type(self.target) is types.FunctionType


def describe(target: Callable[..., Any] | str, name: str, **more: Any) -> TensorOperation:
    stem = name.strip("_") if name.startswith("__") else name.removesuffix("_")
    stem = stem.removeprefix("_foreach_")
    in_place = name.endswith("_") and not name.endswith("__") or stem == "setitem"
    if name.startswith("__i") and hasattr(int, f"__{stem[1:]}__") and stem != "imatmul":
        stem, in_place = stem[1:], True
    return TensorOperation(target, name, stem, in_place, **more)


@cache
def _native_functions() -> dict[int, TensorOperation]:
    found = {}
    for space in private_torch.FUNCTION_NAMESPACES:
        for name in dir(space):
            function = getattr(space, name)
            if isinstance(function, types.BuiltinFunctionType) and not name.startswith("__"):
                found[id(function)] = describe(function, name)
    for name, method in vars(private_torch.TensorBase).items():
        if isinstance(method, types.MethodDescriptorType | types.WrapperDescriptorType):
            found[id(method)] = describe(name, name)
    return found


_python_functions: dict[types.FunctionType, TensorOperation | None] = {}


def operation_of(function: Any) -> TensorOperation | None:
    """The tensor operation that a callable is, if it is one."""
    kind = type(function)
    if kind is types.FunctionType:
        if function.__globals__.get("__name__") not in _PYTHON_MODULES:
            return None
        if function not in _python_functions:
            _python_functions[function] = _python_operation(function)
        return _python_functions[function]
    if kind is private_torch.Operator or kind is private_torch.OperatorPacket:
        namespace, name = str(function).split(".")[:2]
        if namespace in ("profiler", "c10d", "_c10d_functional"):
            return None
        # Schemas are not consulted, so a direct call of any operator is treated with full caution.
        return describe(function, name, custom=True)
    return _native_functions().get(id(function))


def _python_operation(function: types.FunctionType) -> TensorOperation | None:
    owners = (torch.Tensor, torch.nn.functional, torch.functional)
    for owner in owners:
        name = next((name for name, value in vars(owner).items() if value is function), None)
        if name is not None:
            break
    if name is None or name in INLINED or name.startswith("_") and not name.startswith("__"):
        return None
    wraps_python = type(inspect.unwrap(function)) is types.FunctionType
    parameters = inspect.signature(function, follow_wrapped=wraps_python).parameters
    others = frozenset(key for key, p in parameters.items() if "Tensor" not in str(p.annotation))
    target = name if owner is torch.Tensor else function
    return describe(target, name, parameters=tuple(parameters), not_tensors=others)
