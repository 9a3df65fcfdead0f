"""Composite operators decompose into the documented primitives, and keep their special values."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lowering_harness import compare, graph_of, node
from torch.autograd import grad

from sot.flags import IrMode
from sot.ir.prims import PRIMITIVES
from sot.rewrites import decompositions

NAMES = {str(op).removeprefix("aten.").removesuffix(".default") for op in PRIMITIVES}
INF = float("inf")
AWKWARD = [[0.0, -1.5, 90.0, 2.0], [-90.0, 0.5, 1.0, 1.0], [3.0, -INF, 0.0, -2.0]]

COMPOSITES = {
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(1),
    "layer_norm": lambda x: F.layer_norm(x, (4,), x[0], x[1]),
    "rms_norm": lambda x: F.rms_norm(x, (4,), x[0]),
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "gelu": lambda x: F.gelu(x[:2]) + F.gelu(x[:2], approximate="tanh"),
    "silu": F.silu,
    "glu": F.glu,
    "prelu": lambda x: F.prelu(x[:2], x[1]),
    "mse_loss": lambda x: F.mse_loss(x[0], x[1]),
    "fused": lambda x: (1 - x[0]).addcmul(x[0], x[1], value=2).addcdiv(x[0], x[1]),
    "masks": lambda x: x.masked_fill(x > 1, 3).tril() + x.triu(),
    "statistics": lambda x: x[:2].var(1) + x[0].mean() + x[1].sum(),
    "shapes": lambda x: torch.stack([x.t()[None].squeeze(0), x.transpose(0, 1)]).split(1)[1],
    "repeat": lambda x: x.repeat(2, 1),
    "factories": lambda x: x.new_ones(4) + torch.zeros_like(x) + node(x, torch.ones, 4) * x,
}


def outside_the_set(spy):
    return set(spy.targets()) - NAMES


@pytest.mark.parametrize("name", COMPOSITES)
def test_forward_and_backward_hold_only_primitives(name):
    def scenario(run):
        x = torch.tensor(AWKWARD, dtype=torch.float64, requires_grad=True)
        (y,) = run(x)
        return y, y.stride(), grad(y, x, torch.randn_like(y))

    spy = compare(lambda x: (COMPOSITES[name](x),), scenario, IrMode.PRIM)
    # torch's derivative of `addcdiv` makes a tensor of the number that it divides.
    assert outside_the_set(spy) == ({"empty_like", "fill_.Scalar"} if name == "fused" else set())


def test_gradients_to_the_third_order():
    def function(x):
        return ((x.softmax(0) * x[[1, 0]].sigmoid() / x.amax(1, True)).erf()[:, 1:].max(),)

    def scenario(run):
        x = torch.rand(2, 3, dtype=torch.float64, requires_grad=True)
        (value,) = run(x)
        for order in (1, 2, 3):
            value = grad(value, x, create_graph=order < 3)[0].sin().sum()
        return value

    compare(function, scenario, IrMode.PRIM)


def test_a_decomposed_operator_keeps_torchs_gradient_at_a_kink():
    def scenario(run):
        x = torch.ones(2, 3, requires_grad=True)
        return grad(run(x)[0].sum(), x)

    assert "std.correction" not in compare(lambda x: (x.std(1),), scenario, IrMode.PRIM).targets()


def test_an_operator_whose_strides_would_change_stays_whole():
    def scenario(run):
        return run(torch.randn(3, 2).t())[0].stride()

    compare(graph_of(lambda x: (x.tril(),)), scenario, IrMode.PRIM)


def test_every_listed_decomposition_exists():
    listed = decompositions.FROM_TORCH
    assert [op for op in listed if decompositions.decomposition(op) is None] == []
    assert PRIMITIVES.isdisjoint(listed)


def test_docs_list_the_primitives():
    page = (Path(__file__).parents[2] / "docs" / "ir.md").read_text()
    table = page.partition("## Primitives")[2].partition("|---|---|")[2].partition("\n\n")[0]
    assert set(re.findall(r"`(\w+)`", table)) == {name.partition(".")[0] for name in NAMES}
