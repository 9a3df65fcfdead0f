"""Builds code that restores a frame and jumps into the middle of a function.

The restoring instructions go in front of the original `co_code`. Jumps are relative and the slots
keep their places, so the original needs no change beyond shifting its exception table.

The values arrive as one list in an extra free variable, which is emptied at once. That leaves the
signature alone, which a bare `super()` and debuggers read, and nothing shows in `locals()`.
"""

import inspect
from types import CodeType
from typing import Literal

from sot.instructions.flow import offset_positions
from sot.instructions.opcodes import Program
from sot.instructions.tables import (
    Location,
    Protected,
    read_exception_table,
    write_exception_table,
    write_location_table,
)

GeneratorState = Literal["created", "suspended", "running"]

_PAYLOAD = ".frame"
_SCRATCH_DEPTH = 2


class _Assembler:
    def __init__(self) -> None:
        self.raw = bytearray()
        self.protected: list[Protected] = []

    def emit(self, name: str, *arg: int) -> None:
        # Deferred: it is slow to import, and may refuse a Python that is newer than it.
        from bytecode import ConcreteInstr

        instruction = ConcreteInstr(name, *arg)
        self.raw += instruction.assemble() + bytes(2 * instruction.use_cache_opcodes())

    def replace_with_top(self, depth: int) -> None:
        """Pop a value, and put it in place of the one then at `depth`."""
        self.emit("SWAP", depth + 1)
        self.emit("POP_TOP")

    def push_offset(self, stack_size: int, exception: int) -> None:
        """Push an offset as a handler gets it. From 3.14 that is no object, so really unwind."""
        self.emit("LOAD_CONST", exception)
        start = len(self.raw)
        self.emit("RERAISE", 0)
        self.protected.append(Protected(start, len(self.raw), len(self.raw), stack_size, True))
        self.emit("POP_TOP")


def build_resume_code(
    program: Program, index: int, state: GeneratorState, nulls: tuple[bool, ...]
) -> CodeType:
    """Code that takes over at instruction `index`.

    Its last free variable must hold a list of: the handled exception or None, the slots that are
    not free variables, and the stack from the top down. `nulls` says which of those are NULL.
    A suspended generator runs its `yield` again, so it must be advanced once.
    """
    code = program.code
    stack_nulls = nulls[1 + len(program.slot_names) - len(code.co_freevars) :]
    entry = program.instructions[index if state == "running" else index - 1]
    if state == "running" and not entry.resumable:
        raise ValueError(f"instruction {index} of {code.co_qualname} is not resumable")
    none, exception = len(code.co_consts), len(code.co_consts) + 1

    out = _Assembler()
    _restore_frame(out, program, state, nulls)
    header_size = len(out.raw)
    if state == "running":
        for position in offset_positions(program, index):
            out.push_offset(len(stack_nulls), exception)
            out.replace_with_top(len(stack_nulls) - position)
    elif state == "suspended":
        out.emit("LOAD_CONST", none)
    out.emit("JUMP_FORWARD", 1 + entry.origin // 2)
    # Lines are stored as differences: this dead NOP steps back to where the original table starts.
    out.emit("NOP")

    shift = len(out.raw)
    first = Location(code.co_firstlineno)
    spans = [(header_size, first), (shift - header_size - 2, Location(entry.line)), (2, first)]
    shifted = [
        Protected(start + shift, end + shift, target + shift, depth, push_offset)
        for start, end, target, depth, push_offset in read_exception_table(code.co_exceptiontable)
    ]
    return code.replace(
        co_code=bytes(out.raw) + code.co_code,
        co_consts=(*code.co_consts, None, Exception()),
        co_freevars=(*code.co_freevars, _PAYLOAD),
        co_stacksize=max(code.co_stacksize, len(nulls)) + _SCRATCH_DEPTH,
        co_linetable=write_location_table(code.co_firstlineno, spans) + code.co_linetable,
        co_exceptiontable=write_exception_table(out.protected + shifted),
    )


def _restore_frame(
    out: _Assembler, program: Program, state: GeneratorState, nulls: tuple[bool, ...]
) -> None:
    code = program.code
    stack_start = 1 + len(program.slot_names) - len(code.co_freevars)
    out.emit("COPY_FREE_VARS", len(code.co_freevars) + 1)
    if code.co_flags & inspect.CO_GENERATOR and state != "created":
        out.emit("RETURN_GENERATOR")
        out.emit("POP_TOP")
    out.emit("LOAD_DEREF", len(program.slot_names))
    out.emit("DELETE_DEREF", len(program.slot_names))
    out.emit("UNPACK_SEQUENCE", len(nulls))
    out.emit("POP_TOP" if nulls[0] else "POP_EXCEPT")
    _restore_slots(out, program, nulls[1:stack_start])
    for depth, is_null in enumerate(nulls[stack_start:], 1):
        if is_null:
            out.emit("PUSH_NULL")
            out.replace_with_top(depth)
    if state != "created":
        # Trace functions get their "call" event here, and see the restored variables.
        out.emit("RESUME", 0)


def _restore_slots(out: _Assembler, program: Program, nulls: tuple[bool, ...]) -> None:
    code = program.code
    parameters = code.co_argcount + code.co_kwonlyargcount
    parameters += (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    for slot, is_null in enumerate(nulls):
        if is_null:
            out.emit("POP_TOP")
            if slot < parameters:
                out.emit("DELETE_FAST", slot)
            continue
        if program.slot_names[slot] in code.co_cellvars:
            # Until 3.13, `f_locals` looks inside a cell only if its MAKE_CELL comes earlier.
            out.emit("MAKE_CELL", slot)
        out.emit("STORE_FAST", slot)
