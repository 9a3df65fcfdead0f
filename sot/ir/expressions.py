"""Numbers that depend on a general plan's variables, as data.

A variable is an integer of 2 or more. Integer arithmetic is kept as a polynomial, so that equal
sizes are one object. Arithmetic on floats stays as it was written, since regrouping would change
its rounding. A claim is an expression whose value is a bool.
"""

import math
import operator
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import count, product
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

LEAST = 2
"""Lengths of 0 and 1 broadcast and stride differently, so no variable stands for them."""
LIMIT = 2**53
"""No integer expression reaches it, or its negative, at the sizes that a plan serves."""


def _quotient(a: float, b: float) -> float:
    return a / b if b else math.inf * a * math.copysign(1, b)


def _or_nan(function: Callable[..., float]) -> Callable[..., float]:
    def total(*args: float) -> float:
        try:
            return function(*args)
        except ValueError:
            return math.nan if args[0] else math.inf

    return total


MEANINGS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "add sub mul floordiv mod".split()},
    **{name: getattr(operator, name) for name in "eq ne lt le and_ or_".split()},
    **{name: getattr(math, name) for name in "floor ceil trunc".split()},
    "truediv": _quotient,
    "pow": _or_nan(math.pow),
    "sqrt": _or_nan(math.sqrt),
    "float": float,
}
"""The operations, as Python computes them. `csrc/formulas.h` has the same.

No plan serves sizes at which a float is not finite. Torch's derivatives compute such floats in C++,
where that is no error.
"""
_COMPARISONS = ("eq", "ne", "lt", "le")
_KINDS: dict[str, type] = {
    **dict.fromkeys((*_COMPARISONS, "and_", "or_"), bool),
    **dict.fromkeys(("truediv", "pow", "sqrt", "float"), float),
    **dict.fromkeys(("floor", "ceil", "trunc"), int),
}

Monomial: TypeAlias = tuple["Expr", ...]
Polynomial: TypeAlias = dict[Monomial, int]


def _binary(op: str, is_reflected: bool = False) -> Callable[["Expr", Any], Any]:
    def method(self: "Expr", other: Any) -> Any:
        if type(other) not in (Expr, int, float, bool):
            return NotImplemented
        return apply(op, other, self) if is_reflected else apply(op, self, other)

    return method


class Expr:
    """`op` is "variable", "sum" with pairs of a monomial and a factor, or one of `MEANINGS`.

    Comparing gives a bool if the answer is certain, and otherwise a claim for `sot.ir.sizes`.
    """

    __slots__ = ("__weakref__", "args", "kind", "op", "serial")

    def __init__(self, op: str, args: tuple[Any, ...], kind: type) -> None:
        self.op, self.args, self.kind, self.serial = op, args, kind, next(_serials)

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __floordiv__, __rfloordiv__ = _binary("floordiv"), _binary("floordiv", True)
    __mod__, __rmod__ = _binary("mod"), _binary("mod", True)
    __truediv__, __rtruediv__ = _binary("truediv"), _binary("truediv", True)
    __and__ = __rand__ = _binary("and_")
    __or__ = __ror__ = _binary("or_")
    __eq__, __ne__ = _binary("eq"), _binary("ne")
    __lt__, __gt__ = _binary("lt"), _binary("lt", True)
    __le__, __ge__ = _binary("le"), _binary("le", True)
    __pow__ = _binary("pow")
    __hash__ = object.__hash__

    def __neg__(self) -> Any:
        return self * -1

    def __bool__(self) -> bool:
        """So tuples and views are equal only where that is certain."""
        if self.op in ("eq", "ne"):
            return self.op == "ne"
        raise TypeError(f"{self} has no truth value: ask `known` or `require`")

    def __repr__(self) -> str:
        if self.op == "variable":
            return f"n{self.args[0]}"
        if self.op != "sum":
            return f"{self.op}({', '.join(map(repr, self.args))})"
        terms = [[factor] * (factor != 1 or not atoms) + [*atoms] for atoms, factor in self.args]
        return f"({' + '.join('*'.join(map(repr, term)) for term in terms)})"


_serials = count()
_interned: WeakValueDictionary[Any, Expr] = WeakValueDictionary()


def _make(op: str, args: tuple[Any, ...], kind: type) -> Expr:
    # 1, 1.0 and True differ, and so do the two zeros.
    key = op, args if op == "sum" else tuple([a if type(a) is Expr else repr(a) for a in args])
    found = _interned.get(key)
    return _interned.setdefault(key, Expr(op, args, kind)) if found is None else found


def variable(index: int) -> Expr:
    return _make("variable", (index,), int)


def kind_of(value: Any) -> type:
    """The Python type of a number, or of an expression's values."""
    return value.kind if type(value) is Expr else type(value)


def apply(op: str, *args: Any) -> Any:
    """One of `MEANINGS`, on numbers and expressions."""
    if Expr not in map(type, args):
        return MEANINGS[op](*args)
    kinds = set(map(kind_of, args))
    if op in ("and_", "or_"):
        for one, other in (args, args[::-1]):
            if type(one) is bool:
                return other if one == (op == "and_") else one
    elif kinds == {int} and op not in ("truediv", "pow", "sqrt", "float"):
        return _on_integers(op, *args) if len(args) == 2 else args[0]
    elif op == "float" and kinds == {float}:
        return args[0]
    return _make(op, args, _KINDS.get(op, float if float in kinds else int))


