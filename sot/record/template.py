"""A template: eager's autograd graph for one key, with a reference for each saved tensor.

It is made by a dry run, in which kernels only allocate. It holds no tensor, so it serves every call
with that key: given a call's saved tensors, torch's own nodes compute any gradient, to any order.
"""

import threading
import weakref
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from sot import private_torch
from sot.ir.dry_run import DryRun
from sot.ir.plan import Output, Plan, View, is_plain, layout_of
from sot.ir.subgraph import Subgraph, arguments_of, call_node, last_uses, substitute
from sot.record import routes
from sot.record.recorder import Recorder, Returned, call_watched, is_unpacking, recording_modes
from sot.record.slots import as_tensor_operand
from sot.record.target import Target
from sot.refusals import Refused
from sot.trees import leaves, map_leaves, tensors_in

_pulling = threading.local()


@dataclass(eq=False)
class Saved:
    """One tensor that an autograd node saved."""

    view: View
    version: int
    dry: Tensor | None
    """The tensor itself, during the dry run."""
    name: int
    """The id of what autograd was given."""
    target: Target
    label: Any
    index: int = -1
    """Which of a call's kept tensors has its memory."""
    shift: int = 0
    """How far its first element lies from that tensor's."""
    is_watched: bool = False
    """Whether it shares that tensor's version counter, and the program can advance it."""
    is_original: bool = False
    """Whether it is that very tensor. Only then does it follow an assignment to `.data`."""

    def within(self, kept: Tensor) -> Tensor:
        if self.is_original:
            return kept.detach()
        core, view = self.target.core(kept), self.view
        window = core.as_strided(view.size, view.stride, core.storage_offset() + self.shift)
        return self.target.wrap(window, self.label)


def _unpack(saved: Saved | Tensor) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    return _pulling.fetch(saved) if saved.dry is None else saved.dry


def pull(
    roots: Sequence[Any],
    cotangents: Sequence[Tensor],
    targets: Sequence[Any],
    fetch: Callable[[Saved], Tensor],
) -> tuple[Tensor | None, ...]:
    """Differentiate in a template. With grad mode on, the gradients extend the template's graph.

    What arrives at a target from `Template.fence` goes no further.
    """
    outer = vars(_pulling).copy()
    _pulling.fetch, _pulling.stops = fetch, [t for t in targets if isinstance(t, GradientEdge)]
    try:
        with torch.autograd.set_multithreading_enabled(False):
            return private_torch.differentiate(roots, cotangents, targets)
    finally:
        _pulling.fetch, _pulling.stops = outer.get("fetch"), outer.get("stops")


