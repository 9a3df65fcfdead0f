"""Which of torch's callables are tensor operations, and what they are called."""

import inspect
import types
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from sot import private_torch
from sot.ops.effects import INLINED

_PYTHON_MODULES = {
    "torch.nn.functional",
    "torch.functional",
    "torch._tensor",
    "torch._jit_internal",
}


class TensorOperation(NamedTuple):
    target: Callable[..., Any] | str
    """What the graph calls: a function, or the name of a method."""
    name: str
    stem: str
    """The name without the marks of a special or in-place method."""
    in_place: bool
    parameters: tuple[str, ...] = ()
    """Those of a Python function."""
    not_tensors: frozenset[str] = frozenset()
    """The parameters that are not declared to be tensors."""
    custom: bool = False
    total: bool = False
    """Whether it is known never to fail."""

    @property
    def takes_tensor_first(self) -> bool:
        return hasattr(torch.Tensor, self.name) or type(self.target) is types.FunctionType


def describe(target: Callable[..., Any] | str, name: str, **more: Any) -> TensorOperation:
    stem = name.strip("_") if name.startswith("__") else name.removesuffix("_")
    stem = stem.removeprefix("_foreach_")
    in_place = name.endswith("_") and not name.endswith("__") or stem == "setitem"
    if name.startswith("__i") and hasattr(int, f"__{stem[1:]}__") and stem != "imatmul":
        stem, in_place = stem[1:], True
    return TensorOperation(target, name, stem, in_place, **more)


@cache
def _native_functions() -> dict[int, TensorOperation]:
    found = {}
    for space in private_torch.FUNCTION_NAMESPACES:
        for name in dir(space):
            function = getattr(space, name)
            if isinstance(function, types.BuiltinFunctionType) and not name.startswith("__"):
                found[id(function)] = describe(function, name)
    for name, method in vars(private_torch.TensorBase).items():
        if isinstance(method, types.MethodDescriptorType | types.WrapperDescriptorType):
            found[id(method)] = describe(name, name)
    return found


_python_functions: dict[types.FunctionType, TensorOperation | None] = {}


def operation_of(function: Any) -> TensorOperation | None:
    """The tensor operation that a callable is, if it is one."""
    kind = type(function)
    if kind is types.FunctionType:
        if function.__globals__.get("__name__") not in _PYTHON_MODULES:
            return None
        if function not in _python_functions:
            _python_functions[function] = _python_operation(function)
        return _python_functions[function]
    if kind is private_torch.Operator or kind is private_torch.OperatorPacket:
        namespace, name = str(function).split(".")[:2]
        if namespace in ("profiler", "c10d", "_c10d_functional"):
            return None
        # Schemas are not consulted, so a direct call of any operator is treated with full caution.
        return describe(function, name, custom=True)
    return _native_functions().get(id(function))


def _python_operation(function: types.FunctionType) -> TensorOperation | None:
    owners = (torch.Tensor, torch.nn.functional, torch.functional)
    for owner in owners:
        name = next((name for name, value in vars(owner).items() if value is function), None)
        if name is not None:
            break
    if name is None or name in INLINED or name.startswith("_") and not name.startswith("__"):
        return None
    wraps_python = type(inspect.unwrap(function)) is types.FunctionType
    parameters = inspect.signature(function, follow_wrapped=wraps_python).parameters
    others = frozenset(key for key, p in parameters.items() if "Tensor" not in str(p.annotation))
    target = name if owner is torch.Tensor else function
    return describe(target, name, parameters=tuple(parameters), not_tensors=others)
