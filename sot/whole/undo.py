"""Putting the program's own objects back as they were before a rehearsal wrote to them."""

import re
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from sot.executor.python import mappings, sequences
from sot.executor.python.fields import class_dict
from sot.executor.table import kind_of
from sot.trace.codegen import describe
from sot.trace.values import Var

_MISSING = object()


def spell(owner: Var, suffix: str) -> str:
    """Name a place in the user's terms, such as `self.count`."""
    if owner.fresh:
        name = "an object.__dict__" if "__" in owner.symbol.form else f"a {kind_of(owner)}"
    else:
        name = describe(owner.symbol).replace("<callee>.__self__", "self")
    return re.sub(r"\.(?:__dict__|_buffers|_parameters)\['(\w+)'\]$", r".\1", name + suffix)


def subscript(key: Var) -> str:
    return f"[{key.value!r}]" if type(key.value) in (str, int) else "[...]"


class Undo:
    def __init__(self) -> None:
        self._steps: dict[Hashable, tuple[str | None, Var, Callable[[], bool]]] = {}
        self._classes: dict[int, type] = {}

    def note(self, var: Var, key: Any) -> None:
        """Remember what a write to an outer object is about to replace. `key` is `touch`'s."""
        real = var.value
        if type(key) is tuple or type(key) is str:
            descriptor = key[0].value if type(key) is tuple else getattr(type(real), str(key))
            mark: Hashable = id(real), id(descriptor)
            if mark not in self._steps:
                self._steps[mark] = f".{descriptor.__name__}", var, _member(real, descriptor)
        elif sequences.is_sequence(var):
            if id(real) not in self._steps:
                self._steps[id(real)] = "", var, _sequence(real, sequences.base_of(var))
        else:
            base = mappings.base_of(var)
            if id(real) not in self._steps and base is not set:
                self._steps[id(real)] = None, var, _order(real, base)
            if (mark := (id(real), key.value)) not in self._steps:
                self._steps[mark] = subscript(key), var, self._entry(real, base, key.value)

    def note_class(self, cls: type) -> None:
        """A class must be written through `setattr`, or CPython's caches go stale."""
        self._classes[id(class_dict(cls))] = cls

    def run(self) -> list[str]:
        """Undo everything, and name the places that were left changed."""
        changed = []
        while self._steps:
            suffix, var, restore = self._steps.popitem()[1]
            if restore() and suffix is not None:
                changed.append(spell(var, suffix))
        return changed[::-1]

    def _entry(self, real: Any, base: Any, key: Any) -> Callable[[], bool]:
        def read() -> Any:
            return set.__contains__(real, key) if base is set else dict.get(real, key, _MISSING)

        def restore() -> bool:
            if read() is old:
                return False
            if base is set:
                (set.add if old else set.discard)(real, key)
            elif (cls := self._classes.get(id(real))) is not None:
                type.__delattr__(cls, key) if old is _MISSING else type.__setattr__(cls, key, old)
            else:
                base.__delitem__(real, key) if old is _MISSING else base.__setitem__(real, key, old)
            return True

        old = read()
        return restore


def _order(real: Any, base: Any) -> Callable[[], bool]:
    keys = list(base.__iter__(real))

    def restore() -> bool:
        now = list(base.__iter__(real))
        if len(now) != len(keys) or all(a is b for a, b in zip(now, keys, strict=True)):
            return False
        for key in keys:
            value = dict.get(real, key)
            (OrderedDict if base is OrderedDict else dict).__delitem__(real, key)
            base.__setitem__(real, key, value)
        return True

    return restore


def _sequence(real: Any, base: Any) -> Callable[[], bool]:
    items = list(base.__iter__(real))

    def restore() -> bool:
        now = list(base.__iter__(real))
        if len(now) == len(items) and all(a is b for a, b in zip(now, items, strict=True)):
            return False
        base.clear(real)
        base.extend(real, items)
        return True

    return restore


def _member(real: Any, descriptor: Any) -> Callable[[], bool]:
    def read() -> Any:
        try:
            return descriptor.__get__(real)
        except (AttributeError, ValueError):
            return _MISSING

    def restore() -> bool:
        if read() is old:
            return False
        descriptor.__delete__(real) if old is _MISSING else descriptor.__set__(real, old)
        return True

    old = read()
    return restore
