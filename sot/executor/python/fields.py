"""The storage behind attributes: C fields, cells, instance and class dicts, and bound methods."""

import gc
import types
from typing import Any

from sot.executor.python.increments import increment_of
from sot.executor.python.mappings import find_name
from sot.executor.table import kind_of, unsupported
from sot.trace import forms
from sot.trace.graph import FIXED
from sot.trace.symbols import GRAPH, JOURNAL, START, Constant, Symbol
from sot.trace.trace import Trace
from sot.trace.values import (
    HEAP_TYPE,
    IMMUTABLE_TYPE,
    IMMUTABLES,
    NULL,
    Entries,
    Var,
    class_flags,
    class_mro,
    is_global,
    literal,
)


def referent(proxy: types.MappingProxyType[Any, Any]) -> Any:
    """The mapping behind a read-only proxy."""
    return gc.get_referents(proxy)[0]


def class_dict(cls: type) -> dict[str, Any]:
    namespace: dict[str, Any] = referent(type.__dict__["__dict__"].__get__(cls))
    return namespace


def field(trace: Trace, owner: Var, name: str) -> Var:
    """A C field that is always set, of an object whose type has no attribute hooks."""
    slots = owner.slots
    if slots is None:
        return trace.constant(getattr(owner.value, name))
    var = slots.get(name)
    if var is None:
        if owner.fresh:
            raise unsupported(f"{name} of a new {kind_of(owner)}")
        value = getattr(owner.value, name)
        var = slots[name] = trace.load(value, forms.attribute(name), owner.symbol)
    return var


def member(trace: Trace, owner: Var, descriptor: Var, key: Any) -> Var | None:
    """A C field or a `__slots__` entry, read through its descriptor. None if it is empty."""
    assert owner.slots is not None
    if key in owner.slots:
        return owner.slots[key]
    try:
        value = descriptor.value.__get__(owner.value)
    except (AttributeError, ValueError):
        var = None
        if not owner.fresh:
            trace.guard(forms.RELATE, owner.symbol, descriptor.symbol, Constant(_is_empty))
    else:
        if owner.fresh:
            raise unsupported(f"{descriptor.value.__name__} of a new {kind_of(owner)}")
        var = trace.require(value, forms.MEMBER, owner.symbol, descriptor.symbol)
        var.symbol.path ^= hash(descriptor.value.__name__)
    owner.slots[key] = var
    return var


def _is_empty(owner: object, descriptor: Any) -> bool:
    try:
        descriptor.__get__(owner)
    except (AttributeError, ValueError):
        return True
    return False


def release_member(trace: Trace, owner: Var, descriptor: Var, key: Any) -> None:
    """Called before a field is replaced or deleted."""
    assert owner.slots is not None
    if key not in owner.slots and not owner.fresh and descriptor.symbol.stage <= START:
        trace.release_unread(_member_or_none, owner, descriptor)
    elif (old := owner.slots.get(key)) is not None:
        trace.release(old)


def _member_or_none(owner: object, descriptor: Any) -> Any:
    try:
        return descriptor.__get__(owner)
    except (AttributeError, ValueError):
        return None


def set_member(trace: Trace, owner: Var, descriptor: Var, key: Any, value: Var | None) -> None:
    assert owner.slots is not None
    trace.touch(owner, (descriptor, key))
    if value is None:
        descriptor.value.__delete__(owner.value)
        trace.write(owner, forms.DELETE_MEMBER, descriptor.symbol)
    elif step := increment_of(trace, owner, owner.slots.get(key), value):
        if descriptor is CELL_CONTENTS:
            owner.value.cell_contents += step.amount
            trace.write(owner, forms.step_cell(step.sign), step.symbol)
        else:
            field = descriptor.value
            field.__set__(owner.value, field.__get__(owner.value) + step.amount)
            trace.write(owner, forms.step_member(step.sign), descriptor.symbol, step.symbol)
    else:
        descriptor.value.__set__(owner.value, value.value)
        trace.write(owner, forms.SET_MEMBER, descriptor.symbol, value.symbol)
        trace.hold(owner, value)
    owner.slots[key] = value


CELL_CONTENTS = literal(vars(types.CellType)["cell_contents"])


def make_cell(trace: Trace, value: Var) -> Var:
    if value is NULL:
        cell = trace.allocate(types.CellType(), forms.call(0), Constant(types.CellType))
    else:
        real = types.CellType(value.value)
        cell = trace.allocate(real, forms.call(1), Constant(types.CellType), value.symbol)
        trace.hold(cell, value)
    cell.slots = {"cell_contents": None if value is NULL else value}
    return cell


def read_cell(trace: Trace, cell: Var) -> Var | None:
    trace.use(cell)
    assert cell.slots is not None
    if "cell_contents" not in cell.slots and not _is_empty(cell.value, CELL_CONTENTS.value):
        found = trace.require(
            cell.value.cell_contents, forms.attribute("cell_contents"), cell.symbol
        )
        cell.slots["cell_contents"] = found
    return member(trace, cell, CELL_CONTENTS, "cell_contents")


def write_cell(trace: Trace, cell: Var, value: Var | None) -> None:
    trace.use(cell)
    release_member(trace, cell, CELL_CONTENTS, "cell_contents")
    set_member(trace, cell, CELL_CONTENTS, "cell_contents", value)


