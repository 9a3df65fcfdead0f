"""Correct the strides that fake tensors predict.

They are right for views, and for contiguous operands. For others, some operators are predicted
wrongly, and a `reshape` or `contiguous` after one would be lowered to the wrong thing.
"""

from typing import Any

import torch

from sot import private_torch
from sot.ir.lowering.layouts import Layout
from sot.private_torch import Operator
from sot.trees import leaves, map_leaves, tensors_in

_INDICES = (torch.int32, torch.int64)
_TAKE_INDEX_ZERO = (torch.ops.aten.nll_loss2d_forward.default,)


def corrected(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
    """Return the fake result of an operator that writes to nothing, with the real strides."""
    operands = tensors_in([args, [*kwargs.values()]])
    if all(tensor.is_contiguous() for tensor in operands) or not _can_try(op, operands, result):
        return result
    layouts = {id(tensor): Layout.of(tensor) for tensor in operands}

    def scratch(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        layout = layouts[id(leaf)]
        return _filled(layout, 0 if op in _TAKE_INDEX_ZERO and layout.dtype in _INDICES else 1)

    try:
        with private_torch.real_tensors():
            keywords = {name: map_leaves(scratch, value) for name, value in kwargs.items()}
            real = iter(leaves(op(*map_leaves(scratch, tuple(args)), **keywords)))
    except RuntimeError:  # it rejects these values, or there is no memory to spare
        return result

    def measured(fake: Any) -> Any:
        found = next(real)
        if not isinstance(fake, torch.Tensor) or not isinstance(found, torch.Tensor):
            return fake
        is_right = (fake.shape, fake.stride()) == (found.shape, found.stride())
        return fake if is_right else Layout.of(found).empty()

    return map_leaves(measured, result)


def _can_try(op: Operator, operands: list[torch.Tensor], result: Any) -> bool:
    """Whether the kernel can run on made-up values, without any effect."""
    if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags:
        return False
    if any(
        private_torch.shares_storage(new, old) for new in tensors_in(result) for old in operands
    ):
        return False
    has_indices = any(tensor.dtype in _INDICES for tensor in operands)
    return torch.Tag.pointwise in op.tags or op in _TAKE_INDEX_ZERO or not has_indices


def _filled(layout: Layout, value: int) -> torch.Tensor:
    last = sum((size - 1) * step for size, step in zip(layout.shape, layout.stride, strict=True))
    memory = torch.full([max(last, 0) + 1], value, dtype=layout.dtype, device=layout.device)
    return memory.as_strided(layout.shape, layout.stride)
