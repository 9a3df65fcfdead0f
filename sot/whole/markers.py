"""The calls that converted code makes. Run by CPython, they leave its meaning as it was.

The executor takes them over. A region starts at a marker whose test depends on tensor values, and
ends at the next `join` or loop head that has the same label in the same frame.
"""

from collections.abc import Callable
from typing import Any

PREFIX = "_dy2st_"
"""What the names of the variables that conversion adds begin with."""
RESULT = PREFIX + "result"


def cond(label: int, test: Any) -> bool:
    """The test of an `if` or of a conditional expression."""
    return bool(test)


def left_of_and(label: int, value: Any) -> Any:
    return value


def left_of_or(label: int, value: Any) -> Any:
    return value


def join(label: int, value: Any = None) -> Any:
    """Where the branches of a `cond` meet."""
    return value


def truth(value: Any) -> bool:
    return bool(value)


def while_loop(label: int, test: Any) -> bool:
    """The test of a `while`."""
    return bool(test)


def for_loop(label: int, iterable: Any, may_stop: bool = False) -> Any:
    """The iterable of a `for`."""
    return iterable


def counted(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A call in the iterable of a `for` that may be one of `enumerate` or `zip`."""
    return function(*args, **kwargs)


def stops(label: int, flag: bool) -> bool:
    """Whether a `for` ends after this turn."""
    return flag


def skipping() -> bool:
    """This path has met a `break` or `continue`, so it may lack variables that others have."""
    return True


def returning() -> bool:
    """This path has met a `return`, so its variables no longer matter."""
    return True


def swallowed() -> None:
    """This path ends the function only because a `with` has swallowed an exception."""


def unset() -> Any:
    """The result of a function that has not returned yet."""
