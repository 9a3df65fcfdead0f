"""Opcodes that no C callable stands for, as plain Python.

The executor traces these like user code, so none may use the syntax that it implements. An error
that replaces another is raised after the `except` block, because CPython does not chain the two.
"""

import builtins
import sys
from collections.abc import Iterator
from types import CoroutineType, GeneratorType
from typing import Any

from sot.instructions import errors
from sot.instructions.versions import VERSION

_SEQUENCE_FLAG = 1 << 5
_MAPPING_FLAG = 1 << 6
_MATCH_SELF_FLAG = 1 << 22
_CHAINED_KEY_ERROR_ESCAPES = VERSION < (3, 12)


class Sentinel:
    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name


DONE = Sentinel("DONE")
"""Stands for no value: an exhausted iterator, or a missing attribute."""


# Iteration


def advance(iterator: Iterator[Any]) -> Any:
    return next(iterator, DONE)


def unpack_sequence(value: Any, count: int) -> tuple[Any, ...]:
    if (type(value) is tuple or type(value) is list) and len(value) == count:
        return tuple(value)
    iterator = _iterate_to_unpack(value)
    items = _take(iterator, count)
    if len(items) < count:
        raise errors.too_few_values(count, len(items))
    if next(iterator, DONE) is not DONE:
        raise errors.too_many_values(value, count)
    return tuple(items)


def unpack_starred(value: Any, before: int, after: int) -> tuple[Any, ...]:
    iterator = _iterate_to_unpack(value)
    items = _take(iterator, before)
    rest = list(iterator) if len(items) == before else []
    if len(items) + len(rest) < before + after:
        raise errors.too_few_values(f"at least {before + after}", len(items) + len(rest))
    split = len(rest) - after
    return tuple(items + [rest[:split]] + rest[split:])


def _take(iterator: Iterator[Any], count: int) -> list[Any]:
    items: list[Any] = []
    while len(items) < count:
        item = next(iterator, DONE)
        if item is DONE:
            break
        items.append(item)
    return items


def _iterate_to_unpack(value: Any) -> Iterator[Any]:
    try:
        return iter(value)
    except TypeError:
        if not _has_no_way_to_iterate(value):
            raise
    raise TypeError(f"cannot unpack non-iterable {errors.type_name(value)} object")


def _has_no_way_to_iterate(value: Any) -> bool:
    if _lookup(type(value), "__iter__") is not DONE:
        return False
    try:
        iter(value)
    except TypeError:
        return True
    return False


def delegate_to(iterable: Any) -> Any:
    """The receiver of a `yield from`."""
    if type(iterable) is GeneratorType:
        return iterable
    if type(iterable) is CoroutineType:
        raise TypeError("cannot 'yield from' a coroutine object in a non-coroutine generator")
    return iter(iterable)


def send(receiver: Any, value: Any) -> tuple[bool, Any]:
    """One turn of a `yield from`: whether it is over, and what it returned or yielded."""
    try:
        return False, next(receiver) if value is None else receiver.send(value)
    except StopIteration as stop:
        return True, stop.value


# Displays


def build_map(*keys_and_values: Any) -> dict[Any, Any]:
    result = dict()
    for position in range(0, len(keys_and_values), 2):
        result[keys_and_values[position]] = keys_and_values[position + 1]
    return result


def build_set(*items: Any) -> set[Any]:
    return set(items)


def build_string(*parts: str) -> str:
    return "".join(parts)


def build_template(template: type, strings: tuple[str, ...], fields: tuple[Any, ...]) -> Any:
    parts = [strings[0]]
    for position in range(len(fields)):
        parts += fields[position], strings[position + 1]
    return template(*parts)


def list_extend(target: list[Any], iterable: Any) -> None:
    try:
        return target.extend(iterable)
    except TypeError:
        if not _has_no_way_to_iterate(iterable):
            raise
    raise TypeError(f"Value after * must be an iterable, not {errors.type_name(iterable)}")


def dict_update(target: dict[Any, Any], mapping: Any) -> None:
    try:
        if _is_read_as_dict(mapping):
            return target.update(mapping if type(mapping) is dict else dict.items(mapping))
        for key in _keys(mapping):
            target[key] = mapping[key]
        return None
    except AttributeError:
        pass
    raise TypeError(f"'{errors.type_name(mapping)}' object is not a mapping")


def dict_merge(target: dict[Any, Any], mapping: Any, function: Any) -> None:
    """Add `**mapping` to the keyword arguments of a call of `function`."""
    try:
        as_dict = _is_read_as_dict(mapping)
        for key in dict.keys(mapping) if as_dict else _keys(mapping):
            if key in target:
                raise KeyError(key)
            target[key] = dict.__getitem__(mapping, key) if as_dict else mapping[key]
        return
    except AttributeError:
        problem = f"argument after ** must be a mapping, not {errors.type_name(mapping)}"
    except KeyError as error:
        if len(error.args) != 1 or (_CHAINED_KEY_ERROR_ESCAPES and error.__context__ is not None):
            raise
        problem = f"got multiple values for keyword argument '{error.args[0]!s}'"
    raise TypeError(f"{errors.function_name(function)} {problem}")


def _is_read_as_dict(mapping: Any) -> bool:
    """Whether `**` bypasses this mapping's `keys` and `__getitem__`."""
    cls = type(mapping)
    return cls is dict or (issubclass(cls, dict) and _lookup(cls, "__iter__") is dict.__iter__)


