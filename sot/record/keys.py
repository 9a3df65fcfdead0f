"""The key of a call: everything that selects kernels or their arguments, and no address.

It has two parts. The sizes are the tensors' shapes, strides and distances, and the ints that count.
The structure is the rest, and may have a plan for each of many sizes.

`csrc/key.h` has a faster version of `describe`, which tells the same calls apart.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from sot import private_torch
from sot.ir.plan import is_plain
from sot.private_torch.switches import kernel_switches
from sot.refusals import Refusal
from sot.trees import leaves, tensors_in

Key = tuple[Hashable, Hashable]
"""The structure and the sizes."""
Describe = Callable[[Sequence[Any], bytes], Key]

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
        if not is_plain(tensor):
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


def describe(inputs: Sequence[Any], pinned: bytes) -> Key:
    """`pinned` marks the int inputs whose value counts. Of other numbers, only the type does."""
    if refusal := obstacle(inputs):
        return refusal, None
    marks = zip(inputs, pinned, strict=True)
    return _key(inputs, [type(v) is float or (type(v) is int and not pin) for v, pin in marks])


def exact(inputs: Sequence[Any]) -> Key:
    """A key in which every number counts, for compilers that fold numbers into their code."""
    return _key(inputs, [False] * len(inputs))


def _key(inputs: Sequence[Any], varying: Sequence[bool]) -> Key:
    reader = _KeyReader()
    parts = [type(v) if free else reader.read(v) for v, free in zip(inputs, varying, strict=True)]
    structure: Any = _modes(), *parts
    return structure, tuple(reader.sizes)


class _KeyReader:
    """It numbers storages and objects as they come, which gives the pattern of aliases."""

    def __init__(self) -> None:
        self.sizes: list[Hashable] = []
        self._storages: dict[Any, tuple[int, int]] = {}
        self._objects: dict[int, int] = {}

    def read(self, value: Any) -> Any:
        """Return a value's structure, and add to `sizes`."""
        if isinstance(value, list | tuple):
            return type(value), *map(self.read, value)
        if type(value) is int:
            self.sizes.append(value)
            return "size"
        if not isinstance(value, torch.Tensor):
            return type(value), repr(value) if isinstance(value, float | complex | slice) else value
        storages, offset = self._storages, int(value.storage_offset())
        group, first = storages.setdefault(value.untyped_storage(), (len(storages), offset))
        self.sizes.append((value.shape, value.stride(), offset - first))
        kind = value.ndim, value.dtype, value.device, value.requires_grad, value.is_inference()
        return kind, group, self._objects.setdefault(id(value), len(self._objects))


def _modes() -> Hashable:
    autocast = [
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        for device in ("cpu", "cuda")
    ]
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()
    switches = torch.get_num_threads(), kernel_switches()
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return *modes, *autocast, *switches, private_torch.default_devices(), current
