"""The pools of one GPU: what the allocator reserves for them, and when to give it back."""

import time
import weakref
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any

import torch

from sot.backends.replay import budget
from sot.backends.replay.pools import Pool
from sot.private_torch import cuda as private_cuda

_SHARE_OF_SPARE = 1 / 8
"""The pools may take this much of the memory that the program has never used."""
_MOST_IDLE = 32 << 20
"""The allocator keeps a released pool until its cache is emptied, which waits for the device."""
_SECONDS_BETWEEN_LOOKS = 0.02
_SECONDS_CLOSED = 1.0


class CudaPool(Pool):
    def __init__(self, device: int, purpose: Hashable = None) -> None:
        super().__init__(purpose)
        self._device, self.handle = device, torch.cuda.graph_pool_handle()
        self.size = [0]
        """`nbytes`, for a finalizer to read."""
        self.anchor: object = None
        """Its first graph. torch cannot capture into a pool again once it has had none."""
        private_cuda.hold_pool(device, self.handle)

    def allocating(self) -> AbstractContextManager[None]:
        return private_cuda.allocating_from(self._device, self.handle)

    def measure(self) -> int:
        """Update `nbytes`, and return the bytes that tensors own."""
        segments = private_cuda.segments(self.handle)
        self.nbytes = self.size[0] = sum(segment["total_size"] for segment in segments)
        return sum(segment["allocated_size"] for segment in segments)

    def _disowned(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        return private_cuda.same_memory(storage)


class CudaMemory:
    def __init__(self, device: int) -> None:
        self._device = device
        self.workspaces = CudaPool(device)
        """cuBLAS's. Anyone may drop those at any time, so their pool is never released."""
        self._pools: list[weakref.ref[CudaPool]] = []
        self._idle = 0
        """What the allocator still reserves for pools that have been released."""
        self._peak = self._next_look = self._closed_until = 0.0

    def _living(self) -> list[CudaPool]:
        return [pool for reference in self._pools if (pool := reference()) is not None]

    def pool(self, purpose: Hashable) -> CudaPool:
        living = self._living()
        for pool in living:
            if pool.is_open and pool.purpose == purpose and pool.lease() is None:
                return pool
        pool = CudaPool(self._device, purpose)
        weakref.finalize(pool, self._release, pool.handle, pool.size).atexit = False
        self._pools = list(map(weakref.ref, [*living, pool]))
        return pool

    def _release(self, handle: Any, size: list[int]) -> None:
        self._idle += size[0]
        private_cuda.release_pool(self._device, handle)

    def _held(self) -> int:
        return self.workspaces.nbytes + sum(pool.nbytes for pool in self._living())

    def has_room(self, nbytes: int) -> bool:
        """Also empties the allocator's cache, if that much can only be had from there."""
        free, total = torch.cuda.mem_get_info(self._device)
        stats = torch.cuda.memory_stats_as_nested_dict(self._device)
        reserved = stats["reserved_bytes"]["all"]["current"]
        allowed = total * torch.cuda.get_per_process_memory_fraction(self._device)
        capacity, self._peak = (
            min(allowed, free + reserved),
            stats["allocated_bytes"]["all"]["peak"],
        )
        spare = capacity - self._peak
        if self._held() + nbytes > spare * _SHARE_OF_SPARE or time.monotonic() < self._closed_until:
            return False
        is_idle = self._idle > max(0, min(_MOST_IDLE, budget.limit() - budget.in_use() - nbytes))
        if is_idle or reserved + 2 * nbytes > capacity:
            self._idle = 0
            torch.cuda.empty_cache()
        return True

    def look(self) -> None:
        """Now and then, see whether the program has grown toward what the pools hold."""
        if (now := time.monotonic()) >= self._next_look:
            self._next_look = now + _SECONDS_BETWEEN_LOOKS
            stats = torch.cuda.memory_stats_as_nested_dict(self._device)
            if stats["allocated_bytes"]["all"]["peak"] > self._peak and not self.has_room(0):
                self._vacate()

    def run_out(self) -> None:
        """An allocation is about to fail. Let its next attempt succeed."""
        self._closed_until = time.monotonic() + _SECONDS_CLOSED
        self._vacate()

    def _vacate(self) -> None:
        for pool in self._living():
            pool.vacate()
