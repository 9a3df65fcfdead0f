"""DTensors, meshes and placements in traced code. Importing this module turns them on.

A DTensor is a tensor whose guards also cover its mesh and placements. Those of a result follow from
the guards, so meshes and placements are constants.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from sot.executor.base import Executor
from sot.executor.callees import never_trace
from sot.executor.python.pure import pure
from sot.executor.python.sequences import items_of
from sot.executor.pytorch import subclasses, tensors
from sot.executor.pytorch.autograd_calls import arguments_by_name
from sot.executor.pytorch.tensor_guards import facts_of
from sot.executor.pytorch.tensor_table import describe
from sot.executor.table import (
    HANDLERS,
    NO_KEYWORDS,
    Handler,
    Result,
    kind_of,
    native_family,
    register,
    unsupported,
)
from sot.private_torch import Operator, dtensor
from sot.trace import forms
from sot.trace.graph import FIXED
from sot.trace.signals import Break
from sot.trace.symbols import Constant
from sot.trace.trace import Trace
from sot.trace.values import IMMUTABLES, SCALARS, TENSORS, VALUES, Var, literal


def _family(cls: type) -> list[type]:
    children: list[type] = cls.__subclasses__()
    return [cls, *[member for child in children for member in _family(child)]]


_PLACEMENTS = frozenset(cls for cls in _family(Placement) if cls.__module__.startswith("torch."))


def _prepare(trace: Trace) -> None:
    # AST mode's trace is a rehearsal, whose collectives the other ranks would not take part in.
    if type(trace) is not Trace:
        raise unsupported("a DTensor, with full_graph=True,")
    if not trace.graph.is_distributed:
        trace.graph.is_distributed = True
        trace.history.expect_change(subclasses.STATIC_SIZES)
        read = dtensor.switches
        trace.guard(forms.RESULT_EQUALS, Constant(read), Constant(read()))


def _guard(trace: Trace, var: Var) -> None:
    if not dtensor.has_plain_shard(var.value):
        trace.guard_that(False, forms.APPLY, var.symbol, Constant(dtensor.has_plain_shard))
        raise unsupported("a DTensor whose local tensor is not plain, or still on its way,")
    _prepare(trace)
    read = dtensor.sharding_of
    sharding = trace.load(read(var.value), forms.APPLY, var.symbol, Constant(read))
    trace.guard(forms.EQUALS, sharding.symbol, Constant(sharding.value))


class _Watcher(dtensor.Observer):
    has_communicated = False

    def intercept(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.has_communicated |= dtensor.is_collective(op)
        return op(*args, **kwargs)


def _exact(trace: Trace, var: Var) -> Any:
    """The value of an argument that is no tensor, on which the segment then depends."""
    kind = trace.use(var)
    if kind in SCALARS:
        return trace.pin(var)
    if kind in (list, tuple, torch.Size):
        return kind([_exact(trace, item) for item in items_of(trace, var)])
    if kind is DeviceMesh:
        trace.fix(var)
    elif not var.known or kind not in IMMUTABLES:
        raise unsupported(f"a {kind_of(var)} as an argument of DTensor's API")
    return var.value


# Conversions


@native_family(DTensor.from_local, DTensor.to_local, DTensor.redistribute, DTensor.full_tensor)
def _convert(function: Any, ex: Executor, /, *args: Var, **kwargs: Var) -> Var:
    trace, name = ex.trace, function.__name__
    given = arguments_by_name(function, args, kwargs)
    tensor = given.pop(next(iter(given)))
    kind = trace.use(tensor)
    if kind not in TENSORS or (kind is DTensor) == (name == "from_local"):
        raise unsupported(f"{name} of a {kind_of(tensor)}")
    options = {key: _exact(trace, value) for key, value in given.items()}
    if name == "from_local" and (options.get("run_check") or not options.get("device_mesh")):
        raise unsupported("from_local with run_check, or without a mesh,")
    options.pop("async_op", None)  # The graph waits where the value is made.
    _prepare(trace)

    def convert(tensor: torch.Tensor) -> Any:
        return function(tensor, **options)

    convert.__name__ = convert.__qualname__ = name
    operation = describe(convert, name, total=True)
    return tensors.apply(ex, operation, convert, [tensor], NO_KEYWORDS)


# Constants


@native_family(*[vars(DTensor)[name].fget for name in ("placements", "device_mesh")])
def _read_sharding(getter: Any, ex: Executor, tensor: Var) -> Var:
    if ex.trace.use(tensor) is not DTensor:
        raise unsupported(f"{getter.__name__} of a {kind_of(tensor)}")
    if facts_of(ex.trace, tensor).layout != FIXED and getter.__name__ == "placements":
        raise Break("changing-value", "these placements may depend on a size that changes")
    return ex.trace.constant(getter(tensor.value))


def _mesh_readers() -> list[Any]:
    names = """device_type mesh_dim_names ndim shape size get_rank get_local_rank get_coordinate
        __getitem__""".split()
    return [getattr(vars(DeviceMesh)[name], "fget", vars(DeviceMesh)[name]) for name in names]


def _placement_readers() -> list[Any]:
    found = [getattr(cls, name, None) for cls in _PLACEMENTS for name in ("dim", "reduce_op")]
    return [field.fget for field in found if isinstance(field, property)]


@native_family(*_mesh_readers(), *_placement_readers(), *_PLACEMENTS)
def _fold(function: Callable[..., Any], ex: Executor, /, *args: Var, **kwargs: Var) -> Var:
    trace = ex.trace
    values = [_exact(trace, arg) for arg in args]
    keywords = {name: _exact(trace, value) for name, value in kwargs.items()}
    try:
        result = function(*values, **keywords)
    except Exception:
        raise Break("error", "this call on a mesh or placement raises") from None
    return trace.constant(result)


def _compare(function: Any, otherwise: Handler, ex: Executor, left: Var, right: Var) -> Result:
    kinds = {ex.trace.use(left), ex.trace.use(right)}
    if kinds == {DeviceMesh}:
        return literal(function(_exact(ex.trace, left), _exact(ex.trace, right)))
    if kinds <= _PLACEMENTS:
        return pure(ex.trace, function, [left, right], comparing=True)
    return otherwise(ex, left, right)


for _function in (operator.eq, operator.ne):
    register(_function, partial(_compare, _function, HANDLERS[id(_function)]))
# Their module is traced for the hooks that `distribute_module` installs.
for _name in "distribute_tensor distribute_module empty full ones rand randn zeros".split():
    never_trace(getattr(torch.distributed.tensor, _name))
IMMUTABLES.update(_PLACEMENTS)
VALUES.update(_PLACEMENTS)
subclasses.SHARDED[DTensor] = subclasses.Sharded(_guard, dtensor.local_of, _Watcher)
TENSORS.add(DTensor)
