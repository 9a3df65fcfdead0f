"""The opcode executor: it runs frames for real on witnesses, and records a segment meanwhile."""

# Importing these fills the table of native callables.
from sot.executor import (  # noqa: F401
    autograd_calls,
    builtin_calls,
    container_methods,
    library_calls,
    mapping_methods,
    operators,
)
from sot.executor.callees import Traced, ignore_modules, never_trace
from sot.executor.executor import OpcodeExecutor
from sot.executor.exits import Arrival, Exit, Outcome, Translation
from sot.executor.shapes import Shape, root_shape

__all__ = [
    "Arrival",
    "Exit",
    "OpcodeExecutor",
    "Outcome",
    "Shape",
    "Traced",
    "Translation",
    "ignore_modules",
    "never_trace",
    "root_shape",
]
