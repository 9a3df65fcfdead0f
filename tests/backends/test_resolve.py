"""Backends by name, and torch.compile's behind the same interface."""

import pytest
import torch
from hand_graphs import call, codes, compare, graph_of, layer

from sot import backends, private_torch
from sot.backends.compilers import NamedCompiler
from sot.ir.checks import CheckFailed, check


def test_a_name_gives_the_same_backend_each_time():
    for name in ("auto", "eager", "hostgraph", "cudagraph", "inductor"):
        assert backends.resolve(name) is backends.resolve(name)
    assert backends.resolve(print) is print


@pytest.mark.parametrize("spec", ["fast", 3, None, []])
def test_an_unknown_backend_lists_the_names(spec):
    with pytest.raises(
        ValueError, match="auto, hostgraph, cudagraph, inductor, eager, .*aot_eager"
    ):
        backends.resolve(spec)


def test_a_real_compiler_gets_sizes_numbers_and_lists():
    def function(items, w, n):
        x = call(torch.stack, items)
        return layer(x[:n], w).max(0), x.size(0) + n, w

    def inputs(turn):
        return [torch.randn(4) for _ in range(3)], torch.randn(4, 4), 1 + turn % 2

    compare(backends.resolve("aot_eager"), function, inputs)
    assert not codes()


@pytest.fixture
def compiled(monkeypatch):
    """The example inputs of each compilation."""
    seen = []

    def compiler(graph, inputs):
        seen.append(inputs)
        return graph

    monkeypatch.setattr(private_torch, "lookup_compiler", lambda _: compiler)
    return seen


def test_only_the_first_key_and_recurring_ones_are_compiled(compiled):
    sizes = [1, 2, 3, 4, 3, 3]
    compare(NamedCompiler("x"), lambda x: x.sin(), lambda n: (torch.randn(sizes[n]),), calls=6)
    assert [len(x) for (x,) in compiled] == [1, 3]


def test_a_failing_check_reaches_the_caller(compiled):
    graph = graph_of(lambda x: (call(check, x.size(0), 2), x + 1))
    with pytest.raises(CheckFailed):
        NamedCompiler("x")(graph, [])(torch.ones(3))


def test_a_failing_compiler_costs_no_result(monkeypatch):
    monkeypatch.setattr(private_torch, "lookup_compiler", lambda _: lambda *_: 1 / 0)
    compare(NamedCompiler("x"), lambda x: x.add_(1), lambda _: (torch.randn(2),))
    assert codes() == {"compiler-failed"}
