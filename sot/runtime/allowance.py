"""How much tracing a function gets where it breaks again and again inside a library.

Its user cannot remove those breaks, and the small segments between them seldom repay their traces.
So after a few, the function runs eagerly until as many again would cost a small share of its time.
"""

import math
from time import perf_counter

import torch

from sot import backends
from sot.flags import SOT_TIERING
from sot.report import is_library, note
from sot.runtime.cache import Point, Root
from sot.runtime.segment import Segment

_FREE_POINTS = 8
_SECONDS_PER_POINT = 6
"""Twenty times the 0.3 s that a point can cost, with the retraces and recordings that follow it."""
_FEWEST_TO_REPAY = 64
"""Tensor operations in a segment."""


def weighs_cost(root: Root) -> bool:
    """Ranks stay in step, and strict mode and a chosen backend get what they ask for."""
    flags = root.settings
    if flags.strict or not backends.weighs_cost(root.backend, flags.ir_mode) or _has_ranks():
        root.ledger.calm = math.inf
        return False
    if not SOT_TIERING.get():
        root.ledger.wake()
        return False
    return True


def _has_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def may_trace(root: Root, point: Point) -> bool:
    """If not, CPython gets the top frame."""
    ledger = root.ledger
    allowed = _FREE_POINTS << ledger.raises
    if ledger.poor_points < allowed or not _is_new_in_library(point) or not weighs_cost(root):
        return True
    if not ledger.rests_until:
        ledger.rests_until, ledger.calm = perf_counter() + _SECONDS_PER_POINT * allowed, 0
    elif ledger.rests_until < perf_counter():
        ledger.rests_until, ledger.raises = 0, ledger.raises + 1
        return True
    reason = "it breaks so often inside a library that it runs eagerly for a while"
    note("small", "many-breaks", reason, root.start.shape.place)
    return False


def charge(root: Root, point: Point, segment: Segment) -> None:
    """Called after the first trace at a point."""
    root.ledger.poor_points += segment.size < _FEWEST_TO_REPAY and _is_in_library(point)


def _is_new_in_library(point: Point) -> bool:
    return not point.traces and _is_in_library(point)


def _is_in_library(point: Point) -> bool:
    """The outermost frame is the tracer's own."""
    frames = point.shape.frames[1:]
    return bool(frames) and is_library(frames[-1].program.code.co_filename)