@lru_cache(maxsize=1 << 14)
def _on_integers(op: str, a: Any, b: Any) -> Any:
    if op in _COMPARISONS and any(type(side) is int and abs(side) >= LIMIT for side in (a, b)):
        return MEANINGS[op](*[side if type(side) is int else 0 for side in (a, b)])
    left, right = terms_of(a), terms_of(b)
    if op == "mul":
        return from_terms(_times(left, right))
    if op in ("floordiv", "mod"):
        return _divided(op, a, b)
    total = _collect([*left.items(), *[(m, f if op == "add" else -f) for m, f in right.items()]])
    if op not in _COMPARISONS:
        return from_terms(total)
    low, high = _bounds(total)
    ends = [low, high, 0] if low < 0 < high else [low, high]
    answers = {MEANINGS[op](end, 0) for end in ends}
    if len(answers) == 1:
        return answers.pop()
    common = math.gcd(*total.values())
    if op in ("eq", "ne"):
        if total.get((), 0) % math.gcd(*[factor for atoms, factor in total.items() if atoms]):
            return op == "ne"
        common *= 1 if total[max(total, key=_order)] > 0 else -1
    return _make(op, (from_terms({m: f // common for m, f in total.items()}), 0), bool)


def terms_of(value: Any) -> Polynomial:
    if type(value) is not Expr:
        return {(): value} if value else {}
    return dict(value.args) if value.op == "sum" else {(value,): 1}


def from_terms(terms: Polynomial) -> Any:
    if not any(terms):
        return terms.get((), 0)
    pairs = sorted(terms.items(), key=lambda term: _order(term[0]), reverse=True)
    (atoms, factor), *others = pairs
    return atoms[0] if len(atoms) == factor == 1 and not others else _make("sum", (*pairs,), int)


def _order(atoms: Monomial) -> tuple[int, ...]:
    return len(atoms), *[atom.serial for atom in atoms]


def _monomial(atoms: Iterable[Expr]) -> Monomial:
    return tuple(sorted(atoms, key=lambda atom: -atom.serial))


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    total: Polynomial = {}
    for atoms, factor in terms:
        total[atoms] = total.get(atoms, 0) + factor
    return {atoms: factor for atoms, factor in total.items() if factor}


def _times(left: Polynomial, right: Polynomial) -> Polynomial:
    pairs = product(left.items(), right.items())
    return _collect((_monomial(a + b), f * g) for (a, f), (b, g) in pairs)


def _divided(op: str, a: Any, b: Any) -> Any:
    """Whoever may divide by zero must ask about that first."""
    rest, divisor, quotient = terms_of(a), terms_of(b), Polynomial()
    if not divisor:
        raise ZeroDivisionError
    lead = max(divisor, key=_order)
    while rest:
        atoms = max(rest, key=_order)
        left = list(atoms)
        for atom in lead:
            if atom in left:
                left.remove(atom)
        if len(left) != len(atoms) - len(lead) or rest[atoms] % divisor[lead]:
            break
        term = {tuple(left): rest[atoms] // divisor[lead]}
        quotient |= term
        rest = _collect([*rest.items(), *[(m, -f) for m, f in _times(term, divisor).items()]])
    if not rest:
        return from_terms(quotient) if op == "floordiv" else 0
    remainder = from_terms(rest)
    is_plain = type(remainder) is int and type(b) is int
    last = MEANINGS[op](remainder, b) if is_plain else _make(op, (remainder, b), int)
    return from_terms(quotient) + last if op == "floordiv" else last


def _bounds(terms: Polynomial) -> tuple[float, float]:
    """Each atom is written as its least value plus something that is not negative."""
    shifted: list[tuple[Monomial, int]] = []
    for atoms, factor in terms.items():
        term = {Monomial(): factor}
        for atom in atoms:
            if (least := _least(atom)) is None:
                return -math.inf, math.inf
            term = _times(term, {(atom,): 1, (): least})
        shifted += term.items()
    total = _collect(shifted)
    start, signs = total.pop((), 0), {factor > 0 for factor in total.values()}
    return -math.inf if False in signs else start, math.inf if True in signs else start


def _least(atom: Expr) -> int | None:
    if atom.op == "variable":
        return LEAST
    if atom.op not in ("floordiv", "mod") or type(atom.args[1]) is not int or atom.args[1] < 0:
        return None
    if atom.op == "mod":
        return 0
    low = _bounds(terms_of(atom.args[0]))[0]
    return None if low == -math.inf else int(low) // atom.args[1]


def negation(claim: Any) -> Any:
    """Floats in claims are finite, so each comparison has an opposite."""
    if type(claim) is not Expr:
        return not claim
    a, b = claim.args
    if claim.op in ("and_", "or_"):
        return apply("or_" if claim.op == "and_" else "and_", negation(a), negation(b))
    return apply({"eq": "ne", "ne": "eq", "lt": "le", "le": "lt"}[claim.op], b, a)


def evaluate(value: Any, memo: dict[Expr, Any]) -> Any:
    """`memo` starts with numbers or expressions for variables. Other variables stay."""
    if type(value) is not Expr:
        return value
    if (found := memo.get(value)) is not None:
        return found
    if value.op == "variable":
        return value
    if value.op == "sum":
        found = sum(math.prod([evaluate(a, memo) for a in m], start=f) for m, f in value.args)
    else:
        found = apply(value.op, *[evaluate(arg, memo) for arg in value.args])
    memo[value] = found
    return found


def variables_in(value: Any) -> set[Expr]:
    if type(value) is not Expr:
        return set()
    if value.op == "variable":
        return {value}
    parts = [atom for atoms, _ in value.args for atom in atoms] if value.op == "sum" else value.args
    return set[Expr]().union(*map(variables_in, parts))
