"""The callables that mean something else in a whole graph. The executor asks this table first.

A handler is as in `sot.executor.table`, but may also return `PASS` to leave the call to that one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

H = TypeVar("H", bound=Callable[..., Any])

PASS: Any = object()
HANDLERS: dict[int, Callable[..., Any]] = {}
_alive: list[Any] = []


def whole(*functions: Any, family: bool = False) -> Callable[[H], H]:
    """Register `handler(executor, *arguments)`. A family's handler first gets the function."""

    def decorate(handler: H) -> H:
        for function in functions:
            _alive.append(function)
            HANDLERS[id(function)] = partial(handler, function) if family else handler
        return handler

    return decorate
