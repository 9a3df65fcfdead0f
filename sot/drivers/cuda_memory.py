"""The pools of one GPU: what the allocator reserves for them, and when to give it back."""

import time
import weakref
from collections.abc import Hashable
from typing import Any

import torch

from sot.drivers import budget
from sot.drivers.pools import Pool
from sot.private_torch import cuda as private_cuda

_SHARE_OF_SPARE = 1 / 8
"""The pools may take this much of the memory that the program has never used."""
_MOST_IDLE = 32 << 20
"""The allocator keeps a released pool until its cache is emptied, which waits for the device."""
_SECONDS_BETWEEN_LOOKS = 0.02
_SECONDS_CLOSED = 1.0

_memories: list["CudaMemory"] = []


class CudaPool(Pool):
    def __init__(self, purpose: Hashable = None) -> None:
        super().__init__(purpose)
        self.handle = torch.cuda.graph_pool_handle()
        self.size = [0]
        """`nbytes`, for a finalizer to read."""
        self.anchor: object = None
        """Its first graph. The allocator releases a pool for good when it has none."""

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
        self.workspaces = CudaPool()
        """cuBLAS's. Anyone may drop those at any time, so their pool is never released."""
        self._pools: list[weakref.ref[CudaPool]] = []
        self._idle = 0
        """What the allocator still reserves for pools that have been released."""
        self._peak = self._next_look = self._closed_until = 0.0
        _memories.append(self)

    def _living(self) -> list[CudaPool]:
        return [pool for reference in self._pools if (pool := reference()) is not None]

    def pool(self, purpose: Hashable) -> CudaPool:
        living = self._living()
        for pool in living:
            if pool.is_open and pool.purpose == purpose and pool.lease() is None:
                return pool
        pool = CudaPool(purpose)
        weakref.finalize(pool, self._release, pool.size).atexit = False
        self._pools = list(map(weakref.ref, [*living, pool]))
        return pool

    def _release(self, size: list[int]) -> None:
        self._idle += size[0]

    def _held(self) -> int:
        return self.workspaces.nbytes + sum(pool.nbytes for pool in self._living())

    def _capacity_and_reserved(self) -> tuple[float, int]:
        free, total = torch.cuda.mem_get_info(self._device)
        reserved = self._read_stats()["reserved_bytes"]["all"]["current"]
        allowed = total * torch.cuda.get_per_process_memory_fraction(self._device)
        return min(allowed, free + reserved), reserved

    def _read_stats(self) -> dict[str, Any]:
        """Also keeps the program's peak, since the program may reset torch's."""
        stats: dict[str, Any] = torch.cuda.memory_stats_as_nested_dict(self._device)
        self._peak = max(self._peak, stats["allocated_bytes"]["all"]["peak"])
        return stats

    def has_room(self, nbytes: int) -> bool:
        spare = self._capacity_and_reserved()[0] - self._peak
        is_open = time.monotonic() >= self._closed_until
        return is_open and self._held() + nbytes <= spare * _SHARE_OF_SPARE

    def tidy(self, nbytes: int) -> None:
        """Before a capture that needs this much, since the allocator frees nothing during one."""
        capacity, reserved = self._capacity_and_reserved()
        is_idle = self._idle > max(0, min(_MOST_IDLE, budget.limit() - budget.in_use() - nbytes))
        if is_idle or reserved + 2 * nbytes > capacity:
            self._idle = 0
            torch.cuda.empty_cache()

    def look_now_and_then(self) -> None:
        if (now := time.monotonic()) >= self._next_look:
            self._next_look = now + _SECONDS_BETWEEN_LOOKS
            self.look()

    def look(self) -> None:
        """Give up the pools if the program has grown toward them."""
        before = self._peak
        self._read_stats()
        if self._peak > before and self._living() and not self.has_room(0):
            self._vacate()

    def run_out(self) -> None:
        """An allocation is about to fail. Let its next attempt succeed."""
        self._closed_until = time.monotonic() + _SECONDS_CLOSED
        self._vacate()

    def _vacate(self) -> None:
        for pool in self._living():
            pool.vacate()


def look_everywhere() -> None:
    """The native runtime calls this after the allocator has grown."""
    for memory in _memories:
        memory.look()
