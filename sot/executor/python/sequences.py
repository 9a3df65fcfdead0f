"""Reading and writing lists, tuples and deques."""

from collections import deque
from collections.abc import Callable
from operator import add
from typing import Any

import torch

from sot.executor.python.expressions import compute
from sot.executor.table import MOST_ITEMS, kind_of, unsupported
from sot.trace import forms
from sot.trace.forms import Form
from sot.trace.signals import Break
from sot.trace.symbols import JOURNAL, START, Constant, Symbol
from sot.trace.trace import Trace
from sot.trace.values import Items, Var, literal


def base_of(var: Var) -> Any:
    kind = type(var.value)
    if kind is list or kind is tuple:
        return kind
    return list if issubclass(kind, list) else tuple if issubclass(kind, tuple) else deque


def is_sequence(var: Var) -> bool:
    """Whether a typed Var is a list, tuple or deque, or of a subclass."""
    return issubclass(type(var.value), list | tuple | deque)


def make_tuple(items: list[Var]) -> Var:
    symbol = Symbol(JOURNAL, forms.ITSELF, (tuple([item.symbol for item in items]),))
    var = Var(tuple([item.value for item in items]), symbol)
    var.contents = Items(items)
    for item in items:
        if item.virtual:
            var.virtual = True
    return var


def make_list(trace: Trace, items: list[Var]) -> Var:
    var = trace.allocate(
        [item.value for item in items], forms.ITSELF, [item.symbol for item in items]
    )
    var.contents = Items(items)
    for item in items:
        trace.hold(var, item)
    return var


def make_like(trace: Trace, kind: type, items: list[Var]) -> Var:
    """A list, a tuple, or a C subclass of tuple such as torch.Size."""
    if kind is list:
        return make_list(trace, items)
    if kind is tuple:
        return make_tuple(items)
    if kind is torch.Size and all(item.known for item in items):
        return literal(torch.Size([item.value for item in items]))
    var = trace.create(kind, make_tuple(items))
    var.contents = Items(items)
    return var


def _form(var: Var, exact: Form, method: str, count: int = 0) -> Form:
    """Subclasses are read through the base class, so that a guard runs no override."""
    base = base_of(var)
    return exact if type(var.value) is base else forms.inherited(base, method, count)


def _contents(trace: Trace, var: Var) -> Items:
    items: Items | None = var.contents
    if items is None:
        if len(var.value) > MOST_ITEMS:
            raise unsupported(f"going through a {kind_of(var)} this long")
        items = var.contents = Items([trace.constant(item) for item in var.value])
    items.read = True
    return items


def _length_at_start(trace: Trace, var: Var, items: Items) -> Var:
    if items.length is None:
        count = base_of(var).__len__(var.value) if items.original is None else len(items.original)
        items.length = trace.load(count, _form(var, forms.LENGTH, "__len__"), var.symbol)
        items.length.typed = True
    return items.length


def _load(trace: Trace, var: Var, items: Items, index: int, values: Any) -> Var:
    item = items.loaded.get(index)
    if item is None:
        form = _form(var, forms.ITEM, "__getitem__", 1)
        value = base_of(var).__getitem__(values, index)
        item = items.loaded[index] = trace.load(value, form, var.symbol, index)
    return item


def items_of(trace: Trace, var: Var) -> Any:
    """Every item of a typed sequence, in a list or deque that the caller must not keep."""
    items = _contents(trace, var)
    if items.all is None:
        length = _length_at_start(trace, var, items)
        if length.value > MOST_ITEMS:
            raise unsupported(f"going through a {kind_of(var)} this long")
        values = var.value if items.original is None else items.original
        found = [_load(trace, var, items, index, values) for index in range(trace.pin(length))]
        found += items.tail
        if base_of(var) is deque:
            bound = vars(deque)["maxlen"]
            trace.guard(forms.MEMBER_EQUALS, var.symbol, bound, bound.__get__(var.value))
            items.all = deque(found, bound.__get__(var.value))
        else:
            items.all = found
    return items.all


def length_of(trace: Trace, var: Var) -> Var:
    if var.contents is None:
        return literal(len(var.value))
    items = _contents(trace, var)
    if items.all is not None or (items.tail and base_of(var) is deque):
        return literal(len(items_of(trace, var)))
    length = _length_at_start(trace, var, items)
    return compute(trace, add, length, literal(len(items.tail))) if items.tail else length


