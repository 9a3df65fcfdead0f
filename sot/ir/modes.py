"""The graph nodes that switch grad mode and autocast."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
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


@contextmanager
def as_they_were(earlier: tuple[Any, ...]) -> Iterator[None]:
    """Go back to an earlier result of `ambient`, for a dry run of what has run since."""
    now = ambient()
    _restore(*earlier)
    try:
        yield
    finally:
        _restore(*now)


def _restore(grad: bool, caches: bool, depth: int, *casts: tuple[bool, torch.dtype]) -> None:
    private_torch.set_grad_enabled(grad)
    torch.set_autocast_cache_enabled(caches)
    change = depth - ambient()[2]
    for _ in range(abs(change)):
        torch.autocast_increment_nesting() if change > 0 else torch.autocast_decrement_nesting()
    for device, (is_enabled, dtype) in zip(("cpu", "cuda"), casts, strict=True):
        torch.set_autocast_enabled(device, is_enabled)
        torch.set_autocast_dtype(device, dtype)
