"""The graph nodes that switch grad mode and autocast."""

from collections.abc import Callable
from typing import Any

import torch

from sot import private_torch

MODE_SWITCHES: frozenset[Callable[..., Any]] = frozenset(
    {
        private_torch.set_grad_enabled,
        torch.set_autocast_enabled,
        torch.set_autocast_dtype,
        torch.set_autocast_cache_enabled,
        torch.autocast_increment_nesting,
        torch.autocast_decrement_nesting,
        torch.clear_autocast_cache,
    }
)


def ambient() -> tuple[Any, ...]:
    """The state that the switches change."""
    torch.autocast_increment_nesting()
    depth = torch.autocast_decrement_nesting()
    casts = [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")]
    return torch.is_grad_enabled(), torch.is_autocast_cache_enabled(), depth, *casts
