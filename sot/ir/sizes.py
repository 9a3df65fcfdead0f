"""Sizes, strides and offsets, and the three ways to ask about them.

A plan is valid wherever its conditions hold, so each question says what its answer is used for.
Sizes are plain integers, for which all three are exact. Comparing or hashing whole views and
accesses needs none of them: as with `known`, only a match may be relied on.
"""

import math
from collections.abc import Iterable
from typing import TypeAlias

Size: TypeAlias = int


def known(claim: bool) -> bool:
    """Whether the claim is certain without a condition. False must be a safe answer."""
    return claim


def require(claim: bool) -> bool:
    """Whether the claim holds. The answer, either way, becomes a condition of the plan."""
    return claim


def hint(size: Size) -> int:
    """An estimate, for thresholds and orders on which only speed depends."""
    return size


def is_empty(sizes: Iterable[Size]) -> bool:
    return require(math.prod(sizes) == 0)


def pinned(size: Size) -> int:
    """The exact value, for unrolling or for making a constant. The plan then holds for no other."""
    require(size == hint(size))
    return hint(size)
