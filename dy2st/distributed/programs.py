"""Looking at what a distributed model has been lowered to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from dy2st.wrappers import StaticFunction, StaticMethod


@dataclass(frozen=True, eq=False)
class DistProgram:
    """This rank's part of a traced callable. Printing it shows the local graphs."""

    graphs: tuple[str, ...]
    """The latest lowering of each segment that computes with DTensors."""
    tensors: Mapping[str, torch.Tensor]
    """The parameters, buffers and optimizer tensors, by name."""

    def __str__(self) -> str:
        return "\n\n".join(self.graphs) or "# No graph on DTensors has been lowered yet."


def get_program(wrapped: Any) -> DistProgram:
    """The program of a function, method or module that `dy2st.to_static` has wrapped."""
    is_module = isinstance(wrapped, nn.Module)
    static = wrapped.forward if is_module else wrapped
    if type(static) is StaticMethod:
        static = static.__func__
    if not isinstance(static, StaticFunction):
        raise TypeError(
            f"get_program() takes what dy2st.to_static returned, not a {type(wrapped).__name__}. "
            "A DistModel has program()."
        )
    modules = [segment.graph_module for segment in static._segments()]
    programs = [module.meta.get("distributed") for module in modules if module is not None]
    graphs = tuple(filter(None, (str(program) for program in programs if program)))
    return DistProgram(graphs, wrapped.state_dict() if is_module else {})


def get_dist_attr(program: DistProgram) -> dict[str, dict[str, list[int]]]:
    """Say for each of a program's tensors how it is spread.

    `process_shape` is the mesh's shape, and `process_group` its ranks in row-major order.
    `dims_mapping` has, for each dimension of the tensor, the mesh dimension that splits it, or -1.
    """
    if not isinstance(program, DistProgram):
        raise TypeError(
            "get_dist_attr() takes the result of DistModel.program() or get_program(), "
            f"not a {type(program).__name__}."
        )
    return {name: _attributes(name, tensor) for name, tensor in program.tensors.items()}


def _attributes(name: str, tensor: torch.Tensor) -> dict[str, list[int]]:
    shape, group = [1], [dist.get_rank() if dist.is_initialized() else 0]
    mapping = [-1] * tensor.ndim
    if isinstance(tensor, DTensor):
        shape, group = list(tensor.device_mesh.shape), tensor.device_mesh.mesh.flatten().tolist()
        for axis, placement in enumerate(tensor.placements):
            if (dim := getattr(placement, "dim", None)) is not None:
                if mapping[dim] != -1:
                    raise ValueError(
                        f"dims_mapping cannot describe {name}: its placements, "
                        f"{tensor.placements}, split dimension {dim} twice."
                    )
                mapping[dim] = axis
    return {"process_shape": shape, "process_group": group, "dims_mapping": mapping}
