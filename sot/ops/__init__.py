"""Every fact about torch's functions and operators. All of it is data."""

from functools import cache

import torch

from sot.private_torch import Operator


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


@cache
def operator_name(op: Operator) -> str:
    return op.__name__.partition(".")[0]


def operators(text: str) -> frozenset[Operator]:
    """ATen's overloads, such as `add.Tensor`. One without a dot is the default."""
    parts = [name.partition(".") for name in text.split()]
    return frozenset(
        getattr(getattr(torch.ops.aten, op), overload or "default") for op, _, overload in parts
    )
