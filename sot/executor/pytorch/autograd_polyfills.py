"""Parts of autograd's C code, written as plain Python for the executor to trace."""

from typing import Any

import torch
from torch.autograd.function import FunctionCtx


class Context(FunctionCtx):
    dirty_tensors: tuple[torch.Tensor, ...] = ()

    def __init__(self, args: tuple[Any, ...]) -> None:
        self.needs_input_grad = tuple(
            [isinstance(a, torch.Tensor) and a.requires_grad for a in args]
        )
        self.metadata: dict[Any, Any] = {}


def apply_without_grad(cls: Any, *args: Any) -> Any:
    context = Context(args)
    with torch.no_grad():
        result = cls.forward(context, *args)
        if type(result) is tuple:
            return tuple([_output(item, args, context.dirty_tensors) for item in result])
        return _output(result, args, context.dirty_tensors)


def _output(value: Any, args: tuple[Any, ...], dirty: tuple[Any, ...]) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    for changed in dirty:
        if value is changed:
            return value
    if value.requires_grad:
        return value.detach()
    for arg in args:
        if value is arg:
            return value.view_as(value)
    return value


def variable(data: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    return data.detach().requires_grad_() if requires_grad else data.detach()


def group_tensors(lists: list[list[Any]], with_indices: bool) -> dict[Any, Any]:
    """Group parallel lists of tensors by the device and dtype of the first list's."""
    groups: dict[Any, Any] = {}
    for position, first in enumerate(lists[0]):
        key = first.device, first.dtype
        if key not in groups:
            groups[key] = [[] for _ in lists], []
        grouped, positions = groups[key]
        for target, source in zip(grouped, lists, strict=True):
            if source:
                target.append(source[position])
        if with_indices:
            positions.append(position)
    return groups
