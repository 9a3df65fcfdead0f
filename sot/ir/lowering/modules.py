"""Hand a run of nodes to a backend, as a `GraphModule` of its own."""

import logging
from collections.abc import Callable
from typing import Any

from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.nn import Module

from sot import private_torch
from sot.flags import STRICT_MODE, IrMode
from sot.ir.source import blame
from sot.ir.subgraph import Subgraph, to_function
from sot.report import Place, StrictModeError, logger, note

Run = Callable[..., tuple[Any, ...]]
Backend = Callable[[GraphModule, list[Any]], Run]

_INHERITED = ("place", "stack", "static")


def to_module(subgraph: Subgraph, ir_mode: IrMode, role: str, dynamic: bool = False) -> GraphModule:
    """Copy the nodes, since a backend may edit its graph."""
    from torch.fx.passes.shape_prop import TensorMetadata  # slow to import

    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in subgraph.inputs}
    for node in subgraph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    for node, copy in copies.items():
        copy.meta = {key: node.meta[key] for key in _INHERITED if key in node.meta}
        copy.meta["origin"] = node.meta.get("origin", node)
        if found := node.meta.get("layout"):
            facts: Any = found.shape, found.dtype, False, found.stride, None, False, {}
            copy.meta["tensor_meta"] = TensorMetadata(*facts)
    graph.output(map_arg(tuple(subgraph.outputs), copies.__getitem__))
    module = GraphModule(Module(), graph, role.capitalize())
    module.meta.update(dynamic=dynamic, ir_mode=ir_mode, role=role)
    return module


def report_fault(culprit: str, error: Exception, place: Place | None) -> None:
    record = note("fault", culprit, f"the {culprit} raised {error!r}", place)
    if STRICT_MODE.get():
        raise StrictModeError(str(record)) from error


class Compiled:
    """A graph that goes to the backend on its first call."""

    def __init__(self, module: GraphModule, backend: Backend) -> None:
        self._module, self._backend = module, backend
        self._lowered = module.meta["ir_mode"] is not IrMode.TORCH
        self._run: Run | None = None

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        if self._lowered and private_torch.any_autocast():
            with private_torch.autocast_off():  # the graph holds the casts already
                return self._call(inputs)
        return self._call(inputs)

    def _call(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        run = self._run or self._compile(inputs)
        try:
            return tuple(run(*inputs))
        except BaseException as error:
            if isinstance(culprit := blame(error, self._module), Node):
                failed_node = culprit.meta.get("origin")  # noqa: F841 - `blame` reads it
            raise

    def _compile(self, inputs: tuple[Any, ...]) -> Run:
        module, subgraph = self._module, Subgraph.whole(self._module)
        if logger.isEnabledFor(logging.DEBUG):
            text = module.print_readable(print_output=False)
            logger.debug("Graph in IR mode %s:\n%s", module.meta["ir_mode"].name, text)
        try:
            self._run = self._backend(module, list(inputs))
        except Exception as error:
            # Earlier parts of the segment have run, so it is too late to give up.
            report_fault("backend", error, subgraph.place)
            self._run = to_function(subgraph)
        return self._run
