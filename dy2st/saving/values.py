"""How a saved graph holds what is not a tensor: Python numbers, and lists that grow."""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sot.private_torch import exporter
from sot.report import Place
from sot.whole.errors import WholeGraphError, WholeRefusal

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_TYPES = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}


def unsaveable(what: str, place: Place | None = None) -> WholeGraphError:
    refusal = WholeRefusal("not-saveable", f"a .pt2 file cannot express {what}")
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


def _ensure_fits(estimate: Tensor) -> None:
    message = "OverflowError: a saved int must be finite and fit into 64 bits"
    exporter.require(estimate.double().abs() < 2.0**63, message)


def _integer(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point():
        _ensure_fits(tensor)
    return tensor.long()


def _number(tensor: Tensor, kind: type | None = None) -> Number:
    tensor = _integer(tensor.detach()) if kind is int else tensor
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


ON_SIZES: dict[Any, Callable[..., Any]] = {
    min: _fold(torch.sym_min),
    max: _fold(torch.sym_max),
    abs: lambda value: torch.sym_max(value, -value),
    int: torch.sym_int,
    float: torch.sym_float,
}
# The exporter would decide these tests by the example, and refuse the sizes that differ.
TESTS = {getattr(operator, name) for name in "lt le eq ne gt ge truth not_".split()} | {bool}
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
    int: _integer,
    float: Tensor.double,
    round: lambda value: _integer(value.round() if value.is_floating_point() else value),
    pow: lambda a, b: a**b,
    min: _fold(lambda best, other: torch.where(other < best, other, best)),
    max: _fold(lambda best, other: torch.where(other > best, other, best)),
    math.floor: lambda value: _integer(value.floor()),
    math.ceil: lambda value: _integer(value.ceil()),
    operator.truediv: lambda a, b: a.double() / b.double(),
    operator.truth: Tensor.bool,
    operator.not_: torch.logical_not,
}


_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
_GROWING = (operator.add, operator.sub, operator.mul, pow)
_PARTIAL = {
    pow,
    *[getattr(math, name) for name in "sqrt exp log log2 log10 log1p sin cos tan".split()],
}


def on_sizes(function: Any, *args: Any) -> Any:
    """Arithmetic on constants and free sizes, which leaves the sizes free."""
    if function in (min, max) and len(args) == 1:
        args = tuple(args[0])
    is_free = any(isinstance(arg, SYMBOLIC) for arg in args)
    return (ON_SIZES.get(function, function) if is_free else function)(*args)


def calculate(function: Any, args: list[Any]) -> Any:
    """Arithmetic, of which some operand is a `Number` or a free size."""
    if function is sum:
        return _fold(lambda a, b: calculate(operator.add, [a, b]))(*args[1:], *args[0])
    if function in (operator.eq, operator.ne) and all(isinstance(arg, tuple) for arg in args):
        same = len(args[0]) == len(args[1])
        for pair in zip(*args, strict=False):
            same = calculate(operator.and_, [same, calculate(operator.eq, list(pair))])
        return same if function is operator.eq else calculate(operator.not_, [same])
    is_free = any(isinstance(arg, SYMBOLIC) for arg in args)
    if not any(isinstance(arg, Number) for arg in args) and not (is_free and function in TESTS):
        return on_sizes(function, *args)
    if function not in _ON_NUMBERS:
        raise TypeError("its operand depends on tensor values")
    tensors = [as_tensor(arg) for arg in args]
    if function not in _ON_BOOLS:
        tensors = [tensor.long() if tensor.dtype is torch.bool else tensor for tensor in tensors]
    if function is pow and type(args[1]) is int and args[1] < 0:
        tensors = [tensor.double() for tensor in tensors]
    return Number(_checked(function, tensors))


def _checked(function: Any, operands: list[Tensor]) -> Tensor:
    """Raise where Python does, and where its answer is no int64 or float64."""
    if function in _DIVISIONS:
        exporter.require(operands[1] != 0, "ZeroDivisionError: division by zero")
    result = _ON_NUMBERS[function](*operands)
    if function in _GROWING and not result.is_floating_point():
        _ensure_fits(function(*[operand.double() for operand in operands]))
        if function is pow:
            exporter.require(operands[1] >= 0, "a saved int cannot have a negative power")
    elif function in _PARTIAL:
        given = torch.stack([operand.double() for operand in operands])
        is_fine = torch.where(result.isnan(), given.isnan().any(), ~given.isfinite().all())
        message = f"ValueError: {function.__name__}() is out of its domain or range"
        exporter.require(result.isfinite() | is_fine, message)
    return result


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
    count = as_tensor(rows.shape[0])
    if function is operator.getitem:
        index = as_tensor(args[1])
        exporter.require((-count <= index) & (index < count), "IndexError: list index out of range")
        return rows.index_select(0, (index % count).reshape(1).to(rows.device)).squeeze(0)
    exporter.require(count > 0, "expected a non-empty list of tensors")
    dim = [*args[1:], *kwargs.values(), 0][0]
    if function is torch.stack:
        return rows.movedim(0, dim).contiguous()
    if function not in (torch.cat, torch.concat, torch.concatenate):
        raise TypeError("the length of its list depends on tensor values")
    dim %= rows.ndim - 1
    return rows.movedim(0, dim).flatten(dim, dim + 1).contiguous()
