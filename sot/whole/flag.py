"""The default mode of wrappers that do not say `full_graph`."""

from collections.abc import Iterator
from contextlib import contextmanager

overrides: dict[object, bool] = {}
"""The open guards, oldest first. Every wrapped call asks, so the usual case is one truth test."""


def is_sot_mode() -> bool:
    return [True, *overrides.values()][-1]


@contextmanager
def sot_mode_guard(enabled: bool) -> Iterator[None]:
    """With False, wrappers that leave `full_graph` out trace one whole graph. Also a decorator."""
    if not isinstance(enabled, bool):
        raise TypeError(f"sot_mode_guard() takes True or False, not {enabled!r}.")
    token = object()
    overrides[token] = enabled
    try:
        yield
    finally:
        del overrides[token]
