"""Tensor operations in a rehearsal. They must give results of the right layout, and do no more.

Most run on the witnesses. One that writes to an outer tensor gets a copy. One that might have an
effect, or that fails on values which the path may never see, runs on shapes alone.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from sot import private_torch
from sot.executor.pytorch import modes
from sot.executor.pytorch.tensor_table import TensorOperation
from sot.ops import effects
from sot.private_torch import FAKE_TENSOR_LOGGER
from sot.trace.values import Var
from sot.trees import map_leaves, tensors_in
from sot.whole import changes
from sot.whole.errors import OperatorFailed, WholeRefusal
from sot.whole.stand_ins import is_older
from sot.whole.trace import WholeTrace

Function = Callable[..., Any]
_SUBSCRIPTS = ("getitem", "setitem")


class Draws:
    """The state of every random generator before the rehearsal drew from it."""

    def __init__(self) -> None:
        self._states: dict[int, tuple[Any, Any]] = {}
        self._had_devices = torch.cuda.is_initialized()
        self.keep(modes.generator_states([]))

    def keep(self, states: list[tuple[Any, Any]]) -> None:
        for generator, state in states:
            self._states.setdefault(id(generator), (generator, state))

    def rewind(self) -> None:
        if torch.cuda.is_initialized() and not self._had_devices:
            for generator in torch.cuda.default_generators:
                generator.manual_seed(generator.initial_seed())
        for generator, state in self._states.values():
            generator.set_state(state)


def operate(
    trace: WholeTrace,
    op: TensorOperation,
    function: Function,
    operands: list[Any],
    written: list[Var],
) -> Any:
    """`operands` are the positional arguments and then the dict of keywords."""
    *args, kwargs = operands
    overloads = _overloads(function) if op.custom else []
    writes = op.custom and ("out" in kwargs or any(map(_writes, overloads)))
    if writes or any(overload.namespace != "aten" for overload in overloads):
        trace.has_diverged = True
        for tensor in _targets(overloads, args, kwargs):
            trace.note_overwrite(tensor)
        try:
            return _on_shapes(trace, function, args, kwargs)
        except Exception:
            reason = (
                f"{function} cannot run on shapes alone, and running it twice could have effects"
            )
            raise WholeRefusal("no-shape-rule", reason) from None
    reshapes = "out" in kwargs or op.stem in effects.RESHAPES_IN_PLACE
    if reshapes and trace.regions and any(is_older(v, trace.regions[-1].start) for v in written):
        raise changes.refusal("a change of a tensor's sizes or flags in place")
    originals = {id(var.value): var.value for var in written if var.contents.outer}
    copies = {key: _copy(tensor) for key, tensor in originals.items()}
    flags = [var.value.requires_grad for var in written]
    result = _run(trace, op, function, *_mapped(lambda v: copies.get(id(v), v), args, kwargs))
    for var, flag in zip(written, flags, strict=True):
        after = copies.get(id(var.value), var.value).requires_grad
        if after != flag and (trace.regions or var.contents.outer):
            trace.doubts_grad = trace.graph.continues_history = True
        if var.contents.outer and (op.in_place or not flag):
            trace.note_overwrite(var.value)
    back = {id(copy): originals[key] for key, copy in copies.items()}
    return map_leaves(lambda value: back.get(id(value), value), result) if back else result


def _overloads(function: Any) -> list[Any]:
    """What a direct call of an operator may run, unless it is given `out`."""
    if not isinstance(function, private_torch.OperatorPacket):
        return [function]
    overloads = [getattr(function, name) for name in function.overloads()]
    return [op for op in overloads if "out" not in [a.name for a in private_torch.arguments(op)]]


def _writes(op: Any) -> bool:
    return any(argument.written for argument in private_torch.arguments(op))


def _targets(overloads: list[Any], args: list[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that a direct call of an operator may write."""
    given = [kwargs.get("out")]
    for overload in overloads:
        for position, argument in enumerate(private_torch.arguments(overload)):
            if argument.written:
                given.append(args[position] if position < len(args) else kwargs.get(argument.name))
    return list(tensors_in(given))


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.preserve_format)


def _mapped(change: Function, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    return map_leaves(change, args), {name: map_leaves(change, v) for name, v in kwargs.items()}


def _run(trace: WholeTrace, op: TensorOperation, function: Function, args: Any, kwargs: Any) -> Any:
    indexes = op.stem in effects.INDEXING or op.stem in _SUBSCRIPTS
    attempts = [lambda: function(*args, **kwargs)]
    if indexes:
        attempts.append(lambda: function(*_first_items(op, args), **kwargs))
    attempts.append(lambda: _on_shapes(trace, function, args, kwargs))
    if trace.has_diverged and any(not tensor.numel() for tensor in tensors_in(args)):
        filled = map_leaves(_filled, args)
        attempts.append(lambda: _run(trace, op, function, filled, kwargs))
    if trace.has_diverged and not all(t.is_cpu for t in tensors_in([args, list(kwargs.values())])):
        # A bad value is fatal on an accelerator, and this path may never see these.
        if indexes:
            del attempts[0]
        elif effects.VALUE_CHECKED.search(op.stem):
            attempts.reverse()
    failure = None
    for attempt in attempts:
        try:
            return attempt()
        except (Exception, OperatorFailed) as error:
            failure = failure or f"{type(error).__name__} in {op.name}: {error}"
            trace.has_diverged = True
    raise OperatorFailed(failure)


def _filled(value: Any) -> Any:
    """In place of an empty tensor, which a path that tests for that would never see."""
    if not isinstance(value, torch.Tensor) or value.numel():
        return value
    blank = value.new_zeros([size or 1 for size in value.shape])
    return _copy(blank.requires_grad_(value.requires_grad))


def _first_items(op: TensorOperation, args: list[Any]) -> list[Any]:
    """The same arguments, with every index zero."""

    def zero(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.dtype in (torch.int64, torch.int32):
            return torch.zeros_like(value)
        return 0 if type(value) is int and op.stem in _SUBSCRIPTS else value

    kept = 0 if op.stem.startswith("embedding") and not args[0].is_floating_point() else 1
    return [*args[:kept], *map_leaves(zero, args[kept:])]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A fake kernel logs its failure before raising it. Here a failure is an answer."""
    logger, thread = logging.getLogger(FAKE_TENSOR_LOGGER), threading.get_ident()

    def is_foreign(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(is_foreign)
    try:
        yield
    finally:
        logger.removeFilter(is_foreign)


def _on_shapes(trace: WholeTrace, function: Function, args: Any, kwargs: Any) -> Any:
    originals: dict[int, torch.Tensor] = {}
    with private_torch.fake_tensors() as to_fake, _quietly():

        def fake(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            originals[id(stand_in := to_fake(value))] = value
            return stand_in

        given, named = _mapped(fake, args, kwargs)
        result = function(*given, **named)

    def real(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or id(value) in originals:
            return originals.get(id(value), value)
        blank = torch.empty_strided(
            value.shape, value.stride(), dtype=value.dtype, device=value.device
        )
        blank.untyped_storage().fill_(0)  # type: ignore[attr-defined]
        if value.requires_grad:
            trace.graph.continues_history = True
            return _copy(blank.requires_grad_())
        return blank

    return map_leaves(real, result)
