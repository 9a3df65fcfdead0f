"""Virtual iterators: making their Vars, and making real ones of them."""

from collections.abc import Callable, Iterator
from typing import Any

from sot import instructions
from sot.executor.frames import Adapter, Cursor, Frame, Generator, Walk
from sot.executor.python.sequences import make_list
from sot.trace import forms
from sot.trace.symbols import JOURNAL, Symbol
from sot.trace.trace import Trace
from sot.trace.values import NONE, Var, literal


def _virtual(stand_in: Any, state: Any) -> Var:
    var = Var(stand_in, Symbol(JOURNAL, forms.NOTHING, ()))
    var.virtual, var.contents = True, state
    return var


def _nothing() -> Iterator[None]:
    yield


def make_generator(state: Generator) -> Var:
    return _virtual(_nothing(), state)


def revive(frame: Frame) -> Var:
    """A generator for the frame of one that was dropped."""
    code = frame.program.code
    state = Generator(frame, [], [literal(code.co_name), literal(code.co_qualname)])
    state.state = "suspended"
    return make_generator(state)


def make_cursor(cursor: Cursor) -> Var:
    return _virtual(cursor.make(cursor.sequence.value), cursor)


def make_walk(walk: Walk) -> Var:
    return _virtual(walk.real.value, walk)


def make_adapter(kind: Any, state: Var) -> Var:
    return _virtual(kind.blank(), Adapter(kind, state))


def real_iterator(trace: Trace, state: Any) -> Var:
    """The C iterator that is in this state. What the state refers to must be real already."""
    if type(state) is Walk:
        return state.real
    if type(state) is Adapter:
        return trace.create(state.kind.real, state.state)
    if type(state) is Cursor:
        return trace.create(_positioned, literal(state.make), state.sequence, state.index)
    frame, state.frame = state.frame, None
    names = state.names
    if frame is None:
        return trace.create(_finished, *names)
    parts = frame_parts(trace, frame)
    return trace.create(instructions.resume_generator, *parts, literal(state.state), *names)


def _positioned(make: Callable[..., Any], sequence: Any, index: int) -> Any:
    iterator = make(sequence)
    iterator.__setstate__(index)
    return iterator


def _finished(name: str, qualname: str) -> Any:
    generator: Any = _nothing()
    generator.__name__, generator.__qualname__ = name, qualname
    generator.close()
    return generator


def frame_parts(trace: Trace, frame: Frame) -> list[Var]:
    """The arguments that describe a frame to `instructions.resume`."""
    slots, stack = make_list(trace, list(frame.slots)), make_list(trace, list(frame.stack))
    place = literal(frame.program), literal(frame.pc)
    return [*place, frame.globals, slots, stack, frame.handled or NONE]
