import math
import operator

import pytest
import torch
from torch import fx

from sot.ir.culprits import blame
from sot.ir.source import FunctionWriter, Name
from sot.ir.subgraph import Subgraph, to_function


@pytest.mark.parametrize(
    "value",
    [-0.0, math.inf, "it's", (1,), [None, ...], slice(1, None), torch.Size([2]), torch.float16, 1j],
)
def test_constants_come_back_as_they_were(value):
    writer = FunctionWriter("f", [])
    writer.line(f"return {writer.expression(value)}")
    assert repr(writer.build()()) == repr(value)


def test_an_argument_may_be_named_like_a_keyword():
    writer = FunctionWriter("f", ["x"])
    writer.line(f"return {writer.call('dict', [], {'from': Name('x'), 'to': 'x'})}")
    assert writer.build()(1) == {"from": 1, "to": "x"}


def dividing_graph():
    graph = fx.Graph()
    first = graph.call_function(operator.truediv, (1, graph.placeholder("x")))
    second = graph.call_function(operator.truediv, (1, graph.placeholder("y")))
    graph.output((first, second))
    return fx.GraphModule(torch.nn.Module(), graph), first, second


@pytest.mark.parametrize("runner", [lambda m: m.forward, lambda m: to_function(Subgraph.whole(m))])
def test_blame_finds_the_node_of_its_own_graph(runner):
    module, *nodes = dividing_graph()
    for node, inputs in zip(nodes, [(0, 1), (1, 0)], strict=True):
        with pytest.raises(ZeroDivisionError) as failure:
            runner(module)(*inputs)
        assert blame(failure.value, module) is node
        assert blame(failure.value, dividing_graph()[0]) is None
    assert blame(ValueError(), module) is None
