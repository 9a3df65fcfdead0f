"""The autograd nodes of a replayed forward: fronts, rears, and those of gradients of gradients."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from sot import private_torch
from sot.record import routes
from sot.record.pairs.backwards import Indices
from sot.record.pairs.calls import PairCall
from sot.record.routes import End
from sot.record.template import pull
from sot.refusals import Refusal


def _wanted(tokens: Sequence[Tensor]) -> list[int]:
    """The positions of the inputs behind these tokens that the running pass wants gradients for."""
    rears: list[Any] = [token.grad_fn for token in tokens]
    return [
        position
        for rear in rears
        for position, (node, _) in zip(rear.positions, rear.next_functions, strict=True)
        if private_torch.backward_reaches(node)
    ]


def _inputs_of(rear: Any) -> dict[int, Tensor]:
    """By position, where one is known: a tensor that has the input's place in autograd."""
    edges = zip(rear.positions, rear.next_functions, strict=True)
    found = {position: node.variable for position, (node, _) in edges if hasattr(node, "variable")}
    with suppress(RuntimeError):  # an earlier pass may have freed them
        noted = zip(rear.noted, rear.saved_tensors, strict=True)
        found = {rear.positions[at]: tensor for at, tensor in noted} | found
    return found


def _go_on(tokens: Sequence[Tensor]) -> list[Tensor]:
    """Gradients for tokens. An absent one would move the rear to another thread."""
    return [token.detach() for token in tokens]


class ReplayedInputs(Function):
    """A rear. It stands for inputs on which the same outputs depend."""

    @staticmethod
    def forward(ctx: Any, link: tuple[PairCall, Indices, list[int]], *inputs: Tensor) -> Tensor:
        ctx.call, ctx.positions, ctx.noted = link
        ctx.save_for_backward(*[inputs[at] for at in ctx.noted])
        return torch.empty(0, dtype=inputs[0].dtype, device=inputs[0].device)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        return None, *ctx.call.take(ctx.positions)


class Replay(Function):
    """A front. It stands for the autograd node of an output."""

    @staticmethod
    def forward(
        ctx: Any, link: tuple[PairCall, Indices, list[Tensor], list[int]], *given: Tensor
    ) -> Any:
        ctx.call, ctx.indices, values, ctx.feeders = link
        ctx.tokens = given[: len(given) - len(link[3])]
        ctx.set_materialize_grads(False)
        outputs = tuple([value.detach() for value in values])
        if saved := ctx.call.pair.saved_outputs:
            pairs = zip(ctx.indices, outputs, strict=True)
            ctx.save_for_backward(*[tensor for index, tensor in pairs if index in saved])
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        call: PairCall = ctx.call
        pairs = zip(ctx.indices, cotangents, strict=True)
        given = {index: cotangent for index, cotangent in pairs if cotangent is not None}
        found: Sequence[Tensor | None] = [None] * len(ctx.feeders)
        if given and (ctx.feeders or torch.is_grad_enabled()):
            template = call.higher_order()[0]
            if torch.is_grad_enabled():
                call.pair.obstacle = Refusal("gradient", "a backward pass has create_graph=True")
            fences: list[End] = list(map(template.fence, ctx.feeders))
            order = _Order(call, call.kept, call.operands(), ctx.tokens, fences, [])
            found = order.pull(ctx, [template.roots[index] for index in given], [*given.values()])
        elif given:
            state = call.this_pass()
            state.cotangents.update(given)
            if not private_torch.backward_reaches_all():
                state.wanted = {*(state.wanted or ()), *_wanted(ctx.tokens)}
        return None, *_go_on(ctx.tokens), *found