def is_filled(trace: Trace, var: Var) -> bool:
    items = var.contents
    if items is None or items.all is not None or items.tail and base_of(var) is deque:
        return bool(length_of(trace, var).value)
    items.read = True
    if items.tail:
        return True
    filled = base_of(var).__len__(var.value) > 0
    return trace.guard_that(filled, _form(var, forms.TRUE, "__len__"), var.symbol)


def item_at(trace: Trace, var: Var, index: Var) -> Var:
    """`var[index]` for an int, which may stay symbolic if the sequence is outer and unwritten."""
    base = base_of(var)
    if var.contents is None and trace.settle(index) and -len(var.value) <= index.value:
        if index.value < len(var.value):
            return trace.constant(var.value[index.value])
    items = _contents(trace, var)
    count = base.__len__(var.value)
    within = -count <= index.value < count
    free = not trace.settle(index) and index.symbol.stage == START
    if free and within and not var.fresh and not items.version:
        form = _form(var, forms.ITEM, "__getitem__", 1)
        item = trace.require(
            base.__getitem__(var.value, index.value), form, var.symbol, index.symbol
        )
        trace.history.expect_change(item.symbol.path)
        return item
    position = trace.pin(index)
    if items.all is None and within:
        if not items.version:
            known = position in items.loaded
            item = _load(trace, var, items, position, var.value)
            if not known:
                trace.checks.append(item.symbol)
            return item
        if -len(items.tail) <= position < 0 and base is list:
            return items.tail[position]
    found = items_of(trace, var)
    if not within:
        raise trace.failure(base.__getitem__, var, index)
    item = found[position]
    return item


def append(trace: Trace, var: Var, item: Var) -> None:
    items: Items = var.contents
    base = base_of(var)
    if base is deque and _BOUND(var.value) is not None:
        _release_oldest(trace, var, items)
    trace.touch(var)
    if items.all is not None:
        items.all.append(item)
    else:
        if items.original is None:
            items.original = base(base.__iter__(var.value))
        items.tail.append(item)
    items.version += 1
    trace.hold(var, item)
    if type(var.value) is base:
        var.value.append(item.value)
        trace.write(var, forms.APPEND, item.symbol)
    else:
        trace.mutate(base.append, var, item)


def extend(trace: Trace, var: Var, items: list[Var]) -> None:
    if base_of(var) is deque and (bound := _BOUND(var.value)) is not None:
        # A break for what falls out must come before the first append.
        everything = [*deque.__iter__(var.value), *[item.value for item in items]]
        trace.release(*map(literal, everything[: max(len(everything) - bound, 0)]))
    for item in items:
        append(trace, var, item)


_BOUND = vars(deque)["maxlen"].__get__


def _release_oldest(trace: Trace, var: Var, items: Items) -> None:
    """Appending to a full deque drops its first item."""
    if items.all is None:
        trace.release(literal(_item_or_none(var.value, 0)))
        trace.release_unread(_item_or_none, var, literal(len(items.tail)))
    elif items.all and len(items.all) == items.all.maxlen:
        trace.release(items.all[0])


def _item_or_none(queue: deque[Any], index: int) -> Any:
    return deque.__getitem__(queue, index) if index < deque.__len__(queue) else None


def _leaving(name: str, items: Any, args: tuple[Any, ...]) -> list[Var]:
    """The items that a method takes out."""
    if name == "clear":
        return list(items)
    if name in ("pop", "__setitem__", "__delitem__") and args:
        where = args[0]
    elif name == "pop" or name == "appendleft" and len(items) == items.maxlen:
        where = -1
    elif name == "popleft":
        where = 0
    else:
        return []
    if type(where) is not slice:
        return [items[where]] if -len(items) <= where < len(items) else []
    staying = set(map(id, args[1] if args[1:] else ()))
    return [item for item in items[where] if id(item) not in staying]


def edit(trace: Trace, method: Callable[..., Any], var: Var, *args: Any) -> Any:
    """Apply a C method to a list or deque, and to its Vars alike.

    An argument is a Var to store, a list of them, or a plain index or slice.
    """
    found = items_of(trace, var)
    trace.release(*_leaving(method.__name__, found, args))
    trace.touch(var, method)
    try:
        result = method(found, *args)
    except (IndexError, ValueError, OverflowError):
        raise Break("error", f"{method.__name__} raises here") from None
    var.contents.version += 1
    operands = []
    for arg in args:
        if isinstance(arg, list):
            arg = make_tuple(list(arg))
        elif not isinstance(arg, Var):
            arg = Var(arg, Constant(arg))
        trace.hold(var, arg)
        operands.append(arg)
    trace.mutate(method, var, *operands)
    return result
