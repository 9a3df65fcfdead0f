"""Hands a frame that the executor has run partway to CPython."""

from collections.abc import Callable, Generator, Iterator
from functools import partial
from types import CellType, FunctionType
from typing import Any

from sot.instructions.opcodes import Program
from sot.instructions.prefix import GeneratorState, build_resume_code
from sot.instructions.semantics import Sentinel

NULL = Sentinel("NULL")
"""An unbound slot, or a NULL on the stack."""


def resume(
    program: Program,
    index: int,
    globals: dict[str, Any],
    slots: list[Any],
    stack: list[Any],
    handled: BaseException | None,
) -> Any:
    """Run the rest of a plain function's frame from resumable instruction `index`.

    The frame takes the values over: `slots` and `stack` are left empty.
    """
    run = resumer(program, index, globals, slots, stack, handled)
    del handled
    return run()


def resumer(
    program: Program,
    index: int,
    globals: dict[str, Any],
    slots: list[Any],
    stack: list[Any],
    handled: BaseException | None,
) -> Callable[[], Any]:
    """`resume` as a callable to call once. Unless `handled` is set, it adds no frame of its own."""
    function = _make_function(program, index, globals, slots, stack, handled, "running")
    return function if handled is None else partial(_call_isolated, function)


def resume_generator(
    program: Program,
    index: int,
    globals: dict[str, Any],
    slots: list[Any],
    stack: list[Any],
    handled: BaseException | None,
    state: GeneratorState,
    name: str,
    qualname: str,
) -> Generator[Any, Any, Any]:
    """Make a real generator of a generator's frame, leaving `slots` and `stack` empty.

    `index` is just after RETURN_GENERATOR if "created", just after a YIELD_VALUE if "suspended",
    and any resumable instruction if "running"; the first `next` then goes on from there.
    """
    generator = _make_function(program, index, globals, slots, stack, handled, state)()
    generator.__name__ = name
    generator.__qualname__ = qualname
    if state == "suspended":
        next(generator)
    return generator


def _make_function(
    program: Program,
    index: int,
    globals: dict[str, Any],
    slots: list[Any],
    stack: list[Any],
    handled: BaseException | None,
    state: GeneratorState,
) -> FunctionType:
    original = program.code
    own_slots = len(slots) - len(original.co_freevars)
    values = [NULL if handled is None else handled, *slots[:own_slots], *reversed(stack)]
    # CPython takes for granted that a free variable has a cell, even one that is never read again.
    closure = [CellType() if cell is NULL else cell for cell in slots[own_slots:]]
    key = (index, state, tuple([value is NULL for value in values]))
    code = program.derived.get(key)
    if code is None:
        code = program.derived[key] = build_resume_code(program, *key)
    positional = original.co_argcount
    function = FunctionType(code, globals, None, (None,) * positional, (*closure, CellType(values)))
    if original.co_kwonlyargcount:
        names = program.slot_names[positional : positional + original.co_kwonlyargcount]
        function.__kwdefaults__ = dict.fromkeys(names)
    slots.clear()
    stack.clear()
    return function


def _call_isolated(function: Callable[[], Any]) -> Any:
    """Call a frame that will end a handler which it did not begin.

    Plain frames share their handled exception with the caller, so this would overwrite the
    caller's. A generator has its own, and shows the caller's whenever its own is None.
    """
    [(result, stop)] = _outcome(function)
    if stop is None:
        return result
    context = stop.__context__
    try:
        raise stop
    finally:
        stop.__context__ = context
        del stop, context


def _outcome(function: Callable[[], Any]) -> Iterator[tuple[Any, StopIteration | None]]:
    try:
        yield function(), None
    except StopIteration as stop:
        # Leaving a generator would turn it into a RuntimeError.
        yield None, stop
