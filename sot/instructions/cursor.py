"""The state of one decoding pass, as the rules see it."""

import operator
from types import CodeType
from typing import Any

from sot.instructions import semantics
from sot.instructions.opcodes import Instruction, Op

_RETURNS_BOOL = frozenset(
    {
        operator.truth,
        operator.contains,
        semantics.exception_matches,
        semantics.is_mapping,
        semantics.is_sequence,
    }
)


class CodeCursor:
    """A position in a code object, with what has been decoded before it."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.raw = code.co_code
        self.names = code.co_names
        self.constants = code.co_consts
        self.slot_names = code.co_varnames
        self.cell_slots: frozenset[int] = frozenset()
        if cells := code.co_cellvars + code.co_freevars:
            own = tuple(name for name in code.co_cellvars if name not in self.slot_names)
            self.slot_names += own + code.co_freevars
            self.cell_slots = frozenset(
                slot for slot, name in enumerate(self.slot_names) if name in cells
            )
        self.instructions: list[Instruction] = []
        self.offset = 0
        """Where the current opcode is."""
        self.origin = 0
        """Where CPython must start to run it: at the first of the opcodes folded into it."""
        self.keywords: tuple[str, ...] = ()
        self.started = False
        """Whether the prologue is over."""
        self._targets: set[int] = set()

    def following(self) -> int:
        """The offset of the next opcode, past any inline cache."""
        offset = self.offset + 2
        while offset < len(self.raw) and not self.raw[offset]:
            offset += 2
        return offset

    def target(self, units: int) -> int:
        """The offset that a relative jump reaches."""
        offset = self.following() + 2 * units
        self._targets.add(offset)
        return offset

    def take_constant(self) -> Any:
        """Fold the LOAD_CONST before this opcode into it."""
        load = self.instructions.pop()
        self.origin = load.origin
        return load.arg

    def top_is_bool(self) -> bool:
        """Whether every path to this opcode leaves an exact bool on top of the stack."""
        last = self.instructions[-1]
        if last.op is Op.APPLY:
            if last.arg.function not in _RETURNS_BOOL:
                return False
        elif last.op is not Op.IS and last.op is not Op.NOT:
            return False
        # The compiler never jumps backwards into an expression, so all targets here are known.
        return self._targets.isdisjoint(range(last.origin + 2, self.offset + 2, 2))
