"""How a saved graph holds what is not a tensor: Python numbers, and lists that grow."""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sot.report import Place
from sot.whole.errors import Refusal, WholeGraphError

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_TYPES = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}


def unsaveable(what: str, place: Place | None = None) -> WholeGraphError:
    refusal = Refusal("not-saveable", f"a .pt2 file cannot express {what}")
    refusal.place = place
    return refusal.error()


@contextlib.contextmanager
def translated_errors(place: Place | None = None, what: str = "this program") -> Iterator[None]:
    """Report a failure inside torch's exporter as a limit of the format."""
    try:
        yield
    except (WholeGraphError, OSError):
        raise
    except Exception as error:
        summary = str(error).strip().partition("\n")[0].rstrip(".")
        raise unsaveable(f"{what} ({type(error).__name__}: {summary})", place) from error


@dataclass
class Number:
    """A Python number that depends on tensor values, as a 0-d tensor on the CPU."""

    tensor: Tensor

    def returned(self) -> Any:
        """The format has no output that is a changing bool, so that stays a tensor."""
        return self.tensor if self.tensor.dtype is torch.bool else self.tensor.item()


def as_tensor(value: Any, kind: type | None = None) -> Tensor:
    if isinstance(value, Number):
        return value.tensor if kind is None else value.tensor.to(DTYPES[kind])
    kind = kind or _TYPES.get(type(value), type(value))
    if kind not in DTYPES:
        raise TypeError(f"a {kind.__name__} depends on tensor values")
    if isinstance(value, torch.SymBool):
        value = torch.sym_ite(value, 1, 0)
    return torch.full((), value, dtype=DTYPES[kind], device="cpu")


def _number(tensor: Tensor, kind: type | None = None) -> Number:
    natural = float if tensor.is_floating_point() else bool if tensor.dtype is torch.bool else int
    return Number(tensor.detach().reshape(()).to("cpu", DTYPES[kind or natural]))


READS: dict[str, Callable[..., Number]] = {
    "item": _number,
    "int": lambda tensor: _number(tensor, int),
    "index": lambda tensor: _number(tensor, int),
    "float": lambda tensor: _number(tensor, float),
    "bool": lambda tensor: _number(tensor, bool),
    "is_nonzero": lambda tensor: _number(tensor, bool),
    "equal": lambda a, b: _number((a == b).all() if a.shape == b.shape else as_tensor(False)),
    "allclose": lambda *args, **kwargs: _number(torch.isclose(*args, **kwargs).all()),
}


def _fold(choose: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def fold(best: Any, *others: Any) -> Any:
        for other in others:
            best = choose(best, other)
        return best

    return fold


_ON_SIZES: dict[Any, Callable[..., Any]] = {
    min: _fold(torch.sym_min),
    max: _fold(torch.sym_max),
    int: torch.sym_int,
    float: torch.sym_float,
}
# The exporter takes every free size to be 2 or more, and would decide these tests by that.
_TESTS = {getattr(operator, name) for name in "lt le eq ne gt ge truth not_".split()} | {bool}
_ON_BOOLS = (operator.and_, operator.or_, operator.xor)
_ON_NUMBERS: dict[Any, Callable[..., Tensor]] = {
    **{
        getattr(operator, name): getattr(operator, name)
        for name in "add sub mul floordiv mod neg pos abs lt le eq ne gt ge and_ or_ xor".split()
    },
    **{
        getattr(math, name): lambda value, name=name: getattr(torch, name)(value.double())
        for name in "sqrt exp log log2 log10 log1p sin cos tan tanh isnan isinf isfinite".split()
    },
    abs: torch.abs,
    bool: Tensor.bool,
    int: Tensor.long,
    float: Tensor.double,
    round: lambda value: value.double().round().long(),
    pow: lambda a, b: a**b,
    min: _fold(lambda best, other: torch.where(other < best, other, best)),
    max: _fold(lambda best, other: torch.where(other > best, other, best)),
    math.floor: lambda value: value.floor().long(),
    math.ceil: lambda value: value.ceil().long(),
    operator.truediv: lambda a, b: a.double() / b.double(),
    operator.truth: Tensor.bool,
    operator.not_: torch.logical_not,
}


def calculate(function: Any, args: list[Any]) -> Any:
    """Arithmetic, of which some operand is a `Number` or a free size."""
    if function is sum:
        return _fold(lambda a, b: calculate(operator.add, [a, b]))(*args[1:], *args[0])
    if function is operator.is_not:  # Whether a variable is bound. Here every one is.
        return args[0] is not args[1]
    is_free = any(isinstance(arg, SYMBOLIC) for arg in args)
    if not any(isinstance(arg, Number) for arg in args) and not (is_free and function in _TESTS):
        return (_ON_SIZES.get(function, function) if is_free else function)(*args)
    if function not in _ON_NUMBERS:
        raise TypeError("its operand depends on tensor values")
    tensors = [as_tensor(arg) for arg in args]
    if function not in _ON_BOOLS:
        tensors = [tensor.long() if tensor.dtype is torch.bool else tensor for tensor in tensors]
    return Number(_ON_NUMBERS[function](*tensors))


@dataclass
class Rows:
    """A list of tensors whose length depends on tensor values.

    Each chunk is a tensor of items, and a mask of those that are in the list. In a loop's body, the
    list starts with the items of the earlier turns, which `earlier` stands for.
    """

    chunks: list[tuple[Tensor, Tensor]]
    earlier: object = None

    @classmethod
    def of(cls, items: Any) -> "Rows":
        if isinstance(items, Rows):
            return items
        if not all(isinstance(item, Tensor) for item in items):
            raise TypeError("a list that grows by anything but tensors")
        masks = [torch.ones(1, dtype=torch.bool, device=item.device) for item in items]
        return cls([(item.unsqueeze(0), mask) for item, mask in zip(items, masks, strict=True)])

    def __add__(self, other: Any) -> "Rows":
        other = Rows.of(other)
        if other.earlier is not None:
            raise TypeError("a loop reads the list that it appends to")
        return Rows(self.chunks + other.chunks, self.earlier)

    def __radd__(self, other: Any) -> "Rows":
        return Rows.of(other) + self if other else self

    def packed(self) -> tuple[Tensor, Tensor]:
        items, masks = zip(*self.chunks, strict=True)
        return torch.cat(items), torch.cat(masks)

    def stacked(self) -> Tensor:
        if self.earlier is not None:
            raise TypeError("a loop reads the list that it appends to")
        items, mask = self.packed()
        return items.index_select(0, mask.nonzero().squeeze(1))


def use_rows(function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """An operation of which some operand is a `Rows`."""
    if function is operator.add:
        return args[0] + args[1]
    rows = args[0].stacked()
    if function is len:
        return Number(as_tensor(rows.shape[0]))
    if function is operator.getitem:
        index = as_tensor(args[1]) % as_tensor(rows.shape[0])
        return rows.index_select(0, index.reshape(1).to(rows.device)).squeeze(0)
    dim = [*args[1:], *kwargs.values(), 0][0]
    if function is torch.stack:
        return rows.movedim(0, dim).contiguous()
    if function not in (torch.cat, torch.concat, torch.concatenate):
        raise TypeError("the length of its list depends on tensor values")
    dim %= rows.ndim - 1
    return rows.movedim(0, dim).flatten(dim, dim + 1).contiguous()
