"""Python values as bytes that can be read back without running code."""

import io
import pickle
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from sot.private_torch.checkpoint import leaves

# A subclass, such as numpy's float64 or an enum, cannot be read back without its code.
_AS_BASE: dict[type, Any] = {int: int.__int__, float: float.__float__, str: str.__str__}


def dumps(value: Any) -> bytes:
    """Raises TypeError for what `loads` could not give back."""
    buffer = io.BytesIO()
    try:
        torch.save(_plain(value), buffer)
        torch.load(io.BytesIO(buffer.getvalue()), "cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, RecursionError, TypeError) as error:
        others = {type(leaf).__name__ for leaf in leaves(value) if not _is_basic(leaf)}
        raise TypeError(f"it holds {', '.join(sorted(others)) or 'other objects'}") from error
    return buffer.getvalue()


def loads(data: bytes) -> Any:
    device = None if torch.accelerator.is_available() else "cpu"
    return torch.load(io.BytesIO(data), device, weights_only=True)


def storable(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """Those of the values that are data, and that this rank holds whole."""
    return {key: value for key, value in values.items() if _is_storable([key, value])}


def _is_storable(value: Any) -> bool:
    if any(isinstance(leaf, DTensor) for leaf in leaves(value)):
        return False
    try:
        return all(map(_is_basic, leaves(value))) or bool(dumps(value))
    except TypeError:
        return False


def _is_basic(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str) or type(value) is torch.Tensor


def _plain(value: Any) -> Any:
    if isinstance(value, DTensor):
        return value.full_tensor().detach()
    if isinstance(value, Mapping):
        items = {_plain(key): _plain(item) for key, item in value.items()}
        if type(value) not in (Counter, OrderedDict):
            return items
        kept: Any = type(value)(items)  # type: ignore[call-arg]
        vars(kept).update(vars(value))  # A module's state dict has its versions there.
        return kept
    if isinstance(value, list | tuple) and type(value) is not torch.Size:
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    for base, convert in _AS_BASE.items():
        if isinstance(value, base) and type(value) is not bool:
            return convert(value)
    return value
