"""Guards that objects which were distinct while tracing stay so, where it matters."""

from collections import defaultdict
from collections.abc import Iterable

from sot.trace import forms
from sot.trace.symbols import CONST, Symbol
from sot.trace.trace import Trace
from sot.trace.values import TENSORS, Entries, Items, Var


def guard_distinct(trace: Trace) -> None:
    """A read is valid only if no write through another source could have reached it."""
    if trace.written:
        readers: defaultdict[int, list[Var]] = defaultdict(list)
        for var in trace.objects.values():
            readers[_family(var)].append(var)
        writers: defaultdict[int, list[Var]] = defaultdict(list)
        for var in trace.written.values():
            if type(var.value) not in TENSORS:
                writers[_family(var)].append(var)
        for family, written in writers.items():
            _guard_family(trace, written, readers[family])
    if any(type(var.value) in TENSORS for var in trace.written.values()):
        _all_distinct(trace, trace.grad_owners.values())
    for keyed in trace.keyed.values():
        _all_distinct(trace, keyed.values())


def _family(var: Var) -> int:
    """Objects of different families cannot be one, since their types are guarded."""
    return id(type(var.value)) if var.cls is None else 0


def _guard_family(trace: Trace, written: list[Var], candidates: list[Var]) -> None:
    keys: set[object] = set()
    fields: set[object] = set()
    reshaped = False
    for var in written:
        fields.update(var.slots or ())
        if isinstance(var.contents, Entries):
            keys.update(var.contents.written or ())
            reshaped = reshaped or var.contents.complete
    fields.discard("__dict__")
    group = {id(var.value): var.symbol for var in written}
    affected = False
    for var in candidates:
        contents = var.contents
        if isinstance(contents, Entries):
            read = contents.read_any or reshaped or not keys.isdisjoint(contents.found)
        elif isinstance(contents, Items):
            read = contents.read
        else:
            read = False
        if read or not fields.isdisjoint(var.slots or ()):
            group[id(var.value)] = var.symbol
            affected = True
    if affected:
        _all_distinct(trace, group.values())


def _all_distinct(trace: Trace, group: Iterable[Symbol]) -> None:
    symbols = list(group)
    if len(symbols) < 2 or all(symbol.stage == CONST for symbol in symbols):
        return
    if len(symbols) == 2:
        trace.guard_that(False, forms.IS, *symbols)
    else:
        trace.guard(forms.ALL_DISTINCT, tuple(symbols), len(symbols))
