"""Random programs keep agreeing with eager and with fresh recordings as two sizes change."""

import random

import any_size
import pytest
import torch
from fuzzing import seeds
from torch.nn import functional as F


def written(x, y):
    z = x.clone()
    z[..., : y.shape[-1]] += y
    return z


STEPS = [
    *(lambda x, y: x + y, lambda x, y: x * y.tanh(), lambda x, y: torch.where(x > 0, x, y)),
    *(lambda x, y: x @ y, lambda x, y: x @ y.mT / 4, lambda x, y: x.mT @ y / 4, written),
    *(lambda x, y: torch.cat([x, y]), lambda x, y: torch.cat([x, y], -1)),
    *(lambda x, y: torch.stack([x, y], 1), lambda x, y: x.expand_as(y), lambda x, y: x.view_as(y)),
    *(lambda x, y: x[: len(y)], lambda x, y: x[..., -y.shape[-1] :], lambda x, y: x[len(y) // 2]),
    *(lambda x, y: x[1:], lambda x, y: x[..., :5], lambda x, y: x[..., ::2], lambda x, y: x[-3:]),
    *(lambda x, y: x.mT, lambda x, y: x.movedim(0, -1), lambda x, y: x.contiguous()),
    *(lambda x, y: x.flatten(), lambda x, y: x.flatten(-2), lambda x, y: x.reshape(2, -1)),
    *(lambda x, y: x[None], lambda x, y: x[..., None], lambda x, y: x.squeeze()),
    *(lambda x, y: x.diagonal(1), lambda x, y: x.unfold(0, 2, 2), lambda x, y: x.chunk(2, -1)[-1]),
    *(lambda x, y: x.sum(0), lambda x, y: x.mean(-1, keepdim=True), lambda x, y: x.amax(-1)),
    *(lambda x, y: x.softmax(-1), lambda x, y: x.log_softmax(0), lambda x, y: x.cumsum(-1)),
    *(lambda x, y: F.layer_norm(x, x.shape[-1:], eps=0.1), lambda x, y: F.gelu(x)),
    *(lambda x, y: x / y.numel(), lambda x, y: x * len(y) ** -0.5, lambda x, y: x + len(y) % 3),
    *(lambda x, y: F.pad(x, (0, -x.shape[-1] % 4)), lambda x, y: x.repeat(2, 1)),
    lambda x, y: x.tril(),
    *(lambda x, y: x + torch.arange(x.shape[-1]) / 8, lambda x, y: x.new_ones(len(y), 3)),
    lambda x, y: x[torch.arange(len(y)) % len(x)],
    lambda x, y: x.index_add(0, torch.arange(len(y)) // 2, y),
    lambda x, y: x.topk(min(3, x.shape[-1])).values.sum(-1),
    lambda x, y: x + torch.rand_like(x).sum(),
]  # fmt: skip


def inputs(n, m, gap, grad):
    tensors = (
        torch.randn(n, m + gap)[:, :m],
        torch.randn(m, 4),
        torch.randn(2, n, 4),
        torch.randn(4),
    )
    return [tensor.detach().requires_grad_(grad) for tensor in tensors]


def random_program(choose, sizes):
    """Its steps work at each of these sizes."""
    pools, steps = [inputs(*each, False) for each in sizes], []
    while len(steps) < 9:
        step, x, y = choose.choice(STEPS), *choose.choices(range(len(pools[0])), k=2)
        x = len(pools[0]) - 1 if choose.random() < 0.5 else x
        try:
            results = [step(pool[x], pool[y]) for pool in pools]
        except (IndexError, RuntimeError, TypeError, ValueError, ZeroDivisionError):
            continue
        if all(0 < result.numel() < 5000 for result in results):
            steps.append((step, x, y))
            pools = [[*pool, result] for pool, result in zip(pools, results, strict=True)]

    def program(*given):
        values = list(given)
        for step, x, y in steps:
            values.append(step(values[x], values[y]))
        return [value * 2 for value in values[-5:-1]], values[-1]

    return program


def run(seed):
    choose, order = random.Random(seed), seed % 2
    shift = choose.choice([0, 0, 1, 5])
    gap = choose.choice([0, 0, 3])
    usual = [(n, n + shift, gap) for n in choose.sample(range(6, 24, 2), 5)]
    edges = [
        (*choose.choices([0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 33], k=2), choose.choice([0, gap]))
        for _ in range(9)
    ]
    program = random_program(choose, usual)
    makers = [lambda sizes=sizes: inputs(*sizes, order > 0) for sizes in usual + edges]
    return any_size.check(program, makers, order, fused=seed % 4 > 1)


@pytest.mark.parametrize("seed", seeds("SIZES_FUZZ_PROGRAMS", 12))
def test_a_random_program(runtime, seed):
    assert run(seed).hits


def test_most_programs_get_a_general_plan(runtime):
    assert sum(bool(run(seed).general) for seed in range(0, 32, 4)) >= 6
