"""Lower a plan for the native runtime: choose `out=` kernels, and place buffers by liveness."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

from sot import private_torch
from sot.backends.replay.rules import names, operator_name
from sot.ir.plan import Kernel, Plan, View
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


@dataclass(slots=True)
class Step:
    """One boxed call. `csrc/program.h` reads these fields by name."""

    name: str
    overload: str
    arguments: dict[str, Any]
    adopted: list[View | None]
    """Results that the kernel allocates, and that later steps read where they are."""
    allocated: list[int] = field(default_factory=list)
    freed: list[int] = field(default_factory=list)


@dataclass(slots=True)
class Program:
    plan: Plan
    steps: list[Step] = field(default_factory=list)
    placed: dict[int, int] = field(default_factory=dict)
    """The byte offset of each buffer that lies in the arena."""
    arena: int = 0
    written: list[int] = field(default_factory=list)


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


def lower(plan: Plan) -> Program:
    program, arena = Program(plan, written=sorted(plan.written())), _Arena()
    for kernel, dead in zip(plan.kernels, plan.deaths(), strict=True):
        op, arguments, target = _with_target(kernel, _cast_number(kernel, plan))
        step = Step(*private_torch.qualified_name(op), arguments, [])
        if target is None:
            step.adopted = [v if v and v.buffer not in dead else None for v in kernel.results]
        elif target.buffer in plan.bases or plan.buffers[target.buffer].nbytes > LARGEST_IN_ARENA:
            step.allocated.append(target.buffer)
        else:
            program.placed[target.buffer] = arena.take(plan.buffers[target.buffer].nbytes)
        for buffer in dead:
            if buffer in program.placed:
                arena.give_back(program.placed[buffer], plan.buffers[buffer].nbytes)
            else:
                step.freed.append(buffer)
        program.steps.append(step)
    program.arena = arena.nbytes
    return program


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
