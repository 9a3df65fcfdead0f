"""How a tensor operation that ran while tracing can fail in a later call with the same layouts."""

from collections.abc import Sequence

import torch

from sot.executor.pytorch import tensor_table as table
from sot.executor.table import Keywords
from sot.ops import effects
from sot.private_torch import storage_identity
from sot.trace import forms
from sot.trace.symbols import Constant, Symbol
from sot.trace.trace import Trace
from sot.trace.values import NONE, Var


def checks_values(op: table.TensorOperation, args: Sequence[Var], kwargs: Keywords) -> bool:
    """Whether it may raise for what a floating tensor holds."""
    if op.stem in ("norm", "linalg_norm", "linalg_matrix_norm"):
        return _needs_singular_values(op, args, kwargs)
    if op.stem == "masked_fill" and args:  # It converts a tensor to a number of its own dtype.
        value = kwargs.get("value", args[-1]).value
        return isinstance(value, torch.Tensor) and value.dtype != args[0].value.dtype
    return bool(effects.VALUE_CHECKED.search(op.stem)) or "sorter" in kwargs


def _needs_singular_values(
    op: table.TensorOperation, args: Sequence[Var], kwargs: Keywords
) -> bool:
    order = args[1] if args[1:] else kwargs.get("ord") or kwargs.get("p", NONE)
    if type(order.value) is str:
        return order.value == "nuc"
    if op.stem == "norm" or order.value is None or order.known and abs(order.value) != 2:
        return False
    dims = (args[2] if args[2:] else kwargs.get("dim", NONE)).value
    if op.stem == "linalg_matrix_norm" or dims is None:
        return not args or args[0].value.ndim > 1
    return isinstance(dims, tuple | list) and len(dims) == 2


def may_be_refused(trace: Trace, tensors: list[Var], written: list[Var]) -> bool:
    """Whether it may raise for what an outer tensor is. If not, the guards keep it so.

    torch refuses to write to an inference tensor or to memory that an operand overlaps, and to save
    an inference tensor for backward.
    """
    outer = [var for var in tensors if var.contents.outer]
    targets = [var for var in written if var.contents.outer]
    is_recorded = torch.is_grad_enabled() and any(var.value.requires_grad for var in tensors)
    if not (targets or is_recorded):
        return False
    # Autograd also refuses to record a write to several kinds of view.
    if targets and is_recorded or any(var.contents.base is None for var in outer):
        return True
    for var in () if torch.is_inference_mode_enabled() else outer if is_recorded else targets:
        if var.value.is_inference():
            return True
        if not var.value.requires_grad or not is_recorded:
            _guard_once(trace, False, var.contents.base, torch.Tensor.is_inference)
    storages = {var.contents.base: storage_identity(var.value) for var in outer}
    if not targets or len(storages) < 2:
        return False
    if len(set(storages.values())) < len(storages):
        return True
    _guard_once(trace, True, tuple(storages), _are_apart)
    return False


def _guard_once(
    trace: Trace, holds: bool, subject: Symbol | tuple[Symbol, ...], test: object
) -> None:
    if (test, subject) not in trace.memo:
        trace.memo[test, subject] = True
        trace.guard_that(holds, forms.APPLY, subject, Constant(test))


def _are_apart(tensors: tuple[torch.Tensor, ...]) -> bool:
    return len(set(map(storage_identity, tensors))) == len(tensors)
