"""Lower a plan for the native runtime: choose `out=` kernels, and place buffers by liveness."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

from sot import private_torch
from sot.codegen.work import Boxed, Launch, Move, Product, Work, touched
from sot.ir.plan import Buffer, Kernel, Plan, View
from sot.ops import names, operator_name
from sot.private_torch import Operator

_aten = torch.ops.aten
_ALIGNMENT = 64
LARGEST_IN_ARENA = 64 << 10
"""Larger buffers are allocated one by one, as in eager, where the cost no longer matters."""

# Besides pointwise operators, these fill `out` without resizing it on the way.
_FILL_OUT = names("""
    mm bmm addmm baddbmm mv addmv cat _softmax _log_softmax sum mean amax amin argmax argmin
    gather index_select gelu cumsum linalg_vector_norm tril triu
""")
_COPIES = (_aten.clone.default, _aten._to_copy.default)
_ARITHMETIC = names("add sub mul div add_ sub_ mul_ div_")


# `csrc/program.h` reads the fields of these classes by name.


@dataclass(slots=True)
class Step:
    call: Boxed | Launch | Product | Move
    allocated: list[int] = field(default_factory=list)
    freed: list[int] = field(default_factory=list)


@dataclass(slots=True)
class Program:
    plan: Plan
    buffers: list[Buffer]
    constants: dict[int, torch.Tensor]
    """The memory of the buffers that stand for constants."""
    written: list[int]
    steps: list[Step] = field(default_factory=list)
    placed: dict[int, int] = field(default_factory=dict)
    """The byte offset of each buffer that lies in the arena."""
    arena: int = 0


class _Arena:
    """Hands out offsets. The latest freed block of a size goes first, being still in cache."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._free: dict[int, list[int]] = {}

    def take(self, nbytes: int) -> int:
        size = self._size_class(nbytes)
        if free := self._free.get(size):
            return free.pop()
        self.nbytes += size
        return self.nbytes - size

    def give_back(self, offset: int, nbytes: int) -> None:
        self._free.setdefault(self._size_class(nbytes), []).append(offset)

    @staticmethod
    def _size_class(nbytes: int) -> int:
        return max(_ALIGNMENT, 1 << (nbytes - 1).bit_length())


def lower(
    plan: Plan,
    work: Sequence[Work] | None = None,
    buffers: list[Buffer] | None = None,
    constants: dict[int, torch.Tensor] | None = None,
) -> Program:
    """Lower the plan's kernels, or the work that fusion has made of them."""
    program = Program(plan, buffers or plan.buffers, constants or {}, sorted(plan.written()))
    work = plan.kernels if work is None else work
    uses = list(map(touched, work))
    last = {buffer: index for index, used in enumerate(uses) for buffer in used}
    present = {*program.constants, *(view.buffer for view in plan.inputs if view)}
    kept, arena = present | plan.bases.keys(), _Arena()
    for index, (item, used) in enumerate(zip(work, uses, strict=True)):
        dead = [buffer for buffer in used if last[buffer] == index and buffer not in kept]
        step, fresh = _step(item, plan, dead), [buffer for buffer in used if buffer not in present]
        present.update(fresh)
        if isinstance(item, Kernel) and isinstance(step.call, Boxed) and step.call.adopted:
            fresh = [b for b in fresh if not any(v and v.buffer == b for v in item.results)]
        for buffer in fresh:
            if buffer in kept or program.buffers[buffer].nbytes > LARGEST_IN_ARENA:
                step.allocated.append(buffer)
            else:
                program.placed[buffer] = arena.take(program.buffers[buffer].nbytes)
        for buffer in dead:
            if buffer in program.placed:
                arena.give_back(program.placed[buffer], program.buffers[buffer].nbytes)
            else:
                step.freed.append(buffer)
        program.steps.append(step)
    if empty := plan.bases.keys() - present:  # fusion has no loop for a result without elements
        program.steps[0].allocated += empty
    program.arena = arena.nbytes
    return program


def as_recorded(plan: Plan) -> Program:
    """Lower a plan so that each kernel allocates its own results, on whichever device."""
    program = Program(plan, plan.buffers, {}, sorted(plan.written()))
    for kernel, dead in zip(plan.kernels, plan.deaths(), strict=True):
        name, adopted = private_torch.qualified_name(kernel.op), _living(kernel, dead)
        call = Boxed(*name, kernel.arguments, adopted, kernel.grad_mode)
        program.steps.append(Step(call, freed=dead))
    return program


def _step(item: Work, plan: Plan, dead: list[int]) -> Step:
    if not isinstance(item, Kernel):
        return Step(item)
    op, arguments, target = _with_target(item, _cast_number(item, plan))
    adopted = [] if target else _living(item, dead)
    return Step(Boxed(*private_torch.qualified_name(op), arguments, adopted, item.grad_mode))


def _living(kernel: Kernel, dead: list[int]) -> list[View | None]:
    return [view if view and view.buffer not in dead else None for view in kernel.results]


def _with_target(
    kernel: Kernel, arguments: dict[str, Any]
) -> tuple[Operator, dict[str, Any], View | None]:
    """Rewrite a kernel to fill a given buffer, if it can."""
    target = kernel.results[0] if len(kernel.results) == 1 else None
    if target is not None and 0 not in target.size:
        if kernel.op in _COPIES:
            return _aten.copy_.default, {"self": target, "src": arguments["self"]}, target
        if out := _out_variant(kernel.op):
            return out, arguments | {"out": target}, target
    return kernel.op, arguments, None


@cache
def _out_variant(op: Operator) -> Operator | None:
    if torch.Tag.pointwise not in op.tags and operator_name(op) not in _FILL_OUT:
        return None
    wanted = [*private_torch.arguments(op), private_torch.Argument("out", "Tensor", True, True)]
    packet: Callable[..., Any] = op.overloadpacket
    for overload in op.overloadpacket.overloads():
        other = getattr(packet, overload)
        # A generated variant only calls the allocating kernel and copies.
        if private_torch.arguments(other) == wanted and torch.Tag.generated not in other.tags:
            return other
    return None


def _cast_number(kernel: Kernel, plan: Plan) -> dict[str, Any]:
    """Convert a constant operand once, as the kernel would on every call."""
    arguments = kernel.arguments
    first, number = arguments.get("self"), arguments.get("other")
    if operator_name(kernel.op) not in _ARITHMETIC or type(number) not in (int, float):
        return arguments
    if not isinstance(first, View) or private_torch.arguments(kernel.op)[1].type != "Tensor":
        return arguments
    dtype = plan.buffers[first.buffer].dtype
    # Half-precision kernels read the number before it is rounded.
    if dtype not in (torch.float32, torch.float64) or not abs(number or 0) < 2**53:
        return arguments
    return arguments | {"other": torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype)}
