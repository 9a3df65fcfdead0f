"""Raising in traced frames: context, traceback entries, and the search for a handler."""

import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, TracebackType
from typing import Any, NoReturn

from sot.executor.base import Executor
from sot.executor.frames import Adapter, Frame, Generator, Stub, is_tracer_file
from sot.executor.python.sequences import append, make_list
from sot.trace.finalizers import has_finalizer
from sot.trace.signals import Finished
from sot.trace.trace import Trace
from sot.trace.values import NONE, Var, literal

_CONTEXT: Any = vars(BaseException)["__context__"]
_TRACEBACK: Any = vars(BaseException)["__traceback__"]


class _Locals(dict[str, Any]):
    """A stub's keywords, of which it has none. They keep a frame's locals alive."""

    kept: Any


def add_entry(error: BaseException, stub: Stub, kept: Any = None) -> None:
    """Add a stub's frame to the traceback."""
    frame = next(_detached(stub, kept))
    entry = TracebackType(_TRACEBACK.__get__(error), frame, frame.f_lasti, frame.f_lineno)
    _TRACEBACK.__set__(error, entry)


def trim_traceback(error: BaseException, callers: Iterable[CodeType] = ()) -> None:
    """Drop the outermost entries that are the tracer's own, or run the code of these callers."""
    codes = set(map(id, callers))
    entry = _TRACEBACK.__get__(error)
    while entry is not None:
        code = entry.tb_frame.f_code
        if id(code) not in codes and not is_tracer_file(code.co_filename):
            if not code.co_filename.startswith("<dy2st "):
                break
        entry = entry.tb_next
    _TRACEBACK.__set__(error, entry)


def _detached(stub: Stub, kept: Any) -> Iterator[FrameType]:
    # A generator's frame forgets its caller, whose locals the traceback would otherwise keep.
    keywords = _Locals()
    keywords.kept = kept
    yield stub(sys._getframe, (), keywords)


def set_context(error: BaseException, handled: BaseException | None) -> None:
    handled = sys.exception() if handled is None else handled
    if handled is None or handled is error:
        return
    link, seen = handled, set()
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        if _CONTEXT.__get__(link) is error:
            _CONTEXT.__set__(link, None)
        link = _CONTEXT.__get__(link)
    _CONTEXT.__set__(error, handled)


def raise_unchanged(error: BaseException) -> NoReturn:
    context = _CONTEXT.__get__(error)
    try:
        raise error
    finally:
        _CONTEXT.__set__(error, context)
        del error, context


def raise_anew(error: BaseException) -> NoReturn:
    try:
        raise error
    finally:
        del error


def raise_handled() -> NoReturn:
    raise


def call_handling(handled: BaseException, function: Any, args: Any, kwargs: Any) -> Any:
    """Make a call during which `handled` is the exception being handled."""
    traceback = _TRACEBACK.__get__(handled)
    try:
        raise_unchanged(handled)
    except BaseException:
        _TRACEBACK.__set__(handled, traceback)
        return function(*args, **kwargs)


def handled_in(frames: list[Frame]) -> Var | None:
    return next((frame.handled for frame in reversed(frames) if frame.handled is not None), None)


def throw(ex: Executor, error: Var, chains: bool) -> None:
    """Raise an exception for the first time, at the top frame's instruction."""
    ex.trace.use(error)
    if chains:
        ex.trace.mutate(set_context, error, handled_in(ex.frames) or NONE)
    unwind(ex, error, True)


def unwind(ex: Executor, error: Var, is_new: bool) -> None:
    """Go to the innermost handler. A frame that raises again has its traceback entry already."""
    trace, frames = ex.trace, ex.frames
    trace.use(error)
    while frames:
        frame = frames[-1]
        if is_new and not frame.hidden:
            _add_entry(trace, error, frame)
        handler = frame.current.handler
        if handler is not None:
            frame.pc = handler.index
            frame.stack[handler.depth :] = [literal(0), error] if handler.push_offset else [error]
            return
        frames.pop()
        _keep_locals(trace, error, frame)
        if frame.attribute is not None and issubclass(trace.use(error), AttributeError):
            trace.mutate(_name_attribute, error, frame.attribute[0], literal(frame.attribute[1]))
        if frame.generator is not None:
            frame.generator.contents.state = "finished"
            error = _leave_generator(trace, error)
        is_new = True
    raise Finished(error, True)


def _add_entry(trace: Trace, error: Var, frame: Frame) -> None:
    assert error.slots is not None
    kept = error.slots["locals", len(error.slots)] = error.slots["locals"] = make_list(trace, [])
    trace.mutate(add_entry, error, literal(frame.stub()), kept)


def _keep_locals(trace: Trace, error: Var, frame: Frame) -> None:
    """A traceback keeps a frame's locals, which shows if dropping one runs code."""
    kept = error.slots and error.slots.get("locals")
    if kept and not frame.hidden:
        for var in frame.slots:
            if type(var.contents) in (Generator, Adapter) or has_finalizer(var.value):
                append(trace, kept, var)


def _name_attribute(error: AttributeError, owner: object, name: str) -> None:
    if error.name is None and error.obj is None:
        error.name, error.obj = name, owner


def _leave_generator(trace: Trace, error: Var) -> Var:
    return trace.create(_misplaced, error) if issubclass(trace.use(error), StopIteration) else error


def _misplaced(stop: StopIteration) -> RuntimeError:
    error = RuntimeError("generator raised StopIteration")
    error.__cause__ = error.__context__ = stop
    return error


def unbound(trace: Trace, frame: Frame, slot: int) -> Var:
    is_free = slot >= len(frame.slots) - len(frame.program.code.co_freevars)
    return trace.create(_unbound, literal(frame.program.slot_names[slot]), literal(is_free))


def _unbound(name: str, is_free: bool) -> NameError:
    problem = f"variable {name!r} where it is not associated with a value"
    if is_free:
        return NameError(f"cannot access free {problem} in enclosing scope", name=name)
    return UnboundLocalError(f"cannot access local {problem}")


def undefined(name: str) -> NameError:
    return NameError(f"name {name!r} is not defined", name=name)
