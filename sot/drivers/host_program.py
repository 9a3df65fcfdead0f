"""Lower a plan for the native runtime: choose `out=` kernels, and find each buffer's lifetime."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

from sot import private_torch
from sot.codegen.work import Boxed, Launch, Move, Product, Work, touched
from sot.ir.formulas import Formulas
from sot.ir.plan import Buffer, Kernel, Plan, View
from sot.ir.sizes import known, product
from sot.ops import names, operator_name
from sot.ops.kernels import FILL_OUT, facts_of
from sot.private_torch import Operator

_aten = torch.ops.aten

_COPIES = (_aten.clone.default, _aten._to_copy.default)
_ARITHMETIC = names("add sub mul div add_ sub_ mul_ div_")


# `csrc/program.h` reads the fields of these classes by name.


@dataclass(slots=True)
class ProgramStep:
    direct: Launch | Product | Move | None
    boxed: Boxed | None
    """It runs if there is no direct call, or if that declines."""
    born: list[int]
    """The buffers that need memory before the call."""
    dead: list[int]
    """Those that nothing needs after it."""


@dataclass(slots=True)
class NativeProgram:
    plan: Plan
    buffers: list[Buffer]
    constants: dict[int, torch.Tensor]
    """The memory of the buffers that stand for constants."""
    written: list[int]
    steps: list[ProgramStep] = field(default_factory=list)
    first_effect: int = 0
    """The first step that writes an input or draws a random number."""
    formulas: Formulas = field(default_factory=Formulas)
    """It starts with the conditions that this program adds to the plan's."""


def lower(
    plan: Plan,
    work: Sequence[Work] | None = None,
    buffers: list[Buffer] | None = None,
    constants: dict[int, torch.Tensor] | None = None,
) -> NativeProgram:
    """Lower the plan's kernels, or the work that fusion has made of them."""
    program = NativeProgram(plan, buffers or plan.buffers, constants or {}, sorted(plan.written()))
    work = plan.kernels if work is None else work
    uses = list(map(touched, work))
    for index, item in enumerate(work):
        if isinstance(item, Product) and item.lead is not None:
            uses[index] |= uses[index + 1]
    last = {buffer: index for index, used in enumerate(uses) for buffer in used}
    present = {*program.constants, *(view.buffer for view in plan.inputs if view)}
    kept = present | plan.bases.keys()
    for index, (item, used) in enumerate(zip(work, uses, strict=True)):
        dead = [buffer for buffer in used if last[buffer] == index and buffer not in kept]
        direct, boxed = None if isinstance(item, Kernel) else item, None
        if isinstance(item, Kernel) and (boxed := _boxed(item, plan, dead)).adopted:
            present.update(view.buffer for view in item.results if view)
        elif isinstance(item, Product) and item.kernel is not None:
            boxed = _boxed(item.kernel, plan, dead)
        elif isinstance(item, Move):
            boxed = _as_it_is(item.kernel, [])
        born = [buffer for buffer in used if buffer not in present]
        present.update(born)
        program.steps.append(ProgramStep(direct, boxed, born, dead))
    if empty := plan.bases.keys() - present:  # fusion has no loop for a result without elements
        program.steps[0].born += empty
    program.first_effect = _first_effect(work, plan)
    return program


def as_recorded(plan: Plan) -> NativeProgram:
    """Lower a plan so that each kernel allocates its own results, on whichever device."""
    program = NativeProgram(plan, plan.buffers, {}, sorted(plan.written()))
    for kernel, dead in zip(plan.kernels, plan.deaths(), strict=True):
        boxed = _as_it_is(kernel, _living(kernel, set(dead)))
        program.steps.append(ProgramStep(None, boxed, [], dead))
    program.first_effect = _first_effect(plan.kernels, plan)
    return program


def written_by(item: Work) -> list[int]:
    if isinstance(item, Kernel | Move):
        return [view.buffer for view in (item if isinstance(item, Kernel) else item.kernel).writes]
    return item.written if isinstance(item, Launch) else []


def _first_effect(work: Sequence[Work], plan: Plan) -> int:
    outer = plan.written()
    for step, item in enumerate(work):
        is_random = isinstance(item, Kernel) and facts_of(item.op).is_random
        if is_random or not outer.isdisjoint(written_by(item)):
            return step
    return len(work)


def _as_it_is(kernel: Kernel, adopted: list[View | None]) -> Boxed:
    name = private_torch.qualified_name(kernel.op)
    return Boxed(*name, kernel.arguments, adopted, kernel.grad_mode)


def _boxed(kernel: Kernel, plan: Plan, dead: list[int]) -> Boxed:
    op, arguments, target = _with_target(kernel, _cast_number(kernel, plan))
    adopted = [] if target else _living(kernel, set(dead))
    return Boxed(*private_torch.qualified_name(op), arguments, adopted, kernel.grad_mode)


def _living(kernel: Kernel, dead: set[int]) -> list[View | None]:
    return [view if view and view.buffer not in dead else None for view in kernel.results]


def _with_target(
    kernel: Kernel, arguments: dict[str, Any]
) -> tuple[Operator, dict[str, Any], View | None]:
    """Rewrite a kernel to fill a given buffer, if it can."""
    target = kernel.results[0] if len(kernel.results) == 1 else None
    if target is not None and not known(product(target.size) == 0):
        if kernel.op in _COPIES:
            return _aten.copy_.default, {"self": target, "src": arguments["self"]}, target
        if out := _out_variant(kernel.op):
            return out, arguments | {"out": target}, target
    return kernel.op, arguments, None


@cache
def _out_variant(op: Operator) -> Operator | None:
    if not facts_of(op).is_pointwise and operator_name(op) not in FILL_OUT:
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
