"""What no plan can hold, as far as that shows before a call runs."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.fx import Node

from sot import private_torch
from sot.ir.nodes import TRUSTED, call_name, is_pure, is_torchs_own
from sot.ops import calls
from sot.ops.kernels import INDEXING, OperatorFacts
from sot.refusals import Refusal
from sot.trees import tensors_in


def call_objection(node: Node, tensors: list[torch.Tensor]) -> Refusal | None:
    """Judge a node before it runs."""
    name = call_name(node)
    if not (is_pure(node) or is_torchs_own(node) or TRUSTED in node.meta):
        return Refusal("unknown-operator", f"{name} is not one of torch's own operators")
    packed = name in calls.RECURRENT and len(tensors) > 1 and not tensors[1].is_floating_point()
    if (
        name in calls.HIDDEN_READS
        or packed
        or len(tensors) > calls.READS_EXTRA_TENSORS.get(name, len(tensors))
    ):
        return Refusal("host-read", f"{name} reads a tensor's values on the host")
    if name in calls.STORAGE_READS:
        return Refusal("storage", f"{name} depends on where a tensor lies in memory")
    if name in calls.AUTOCAST_INSIDE and any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
        return Refusal("autocast", f"autocast acts inside {name}, where a recording cannot see")
    # Expanding composites would make autograd track what it ignores in eager.
    is_inference = torch.is_inference_mode_enabled()
    if _is_tracked(t for t in tensors if is_inference or t.is_inference()):
        return Refusal("gradient", f"{name} mixes inference with a tensor that requires grad")
    return None


def dispatch_for(
    node: Node, args: Sequence[Any], kwargs: dict[str, Any]
) -> AbstractContextManager[None]:
    """What makes an interceptor see the kernels that eager runs for this call."""
    tensors = tensors_in([args, list(kwargs.values())])
    if call_name(node) in calls.KEPT_WHOLE and not _is_tracked(tensors):
        return private_torch.composites_whole()
    if torch.is_inference_mode_enabled() or any(tensor.is_inference() for tensor in tensors):
        return private_torch.composites_expanded()
    return nullcontext()


def _is_tracked(tensors: Iterable[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def kernel_objection(facts: OperatorFacts, arguments: dict[str, Any]) -> Refusal | None:
    """Judge an ATen call, given its real arguments."""
    indices = arguments["indices"] if facts.name in INDEXING else ()
    if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
        return Refusal("dynamic-shape", "indexing with a mask gives a shape that depends on values")
    return facts.refusal
