"""Turns a code object into a Program.

This reads `co_code` directly: `dis` and `bytecode` each take several times as long just to list
the instructions, and decoding is on the path of every first call.
"""

import dis
from types import CodeType

from sot.instructions.cursor import CodeCursor
from sot.instructions.flow import JUMPS
from sot.instructions.opcodes import Handler, Instruction, Op, Program
from sot.instructions.rules import BY_OPCODE
from sot.instructions.tables import Protected, read_exception_table

CACHE_SIZE = 4096

_EXTENDED_ARG = dis.EXTENDED_ARG

# A program keeps its code alive, so an id in here cannot have passed to another object.
_programs: dict[int, Program] = {}


def decode(code: CodeType) -> Program:
    """The program of this very code object: equal ones may come from different files."""
    program = _programs.get(id(code))
    if program is None:
        if len(_programs) >= CACHE_SIZE:
            # Working on a copy of the keys makes this safe from other threads without a lock.
            for oldest in list(_programs)[: CACHE_SIZE // 4]:
                _programs.pop(oldest, None)
        program = _programs.setdefault(id(code), _decode(code))
    return program


def is_decoded(code: CodeType) -> bool:
    return id(code) in _programs


def _decode(code: CodeType) -> Program:
    at = CodeCursor(code)
    index_at = _apply_rules(at)
    instructions = at.instructions
    for instruction in instructions:
        if instruction.op in JUMPS:
            instruction.arg = index_at[instruction.arg]
    if code.co_exceptiontable:
        _attach_handlers(instructions, index_at, code.co_exceptiontable)
    return Program(code, instructions, at.slot_names)


def _apply_rules(at: CodeCursor) -> dict[int, int]:
    """Fill `at.instructions`, and return the index that each opcode's offset stands for."""
    raw, instructions = at.raw, at.instructions
    index_at = {}
    line = at.code.co_firstlineno
    high_bits = 0
    in_prefix = False
    for start, end, own_line in at.code.co_lines():
        line = own_line or line
        for offset in range(start, end, 2):
            number = raw[offset]
            if not number:
                continue
            index_at[offset] = len(instructions)
            at.offset = offset
            if not in_prefix:
                at.origin = offset
            arg = high_bits | raw[offset + 1]
            high_bits = arg << 8 if number == _EXTENDED_ARG else 0
            steps = BY_OPCODE[number](at, arg)
            in_prefix = steps is None
            if steps:
                resumable = at.started
                for op, operand in steps:
                    instructions.append(Instruction(op, operand, line, at.origin, resumable, None))
                    resumable = False
    index_at[len(raw)] = len(instructions)
    return index_at


def _attach_handlers(
    instructions: list[Instruction], index_at: dict[int, int], table: bytes
) -> None:
    entries = list(read_exception_table(table))

    def user_handler(entry: Protected) -> Handler | None:
        index = index_at[entry.target]
        first = instructions[index]
        if first.op is Op.UNSUPPORTED and first.arg == "INTRINSIC_STOPITERATION_ERROR":
            return None
        if first.op is Op.UNSUPPORTED and first.arg == "CLEANUP_THROW":
            outer = [other for other in entries if other.start <= entry.target < other.end]
            return user_handler(outer[0]) if outer else None
        return Handler(index, entry.depth, entry.push_offset)

    for entry in entries:
        if handler := user_handler(entry):
            for instruction in instructions[index_at[entry.start] : index_at[entry.end]]:
                instruction.handler = handler