def _stop(number: int, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    """A hook on the autograd node with this sequence number."""
    stops = [e.output_nr for e in _pulling.stops if private_torch.sequence_number(e.node) == number]
    return tuple([None if at in stops else gradient for at, gradient in enumerate(gradients)])


class _Rehearsal(DryRun):
    """Follows a tape's script. Views are real, and a kernel's results are uninitialised."""

    def __init__(self, recorder: Recorder, inputs: Sequence[Tensor]) -> None:
        super().__init__(
            recorder.tape.script, {torch.ops.aten.detach.default, *recorder.tape.passed}
        )
        self.saved: weakref.WeakValueDictionary[int, Saved] = weakref.WeakValueDictionary()
        self.count = 0
        self.starts: list[int] = []
        """For each node, the sequence number of the first autograd node that it could make."""
        self._plan, self._target = recorder.plan, recorder.target
        self._factors, self._unread = recorder.slots.factors, recorder.tape.unread
        self._storages: weakref.WeakKeyDictionary[Any, tuple[int, int]]
        self._storages = weakref.WeakKeyDictionary()
        for tensor, view in zip(map(self._target.core, inputs), self._plan.inputs, strict=True):
            assert view is not None
            start = int(tensor.storage_offset()) - view.offset
            self._storages[tensor.untyped_storage()] = view.buffer, start

    def realise(self, view: Any) -> Any:
        if not isinstance(view, View):
            return view
        buffer = self._plan.buffers[view.buffer]
        made = torch.empty_strided(view.size, view.stride, dtype=buffer.dtype, device=buffer.device)
        self._storages[made.untyped_storage()] = view.buffer, 0
        return made

    def pack(self, tensor: Tensor) -> Saved | Tensor:
        core, label = self._target.core(tensor), self._target.label(tensor)
        if self._unread and core.untyped_storage() in self._unread:
            return tensor
        known = self._storages.get(core.untyped_storage()) if is_plain(core) else None
        if known is None or core.dtype != self._plan.buffers[known[0]].dtype:
            raise Refused("gradient", "autograd saves a tensor that no kernel of the graph made")
        view, version = layout_of(core, *known), private_torch.version(tensor)
        saved = Saved(view, version, tensor.detach(), id(tensor), self._target, label)
        self.saved[self.count] = saved
        self.count += 1
        return saved

    def run(self, subgraph: Subgraph, inputs: Sequence[Any]) -> tuple[Any, ...]:
        values, nodes = dict(zip(subgraph.inputs, inputs, strict=True)), subgraph.nodes
        hooks = torch.autograd.graph.saved_tensors_hooks(self.pack, _unpack)
        with recording_modes(), hooks:
            for node, dead in zip(nodes, last_uses(nodes, subgraph.results()), strict=True):
                args, kwargs = arguments_of(node, values)
                self.starts.append(private_torch.next_sequence_number())
                if node in self._factors:
                    with self:
                        args = as_tensor_operand(args)
                if is_unpacking(node, args):
                    values[node] = call_node(node, args, kwargs)
                else:
                    values[node] = call_watched(self._target, self, node, args, kwargs)[0]
                for finished in dead:
                    del values[finished]
        if not self.is_finished:
            raise Refused("gradient", "a dry run called fewer kernels than the recording")
        return substitute(tuple(subgraph.outputs), values)


class Template:
    """`plan` is the recorder's, with the tensors that a call must keep as further outputs."""

    def __init__(self, subgraph: Subgraph, inputs: Sequence[Any], recorder: Recorder) -> None:
        given, target = tensors_in(inputs), recorder.target
        own = _stand_ins(given, target)
        dry_inputs = map_leaves(lambda v: own[id(v)][1] if id(v) in own else v, list(inputs))
        dry = _Rehearsal(recorder, tensors_in(dry_inputs))
        try:
            results = dry.run(subgraph, dry_inputs)
        finally:
            torch.clear_autocast_cache()
        pairs = zip(leaves(recorder.template), leaves(results), strict=True)
        outputs = {mark.index: value for mark, value in pairs if isinstance(mark, Returned)}
        self.roots = {
            index: GradientEdge(tensor.grad_fn, tensor.output_nr)
            for index, tensor in sorted(outputs.items())
            if index in recorder.differentiable
        }
        """By the index of each differentiable output."""
        positions = {id(tensor): at for at, tensor in enumerate(given) if tensor.requires_grad}
        self.sources = {at: own[name][0] for name, at in positions.items()}
        """By the position of each differentiable input: the leaf that stands for it."""
        self.plan = replace(recorder.plan, outputs=[], bases=dict(recorder.plan.bases), lent=set())
        self.kept: list[Output] = []
        self.anchored: list[int] = []
        """The kept tensors that the program may hold, and whose present memory a backward reads."""
        self._fenced: set[int] = set()
        self._nodes, self._starts = subgraph.nodes, dry.starts
        self.saved = list(dry.saved.values())
        self.is_spent = bool(dry.count and not self.saved)
        """Whether a backward pass in the graph has freed all that was saved."""
        self._place_saved(recorder.plan, tensors_in(dry_inputs), outputs, target)
        self._watched_views = {saved.view for saved in self.saved if saved.is_watched}
        self.plan.outputs = [*recorder.plan.outputs, *self.kept]
        for leaf in map(target.core, self.sources.values()):
            leaf.data = leaf.new_empty_strided(leaf.shape, (0,) * leaf.ndim)

    def _place_saved(
        self, plan: Plan, inputs: list[Tensor], outputs: dict[int, Tensor], target: Target
    ) -> None:
        # Each stand-in has its own version counter, which misses a write through an alias.
        names = Counter({id(t): plan.input_view(at).buffer for at, t in enumerate(inputs)}.values())
        aliased = {buffer for buffer in plan.written() if names[buffer] > 1}
        if any(
            saved.view.buffer in aliased or private_torch.version(_unpack(saved)) != saved.version
            for saved in self.saved
        ):
            raise Refused("gradient", "the graph changes a tensor that its backward pass needs")
        visible: dict[int, list[tuple[Output, Tensor]]] = {}
        for position, tensor in enumerate(inputs):
            holder = Output(plan.input_view(position), False, position, target.label(tensor))
            visible.setdefault(holder.view.buffer, []).append((holder, tensor))
        for index, tensor in outputs.items():
            output = plan.outputs[index]
            if (buffer := output.view.buffer) in plan.bases:
                base = Output(plan.bases[buffer], False, None)
                visible[buffer] = [(base if output.label is None else output, tensor)]
        indices: dict[tuple[Output, bool], int] = {}
        for saved in self.saved:
            buffer = saved.view.buffer
            if buffer in visible:
                sharing = [o for o, t in visible[buffer] if _share_version(t, _unpack(saved))]
                same = [
                    o for o, t in visible[buffer] if (id(t), o.view) == (saved.name, saved.view)
                ]
                holder = [*same, *sharing, visible[buffer][0][0]][0]
                saved.is_watched, saved.is_original = bool(sharing), bool(same)
            else:
                holder = Output(plan.buffers[buffer].root, False, None)
                self.plan.bases[buffer] = holder.view
                self.plan.lent.add(buffer)
            saved.index = indices.setdefault((holder, saved.is_original), len(indices))
            saved.shift, saved.dry = saved.view.offset - holder.view.offset, None
        self.kept = [holder for holder, _ in indices]
        self.anchored = [
            index
            for (holder, is_original), index in indices.items()
            if holder.view.buffer in visible and not is_original and holder.label is None
        ]

    def is_saved(self, output: int) -> bool:
        return self.plan.outputs[output].view in self._watched_views

    def fence(self, output: int) -> GradientEdge:
        """Return an output's edge as a target that `pull` stops at."""
        edge = self.roots[output]
        if output not in self._fenced:
            edge.node.register_prehook(partial(_stop, private_torch.sequence_number(edge.node)))
            self._fenced.add(output)
        return edge

    def nodes_like(self, sequence_number: int) -> list[int]:
        """The positions of the node behind this autograd node, and of its twins in other layers."""
        one = self._nodes[bisect_right(self._starts, sequence_number) - 1]
        place = one.meta.get("place")
        calls = [(node.target, node.meta.get("place")) for node in self._nodes]
        return [at for at, call in enumerate(calls) if call == (one.target, place)]

    def reach(self) -> dict[int, int]:
        """For each differentiable output, a bit for each input position that it depends on."""
        positions = {id(leaf): at for at, leaf in self.sources.items()}
        bits: dict[Any, int] = {None: 0}
        for node, children in routes.walk(list(self.roots.values())):
            leaf = getattr(node, "variable", None)
            bits[node] = 1 << positions[id(leaf)] if id(leaf) in positions else 0
            for child, _ in children:
                bits[node] |= bits[child]
        return {index: bits[edge.node] for index, edge in self.roots.items()}

    def feeders(self, outputs: Sequence[int], of: Collection[int]) -> list[int]:
        """Those of `outputs` that these other outputs depend on."""
        edges = routes.edges_below([self.roots[index] for index in of])
        return [index for index in outputs if routes.edge_of(self.roots[index]) in edges]


def _stand_ins(tensors: list[Tensor], target: Target) -> dict[int, tuple[Tensor, Tensor]]:
    """By id: a leaf on the same memory with its own version counter, and what the graph gets."""
    found = {}
    for tensor in tensors:
        leaf = given = (
            tensor
            if tensor.is_inference()
            else target.wrap(target.core(tensor).data, target.label(tensor))
        )
        if tensor.requires_grad:
            leaf.requires_grad_()
            # Autocast caches the casts of leaves alone.
            if private_torch.base_of(tensor) is not tensor or not tensor.is_leaf:
                with torch.enable_grad():
                    given = torch.ops.aten.alias(leaf)
        found[id(tensor)] = leaf, given
    return found


def _share_version(tensor: Tensor, other: Tensor) -> bool:
    before = private_torch.version(other)
    torch.autograd.graph.increment_version(tensor)
    return private_torch.version(other) != before
