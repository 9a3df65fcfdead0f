"""`explain`: run a callable with a cache of its own, and report on it."""

import dataclasses
from collections.abc import Callable
from typing import Any, overload

import torch
from torch.overrides import TorchFunctionMode

import sot
from dy2st.reports.report import Report, cached_segments, gather
from sot.runtime import Traced, cache

_CALLS_TO_SETTLE, _CALLS_TO_REPLAY = 3, 3


@overload
def explain(target: None = None) -> Report: ...
@overload
def explain(target: Callable[..., Any]) -> Callable[..., Report]: ...
def explain(target: Callable[..., Any] | None = None) -> Report | Callable[..., Report]:
    """Say what the tracer makes of a callable: `explain(target)(*args, **kwargs)`.

    The target is really called seven times, and need not be wrapped. Without a target, this reports
    on all that the program has traced so far.
    """
    if target is None:
        return gather()
    if not callable(target):
        raise TypeError(f"explain() takes a callable, not {type(target).__name__}.")
    entry = target.forward if isinstance(target, torch.nn.Module) else target
    wrapped = target if isinstance(entry, Traced) else sot.symbolic_translate(target)
    return lambda *args, **kwargs: _run(lambda: wrapped(*args, **kwargs))


def _run(call: Callable[[], Any]) -> Report:
    with cache.set_aside():
        with sot.enable_to_static_guard(False), _Counter() as counter:
            call()
        for _ in range(_CALLS_TO_SETTLE):
            call()
        sot.settle()
        for _ in range(_CALLS_TO_REPLAY):
            before = _captured()
            call()
        share = min((_captured() - before) / counter.count, 1.0) if counter.count else None
        calls = 1 + _CALLS_TO_SETTLE + _CALLS_TO_REPLAY
        return dataclasses.replace(gather(), calls=calls, share=share)


def _captured() -> int:
    return sum(segment.size * segment.runs for segment in cached_segments() if segment.is_large)


class _Counter(TorchFunctionMode):
    """Counts the calls that would be operations of a graph."""

    count = 0

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple | list) and result else result
        name = getattr(function, "__name__", "")
        reads_grad = name == "__get__" and function.__self__.__name__ == "grad"
        self.count += isinstance(first, torch.Tensor) and not reads_grad or name == "__setitem__"
        return result
