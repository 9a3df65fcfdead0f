"""The forms of symbols: one table of all that a line of a segment can do.

A form says how Python spells it, how the native runtime evaluates it, and what a report should
show when it fails as a guard. Forms are compared by identity, and no code parses a spelling.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Any


class NativeStep(IntEnum):
    """Reads and then tests. The order is that of `Guards::Code` in `guards.h`."""

    (ITEM, ATTRIBUTE, CODE, GLOBALS, LIST, LENGTH, TUPLE, CALL) = range(8)
    (TYPE_IS, IS, EQUALS, CONTAINS, TRUE, HAS_LENGTH, HAS_KEYS, HAS_MRO, TENSOR) = range(8, 17)


@dataclass(frozen=True, eq=False, slots=True)
class Form:
    spelling: str
    """Python source with a `{n}` field for each of a symbol's arguments that it uses."""
    read: NativeStep = NativeStep.CALL
    """The step that gives its value."""
    test: NativeStep | None = None
    """The step that checks it as a guard, if there is a faster way than to read it."""
    function: Callable[..., Any] | None = None
    operands: tuple[int, ...] = ()
    """If it is one call: the arguments to pass to `function`, or else the callee and then those."""
    attribute: str | None = None
    is_call: bool = False
    """Whether it calls its first argument."""
    is_operator: bool = False
    """Whether it needs brackets inside another form."""
    negation: str | None = None
    """A better spelling of its opposite than one with `not`."""
    subject: "Form | None" = None
    """What a guard finds out about argument 0, to compare with argument 1 or else to test."""
    parts: tuple["Form", ...] = ()
    """The guards that it joins. Each compares argument 0 with one of the others."""


def _fields(positions: range | tuple[int, ...]) -> str:
    return ", ".join(f"{{{position}}}" for position in positions)


# Calls


@cache
def call(count: int, keywords: bool = False) -> Form:
    """A call of argument 0 with `count` more, and then a dict of keywords if asked."""
    fields = _fields(range(1, count + 1))
    if keywords:
        return Form(f"{{0}}({fields}{', ' * bool(count)}**{{{count + 1}}})", is_call=True)
    return Form(f"{{0}}({fields})", operands=tuple(range(count + 1)), is_call=True)


@cache
def applied(count: int) -> Form:
    """A call of argument 1 with argument 0, the owner or target, and `count` more."""
    given = (0, *range(2, count + 2))
    return Form(f"{{1}}({_fields(given)})", operands=(1, *given))


@cache
def inherited(base: type, name: str, count: int = 0) -> Form:
    """A container's C method, called through its class so that no override runs."""
    given = tuple(range(count + 1))
    spelling = f"{base.__name__}.{name}({_fields(given)})"
    return Form(spelling, function=getattr(base, name), operands=given)


@cache
def method(name: str, count: int = 0) -> Form:
    return Form(f"{{0}}.{name}({_fields(range(1, count + 1))})")


APPLY = applied(0)
RELATE = Form("{2}({0}, {1})", operands=(2, 0, 1))
CALL_SPREAD = Form("{0}(*{1})", is_call=True)
CALL_SPREAD_KEYWORDS = Form("{0}(*{1}, **{2})", is_call=True)

# Reads

_FUNCTION_FIELDS = {"__code__": NativeStep.CODE, "__globals__": NativeStep.GLOBALS}


@cache
def attribute(name: str) -> Form:
    return Form(f"{{0}}.{name}", _FUNCTION_FIELDS.get(name, NativeStep.ATTRIBUTE), attribute=name)


@cache
def listing(base: type | None = None) -> Form:
    """The items or keys as a list, for a subclass through its `base`."""
    if base is None:
        return Form("[*{0}]", NativeStep.LIST)
    return Form(f"[*{inherited(base, '__iter__').spelling}]")


NOTHING = Form("None")
"""For a symbol that has no line of its own."""
ITSELF = Form("{0}")
ITEM = Form("{0}[{1}]", NativeStep.ITEM)
LENGTH = Form("len({0})", NativeStep.LENGTH)
TYPE = Form("type({0})", function=type, operands=(0,))
ID = Form("id({0})", function=id, operands=(0,))
REPR = Form("repr({0})", function=repr, operands=(0,))
DICT = attribute("__dict__")
SHAPE = attribute("shape")
MEMBER = Form("{1}.__get__({0})")
INSTANCE_DICTS = DICT, MEMBER
"""The two ways in which an object's dict is reached."""
LOCAL_DICT = Form("{1}({0}, '__dict__')")
CLOSURE_CELL = Form("{0}.__closure__[{1}]")
REDUCED = Form("{0}.__reduce__()[1]")
BOUND_TO_INSTANCE = Form("{0}.__get__({1}, type({1}))")
BOUND_TO_CLASS = Form("{0}.__get__(None, {1})")

# Guards


def _equals(subject: Form, test: NativeStep | None = None) -> Form:
    return Form(f"{subject.spelling} == {{1}}", test=test, subject=subject)


def _is(subject: Form, test: NativeStep | None = None) -> Form:
    return Form(f"{subject.spelling} is {{1}}", test=test, subject=subject)


