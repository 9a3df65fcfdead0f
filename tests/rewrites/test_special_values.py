"""Decomposed operators on values where a plain formula and torch's kernel part."""

import pytest
import torch
import torch.nn.functional as F

import sot
from dy2st import to_static

EQUAL = (torch.arange(1, 11).sqrt() * 1e4)[:, None].repeat(1, 24)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: F.layer_norm(x, (24,)), EQUAL),
        (lambda x: x.var(-1), EQUAL * 1e4),
        (lambda x: x.std(-1), torch.tensor([0.0, 1e20, -1e20])),
        (lambda x: torch.var_mean(x, -1), torch.tensor([torch.inf, 1.0, 2.0])),
    ],
    ids=["layer_norm", "var", "std", "var_mean"],
)
def test_moments_under_prim(function, x):
    modes = []

    def backend(graph, inputs):
        modes.append(graph.meta["ir_mode"].name)
        return graph

    sot.OpcodeExecutorCache().clear()
    run = to_static(function, backend=backend)
    with sot.ir_mode_guard("PRIM"), sot.min_graph_size_guard(0):
        for _ in range(3):
            torch.testing.assert_close(run(x), function(x), equal_nan=True)
    assert modes == ["PRIM"]