@dataclass
class _Order:
    """Gradients of gradients, through the template's own nodes. They are never replayed."""

    call: PairCall
    kept: tuple[Tensor, ...]
    operands: Sequence[Tensor]
    tokens: Sequence[Tensor]
    inner: list[End]
    """What stands in the template for each input of the autograd node that is no token."""
    outer: list[Tensor]
    """Those inputs. A front does not hold its own."""

    def pull(self, ctx: Any, roots: Sequence[End], cotangents: list[Tensor]) -> Sequence[Any]:
        """Leave the inputs' gradients for the rears, and return those of `inner`."""
        wanted, template = _wanted(self.tokens), self.call.higher_order()[0]
        edges = enumerate(ctx.next_functions[len(self.tokens) :])
        asked = [at for at, (node, _) in edges if private_torch.backward_reaches(node)]
        targets = [*[template.sources[p] for p in wanted], *[self.inner[at] for at in asked]]
        self.call.spend(roots, targets)
        found = private_torch.per_example(partial(self._gradients, ctx, roots, targets), cotangents)
        if wanted:
            self.call.this_pass().deposit(wanted, found)
        own = dict(zip(asked, found[len(wanted) :], strict=True))
        return [own.get(at) for at in range(len(self.inner))]

    def _gradients(
        self, ctx: Any, roots: Sequence[End], targets: Sequence[End], cotangents: Sequence[Tensor]
    ) -> list[Any]:
        seeds = [seed.detach().requires_grad_(seed.requires_grad) for seed in cotangents]
        fetch = partial(self.call.fetch, self.kept, self.operands, set())
        found: list[Any] = (
            list(pull(roots, seeds, targets, fetch, self.call.higher_order()[1])) if targets else []
        )
        tracked = [at for at, g in enumerate(found) if g is not None and g.requires_grad]
        if tracked and torch.is_grad_enabled():
            gradients = [found[at] for at in tracked]
            order = self._after_a_front(ctx, gradients) if hasattr(ctx, "indices") else self
            inner = [*order.inner, *[seed for seed in seeds if seed.requires_grad]]
            outer = [*order.outer, *[seed for seed in cotangents if seed.requires_grad]]
            link = replace(order, inner=inner, outer=outer), gradients
            adopted = ReplayGradient.apply(link, *order.tokens, *outer)
            for at, gradient in zip(tracked, adopted, strict=True):
                found[at] = gradient
        return found

    def _after_a_front(self, front: Any, gradients: list[Tensor]) -> "_Order":
        """Tie first gradients to what they depend on, so that the same hooks run as in eager."""
        pair, below = self.call.pair, routes.edges_below(gradients)
        template, tokens, inner, outer = self.call.higher_order()[0], [], list[End](), []
        for token in self.tokens:
            rear: Any = token.grad_fn
            ends = _inputs_of(rear)
            needed = [p for p in rear.positions if routes.edge_of(template.sources[p]) in below]
            if all(position in ends for position in needed):
                inner += [template.sources[position] for position in needed]
                outer += [ends[position] for position in needed]
            else:
                tokens.append(token)
        for at, index in enumerate(i for i in front.indices if i in pair.saved_outputs):
            if routes.edge_of(template.roots[index]) in below:
                inner.append(template.fence(index))
                outer.append(front.saved_tensors[at])
        return replace(self, tokens=tokens, inner=inner, outer=outer)


class ReplayGradient(Function):
    """A front for gradients that were made with `create_graph=True`."""

    @staticmethod
    def forward(ctx: Any, link: tuple[_Order, list[Tensor]], *_: Tensor) -> Any:
        ctx.order, ctx.roots = link
        ctx.set_materialize_grads(False)
        return tuple([root.detach() for root in ctx.roots])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        order: _Order = ctx.order
        given = [at for at, cotangent in enumerate(cotangents) if cotangent is not None]
        roots, seeds = [ctx.roots[at] for at in given], [cotangents[at] for at in given]
        found = order.pull(ctx, roots, seeds) if given else [None] * len(order.outer)
        return None, *_go_on(order.tokens), *found


add_rear, add_front = private_torch.bare_apply(ReplayedInputs), private_torch.bare_apply(Replay)
