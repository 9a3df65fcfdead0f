"""Random differentiable programs, with views and writes, under random uses of their outputs."""

import random

import pytest
import torch
import torch.nn.functional as F
from fuzzing import seeds
from hand_graphs import call, graph_of

from sot import backends, private_torch, report

SEEDS = seeds("REPLAY_FUZZ_PROGRAMS", 25)
CALLS = 7


def _without_grad(x, y):
    call(private_torch.set_grad_enabled, False)
    result = x * y
    call(private_torch.set_grad_enabled, True)
    return result


def _assign(x, y):
    call("__setitem__", x, 0, y[1])
    return x


def _slope(x, y):
    point = x.detach().clone()
    call("requires_grad_", point)
    return call(torch.autograd.grad, (point * y.clone()).sin().sum(), point, create_graph=True)[0]


OPERATIONS = [
    *[lambda x, y: x * y, lambda x, y: x + y, lambda x, y: x @ y, lambda x, y: x.tanh()] * 2,
    *[lambda x, y: x.sin(), lambda x, y: x - 1, lambda x, y: x.clone(), lambda x, y: x.softmax(0)],
    *[lambda x, y: x.t(), lambda x, y: x.view_as(y), lambda x, y: x.contiguous()],
    *[lambda x, y: x.detach(), lambda x, y: x[0].expand(2, 2), lambda x, y: x.max(0)[0] + y],
    *[lambda x, y: (x * 1).relu_(), lambda x, y: x.add_(y), lambda x, y: x.mul_(0.5), _assign],
    lambda x, y: call(torch.cat, [x, y]).chunk(2)[1],
    lambda x, y: call(F.dropout, x, 0.3),
    lambda x, y: x[(y > -99).nonzero()[:2, 1]],
    _without_grad,
    _slope,
]


def program(seed, *inputs):
    choose, values = random.Random(seed), list(inputs)
    for _ in range(choose.randint(2, 9)):
        operands = choose.choice(values[-3:]), choose.choice(values)
        values.append(choose.choice(OPERATIONS)(*operands))
    return values[-1], *choose.sample(values, choose.randint(0, 3))


def attempt(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        return "freed" if "second time" in str(error) else "raised"


def use(run, seed, device):
    """One call, and what a program might then do. Yields all that it sees."""
    choose = random.Random(seed)
    leaves = [torch.randn(2, 2, dtype=torch.float64, device=device) for _ in range(3)]
    inputs = [leaves[0].requires_grad_(), leaves[1].clone(), leaves[2].requires_grad_()]
    inputs[0] = inputs[0].exp() if seed // 3 % 2 else inputs[0]
    outputs = run(*inputs)
    yield [output.clone() for output in (*outputs, *inputs)]
    tracked = [output for output in outputs if output.requires_grad]
    if not tracked:
        return
    fired = []

    def double(gradient):
        if gradient is not None:
            # In eager, another leaf may go on to take this memory for its `grad`.
            fired.append(gradient.detach().clone())
            return gradient * 2

    if choose.random() < 0.5:
        choose.choice([*tracked, inputs[0]]).register_hook(double)
    if choose.random() < 0.3:
        loss = sum(output.sin().sum() for output in tracked)
        slopes = torch.autograd.grad(loss, leaves[::2], create_graph=True, allow_unused=True)
        tracked += [slope for slope in slopes if slope is not None]
        yield slopes
        penalty = sum(t.cos().sum() for t in tracked)
        for _ in range(2):
            yield attempt(torch.autograd.grad, penalty, leaves[::2], allow_unused=True)
        return
    if choose.random() < 0.2:
        yield attempt(choose.choice([*outputs, *inputs]).mul_, 2) is None
    for retain in (True, choose.random() < 0.5, False):
        roots = choose.sample(tracked, choose.randint(1, len(tracked)))
        loss = sum(root.sin().sum() for root in roots)
        if choose.random() < 0.5:
            wanted = choose.sample([leaves[0], leaves[2], inputs[0], *tracked], 2)
            result = attempt(torch.autograd.grad, loss, wanted, None, retain, allow_unused=True)
        else:
            result = attempt(loss.backward, retain_graph=retain)
        yield result
        if isinstance(result, str):
            return  # how far a failed pass gets is not defined
        yield [leaf.grad if leaf.grad is None else leaf.grad.clone() for leaf in leaves], [*fired]


def observe(run, seed, device):
    seen = []
    for turn in range(CALLS):
        torch.manual_seed(turn)
        with torch.enable_grad():
            seen.append(attempt(list, use(run, seed * 3 + turn // 5, device)))
    return seen


def assert_same(got, want):
    if isinstance(want, list | tuple) and isinstance(got, list | tuple):
        for mine, theirs in zip(got, want, strict=False):
            assert_same(mine, theirs)
        assert len(got) == len(want)
    elif isinstance(want, torch.Tensor):
        torch.testing.assert_close(got, want)
        assert got.requires_grad == want.requires_grad
    else:
        assert got == want


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("is_fused", [False, True])
def test_random_program(request, seed, is_fused):
    rig = request.getfixturevalue("fused" if is_fused else "exact" if seed % 3 else "double")
    graph = graph_of(lambda x, y, w: program(seed, x, y, w))
    run = backends.resolve(rig.backend)(graph, [])
    assert_same(observe(run, seed, rig.device), observe(graph.forward, seed, rig.device))
    assert not [record for record in report.counters.records if record.kind == "fault"]
