"""Making lists, tuples and deques, and their methods."""

import operator
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from sot.executor.base import Executor
from sot.executor.calls import is_python
from sot.executor.python import polyfills, sequences
from sot.executor.python.classes import allocate
from sot.executor.python.fields import field, special
from sot.executor.python.identity import is_none
from sot.executor.python.iterators import direct_items
from sot.executor.python.pure import as_int, is_plain, pure
from sot.executor.python.sequences import (
    base_of,
    edit,
    item_at,
    items_of,
    make_like,
    make_list,
    make_tuple,
)
from sot.executor.table import Result, methods, native, native_family, unsupported
from sot.instructions import semantics
from sot.trace.signals import Break, Raised
from sot.trace.trace import Trace
from sot.trace.values import FALSE, NONE, TENSORS, Items, Var, literal

Function = Callable[..., Any]
_SEQUENCES = (list, tuple, deque)
_EMPTY = literal(())


def _integer(trace: Trace, var: Var) -> int:
    if trace.use(var) not in (int, bool):
        if (number := as_int(var)) is not None:
            return number.value
        _ensure_not_tensor(var)
        raise unsupported("an index that is not a plain int")
    return trace.pin(var)


def _ensure_not_tensor(index: Var) -> None:
    if type(index.value) in TENSORS:
        raise Break("tensor-value", "this needs a tensor's value")


def _subscript(trace: Trace, key: Var) -> int | slice:
    if trace.use(key) is not slice:
        return _integer(trace, key)
    parts = [field(trace, key, name) for name in ("start", "stop", "step")]
    found = slice(*[None if is_none(trace, part) else _integer(trace, part) for part in parts])
    if found.step == 0:
        raise Break("error", "a slice's step is zero")
    return found


# Making


@native_family(list, tuple, torch.Size)
def _make(kind: type, ex: Executor, iterable: Var = _EMPTY) -> Result:
    trace = ex.trace
    if trace.use(iterable) is kind is tuple:
        return iterable
    items = direct_items(trace, iterable)
    if items is None and is_python(special(trace, iterable, "__len__")):
        return ex.run(polyfills.collect_sized, trace.constant(kind), iterable)
    if items is None and kind is list:
        return ex.run(polyfills.collect, iterable)
    if items is None:
        return ex.run(polyfills.call_collected, trace.constant(kind), iterable)
    if kind is torch.Size and any(trace.use(item) is not int for item in items):
        raise unsupported("a torch.Size of anything but ints")
    return make_like(trace, kind, items)


@native(tuple.__new__)
def _new_tuple(ex: Executor, cls: Var, iterable: Var = _EMPTY) -> Result:
    trace = ex.trace
    items = direct_items(trace, iterable)
    if items is None:
        return ex.run(polyfills.call_collected, trace.constant(tuple.__new__), cls, iterable)
    if any(item.virtual for item in items):
        raise unsupported("an iterator in a subclass of tuple")
    var = allocate(trace, tuple.__new__, cls, make_tuple(items))
    var.contents = Items(items)
    return var


@native(vars(list)["__init__"])
def _init_list(ex: Executor, target: Var, iterable: Var = _EMPTY) -> Result:
    if items_of(ex.trace, target):
        raise unsupported("initializing a list again")
    return _extend(list.extend, ex, target, iterable)


@native(vars(deque)["__init__"])
def _init_deque(
    ex: Executor, target: Var, iterable: Var = _EMPTY, bound: Var = NONE, *, maxlen: Var = NONE
) -> Result:
    trace, limit = ex.trace, bound if maxlen is NONE else maxlen
    size = None if is_none(trace, limit) else _integer(trace, limit)
    twice = bound is not NONE and maxlen is not NONE
    if twice or not target.fresh or items_of(trace, target) or size is not None and size < 0:
        raise unsupported("initializing this deque")
    direct_items(trace, iterable)
    trace.mutate(deque.__init__, target, _EMPTY, literal(size))
    target.contents.all, target.slots = deque((), size), {"maxlen": literal(size)}
    return _extend(deque.extend, ex, target, iterable)


@native(semantics.unpack_sequence)
def _unpack(ex: Executor, value: Var, count: Var) -> Result:
    if ex.trace.use(value) in (tuple, list, torch.Size) and len(value.value) == count.value:
        return make_tuple(list(items_of(ex.trace, value)))
    return ex.run(semantics.unpack_sequence, value, count)


@native(semantics.list_extend)
def _spread_into(ex: Executor, target: Var, iterable: Var) -> Result:
    if ex.trace.use(iterable) not in (tuple, list, torch.Size):
        return ex.run(semantics.list_extend, target, iterable)
    ex.trace.use(target)
    return _extend(list.extend, ex, target, iterable)


# Reading


@native(*methods(_SEQUENCES, "__len__"))
def _len(ex: Executor, sequence: Var) -> Var:
    return sequences.length_of(ex.trace, sequence)


@native_family(*methods((*_SEQUENCES, torch.Size), "__getitem__"))
def _get_item(method: Any, ex: Executor, sequence: Var, key: Var) -> Var:
    trace = ex.trace
    if trace.use(key) is int:
        return item_at(trace, sequence, key)
    where = _subscript(trace, key)
    if type(where) is not slice:
        return item_at(trace, sequence, literal(int(where)))
    if method.__objclass__ is deque:
        raise Break("error", "a deque has no slices")
    items = items_of(trace, sequence)
    if type(sequence.value) is tuple and where.indices(len(items)) == (0, len(items), 1):
        return sequence
    return make_like(trace, method.__objclass__, items[where])


