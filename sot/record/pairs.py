"""Give a replayed forward its place in autograd's graph, and replay its backward.

An output's node, a *front*, only notes its cotangent. A *rear* hands gradients to inputs, and the
first to run computes them for all. Empty tokens tie each front to the rears of the inputs that it
depends on, so a backward pass reaches exactly what it would reach in eager.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import Function
from torch.fx import Graph

from sot import private_torch
from sot.ir.culprits import acquit
from sot.ir.expressions import variable
from sot.ir.nodes import TRUSTED
from sot.ir.plan import map_sizes
from sot.ir.sizes import Example, hint
from sot.ir.subgraph import Subgraph
from sot.record import routes, sharing
from sot.record.general.variables import INHERITED
from sot.record.rerun import Saved
from sot.record.routes import End
from sot.record.template import Template, pull
from sot.refusals import Refusal, Refused
from sot.report import Place
from sot.trees import leaves

_MOST_PATTERNS = _MOST_MISSES = 16
_FREED = (
    "An earlier pass has freed the tensors needed to go backward through the graph a second time. "
    "Give that pass retain_graph=True."
)
Indices = tuple[int, ...]


class Runner(Protocol):
    """A region, which records and replays the graph that it was made for."""

    refused_in: int | None
    misses: int
    """The calls that it had no plan for."""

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
    leaves: set[int]
    """Which of its gradients go to leaves."""
    entangled: set[int] | None = None
    """The gradients that need memory of their own, as passes without a plan have shown."""
    calls: int = 0

    def gradients(self, *inputs: Any) -> Sequence[Tensor | None]:
        region, self.calls = self.region, self.calls + 1
        misses = region and region.misses
        try:
            (found,) = self.run(*inputs)
        except BaseException as error:
            acquit(error)
            raise
        if self.entangled is None or region is None or region.misses != misses:
            self.entangled = sharing.entangled(found, self.leaves).union(self.entangled or ())
        if not self.entangled:
            return tuple(found)
        return [sharing.apart(g) if at in self.entangled else g for at, g in enumerate(found)]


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
        self.culprits: list[int] = []
        """The positions of the forward's nodes whose backward cannot be replayed."""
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
        self._leaves = {position for position in template.sources if flat[places[position]].is_leaf}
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
        self.all_wanted = tuple(sorted(p for group in rears.values() for p in group))
        self.all_sources = [template.sources[position] for position in self.all_wanted]
        outputs = template.plan.outputs
        self._views = {at for at in exposed if outputs[at].is_view and outputs[at].label is None}
        """The outputs that stay views, since a write to a view drops its hooks."""
        self._count = len(template.plan.outputs) - len(template.kept)
        self.watched = sorted({saved.index for saved in template.saved if saved.is_watched})
        self.saved_outputs = set(filter(template.is_saved, exposed))
        """Gradients of gradients flow through these, and so through the program's hooks on them."""
        lent = template.plan.lent
        self._static = [
            kept.view.buffer in lent if kept.input is None else static[kept.input]
            for kept in template.kept
        ]
        self._backwards: dict[tuple[Indices, Indices], _Backward] = {}

    def objection(self, inputs: Sequence[Any]) -> Refusal | None:
        """Say why this call needs eager autograd, if it does."""
        return None

    def note(self, positions: Sequence[int], gradients: Sequence[Tensor | None]) -> None:
        """Called with the gradients that a backward pass has found for these inputs."""

    def attach(self, results: tuple[Any, ...], inputs: Sequence[Any], sizes: Indices) -> list[Any]:
        """Turn what the forward plan returned into outputs with a history."""
        if not torch.is_grad_enabled():  # the graph turns it on inside
            with torch.enable_grad():
                return self.attach(results, inputs, sizes)
        outputs = list(results[: self._count])
        call = _Call(self, results[self._count :], sizes[: self.template.plan.variables])
        flat = leaves(inputs) if self._is_nested else inputs
        tokens = []
        for group, places, noted in self._rears:
            with _EDGES_ONLY if noted else _AS_IT_IS:
                tokens.append(_rear((call, group, noted), *[flat[i] for i in places]))
        for group, rears, feeders in self._fronts:
            link = call, group, [outputs[index] for index in group], feeders
            given = [tokens[r] for r in rears]
            if feeders:
                given += [outputs[index] for index in feeders]
            for index, tensor in zip(group, _front(link, *given), strict=True):
                outputs[index] = tensor
            if len(self._fronts) > 1:
                tensor.grad_fn.claim = _Claim(call, group)
            for index in self._views.intersection(group) if self._views else ():
                outputs[index] = outputs[index][...]
        return outputs

    def backward(self, given: Indices, wanted: Indices) -> _Backward:
        if (found := self._backwards.get((given, wanted))) is None:
            found = self._build(given, wanted)
            if found.region is not None:
                self._backwards[given, wanted] = found
        return found

    def learn(self, backward: _Backward) -> None:
        """Take note if a backward could not be recorded, or serves too few sizes."""
        if (region := backward.region) is None:
            return
        if not region.is_split:
            if self.template.plan.variables and 2 * region.misses > _MOST_MISSES + backward.calls:
                self.obstacle = Refusal("fixed-sizes", "the backward pass needs exact sizes")
        elif region.refused_in is None:
            self.obstacle = Refusal("gradient", "the backward pass cannot be replayed")
        else:
            self.culprits = self.template.nodes_like(region.refused_in)

    def _build(self, given: Indices, wanted: Indices) -> _Backward:
        """A graph of one node, which a region records and replays like any other."""
        roots = [self.template.roots[index] for index in given]
        targets = [self.template.sources[position] for position in wanted]
        pulled: set[Saved] = set()
        to_leaves = {at for at, position in enumerate(wanted) if position in self._leaves}

        plan, kept = self.template.plan, self.template.kept

        def backward(*inputs: Any) -> tuple[Tensor | None, ...]:
            def fetch(saved: Saved) -> Tensor:
                pulled.add(saved)
                return saved.within(inputs[len(roots) + saved.index])

            sizes = [size for size in inputs[len(roots) + len(kept) :] if type(size) is int]
            return pull(roots, inputs[: len(roots)], targets, fetch, sizes)

        def run(*inputs: Any) -> tuple[Any, ...]:
            return (backward(*inputs),)

        if len(self._backwards) >= _MOST_PATTERNS:
            return _Backward(run, pulled, None, to_leaves)
        graph, static = Graph(), [*[False] * len(given), *self._static]
        static += [False] * plan.variables
        placeholders = [graph.placeholder(f"input_{at}") for at in range(len(static))]
        for placeholder, stays in zip(placeholders, static, strict=True):
            placeholder.meta["static"] = stays
        if plan.variables:
            views = [output.view for output in (*[plan.outputs[at] for at in given], *kept)]
            known = [*views, *map(variable, range(plan.variables))]
            for placeholder, inherited in zip(placeholders, known, strict=True):
                placeholder.meta[INHERITED] = inherited
        node = graph.call_function(backward, tuple(placeholders))
        node.meta.update({"place": self._place, TRUSTED: True})
        region = self._make_region(Subgraph(placeholders, [node], [node]))
        return _Backward(region.call, pulled, region, to_leaves)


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

    __slots__ = ("anchors", "freed", "kept", "open", "pair", "passes", "sizes", "spent", "versions")

    def __init__(self, pair: Pair, kept: tuple[Tensor, ...], sizes: Indices) -> None:
        self.pair, self.kept, self.sizes = pair, kept, sizes
        self.versions = private_torch.versions(kept, pair.watched)
        self.anchors = _anchors(kept, pair.template)
        self.open = set(pair.template.roots)
        """The outputs that are alive, and whose backward no pass has freed."""
        self.passes: dict[int, _Pass] = {}
        self.spent: set[Saved] = set()
        """What eager would have freed by now."""
        self.freed: list[tuple[int, Sequence[End], Sequence[End] | None]] = []
        """The passes that did not retain the graph, each with its roots and its targets."""

    def spend(self, roots: Sequence[End], targets: Sequence[End] | None) -> None:
        """Note the running pass, and raise if eager would have freed a node on its way.

        A pass without targets also runs the nodes that lead only to leaves made inside the graph.
        """
        task = private_torch.current_backward()
        for other, starts, ends in self.freed:
            if other != task:
                twice = routes.nodes_between(starts, ends) & routes.nodes_between(roots, targets)
                if any(map(private_torch.has_saved_tensors, twice)):
                    raise RuntimeError(_FREED)
        if not private_torch.backward_keeps_graph():
            self.freed.append((task, roots, targets))

    def operands(self) -> Sequence[Tensor]:
        """`kept`, but on its earlier memory where `.data` has been assigned since the forward."""
        template = self.pair.template
        if not self.kept or (now := _anchors(self.kept, template)) == self.anchors:
            return self.kept
        found = list(self.kept)
        for index, old, new in zip(template.anchored, self.anchors, now, strict=True):
            if old != new:
                with Example(self.sizes):
                    view = map_sizes(hint, template.kept[index].view)
                buffer = template.plan.buffers[view.buffer]
                empty = torch.empty(0, dtype=buffer.dtype, device=buffer.device)
                found[index] = empty.set_(*old, view.size, view.stride)
        return found

    def this_pass(self) -> _Pass:
        task = private_torch.current_backward()
        return self.passes.get(task) or self.passes.setdefault(task, _Pass())

    def take(self, positions: Indices) -> list[Tensor | None]:
        task = private_torch.current_backward()
        state = self.passes.get(task) or _Pass()
        if state.cotangents:
            self._differentiate(state)
        gradients = [state.gradients.pop(position, None) for position in positions]
        if not state.gradients:
            self.passes.pop(task, None)
        return gradients

    def _differentiate(self, state: _Pass) -> None:
        pair, kept, template = self.pair, self.kept, self.pair.template
        cotangents, state.cotangents = state.cotangents, {}
        given = tuple(sorted(cotangents))
        wanted = pair.all_wanted if state.wanted is None else tuple(sorted(state.wanted))
        seeds, operands = [cotangents[index] for index in given], self.operands()
        roots, targets = [template.roots[index] for index in given], pair.all_sources
        if state.wanted is not None:
            targets = [template.sources[position] for position in wanted]
        self.spend(roots, None if state.wanted is None else targets)
        is_intact = len(kept) == len(template.kept)
        if is_intact and private_torch.versions(kept, pair.watched) == self.versions:
            backward = pair.backward(given, wanted)
            found, pulled = backward.gradients(*seeds, *operands, *self.sizes), backward.pulled
            pair.learn(backward)
        else:
            pulled = set()
            found = pull(
                roots, seeds, targets, partial(self.fetch, kept, operands, pulled), self.sizes
            )
        pair.note(wanted, found)
        state.deposit(wanted, found)
        if private_torch.backward_keeps_graph():
            return
        if len(wanted) == len(pair.all_wanted):
            self.close(given)
        if self.kept:
            self.spent.update(pulled.copy())
            if len(self.spent) == len(template.saved):
                self.kept, self.anchors = (), []

    def close(self, outputs: Indices) -> None:
        self.open.difference_update(outputs)
        if not self.open and not any(state.cotangents for state in self.passes.copy().values()):
            self.kept, self.anchors = (), []

    def fetch(
        self, kept: tuple[Tensor, ...], operands: Sequence[Tensor], pulled: set[Saved], saved: Saved
    ) -> Tensor:
        """Unpack with eager's checks."""
        if not kept:
            raise RuntimeError(_FREED)
        if saved.is_watched:
            then = self.versions[self.pair.watched.index(saved.index)]
            if (now := private_torch.version(kept[saved.index])) != then:
                shape = list(map(hint, saved.view.size))
                raise RuntimeError(
                    f"A tensor of shape {shape} that the backward pass needs has "
                    f"been modified by an inplace operation: it went from version {then} to {now}."
                )
        pulled.add(saved)
        return saved.within(operands[saved.index].detach())


