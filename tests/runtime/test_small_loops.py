"""A loop that breaks in each turn counts towards MIN_GRAPH_SIZE as it would if it were unrolled."""

import pytest
import torch

import sot
from dy2st import to_static
from sot import native


def route(x, weights):
    choice, mixed = x.argmax(1), torch.zeros_like(x)
    for expert, weight in enumerate(weights):
        (rows,) = torch.where(choice == expert)
        if rows.numel() == 0:
            continue
        mixed.index_add_(0, rows, (x[rows] @ weight).tanh())
    return mixed


@pytest.mark.parametrize(
    ("backend", "least", "replays"),
    [("auto", 10, True), ("auto", 100, False), ("hostgraph", 10, False)],
)
def test_a_loop_over_experts(backend, least, replays):
    native.loader.settle()
    sot.OpcodeExecutorCache().clear()
    wrapped, weights = to_static(route, backend=backend), list(torch.randn(6, 6, 6))
    with sot.min_graph_size_guard(least):
        for n in range(10, 70):
            x = torch.randn(n, 6)
            torch.testing.assert_close(wrapped(x, weights), route(x, weights))
    assert (sot.stats().replays > 100) is replays and bool(sot.stats().graphs) is replays
