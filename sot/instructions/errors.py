"""The errors of the opcodes in `semantics`, worded as the running Python words them."""

from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from sot.instructions.versions import VERSION

_COUNTS_SURPLUS_VALUES = VERSION >= (3, 14)
_ALWAYS_NAMES_MISSED_METHOD = VERSION >= (3, 14)
_PATTERN_HEAD = "class" if VERSION >= (3, 12) else "type"


def class_name(cls: type) -> str:
    """The C-level name of a class, such as `collections.deque`, which no attribute gives."""
    try:
        bool.__new__(cls)
    except TypeError as error:
        return str(error).removeprefix("bool.__new__(").partition("): ")[0]
    return "bool"


def type_name(value: Any) -> str:
    return class_name(type(value))[:200]


def function_name(function: Any) -> str:
    if not hasattr(function, "__qualname__"):
        return str(function)
    module = getattr(function, "__module__", None)
    if module is None or module == "builtins":
        return f"{function.__qualname__}()"
    return f"{module}.{function.__qualname__}()"


def too_few_values(expected: int | str, got: int) -> ValueError:
    return ValueError(f"not enough values to unpack (expected {expected}, got {got})")


def too_many_values(value: Any, expected: int) -> ValueError:
    if _COUNTS_SURPLUS_VALUES and type(value) in (list, tuple, dict) and len(value) > expected:
        return ValueError(f"too many values to unpack (expected {expected}, got {len(value)})")
    return ValueError(f"too many values to unpack (expected {expected})")


def not_a_context_manager(manager: Any, missed: str, is_asynchronous: bool) -> TypeError:
    name, detail = type_name(manager), f" (missed {missed} method)"
    if _ALWAYS_NAMES_MISSED_METHOD:
        cls = type(manager)
        in_scope = cls.__module__ in ("builtins", "__main__")
        name = cls.__qualname__ if in_scope else f"{cls.__module__}.{cls.__qualname__}"
        if is_asynchronous:
            detail += " but it supports the asynchronous context manager protocol."
            detail += " Did you mean to use 'async with'?"
    elif missed == "__enter__":
        detail = ""
    return TypeError(f"'{name}' object does not support the context manager protocol{detail}")


def not_a_class_pattern() -> TypeError:
    return TypeError(f"called match pattern must be a {_PATTERN_HEAD}")


def too_many_subpatterns(cls: type, allowed: int, given: int) -> TypeError:
    noun = "sub-pattern" if allowed == 1 else "sub-patterns"
    return TypeError(f"{class_name(cls)}() accepts {allowed} positional {noun} ({given} given)")


def fail_import(module: Any, name: str) -> NoReturn:
    """Raise the error of a failed `from module import name`.

    Its hints vary even between patch releases, so CPython makes it. A stand-in for the module
    keeps a module-level `__getattr__` from running twice.
    """
    stand_in = ModuleType("") if isinstance(module, ModuleType) else SimpleNamespace()
    vars(stand_in).clear()
    for attribute in ("__name__", "__file__", "__spec__"):
        if attribute in getattr(module, "__dict__", ()):
            setattr(stand_in, attribute, getattr(module, attribute))
    statement = compile("from module import name", __file__, "exec")
    statement = statement.replace(co_names=("module", name))
    exec(statement, {"__builtins__": {"__import__": lambda *arguments: stand_in}})
    raise ImportError(f"cannot import name {name!r}")


def unsupported_operands(sign: str, left: Any, right: Any) -> TypeError:
    names = f"'{type_name(left)[:100]}' and '{type_name(right)[:100]}'"
    if sign in ("<", "<=", ">", ">="):
        return TypeError(f"'{sign}' not supported between instances of {names}")
    return TypeError(f"unsupported operand type(s) for {sign}: {names}")


def as_pair(element: Any, position: int) -> tuple[Any, Any]:
    """Unpack one element of what a dict is updated with, or fail as `dict.update` does."""
    try:
        iterator = iter(element)
    except TypeError:
        items = element
    else:
        items = tuple(iterator)
        if len(items) == 2:
            return items[0], items[1]
    dict([*[(0, 0)] * position, items])
    raise TypeError("cannot convert dictionary update sequence element to a sequence")


def report_unraisable(error: BaseException) -> None:
    """Give `sys.unraisablehook` the error of a generator that was closed by being dropped."""

    def dropped() -> Iterator[None]:
        try:
            yield
        finally:
            raise error

    next(dropped())
