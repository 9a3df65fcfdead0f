"""Give a replayed forward its place in autograd's graph, and replay its backward.

An output's node, a *front*, only notes its cotangent. A *rear* hands gradients to inputs, and the
first to run computes them for all. Empty tokens tie each front to the rears of the inputs that it
depends on, so a backward pass reaches exactly what it would reach in eager.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import Function
from torch.fx import Graph, Node

from sot import private_torch
from sot.backends.replay import rules
from sot.backends.replay.driver import Refusal, Refused
from sot.backends.replay.template import Saved, Template, pull
from sot.ir.plan import leaves
from sot.ir.subgraph import Subgraph
from sot.report import Place

_MOST_PATTERNS = 16
Indices = tuple[int, ...]


class Runner(Protocol):
    """A region of the layer."""

    refused_in: int | None

    @property
    def is_split(self) -> bool: ...

    def call(self, *inputs: Any) -> tuple[Any, ...]: ...


@dataclass
class _Backward:
    """The backward pass for one pattern: which outputs have a cotangent, and what is wanted."""

    run: Callable[..., tuple[Any, ...]]
    pulled: set[Saved]
    """What it has unpacked."""
    region: Runner | None


class Pair:
    """What all calls with one key share. `exposed` are the outputs that a program may hook."""

    def __init__(
        self,
        template: Template,
        exposed: Sequence[int],
        inputs: Sequence[Any],
        static: Sequence[bool],
        make_region: Callable[[Subgraph], Runner],
        place: Place | None,
    ) -> None:
        self.template, self._make_region, self._place = template, make_region, place
        self.obstacle: Refusal | None = None
        """What has shown that eager autograd would be faster."""
        self.culprits: list[Node] = []
        """The forward's nodes whose backward cannot be replayed."""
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
        self._is_nested = any(isinstance(value, list | tuple) for value in inputs)
        self._rears = [(tuple(group), [places[p] for p in group]) for group in rears.values()]
        self._fronts = [
            (tuple(group), [at for at, users in enumerate(rears) if group[0] in users])
            for group in fronts.values()
        ]
        self.all_wanted = tuple(sorted(p for group in rears.values() for p in group))
        self._count = len(template.plan.outputs) - len(template.kept)
        self.watched = sorted({saved.index for saved in template.saved if saved.is_watched})
        lent = template.plan.lent
        self._static = [
            kept.view.buffer in lent if kept.input is None else static[kept.input]
            for kept in template.kept
        ]
        self._backwards: dict[tuple[Indices, Indices], _Backward] = {}

    def attach(self, results: tuple[Any, ...], inputs: Sequence[Any]) -> list[Any]:
        """Turn what the forward plan returned into outputs with a history."""
        if not torch.is_grad_enabled():  # the graph turns it on inside
            with torch.enable_grad():
                return self.attach(results, inputs)
        outputs, call = list(results[: self._count]), _Call(self, results[self._count :])
        flat = leaves(inputs) if self._is_nested else inputs
        tokens = [_rear((call, group), *[flat[i] for i in places]) for group, places in self._rears]
        for group, rears in self._fronts:
            link = call, group, [outputs[index] for index in group]
            for index, tensor in zip(group, _front(link, *[tokens[r] for r in rears]), strict=True):
                outputs[index] = tensor
        return outputs

    def backward(self, given: Indices, wanted: Indices) -> _Backward:
        if (found := self._backwards.get((given, wanted))) is None:
            found = self._build(given, wanted)
            if found.region is not None:
                self._backwards[given, wanted] = found
        return found

    def learn(self, region: Runner) -> None:
        """Take note of a backward that could not be recorded."""
        if region.refused_in is None:
            self.obstacle = Refusal("gradient", "the backward pass cannot be replayed")
        else:
            self.culprits = self.template.nodes_like(region.refused_in)

    def _build(self, given: Indices, wanted: Indices) -> _Backward:
        """A graph of one node, which the layer records and replays like any other."""
        roots = [self.template.roots[index] for index in given]
        targets = [self.template.sources[position] for position in wanted]
        pulled: set[Saved] = set()

        def backward(*tensors: Tensor) -> tuple[Tensor | None, ...]:
            def fetch(saved: Saved) -> Tensor:
                pulled.add(saved)
                return saved.within(tensors[len(roots) + saved.index])

            return pull(roots, tensors[: len(roots)], targets, fetch)

        def run(*tensors: Tensor) -> tuple[Any, ...]:
            return (backward(*tensors),)

        if len(self._backwards) >= _MOST_PATTERNS:
            return _Backward(run, pulled, None)
        graph, static = Graph(), [*[False] * len(given), *self._static]
        placeholders = [graph.placeholder(f"input_{at}") for at in range(len(static))]
        for placeholder, stays in zip(placeholders, static, strict=True):
            placeholder.meta["static"] = stays
        node = graph.call_function(backward, tuple(placeholders))
        node.meta.update({"place": self._place, rules.TRUSTED: True})
        region = self._make_region(Subgraph(placeholders, [node], [node]))
        return _Backward(region.call, pulled, region)


