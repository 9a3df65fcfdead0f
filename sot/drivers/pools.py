"""The memory that device graphs run in.

A graph keeps nothing in its pool between calls, so any number of graphs can share one and it takes
about what the largest needs. A training forward is the exception: it leaves its activations, and
so leases the whole pool until its backward has read them.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import torch


class Tenant(Protocol):
    def leave(self, pool: "Pool") -> None:
        """Drop the graphs that were captured into this pool."""


class Pool:
    """It lives as long as a graph or a tensor uses it."""

    def __init__(self, purpose: Hashable = None) -> None:
        self.purpose = purpose
        """Only graphs of one purpose share a pool."""
        self.nbytes = 0
        """What the allocator has reserved for it."""
        self.largest = 0
        """The largest estimate of memory among the graphs captured into it."""
        self.lease: Callable[[], object | None] = lambda: None
        """Gives something while a backward pass may still read the pool."""
        self.tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()
        self.is_open = True

    def vacate(self) -> None:
        """Drop its graphs, and take no more."""
        self.is_open = False
        for tenant in list(self.tenants):
            tenant.leave(self)

    def window(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same tensor, on memory that later captures may use too. It keeps the pool alive."""
        storage: Any = self._disowned(tensor.untyped_storage())
        storage.pool = self
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        # A tensor made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            return tensor.new_empty(0).set_(storage, *layout)

    def _disowned(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        return storage


def is_in_a_pool(tensor: torch.Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "pool")
