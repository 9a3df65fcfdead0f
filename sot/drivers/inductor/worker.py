"""A script that compiles stretches with Inductor: `python -m ...worker FOLDER`.

It has a process of its own, because compiling holds the GIL and rewinds the global generator.
"""

import operator
import pickle
import sys
from pathlib import Path
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from sot import private_torch
from sot.drivers.inductor.stretches import Stretch
from sot.ir.plan import View
from sot.trees import leaves, map_leaves


def _flattened(tensor: torch.Tensor, layout: View) -> torch.Tensor:
    order = sorted(range(len(layout.size)), key=lambda dim: -layout.stride[dim])
    return tensor.permute(order).reshape(-1)


def window(flat: torch.Tensor, view: View) -> torch.Tensor:
    """Spell a view with slices where that is possible, since `as_strided` stops fusion."""
    moving = [d for d, size in enumerate(view.size) if size > 1 and view.stride[d]]
    moving.sort(key=lambda dim: -view.stride[dim])
    # See the buffer as a box with these strides, and take a part of each of its sides.
    strides = [flat.numel(), *(view.stride[dim] for dim in moving), 1]
    if 0 in view.size or any(map(operator.mod, strides, strides[1:])):
        return flat.as_strided(*view.layout)
    sides = list(map(operator.floordiv, strides, strides[1:]))
    box = flat.view(sides)
    for axis, size in enumerate([*(view.layout[0][dim] for dim in moving), 1]):
        first = view.offset // strides[axis + 1] % sides[axis]
        if first + size > sides[axis]:
            return flat.as_strided(*view.layout)
        if size < sides[axis]:
            box = box.narrow(axis, first, size)
    box = box.squeeze(-1).permute([moving.index(dim) for dim in sorted(moving)])
    for dim in range(len(view.size)):
        box = box if dim in moving else box.unsqueeze(dim)
    return box if box.shape == view.size else box.expand(view.layout[0])


def interpret(stretch: Stretch, *inputs: torch.Tensor) -> list[torch.Tensor]:
    flats = {v.buffer: _flattened(t, v) for v, t in zip(stretch.inputs, inputs, strict=True)}

    def operand(leaf: Any) -> Any:
        return window(flats[leaf.buffer], leaf) if isinstance(leaf, View) else leaf

    for name, arguments, results in stretch.calls:
        op = operator.attrgetter(name)(torch.ops.aten)
        given = {key: map_leaves(operand, value) for key, value in arguments.items()}
        for view, tensor in zip(results, leaves(op(**given)), strict=True):
            if view is not None:
                flats[view.buffer] = _flattened(tensor, view)
    return [flats[buffer] for buffer in stretch.outputs]


def _traced(stretch: Stretch, inputs: list[torch.Tensor]) -> torch.fx.GraphModule:
    return make_fx(lambda *given: interpret(stretch, *given))(*inputs)


def main(folder: Path) -> None:
    inductor = private_torch.inductor()
    threads, dtype, stretches = pickle.loads((folder / "job").read_bytes())
    torch.set_num_threads(threads)
    torch.set_default_dtype(dtype)
    for index, stretch in enumerate(stretches):
        inputs = stretch.example_inputs()
        with torch.no_grad():
            graph = _traced(stretch, inputs)
            code = inductor.standalone_compile(graph, inputs, dynamic_shapes="from_example_inputs")
        code.save(path=str(folder / str(index)), format="binary")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
