"""The private parts of torch's CUDA allocator. CPU builds lack these functions."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C


def segments(pool: tuple[int, int]) -> list[dict[str, Any]]:
    """The allocator's segments in one pool."""
    # Some releases drop a reference to each argument, the default `True` included.
    for argument in (*pool, True):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(argument))
    found: list[dict[str, Any]] = torch.cuda.memory_snapshot(pool)
    return found


def same_memory(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """A storage at the same address, which does not own it."""
    address, nbytes = storage.data_ptr(), storage.nbytes()
    window: torch.UntypedStorage = _C._construct_storage_from_data_pointer(
        address, storage.device, nbytes
    )
    return window


def before_out_of_memory(observer: Callable[[int], None]) -> None:
    """Call this with the device's index each time that the allocator is about to raise."""
    _C._cuda_attach_out_of_memory_observer(lambda device, *_: observer(device))