@dataclass(slots=True)
class _Claim:
    """Dies with a front, as eager's saved tensors die with an output that is dropped."""

    call: _Call
    outputs: Indices

    def __del__(self) -> None:
        self.call.close(self.outputs)


def _anchors(kept: Sequence[Tensor], template: Template) -> list[tuple[Any, Any]]:
    return [(kept[at].untyped_storage(), kept[at].storage_offset()) for at in template.anchored]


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


def _layout(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device


def _blank(layout: tuple[torch.Size, torch.dtype, torch.device]) -> Tensor:
    return torch.empty((), dtype=layout[1], device=layout[2]).expand(layout[0])


_EDGES_ONLY = torch.autograd.graph.saved_tensors_hooks(_layout, _blank)
"""What is saved under it comes back with its history, and has held no memory."""
_AS_IT_IS = nullcontext()


def _go_on(tokens: Sequence[Tensor]) -> list[Tensor]:
    """Gradients for tokens. An absent one would move the rear to another thread."""
    return [token.detach() for token in tokens]


class ReplayedInputs(Function):
    """A rear. It stands for inputs on which the same outputs depend."""

    @staticmethod
    def forward(ctx: Any, link: tuple[_Call, Indices, list[int]], *inputs: Tensor) -> Tensor:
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
        ctx: Any, link: tuple[_Call, Indices, list[Tensor], list[int]], *given: Tensor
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
        call: _Call = ctx.call
        pairs = zip(ctx.indices, cotangents, strict=True)
        given = {index: cotangent for index, cotangent in pairs if cotangent is not None}
        found: Sequence[Tensor | None] = [None] * len(ctx.feeders)
        if given and (ctx.feeders or torch.is_grad_enabled()):
            template = call.pair.template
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

    call: _Call
    kept: tuple[Tensor, ...]
    operands: Sequence[Tensor]
    tokens: Sequence[Tensor]
    inner: list[End]
    """What stands in the template for each input of the autograd node that is no token."""
    outer: list[Tensor]
    """Those inputs. A front does not hold its own."""

    def pull(self, ctx: Any, roots: Sequence[End], cotangents: list[Tensor]) -> Sequence[Any]:
        """Leave the inputs' gradients for the rears, and return those of `inner`."""
        wanted, template = _wanted(self.tokens), self.call.pair.template
        edges = enumerate(ctx.next_functions[len(self.tokens) :])
        asked = [at for at, (node, _) in edges if private_torch.backward_reaches(node)]
        targets = [*[template.sources[p] for p in wanted], *[self.inner[at] for at in asked]]
        self.call.spend(roots, targets)
        seeds = [seed.detach().requires_grad_(seed.requires_grad) for seed in cotangents]
        fetch = partial(self.call.fetch, self.kept, self.operands, set())
        found: list[Any] = (
            list(pull(roots, seeds, targets, fetch, self.call.sizes)) if targets else []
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
        if wanted:
            self.call.this_pass().deposit(wanted, found)
        own = dict(zip(asked, found[len(wanted) :], strict=True))
        return [own.get(at) for at in range(len(self.inner))]

    def _after_a_front(self, front: Any, gradients: list[Tensor]) -> "_Order":
        """Tie first gradients to what they depend on, so that the same hooks run as in eager."""
        pair, below = self.call.pair, routes.edges_below(gradients)
        template, tokens, inner, outer = pair.template, [], list[End](), []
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


_rear, _front = private_torch.bare_apply(ReplayedInputs), private_torch.bare_apply(Replay)
