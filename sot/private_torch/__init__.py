"""Every private torch API that dy2st uses, so that a new release has one place to break.

Global switches and CUDA have a module each. So do DTensor and the exporter, which are
slow to import.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from functools import cache
from typing import Any, NamedTuple

import torch
from torch._decomp import decomposition_table
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from sot.private_torch.transforms import unwrapped
from sot.trees import tensors_in

_C: Any = torch._C
_Key, _KeySet = _C.DispatchKey, _C.DispatchKeySet

set_grad_enabled = torch._C._set_grad_enabled
assert_true = torch._assert_async
foreach_copy = torch._foreach_copy_
Operator = torch._ops.OpOverload
OperatorPacket = torch._ops.OpOverloadPacket
TensorBase = _C.TensorBase
FUNCTION_NAMESPACES = (_C._VariableFunctions, _C._nn, _C._linalg, _C._fft, _C._special)
decomposition_of = decomposition_table.get


# Operators


class Argument(NamedTuple):
    name: str
    type: str
    written: bool
    keyword_only: bool


@cache
def arguments(op: Operator) -> list[Argument]:
    return [
        Argument(a.name, str(a.type), bool(a.alias_info and a.alias_info.is_write), a.kwarg_only)
        for a in op._schema.arguments
    ]


def parameters(op: Operator) -> list[Any]:
    """The schema's own arguments, which know their defaults."""
    return op._schema.arguments


@cache
def defaults(op: Operator) -> dict[str, Any]:
    return {a.name: a.default_value for a in op._schema.arguments if a.has_default_value()}


def result_types(op: Operator) -> list[str]:
    return [str(result.type) for result in op._schema.returns]


def returns_one_tensor(op: Operator) -> bool:
    return result_types(op) == ["Tensor"]


def qualified_name(op: Operator) -> tuple[str, str]:
    """For example ("aten::add", "Tensor")."""
    return op._schema.name, op._schema.overload_name


def packet_name(packet: OperatorPacket) -> str:
    return packet._qualified_op_name


def entry_point(op: Operator) -> Callable[..., Any]:
    """The operator without its Python wrapper."""
    return op._op


# Tensors

no_torch_function = _C._disabled_torch_function_impl
shares_storage = _C._is_alias_of
can_share_data = torch._has_compatible_shallow_copy_type
group_tensors = _C._group_tensors_by_device_and_dtype
parse_to = _C._nn._parse_to
REPLICATE = "_replicate_for_data_parallel"
"""The method by which `nn.DataParallel` makes a shallow copy of a module."""


def storage_identity(tensor: torch.Tensor) -> int:
    return _C._storage_address(unwrapped(tensor))


def shares_children(one: torch.nn.Module, other: torch.nn.Module) -> bool:
    """Whether two modules, which may be half made, have the very same dict of children."""
    return vars(one).get("_modules", one) is vars(other).get("_modules", other)


def owns_storage(tensor: torch.Tensor) -> bool:
    """Whether no other tensor uses this one's storage."""
    storage = tensor.untyped_storage()  # the second user
    return _C._storage_Use_Count(storage._cdata) == 2


def empty_shell(cls: type, size: Any, stride: Any, offset: Any, dtype: Any, device: Any) -> Any:
    """A tensor of this class with no memory. Its sizes may be symbolic."""
    return torch.Tensor._make_wrapper_subclass(
        cls, size, stride, offset, dtype=dtype, device=device, storage_size=0
    )


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd regards this one as a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: Sequence[torch.Tensor], indices: Sequence[int]) -> list[int]:
    return [tensors[index]._version for index in indices]


_HAS_NAMED_TENSORS = hasattr(torch.Tensor, "has_names")


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are not simply those in its storage."""
    return bool(
        tensor._is_zerotensor()
        or _C._functorch.is_functorch_wrapped_tensor(tensor)
        or _C._functorch.is_legacy_batchedtensor(tensor)
        or torch._is_functional_tensor(tensor)
        or (_HAS_NAMED_TENSORS and tensor.has_names())  # type: ignore[attr-defined]
    )


def generator_identity(generator: torch.Generator) -> int:
    return generator._cdata  # type: ignore[attr-defined]


# Autograd

current_backward: Callable[[], int] = _C._current_graph_task_id
backward_keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
backward_reaches_all: Callable[[], bool] = torch.autograd._is_checkpoint_valid
is_profiling = _C._autograd._profiler_enabled


def has_no_accumulator(leaf: Any) -> bool:
    return leaf._use_count() == 1


def maker_of(tensor: torch.Tensor) -> Any:
    """`grad_fn`, which raises for a view that was made without grad mode and then written."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def has_saved_tensor_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def next_sequence_number() -> int:
    """What the next autograd node that this thread makes will be numbered."""
    return torch.autograd._get_sequence_nr()


