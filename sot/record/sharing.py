"""Keeps the gradients of one backward pass from sharing memory with a leaf's `grad`.

A leaf takes a dense gradient that nobody else holds for its own. Eager makes a view of that
gradient only after the leaf has copied it, but a replay makes all its results at once.
"""

from collections import Counter
from collections.abc import Container, Sequence
from typing import Any

from torch import Tensor

from sot.ir.plan import is_plain, layout_of


def entangled(gradients: Sequence[Tensor | None], leaves: Container[int]) -> set[int]:
    """The positions of those that overlap another tensor, or go to a leaf and elsewhere too."""
    by_storage: dict[Any, dict[int, Any]] = {}
    uses: Counter[int] = Counter()
    for gradient in gradients:
        if gradient is not None and is_plain(gradient):
            views = by_storage.setdefault(gradient.untyped_storage(), {})
            views[id(gradient)] = layout_of(gradient, 0)
            uses[id(gradient)] += 1
    found: set[int] = set()
    for views in by_storage.values():
        reach, furthest = 0, 0
        for name, view in sorted(views.items(), key=lambda item: item[1].offset):
            if view.offset < reach:
                found |= {name, furthest}
            if view.end > reach:
                reach, furthest = view.end, name
    names = enumerate(map(id, gradients))
    return {at for at, name in names if name in found or (uses[name] > 1 and at in leaves)}


def apart(gradient: Tensor) -> Tensor:
    """A copy, if a leaf could take the gradient as it is."""
    view = layout_of(gradient, 0)
    return gradient.clone() if gradient.numel() == view.end - view.offset else gradient
