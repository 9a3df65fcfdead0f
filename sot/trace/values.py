"""Vars: the values that the executor computes with, each a witness and its symbol."""

import sys
import types
from collections import deque
from enum import Enum
from typing import Any

import torch

from sot import instructions
from sot.trace.symbols import JOURNAL, Constant, Symbol

HEAP_TYPE, IMMUTABLE_TYPE = 1 << 9, 1 << 8
SCALARS = frozenset({int, float, str, bool, bytes, complex})
TENSORS: set[type] = {torch.Tensor, torch.nn.Parameter}
"""DTensor joins these, and its placements `VALUES` and `IMMUTABLES`, once it is in use."""
VALUES: set[type] = {torch.device}
"""Immutable types whose sources are guarded by equality."""
SINGLETONS = frozenset(
    {
        types.NoneType,
        types.EllipsisType,
        types.NotImplementedType,
        torch.dtype,
        torch.layout,
        torch.memory_format,
        torch.qscheme,
    }
)
IMMUTABLES: set[type] = set(
    SCALARS
    | SINGLETONS
    | {tuple, frozenset, range, slice, types.CodeType, instructions.semantics.Sentinel}
    | {torch.Size, torch.device, torch.finfo, torch.iinfo}
)
"""Types whose constants have no state to guard."""
DESCRIPTORS = frozenset(
    {
        types.MethodDescriptorType,
        types.WrapperDescriptorType,
        types.ClassMethodDescriptorType,
        types.MemberDescriptorType,
        types.GetSetDescriptorType,
    }
)

# These read a class without asking its metaclass, which may be the user's.
class_mro = type.__dict__["__mro__"].__get__
class_flags = type.__dict__["__flags__"].__get__
class_namespace = type.__dict__["__dict__"].__get__
class_qualname = type.__dict__["__qualname__"].__get__
class_dictoffset = type.__dict__["__dictoffset__"].__get__


class Var:
    """A witness, its symbol, and what the trace has learned about the object.

    Only frames and other Vars refer to a Var, so a witness dies when it would in eager.
    """

    __slots__ = (
        "__weakref__",
        "cls",
        "contents",
        "known",
        "slots",
        "symbol",
        "symbolic",
        "typed",
        "value",
        "virtual",
    )

    def __init__(self, value: Any, symbol: Symbol, typed: bool = True, known: bool = False) -> None:
        self.value = value
        self.symbol = symbol
        self.typed = typed
        """Whether the guards fix the type."""
        self.known = known
        """Whether the guards fix the value too."""
        self.symbolic = False
        """Whether this is a scalar that is left free."""
        self.virtual = False
        """Whether the witness stands in for an iterator that the executor runs, or holds one."""
        self.cls: Var | None = None
        self.slots: dict[Any, Var | None] | None = None
        """The fields read or written so far. None marks an empty one."""
        self.contents: Any = None

    @property
    def fresh(self) -> bool:
        """Whether the segment itself allocates the object."""
        return self.symbol.stage == JOURNAL and self.typed

    def become(self, other: "Var") -> None:
        self.value, self.symbol = other.value, other.symbol
        self.typed, self.known, self.virtual = other.typed, other.known, other.virtual
        self.cls, self.slots, self.contents = other.cls, other.slots, other.contents


class Items:
    """The contents of a list, tuple or deque.

    An outer one is read lazily: until `all` is needed, only appends (`tail`) change it.
    """

    __slots__ = ("all", "length", "loaded", "original", "read", "tail", "version")

    def __init__(self, items: Any = None) -> None:
        self.all: Any = items
        self.loaded: dict[int, Var] = {}
        self.tail: list[Var] = []
        self.original: Any = None
        self.length: Var | None = None
        self.read = False
        self.version = 0

    def vars(self) -> list[Var]:
        return self.tail if self.all is None else list(self.all)


class Entries:
    """The contents of a dict or set, as far as they were read or written. None means absent."""

    __slots__ = (
        "complete",
        "found",
        "hashed",
        "keys",
        "original",
        "read_any",
        "version",
        "written",
    )

    def __init__(self, complete: bool = False) -> None:
        self.found: dict[Any, Var | None] = {}
        self.keys: dict[Any, Var] = {}
        """The Var of each written or listed key."""
        self.complete = complete
        """Whether the guards fix which keys there are."""
        self.read_any = False
        """Whether a result depends on more than the keys in `found`."""
        self.written: set[Any] | None = None
        self.original: list[Any] | None = None
        self.hashed: list[Var] | None = None
        """All that a new set has held, unless its order also depends on an outer set's past."""
        self.version = 0

    def vars(self) -> list[Var]:
        return [*self.keys.values(), *filter(None, self.found.values())]


def literal(value: Any) -> Var:
    """The Var of an immutable constant."""
    return Var(value, Constant(value), True, True)


def blank_contents(kind: type) -> Items | Entries | None:
    """Unread contents for an outer object of this type."""
    if issubclass(kind, dict | set | frozenset):
        return Entries()
    return Items() if issubclass(kind, list | tuple | deque) else None


def is_global(cls: type) -> bool:
    """Whether a class lives as long as its module, so that a guard may hold on to it."""
    flags = class_flags(cls)
    if not flags & HEAP_TYPE or flags & IMMUTABLE_TYPE:
        return True
    module = class_namespace(cls).get("__module__")
    found: Any = sys.modules.get(module) if type(module) is str else None
    for name in class_qualname(cls).split("."):
        if issubclass(type(found), type):
            found = class_namespace(found).get(name)
        elif issubclass(type(found), types.ModuleType):
            found = object.__getattribute__(found, "__dict__").get(name)
    return found is cls or module == "torch.return_types"


def is_permanent(value: Any) -> bool:
    """Whether a guard should compare this object by identity, and may keep it alive."""
    kind = type(value)
    if kind in SINGLETONS or kind is types.CodeType or kind is instructions.semantics.Sentinel:
        return True
    if kind is types.BuiltinFunctionType:
        return not is_bound(value)
    if kind in DESCRIPTORS:
        return is_global(value.__objclass__)
    if issubclass(kind, type):
        return is_global(value)
    if issubclass(kind, types.ModuleType):
        return sys.modules.get(object.__getattribute__(value, "__dict__").get("__name__")) is value
    return issubclass(kind, Enum) and is_global(kind)


def is_bound(function: Any) -> bool:
    """Whether a C function is made anew for an object each time that it is looked up."""
    owner = function.__self__
    if owner is None or issubclass(type(owner), types.ModuleType):
        return False
    if issubclass(type(owner), type):
        return function.__name__ != "__new__"
    # pybind11 keeps its record of a plain function in `__self__`.
    return not type(owner).__name__.startswith(("PyCapsule", "pybind11"))


NULL = literal(instructions.NULL)
DONE = literal(instructions.semantics.DONE)
NONE, TRUE, FALSE = literal(None), literal(True), literal(False)
