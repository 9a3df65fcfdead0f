"""How the model is spread over a (data, model) mesh. On plain tensors, each helper does nothing."""

from fnmatch import fnmatch

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

BY_ROWS = (Shard(0), Replicate())
"""Each data rank has some of the batch's rows, and each of its model ranks has all of those."""
SUMMANDS = (Shard(0), Partial())

# The dimension that the model ranks split. Every other parameter is replicated.
_SPLIT = {
    "word_embedding.weight": 0,
    **{f"*.{name}.*": 0 for name in ("query", "key", "value", "up")},
    **{f"*.{name}.weight": 1 for name in ("out", "down")},
    "*.experts_*": 0,
}


def shard_model(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    """Every rank must have made the same model, from which it keeps its own shards."""
    for name, parameter in list(model.named_parameters()):
        split = next((Shard(dim) for key, dim in _SPLIT.items() if fnmatch(name, key)), Replicate())
        shards = distribute_tensor(
            parameter.detach(), mesh, [Replicate(), split], src_data_rank=None
        )
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, nn.Parameter(shards))
    return model


def shard_batch(batch: Tensor, mesh: DeviceMesh | None) -> Tensor:
    return batch if mesh is None else distribute_tensor(batch, mesh, BY_ROWS, src_data_rank=None)


def by_rows(x: Tensor) -> Tensor:
    """Sum or gather over the model ranks. Where `x` is whole already, its gradient is summed."""
    return x.redistribute(placements=BY_ROWS) if type(x) is DTensor else x


def local(x: Tensor, gradient: tuple | None = None) -> Tensor:
    return x.to_local(grad_placements=gradient) if type(x) is DTensor else x


def placed_like(part: Tensor, other: Tensor, placements: tuple | None = None) -> Tensor:
    if type(other) is not DTensor:
        return part
    return DTensor.from_local(part, other.device_mesh, placements or other.placements)


def own_experts(weight: Tensor) -> tuple[Tensor, int]:
    """This rank's experts' part of a weight, and the number of the first of them."""
    if type(weight) is not DTensor:
        return weight, 0
    part = weight.to_local(grad_placements=(Partial(), Shard(0)))
    return part, weight.device_mesh.get_local_rank(1) * part.size(0)
