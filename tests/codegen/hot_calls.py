"""Drive a wrapped function to its fused replay, through the public interface alone."""

import pytest
import torch

import sot
from dy2st import to_static

_CALLS = 24


@pytest.fixture
def any_graph():
    sot.OpcodeExecutorCache().clear()
    with sot.min_graph_size_guard(0), sot.ir_mode_guard("TORCH"), sot.fusion_guard(True):
        yield


def heat(call, fused="mul"):
    """Repeat a call until it replays without torch's kernel for the operator `fused`."""
    for _ in range(_CALLS):
        call()
    sot.settle()
    before = sot.stats().replays
    with torch.profiler.profile() as profile:
        call()
    assert sot.stats().replays > before
    assert f"aten::{fused}" not in {event.name for event in profile.events()}


def hot(function, *inputs, fused="mul"):
    run = to_static(function)
    heat(lambda: run(*inputs), fused)
    return run


def assert_replays_as_eager(run, function, *inputs, **tolerance):
    before = sot.stats().replays
    torch.testing.assert_close(run(*inputs), function(*inputs), equal_nan=True, **tolerance)
    assert sot.stats().replays > before
