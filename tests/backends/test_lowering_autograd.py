"""Explicit backward graphs give eager's gradients, and fail where eager's autograd fails."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from lowering_harness import LOWERED, Spy, compare, graph_of, leaf, node
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

from sot.backends import build

pytestmark = pytest.mark.parametrize("mode", LOWERED, ids=lambda mode: mode.name)


def test_convolution_batch_norm_and_dropout(mode):
    def function(x, kernel, scale, mean, variance, steps):
        steps.add_(1)
        y = F.batch_norm(F.conv2d(x, kernel), mean, variance, scale, training=True)
        y.relu_()
        return (F.dropout(F.max_pool2d(y, 2), 0.3).square().mean(),)

    def scenario(run):
        weights, state = (
            (leaf(2, 1, 3, 3), leaf(2)),
            (torch.zeros(2), torch.ones(2), torch.zeros(())),
        )
        losses = [run(torch.randn(2, 1, 6, 6), *weights, *state)[0] for _ in range(3)]
        return [grad(loss, weights) for loss in losses], state

    spy = compare(function, scenario, mode)
    assert [graph.meta["role"] for graph in spy.graphs] == ["forward", "backward"]


def test_attention_with_embedding_and_cross_entropy(mode):
    def function(tokens, table, scale, projection):
        hidden = F.layer_norm(F.embedding(tokens, table), (4,), scale)
        q, k, v = (F.gelu(hidden @ projection).chunk(3, -1)[at][None] for at in range(3))
        hidden = hidden + F.scaled_dot_product_attention(q, k, v, is_causal=True)[0]
        return (F.cross_entropy((hidden @ table.t()).flatten(0, 1), tokens.flatten()),)

    def scenario(run):
        weights = leaf(7, 4), leaf(4), leaf(4, 12)
        return grad(run(torch.randint(7, (2, 3)), *weights), weights)

    compare(function, scenario, mode)


def test_gradients_to_the_third_order(mode):
    def function(x, w):
        return ((F.silu(x @ w).tanh() * x.exp()).log_softmax(0).sum(),)

    def scenario(run):
        inputs = leaf(3, 3, dtype=torch.float64), leaf(3, 3, dtype=torch.float64)
        (loss,) = run(inputs[0] * 0.5, inputs[1])
        seen = []
        for order in (1, 2, 3):
            seen.append(grad(loss, inputs, create_graph=order < 3))
            loss = sum(slope.square().sum() for slope in seen[-1])
        return seen

    compare(function, scenario, mode)


def test_gradient_penalty_joins_the_loss(mode):
    def scenario(run):
        x, w = leaf(3), leaf(3)
        (y,) = run(x, w)
        (slope,) = grad(y.sum(), x, create_graph=True)
        by_output = grad(slope.sum(), y, retain_graph=True)
        (y.sum() + slope.square().sum()).backward()
        return x.grad, w.grad, by_output

    compare(lambda x, w: (((x * w).sin() * w).exp(),), scenario, mode)


def test_differentiating_inside_the_graph(mode):
    def function(x, w):
        hidden = x * w
        slope = node(x, grad, (hidden.sin().sum(),), (hidden,), create_graph=True)[0]
        return (slope.square().sum(),)

    def scenario(run):
        w = leaf(3)
        return grad(run(torch.randn(3), w), w)

    assert "sin" in compare(function, scenario, mode).targets("forward")


@pytest.mark.parametrize("view", [False, True])
def test_one_output_feeds_another(mode, view):
    def function(x):
        hidden = (x * 3).view(-1) if view else x * 3
        return (hidden, hidden.square().sum())

    def scenario(run):
        x, fired = leaf(2, 2), []
        hidden, loss = run(x)
        direct = grad(loss, hidden, retain_graph=True)
        hidden.register_hook(lambda gradient: fired.append(gradient) or gradient.clamp(-1, 1))
        loss.backward()
        return direct, fired, x.grad

    spy = compare(function, scenario, mode)
    assert [graph.meta["role"] for graph in spy.graphs].count("forward") == 2


def test_outputs_reach_only_what_they_depend_on(mode):
    def scenario(run):
        a, b, fired = leaf(2), leaf(2), []
        between = b.exp()
        between.register_hook(fired.append)
        first, second, _ = run(a, between)
        first.backward()
        before = b.grad, len(fired)
        second.backward()
        return before, a.grad, b.grad

    compare(lambda a, b: (a.sin().sum(), b.cos().sum(), (a * b).argmax()), scenario, mode)


def test_shared_intermediate_is_differentiated_once(mode):
    def function(x):
        shared = x.sin()
        return (shared.sum(), (shared * 2).sum())

    def scenario(run):
        x = leaf(2)
        return grad(sum(run(x)), x)

    assert compare(function, scenario, mode).targets("backward").count("cos") == 1


def test_partial_passes_free_and_check_only_their_part(mode):
    def scenario(run):
        a, b = leaf(2), leaf(2)
        (loss,) = run(a, b)
        first = grad(loss, a)
        with torch.no_grad():
            a.add_(1)
        return first, grad(loss, b)

    spy = compare(lambda a, b: (a.sin().sum() + b.exp().sum(),), scenario, mode)
    assert spy.targets("backward").count("cos") == 1


def test_frozen_inputs_cost_nothing(mode):
    def scenario(run):
        w = leaf(2, 2)
        return grad(run(torch.randn(2, 2), w), w)

    spy = compare(lambda x, w: ((x.sin() @ w).sum(),), scenario, mode)
    assert spy.targets("backward").count("mm") == 1
    assert "cos" not in spy.targets()


@pytest.mark.parametrize(
    ("function", "retain", "raises"),
    [
        (lambda x: (x.sin().sum(),), False, True),
        (lambda x: (x.sin().sum(),), True, False),
        (lambda x: ((x * 2).sum(),), False, True),
        (lambda x: ((x + 2).sum(),), False, False),
    ],
)
def test_second_backward(mode, function, retain, raises):
    def scenario(run):
        x = leaf(2)
        (loss,) = run(x)
        return grad(loss, x, retain_graph=retain), grad(loss, x)

    compare(function, scenario, mode, raises=raises)


@pytest.mark.parametrize(
    ("operation", "changed", "raises"),
    [
        (torch.sin, "input", True),
        (torch.sin, "output", False),
        (torch.relu, "input", False),
        (torch.relu, "output", True),
        (lambda x: x.softmax(0), "input", False),
        (lambda x: x.softmax(0), "output", True),
    ],
)
def test_changing_a_tensor_before_backward(mode, operation, changed, raises):
    def scenario(run):
        x = leaf(3)
        given = x * 1
        (y,) = run(given)
        (given if changed == "input" else y).mul_(-2)
        return grad(y, x, torch.randn(3))

    compare(lambda x: (operation(x),), scenario, mode, raises=raises)


def test_write_to_a_saved_intermediate_raises(mode):
    def function(x):
        y = x.exp()
        y.add_(1)
        return (y.sum(),)

    compare(function, lambda run: run(leaf(2))[0].backward(), mode, refused=1, raises=True)


def test_write_through_an_aliased_input_raises(mode):
    def function(w, a, b):
        loss = (w * a).sum()
        b.add_(1)
        return (loss,)

    def scenario(run):
        data = torch.ones(2)
        run(leaf(2), data, torch.ones(2))[0].backward()
        run(leaf(2), data, data[:])[0].backward()

    compare(function, scenario, mode, refused=1, raises=True)


def test_writes_that_carry_gradients(mode):
    def function(x, outer):
        y = torch.zeros_like(x)
        y.add_(x)
        y.mul_(x)
        y[0].copy_(x[1].sin())
        outer.mul_(y)
        return (y.exp(),)

    def scenario(run):
        x = leaf(2, 2)
        outer = x * 2
        (y,) = run(x, outer)
        return grad((y + outer).sum(), x)

    assert "exp" in compare(function, scenario, mode, refused=1).targets()


def test_write_to_a_leaf_raises(mode):
    run = build(graph_of(lambda x: (x.sub_(1),)), [], mode, Spy())
    for _ in range(3):
        run(torch.ones(2))
        with pytest.raises(RuntimeError, match="leaf"):
            run(leaf(2))


def test_detach_and_the_same_tensor_twice(mode):
    def scenario(run):
        x = leaf(3)
        return grad(run(x, x), x)

    compare(lambda a, b: ((a * b.detach() + a * a * b).sum(),), scenario, mode)


def test_unused_results_of_one_operator(mode):
    def function(x):
        parts = x.split(2)
        return (parts[0].sin().sum(), node(x, torch.var_mean, x)[1])

    def scenario(run):
        x = leaf(5)
        return [grad(loss, x) for loss in run(x)]

    compare(function, scenario, mode)


def test_batched_and_sparse_cotangents(mode):
    def scenario(run):
        x = leaf(3, 2)
        (y,) = run(x)
        batched = grad(y, x, torch.randn(4, 3, 2), retain_graph=True, is_grads_batched=True)
        return batched, grad(y, x, torch.eye(3, 2).to_sparse())[0].to_dense()

    compare(lambda x: (x.sin() * 2,), scenario, mode, refused=1)


def test_checkpointing_runs_at_torch_level(mode):
    def scenario(run):
        x = leaf(6)
        return grad(checkpoint(run, x, use_reentrant=False), x)

    compare(lambda x: (F.dropout(x.sin(), 0.5).sum(),), scenario, mode, refused=1)


def test_sparse_gradient_stays_at_torch_level(mode):
    def scenario(run):
        table = leaf(4, 2)
        return grad(run(torch.tensor([1, 3]), table), table)

    compare(
        lambda at, table: (F.embedding(at, table, sparse=True).sum(),), scenario, mode, refused=2
    )


def test_memory_is_freed_when_eager_frees_it(mode):
    run = build(graph_of(lambda a, b: (((a + 1).sin() * b).sum(),)), [], mode, Spy())
    unsaved, saved = leaf(2) + 1, leaf(2) + 1
    (loss,) = run(unsaved, saved)
    references = weakref.ref(unsaved.untyped_storage()), weakref.ref(saved.untyped_storage())
    del unsaved, saved
    assert references[0]() is None and references[1]() is not None
    loss.backward()
    assert references[1]() is None