def bind(function: Var, owner: Var) -> Var:
    """A method of `owner`. `function` is typed, and is a C method or any Python callable."""
    kind = type(function.value)
    if kind is types.MethodDescriptorType or kind is types.WrapperDescriptorType:
        if owner.value is None:
            raise unsupported("a method of None")
        value = function.value.__get__(owner.value, type(owner.value))
        symbol = Symbol(JOURNAL, forms.BOUND_TO_INSTANCE, (function.symbol, owner.symbol))
    elif kind is types.ClassMethodDescriptorType:
        value = function.value.__get__(None, owner.value)
        symbol = Symbol(JOURNAL, forms.BOUND_TO_CLASS, (function.symbol, owner.symbol))
    else:
        value = types.MethodType(function.value, owner.value)
        symbol = Symbol(JOURNAL, forms.RELATE, (function.symbol, owner.symbol, _METHOD))
    var = Var(value, symbol)
    var.slots = {"__func__": function, "__self__": owner}
    var.virtual = owner.virtual
    return var


_METHOD = Constant(types.MethodType)


def mro_of(trace: Trace, cls: Var) -> list[Var]:
    """The classes that a typed class inherits from, itself first."""
    key = ("mro", id(cls.value))
    found: list[Var] | None = trace.memo.get(key)
    if found is None:
        bases = class_mro(cls.value)
        if _is_mutable(cls.value):
            trace.guard(forms.HAS_MRO, cls.symbol, Constant(class_mro), Constant(bases))
        found = trace.memo[key] = [trace.constant(base) for base in bases]
    return found


def _is_mutable(cls: type) -> bool:
    flags: int = class_flags(cls)
    return flags & (HEAP_TYPE | IMMUTABLE_TYPE) == HEAP_TYPE


def namespace_of(trace: Trace, cls: Var) -> Var:
    """The real dict of a typed class."""
    assert cls.slots is not None
    var = cls.slots.get("namespace")
    if var is None:
        real = class_dict(cls.value)
        if cls.known:
            var = trace.constant(real)
        else:
            var = trace.load(real, forms.APPLY, cls.symbol, Constant(class_dict))
            trace.use(var)
        cls.slots["namespace"] = var
    return var


def lookup(trace: Trace, cls: Var, name: str) -> Var | None:
    """What a class or its bases define under `name`, typed."""
    key = (id(cls.value), name)
    found = trace.lookups.get(key, NULL)
    if found is NULL:
        found = trace.lookups[key] = lookup_in(trace, mro_of(trace, cls), name)
    return found


def lookup_in(trace: Trace, classes: list[Var], name: str) -> Var | None:
    for base in classes:
        if _is_mutable(base.value):
            found = find_name(trace, namespace_of(trace, base), name)
            if found is not None:
                trace.use(found)
                return found
        elif name in (namespace := class_dict(base.value)):
            return trace.constant(namespace[name])
    return None


def special(trace: Trace, var: Var, name: str) -> Var | None:
    """What the type of `var` defines under `name`."""
    return lookup(trace, trace.type_of(var), name)


def instance_dict(trace: Trace, owner: Var) -> Var | None:
    """The `__dict__` of a typed object, or None if it has none that could hold anything."""
    slots = owner.slots
    if slots is None or type(owner.value) in IMMUTABLES:
        return None
    if "__dict__" in slots:
        return slots["__dict__"]
    if owner.symbol.stage == GRAPH:
        same = slots.get("same")
        return None if same is None else instance_dict(trace, same)
    var = slots["__dict__"] = _load_dict(trace, owner)
    return var


def give_dict(trace: Trace, tensor: Var) -> None:
    """Prepare a tensor that the graph makes for holding attributes."""
    slots = tensor.slots = tensor.slots or {}
    if (same := slots.get("same")) is not None:
        if tensor.contents.layout != FIXED:
            raise unsupported("setting an attribute of a tensor that may be a copy")
        if same.symbol.stage == GRAPH:
            give_dict(trace, same)
    elif "__dict__" not in slots:
        own = slots["__dict__"] = trace.allocate(vars(tensor.value), forms.DICT, tensor.symbol)
        own.contents = Entries(True)
        tensor.symbol.writes = [own.symbol]


def _load_dict(trace: Trace, owner: Var) -> Var | None:
    descriptor = special(trace, owner, "__dict__")
    if descriptor is None:
        if type(owner.value).__dictoffset__ and not is_global(type(owner.value)):
            raise unsupported(f"the attributes of a {kind_of(owner)}")
        return None
    if type(descriptor.value) not in (types.GetSetDescriptorType, types.MemberDescriptorType):
        raise unsupported("a class that overrides __dict__")
    real = descriptor.value.__get__(owner.value)
    if owner.known and issubclass(type(owner.value), types.ModuleType):
        return trace.constant(real)
    getter = special(trace, owner, "__getattribute__")
    plain = getter is not None and type(getter.value) is types.WrapperDescriptorType
    form, how = (forms.DICT, None) if plain else (forms.MEMBER, descriptor.symbol)
    if not owner.fresh:
        var = trace.load(real, form, owner.symbol, how)
        trace.adopt_dict(var)
        return var
    if real:
        raise unsupported(f"the attributes of a new {kind_of(owner)}")
    var = trace.allocate(real, form, owner.symbol, how)
    var.contents = Entries(True)
    # The dict's writes must be replayed whenever its owner is.
    owner.symbol.writes = [*(owner.symbol.writes or ()), var.symbol]
    return var
