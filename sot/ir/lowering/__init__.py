"""Lowering: from the tracer's torch-level graph to what a backend gets in each IR mode."""

from typing import Any

from torch.fx import GraphModule

from sot.flags import IrMode
from sot.ir.lowering.modules import Backend, Run

__all__ = ["build"]


def build(graph_module: GraphModule, inputs: list[Any], ir_mode: IrMode, backend: Backend) -> Run:
    """Return a function that does what the graph does, through `backend`.

    Below `IrMode.TORCH`, the function lowers the graph when it is called, once for each layout.
    """
    if ir_mode is IrMode.TORCH:
        return backend(graph_module, inputs)
    from sot.ir.lowering.program import Program  # slow to import

    return Program(graph_module, ir_mode, backend)
