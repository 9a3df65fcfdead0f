"""Plans that are captured only for the memory that they take from a pool, and never replayed.

A capture is the one way to allocate from a pool that other threads cannot notice.
"""

from collections.abc import Sequence
from typing import Any

import torch

from sot.ir.plan import Buffer, Kernel, Plan, View
from sot.private_torch import Operator

_aten = torch.ops.aten


def _add(plan: Plan, op: Operator, arguments: dict[str, Any], like: Buffer) -> View:
    root = View(len(plan.buffers), like.root.size, like.root.stride, 0)
    plan.buffers.append(Buffer(like.dtype, like.device, like.length, root))
    plan.kernels.append(Kernel(op, arguments, [root], [], 0))
    return root


def allocation(buffers: Sequence[Buffer]) -> Plan:
    """Its results are flat tensors as long as these buffers."""
    plan = Plan()
    for buffer in buffers:
        flat = Buffer(
            buffer.dtype, buffer.device, buffer.length, View(0, (buffer.length,), (1,), 0)
        )
        options = {"size": [buffer.length], "dtype": buffer.dtype, "device": buffer.device}
        root = _add(plan, _aten.empty.memory_format, options, flat)
        plan.bases[root.buffer] = root
    return plan


def workspaces(device: torch.device) -> Plan:
    """A product with and without a bias, which make cuBLAS and cuBLASLt take their workspaces."""
    square, row = View(0, (2, 2), (2, 1), 0), View(0, (2,), (1,), 0)
    plan = allocation([like := Buffer(torch.float32, device, 4, square)])
    _add(plan, _aten.mm.default, {"self": square, "mat2": square}, like)
    _add(plan, _aten.addmm.default, {"self": row, "mat1": square, "mat2": square}, like)
    return plan
