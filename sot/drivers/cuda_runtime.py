"""The few calls of CUDA's runtime library that torch does not offer."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

_NON_BLOCKING = 1
_ACTIVE = 1
_THREAD_LOCAL, _RELAXED = 1, 2


@cache
def _library() -> ctypes.CDLL:
    """torch has loaded it, and on Linux has made its names global."""
    major = str(torch.version.cuda).partition(".")[0]
    return ctypes.CDLL(f"cudart64_{major}.dll" if sys.platform == "win32" else None)


def is_present() -> bool:
    try:
        return hasattr(_library(), "cudaStreamBeginCapture")
    except OSError:
        return False


def new_stream(device: int) -> torch.cuda.Stream:
    """A stream of our own. `torch.cuda.Stream` hands out the same 32 to everyone, in turn."""
    made = ctypes.c_void_p()
    with torch.cuda.device(device):
        error = _library().cudaStreamCreateWithPriority(ctypes.byref(made), _NON_BLOCKING, 0)
    torch.cuda.check_error(error)
    return torch.cuda.ExternalStream(made.value, device)


def revive_capture(stream: torch.cuda.Stream) -> bool:
    """If the stream's capture has been invalidated, put an empty one in its place and say so.

    A `capture_end` that raises leaves torch's allocators and generators in their capturing state.
    """
    library, handle, status = _library(), ctypes.c_void_p(stream.cuda_stream), ctypes.c_int()
    library.cudaStreamIsCapturing(handle, ctypes.byref(status))
    if status.value != _ACTIVE:
        library.cudaStreamEndCapture(handle, ctypes.byref(ctypes.c_void_p()))
        library.cudaGetLastError()
        library.cudaStreamBeginCapture(handle, _THREAD_LOCAL)
    return status.value != _ACTIVE


@contextmanager
def beside_captures() -> Iterator[None]:
    """Inside, this thread's calls do not invalidate a capture that the program is making."""
    mode = ctypes.byref(ctypes.c_int(_RELAXED))
    _library().cudaThreadExchangeStreamCaptureMode(mode)
    try:
        yield
    finally:
        _library().cudaThreadExchangeStreamCaptureMode(mode)
