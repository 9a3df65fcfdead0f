"""Making dicts and sets, and their methods."""

import operator
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

from sot.executor.base import Executor
from sot.executor.calls import call_special
from sot.executor.frames import DictView
from sot.executor.python import mappings, polyfills
from sot.executor.python.fields import member, referent, set_member, special
from sot.executor.python.identity import boolean, is_none
from sot.executor.python.iterators import direct_items
from sot.executor.python.mappings import base_of, find, keys_of, make_dict, pairs_of
from sot.executor.python.pure import pure
from sot.executor.python.sequences import make_tuple
from sot.executor.python.set_order import note_members
from sot.executor.table import (
    NO_KEYWORDS,
    Keywords,
    Result,
    alias,
    kind_of,
    methods,
    native,
    native_family,
    unsupported,
)
from sot.instructions import semantics
from sot.trace import forms
from sot.trace.signals import Break
from sot.trace.symbols import Constant
from sot.trace.trace import Trace
from sot.trace.values import NONE, TRUE, Entries, Var, literal

Function = Callable[..., Any]
_DICTS, _SETS = (dict, OrderedDict), (set, frozenset)
_VIEWS = tuple(type(getattr({}, part)()) for part in DictView.PARTS)
_FACTORY = literal(vars(defaultdict)["default_factory"])


def _ensure_own(method: Any, mapping: Var) -> None:
    if method.__objclass__ is not base_of(mapping):
        raise unsupported("a dict method on an OrderedDict")


def _ensure_direct(method: Any, mapping: Var) -> None:
    """Some methods of OrderedDict go through the item methods of a subclass."""
    _ensure_own(method, mapping)
    if method.__objclass__ is OrderedDict and type(mapping.value) is not OrderedDict:
        raise unsupported(f"{method.__name__} of a subclass of OrderedDict")


# Making dicts


@native(semantics.build_map)
def _build_map(ex: Executor, *parts: Var) -> Var:
    return make_dict(ex.trace, zip(parts[::2], parts[1::2], strict=True))


@native(dict)
def _dict(ex: Executor, /, *args: Var, **kwargs: Var) -> Result:
    trace = ex.trace
    if len(args) > 1:
        raise Break("error", "dict takes one argument")
    if args and trace.use(args[0]) is not dict:
        return ex.run(polyfills.make_dict, *_sources(trace, args, kwargs))
    named = [(literal(name), value) for name, value in kwargs.items()]
    return make_dict(trace, [*(pairs_of(trace, args[0]) if args else ()), *named])


def _sources(trace: Trace, args: tuple[Var, ...], kwargs: Keywords, raw: bool = True) -> list[Var]:
    """What `polyfills.update` should read. With `raw`, a dict's item methods are bypassed."""
    sources = []
    for source in args:
        method = special(trace, source, "__iter__")
        if raw and method is not None and method.value is dict.__iter__:
            source = make_dict(trace, pairs_of(trace, source))
        elif method is None and special(trace, source, "keys") is None:
            raise unsupported(f"filling a dict from a {kind_of(source)}")
        sources.append(source)
    return [*sources, mappings.make_keywords(trace, kwargs)] if kwargs else sources


@native_family(*methods(_DICTS, "__init__ update"))
def _update(method: Any, ex: Executor, target: Var, /, *args: Var, **kwargs: Var) -> Result:
    trace = ex.trace
    _ensure_own(method, target)
    if len(args) > 1:
        raise Break("error", "this takes one argument")
    plain = method.__objclass__ is dict
    sources = _sources(trace, args, kwargs, plain)
    if plain and all(type(source.value) is dict for source in sources):
        for key, value in [pair for source in sources for pair in pairs_of(trace, source)]:
            mappings.store(trace, target, key, value)
        return NONE
    if not sources:
        return NONE
    store = trace.constant(dict.__setitem__ if plain else operator.setitem)
    return ex.run(polyfills.update, store, target, make_tuple(sources))


@native(vars(defaultdict)["__init__"])
def _init_defaultdict(ex: Executor, target: Var, factory: Var = NONE, /, **kwargs: Var) -> Result:
    trace = ex.trace
    if (
        not is_none(trace, factory)
        and special(trace, factory, "__call__") is None
        or factory.virtual
    ):
        raise Break("error", "the factory is not callable")
    set_member(trace, target, _FACTORY, "default_factory", factory)
    return _update(dict.update, ex, target, **kwargs)


@native_family(semantics.dict_merge, semantics.dict_update)
def _merge(function: Function, ex: Executor, target: Var, source: Var, *callee: Var) -> Result:
    trace = ex.trace
    trace.use(target)
    if trace.use(source) is dict:
        pairs = pairs_of(trace, source)
        if not callee or all(find(trace, target, key) is None for key, _ in pairs):
            for key, value in pairs:
                mappings.store(trace, target, key, value)
            return NONE
    return ex.run(function, target, source, *callee)


