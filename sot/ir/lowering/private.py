"""The private torch APIs that only lowering uses."""

from contextlib import AbstractContextManager
from typing import Any

import torch

_C: Any = torch._C

FAKE_TENSOR_LOGGER = "torch._subclasses.fake_tensor"
autocast_off = _C._DisableAutocast
any_autocast = _C._is_any_autocast_enabled
storage_identity = _C._storage_address
shares_storage = _C._is_alias_of
backward_keeps_graph = _C._autograd._get_current_graph_task_keep_graph
after_backward = torch.autograd.Variable._execution_engine.queue_callback


def fake_mode() -> AbstractContextManager[Any]:
    """Inside, new tensors have no values, and an operator that needs them raises."""
    from torch._subclasses import FakeTensorMode  # slow to use

    return FakeTensorMode(allow_fallback_kernels=False)


def tensor_kind(tensor: torch.Tensor) -> int:
    """One number for layout, lazy conjugation, being a wrapper or an inference tensor, and more."""
    return _C._dispatch_keys(tensor).raw_repr()


def has_saved_tensor_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def backward_reaches(node: torch.autograd.graph.Node | None) -> bool:
    """Whether the running backward pass wants a gradient for this autograd node."""
    try:
        return node is not None and bool(_C._will_engine_execute_node(node))
    except RuntimeError:  # torch declines to say for a leaf that `autograd.grad` asks about
        return True


def real_tensors() -> AbstractContextManager[Any]:
    """Step out of every dispatch mode."""
    return _C._DisableTorchDispatch()
