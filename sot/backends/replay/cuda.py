"""The CUDA driver's contact with CUDA: streams, the memory pool, capture and its failures."""

import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any, TypeVar

import torch

from sot import private_torch
from sot.backends.replay.driver import Refused
from sot.ir.plan import tensors_in

T = TypeVar("T")

_capture_lock = threading.RLock()
_capturing = False
_buried: list[Any] = []
"""Graphs whose owners died during a capture, which forbids the calls that destroy a graph."""


class _Owner:
    """Holds a `torch.cuda.CUDAGraph`, and the pool that it needs."""

    def __init__(self, graph: Any, pool: "_Pool | None") -> None:
        self._graph, self._pool = graph, pool

    def replay(self) -> None:
        self._graph.replay()

    def __del__(self) -> None:
        # Holding the lock keeps a capture from starting meanwhile.
        with _if_free(_capture_lock) as mine:
            if mine and not _capturing:
                self._graph.reset()
            else:
                _buried.append(self._graph)


class _Pool:
    """A memory pool. Its handle is valid only while a graph uses it, hence the empty anchor."""

    def __init__(self) -> None:
        self.handle = torch.cuda.graph_pool_handle()
        self.anchor: _Owner | None = None


class CudaDevice:
    """One GPU. Its inference graphs leave nothing in their pool, so all of them share one.

    A training forward leaves its activations, so it has a pool of its own.
    """

    def __init__(self, index: int) -> None:
        self._index = index
        with torch.cuda.device(index):
            self._side = torch.cuda.Stream()
        self._pool: Callable[[], _Pool | None] = lambda: None
        self._lock = threading.Lock()
        self._last_stream: Any = None

    def owns(self, device: torch.device) -> bool:
        return device.type == "cuda" and device.index == self._index

    def is_capturing(self) -> bool:
        with torch.cuda.device(self._index):
            return bool(torch.cuda.is_current_stream_capturing())

    @contextmanager
    def turn(self) -> Iterator[bool]:
        if not self._lock.acquire(blocking=False):
            yield False
            return
        try:
            with torch.cuda.device(self._index):
                current = torch.cuda.current_stream()
                if self._last_stream is not None and self._last_stream != current:
                    current.wait_stream(self._last_stream)
                self._last_stream = current
                yield True
        finally:
            self._lock.release()

    def warm_up(self, function: Callable[[], T]) -> T:
        # Another thread's capture would swallow work that is queued on the side stream.
        with _if_free(_capture_lock) as mine:
            if not mine:
                return function()
            # The caller's device stays current, since it is what `device="cuda"` means.
            callers = torch.cuda.current_device()
            with self._on_side_stream() as current, torch.cuda.device(callers):
                result = function()
        for tensor in tensors_in(result):
            if self.owns(tensor.device) and tensor.layout is torch.strided:
                tensor.record_stream(current)
        return result

    def capture(
        self,
        function: Callable[[], T],
        generators: Sequence[torch.Generator],
        own_pool: bool = False,
    ) -> tuple[_Owner, T] | None:
        with _if_free(_capture_lock) as mine:
            if not mine:
                return None
            try:
                try:
                    return self._capture_once(function, generators, own_pool)
                except torch.OutOfMemoryError:
                    pass  # the handler's traceback would keep the failed attempt's memory
                # The allocator cannot flush its cache during a capture.
                torch.cuda.empty_cache()
                return self._capture_once(function, generators, own_pool)
            except Exception as error:
                raise Refused("capture-failed", f"the CUDA graph capture failed: {error}") from None
            finally:
                while _buried:
                    _buried.pop().reset()

    def _capture_once(
        self, function: Callable[[], T], generators: Sequence[torch.Generator], own_pool: bool
    ) -> tuple[_Owner, T]:
        if own_pool:
            with _no_graph_dies(), self._on_side_stream(), _own_workspaces():
                graph, result = self._record(function, _Pool(), generators)
            return _Owner(graph, None), result
        pool = self._pool() or _Pool()
        self._pool = lambda: None  # a failure retires the pool
        with _no_graph_dies(), self._on_side_stream(), _own_workspaces():
            if pool.anchor is None:
                pool.anchor = _Owner(self._record(lambda: None, pool, ())[0], None)
            graph, result = self._record(function, pool, generators)
        self._pool = weakref.ref(pool)
        return _Owner(graph, pool), result

    def _record(
        self, function: Callable[[], T], pool: _Pool, generators: Sequence[torch.Generator]
    ) -> tuple[Any, T]:
        graph = torch.cuda.CUDAGraph()
        default = private_torch.generator_identity(torch.cuda.default_generators[self._index])
        # These calls make the tensors of the random state, which later replays write to.
        with torch.inference_mode(False):
            for generator in generators:
                if private_torch.generator_identity(generator) != default:
                    graph.register_generator_state(generator)
            graph.capture_begin(pool=pool.handle, capture_error_mode="thread_local")
        try:
            with _syncs_raise():
                result = function()
        finally:
            self._end(graph, pool)
        return graph, result

    def _end(self, graph: Any, pool: _Pool) -> None:
        try:
            with _quietly():  # torch warns of an empty graph
                graph.capture_end()
        except Exception:
            # The allocator and the generator may still believe in the capture.
            private_torch.abandon_pool(self._index, pool.handle)
            repair = torch.cuda.CUDAGraph()
            with torch.inference_mode(False), _quietly():
                repair.capture_begin(capture_error_mode="thread_local")
                repair.capture_end()
            raise

    @contextmanager
    def _on_side_stream(self) -> Iterator[Any]:
        """The default stream cannot capture, and memory is reused only on its own stream."""
        with torch.cuda.device(self._index):
            current = torch.cuda.current_stream()
            self._side.wait_stream(current)
            try:
                with torch.cuda.stream(self._side):
                    yield current
            finally:
                current.wait_stream(self._side)


@contextmanager
def _if_free(lock: Any) -> Iterator[bool]:
    """Never wait: the holder may be in a custom operator that waits for this thread."""
    mine = lock.acquire(blocking=False)
    try:
        yield mine
    finally:
        if mine:
            lock.release()


@contextmanager
def _no_graph_dies() -> Iterator[None]:
    global _capturing
    collecting, _capturing = gc.isenabled(), True
    gc.disable()
    try:
        yield
    finally:
        _capturing = False
        if collecting:
            gc.enable()


@contextmanager
def _own_workspaces() -> Iterator[None]:
    """Kernels freeze the cuBLAS workspace's address, so it must come from the graph's pool."""
    private_torch.clear_cublas_workspaces()
    try:
        yield
    finally:
        private_torch.clear_cublas_workspaces()


@contextmanager
def _syncs_raise() -> Iterator[None]:
    """A sync that raises before it reaches CUDA leaves a capture that can still be ended."""
    with ExitStack() as stack:
        stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        with _quietly():  # torch warns that the switch is a prototype
            torch.cuda.set_sync_debug_mode("error")
        yield


def _quietly() -> AbstractContextManager[None]:
    return warnings.catch_warnings(action="ignore", category=UserWarning)


@cache
def device(index: int) -> CudaDevice:
    return CudaDevice(index)
