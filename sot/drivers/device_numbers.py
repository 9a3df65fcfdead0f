"""A device graph freezes Python numbers, so a changing one is read from a device tensor."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from sot.ir.plan import Buffer, Kernel, Plan, Slot, View
from sot.ops import operator_name
from sot.ops.calls import WIDE_FLOATS

_aten = torch.ops.aten
# By operator: the arguments that may change, each with the other tensors that the operator takes.
_CHANGING: dict[str, dict[str, tuple[str, ...]]] = {
    "add.Tensor": {"other": (), "alpha": ("other",)},
    "sub.Tensor": {"other": (), "alpha": ("other",)},
    "mul.Tensor": {"other": ()},
    "div.Tensor": {"other": ()},
    "lerp.Scalar": {"weight": ("end",)},
    "addcmul.default": {"value": ("tensor1", "tensor2")},
    "addcdiv.default": {"value": ("tensor1", "tensor2")},
}


def can_vary(kernel: Kernel, argument: str, plan: Plan) -> bool:
    others = _CHANGING.get(kernel.op.__name__.replace("_.", "."), {}).get(argument)
    if others is None or any(isinstance(value, Slot) for value in kernel.arguments.values()):
        return False
    views = [kernel.arguments.get(name) for name in ("self", *others)]
    tensors = [view for view in views if isinstance(view, View)]
    dtypes = {plan.buffers[view.buffer].dtype for view in tensors}
    if len(tensors) < len(views) or len(dtypes) > 1 or not dtypes.issubset(WIDE_FLOATS):
        return False
    # A temporary stands for two of three operands, and must not steer the result's strides.
    return len(others) < 2 or bool(kernel.writes) or len({(v.size, v.stride) for v in tensors}) == 1


class DeviceNumbers:
    """`plan` takes `tensors` where the original took numbers."""

    def __init__(self, plan: Plan) -> None:
        self.plan = replace(plan, buffers=list(plan.buffers), kernels=[])
        self._places: dict[tuple[int, torch.dtype], int] = {}
        for kernel in plan.kernels:
            self.plan.kernels += self._rewritten(kernel)
        self._vectors: list[tuple[torch.Tensor, list[int]]] = []
        found: dict[tuple[int, torch.dtype], torch.Tensor] = {}
        for dtype in WIDE_FLOATS:
            if slots := [slot for slot, kind in self._places if kind is dtype]:
                # A tensor made in inference mode could not be written outside it.
                with torch.inference_mode(False):
                    vector = torch.empty(len(slots), dtype=dtype, device=self._device)
                    found |= {(slot, dtype): vector[at] for at, slot in enumerate(slots)}
                self._vectors.append((vector, slots))
        self.tensors = [found[place] for place in self._places]

    def fit(self, numbers: Sequence[Any]) -> bool:
        """Eager rounds some numbers that are out of range, and rejects others."""
        for vector, slots in self._vectors:
            largest = torch.finfo(vector.dtype).max
            for slot in slots:
                size = abs(numbers[slot])
                if size >= 2**53 if type(size) is int else largest < size < math.inf:
                    return False
        return True

    def write(self, numbers: Sequence[Any]) -> None:
        for vector, slots in self._vectors:
            if len(slots) == 1:
                vector.fill_(numbers[slots[0]])
            else:
                values = torch.tensor([numbers[s] for s in slots], dtype=vector.dtype, device="cpu")
                vector.copy_(values, non_blocking=True)

    def _rewritten(self, kernel: Kernel) -> list[Kernel]:
        name = next((k for k, value in kernel.arguments.items() if isinstance(value, Slot)), None)
        if name is None:
            return [kernel]
        given, stem = kernel.arguments, operator_name(kernel.op)
        like = self.plan.buffers[given["self"].buffer]
        self._device = like.device
        number = Slot(self._places.setdefault((given[name].slot, like.dtype), len(self._places)))
        if name in ("other", "weight"):
            op = getattr(_aten, stem).Tensor
            return [replace(kernel, op=op, arguments=given | {name: number})]
        before, factor = [], given.get("other")
        if name == "value":
            operands = {"self": given["tensor1"], "other": given["tensor2"]}
            size = tuple(torch.broadcast_shapes(*[view.size for view in operands.values()]))
            # Only ever passed whole, so its strides do not matter.
            factor = View(len(self.plan.buffers), size, (0,) * len(size), 0)
            self.plan.buffers.append(Buffer(like.dtype, like.device, math.prod(size), factor))
            op = _aten.div.Tensor if stem.startswith("addcdiv") else _aten.mul.Tensor
            before.append(Kernel(op, operands, [factor], [], kernel.node))
        arguments = {"self": given["self"], "tensor1": factor, "tensor2": number}
        arguments |= {"value": -1} if stem.startswith("sub") else {}
        op = (_aten.addcmul_ if kernel.writes else _aten.addcmul).default
        return [*before, replace(kernel, op=op, arguments=arguments)]
