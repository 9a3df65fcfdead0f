"""Backward passes that meet hooks, swapped data or freed tensors after the forward has replayed."""

import pytest
import torch
from hand_graphs import call, graph_of
from torch import nn
from torch.autograd import grad
from training_scenarios import TURNS, check, outcome, scenario

import sot
from dy2st import to_static

later = scenario(replays=3, exact=False, listed=False)


def leaf(*size):
    return torch.randn(size or (3,), requires_grad=True)


@later
def penalty_through_an_output_hook(wrap):
    run, seen = wrap(lambda x, w: ((x * w).sin() * 2).tanh()), []
    for _ in range(TURNS):
        x, w = leaf().double(), leaf().double()
        y = run(x, w)
        y.register_hook(torch.neg)
        (slope,) = grad(y.square().sum(), x, create_graph=True)
        seen.append(grad(slope.square().sum(), (w, y), retain_graph=True))
        (curve,) = grad(slope.square().sum(), x, create_graph=True)
        seen.append(grad(curve.square().sum(), w))
    return seen


@later
def penalty_skips_the_hooks_that_it_does_not_reach(wrap):
    model, seen = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), []
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    run = wrap(model)
    for _ in range(TURNS):
        model.zero_grad()
        (slope,) = grad(run(x := leaf(5, 3)).sum(), x, create_graph=True)
        slope.square().sum().backward()
        seen.append([parameter.grad for parameter in model.parameters()])
    return seen


@later
def second_passes_that_raise(wrap):
    scaled, curved, seen = wrap(lambda x: x * 2 + 1), wrap(lambda x: x.sin().exp()), []
    for _ in range(TURNS):
        loss = scaled(x := leaf()).sum()
        seen += [outcome(grad, loss, x) for _ in range(2)]
        (slope,) = grad(loss := curved(x).sum(), x, create_graph=True)
        seen += [outcome(grad, value, x) for value in (slope.sum(), slope.sum(), loss)]
    return seen


@later
def outputs_stay_connected_after_a_backward_inside(wrap):
    w = leaf()

    @wrap
    def step(x):
        error = (x * w).sin()
        total = error.sum()
        loss = total + w.square().sum()
        loss.backward()
        return loss, total, error

    seen = []
    for _ in range(TURNS + 2):
        w.grad = None
        loss, total, error = step(torch.randn(3))
        total.register_hook(torch.neg)
        seen += [grad(loss, (total, error)), outcome(grad, loss, w), w.grad]
    return seen


@later
def data_assigned_before_the_backward(wrap):
    run, seen = wrap(lambda x, w, mask: ((x @ w.t()).sin() * w * mask[0]).cos()), []
    for turn in range(TURNS):
        x, w, mask = leaf(3, 3), leaf(3, 3), torch.randn(1, 3)
        loss = run(x, w, mask).sum()
        w.data, mask.data = torch.randn(3, 3).t(), torch.randn(1, 3)
        seen.append(grad(loss, (x, w), create_graph=turn == TURNS - 1))
    return seen


@pytest.mark.parametrize(
    "program",
    [
        penalty_through_an_output_hook,
        penalty_skips_the_hooks_that_it_does_not_reach,
        second_passes_that_raise,
        outputs_stay_connected_after_a_backward_inside,
        data_assigned_before_the_backward,
    ],
)
def test_on_each_driver(rig, program):
    check(program, rig)


@pytest.mark.parametrize("ir_mode", ["ATEN", "PRIM"])
@pytest.mark.parametrize(
    "program", [penalty_through_an_output_hook, data_assigned_before_the_backward]
)
def test_in_the_lower_ir_modes(host, program, ir_mode):
    with sot.ir_mode_guard(ir_mode):
        check(program, host)


