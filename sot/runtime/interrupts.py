"""Tells an exception that a signal raised, at any line, from the error of an operation."""

import functools
import signal
import traceback
from typing import Any


def is_interrupt(error: BaseException) -> bool:
    if not isinstance(error, Exception):
        return True
    handlers = {id(_code_of(signal.getsignal(number))) for number in signal.valid_signals()}
    return any(id(frame.f_code) in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def _code_of(handler: Any) -> Any:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if not callable(handler):
        return None
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)
