"""How rules are declared, and the steps that several of them share.

A rule holds for every version that has its opcode, unless `since` or `until` narrows it. It gives
the steps to emit, or None if the opcode is a prefix of the next one. Jumps hold byte offsets,
which the decoder turns into indices.
"""

import operator
from collections.abc import Callable
from typing import Any

from sot.instructions.cursor import CodeCursor
from sot.instructions.opcodes import Apply, FrameGlobals, Literal, Op
from sot.instructions.versions import NEWEST, OLDEST, VERSION

Step = tuple[Op, Any]
Steps = tuple[Step, ...]
Rule = Callable[[CodeCursor, int], Steps | None]
Version = tuple[int, int]

RULES: dict[str, Rule] = {}


def rule(names: str, since: Version = OLDEST, until: Version = NEWEST) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        if since <= VERSION <= until:
            RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def fixed(names: str, *steps: Step, since: Version = OLDEST, until: Version = NEWEST) -> None:
    """Register opcodes whose steps do not depend on their argument."""
    rule(names, since, until)(lambda at, arg: steps)


def lookup(name: str) -> Rule:
    return RULES.get(name) or (lambda at, arg: ((Op.UNSUPPORTED, name),))


def apply(function: Callable[..., Any], *operands: int | Literal | FrameGlobals, pops: int) -> Step:
    return Op.APPLY, Apply(function, operands, pops)


def consume(function: Callable[..., Any], count: int) -> Step:
    """Replace the top `count` values by what `function` makes of them, deepest first."""
    return apply(function, *range(count, 0, -1), pops=count)


POP: Step = (Op.POP_TOP, None)
NOT: Step = (Op.NOT, None)
NULL_ON_TOP: Step = (Op.PUSH_NULL, 0)
TRUTH = consume(operator.truth, 1)
NULL_FOLLOWS_CALLABLE = VERSION >= (3, 13)
NULL_BESIDE_CALLABLE: Step = (Op.PUSH_NULL, 0 if NULL_FOLLOWS_CALLABLE else 1)


def to_bool(at: CodeCursor) -> Steps:
    return () if at.top_is_bool() else (TRUTH,)
