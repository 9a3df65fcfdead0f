"""torch's ambient state: grad mode, autocast, default dtype, foreign modes and generators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from sot.executor.table import Executor, native, native_family, unsupported
from sot.trace.signals import Abandon
from sot.trace.symbols import START, Constant, Node, Symbol, call_form
from sot.trace.trace import Trace
from sot.trace.values import FALSE, NONE, TENSORS, Var, literal

_C: Any = torch._C
any_has_torch_function = _C._has_torch_function
group_tensors = _C._group_tensors_by_device_and_dtype
is_profiling = _C._autograd._profiler_enabled
parse_to = _C._nn._parse_to
can_share_data = torch._has_compatible_shallow_copy_type
shares_storage = _C._is_alias_of

_SWITCHES: dict[Callable[..., Any], Callable[..., Any]] = {
    _C._set_grad_enabled: torch.is_grad_enabled,
    torch.set_autocast_enabled: torch.is_autocast_enabled,
    torch.set_autocast_dtype: torch.get_autocast_dtype,
    torch.set_autocast_cache_enabled: torch.is_autocast_cache_enabled,
}

# Only a break can change what these return.
_READERS = [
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


def has_saved_tensor_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def read(trace: Trace, reader: Callable[..., Any], *args: Any) -> Var:
    """The result of a C function that reads process state, as a source."""
    key = (reader, *args)
    var: Var | None = trace.memo.get(key)
    if var is None:
        try:
            value = reader(*args)
        except Exception:
            raise unsupported(f"{reader.__name__} with these arguments") from None
        symbol = Symbol(START, call_form(len(args)), (Constant(reader), *args), hash(key))
        var = trace.memo[key] = Var(value, symbol, False)
    return var


def _pinned(trace: Trace, reader: Callable[..., Any], *args: Any) -> Any:
    var = read(trace, reader, *args)
    if not var.known:
        form = "{0} == {1}" if type(var.value) in (int, str, torch.device) else "{0} is {1}"
        trace.guard(form, var.symbol, Constant(var.value))
        var.typed = var.known = True
    return var.value


@native_family(*_SWITCHES.values(), *_READERS)
def _read_mode(reader: Callable[..., Any], ex: Executor, *args: Var) -> Var:
    values = [ex.trace.pin(arg) for arg in args]
    if reader is torch.is_autocast_enabled and not values:
        values = ["cuda"]
    return read(ex.trace, reader, *values)


def _default_device() -> Any:
    """The default device if that is the only torch function mode, else False."""
    if _C._len_torch_function_stack() != 1:
        return False
    mode = _C._get_function_stack_at(0)
    return type(mode).__module__ == "torch.utils._device" and mode.device


def guard_ambient(trace: Trace) -> None:
    """Guard the state that any tensor operation depends on."""
    if "ambient" not in trace.memo:
        for reader in (torch.is_grad_enabled, torch.is_inference_mode_enabled):
            _pinned(trace, reader)
        _pinned(trace, torch.get_default_dtype)
        if _pinned(trace, _C._is_any_autocast_enabled):
            for device in ("cpu", "cuda", "xpu", "mps"):
                if _pinned(trace, torch.is_autocast_enabled, device):
                    _pinned(trace, torch.get_autocast_dtype, device)
        watchers = (
            _C._len_torch_dispatch_stack,
            _C._are_functorch_transforms_active,
            _C._is_tracing,
        )
        foreign = any([_pinned(trace, reader) for reader in watchers])
        if _pinned(trace, _C._len_torch_function_stack) and not _pinned(trace, _default_device):
            foreign = True
        trace.memo["ambient"] = foreign
    if trace.memo["ambient"]:
        raise Abandon("foreign-mode", "a torch mode or transform is watching each operation")


@native_family(*_SWITCHES)
def _switch(setter: Callable[..., Any], ex: Executor, *args: Var) -> Var:
    trace, reader = ex.trace, _SWITCHES[setter]
    guard_ambient(trace)
    *device, value = [trace.pin(arg) for arg in args]
    if reader is torch.is_autocast_enabled and not device:
        device = ["cuda"]
    before = _pinned(trace, reader, *device)
    if type(value) is not type(before):
        raise unsupported(f"{setter.__name__} with these arguments")
    if value == before:
        return NONE
    setter(*device, value)
    trace.graph.modes.append((setter, (*device, before)))
    trace.graph.nodes.append(Node(setter, (*device, value)))
    trace.memo[reader, *device] = literal(value)
    return NONE


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _set_autocast_depth(depth: int) -> None:
    while _autocast_depth() > depth:
        torch.autocast_decrement_nesting()
    while _autocast_depth() < depth:
        torch.autocast_increment_nesting()


@native_family(torch.autocast_increment_nesting, torch.autocast_decrement_nesting)
def _nest(step: Callable[[], int], ex: Executor) -> Var:
    trace = ex.trace
    guard_ambient(trace)
    trace.graph.modes.append((_set_autocast_depth, (_pinned(trace, _autocast_depth),)))
    trace.graph.nodes.append(Node(step, ()))
    depth = trace.memo[_autocast_depth,] = literal(step())
    return depth


@native(torch.clear_autocast_cache)
def _clear_autocast_cache(ex: Executor) -> Var:
    torch.clear_autocast_cache()
    ex.trace.graph.nodes.append(Node(torch.clear_autocast_cache, ()))
    return NONE


@native(_C._has_torch_function_unary, _C._has_torch_function_variadic)
def has_torch_function(ex: Executor, *args: Var) -> Var:
    """False for plain tensors. A default device is applied by the graph's own operations."""
    guard_ambient(ex.trace)
    for arg in args:
        kind = ex.trace.use(arg)
        if kind not in TENSORS and hasattr(kind, "__torch_function__"):
            raise unsupported("a type with its own __torch_function__")
    return FALSE


@native(_C._log_api_usage_once)
def _log_once(ex: Executor, event: Var) -> Var:
    _C._log_api_usage_once(ex.trace.pin(event))
    return NONE


def _generators(extra: Sequence[Var]) -> list[torch.Generator]:
    on_devices = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [*(var.value for var in extra), torch.default_generator, *on_devices]


def save_generators(generators: Sequence[torch.Generator]) -> list[tuple[Any, Any]]:
    try:
        return [(generator, generator.get_state()) for generator in generators]
    except RuntimeError:  # The user is capturing a CUDA graph, in which a failure is fatal anyway.
        return []


def generator_states(extra: Sequence[Var]) -> list[tuple[Any, Any]]:
    return save_generators(_generators(extra))


def note_draws(trace: Trace, before: list[tuple[Any, Any]], extra: Sequence[Var]) -> None:
    """Remember each generator that an operation drew from, so that a restart can rewind it."""
    for position, (generator, state) in enumerate(generator_states(extra)):
        if position >= len(before) or not torch.equal(state, before[position][1]):
            if ("draws", id(generator)) not in trace.memo:
                trace.memo["draws", id(generator)] = generator
                own = position < len(extra)
                trace.graph.generators.append(
                    extra[position].symbol if own else Constant(generator)
                )
