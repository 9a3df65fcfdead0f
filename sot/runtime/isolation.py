"""Keeps the tracer working while a traced program replaces or deletes a builtin."""

import builtins
import sys
from collections import OrderedDict, deque
from typing import Any

BUILTINS: dict[str, Any] = dict(vars(builtins))
SCOPE: dict[str, Any] = {"__builtins__": BUILTINS, "deque": deque, "OrderedDict": OrderedDict}
"""The globals that the spelling of any symbol may name."""
_PACKAGES = ("sot.executor.", "sot.instructions.", "sot.runtime.", "sot.trace.")


def isolate() -> None:
    """Make each builtin a global of the tracer's modules, which is looked up first."""
    for name, module in list(sys.modules.items()):
        if name.startswith(_PACKAGES) and not hasattr(module, "__path__"):
            for key, value in BUILTINS.items():
                if not key.startswith("_"):
                    vars(module).setdefault(key, value)
