"""A Python function of torch's is one node, so the guards must see a patch of what it calls."""

from functools import cache
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch

from sot import private_torch
from sot.executor.python.fields import lookup
from sot.executor.python.mappings import find_name
from sot.executor.pytorch.tensor_attributes import METADATA_METHODS
from sot.executor.pytorch.tensor_table import operation_of
from sot.instructions import Op, decode
from sot.ops.effects import HOST_READS, NOT_TRACED
from sot.trace.trace import Trace
from sot.trace.values import Var

_DISPATCH = ("handle_torch_function", "has_torch_function")
_FUNCTIONAL = ("torch.nn.functional", "torch.functional")


def is_pristine(trace: Trace, function: FunctionType) -> bool:
    """Whether the function only calls what torch defines. The guards keep it so."""
    if function.__name__ in HOST_READS or function.__name__ in NOT_TRACED:
        return True  # It is a break, and so runs for real.
    key = "pristine", function
    if key not in trace.memo:
        trace.memo[key] = True  # It may name itself.
        chains, methods = _names_in(function.__code__)
        tensor = trace.constant(torch.Tensor)
        trace.memo[key] = all(_follow(trace, function, chain) for chain in chains) and all(
            _is_own(trace, lookup(trace, tensor, name), name) for name in methods
        )
    return trace.memo[key]


@cache
def _names_in(code: Any) -> tuple[list[tuple[str, ...]], list[str]]:
    """The globals that it reads, each with the attributes after it, and the tensor methods."""
    chains: list[list[str]] = []
    methods, is_open = [], False
    for instruction in decode(code).instructions:
        if instruction.op is Op.LOAD_GLOBAL:
            chains.append([instruction.arg])
            is_open = True
        elif instruction.op is Op.LOAD_ATTR and is_open:
            chains[-1].append(instruction.arg)
        elif instruction.op is Op.LOAD_ATTR:
            methods.append(instruction.arg)
        elif instruction.op is not Op.PUSH_NULL:
            is_open = False
    operations = [
        name
        for name in dict.fromkeys(methods)
        if name not in METADATA_METHODS and operation_of(vars(private_torch.TensorBase).get(name))
    ]
    called = [tuple(chain) for chain in chains if not chain[0].startswith(_DISPATCH)]
    return list(dict.fromkeys(called)), operations


def _follow(trace: Trace, function: FunctionType, chain: tuple[str, ...]) -> bool:
    namespace, (name, *rest) = function.__globals__, chain
    while rest and isinstance(module := namespace.get(name), ModuleType):
        if not module.__name__.startswith("torch"):
            return True
        namespace, name = vars(module), rest.pop(0)
    value = namespace.get(name)
    if value is None and namespace is function.__globals__ or value is function:
        return True  # a builtin, or the name under which it gives itself to an override
    if name in namespace and (not callable(value) or isinstance(value, type)):
        return True
    return _is_own(trace, find_name(trace, trace.constant(namespace), name), name)


def _is_own(trace: Trace, found: Var | None, name: str) -> bool:
    if found is None:
        return True
    value = found.value
    if type(value) is FunctionType:
        home = str(value.__globals__.get("__name__"))
        if home.partition(".")[0] != "torch":
            return False
        trace.fix(found)
        return home not in _FUNCTIONAL or is_pristine(trace, value)
    operation = operation_of(value)
    if operation is None and type(value) is not BuiltinFunctionType:
        return False
    trace.fix(found)
    return operation is None or name.replace("_", "") in operation.name.replace("_", "")
