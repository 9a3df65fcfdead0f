"""Plain Python that only the whole-graph executor traces."""

from collections.abc import Callable
from typing import Any

from sot.executor import callees

callees._POLYFILLS.add(__name__)


def print_later(*args: Any, sep: Any = None, end: Any = None, **options: Any) -> None:
    parts = [str(arg) for arg in args]
    emit((" " if sep is None else sep).join(parts) + ("\n" if end is None else end), **options)


def emit(text: str, file: Any = None, flush: bool = False) -> None:
    print(text, end="", file=file, flush=flush)


def emit_all(texts: list[str], file: Any) -> None:
    for text in texts:
        emit(text, file)


def call_both_ways(function: Callable[..., Any], where: Any, args: Any, kwargs: Any) -> Any:
    """Make a call that needs the exact value of the bool at this position or keyword."""
    if kwargs[where] if type(where) is str else args[where]:
        return _call_with(True, function, where, args, kwargs)
    return _call_with(False, function, where, args, kwargs)


def _call_with(flag: bool, function: Callable[..., Any], where: Any, args: Any, kwargs: Any) -> Any:
    if type(where) is str:
        return function(*args, **{**kwargs, where: flag})
    return function(*args[:where], flag, *args[where + 1 :], **kwargs)


def call_postponed(mark: object, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Make a call of `enumerate` or `zip` that was put off, and first those among its arguments."""
    given = []
    for arg in args:
        postponed = type(arg) is tuple and len(arg) == 4 and arg[0] is mark
        given.append(call_postponed(*arg) if postponed else arg)
    return function(*given, **kwargs)
