import operator
import weakref

import torch
from torch import fx

from sot.ir.subgraph import Subgraph, substitute, to_function


def traced(function):
    return Subgraph.whole(fx.symbolic_trace(function))


def test_nodes_run_in_order_even_without_users():
    def function(x, n):
        x.add_(1)
        return torch.cat([x[:n], x], dim=0), n, None

    x = torch.zeros(2)
    joined, *rest = to_function(traced(function))(x, 1)
    assert x.tolist() == [1, 1] and joined.tolist() == [1, 1, 1] and rest == [1, None]


def test_values_are_freed_after_their_last_use():
    graph = fx.Graph()
    made = graph.call_function(torch.ones, (2,))
    watcher = graph.call_function(weakref.ref, (made,))
    graph.output((graph.call_function(operator.call, (watcher,)),))
    assert to_function(Subgraph.whole(fx.GraphModule(torch.nn.Module(), graph)))() == (None,)


def test_a_part_knows_what_crosses_its_edges_and_can_be_replaced():
    whole = traced(lambda x, y: (x.neg().abs().sub(y).exp(), x))
    first, *middle, last = whole.nodes
    part = whole.part(middle)
    assert part.inputs == [first, whole.inputs[1]] and part.outputs == middle[-1:]
    run = to_function(whole, [first, (part, lambda a, b: (a * 0,)), last])
    assert run(torch.ones(()), None)[0] == 1


def test_substitute_reaches_into_slices_and_gives_plain_lists():
    whole = traced(lambda x, n: (x[[n], :n],))
    index = substitute(whole.nodes[0].args[1], {whole.inputs[1]: 3})
    assert index == ([3], slice(3)) and type(index[0]) is list
