"""Sizes, strides and offsets, and the ways to ask about them.

In a general plan they are expressions. A plan is valid wherever its conditions hold, so each
question says what its answer is used for. Comparing or hashing whole views and accesses needs none
of them: as with `known`, only a match may be relied on.
"""

import math
import threading
from collections.abc import Iterable, Sequence
from typing import Any, Self, TypeAlias

from sot.ir.expressions import Expr, evaluate, negation, variable

Size: TypeAlias = int | Expr
Claim: TypeAlias = bool | Expr

_SLACK = 4
"""How far a size may stray beyond a threshold before a choice that rests on it is made again."""


class _Current(threading.local):
    example: "Example"


_current = _Current()


class Example:
    """One call's values of the variables. Inside `with`, they answer this thread's questions."""

    def __init__(self, values: Sequence[int] = ()) -> None:
        self.conditions: dict[Expr, None] = {}
        """The claims that the answers so far rest on."""
        self.pins: dict[Expr, str] = {}
        """The sizes whose exact value was needed, and by what."""
        self.asker = ""
        self.values: list[int] = []
        self.memo: dict[Expr, Any] = {}
        self._outer: Any = None
        for value in values:
            self.add_variable(value)

    def add_variable(self, value: int) -> Expr:
        new = variable(len(self.values))
        self.values.append(value)
        self.memo[new] = value
        return new

    def assume(self, claim: Claim) -> None:
        if isinstance(claim, Expr) and claim.op == "and_":
            for part in claim.args:
                self.assume(part)
        elif isinstance(claim, Expr):
            self.conditions[claim] = None

    def __enter__(self) -> Self:
        self._outer, _current.example = vars(_current).get("example"), self
        return self

    def __exit__(self, *error: object) -> None:
        _current.example, self._outer = self._outer, None


def known(claim: Claim) -> bool:
    """Whether the claim is certain without a condition. False must be a safe answer."""
    return claim is True


def require(claim: Claim) -> bool:
    """Whether the claim holds. The answer, either way, becomes a condition of the plan."""
    if not isinstance(claim, Expr):
        return claim
    example = _current.example
    answer: bool = evaluate(claim, example.memo)
    example.assume(claim if answer else negation(claim))
    return answer


def hint(size: Any) -> Any:
    """The value in the present example, for orders and guesses on which only speed depends."""
    return evaluate(size, _current.example.memo) if type(size) is Expr else size


def exceeds(size: Size, limit: int) -> bool:
    """A threshold on which only speed depends. The plan holds while it is roughly right."""
    answer: bool = hint(size) > limit
    require(size * _SLACK > limit if answer else size <= limit * _SLACK)
    return answer


def is_empty(sizes: Iterable[Size]) -> bool:
    return require(product(sizes) == 0)


def product(sizes: Iterable[Any]) -> Size:
    found: Size = math.prod(sizes)
    return found


def dense_count(sizes: Sequence[Size], strides: Sequence[Size]) -> Size | None:
    """How many elements these dimensions have, if they are known to lie as one dense run."""
    count: Size = 1
    for size, stride in zip(sizes[::-1], strides[::-1], strict=True):
        if not (known(size == 1) or known(stride == count)):
            return None
        count *= size
    return count


def may_overlap(dims: Iterable[tuple[Size, Size]]) -> bool:
    """Whether two elements of these sizes and strides may have one place."""
    reach: Size = 0
    for size, stride in sorted(dims, key=lambda dim: hint(dim[1])):
        if not known(size <= 1):
            if require(stride <= reach):
                return True
            reach += (size - 1) * stride
    return False


def pinned(size: Any) -> Any:
    """The exact value, for unrolling or for a kernel with no rule. The plan holds for no other."""
    if type(size) is not Expr:
        return size
    if size.kind is bool:
        return require(size)
    require(size == (value := hint(size)))
    _current.example.pins.setdefault(size, _current.example.asker)
    return value