def test_a_penalty_alone_runs_no_hook_of_what_it_does_not_depend_on(rig):
    def critic(x, shift, weight, bias):
        return (x @ weight).tanh().sum(1) + bias + shift

    def observe(function):
        torch.manual_seed(0)
        source, weight, bias = (
            torch.randn(3, 3, device=rig.device).requires_grad_() for _ in "abc"
        )
        fired = []
        bias.register_hook(lambda gradient: fired.append("bias"))
        for _ in range(6):
            x, shift = source * 2, source.sum(1)
            x.register_hook(lambda gradient: fired.append("x"))
            shift.register_hook(lambda gradient: fired.append("shift"))
            (slope,) = torch.autograd.grad(
                function(x, shift, weight, bias).sum(), x, create_graph=True
            )
            slope.square().sum().backward()
        return fired, source.grad, weight.grad, bias.grad

    want, got = observe(critic), observe(to_static(critic, backend=rig.backend))
    assert got[0] == want[0] == ["x"] * 12 and sot.stats().replays
    torch.testing.assert_close(got[1:], want[1:], rtol=1e-4, atol=1e-4)


def test_a_recording_does_not_make_a_write_legal_that_eager_refuses(rig):
    def function(y, w):
        view = y.view_as(y)
        call("__setitem__", view, 0, w[1])
        return view.mul_(0.5)

    graph = graph_of(function)
    for run in (graph.forward, *[sot.backends.resolve(rig.backend)(graph, [])] * 4):
        y, w = torch.ones(2, 2, device=rig.device), torch.ones(2, 2, device=rig.device)
        with pytest.raises(RuntimeError, match="leaf"):
            run(y, w.requires_grad_())


def test_a_second_pass_raises_for_what_only_an_inner_leaf_needs(rig):
    def function(w):
        inner = w.detach().clone().requires_grad_()
        return (inner.sin() + w).sum()

    run = to_static(function, backend=rig.backend)
    for _ in range(5):
        loss = run(torch.ones(3, device=rig.device, requires_grad=True))
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
    assert sot.stats().replays


@pytest.mark.parametrize(("freed", "cause"), [(0, "inplace"), (1, "second time")])
def test_a_pass_with_two_faults_names_the_one_that_eager_meets_first(rig, freed, cause):
    def function(w):
        return w.exp(), w.tanh()

    for run in (function, *[to_static(function, backend=rig.backend)] * 5):
        outputs = run(torch.ones(3, device=rig.device, requires_grad=True))
        outputs[freed].sum().backward()
        outputs[1 - freed].mul_(2)
        with pytest.raises(RuntimeError, match=cause):
            sum(outputs).sum().backward()
    assert sot.stats().replays


def test_two_leaves_get_gradients_with_memory_of_their_own(rig):
    def function(a, b):
        return torch.cat([a + b.view(2, 2), a.detach()]).sin().sum()

    run = to_static(function, backend=rig.backend)
    for _ in range(5):
        found = []
        for version in (function, run):
            a, b = (torch.ones(s, device=rig.device, requires_grad=True) for s in [(2, 2), (4,)])
            for _ in range(2):
                version(a, b).backward()
            found.append([a.grad, b.grad])
        torch.testing.assert_close(found[1], found[0])
    assert sot.stats().replays


def test_a_write_to_an_output_that_is_a_view_drops_its_hooks(rig):
    run = to_static(lambda w: w.sin().t(), backend=rig.backend)
    for _ in range(5):
        w = torch.ones(2, 2, device=rig.device, requires_grad=True)
        view = run(w)
        view.register_hook(lambda gradient: gradient * 5)
        view.mul_(2).sum().backward()
        torch.testing.assert_close(w.grad, 2 * w.detach().cos())
    assert sot.stats().replays


@pytest.mark.parametrize("spread", [lambda t: t[0].expand(3, 3), lambda t: t.unfold(0, 2, 1)])
def test_a_write_to_an_output_whose_elements_overlap(rig, spread):
    def function(w):
        return spread(w.sin() * 2)

    run = to_static(function, backend=rig.backend)
    for _ in range(6):
        w, gradients = torch.randn(3, 3, device=rig.device, requires_grad=True), []
        for view in run(w), function(w):
            view[0] = w.sum()
            gradients += grad(view.square().sum(), w)
        torch.testing.assert_close(*gradients)
    assert sot.stats().replays