@native_family(*methods((*_DICTS, defaultdict), "copy"))
def _copy(method: Any, ex: Executor, source: Var) -> Result:
    trace = ex.trace
    if method is dict.copy and type(source.value) is dict:
        return make_dict(trace, pairs_of(trace, source))
    if method is OrderedDict.copy and type(source.value) is OrderedDict:
        return ex.call(trace.constant(OrderedDict), [source], NO_KEYWORDS)
    raise unsupported(f"copying a {kind_of(source)}")


alias(polyfills.from_keys, *methods(_DICTS, "fromkeys"))


# Reading dicts and sets


@native(*methods((dict, *_SETS), "__len__"))
def _len(ex: Executor, container: Var) -> Var:
    return mappings.size_of(ex.trace, container)


@native(*methods((dict, *_SETS), "__contains__"))
def _contains(ex: Executor, container: Var, key: Var) -> Var:
    return boolean(find(ex.trace, container, key) is not None)


@native(dict.__getitem__)
def _get_item(ex: Executor, mapping: Var, key: Var) -> Result:
    value = find(ex.trace, mapping, key)
    if value is not None:
        return value
    hook = special(ex.trace, mapping, "__missing__")
    if hook is None:
        raise ex.trace.failure(dict.__getitem__, mapping, key)
    return call_special(ex, hook, mapping, key)


@native(vars(defaultdict)["__missing__"])
def _missing(ex: Executor, mapping: Var, key: Var) -> Result:
    if is_none(ex.trace, member(ex.trace, mapping, _FACTORY, "default_factory") or NONE):
        raise ex.trace.failure(defaultdict.__missing__, mapping, key)
    return ex.run(polyfills.fill_missing, mapping, key)


@native(dict.get)
def _get(ex: Executor, mapping: Var, key: Var, default: Var = NONE) -> Var:
    return find(ex.trace, mapping, key) or default


@native_family(*methods(_DICTS, "keys values items"))
def _view(method: Any, ex: Executor, mapping: Var) -> Var:
    _ensure_own(method, mapping)
    view = ex.trace.create(method, mapping)
    view.contents = DictView(method.__name__, mapping)
    return view


def _viewed(view: Var) -> Var:
    if not isinstance(view.contents, DictView):
        raise unsupported("a view of a dict that was made earlier")
    return view.contents.mapping


@native(*methods(_VIEWS, "__len__"))
def _view_len(ex: Executor, view: Var) -> Var:
    return mappings.size_of(ex.trace, _viewed(view))


@native(vars(_VIEWS[0])["__contains__"])
def _has_key(ex: Executor, view: Var, key: Var) -> Var:
    return _contains(ex, _viewed(view), key)


# Writing dicts


@native_family(*methods(_DICTS, "__setitem__"))
def _set_item(method: Any, ex: Executor, mapping: Var, key: Var, value: Var) -> Var:
    _ensure_own(method, mapping)
    mappings.store(ex.trace, mapping, key, value)
    return NONE


@native_family(*methods(_DICTS, "__delitem__"))
def _delete_item(method: Any, ex: Executor, mapping: Var, key: Var) -> Var:
    _ensure_own(method, mapping)
    if find(ex.trace, mapping, key) is None:
        raise ex.trace.failure(method, mapping, key)
    mappings.remove(ex.trace, mapping, key)
    return NONE


@native_family(*methods(_DICTS, "pop"))
def _pop(method: Any, ex: Executor, mapping: Var, key: Var, default: Var | None = None) -> Var:
    _ensure_direct(method, mapping)
    value = find(ex.trace, mapping, key)
    if value is not None:
        mappings.remove(ex.trace, mapping, key)
        return value
    if default is None:
        raise ex.trace.failure(method, mapping, key)
    return default


@native_family(*methods(_DICTS, "setdefault"))
def _set_default(method: Any, ex: Executor, mapping: Var, key: Var, default: Var = NONE) -> Var:
    _ensure_direct(method, mapping)
    value = find(ex.trace, mapping, key)
    if value is None:
        mappings.store(ex.trace, mapping, key, default)
    return value or default


@native_family(*methods(_DICTS, "popitem"))
def _pop_item(method: Any, ex: Executor, mapping: Var, *, last: Var | None = None) -> Var:
    trace = ex.trace
    _ensure_direct(method, mapping)
    keys = keys_of(trace, mapping)
    if not keys or last is not None and (method is dict.popitem or trace.use(last) is not bool):
        raise Break("error", "popitem raises here")
    key = keys[-1 if trace.pin(last or TRUE) else 0]
    return make_tuple([key, _pop(method.__objclass__.pop, ex, mapping, key)])


