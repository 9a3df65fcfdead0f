"""The one table of callables that are not simply inlined. A C callable not in it is a break.

A handler takes the executor and the call's arguments as Vars. It returns the result, or None
after pushing a frame that will produce it. It may raise Break only before it has had an effect.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from sot.trace.signals import Break
from sot.trace.values import Var

Result = Var | None
Keywords = dict[str, Var]
Handler = Callable[..., Result]
H = TypeVar("H", bound=Handler)

NO_KEYWORDS: Keywords = {}
MOST_ITEMS = 4096
"""A container with more items is cheaper to leave to CPython than to follow."""

HANDLERS: dict[int, Handler] = {}
_alive: list[Any] = []


def register(function: Any, handler: Handler) -> None:
    _alive.append(function)
    HANDLERS[id(function)] = handler


def native(*functions: Any) -> Callable[[H], H]:
    """Register `handler(executor, *arguments)`."""

    def decorate(handler: H) -> H:
        for function in functions:
            register(function, handler)
        return handler

    return decorate


def native_family(*functions: Any) -> Callable[[H], H]:
    """Register `handler(function, executor, *arguments)`."""

    def decorate(handler: H) -> H:
        for function in functions:
            register(function, partial(handler, function))
        return handler

    return decorate


def alias(polyfill: Callable[..., Any], *functions: Any) -> None:
    """Trace a plain-Python version in place of these, for calls without keywords."""
    for function in functions:
        register(function, lambda ex, *args: ex.run(polyfill, *args))


def methods(owners: type | tuple[type, ...], names: str) -> list[Any]:
    """The C methods that these classes themselves define under these names."""
    classes = owners if isinstance(owners, tuple) else (owners,)
    return [vars(cls)[name] for cls in classes for name in names.split() if name in vars(cls)]


def unsupported(what: str) -> Break:
    return Break("unsupported", f"{what} is not traced")


def kind_of(var: Var) -> str:
    name: str = type.__dict__["__name__"].__get__(type(var.value))
    return name
