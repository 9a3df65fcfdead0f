"""Make torch-level graphs with fx, lower them, and compare what they do with eager."""

import torch
from torch import fx

from sot import report
from sot.backends import build, eager
from sot.flags import IrMode

LOWERED = [IrMode.ATEN, IrMode.PRIM]
ROUNDS = 6


def graph_of(function, dynamic=False):
    """The function returns a tuple."""
    module = fx.symbolic_trace(function)
    module.meta["dynamic"] = dynamic
    return module


def node(beside, function, *args, **kwargs):
    """Add a call that fx would not see by itself, to the graph that `beside` belongs to."""
    return beside.tracer.create_proxy("call_function", function, args, kwargs)


class Spy:
    """A backend that keeps the graphs that it is given."""

    def __init__(self, backend=eager):
        self.graphs, self._backend = [], backend

    def __call__(self, module, inputs):
        self.graphs.append(module)
        return self._backend(module, inputs)

    def targets(self, role=None):
        """The names of the calls in the lowered graphs."""
        return [
            str(call.target).removeprefix("aten.").removesuffix(".default")
            for module in self.graphs
            if module.meta["ir_mode"] is not IrMode.TORCH and role in (None, module.meta["role"])
            for call in module.graph.nodes
            if call.op == "call_function" and call.target.__name__ != "getitem"
        ]


def refusals():
    return [record.reason for record in report.stats().records if record.code == "not-lowered"]


def outcome(scenario, run):
    torch.manual_seed(0)
    try:
        result = scenario(run)
    except (RuntimeError, IndexError) as error:
        result = type(error).__name__
    return result, torch.rand(1)


def same(got, want, **tolerance):
    assert type(got) is type(want)
    if isinstance(want, torch.Tensor):
        assert got.requires_grad == want.requires_grad
        torch.testing.assert_close(got, want, equal_nan=True, **tolerance)
    elif isinstance(want, list | tuple):
        assert len(got) == len(want)
        for one, other in zip(got, want, strict=True):
            same(one, other, **tolerance)
    else:
        assert got == want


def compare(function, scenario, mode, *, refused=0, raises=False, backend=eager, **tolerance):
    """Play `scenario(run)` on the graph, and on its lowered form until every part has compiled.

    Return the backend's `Spy`.
    """
    module = function if isinstance(function, fx.GraphModule) else graph_of(function)
    spy = Spy(backend)
    report.reset()
    want = outcome(scenario, module)
    assert isinstance(want[0], str) == raises, want[0]
    run = build(module, [], mode, spy)
    for _ in range(ROUNDS):
        same(outcome(scenario, run), want, **tolerance)
    assert len(refusals()) == refused, refusals()
    assert refused or spy.targets(), "nothing was lowered"
    return spy


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)
