"""The first difference between two nested values, with the path that leads to it."""

import cmath
import functools
import sys
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

_Pairs = Iterator[tuple[Any, Any, str]]
_SEQUENCES = (list, tuple, deque)
_MUTABLE = (list, dict, set, deque, bytearray, torch.Tensor, torch.nn.Module)
_BY_EQUALITY = (int, str, bytes, set, frozenset, ModuleType)
_HALF_TOLERANCES = (2e-2, 1e-2)
_HIDDEN_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    BaseException: ("__cause__", "__context__", "__suppress_context__"),
    BaseExceptionGroup: ("exceptions",),
    MethodType: ("__func__", "__self__"),
    BuiltinMethodType: ("__name__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
}


class Comparison:
    """Compares types, structure, values and aliasing, and looks inside objects."""

    def __init__(self, rtol: float, atol: float) -> None:
        self._rtol, self._atol = rtol, atol
        # Holding the pairs keeps their ids from being reused.
        self._seen: dict[tuple[int, int], tuple[Any, Any]] = {}
        self._first_paths: tuple[dict[int, str], dict[int, str]] = {}, {}
        self._storage_paths: tuple[dict[int, str], dict[int, str]] = {}, {}
        self.tensors: list[tuple[str, torch.Tensor, torch.Tensor]] = []
        """Each pair of tensors that was met, after its path."""

    def afresh(self) -> "Comparison":
        return Comparison(self._rtol, self._atol)

    def difference(self, got: Any, want: Any, path: str) -> str | None:
        if got is want or (id(got), id(want)) in self._seen:
            return None
        self._seen[id(got), id(want)] = got, want
        if _name(type(got)) != _name(type(want)):
            return f"{path} is of type {type(got).__name__}, but eager's is {type(want).__name__}"
        if problem := self._own_difference(got, want) or self._alias_difference(got, want, path):
            return f"{path} {problem}"
        if isinstance(want, torch.Tensor):
            self.tensors.append((path, got, want))
        for one, other, step in _parts(got, want):
            if found := self.difference(one, other, path + step):
                return found
        return None

    def _alias_difference(self, got: Any, want: Any, path: str) -> str | None:
        """A later write would show which mutable objects are one, and which share memory."""
        if not isinstance(want, _MUTABLE) and (callable(want) or not hasattr(want, "__dict__")):
            return None
        found = _sharing(self._first_paths, (id(got), id(want)), path, "the same object as")
        if found or not isinstance(want, torch.Tensor):
            return found
        addresses = _address(got), _address(want)
        if not all(addresses):
            return None
        return _sharing(self._storage_paths, addresses, path, "in the same memory as")

    def _own_difference(self, got: Any, want: Any) -> str | None:
        numpy = sys.modules.get("numpy")
        if isinstance(want, torch.Tensor):
            return self._tensor_difference(got, want)
        if numpy and isinstance(want, numpy.ndarray | numpy.generic):
            return _unequal("has dtype", got.dtype, want.dtype) or _unequal(
                "has shape", got.shape, want.shape
            )
        if isinstance(want, float | complex):
            close = cmath.isclose(got, want, rel_tol=self._rtol, abs_tol=self._atol)
            both_nan = cmath.isnan(got) and cmath.isnan(want)
            return None if close or both_nan else _unequal("is", got, want)
        if isinstance(want, (Mapping, *_SEQUENCES)):
            return _unequal("has length", len(got), len(want))
        if isinstance(want, BaseException):
            return _unequal("says", str(got), str(want))
        if isinstance(want, weakref.ref):  # A deep copy leaves it pointing at the original.
            return None
        if isinstance(want, type | FunctionType):
            return _unequal("is", _name(got), _name(want))
        has_equality = type(want).__eq__ is not object.__eq__
        if isinstance(want, _BY_EQUALITY) or (has_equality and not _attributes(want)):
            return _unequal("is", got, want)
        return _unequal("has attributes", sorted(_attributes(got)), sorted(_attributes(want)))

    def _tensor_difference(self, got: torch.Tensor, want: torch.Tensor) -> str | None:
        rtol, atol = self._rtol, self._atol
        if want.dtype in (torch.float16, torch.bfloat16):
            rtol, atol = map(max, (rtol, atol), _HALF_TOLERANCES)
        elif not (want.is_floating_point() or want.is_complex()):
            rtol = atol = 0
        try:
            if not _is_identical(got, want):
                torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError as error:
            return f"differs from eager's: {error}"
        return _unequal("has requires_grad", got.requires_grad, want.requires_grad)


def _is_identical(got: torch.Tensor, want: torch.Tensor) -> bool:
    """The usual case, at a fraction of the cost of `assert_close`."""
    plain = all(t.is_cpu and t.layout is torch.strided and not t.is_nested for t in (got, want))
    return plain and got.dtype is want.dtype and torch.equal(got, want)


def _sharing(
    paths: tuple[dict[int, str], dict[int, str]], keys: tuple[int, int], path: str, how: str
) -> str | None:
    ours, theirs = (first.setdefault(key, path) for first, key in zip(paths, keys, strict=True))
    if ours == theirs:
        return None
    if ours == path:
        return f"is not {how} {theirs}, but eager's is"
    return f"is {how} {ours}, but eager's is not"


def _address(tensor: torch.Tensor) -> int:
    """Zero for a tensor that has no memory of its own to compare."""
    try:
        return tensor.untyped_storage().data_ptr() if tensor.numel() else 0
    except (NotImplementedError, RuntimeError):
        return 0


def _parts(got: Any, want: Any) -> _Pairs:
    """The pairs inside two values of one type and size."""
    numpy = sys.modules.get("numpy")
    if isinstance(want, torch.Tensor):
        if want.is_leaf and got.is_leaf:
            yield got.grad, want.grad, ".grad"
    elif numpy and isinstance(want, numpy.ndarray | numpy.generic):
        yield got.tolist(), want.tolist(), ""
    elif isinstance(want, Mapping):
        yield list(got), list(want), ".keys()"
        for key, one, other in zip(want, got.values(), want.values(), strict=True):
            yield one, other, f"[{key!r}]"
    elif isinstance(want, _SEQUENCES):
        for index, (one, other) in enumerate(zip(got, want, strict=True)):
            yield one, other, f"[{index}]"
    elif not isinstance(want, type | FunctionType | ModuleType):
        ours = _attributes(got)
        for name, value in _attributes(want).items():
            yield ours.get(name), value, f".{name}"


def _attributes(value: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    found = {**(in_dict or {}), **(in_slots or {})}
    for kind, names in _HIDDEN_ATTRIBUTES.items():
        if isinstance(value, kind):
            found |= {name: getattr(value, name) for name in names}
    # `to_static` puts its wrapper there, on one side only.
    if isinstance(value, torch.nn.Module):
        found.pop("forward", None)
    return found


def _name(definition: Any) -> str:
    """Classes and functions are compared by name, since each call may define its own."""
    return f"{definition.__module__}.{definition.__qualname__}"


def _unequal(verb: str, got: object, want: object) -> str | None:
    return None if got == want else f"{verb} {got!r}, but eager's {verb} {want!r}"
