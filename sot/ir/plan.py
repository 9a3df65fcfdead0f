"""A plan: the ATen kernels that one run of a subgraph called, against numbered buffers.

Dtypes and casts are fixed, and so are sizes, unless the plan is general. No view operator is a
kernel, since each operand states its own layout. Every driver replays a plan, so a pass over plans
serves them all.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from operator import mul
from typing import Any

import torch

from sot import private_torch
from sot.ir.expressions import Expr
from sot.ir.sizes import Example, Size, hint, is_empty, may_overlap
from sot.ops import operator_name
from sot.ops.calls import operations_in
from sot.private_torch import Operator
from sot.report import Place
from sot.trees import leaves


@dataclass(frozen=True, slots=True)
class View:
    """A strided window on a buffer, in elements."""

    buffer: int
    size: tuple[Size, ...]
    stride: tuple[Size, ...]
    offset: Size

    @property
    def layout(self) -> tuple[Any, Any, Any]:
        """The arguments of `as_strided`, for a view that is fixed."""
        return self.size, self.stride, self.offset

    @property
    def is_fixed(self) -> bool:
        return Expr not in map(type, (*self.size, *self.stride, self.offset))

    @property
    def end(self) -> Size:
        """One past the last element."""
        if is_empty(self.size):
            return self.offset
        return self.offset + 1 + sum(map(mul, self.size, self.stride)) - sum(self.stride)

    def overlaps_itself(self, but_for_broadcasts: bool = False) -> bool:
        dims = zip(self.size, self.stride, strict=True)
        return may_overlap((n, step) for n, step in dims if not (but_for_broadcasts and step == 0))


@dataclass(frozen=True, slots=True)
class Slot:
    """A Python number that each replay is given anew."""

    slot: int


@dataclass(slots=True)
class Buffer:
    """One storage. It is an input's, or a kernel creates it."""

    dtype: torch.dtype
    device: torch.device
    length: Size
    root: View
    """The layout of the first input on it, or of the kernel's result."""
    input: int | None = None
    """The position of that input among the input tensors."""

    @property
    def nbytes(self) -> Size:
        return self.length * self.dtype.itemsize


@dataclass(slots=True)
class Kernel:
    """One ATen call. Tensor operands are views, except for constants that the plan owns."""

    op: Operator
    arguments: dict[str, Any]
    """By the schema's names. Those left at their defaults are absent."""
    results: list[View | None]
    """The returned tensors, flattened. None stands for one that is no new buffer."""
    writes: list[View]
    node: int
    """The position, in the recorded subgraph, of the node that called it."""
    grad_mode: bool = False
    """Whether it needs grad mode on, to return what its backward reads."""

    def operands(self) -> list[View]:
        found = []
        for value in self.arguments.values():
            if type(value) is View:
                found.append(value)
            elif isinstance(value, list | tuple):
                found += [leaf for leaf in leaves(value) if type(leaf) is View]
        return found


@dataclass(frozen=True, slots=True)
class Output:
    view: View
    is_view: bool
    """Whether it is a view of its base in autograd's eyes, or the base itself."""
    input: int | None
    """The input tensor that is its base. Otherwise `Plan.bases` has the base."""
    label: Any = field(default=None, compare=False)
    """For a tensor that only wraps the one with this view: what it takes to wrap it again."""


@dataclass(slots=True)
class Tally:
    """What has been spent on the plans of one graph, under any keys."""

    replays: int = 0
    compilations: int = 0
    wins: int = 0
    """The races that fused kernels have won on a GPU."""
    findings: dict[tuple[int, str], Any] = field(default_factory=dict)
    """By a GPU's index and a fused kernel's code: the first check that it had a part in."""


