"""Graphs like the tracer's, built without it, and their comparison with eager."""

import inspect

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from sot import flags, report
from sot.report import Place
from sot.trees import leaves

_tracers = []


def call(target, *args, **kwargs):
    """Add a node that fx's proxies would not: a factory, an assignment, or a plain function."""
    kind = "call_method" if isinstance(target, str) else "call_function"
    return _tracers[-1].create_proxy(kind, target, args, kwargs)


class _Tracer(fx.proxy.GraphAppendingTracer):
    def create_arg(self, value):
        return value if isinstance(value, torch.Generator) else super().create_arg(value)


def graph_of(function):
    """Trace a function of proxies. Parameters named `w`, `w1` and so on are weights."""
    graph = fx.Graph()
    _tracers.append(tracer := _Tracer(graph))
    try:
        inputs = [
            fx.Proxy(graph.placeholder(n), tracer) for n in inspect.signature(function).parameters
        ]
        outputs = function(*inputs)
    finally:
        _tracers.pop()
    graph.output(tracer.create_arg(outputs if isinstance(outputs, tuple) else (outputs,)))
    for line, node in enumerate(graph.nodes):
        node.meta["place"] = Place("model.py", line, node.name)
        node.meta["static"] = node.op == "placeholder" and node.name.startswith("w")
    return fx.GraphModule(torch.nn.Module(), graph)


def layer(x, w):
    return (x @ w).tanh() * 2 + x


def randn(*size, device="cuda"):
    return torch.randn(size, device=device)


def hot(backend, function, *inputs):
    run = backend(graph_of(function), [])
    for _ in range(3):
        run(*inputs)
    return run


def replays():
    return report.counters.replays


def codes():
    return {record.code for record in report.counters.records}


def _observed(value):
    """A value, with all that a program can see of its layout and its aliases."""
    tensors = [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]
    ids, storages = [id(t) for t in tensors], [t.untyped_storage() for t in tensors]
    facts = [
        (t.shape, t.stride(), t.dtype, t.requires_grad, t.is_inference(), t._is_view())
        for t in tensors
    ]
    return facts, [ids.index(i) for i in ids], [storages.index(s) for s in storages]


def assert_identical(got, want):
    """Bit for bit, or within rounding where fusion is on."""
    assert [type(v) for v in tree_leaves(got)] == [type(v) for v in tree_leaves(want)]
    assert _observed(got) == _observed(want)
    for mine, theirs in zip(leaves(got), leaves(want), strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert mine is theirs or mine == theirs or isinstance(theirs, torch.Generator)
        elif not theirs.is_meta:
            same = (mine == theirs) | (mine.isnan() & theirs.isnan())
            if flags.SOT_FUSION.get() and theirs.is_floating_point() and not same.all():
                same |= (mine - theirs).abs() <= 1e-5 * theirs.nan_to_num(0, 0, 0).abs().max()
            assert same.all(), (mine, theirs)


def compare(backend, function, make_inputs, calls=5):
    """Assert that outputs, inputs and the next random number are eager's. Return the replays.

    All results are compared after the last call, so one that a later call overwrites fails.
    """
    graph, before = graph_of(function), replays()

    def observe(run):
        seen = []
        for turn in range(calls):
            torch.manual_seed(turn)
            inputs = make_inputs(turn)
            seen.append((run(*inputs), inputs, torch.rand(())))
        return seen

    want = observe(graph)
    assert_identical(observe(backend(graph, list(make_inputs(0)))), want)
    return replays() - before