def _keys(mapping: Any) -> list[Any]:
    keys = mapping.keys()
    try:
        iterator = iter(keys)
    except TypeError:
        pass
    else:
        return keys if type(keys) is list else list(iterator)
    owner, kind = errors.type_name(mapping), errors.type_name(keys)
    raise TypeError(f"{owner}.keys() returned a non-iterable (type {kind})")


# Attributes


def _lookup(cls: type, name: str) -> Any:
    for base in cls.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return DONE


def load_special(owner: Any, name: str) -> Any:
    """The bound special method that the type of `owner` defines, or DONE."""
    method = _lookup(type(owner), name)
    bind = _lookup(type(method), "__get__")
    return method if bind is DONE else bind(method, owner, type(owner))


def context_method(manager: Any, name: str) -> Any:
    """The `__enter__` or `__exit__` of a `with` statement."""
    method = load_special(manager, name)
    if method is DONE:
        cls = type(manager)
        is_asynchronous = all(
            hasattr(type(_lookup(cls, other)), "__get__") for other in ("__aenter__", "__aexit__")
        )
        raise errors.not_a_context_manager(manager, name, is_asynchronous)
    return method


def load_super_attr(
    super_callable: Any, cls: Any, self: Any, name: str, two_arguments: bool
) -> Any:
    if two_arguments or super_callable is super:
        return getattr(super_callable(cls, self), name)
    return getattr(super_callable(), name)


def load_build_class() -> Any:
    return builtins.__build_class__


# Exceptions


def _is_exception_class(value: Any) -> bool:
    return issubclass(type(value), type) and issubclass(value, BaseException)


def exception_matches(error: BaseException, kinds: Any) -> bool:
    matches = False
    for kind in kinds if issubclass(type(kinds), tuple) else (kinds,):
        if not _is_exception_class(kind):
            raise TypeError(
                "catching classes that do not inherit from BaseException is not allowed"
            )
        # `except` ignores __subclasscheck__, so issubclass would be wrong.
        for base in type(error).__mro__:
            if base is kind:
                matches = True
    return matches


def make_exception(value: Any) -> BaseException:
    return _instantiate(value, "exceptions must derive from BaseException")


def make_exception_from(value: Any, cause: Any) -> BaseException:
    error = make_exception(value)
    if cause is not None:
        cause = _instantiate(cause, "exception causes must derive from BaseException")
    # `raise` bypasses __setattr__, which a frozen dataclass overrides.
    object.__setattr__(error, "__cause__", cause)
    return error


def _instantiate(value: Any, complaint: str) -> Any:
    if issubclass(type(value), BaseException):
        return value
    if not _is_exception_class(value):
        raise TypeError(complaint)
    error = value()
    if not issubclass(type(error), BaseException):
        raise TypeError(
            f"calling {value!r} should have returned an instance of BaseException,"
            f" not {type(error)!r}"
        )
    return error


# Imports


def import_name(name: str, globals: dict[str, Any], fromlist: Any, level: int) -> Any:
    scope = globals.get("__builtins__", builtins)
    if not isinstance(scope, dict):
        scope = scope.__dict__
    if "__import__" not in scope:
        raise ImportError("__import__ not found")
    return scope["__import__"](name, globals, None, fromlist, level)


def import_from(module: Any, name: str) -> Any:
    value = getattr(module, name, DONE)
    if value is DONE:
        # During a circular import, a submodule is in sys.modules before it is an attribute.
        package = getattr(module, "__name__", None)
        if isinstance(package, str):
            value = sys.modules.get(package + "." + name, DONE)
        if value is DONE:
            errors.fail_import(module, name)
    return value


# Pattern matching


def is_sequence(subject: Any) -> bool:
    return type(subject).__flags__ & _SEQUENCE_FLAG != 0


def is_mapping(subject: Any) -> bool:
    return type(subject).__flags__ & _MAPPING_FLAG != 0


def match_keys(subject: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    seen, values = set(), []
    for key in keys:
        if key in seen:
            raise ValueError(f"mapping pattern checks duplicate key ({key!r})")
        seen.add(key)
        value = subject.get(key, DONE)
        if value is DONE:
            return None
        values.append(value)
    return tuple(values)


def match_class(
    subject: Any, cls: Any, positional: int, keywords: tuple[str, ...]
) -> tuple[Any, ...] | None:
    if not issubclass(type(cls), type):
        raise errors.not_a_class_pattern()
    if not isinstance(subject, cls):
        return None
    names = _positional_attributes(cls, positional) if positional else ()
    values = [subject] if len(names) < positional else []
    seen = []
    for name in names + keywords:
        if type(name) is not str:
            kind = errors.type_name(name)
            raise TypeError(f"__match_args__ elements must be strings (got {kind})")
        if name in seen:
            owner = errors.class_name(cls)
            raise TypeError(f"{owner}() got multiple sub-patterns for attribute {name!r}")
        seen.append(name)
        value = getattr(subject, name, DONE)
        if value is DONE:
            return None
        values.append(value)
    return tuple(values)


def _positional_attributes(cls: type, count: int) -> tuple[Any, ...]:
    """The attributes that positional patterns stand for: none if the subject itself is meant."""
    names: Any = getattr(cls, "__match_args__", DONE)
    if names is DONE:
        names, allowed = (), 1 if cls.__flags__ & _MATCH_SELF_FLAG else 0
    elif type(names) is tuple:
        allowed = len(names)
    else:
        owner, kind = errors.class_name(cls), errors.type_name(names)
        raise TypeError(f"{owner}.__match_args__ must be a tuple (got {kind})")
    if count > allowed:
        raise errors.too_many_subpatterns(cls, allowed, count)
    return names[:count]