@dataclass(slots=True)
class _Pass:
    """What one backward pass has brought to a call's nodes, and not yet taken away."""

    cotangents: dict[int, Tensor] = field(default_factory=dict)
    wanted: set[int] | None = None
    """Input positions, or None for all."""
    gradients: dict[int, Tensor] = field(default_factory=dict)

    def deposit(self, positions: Sequence[int], gradients: Sequence[Tensor | None]) -> None:
        held = self.gradients
        for position, gradient in zip(positions, gradients, strict=False):
            if gradient is not None:
                held[position] = held[position] + gradient if position in held else gradient


class _Call:
    """What one forward leaves for its backward passes. On a GPU, holding `kept` is the lease."""

    __slots__ = ("kept", "pair", "passes", "spent", "versions")

    def __init__(self, pair: Pair, kept: tuple[Tensor, ...]) -> None:
        self.pair, self.kept = pair, kept
        self.versions = private_torch.versions(kept, pair.watched)
        self.passes: dict[int, _Pass] = {}
        self.spent: dict[Saved, int] = {}
        """What eager would have freed by now, and in which pass."""

    def this_pass(self) -> _Pass:
        task = private_torch.current_backward()
        return self.passes.get(task) or self.passes.setdefault(task, _Pass())

    def take(self, positions: Indices) -> list[Tensor | None]:
        task = private_torch.current_backward()
        state = self.passes.get(task) or _Pass()
        if state.cotangents:
            self._differentiate(state, task)
        gradients = [state.gradients.pop(position, None) for position in positions]
        if not state.gradients:
            self.passes.pop(task, None)
        return gradients

    def _differentiate(self, state: _Pass, task: int) -> None:
        pair, kept, template = self.pair, self.kept, self.pair.template
        cotangents, state.cotangents = state.cotangents, {}
        given = tuple(sorted(cotangents))
        wanted = pair.all_wanted if state.wanted is None else tuple(sorted(state.wanted))
        seeds = [cotangents[index] for index in given]
        is_intact = len(kept) == len(template.kept) and not self.spent
        if is_intact and private_torch.versions(kept, pair.watched) == self.versions:
            backward = pair.backward(given, wanted)
            (found,), pulled = backward.run(*seeds, *kept), backward.pulled
            if backward.region is not None and backward.region.is_split:
                pair.learn(backward.region)
        else:
            roots, pulled = [template.roots[index] for index in given], set()
            targets = [template.sources[position] for position in wanted]
            found = pull(roots, seeds, targets, partial(self.fetch, kept, task, pulled))
        state.deposit(wanted, found)
        if private_torch.backward_keeps_graph():
            return
        if len(given) == len(template.roots) and len(wanted) == len(pair.all_wanted):
            self.kept = ()
        else:
            self.spent.update(dict.fromkeys(pulled.copy(), task))
            if len(self.spent) == len(template.saved):
                self.kept = ()

    def fetch(
        self, kept: tuple[Tensor, ...], task: int | None, pulled: set[Saved], saved: Saved
    ) -> Tensor:
        """Unpack with eager's checks. Without a `task`, nothing counts as freed."""
        if not kept or (task is not None and self.spent.get(saved, task) != task):
            raise RuntimeError(
                "An earlier pass has freed the tensors needed to go backward through the graph a "
                "second time. Give that pass retain_graph=True."
            )
        if saved.is_watched:
            then = self.versions[self.pair.watched.index(saved.index)]
            if (now := private_torch.version(kept[saved.index])) != then:
                raise RuntimeError(
                    f"A tensor of shape {list(saved.view.size)} that the backward pass needs has "
                    f"been modified by an inplace operation: it went from version {then} to {now}."
                )
        pulled.add(saved)
        return saved.within(kept[saved.index].detach())