def _searchable(ex: Executor, sequence: Var) -> Var:
    """The sequence, or a copy that no `__iter__` of a subclass stands in front of."""
    items = items_of(ex.trace, sequence)
    exact = type(sequence.value) is base_of(sequence)
    return sequence if exact else make_like(ex.trace, list, list(items))


@native_family(*methods(_SEQUENCES, "__contains__"))
def _contains(method: Function, ex: Executor, sequence: Var, item: Var) -> Result:
    if is_plain(sequence, item):
        return pure(ex.trace, operator.contains, [sequence, item], comparing=True)
    return ex.run(polyfills.contains, _searchable(ex, sequence), item)


@native_family(*methods(_SEQUENCES, "index count"), *methods(torch.Size, "numel"))
def _search(method: Any, ex: Executor, sequence: Var, *args: Var) -> Result:
    if method.__name__ != "index" or len(args) != 1 or is_plain(sequence, *args):
        return pure(ex.trace, method, [sequence, *args], comparing=method.__name__ != "numel")
    items, nothing = _searchable(ex, sequence), make_like(ex.trace, list, [])
    if method is not list.index:
        nothing = _EMPTY if method is tuple.index else ex.trace.create(deque)
    return ex.run(polyfills.index, ex.trace.constant(method), nothing, items, args[0])


@native(list.copy)
def _copy(ex: Executor, source: Var) -> Var:
    return make_list(ex.trace, list(items_of(ex.trace, source)))


# Writing


@native(list.append, deque.append)
def _append(ex: Executor, target: Var, item: Var) -> Var:
    sequences.append(ex.trace, target, item)
    return NONE


@native_family(list.extend, deque.extend)
def _extend(method: Any, ex: Executor, target: Var, iterable: Var) -> Result:
    items = direct_items(ex.trace, iterable)
    if items is None:
        append = ex.trace.constant(method.__objclass__.append)
        return ex.run(polyfills.extend, append, target, iterable)
    sequences.extend(ex.trace, target, items)
    return NONE


@native_family(*methods((list, deque), "__iadd__"))
def _add_in_place(method: Any, ex: Executor, target: Var, iterable: Var) -> Result:
    direct_items(ex.trace, iterable)
    if type(iterable.value) in TENSORS or special(ex.trace, iterable, "__radd__") is not None:
        raise unsupported("adding this to a list")
    extend = ex.trace.constant(method.__objclass__.extend)
    return ex.run(polyfills.update_in_place, extend, target, iterable)


@native_family(*methods((list, deque), "pop popleft clear reverse rotate"))
def _rearrange(method: Function, ex: Executor, target: Var, *args: Var) -> Var:
    if len(args) > (method in (list.pop, deque.rotate)):
        raise Break("error", "there are too many arguments")
    positions = [_integer(ex.trace, arg) for arg in args]
    return edit(ex.trace, method, target, *positions) or NONE


@native(deque.appendleft)
def _append_left(ex: Executor, target: Var, item: Var) -> Var:
    return edit(ex.trace, deque.appendleft, target, item) or NONE


@native_family(*methods((list, deque), "insert"))
def _insert(method: Function, ex: Executor, target: Var, position: Var, item: Var) -> Var:
    return edit(ex.trace, method, target, _integer(ex.trace, position), item) or NONE


@native_family(*methods((list, deque), "__setitem__ __delitem__"))
def _change_item(method: Any, ex: Executor, target: Var, key: Var, *value: Var) -> Var:
    trace = ex.trace
    where: Any = _subscript(trace, key)
    stored: list[Any] = list(value)
    if len(value) != (method.__name__ == "__setitem__"):
        raise Break("error", "the arguments do not fit")
    if type(where) is slice:
        stored = [direct_items(trace, iterable) for iterable in value]
        if None in stored or method.__objclass__ is deque:
            raise unsupported("assigning this to a slice")
    return edit(trace, method, target, where, *stored) or NONE


@native(list.remove)
def _remove(ex: Executor, target: Var, item: Var) -> Result:
    if type(target.value) is not list:
        raise unsupported("remove on a subclass of list")
    items_of(ex.trace, target)
    return ex.run(polyfills.remove, target, item)


@native(list.sort)
def _sort(ex: Executor, target: Var, *, key: Var = NONE, reverse: Var = FALSE) -> Result:
    if ex.trace.use(reverse) not in (bool, int):
        raise unsupported("sorting with this value for reverse")
    if is_none(ex.trace, key):
        return _sort_by(ex, target, target, reverse)
    if not target.fresh or type(target.value) is not list:
        raise unsupported("sorting an outer list by a key")
    return ex.run(polyfills.sort_in_place, target, key, reverse)


@native(polyfills.sort_by)
def _sort_by(ex: Executor, target: Var, keys: Var, reverse: Var) -> Var:
    trace = ex.trace
    trace.use(target)
    try:
        order = pure(trace, _order, [keys, reverse], comparing=True).value
    except Raised:
        raise Break("error", "these items cannot be sorted") from None
    items = items_of(trace, target)
    return edit(trace, list.__setitem__, target, slice(None), [items[at] for at in order]) or NONE


def _order(keys: list[Any], reverse: bool) -> tuple[int, ...]:
    return tuple(sorted(range(len(keys)), key=keys.__getitem__, reverse=reverse))
