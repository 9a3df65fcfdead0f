"""Tells a wrapper when its module gets a shallow copy.

The `forward` of a module that was wrapped in place is bound to it and lives in its `__dict__`,
which `copy.copy` and `nn.DataParallel` take over. Only the class can see such a copy being made.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from sot.private_torch import REPLICATE

OnCopy = Callable[[Any, Any], None]


def watch(cls: type, on_copy: OnCopy) -> None:
    """Call `on_copy(twin, original)` after each copy. `__setstate__` knows no original."""
    for name in ("__setstate__", "__copy__", REPLICATE):
        owner = next((base for base in cls.__mro__ if name in vars(base)), None)
        method = None if owner is None else vars(owner)[name]
        if type(method) is FunctionType and vars(method).get("reports_to") is not on_copy:
            setattr(owner, name, _reporting(method, name == "__setstate__", on_copy))


def _reporting(method: FunctionType, fills_self: bool, on_copy: OnCopy) -> Any:
    @functools.wraps(method)
    def reporting(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        on_copy(*((self, None) if fills_self else (result, self)))
        return result

    vars(reporting)["reports_to"] = on_copy
    return reporting
