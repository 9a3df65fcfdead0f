"""Lower a run of torch-level nodes for one key: the passes in their order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from sot import private_torch
from sot.flags import IrMode
from sot.ir.lowering import aten, nodes
from sot.ir.lowering.aten import Cut, Output
from sot.ir.lowering.backward import BackwardGraph
from sot.ir.lowering.blocks import Block, differentiable, partition
from sot.ir.lowering.decompose import decompose
from sot.ir.lowering.layouts import Modes, Unlowerable
from sot.ir.lowering.modules import Backend, Compiled, Run, to_module
from sot.ir.lowering.saving import reads
from sot.ir.lowering.training import BlockPlan, Trainer
from sot.ir.lowering.writes import detach_writes, resolve_writes
from sot.ir.prims.registry import RULES, Rule
from sot.ir.subgraph import Subgraph, to_function
from sot.trees import map_leaves


@dataclass(frozen=True)
class Lowering:
    ir_mode: IrMode
    backend: Backend
    lower_again: Callable[[GraphModule], Run]
    """Lowers a backward graph that must itself be differentiable."""
    role: str

    @property
    def by_rules(self) -> bool:
        return self.ir_mode is IrMode.PRIM

    def lower(self, subgraph: Subgraph, inputs: Sequence[Any], modes: Modes) -> Run:
        """Raises `Cut` if some of the nodes must stay as they are."""
        expansion = aten.expand(subgraph, inputs, modes, self.by_rules)
        graph, template, modes = expansion.graph, expansion.template, modes.lowered()
        training = modes.grad and bool(differentiable(graph.find_nodes(op="placeholder")))
        _cut_at(resolve_writes(graph, modes, training))
        detach_writes(graph)
        replaced = decompose(graph, modes) if self.by_rules else {}
        if training:
            run: Run = self._trainer(graph, replaced, modes)
        else:
            run = self._compiled(_whole(graph), self.role)

        are_operands = all(isinstance(value, torch.Tensor) for value in inputs)
        if are_operands and template == list(map(Output, range(len(template)))):
            return run

        def call(*inputs: Any) -> tuple[Any, ...]:
            results = run(*aten.operands_in(inputs))
            return tuple(
                map_leaves(lambda v: results[v.position] if type(v) is Output else v, template)
            )

        return call

    def _trainer(self, graph: Graph, replaced: dict[Node, Node], modes: Modes) -> Trainer:
        whole = _whole(graph)
        outputs = list(whole.outputs)
        steps = partition(graph, outputs)
        blocks = [step for step in steps if isinstance(step, Block)]
        for block in blocks:
            for unit in block.by_unit():
                unit.watched = [replaced.get(value, value) for value in unit.watched]
        self._choose_rules(blocks, modes)
        visible = set(map(nodes.owner, (*whole.inputs, *outputs)))
        plans = [
            BlockPlan(step, visible, self._backward) if isinstance(step, Block) else step
            for step in steps
        ]

        def make_forward(produced: list[Node]) -> Run:
            return self._compiled(replace(whole, outputs=produced), self.role)

        return Trainer(whole.inputs, plans, outputs, make_forward)

    def _choose_rules(self, blocks: list[Block], modes: Modes) -> None:
        """Set `meta["rule"]`, None for torch's derivative, and `meta["reads"]`, what it needs."""
        rules: Mapping[Any, Rule] = RULES if self.by_rules else {}
        refusals: dict[Node, str] = {}
        for block in blocks:
            for operation in block.operations:
                rule = operation.meta["rule"] = rules.get(operation.target)
                try:
                    operation.meta["reads"] = reads(operation, rule, modes)
                except Unlowerable as refusal:
                    refusals[operation] = str(refusal)
        _cut_at(refusals)

    def _backward(self, backward: BackwardGraph, modes: Modes, ordinary: bool) -> Run:
        graph = backward.graph
        if not ordinary:
            return _for_any_cotangent(_whole(graph), len(backward.saved))
        if modes.grad:
            run = self.lower_again(to_module(_whole(graph), self.ir_mode, "backward"))
            return _without_autocast(run) if modes.autocast else run
        resolve_writes(graph, modes.lowered(), False)
        if self.by_rules:
            decompose(graph, modes.lowered())
        return self._compiled(_whole(graph), "backward")

    def _compiled(self, subgraph: Subgraph, role: str) -> Run:
        return Compiled(to_module(subgraph, self.ir_mode, role), self.backend)


def _whole(graph: Graph) -> Subgraph:
    inputs = graph.find_nodes(op="placeholder")
    calls = [node for node in graph.nodes if node.op == "call_function"]
    return Subgraph(inputs, calls, tuple(graph.find_nodes(op="output")[0].args[0]))


def _cut_at(refusals: dict[Node, str]) -> None:
    if refusals:
        raise Cut({operation.meta["source"]: reason for operation, reason in refusals.items()})


def _for_any_cotangent(subgraph: Subgraph, saved: int) -> Run:
    """Batched or sparse cotangents, and modes, get a graph for dense ones, and no backend."""
    run, count = _without_autocast(to_function(subgraph)), len(subgraph.inputs) - saved

    def dense(tensor: torch.Tensor) -> torch.Tensor:
        return (tensor if tensor.layout is torch.strided else tensor.to_dense()).contiguous()

    return lambda *inputs: run(*map(dense, inputs[:count]), *inputs[count:])


def _without_autocast(run: Run) -> Run:
    def call(*inputs: Any) -> tuple[Any, ...]:
        with private_torch.autocast_off():
            return run(*inputs)

    return call