def _wanted(tokens: Sequence[Tensor]) -> list[int]:
    """The positions of the inputs behind these tokens that the running pass wants gradients for."""
    rears: list[Any] = [token.grad_fn for token in tokens]
    return [
        position
        for rear in rears
        for position, (node, _) in zip(rear.positions, rear.next_functions, strict=True)
        if private_torch.backward_reaches(node)
    ]


def _go_on(tokens: Sequence[Tensor]) -> list[Tensor]:
    """Gradients for tokens. An absent one would move the rear to another thread."""
    return [token.detach() for token in tokens]


class ReplayedInputs(Function):
    """A rear. It stands for inputs on which the same outputs depend."""

    @staticmethod
    def forward(ctx: Any, link: tuple[_Call, Indices], *inputs: Tensor) -> Tensor:
        ctx.call, ctx.positions = link
        return inputs[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        return None, *ctx.call.take(ctx.positions)


class Replay(Function):
    """A front. It stands for the autograd node of an output."""

    @staticmethod
    def forward(ctx: Any, link: tuple[_Call, Indices, list[Tensor]], *tokens: Tensor) -> Any:
        ctx.call, ctx.indices, values = link
        ctx.tokens = tokens
        ctx.set_materialize_grads(False)
        return tuple([value.detach() for value in values])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        call: _Call = ctx.call
        pairs = zip(ctx.indices, cotangents, strict=True)
        given = {index: cotangent for index, cotangent in pairs if cotangent is not None}
        if given and torch.is_grad_enabled():
            call.pair.obstacle = Refusal("gradient", "a backward pass has create_graph=True")
            order = _Order(call, call.kept, ctx.tokens, [], [])
            roots = [call.pair.template.roots[index] for index in given]
            order.pull(roots, list(given.values()), private_torch.current_backward())
        elif given:
            state = call.this_pass()
            state.cotangents.update(given)
            if not private_torch.backward_reaches_all():
                state.wanted = {*(state.wanted or ()), *_wanted(ctx.tokens)}
        return None, *_go_on(ctx.tokens)


@dataclass
class _Order:
    """Gradients of gradients, through the template's own nodes. They are never replayed."""

    call: _Call
    kept: tuple[Tensor, ...]
    tokens: Sequence[Tensor]
    inner: list[Tensor]
    """Leaves that stand for the differentiable cotangents of the passes so far."""
    outer: list[Tensor]
    """Those cotangents."""

    def pull(self, roots: list[Any], cotangents: list[Tensor], task: int | None) -> Sequence[Any]:
        """Leave the inputs' gradients for the rears, and return those of `outer`."""
        wanted, template = _wanted(self.tokens), self.call.pair.template
        targets = [*[template.sources[position] for position in wanted], *self.inner]
        seeds = [seed.detach().requires_grad_(seed.requires_grad) for seed in cotangents]
        fetch = partial(self.call.fetch, self.kept, task, set())
        found = list(pull(roots, seeds, targets, fetch)) if targets else []
        tracked = [
            at for at, value in enumerate(found) if value is not None and value.requires_grad
        ]
        if tracked and torch.is_grad_enabled():
            inner = [*self.inner, *[seed for seed in seeds if seed.requires_grad]]
            outer = [*self.outer, *[seed for seed in cotangents if seed.requires_grad]]
            order = _Order(self.call, self.kept, self.tokens, inner, outer)
            link = order, [found[at] for at in tracked]
            adopted = ReplayGradient.apply(link, *self.tokens, *outer)
            for at, gradient in zip(tracked, adopted, strict=True):
                found[at] = gradient
        if wanted:
            self.call.this_pass().deposit(wanted, found)
        return found[len(wanted) :]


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
        found = order.pull(roots, seeds, None) if given else [None] * len(order.outer)
        return None, *_go_on(order.tokens), *found


_rear, _front = private_torch.bare_apply(ReplayedInputs), private_torch.bare_apply(Replay)
