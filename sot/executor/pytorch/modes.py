"""torch's ambient state: grad mode, autocast, default dtype, foreign modes and generators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from sot import private_torch
from sot.executor.base import Executor
from sot.executor.table import native, native_family, unsupported
from sot.trace import forms
from sot.trace.signals import Abandon
from sot.trace.symbols import START, Constant, Node, Symbol
from sot.trace.trace import Trace
from sot.trace.values import FALSE, NONE, TENSORS, Var, literal

_SWITCHES: dict[Callable[..., Any], Callable[..., Any]] = {
    private_torch.set_grad_enabled: torch.is_grad_enabled,
    torch.set_autocast_enabled: torch.is_autocast_enabled,
    torch.set_autocast_dtype: torch.get_autocast_dtype,
    torch.set_autocast_cache_enabled: torch.is_autocast_cache_enabled,
}


def read(trace: Trace, reader: Callable[..., Any], *args: Any) -> Var:
    """The result of a C function that reads process state, as a source."""
    key = (reader, *args)
    var: Var | None = trace.memo.get(key)
    if var is None:
        try:
            value = reader(*args)
        except Exception:
            raise unsupported(f"{reader.__name__} with these arguments") from None
        symbol = Symbol(START, forms.call(len(args)), (Constant(reader), *args), hash(key))
        var = trace.memo[key] = Var(value, symbol, False)
    return var


def _pinned(trace: Trace, reader: Callable[..., Any], *args: Any) -> Any:
    var = read(trace, reader, *args)
    if not var.known:
        form = forms.EQUALS if type(var.value) in (int, str, torch.device) else forms.IS
        trace.guard(form, var.symbol, Constant(var.value))
        var.typed = var.known = True
    return var.value


@native_family(*_SWITCHES.values(), *private_torch.STATE_READERS)
def _read_mode(reader: Callable[..., Any], ex: Executor, *args: Var) -> Var:
    values = [ex.trace.pin(arg) for arg in args]
    if reader is torch.is_autocast_enabled and not values:
        values = ["cuda"]
    return read(ex.trace, reader, *values)


_QUERIES = [
    getattr(torch.distributed, name)
    for name in ("is_available", "is_initialized", "get_rank", "get_world_size")
    if hasattr(torch.distributed, name)
]


@native_family(*_QUERIES)
def _ask_of_ranks(query: Callable[[], Any], ex: Executor) -> Var:
    """Only a break can start or end the default process group."""
    return read(ex.trace, query)


def guard_ambient(trace: Trace) -> None:
    """Guard the state that any tensor operation depends on."""
    if "ambient" not in trace.memo:
        for reader in (torch.is_grad_enabled, torch.is_inference_mode_enabled):
            _pinned(trace, reader)
        _pinned(trace, torch.get_default_dtype)
        if torch.backends.cuda.is_built():
            _pinned(trace, private_torch.default_tensor_device)
        if _pinned(trace, private_torch.any_autocast):
            for device in ("cpu", "cuda", "xpu", "mps"):
                if _pinned(trace, torch.is_autocast_enabled, device):
                    _pinned(trace, torch.get_autocast_dtype, device)
        foreign = any([_pinned(trace, reader) for reader in private_torch.WATCHER_TESTS])
        if _pinned(trace, private_torch.count_function_modes):
            foreign |= not _pinned(trace, private_torch.sole_default_device)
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


def left_by_failure(ex: Executor) -> tuple[tuple[Callable[..., Any], tuple[Any, ...]], ...]:
    """A graph that fails gets its first modes back. These calls give those that eager leaves."""
    if any(frame.current.handler is not None for frame in ex.frames):
        return ()
    switched = dict.fromkeys((setter, *args[:-1]) for setter, args in ex.trace.graph.modes)
    return tuple(
        (setter, (*device, _SWITCHES.get(setter, _autocast_depth)(*device)))
        for setter, *device in switched
    )


@native(torch.clear_autocast_cache)
def _clear_autocast_cache(ex: Executor) -> Var:
    torch.clear_autocast_cache()
    ex.trace.graph.nodes.append(Node(torch.clear_autocast_cache, ()))
    return NONE


@native(*private_torch.TORCH_FUNCTION_TESTS)
def has_torch_function(ex: Executor, *args: Var) -> Var:
    """False for plain tensors. A default device is applied by the graph's own operations."""
    guard_ambient(ex.trace)
    for arg in args:
        kind = ex.trace.use(arg)
        if kind not in TENSORS and hasattr(kind, "__torch_function__"):
            raise unsupported("a type with its own __torch_function__")
    return FALSE


@native(private_torch.log_usage_once)
def _log_once(ex: Executor, event: Var) -> Var:
    private_torch.log_usage_once(ex.trace.pin(event))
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


def note_draws(
    trace: Trace, before: list[tuple[Any, Any]], extra: Sequence[Var], may_draw_later: bool
) -> None:
    """Remember each generator that an operation draws from, so that a restart can rewind it."""
    generators = _generators(extra)
    drawn = [
        position
        for position, (_, state) in enumerate(save_generators(generators))
        if position >= len(before) or not torch.equal(state, before[position][1])
    ]
    for position in drawn or range(len(extra or generators) if may_draw_later else 0):
        generator = generators[position]
        if ("draws", id(generator)) not in trace.memo:
            trace.memo["draws", id(generator)] = generator
            own = position < len(extra)
            trace.graph.generators.append(extra[position].symbol if own else Constant(generator))
