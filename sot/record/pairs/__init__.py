"""Give a replayed forward its place in autograd's graph, and replay its backward.

An output's node, a *front*, only notes its cotangent. A *rear* hands gradients to inputs, and the
first to run computes them for all. Empty tokens tie each front to the rears of the inputs that it
depends on, so a backward pass reaches exactly what it would reach in eager.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from sot.ir.subgraph import Subgraph
from sot.record.pairs.backwards import BackwardPasses, Indices, Runner
from sot.record.pairs.calls import FrontClaim, PairCall
from sot.record.pairs.nodes import add_front, add_rear
from sot.record.template import Template
from sot.refusals import Refusal, Refused
from sot.report import Place
from sot.trees import leaves


def _layout(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device


def _blank(layout: tuple[torch.Size, torch.dtype, torch.device]) -> Tensor:
    return torch.empty((), dtype=layout[1], device=layout[2]).expand(layout[0])


_EDGES_ONLY = torch.autograd.graph.saved_tensors_hooks(_layout, _blank)
"""What is saved under it comes back with its history, and has held no memory."""
_AS_IT_IS = nullcontext()


class Pair(BackwardPasses):
    """It gives each call of a plan its fronts and rears."""

    def __init__(
        self,
        template: Template,
        exposed: Sequence[int],
        inputs: Sequence[Any],
        static: Sequence[bool],
        make_region: Callable[[Subgraph], Runner],
        place: Place | None,
    ) -> None:
        reach = template.reach()
        if not all(reach.values()):
            raise Refused("gradient", "an output needs a gradient, but for no input")
        fronts: dict[Any, list[int]] = {}
        for index, edge in template.roots.items():
            fronts.setdefault(edge.node if index in exposed else reach[index], []).append(index)
        rears: dict[frozenset[int], list[int]] = {}
        for position in template.sources:
            if users := frozenset(i for i, bits in reach.items() if bits >> position & 1):
                rears.setdefault(users, []).append(position)
        flat = leaves(inputs)
        places = [at for at, value in enumerate(flat) if isinstance(value, Tensor)]
        at_leaves = {position for position in template.sources if flat[places[position]].is_leaf}
        wanted = tuple(sorted(p for group in rears.values() for p in group))
        super().__init__(template, exposed, wanted, at_leaves, static, make_region, place)
        self._is_nested = any(isinstance(value, list | tuple) for value in inputs)
        self._rears = [
            (
                tuple(group),
                [places[p] for p in group],
                [at for at, p in enumerate(group) if len(group) > 1 and p not in self._leaves],
            )
            for group in rears.values()
        ]
        """Each with its places among the inputs, and which of its own it must note the edge of."""
        self._fronts = [
            (
                tuple(group),
                [at for at, users in enumerate(rears) if group[0] in users],
                template.feeders(exposed, group) if template.is_spent else [],
            )
            for group in fronts.values()
        ]
        """Each with its rears, and the outputs that feed it. Only a spent graph has such."""
        self._fronts.sort(key=lambda front: len(front[2]))
        outputs = template.plan.outputs
        self._views = {at for at in exposed if outputs[at].is_view and outputs[at].label is None}
        """The outputs that stay views, since a write to a view drops its hooks."""
        self._count = len(template.plan.outputs) - len(template.kept)

    def objection(self, inputs: Sequence[Any]) -> Refusal | None:
        """Say why this call needs eager autograd, if it does."""
        return None

    def attach(self, results: tuple[Any, ...], inputs: Sequence[Any], sizes: Indices) -> list[Any]:
        """Turn what the forward plan returned into outputs with a history."""
        if not torch.is_grad_enabled():  # the graph turns it on inside
            with torch.enable_grad():
                return self.attach(results, inputs, sizes)
        outputs = list(results[: self._count])
        call = PairCall(self, results[self._count :], sizes[: self.template.plan.variables])
        flat = leaves(inputs) if self._is_nested else inputs
        tokens = []
        for group, places, noted in self._rears:
            with _EDGES_ONLY if noted else _AS_IT_IS:
                tokens.append(add_rear((call, group, noted), *[flat[i] for i in places]))
        for group, rears, feeders in self._fronts:
            link = call, group, [outputs[index] for index in group], feeders
            given = [tokens[r] for r in rears]
            if feeders:
                given += [outputs[index] for index in feeders]
            for index, tensor in zip(group, add_front(link, *given), strict=True):
                outputs[index] = tensor
            if len(self._fronts) > 1:
                tensor.grad_fn.claim = FrontClaim(call, group)
            for index in self._views.intersection(group) if self._views else ():
                outputs[index] = outputs[index][...]
        return outputs