def saved_by(node: Any) -> list[Any]:
    """What an autograd node holds for its backward, as it was packed."""
    fields = [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")]
    saved = [item for field in fields for item in (field if type(field) is tuple else [field])]
    return [item.data for item in saved if item.data is not None]


def has_saved_tensors(node: Any) -> bool:
    """Whether a pass that does not retain the graph would make this autograd node unusable."""
    # A write through a view hides its own node inside this one.
    return type(node).__name__ == "CopySlices" or bool(saved_by(node))


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def running_sequence_number() -> int | None:
    """The number of the autograd node whose backward this thread is in."""
    node = _C._current_autograd_node()
    return None if node is None else sequence_number(node)


def backward_reaches(node: torch.autograd.graph.Node | None) -> bool:
    """Whether the running backward pass wants a gradient for this autograd node."""
    try:
        return node is not None and bool(_C._will_engine_execute_node(node))
    except RuntimeError:  # torch declines to say for a leaf that `autograd.grad` asks about
        return True


def forbids_writes(view: torch.Tensor) -> bool:
    """Whether autograd rejects writing to this view, as it does for the results of `split`."""
    return view_origin(view) != _C._autograd.CreationMeta.DEFAULT


def is_view_from_inference(view: torch.Tensor) -> bool:
    """Whether it is a view of an ordinary tensor that was made in inference mode."""
    return not view.is_inference() and view_origin(view) == ViewOrigin.INFERENCE_MODE


ViewOrigin = _C._autograd.CreationMeta
view_origin, set_view_origin = _C._autograd._get_creation_meta, _C._autograd._set_creation_meta


def differentiate(
    roots: Sequence[Any], cotangents: Sequence[torch.Tensor], targets: Sequence[Any]
) -> tuple[torch.Tensor | None, ...]:
    """`autograd.grad` with the graph retained, but without the checks that import sympy."""
    ends = tuple(roots), tuple(cotangents), True, torch.is_grad_enabled(), tuple(targets)
    return torch.autograd.graph._engine_run_backward(*ends, True, accumulate_grad=False)


def per_example(
    function: Callable[[Any], Sequence[Any]], cotangents: Sequence[Any]
) -> Sequence[Any]:
    """Call it for each of a batch of cotangents, as `is_grads_batched` makes them, or just once."""
    batched = [tensor for tensor in cotangents if _C._functorch.is_legacy_batchedtensor(tensor)]
    if not batched:
        return function(cotangents)
    # A tensor that lacks the level is expanded, here to no examples at all.
    counts = ((level, len(torch._remove_batch_dim(batched[0], level, 0, 0))) for level in range(64))
    level, count = next(found for found in counts if found[1])
    plain = [torch._remove_batch_dim(tensor, level, count, 0) for tensor in cotangents]
    found = [per_example(function, [tensor[at] for tensor in plain]) for at in range(count)]
    return [
        None if each[0] is None else torch._add_batch_dim(torch.stack(each), 0, level)
        for each in zip(*found, strict=True)
    ]


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`apply` without its Python wrapper, which only serves `torch.func`."""
    return vars(_C._FunctionBase)["apply"].__get__(None, function)


def autograd_observer() -> str | None:
    """Name what, if anything, must see each operation that autograd records."""
    if has_saved_tensor_hooks():
        return "a hook on saved tensors, such as checkpointing's,"
    return "anomaly detection" if torch.is_anomaly_enabled() else None


# Dispatch

default_tensor_device = _C._get_default_device
autocast_off = _C._DisableAutocast
real_tensors = _C._DisableTorchDispatch
any_autocast = _C._is_any_autocast_enabled
count_function_modes = _C._len_torch_function_stack
any_has_torch_function = _C._has_torch_function
TORCH_FUNCTION_TESTS = (_C._has_torch_function_unary, _C._has_torch_function_variadic)
log_usage_once = _C._log_api_usage_once

WATCHER_TESTS = (_C._len_torch_dispatch_stack, _C._are_functorch_transforms_active, _C._is_tracing)
"""Each gives a true value while something other than a function mode sees every operation."""

STATE_READERS = [
    getattr(_C, name)
    for name in """get_default_dtype is_inference_mode_enabled _get_tracing_state _is_tracing
        _get_cudnn_enabled _get_mkldnn_enabled _get_deterministic_algorithms _get_default_device
        _get_deterministic_algorithms_warn_only _are_functorch_transforms_active get_num_threads
        _len_torch_function_stack _len_torch_dispatch_stack _is_autocast_available
        _get_privateuse1_backend_name is_anomaly_enabled _is_torch_function_enabled
        _get_flash_sdp_enabled _get_math_sdp_enabled _get_mem_efficient_sdp_enabled
        _get_cudnn_sdp_enabled _get_float32_matmul_precision _get_cublas_allow_tf32
        _cuda_getDeviceCount _cuda_isInBadFork _cuda_getDevice _cuda_isCurrentStreamCapturing
        _accelerator_getAccelerator _accelerator_getDeviceIndex _is_fwd_grad_enabled
        _is_torch_function_mode_enabled""".split()
    if type(getattr(_C, name, None)) is type(len)
]
"""The C functions that read process state which only a break can change."""


def sole_default_device() -> Any:
    """The default device if that is the only torch function mode, else False."""
    mode = _C._get_function_stack_at(0) if count_function_modes() == 1 else None
    return type(mode) is DeviceContext and mode.device


def _function_modes() -> list[Any]:
    count = _C._len_torch_function_stack() if _C._is_torch_function_mode_enabled() else 0
    return [_C._get_function_stack_at(index) for index in range(count)]


def default_devices() -> tuple[torch.device, ...]:
    """What `torch.set_default_device` and `with torch.device` have set, outermost first."""
    return tuple(mode.device for mode in _function_modes() if type(mode) is DeviceContext)


def without_default_device() -> AbstractContextManager[Any]:
    """As in a backward pass: the mode that sets it steps aside for the call that starts one."""
    return torch.overrides._pop_mode_temporarily() if sole_default_device() else nullcontext()


def interposed_mode() -> str | None:
    """Name what, if anything, stands between this thread's torch calls and their kernels."""
    if _C._len_torch_dispatch_stack():
        return "a dispatch mode"
    if any(type(mode) is not DeviceContext for mode in _function_modes()):
        return "a torch function mode"
    if _C._are_functorch_transforms_active():
        return "a torch.func transform"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    return "torch.jit.trace" if _C._get_tracing_state() else None


_LAZY_VALUES = _KeySet(_Key.Conjugate) | _KeySet(_Key.Negative) | _KeySet(_Key.ZeroTensor)


class Interceptor:
    """Inside `with`, this thread's ATen calls go to `intercept`.

    Unlike `TorchDispatchMode`, it imports no compiler and sets no process-wide flag.
    """

    def intercept(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(
        self, op: Operator, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # torch turns off every key above Python's, but a kernel may make conjugate views inside.
        excluded = _C._dispatch_tls_local_exclude_set() - _LAZY_VALUES
        with _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded):
            result = self.intercept(op, args, kwargs or {})
        # A foreach write leaves the version counters to its inner calls, where that key is off too.
        if op.__name__.startswith("_foreach_") and op.__name__.partition(".")[0].endswith("_"):
            torch.autograd.graph.increment_version(args[0])
        return result

    def __enter__(self) -> None:
        _C._push_on_torch_dispatch_stack(self)

    def __exit__(self, *error: object) -> None:
        _C._pop_torch_dispatch_stack(None)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()


def is_intercepted() -> bool:
    """Whether the innermost dispatch mode is one of ours."""
    count = _C._len_torch_dispatch_stack()
    return bool(count) and isinstance(_C._get_dispatch_stack_at(count - 1), Interceptor)


@contextmanager
def composites_expanded() -> Iterator[None]:
    """Send inference tensors through autograd's layer too, where composite operators expand."""
    included = _C._dispatch_tls_local_include_set() | _KeySet(_Key.AutogradCPU)
    excluded = _C._dispatch_tls_local_exclude_set().remove(_Key.AutogradFunctionality)
    with _C._ForceDispatchKeyGuard(included, excluded):
        yield


def composites_whole() -> AbstractContextManager[None]:
    """Skip autograd's layer, so that an interceptor sees composite operators unexpanded."""
    return _C._ExcludeDispatchKeyGuard(_KeySet(_Key.AutogradFunctionality))


_AUTOGRAD = (
    _KeySet(_Key.AutogradFunctionality)
    | _KeySet(_Key.AutogradOther)  # an absent bias carries this key
    | _KeySet(_Key.ADInplaceOrView)
)
_AUTOCAST = _KeySet(_Key.AutocastCPU) | _KeySet(_Key.AutocastCUDA)


class EarlyInterceptor(Interceptor):
    """Gets the calls that are no composites before autograd does, so it may give them a history."""

    def __enter__(self) -> None:
        self._excluded = _C._dispatch_tls_local_exclude_set()
        self._guard = _C._ExcludeDispatchKeyGuard(_AUTOGRAD)
        self._guard.__enter__()
        super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__()
        self._guard.__exit__(*error)

    def __torch_dispatch__(
        self, op: Operator, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # A rule of autocast has run by now, and would have turned it off for the rest of the call.
        is_cuda = any(tensor.is_cuda for tensor in tensors_in(args))
        has_cast = op.has_kernel_for_dispatch_key(
            _Key.AutocastCUDA if is_cuda else _Key.AutocastCPU
        )
        excluded = self._excluded | _AUTOCAST if has_cast else self._excluded
        with _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded):
            if not _C._dispatch_has_kernel_for_dispatch_key(
                op.name(), _Key.CompositeImplicitAutograd
            ):
                return self.intercept(op, args, kwargs or {})
            with copy(self):
                return self.expand(op, args, kwargs or {})

    def expand(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Gets the composites, whose own calls come here again."""
        return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


def kernels_only() -> AbstractContextManager[None]:
    """Skip autograd, view tracking, version counters and autocast."""
    return _C._ExcludeDispatchKeyGuard(_AUTOGRAD | _AUTOCAST)


# Building against torch, and torch.compile's backends


def node_at(module: Any, line: int) -> Any:
    """The node that a line of a `GraphModule`'s `forward` stands for, if any."""
    index = getattr(module, "_lineno_map", {}).get(line - module.forward.__code__.co_firstlineno)
    return None if index is None else list(module.graph.nodes)[index]


def uses_cxx11_abi() -> bool:
    return bool(_C._GLIBCXX_USE_CXX11_ABI)


def reads_tensors_rightly(implementation: Callable[[torch.Tensor], int]) -> bool:
    """Whether native code finds the C++ object behind a Python tensor."""
    with _C.DisableTorchFunction(), real_tensors():
        probe = torch.empty(0, device="cpu")
        return implementation(probe) == probe._cdata


FAKE_TENSOR_LOGGER = "torch._subclasses.fake_tensor"


@contextmanager
def fake_tensors() -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    """Run operators on shapes alone. Gives the function that makes a tensor's stand-in."""
    from torch._subclasses import FakeTensorMode  # slow to use

    with FakeTensorMode() as mode:
        yield mode.from_tensor


def lookup_compiler(name: str) -> Callable[..., Any]:
    from torch._dynamo import lookup_backend  # slow to import

    return lookup_backend(name)


def behind_dynamo(function: Any) -> Any:
    """The function inside a wrapper that only serves torch.compile. Otherwise None."""
    module = function.__globals__.get("__name__")
    if module == "torch._compile":
        return vars(function).get("__wrapped__")
    if module == "torch._dynamo.eval_frame" and vars(function).get("_torchdynamo_disable"):
        return vars(function).get("_torchdynamo_orig_callable")
    # The first torch.compile wraps `Module.__init__` and `__setstate__` for good.
    if module == "torch._dynamo.mutation_guard" and function.__name__.startswith("patched_"):
        cells = list(function.__closure__ or ())
        return cells[0].cell_contents if len(cells) == 1 else None
    return None


def inductor() -> Any:
    from torch import _inductor  # slow to import

    return _inductor