@native(OrderedDict.move_to_end)
def _move_to_end(ex: Executor, mapping: Var, key: Var, *, last: Var = TRUE) -> Var:
    trace = ex.trace
    value = find(trace, mapping, key)
    if value is None or trace.use(last) is not bool:
        raise Break("error", "move_to_end raises here")
    at_end = literal(trace.pin(last))
    mappings.note_write(trace, mapping, key, value)
    mapping.contents.version += 1
    trace.mutate(OrderedDict.move_to_end, mapping, key, at_end)
    return NONE


@native_family(*methods((*_DICTS, set), "clear"))
def _clear(method: Any, ex: Executor, container: Var) -> Var:
    _ensure_own(method, container)
    keys = keys_of(ex.trace, container)
    ex.trace.release(literal(container.value))  # Break before any key has been noted.
    for key in keys:
        mappings.note_write(ex.trace, container, key, None)
    ex.trace.mutate(method, container)
    return NONE


@native_family(*methods((*_DICTS, set), "__ior__"))
def _or_in_place(method: Any, ex: Executor, target: Var, other: Var) -> Result:
    kind = ex.trace.use(other)
    if kind not in (_SETS if method.__objclass__ is set else _DICTS):
        raise unsupported(f"|= with a {kind_of(other)}")
    update = ex.trace.constant(method.__objclass__.update)
    return ex.run(polyfills.update_in_place, update, target, other)


# Sets


def _members(trace: Trace, iterable: Var) -> list[Var] | None:
    is_set = trace.use(iterable) in _SETS
    items = keys_of(trace, iterable) if is_set else direct_items(trace, iterable)
    for item in items or ():
        mappings.key_of(trace, item)
    return items


@native_family(*_SETS)
def _set(kind: type, ex: Executor, iterable: Var | None = None) -> Result:
    trace = ex.trace
    items = [] if iterable is None else _members(trace, iterable)
    if items is None:
        assert iterable is not None
        return ex.run(polyfills.make_set, trace.constant(kind), iterable)
    if iterable is not None and type(iterable.value) is kind is frozenset:
        return iterable
    var = trace.create(kind, *([] if iterable is None else [iterable]))
    entries = var.contents = Entries(True)
    entries.hashed = []
    note_members(var, [] if iterable is None else [iterable], items)
    for item in items:
        entries.found[item.value] = entries.keys.setdefault(item.value, item)
    return var


@native(semantics.build_set)
def _build_set(ex: Executor, *items: Var) -> Result:
    return _set(set, ex, make_tuple(list(items)))


@native(set.add)
def _add(ex: Executor, target: Var, item: Var) -> Var:
    mappings.note_write(ex.trace, target, item, item)
    note_members(target, [], [item])
    ex.trace.mutate(set.add, target, item)
    return NONE


@native(set.update)
def _add_all(ex: Executor, target: Var, iterable: Var) -> Result:
    items = _members(ex.trace, iterable)
    if items is None:
        return ex.run(polyfills.extend, ex.trace.constant(set.add), target, iterable)
    for item in items:
        mappings.note_write(ex.trace, target, item, item)
    note_members(target, [iterable], items)
    ex.trace.mutate(set.update, target, iterable)
    return NONE


@native_family(set.discard, set.remove)
def _discard(method: Function, ex: Executor, target: Var, item: Var) -> Var:
    if find(ex.trace, target, item) is not None:
        mappings.remove(ex.trace, target, item)
    elif method is set.remove:
        raise ex.trace.failure(method, target, item)
    return NONE


@native_family(
    *methods(_SETS, "union intersection difference symmetric_difference"),
    *methods(_SETS, "issubset issuperset isdisjoint copy"),
)
def _combine(method: Function, ex: Executor, *args: Var) -> Var:
    return pure(ex.trace, method, args)


# Read-only proxies


@native(types.MappingProxyType)
def _proxy(ex: Executor, mapping: Var) -> Var:
    if not issubclass(ex.trace.use(mapping), dict):
        raise unsupported(f"a proxy of a {kind_of(mapping)}")
    proxy = ex.trace.create(types.MappingProxyType, mapping)
    proxy.slots = {"mapping": mapping}
    return proxy


_THROUGH_PROXY = {"__getitem__": operator.getitem, "__contains__": operator.contains}
_THROUGH_PROXY |= {"__len__": len, "__iter__": iter}


@native_family(
    *methods(types.MappingProxyType, " ".join([*_THROUGH_PROXY, *DictView.PARTS, "get copy"]))
)
def _through_proxy(method: Any, ex: Executor, proxy: Var, *args: Var) -> Result:
    trace, name = ex.trace, method.__name__
    assert proxy.slots is not None
    mapping = proxy.slots.get("mapping")
    if mapping is None:
        mapping = trace.load(referent(proxy.value), forms.APPLY, proxy.symbol, Constant(referent))
        proxy.slots["mapping"] = mapping
    if name in _THROUGH_PROXY:
        return ex.call(trace.constant(_THROUGH_PROXY[name]), [mapping, *args], NO_KEYWORDS)
    return ex.run(polyfills.call_method, literal(name), mapping, *args)
