"""Which inputs a device graph reads in place, and which each call copies to a fixed address."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from sot.drivers import overlaps
from sot.drivers.pools import is_in_a_pool
from sot.ir.plan import Buffer, Plan, View
from sot.ir.sizes import hint
from sot.ops import capturable
from sot.ops.kernels import facts_of
from sot.refusals import Refusal, Refused, Unreplayable

Tensors = Sequence[torch.Tensor]
Addresses = tuple[int, ...]

BYTES_PER_LAUNCH = 1 << 20
"""Copying this much takes about as long as a launch."""
ALIGNMENT = _MOST_ALIGNMENTS = 16
_FREED_BEFORE_COPYING = 2
_MOST_ADDRESSES = 256
_MOST_ADDRESSES_OF_DATA = 4
"""A small tensor that is no parameter and has come at more addresses is data, not a weight."""


class InputPart(NamedTuple):
    """What a plan writes of the input tensor at this position."""

    position: int
    view: View | None
    """Its offset counts from the tensor's. None stands for all of it."""

    def of(self, tensors: Tensors | Mapping[int, torch.Tensor]) -> torch.Tensor:
        whole = tensors[self.position]
        if (view := self.view) is None:
            return whole
        size, stride, offset = view.layout
        return whole.as_strided(size, stride, whole.storage_offset() + offset)


class Extent(NamedTuple):
    """The memory of an input buffer."""

    position: int
    """That of its first tensor."""
    lead: int
    """The bytes before that one's start."""
    nbytes: int
    buffer: int
    is_written: bool


