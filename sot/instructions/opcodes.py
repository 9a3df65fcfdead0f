"""The one instruction set that every Python's bytecode is decoded to.

A CPython instruction becomes one or more of these. Between two CPython instructions the value
stack and the local slots are laid out exactly as in CPython, so that a frame can be handed back.
Whatever may run user code is a call (`APPLY`, `CALL`, `CALL_EX`, `LOAD_ATTR`) that pushes one
result and does nothing after it. The executor can therefore inline it or run it as a break.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum, auto
from types import CodeType
from typing import Any, NamedTuple


class Op(IntEnum):
    """Comments give the argument, then the effect on the stack, whose top is on the right."""

    NOP = 0
    POP_TOP = auto()
    COPY = auto()  # depth, where 1 is the top
    SWAP = auto()  # depth
    PUSH_NULL = auto()  # how many values stay above the NULL: 0 or 1
    LOAD_CONST = auto()  # value
    LOAD_FAST = auto()  # slot; raises if unbound
    LOAD_SLOT = auto()  # slot; pushes it as it is, be it a cell or NULL
    STORE_FAST = auto()  # slot; storing NULL unbinds it
    DELETE_FAST = auto()  # slot; raises if unbound
    MAKE_CELL = auto()  # slot
    COPY_FREE_VARS = auto()  # count; fills the last slots from the function's closure
    LOAD_DEREF = auto()  # slot
    STORE_DEREF = auto()  # slot
    DELETE_DEREF = auto()  # slot
    LOAD_GLOBAL = auto()  # name
    STORE_GLOBAL = auto()  # name
    DELETE_GLOBAL = auto()  # name
    LOAD_ATTR = auto()  # name; owner -> value
    APPLY = auto()  # an Apply
    CALL = auto()  # (count with keywords, keyword names); two callable slots, arguments -> result
    CALL_EX = auto()  # two callable slots, iterable, dict or NULL -> result
    BUILD_TUPLE = auto()  # count
    BUILD_LIST = auto()  # count
    SPREAD = auto()  # count; exact tuple of that length -> its items, the first on top
    MAKE_FUNCTION = auto()  # names such as "__closure__", deepest first; values, code -> function
    IS = auto()  # whether to invert; left, right -> bool
    NOT = auto()  # exact bool -> bool
    JUMP = auto()  # index
    JUMP_IF_TRUE = auto()  # index; pops an exact bool
    JUMP_IF_FALSE = auto()  # index; pops an exact bool
    JUMP_IF_NONE = auto()  # index; pops
    JUMP_IF_NOT_NONE = auto()  # index; pops
    JUMP_IF_DONE = auto()  # index; if the top is semantics.DONE, pops it and the iterator and jumps
    RETURN_VALUE = auto()
    RETURN_GENERATOR = auto()  # suspends a new generator; the first send pushes None
    YIELD_VALUE = auto()  # whether this is a `yield from`; value -> what is sent
    RAISE = auto()  # pops an exception instance; sets its context and adds a traceback entry
    RAISE_HANDLED = auto()  # a bare `raise`
    RERAISE = auto()  # pops an exception instance and unwinds with it unchanged
    PUSH_EXC_INFO = auto()  # exception -> the one handled before or None, exception
    POP_EXCEPT = auto()  # pops the exception, or None, that is handled from now on
    UNSUPPORTED = auto()  # the opcode's name; the frame goes to CPython


class Literal(NamedTuple):
    """A constant operand of an Apply."""

    value: Any


class FrameGlobals:
    """Stands for the frame's globals among the operands of an Apply."""


GLOBALS = FrameGlobals()


class Apply(NamedTuple):
    """Call `function`, drop `pops` values from the stack, and push the result.

    An int operand is a depth in the stack before the drop, where 1 is the top.
    """

    function: Callable[..., Any]
    operands: tuple[int | Literal | FrameGlobals, ...]
    pops: int


class Handler(NamedTuple):
    """Where an exception goes: cut the stack to `depth`, push an offset if asked, push it, jump."""

    index: int  # type: ignore[assignment]
    depth: int
    push_offset: bool


@dataclass(slots=True)
class Instruction:
    op: Op
    arg: Any
    line: int
    origin: int
    """The byte offset of the CPython instruction that this one came from."""
    resumable: bool
    """Whether CPython can take the frame over here, by `resume`."""
    handler: Handler | None


@dataclass(slots=True, eq=False)
class Program:
    """A decoded code object."""

    code: CodeType
    instructions: list[Instruction]
    slot_names: tuple[str, ...]
    """Locals, cells and free variables, in CPython's order."""
    derived: dict[Any, Any] = field(default_factory=dict, repr=False)
    """Liveness, resume code and stub code, made on demand and dropped with the program."""
