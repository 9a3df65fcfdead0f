"""The order of a set, which follows from its members' hashes and from all that it has held.

The guards read the order of an outer set that the segment has not changed. That of a new set is
fixed if the hashes are. Any other set is gone through in the next segment, where it is outer.
"""

from collections.abc import Iterable

from sot.executor.python.mappings import is_set, keys_of
from sot.trace import forms
from sot.trace.signals import Break
from sot.trace.symbols import START
from sot.trace.trace import Trace
from sot.trace.values import Items, Var


def note_members(target: Var, sources: Iterable[Var], members: Iterable[Var]) -> None:
    """Note that a set is given members, which come from these iterables."""
    entries = target.contents
    if entries.hashed is None:
        return
    entries.hashed += members
    for source in sources:
        if is_set(source) and not (source.known and type(source.value) is frozenset):
            if source.contents.hashed is None:
                entries.hashed = None
                return
            entries.hashed += source.contents.hashed


def in_order(trace: Trace, container: Var) -> list[Var]:
    """The keys of a dict or the members of a set, for code that could tell their order."""
    keys = keys_of(trace, container)
    is_changed = container.fresh or container.contents.written is not None
    if len(keys) > 1 and is_set(container) and is_changed and not _fix_order(trace, container):
        trace.lacks_order(container)
    return keys


def _fix_order(trace: Trace, container: Var) -> bool:
    if container.contents.hashed is None:
        return False
    pending, outer = list(container.contents.hashed), {}
    while pending:
        var = pending.pop()
        if var.known:
            continue
        if var.symbol.stage <= START:
            outer[var.symbol] = hash(var.value)
        elif isinstance(var.value, tuple) and type(var.contents) is Items:
            pending += var.contents.vars()
        else:
            return False
    if outer:
        hashes = tuple(outer.values())
        try:
            trace.ensure_steady(hashes)
        except Break:
            return False
        trace.guard(forms.HAS_HASHES, tuple(outer), hashes)
    return True
