"""When a pair is made, who may use it at once, and when it goes."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hand_graphs import codes, graph_of, replays
from torch.autograd import grad

from sot import backends, native
from sot.drivers import budget


def chain(x, w, layers=8):
    for _ in range(layers):
        x = (x @ w).tanh()
    return x.sum()


def inputs(device="cpu"):
    return torch.randn(2, 3, device=device), torch.nn.Parameter(torch.randn(3, 3, device=device))


@pytest.fixture
def auto():
    if native.loader.module is None:
        pytest.skip("needs a C++ compiler")
    return backends.resolve("auto")


@pytest.mark.parametrize("layers, expected", [(2, 0), (8, 7)])
def test_auto_pairs_only_graphs_that_pay(auto, layers, expected):
    run, (x, w) = auto(graph_of(lambda x, w: chain(x, w, layers)), []), inputs()
    for _ in range(6):
        run(x, w)[0].backward()
    assert replays() == expected and codes() == (set() if expected else {"no-gain"})


def test_auto_leaves_gradient_penalties_to_eager_autograd(auto):
    run, (x, w) = auto(graph_of(lambda x, w: chain(x, w)), []), inputs()
    for _ in range(8):
        grad(run(x, w)[0], w, create_graph=True)
    assert replays() == 1 and codes() == {"gradient"}


def test_a_training_loop_needs_one_graph_each_way(double):
    run, (x, w) = double.backend(graph_of(lambda x, w: chain(x, w, 2)), []), inputs()
    losses = []
    for turn in range(10):
        losses.append(run(x, w)[0])
        losses[-1].backward() if turn % 3 else losses.pop()
    assert double.gpu.captures == 2


@pytest.mark.parametrize("drops_first", [True, False])
def test_a_dropped_output_keeps_no_activations(double, drops_first):
    graph = graph_of(lambda x, w: (chain(x, w, 2), chain(x.sin(), w, 2)))
    run, (x, w), losses = double.backend(graph, []), inputs(), []
    for _ in range(12):
        outputs = list(run(x, w))
        losses.append(outputs[0])
        outputs = [] if drops_first else outputs
        torch.testing.assert_close(grad(losses[-1], w), grad(graph(x, w)[0], w))
        del outputs
    assert double.gpu.captures == 2


def test_threads_share_a_pair(rig):
    run = backends.resolve(rig.backend)(graph_of(lambda x, w: chain(x, w, 2)), [])
    weight, batches = inputs(rig.device)[1], [inputs(rig.device)[0] for _ in range(24)]
    with ThreadPoolExecutor(3) as pool:
        got = list(pool.map(lambda x: grad(run(x, weight)[0], weight), batches))
    torch.testing.assert_close(got, [grad(chain(x, weight, 2), weight) for x in batches])


def test_a_pair_goes_with_its_weights(rig):
    gc.collect()
    run = backends.resolve(rig.backend)(graph_of(lambda x, w: chain(x, w, 2)), [])
    before, (x, weight) = budget.in_use(), inputs(rig.device)
    for _ in range(4):
        run(x, weight)[0].backward()
    storage = weakref.ref(weight.untyped_storage())
    assert budget.in_use() > before
    del weight
    assert storage() is None
    gc.collect()  # An fx graph is a cycle.
    assert budget.in_use() == before


def test_a_backward_outlives_its_function(rig):
    run = backends.resolve(rig.backend)(graph_of(lambda x, w: chain(x, w, 2)), [])
    x, weight = inputs(rig.device)
    for _ in range(4):
        run(x, weight)[0].backward()
    (loss,) = run(x, weight)
    del run
    gc.collect()
    torch.testing.assert_close(grad(loss, weight), grad(chain(x, weight, 2), weight))
