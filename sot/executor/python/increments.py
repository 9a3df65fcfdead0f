"""`count += 1` on outer state. The journal adds to what is there by then, so no thread's is lost.

CPython switches threads at calls and loops, and so not inside the statements that are written here.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from sot.trace.symbols import START, Symbol
from sot.trace.trace import Trace
from sot.trace.values import Var

SIGNS = {operator.add: "+", operator.sub: "-"}


class Sum(NamedTuple):
    """The latest addition or subtraction of two numbers."""

    result: Var
    left: Var
    function: Callable[[Any, Any], Any]
    right: Var


class Increment(NamedTuple):
    sign: str
    symbol: Symbol
    amount: Any
    """What to add to the witness."""


def increment_of(trace: Trace, owner: Var, old: Var | None, new: Var) -> Increment | None:
    """What the store that is under way adds to a number in an outer object, if that is all."""
    latest: Sum | None = trace.latest_sum
    if latest is None or new is not latest.result or old is not latest.left:
        return None
    if owner.symbol.stage > START:
        return None
    sign, right = SIGNS[latest.function], latest.right
    amount = right.value if sign == "+" else -right.value
    trace.note_increment(amount)
    return Increment(sign, right.symbol, amount)
