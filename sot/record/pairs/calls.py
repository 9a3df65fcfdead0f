"""What one forward leaves for its backward passes, and what each pass has brought to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap, takewhile
from typing import Any

import torch
from torch import Tensor

from sot import private_torch
from sot.ir.plan import map_sizes
from sot.ir.sizes import Example, hint
from sot.record import routes
from sot.record.pairs.backwards import BackwardPasses, Indices
from sot.record.rerun import Saved
from sot.record.routes import End
from sot.record.template import Template, pull

_FREED = (
    "An earlier pass has freed the tensors needed to go backward through the graph a second time. "
    "Give that pass retain_graph=True."
)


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


class PairCall:
    """What one forward leaves for its backward passes. On a GPU, holding `kept` is the lease."""

    __slots__ = (
        "anchors",
        "exact",
        "freed",
        "kept",
        "open",
        "pair",
        "passes",
        "sizes",
        "spent",
        "versions",
    )

    def __init__(self, pair: BackwardPasses, kept: tuple[Tensor, ...], sizes: Indices) -> None:
        self.pair, self.kept, self.sizes = pair, kept, sizes
        self.exact: tuple[Template, Indices] | None = None
        self.versions = private_torch.versions(kept, pair.watched)
        self.anchors = _anchors(kept, pair.template)
        self.open = set(pair.template.roots)
        """The outputs that are alive, and whose backward no pass has freed."""
        self.passes: dict[int, _Pass] = {}
        self.spent: set[Saved] = set()
        """What eager would have freed by now."""
        self.freed: list[tuple[int, Sequence[End], Sequence[End] | None]] = []
        """The passes that did not retain the graph, each with its roots and its targets."""

    def higher_order(self) -> tuple[Template, Indices]:
        """The template for gradients of gradients, and the sizes that it still needs."""
        if self.exact is None:
            twin = self.pair.template.exact(self.sizes) if self.sizes else None
            self.exact = (self.pair.template, self.sizes) if twin is None else (twin, ())
        return self.exact

    def spend(self, roots: Sequence[End], targets: Sequence[End] | None) -> None:
        """Note the running pass, and raise if eager would have freed a node on its way.

        A pass without targets also runs the nodes that lead only to leaves made inside the graph.
        """
        task = private_torch.current_backward()
        earlier = [(starts, ends) for other, starts, ends in self.freed if other != task]
        if earlier:
            freed = set().union(*starmap(routes.nodes_between, earlier))
            self._meet_faults(routes.nodes_between(roots, targets), freed)
        if not private_torch.backward_keeps_graph():
            self.freed.append((task, roots, targets))

    def _meet_faults(self, nodes: set[Any], freed: set[Any]) -> None:
        """Raise for a freed node, or for a changed tensor that eager's order would meet before."""
        broken = set(filter(private_torch.has_saved_tensors, nodes & freed))
        if not broken:
            return
        ordered = sorted(nodes, key=private_torch.sequence_number, reverse=True)
        for node in takewhile(lambda node: node not in broken, ordered):
            for saved in private_torch.saved_by(node):
                if isinstance(saved, Saved):
                    self._ensure_intact(self.kept, saved)
        raise RuntimeError(_FREED)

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
        is_intact = len(kept) == len(template.kept) and all(holds() for holds in pair.conditions)
        if is_intact and private_torch.versions(kept, pair.watched) == self.versions:
            backward = pair.backward(given, wanted)
            pulled = backward.pulled
            found = self._each(lambda own: backward.gradients(*own, *operands, *self.sizes), seeds)
            pair.learn(backward)
        else:
            pulled = set()
            fetch = partial(self.fetch, kept, operands, pulled)
            found = self._each(lambda own: pull(roots, own, targets, fetch, self.sizes), seeds)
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

    def _each(
        self, gradients: Callable[[Any], Sequence[Any]], seeds: list[Tensor]
    ) -> Sequence[Any]:
        """The rules for batched cotangents would get a general template's symbols."""
        return private_torch.per_example(gradients, seeds) if self.sizes else gradients(seeds)

    def close(self, outputs: Indices) -> None:
        self.open.difference_update(outputs)
        if not self.open and not any(state.cotangents for state in self.passes.copy().values()):
            self.kept, self.anchors = (), []

    def fetch(
        self, kept: tuple[Tensor, ...], operands: Sequence[Tensor], pulled: set[Saved], saved: Saved
    ) -> Tensor:
        """Unpack with eager's checks."""
        self._ensure_intact(kept, saved)
        pulled.add(saved)
        return saved.within(operands[saved.index].detach())

    def _ensure_intact(self, kept: tuple[Tensor, ...], saved: Saved) -> None:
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


@dataclass(slots=True)
class FrontClaim:
    """Dies with a front, as eager's saved tensors die with an output that is dropped."""

    call: PairCall
    outputs: Indices

    def __del__(self) -> None:
        self.call.close(self.outputs)


def _anchors(kept: Sequence[Tensor], template: Template) -> list[tuple[Any, Any]]:
    return [(kept[at].untyped_storage(), kept[at].storage_offset()) for at in template.anchored]
