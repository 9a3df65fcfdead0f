"""Guards that what was unrelated while tracing stays so: local classes, and ids that are keys."""

from collections import defaultdict
from itertools import combinations, product
from types import NoneType

from sot.trace import forms
from sot.trace.symbols import CONST, Constant, Symbol
from sot.trace.trace import Trace
from sot.trace.values import Var, class_dictoffset, class_mro

_LOWEST_ADDRESS = 1 << 16
_MOST_PAIRS = 32
"""Up to here, a guard for each pair is faster than one for them all."""


def note_key(trace: Trace, key: Var) -> None:
    """Note an int that serves as a key: an id of an outer object, or a known number."""
    if key.slots:
        trace.memo.setdefault("id keys", {})[key.value] = key.symbol
    elif key.value >= _LOWEST_ADDRESS:
        trace.memo.setdefault("number keys", set()).add(key.value)


def guard_coincidences(trace: Trace) -> None:
    _guard_ids(trace)
    _guard_classes(trace)


def _guard_ids(trace: Trace) -> None:
    """A known number may be an id that was taken earlier, and so select the same entry."""
    numbers = frozenset(trace.memo.get("number keys", ()))
    if numbers:
        for number, symbol in trace.memo.get("id keys", {}).items():
            if number in numbers:
                trace.guard(forms.EQUALS, symbol, number)
            else:
                trace.guard_that(False, forms.CONTAINS, Constant(numbers), symbol)


def _guard_classes(trace: Trace) -> None:
    """A local class is guarded by structure, which another class of this trace may share."""
    classes: dict[int, tuple[type, Symbol]] = {id(NoneType): (NoneType, Constant(NoneType))}
    for var in trace.objects.values():
        kind = type(var.value)
        if var.cls is None and id(kind) not in classes:
            classes[id(kind)] = kind, Constant(kind)
        if issubclass(kind, type):
            classes[id(var.value)] = var.value, var.symbol
    alike: defaultdict[tuple[int, int], list[Symbol]] = defaultdict(list)
    for cls, symbol in classes.values():
        alike[len(class_mro(cls)), class_dictoffset(cls)].append(symbol)
    for group in alike.values():
        local = [symbol for symbol in group if symbol.stage != CONST]
        fixed = [symbol for symbol in group if symbol.stage == CONST]
        if len(local) * len(group) > _MOST_PAIRS:
            trace.guard(forms.ALL_DISTINCT, tuple(group), len(group))
        else:
            for one, other in [*combinations(local, 2), *product(local, fixed)]:
                trace.guard_that(False, forms.IS, one, other)
