"""Expressions as torch's `SymInt`, `SymFloat` and `SymBool`, and tensors with such sizes.

Torch's composite operators and derivatives compute on these. Each question that they ask gets the
present example's answer, and so becomes a condition.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from sot import private_torch
from sot.ir import views
from sot.ir.expressions import Expr, apply, kind_of, negation
from sot.ir.plan import View
from sot.ir.sizes import hint, pinned, require
from sot.ops import operator_name
from sot.private_torch import Interceptor, Operator
from sot.refusals import Refused
from sot.trees import map_leaves

_WRAPPERS = {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}
SYMBOLS = frozenset(_WRAPPERS.values())
_HIGHEST_POWER = 8


def compute(op: str, a: Any, b: Any) -> Any:
    """Python's arithmetic. What no expression can say is pinned."""
    are_whole = kind_of(a) is kind_of(b) is int
    if op in ("floordiv", "mod"):
        if not (are_whole and require(b != 0)):
            return apply(op, pinned(a), pinned(b))
    elif op == "pow" and are_whole:
        if 0 <= (b := pinned(b)) <= _HIGHEST_POWER:
            return math.prod([a] * b)
        if b > 0:
            return pinned(a) ** b
    return apply(op, a, b)


def _method(function: Callable[..., Any]) -> Callable[..., "SizeNode"]:
    return lambda *nodes: SizeNode(function(*[node.value for node in nodes]))


def _binary(op: str) -> Callable[..., "SizeNode"]:
    return lambda a, b: SizeNode(compute(op, a.value, b.value))


def _unary(op: str) -> Callable[..., "SizeNode"]:
    return lambda a: SizeNode(apply(op, a.value))


class SizeNode:
    """What a `SymInt` wraps. Torch calls its methods by name, from Python and from C++."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    add, sub, mul, mod = map(_binary, ("add", "sub", "mul", "mod"))
    eq, ne, lt, le = map(_binary, ("eq", "ne", "lt", "le"))
    gt, ge = _method(lambda a, b: a > b), _method(lambda a, b: a >= b)
    floordiv = int_floordiv = _binary("floordiv")
    truediv = int_truediv = float_truediv = _binary("truediv")
    pow = float_pow = pow_by_natural = _binary("pow")
    sym_and = and_ = _binary("and_")
    sym_or = or_ = _binary("or_")
    sym_float, sym_sqrt, floor, ceil = map(_unary, ("float", "sqrt", "floor", "ceil"))
    sym_int = trunc = _unary("trunc")
    sym_not, neg = _method(negation), _method(lambda a: -a)
    abs = _method(lambda a: -a if require(a < 0) else a)
    sym_max = _method(lambda a, b: a if require(a >= b) else b)
    sym_min = _method(lambda a, b: a if require(a <= b) else b)
    sym_ite = _method(lambda claim, a, b: a if require(claim) else b)
    clone = pos = _method(lambda a: a)

    def guard(self, file: str = "", line: int = 0) -> Any:
        return pinned(self.value)

    # Even the questions that may go unanswered get the real answer, to stay on the real path.
    guard_or_false = guard_or_true = statically_known_true = guard_size_oblivious = guard
    bool_ = int_ = guard_bool = guard_int = guard_float = expect_true = guard

    def wrap_int(self, value: Any) -> "SizeNode":
        return SizeNode(value)

    wrap_float = wrap_bool = wrap_int

    def is_int(self) -> bool:
        return kind_of(self.value) is int

    def is_float(self) -> bool:
        return kind_of(self.value) is float

    def is_bool(self) -> bool:
        return kind_of(self.value) is bool

    def is_constant(self) -> bool:
        return type(self.value) in (int, bool)

    def maybe_as_int(self) -> int | None:
        return self.value if type(self.value) is int else None

    def has_hint(self) -> bool:
        return True

    is_symbolic = has_hint

    def is_nested_int(self) -> bool:
        return False

    @property
    def hint(self) -> Any:
        return hint(self.value)

    def __repr__(self) -> Any:
        return repr(self.value)

    str = _graph_repr = __repr__


def to_torch(value: Any) -> Any:
    return _WRAPPERS[value.kind](SizeNode(value)) if type(value) is Expr else value


def from_torch(value: Any) -> Any:
    """A stand-in becomes its view, and a symbol its expression, inside lists too."""
    kind = type(value)
    if kind is StandIn:
        return value.window
    if kind in SYMBOLS:
        return value.node.value
    return kind(map(from_torch, value)) if kind in (list, tuple) else value


def map_symbols(function: Callable[[Any], Any], value: Any) -> Any:
    """Replace each symbol by a function of its expression, inside sizes and slices too."""

    def change(leaf: Any) -> Any:
        if type(leaf) is torch.Size:
            return torch.Size(map(change, leaf))
        if type(leaf) is slice:
            return slice(*map_leaves(change, (leaf.start, leaf.stop, leaf.step)))
        return function(leaf.node.value) if type(leaf) in SYMBOLS else leaf

    return map_leaves(change, value)


class StandIn(Tensor):
    """A tensor with a place in a plan and no data. Only views of it work outside a dry run."""

    window: View
    __torch_function__ = private_torch.no_torch_function

    @staticmethod
    def of(view: View, dtype: torch.dtype, device: torch.device) -> "StandIn":
        layout = [*map(to_torch, view.size)], [*map(to_torch, view.stride)], to_torch(view.offset)
        made: StandIn = private_torch.empty_shell(StandIn, *layout, dtype, device)
        made.window = view
        return made

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return without_kernel(op, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StandIn({self.window})"


def without_kernel(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Answer a call that makes a view of a stand-in, or asks about its sizes."""
    name, first = operator_name(op), args[0] if args else None
    if name in ("size", "stride"):  # C++ wants plain ints
        return [pinned(size) for size in getattr(args[0].window, name)]
    if name == "_has_compatible_shallow_copy_type":
        return True
    if name == "is_same_size":
        one, other = (x.window.size for x in args)
        return len(one) == len(other) and all(require(a == b) for a, b in zip(one, other))  # noqa: B905
    rule = views.RULES.get(name.removesuffix("_"))
    if rule is None or type(first) is not StandIn or op is torch.ops.aten.view.dtype:
        raise Refused("fixed-sizes", f"{op} came in a dry run, but not in the recording")
    found = rule(*from_torch(args), *from_torch([*kwargs.values()]))
    is_foreign = first.is_inference() != torch.is_inference_mode_enabled()
    with torch.inference_mode(first.is_inference()) if is_foreign else nullcontext():
        made = map_leaves(lambda view: StandIn.of(view, first.dtype, first.device), found)
    if not name.endswith("_"):
        return made
    first.data, first.window = made, made.window
    return first


class Concrete(Interceptor):
    """Gives real kernels the present example's numbers, where autograd's nodes hold symbols."""

    def intercept(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        named = {name: map_symbols(hint, value) for name, value in kwargs.items()}
        return private_torch.entry_point(op)(*map_symbols(hint, args), **named)
