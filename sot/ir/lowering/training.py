"""Run a forward graph outside autograd, then give its results their history, block by block."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from sot import private_torch
from sot.ir.lowering import nodes
from sot.ir.lowering.backward import BackwardGraph, backward_graph
from sot.ir.lowering.blocks import Block, differentiable
from sot.ir.lowering.layouts import Layout, Modes, is_plain
from sot.ir.lowering.modules import Run
from sot.ir.lowering.saving import Unit
from sot.ir.subgraph import arguments_of, call_node

MakeBackward = Callable[[BackwardGraph, Modes, bool], Run]
"""The last argument says whether the call is one that a backend can take."""


@dataclass(frozen=True)
class _Backward:
    run: Run
    saved: list[Node]
    reached: list[Node]
    units: list[Unit]
    inner: list[Node]
    """The saved values whose history lies inside the block."""
    inner_sources: list[Node]


class BlockPlan:
    """What a block keeps from each forward run, and its backward graphs so far."""

    def __init__(self, block: Block, visible: set[Node], make: MakeBackward) -> None:
        self.block, self._make = block, make
        self.roots = block.roots
        self.sources = block.sources(self.roots)
        self.inside = {value for op in block.operations for value in nodes.values(op)}
        self.watched: dict[Unit, list[Node]] = {}
        """Only the values that somebody could change."""
        self.needed: dict[Unit, list[Node]] = {}
        self.copied: set[Node] = set()
        """Values that eager would let the user change before the backward, but that we read."""
        for unit, members in block.by_unit().items():
            self.needed[unit] = list({v: None for op in members for v in op.meta["reads"]})
            self.watched[unit] = [v for v in unit.watched if nodes.owner(v) in visible]
            guarded = set(map(nodes.owner, self.watched[unit]))
            owners = {value: nodes.owner(value) for value in self.needed[unit]}
            self.copied.update(v for v, at in owners.items() if at in visible and at not in guarded)
        self.readers = Counter(v for values in self.needed.values() for v in values)
        self.watchers = Counter(v for values in self.watched.values() for v in values)
        self.saved_roots = [v for v in self.roots if v in self.readers and v not in self.copied]
        self.has_inner = any(v in self.inside for v in differentiable(self.readers))
        self._backwards: dict[Hashable, _Backward] = {}

    def backward(self, cotangents: dict[Node, Tensor], wanted: tuple[Node, ...]) -> _Backward:
        modes = Modes.current()
        ordinary = all(map(is_plain, cotangents.values())) and not private_torch.interposed_mode()
        layouts = {
            value: Layout.of(tensor) if ordinary else nodes.layout(value).contiguous()
            for value, tensor in cotangents.items()
        }
        key = tuple(layouts.items()), wanted, modes, ordinary
        if (found := self._backwards.get(key)) is None:
            built = backward_graph(self.block, layouts, wanted, modes)
            inner = [value for value in differentiable(built.saved) if value in self.inside]
            run = self._make(built, modes, ordinary)
            found = _Backward(
                run, built.saved, built.reached, built.units, inner, self.block.sources(inner)
            )
            self._backwards[key] = found
        return found


class _Saved:
    """What one run of a block leaves for its backward passes. It fails where eager's nodes would.

    `save_for_backward` would check and free everything at once, even in a pass that is only after
    some of the gradients.
    """

    def __init__(self, plan: BlockPlan, raw: dict[Node, Any], tracked: dict[Node, Any]) -> None:
        self.plan = plan
        self.values = {v: tracked[v] if v in tracked else raw[v] for v in plan.readers}
        for value in plan.copied:
            self.values[value] = self.values[value].clone()
        watched = ((v, tracked[v] if v in tracked else raw[v]) for v in plan.watchers)
        self.versions = {v: (tensor, private_torch.version(tensor)) for v, tensor in watched}
        self.spent: set[Unit] = set()
        self.shared = False
        """Whether more than one autograd node reads these values."""
        self.sources = {v: _history(tracked[v]) for v in plan.sources} if plan.has_inner else {}

    def check(self, units: list[Unit]) -> None:
        if not self.spent.isdisjoint(units):
            raise RuntimeError(
                "An earlier pass has freed the tensors needed to go backward through the graph a "
                "second time. Give that pass retain_graph=True."
            )
        for unit in units:
            for value in self.plan.watched[unit]:
                tensor, version = self.versions[value]
                if private_torch.version(tensor) != version:
                    raise RuntimeError(
                        f"A tensor of shape {list(tensor.shape)} that the backward pass needs has "
                        f"been modified by an inplace operation since the forward pass."
                    )

    def release(self, units: list[Unit]) -> None:
        self.spent.update(unit for unit in units if unit.single_use)
        left = [unit for unit in self.plan.needed if unit not in self.spent]
        self.values = {v: self.values[v] for unit in left for v in self.plan.needed[unit]}
        self.versions = {v: self.versions[v] for unit in left for v in self.plan.watched[unit]}


class _History(torch.autograd.Function):
    """A tensor's place in the autograd graph, without its memory."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.new_empty_strided(tensor.shape, (0,) * tensor.ndim)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients


def _history(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_leaf else _History.apply(tensor)


class LoweredGraph(torch.autograd.Function):
    """Adopts values that the forward graph has computed, as the results of `sources`."""

    @staticmethod
    def forward(ctx: Any, link: tuple[Any, ...], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.kept, ctx.roots, ctx.sources, values, ctx.saved_roots = link
        ctx.set_materialize_grads(False)
        results = {root: values[root].detach() for root in ctx.roots}
        ctx.save_for_backward(*[results[root] for root in ctx.saved_roots])
        return tuple(results.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        kept: _Saved = ctx.kept
        pairs = zip(ctx.roots, gradients, strict=True)
        cotangents = {root: gradient for root, gradient in pairs if gradient is not None}
        edges = zip(ctx.sources, ctx.next_functions, strict=True)
        wanted = tuple(value for value, (node, _) in edges if private_torch.backward_reaches(node))
        backward = kept.plan.backward(cotangents, wanted)
        kept.check(backward.units)
        values = kept.values
        if torch.is_grad_enabled() and backward.inner:
            values = values | _with_history(ctx, backward)
        found = backward.run(*cotangents.values(), *[values[value] for value in backward.saved])
        if not private_torch.backward_keeps_graph():
            if kept.shared:  # this pass may still come through another of its nodes
                private_torch.after_backward(lambda: kept.release(backward.units))
            else:
                kept.release(backward.units)
        return None, *map(dict(zip(backward.reached, found, strict=True)).get, ctx.sources)


def _with_history(ctx: Any, backward: _Backward) -> dict[Node, Tensor]:
    """Make the saved values differentiable, so that gradients of gradients flow through them."""
    kept: _Saved = ctx.kept
    kept.shared = True
    link = kept, backward.inner, backward.inner_sources, kept.values, ()
    results = LoweredGraph.apply(link, *[kept.sources[value] for value in backward.inner_sources])
    found = dict(zip(backward.inner, results, strict=True))
    if any(root in found for root in ctx.saved_roots):  # the user may hold it, or have a hook on it
        found.update(zip(ctx.saved_roots, ctx.saved_tensors, strict=True))
    return found


class Trainer:
    """The function that stands in for a graph whose inputs need gradients."""

    def __init__(
        self,
        inputs: Sequence[Node],
        steps: Sequence[BlockPlan | Node],
        outputs: Sequence[Node],
        make_forward: Callable[[list[Node]], Run],
    ) -> None:
        self._inputs, self._steps, self._outputs = inputs, steps, outputs
        known, produced = set(inputs), []
        for step in steps:
            if isinstance(step, BlockPlan):
                produced += [v for v in (*step.readers, *step.watchers) if v not in known]
                produced += step.roots
                known.update(step.roots)
            else:
                produced += [value for value in step.all_input_nodes if value not in known]
                known.update(nodes.values(step))
        produced += [value for value in outputs if value not in known]
        self._produced = list(dict.fromkeys(produced))
        self._forward = make_forward(self._produced)
        self._detached = [bool(differentiable([value])) for value in inputs]

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        pairs = zip(inputs, self._detached, strict=True)
        results = self._forward(*[value.detach() if detach else value for value, detach in pairs])
        raw = dict(zip(self._produced, results, strict=True))
        tracked = dict(zip(self._inputs, inputs, strict=True))
        for step in self._steps:
            if isinstance(step, BlockPlan):
                link = _Saved(step, raw, tracked), step.roots, step.sources, raw, step.saved_roots
                roots = LoweredGraph.apply(link, *[tracked[value] for value in step.sources])
                tracked.update(zip(step.roots, roots, strict=True))
            else:
                given = {v: tracked[v] if v in tracked else raw[v] for v in step.all_input_nodes}
                views = call_node(step, *arguments_of(step, given))
                views = [views] if isinstance(views, Tensor) else views
                tracked.update(zip(nodes.results(step), views, strict=True))
        return tuple(tracked[value] if value in tracked else raw[value] for value in self._outputs)
