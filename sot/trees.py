"""Nested lists and tuples, as the arguments and results of torch's calls are."""

from typing import Any

import torch

_CONTAINERS = (list, tuple, slice)


def leaves(value: Any) -> list[Any]:
    """Flatten nested lists, tuples and slices."""
    if not isinstance(value, _CONTAINERS):
        return [value]
    found = []
    for item in (value.start, value.stop, value.step) if isinstance(value, slice) else value:
        if isinstance(item, _CONTAINERS):
            found += leaves(item)
        else:
            found.append(item)
    return found


def tensors_in(value: Any) -> list[torch.Tensor]:
    if type(value) is torch.Tensor:
        return [value]
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def map_leaves(function: Any, value: Any) -> Any:
    """Apply a function inside nested lists and tuples, keeping their types."""
    if isinstance(value, list):
        return [map_leaves(function, item) for item in value]
    if isinstance(value, tuple) and not isinstance(value, torch.Size):
        items = [map_leaves(function, item) for item in value]
        return getattr(value, "_make", type(value))(items)
    return function(value)
