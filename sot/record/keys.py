"""The key of a call: everything that selects kernels or their arguments, and no address.

`csrc/key.h` has a faster version of `describe`, which tells the same calls apart.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from sot import private_torch
from sot.private_torch.switches import kernel_switches
from sot.record import rules
from sot.refusals import Refusal
from sot.trees import leaves, tensors_in

_KEYED_TYPES = (
    *(int, bool, str, type(None), type(Ellipsis)),
    *(torch.Generator, torch.dtype, torch.device, torch.layout, torch.memory_format),
)


def obstacle(inputs: Sequence[Any]) -> Refusal | None:
    """Say why no call with this key can be replayed, if so."""
    if mode := private_torch.interposed_mode() or private_torch.autograd_observer():
        return Refusal("mode", f"{mode} is active")
    dtypes: dict[Any, torch.dtype] = {}
    for tensor in tensors_in(inputs):
        if not rules.is_plain(tensor):
            return Refusal("tensor-kind", "an input is not a plain, dense and strided tensor")
        storage = tensor.untyped_storage()
        if dtypes.setdefault(storage, tensor.dtype) != tensor.dtype:
            return Refusal("tensor-kind", "inputs read the same memory as different dtypes")
        if tensor.numel() and not storage.nbytes():
            return Refusal("storage", "an input's memory has been freed")
    for value in inputs:
        if type(value) is not float and not _can_be_keyed(value):
            return Refusal(
                "input-kind", f"an input is, or holds, a changing {type(value).__name__}"
            )
    return None


def _can_be_keyed(value: Any) -> bool:
    return not isinstance(value, slice) and all(
        type(leaf) in _KEYED_TYPES or isinstance(leaf, torch.Tensor) for leaf in leaves(value)
    )


def describe(inputs: Sequence[Any], pinned: bytes) -> Hashable:
    """`pinned` marks the int inputs whose value counts. Of other numbers, only the type does."""
    if refusal := obstacle(inputs):
        return refusal
    marks = zip(inputs, pinned, strict=True)
    return _key(inputs, [type(v) is float or (type(v) is int and not pin) for v, pin in marks])


def exact(inputs: Sequence[Any]) -> Hashable:
    """A key in which every number counts, for compilers that fold numbers into their code."""
    return _key(inputs, [False] * len(inputs))


def _key(inputs: Sequence[Any], varying: Sequence[bool]) -> Hashable:
    storages: dict[Any, tuple[int, int]] = {}
    objects: dict[int, int] = {}
    marks = zip(inputs, varying, strict=True)
    parts: list[Any] = [type(v) if free else _part(v, storages, objects) for v, free in marks]
    return _modes(), *parts


def _part(value: Any, storages: dict[Any, tuple[int, int]], objects: dict[int, int]) -> Any:
    """The two dictionaries number what has come so far, which gives the pattern of aliases."""
    if isinstance(value, list | tuple):
        return type(value), *[_part(item, storages, objects) for item in value]
    if not isinstance(value, torch.Tensor):
        return type(value), repr(value) if isinstance(value, float | complex | slice) else value
    offset = int(value.storage_offset())
    group, first = storages.setdefault(value.untyped_storage(), (len(storages), offset))
    aliasing = group, offset - first, objects.setdefault(id(value), len(objects))
    kind = value.dtype, value.device, value.requires_grad, value.is_inference()
    return value.shape, value.stride(), kind, aliasing


def _modes() -> Hashable:
    autocast = [
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        for device in ("cpu", "cuda")
    ]
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()
    switches = torch.get_num_threads(), kernel_switches()
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return *modes, *autocast, *switches, private_torch.default_devices(), current
