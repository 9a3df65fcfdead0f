"""The driver for other compilers: it gives them each plan as a graph of ATen calls."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sot import private_torch
from sot.drivers.driver import Driver, LoadedPlan
from sot.drivers.export import Export, unexportable
from sot.drivers.python_replay import footprint, output_function, spell
from sot.flags import IrMode
from sot.ir.modules import Handed, to_module
from sot.ir.plan import Kernel, Plan, View
from sot.ir.source import FunctionWriter, Name
from sot.ir.subgraph import Backend, Run
from sot.private_torch import Operator
from sot.refusals import Refusal
from sot.trees import tensors_in


@dataclass(frozen=True)
class HandoverDriver(Driver):
    backend: Backend
    ir_mode: IrMode
    role: str
    foreign: Container[Operator] = ()
    """The operators from outside ATen that its graphs may hold."""

    keeps_views = True

    def admits(self, op: Operator) -> bool:
        return super().admits(op) or op in self.foreign

    def objection(self, kernel: Kernel, plan: Plan) -> Refusal | None:
        return unexportable(kernel)

    def can_vary(self, kernel: Kernel, argument: str, plan: Plan) -> bool:
        return False

    def load(self, plan: Plan, static: Sequence[bool]) -> LoadedPlan:
        export = Export(plan, static)
        module = to_module(export.subgraph, self.ir_mode, self.role)
        return GraphCall(plan, export.operands, Handed(module, self.backend))


class GraphCall:
    """Runs a plan by calling a function that does what its export does."""

    pools = ()

    def __init__(self, plan: Plan, operands: Sequence[Any], graph: Run) -> None:
        self.plan, self.graph, self.nbytes = plan, graph, footprint(plan)
        self._operands, self.outputs = _operand_function(plan, operands), output_function(plan)
        written, bumped = plan.written(), set(plan.bumped)
        inputs = enumerate(plan.inputs)
        self._quiet = [at for at, v in inputs if v and v.buffer in written and at not in bumped]
        """The inputs that are written without a change of version, as through `.data`."""
        self._roots = [plan.buffers[buffer].root for buffer in plan.bases]

    def operands(self, tensors: Sequence[torch.Tensor], scalars: Sequence[Any]) -> list[Any]:
        given = [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors]
        for position in self._quiet:
            given[position] = given[position].data
        return self._operands(given, scalars)

    def run(self, inputs: Sequence[Any], scalars: Sequence[Any]) -> tuple[Any, ...] | None:
        tensors = tensors_in(inputs)
        with private_torch.autocast_off():  # the graph holds the casts
            results = self.graph(*self.operands(tensors, scalars)) if self.plan.kernels else ()
        return self.outputs(tensors, list(map(_as_recorded, results, self._roots)))


def _operand_function(plan: Plan, operands: Sequence[Any]) -> Callable[..., list[Any]]:
    writer = FunctionWriter("operands", ["tensors", "numbers"])
    inputs = {view: Name(f"tensors[{at}]") for view, at in plan.input_positions().items()}
    spelled = [isinstance(v, View) and inputs.get(v) or spell(plan, v) for v in operands]
    writer.line(f"return {writer.expression(spelled)}")
    return writer.build()


def _as_recorded(result: torch.Tensor, root: View) -> torch.Tensor:
    """A compiler may choose other strides, but the caller gets eager's."""
    if result.stride() == root.stride and not result.storage_offset():
        return result
    return result.new_empty_strided(*root.layout[:2]).copy_(result)
