"""Take a foreach kernel apart, so that each of its changing numbers can have a slot."""

from typing import Any

import torch

from sot.ir.plan import Kernel
from sot.ops import operator_name

# By the foreach operator's stem and overload: the plain overload, and its name for the number.
_PLAIN = {
    **{
        (stem, overload): ("Tensor", "other")
        for stem in ("add", "sub", "mul", "div")
        for overload in ("Scalar", "ScalarList")
    },
    **{(stem, "List"): ("Tensor", "alpha") for stem in ("add", "sub")},
    **{
        (stem, overload): ("default", "value")
        for stem in ("addcmul", "addcdiv")
        for overload in ("Scalar", "ScalarList")
    },
    ("lerp", "Scalar"): ("Scalar", "weight"),
}
_NUMBERS = ("scalar", "scalars", "alpha", "value", "weight")


def expand(kernel: Kernel) -> tuple[list[Kernel], str] | None:
    """Return a kernel for each tensor, and the name of the argument that holds its number."""
    name = operator_name(kernel.op)
    plain = name.removeprefix("_foreach_")
    found = _PLAIN.get((plain.removesuffix("_"), kernel.op.__name__.partition(".")[2]))
    if plain == name or found is None:
        return None
    op, number = getattr(getattr(torch.ops.aten, plain), found[0]), found[1]
    renamed = dict.fromkeys(_NUMBERS, number) | ({"tensors1": "end"} if number == "weight" else {})
    kernels = []
    for index, first in enumerate(kernel.arguments["self"]):
        arguments: dict[str, Any] = {
            renamed.get(key, key): value[index] if isinstance(value, list | tuple) else value
            for key, value in kernel.arguments.items()
        }
        result, writes = (None, [first]) if kernel.writes else (kernel.results[index], [])
        kernels.append(Kernel(op, arguments, [result], writes, kernel.node))
    return kernels, number