@cache
def has_keys(base: type | None = None) -> Form:
    """Its keys are these strings, in this order."""
    keys = listing(base)
    items = "{0}" if base is None else inherited(base, "__iter__").spelling
    spelling = f"{{{{*map(type, {items})}}}} <= {{{{str}}}} and {keys.spelling} == {{1}}"
    return Form(spelling, test=NativeStep.HAS_KEYS if base is None else None, subject=keys)


@cache
def tensor(is_cpu: bool, has_sizes: bool) -> Form:
    """A tensor's dtype, layout, device (True for the CPU), `requires_grad`, sizes and strides."""
    device = _is(attribute("is_cpu")) if is_cpu else _equals(attribute("device"))
    parts = [_is(attribute("dtype")), _is(attribute("layout")), device]
    parts.append(_is(attribute("requires_grad")))
    if has_sizes:
        parts += [_equals(SHAPE), _equals(method("stride"))]
    tests = [part.spelling.format("{0}", f"{{{at}}}") for at, part in enumerate(parts, 1)]
    return Form(" and ".join(tests), test=NativeStep.TENSOR, parts=tuple(parts))


TRUE = Form("{0}", test=NativeStep.TRUE, subject=ITSELF)
IS = Form("{0} is {1}", test=NativeStep.IS, negation="{0} is not {1}", subject=ITSELF)
CONTAINS = Form("{1} in {0}", test=NativeStep.CONTAINS, negation="{1} not in {0}")
TYPE_IS = _is(TYPE, NativeStep.TYPE_IS)
HAS_LENGTH = _equals(LENGTH, NativeStep.HAS_LENGTH)
HAS_MRO = Form("{1}({0}) is {2}", test=NativeStep.HAS_MRO)
"""Argument 1 must be `class_mro`."""
HAS_NAME = _equals(attribute("__name__"))
HAS_REPR = _equals(REPR)
HAS_VARIABLE = _is(attribute("var"))
HAS_FLAG = Form("{1}({0}) & {2}")
HAS_HASHES = Form("tuple(map(hash, {0})) == {1}")
IS_LEAF = Form(
    "{0}.is_leaf", NativeStep.ATTRIBUTE, attribute="is_leaf", subject=attribute("is_leaf")
)
IS_BOUND = Form("{0} == {1}.__get__({2}, type({2}))")
ITEM_EQUALS = Form("{0}[{1}] == {2}")
MEMBER_EQUALS = Form("{1}.__get__({0}) == {2}")
FIELD_INDEX_EQUALS = _equals(Form("{0}.__reduce__()[1][0]"))
RESULT_EQUALS = _equals(call(0))
APPLIED_EQUALS = Form("{1}({0}) == {2}")
ALL_PASS = Form("all(map({1}, {0}))")
ALL_DISTINCT = Form("len(set(map(id, {0}))) == {1}")

# Operators on scalars


def _operator(function: Callable[..., Any], sign: str, **more: Any) -> Form:
    return Form(f"{{0}} {sign} {{1}}", function=function, operands=(0, 1), is_operator=True, **more)


EQUALS = _operator(operator.eq, "==", test=NativeStep.EQUALS, subject=ITSELF)
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"}
_SIGNS |= {"lt": "<", "le": "<=", "ne": "!=", "gt": ">", "ge": ">="}
OPERATORS: dict[Callable[..., Any], Form] = {
    getattr(operator, name): _operator(getattr(operator, name), sign)
    for name, sign in _SIGNS.items()
} | {operator.eq: EQUALS}
CHEAP_ON_NUMBERS = frozenset(
    {TRUE, *[OPERATORS[getattr(operator, name)] for name in "add sub lt le eq ne gt ge".split()]}
)

# Writes. Those that take a `sign` add to a number, or subtract from it, in one statement.

APPEND = method("append", 1)
EXTEND = method("extend", 1)
ADVANCE = Form("next({0}, None)")
SET_ITEM = Form("{0}[{1}] = {2}")
SET_GRAD = Form("{0}.grad = {1}")
SET_MEMBER = Form("{1}.__set__({0}, {2})")
DELETE_MEMBER = Form("{1}.__delete__({0})")
RESET_BY_TOKEN = Form("{1}.reset({0})")


@cache
def step_item(sign: str, base: type | None = None) -> Form:
    if base is None:
        return Form(f"{{0}}[{{1}}] {sign}= {{2}}")
    total = f"dict.__getitem__({{0}}, {{1}}) {sign} {{2}}"
    return Form(f"{base.__name__}.__setitem__({{0}}, {{1}}, {total})")


@cache
def step_cell(sign: str) -> Form:
    return Form(f"{{0}}.cell_contents {sign}= {{1}}")


@cache
def step_member(sign: str) -> Form:
    return Form(f"{{1}}.__set__({{0}}, {{1}}.__get__({{0}}) {sign} {{2}})")


@cache
def step_class_attribute(sign: str) -> Form:
    return Form(f"type.__setattr__({{0}}, {{1}}, {{2}}[{{1}}] {sign} {{3}})")
