"""The passes drop what they may, keep what they must, and change no bit."""

import pytest
import torch
import torch.nn.functional as F
from fused import record

from sot import native
from sot.drivers.python_replay import PythonReplay
from sot.rewrites import passes


@pytest.fixture(autouse=True)
def runtime():
    native.loader.settle()
    if native.loader.module is None:
        pytest.skip("needs a C++ compiler")


def overwritten_source(x):
    y = x.sin()
    kept = y.clone()
    y.zero_()
    return kept + y


def written_constant(x):
    return torch.zeros(4).add_(x).sin()


CASES = {
    "dead code": (lambda x: [x.cos().add_(1), x.sin()][1], "sin"),
    "dead but able to fail": (lambda x: [F.embedding((x > 0).long(), x[:, None]), -x][1], None),
    "dead but random": (lambda x: [torch.rand(3), -x][1], "rand neg"),
    "repeats": (lambda x: x.sin().cos() + x.sin().cos(), "sin cos add"),
    "repeats that are returned": (lambda x: (x.sin(), x.sin()), "sin sin"),
    "repeats around a write": (lambda x: x.sin() + x.neg_().sin(), "sin neg_ sin add"),
    "repeats with other zeros": (lambda x: 1 / (x * 0.0) - 1 / (x * -0.0), None),
    "random repeats": (lambda x: torch.rand_like(x) - torch.rand_like(x), None),
    "constants": (lambda x: x * torch.arange(8)[2::2].float().exp().sum(), "mul"),
    "a constant that is returned": (lambda x: torch.arange(3) + 1, "add"),
    "a constant that is written": (written_constant, "zeros add_ sin"),
    "a copy": (lambda x: x.sin().clone()[1:].cos(), "sin cos"),
    "a copy that is returned": (lambda x: x.sin().clone(), "sin clone"),
    "a copy whose source changes": (overwritten_source, "sin clone zero_ add"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_simplified_plan(name):
    function, expected = CASES[name]
    plan = record(function, [torch.randn(4)])
    before = [kernel.op for kernel in plan.kernels]
    simple = passes.simplify(plan)
    assert [kernel.op for kernel in plan.kernels] == before
    names = " ".join(kernel.op.__name__.partition(".")[0] for kernel in simple.kernels)
    assert names == expected if expected else len(simple.kernels) == len(before)
    for seed in range(2):
        outcomes = []
        for run in (lambda x: function(x), lambda x: PythonReplay(simple).run([x], ())):
            torch.manual_seed(seed)
            result = run(x := torch.randn(4))
            outcomes.append(
                [*(result if isinstance(result, tuple) else [result]), x, torch.rand(1)]
            )
        torch.testing.assert_close(*outcomes, rtol=0, atol=0, equal_nan=True)