@dataclass(slots=True)
class Plan:
    buffers: list[Buffer] = field(default_factory=list)
    inputs: list[View | None] = field(default_factory=list)
    """One for each input tensor. None marks one that has no strided storage."""
    kernels: list[Kernel] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    bases: dict[int, View] = field(default_factory=dict)
    """The new buffers that the caller receives, each with the layout of its base tensor."""
    barriers: set[int] = field(default_factory=set)
    """The nodes, by position, that may compute again what a checkpoint has chosen not to keep."""
    bumped: list[int] = field(default_factory=list)
    """Input tensors whose version counter a run advances."""
    lent: set[int] = field(default_factory=set)
    """Bases that only a backward pass reads. The caller holds all of them or none."""
    is_reordered: bool = False
    """Whether it relies on a write to one input buffer leaving the others as they are."""
    views: dict[View, Kernel | None] = field(default_factory=dict)
    """If the recording kept them: the call that made each view, or None if none did."""
    places: list[Place | None] = field(default_factory=list)
    """For each node of the recorded subgraph."""
    tally: Tally = field(default_factory=Tally)
    variables: int = 0
    """How many its sizes are expressions in. With any, the plan is general."""
    affordable_bytes: int | None = None
    """If its replay must pay: how much of its inputs a call may copy."""
    has_won: bool = False
    """Whether its fused kernels have won on a GPU. A general plan's exact ones inherit that."""

    @property
    def place(self) -> Place | None:
        return self.places[self.kernels[0].node] if self.kernels and self.places else None

    @property
    def launches(self) -> int:
        """An estimate of the device kernels behind its calls."""
        return sum(operations_in(operator_name(kernel.op)) for kernel in self.kernels)

    def input_view(self, position: int) -> View:
        view = self.inputs[position]
        assert view is not None
        return view

    def input_positions(self) -> dict[View | None, int]:
        """The first input tensor that has each view."""
        return {view: at for at, view in reversed([*enumerate(self.inputs)])}

    def written(self) -> set[int]:
        """The input buffers that kernels write to."""
        views = [view for kernel in self.kernels for view in kernel.writes]
        return {view.buffer for view in views if self.buffers[view.buffer].input is not None}

    def bumped_by(self, buffers: Container[int]) -> list[int]:
        """The input tensors whose version counter a write to these buffers advances."""
        return [at for at in self.bumped if self.input_view(at).buffer in buffers]

    def deaths(self) -> list[list[int]]:
        """For each kernel, the temporary buffers that nothing needs after it."""
        last: dict[int, int] = {}
        for index, kernel in enumerate(self.kernels):
            for view in (*kernel.operands(), *filter(None, kernel.results)):
                last[view.buffer] = index
        dead: list[list[int]] = [[] for _ in self.kernels]
        for buffer, index in last.items():
            if self.buffers[buffer].input is None and buffer not in self.bases:
                dead[index].append(buffer)
        return dead


def map_sizes(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to the expressions in a plan, in any of its parts, or in a list of them."""
    views: dict[View, View] = {}

    def change(part: Any) -> Any:
        kind = type(part)
        if kind is View:
            if (found := views.get(part)) is None:
                size, stride = tuple(map(change, part.size)), tuple(map(change, part.stride))
                found = views[part] = View(part.buffer, size, stride, change(part.offset))
            return found
        if kind in (list, tuple):
            return kind(map(change, part))
        if kind is dict:
            return {name: change(item) for name, item in part.items()}
        if kind in _SIZED_FIELDS:
            changed = {name: change(getattr(part, name)) for name in _SIZED_FIELDS[kind]}
            return replace(part, **changed)
        return function(part) if kind is Expr else part

    return change(value)


_SIZED_FIELDS: dict[type, tuple[str, ...]] = {
    Buffer: ("length", "root"),
    Kernel: ("arguments", "results", "writes"),
    Output: ("view",),
    Plan: ("buffers", "inputs", "kernels", "outputs", "bases"),
}


def exact(plan: Plan, values: Sequence[int]) -> Plan:
    """A general plan at these values of its variables."""
    with Example(values[: plan.variables]):
        return replace(map_sizes(hint, plan), variables=0)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether storage, sizes and strides say everything about a tensor's values."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not private_torch.is_wrapper(tensor)
    )


def layout_of(tensor: torch.Tensor, buffer: int, start: int = 0) -> View:
    return View(buffer, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()) - start)