class Bindings:
    """`static` tells, for each input tensor, whether its address is likely to stay.

    Another thread or stream may be writing the rest of an input, so only what the plan writes is
    copied back. Where indices decide that, the input must be bound. So is a large one of which
    only a part is written, such as a cache.
    """

    def __init__(self, plan: Plan, static: Sequence[bool]) -> None:
        self._plan, self._written = plan, plan.written()
        self._members = read_inputs(plan)
        self.extents: list[Extent] = []
        for index, (first, *_) in self._members.items():
            if nbytes := hint((found := plan.buffers[index]).nbytes):
                lead = hint(found.root.offset) * found.dtype.itemsize
                self.extents.append(Extent(first, lead, nbytes, index, index in self._written))
        self.freed: Counter[int] = Counter()
        """By input position: how often memory that a graph was bound to has been freed."""
        self._alignments: set[Addresses] = set()
        kernels = [kernel for kernel in plan.kernels if not facts_of(kernel.op).is_pointwise]
        read = {view.buffer for kernel in kernels for view in kernel.operands()}
        dtypes = {buffer: plan.buffers[buffer].dtype for buffer in read}
        self._exacting = {b for b, t in dtypes.items() if t.is_floating_point or t.is_complex}
        self._scatters = [k for k in plan.kernels if capturable.writes_chosen_elements(k.op)]
        scattered = {view.buffer for kernel in self._scatters for view in kernel.writes}
        stay = {b for b, at in self._members.items() if all(static[i] for i in at)}
        for position, _, nbytes, buffer, is_written in self.extents:
            is_large = is_written and nbytes > BYTES_PER_LAUNCH and buffer not in stay
            if is_large and _parts(plan, position, plan.input_view(position))[0].view:
                stay.add(buffer)
        self._bind([buffer for buffer in self._members if buffer in stay or buffer in scattered])

    @property
    def copied_bytes(self) -> int:
        return sum(extent.nbytes for extent in self.extents if extent.position in self.copied)

    def rebind(self, added: Collection[int] = (), removed: Collection[int] = ()) -> None:
        """Both hold the positions of buffers' first tensors."""
        positions = [at for at in (*self.bound, *added) if at not in removed]
        self._bind([self._plan.input_view(at).buffer for at in positions])

    def _bind(self, bound: list[int]) -> None:
        plan, copied = self._plan, sorted(self._members.keys() - bound)
        views = {at: plan.input_view(at) for buffer in copied for at in self._members[buffer]}
        if any(len(self._members[buffer]) > 1 for buffer in self._written.intersection(copied)):
            raise Refused(*overlaps.REFUSAL)
        if nodes := [k.node for k in self._scatters if any(v.buffer in copied for v in k.writes)]:
            refusal = Refusal("moving-input", "it writes chosen elements of an input that moves")
            raise Unreplayable(dict.fromkeys(nodes, refusal))
        if any(view.overlaps_itself(but_for_broadcasts=True) for view in views.values()):
            raise Refused("overlapping-input", "an input's elements overlap in memory")
        self.bound = [self._members[buffer][0] for buffer in bound]
        """The position of the first tensor on each buffer that is read in place."""
        self.copied = views
        self.copied_buffers = copied
        written = [(at, view) for at, view in views.items() if view.buffer in self._written]
        self.copied_back = [part for at, view in written for part in _parts(plan, at, view)]
        self.exacting = [
            e for e in self.extents if e.position in views and e.buffer in self._exacting
        ]
        """The copied buffers whose alignment can steer a kernel's rounding. A copy keeps it."""

    def _skews(self, tensors: Tensors) -> list[int]:
        return [(tensors[e.position].data_ptr() - e.lead) % ALIGNMENT for e in self.exacting]

    def addresses(self, tensors: Tensors) -> Addresses:
        """Those of the bound inputs, and then how far the exacting ones lie off a boundary."""
        return (*[tensors[position].data_ptr() for position in self.bound], *self._skews(tensors))

    def _shifts(self, tensors: Tensors) -> Counter[int]:
        """By buffer, in elements."""
        pairs = zip(self.exacting, self._skews(tensors), strict=True)
        return Counter({e.buffer: skew // tensors[e.position].itemsize for e, skew in pairs})

    def room_for(self, tensors: Tensors) -> list[Buffer]:
        """What the copies of this call's inputs need."""
        shifts, buffers = self._shifts(tensors), self._plan.buffers
        return [
            replace(buffers[b], length=buffers[b].length + shifts[b]) for b in self.copied_buffers
        ]

    def stand_ins(self, memory: Tensors, tensors: Tensors) -> dict[int, torch.Tensor]:
        """By input position: where to copy it, given that room."""
        flat, shifts = dict(zip(self.copied_buffers, memory, strict=True)), self._shifts(tensors)
        return {
            at: flat[v.buffer].as_strided(*v.layout[:2], v.layout[2] + shifts[v.buffer])
            for at, v in self.copied.items()
        }

    def objection(self, tensors: Tensors) -> Refusal | None:
        """Each alignment takes a graph, and a copy would hide writes from overlapping inputs."""
        if any(skews := tuple(self._skews(tensors))) and skews not in self._alignments:
            is_odd = any(t.data_ptr() % t.itemsize for t in tensors)
            if is_odd or len(self._alignments) >= _MOST_ALIGNMENTS:
                return Refusal("misaligned-input", "inputs lie off 16-byte boundaries in many ways")
            self._alignments.add(skews)
        if self._written and self.copied and self._copy_hides_a_write(tensors):
            return overlaps.REFUSAL
        return None

    def shares_written_memory(self, tensors: Tensors) -> bool:
        written = {at for at, extent in enumerate(self.extents) if extent.is_written}
        return overlaps.hides_a_write([tensors[e.position] for e in self.extents], written)

    def _copy_hides_a_write(self, tensors: Tensors) -> bool:
        spans = sorted(
            [(tensors[at].data_ptr() - lead, n, b) for at, lead, n, b, _ in self.extents]
        )
        reach = 0
        for index, (start, nbytes, buffer) in enumerate(spans):
            for before, length, other in spans[:index] if start < reach else ():
                pair = {buffer, other}
                is_copied = not pair.isdisjoint(self.copied_buffers)
                if start < before + length and is_copied and self._written & pair:
                    return True
            reach = max(reach, start + nbytes)
        return False

    def copy_what_moves(self, seen: Collection[Addresses], tensors: Tensors) -> bool:
        """Stop binding the inputs that keep changing address. Return whether there were any."""
        moving = {at for at in self.bound if self.freed[at] >= _FREED_BEFORE_COPYING}
        if len(seen) > _MOST_ADDRESSES_OF_DATA:
            for at, column in zip(self.bound, zip(*seen, strict=True), strict=False):
                most = _MOST_ADDRESSES_OF_DATA if self._is_data(at, tensors[at]) else len(seen)
                if len(set(column)) > (most if len(seen) < _MOST_ADDRESSES else 1):
                    moving.add(at)
        if moving:
            self.rebind(removed=moving)
        return bool(moving)

    def _is_data(self, position: int, tensor: torch.Tensor) -> bool:
        buffer = self._plan.input_view(position).buffer
        is_small = self._plan.buffers[buffer].nbytes <= BYTES_PER_LAUNCH
        is_weight = isinstance(tensor, torch.nn.Parameter) or len(self._members[buffer]) > 1
        return is_small and not (is_weight or is_in_a_pool(tensor))


def _parts(plan: Plan, position: int, whole: View) -> list[InputPart]:
    views = {v: None for kernel in plan.kernels for v in kernel.writes if v.buffer == whole.buffer}
    if whole in views:
        return [InputPart(position, None)]
    return [InputPart(position, replace(view, offset=view.offset - whole.offset)) for view in views]


def read_inputs(plan: Plan) -> dict[int, list[int]]:
    """The input buffers that kernels use, each with the positions of the tensors on it."""
    used = {view.buffer for kernel in plan.kernels for view in kernel.operands()}
    members: dict[int, list[int]] = {}
    for position, view in enumerate(plan.inputs):
        if view is not None and view.buffer in used:
            members.setdefault(view.buffer, []).append(position)
    return members
