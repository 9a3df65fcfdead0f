"""Seeded random graphs of views, writes and numbers, called on inputs that alias in many ways."""

import random

import pytest
import torch
from fuzzing import seeds
from hand_graphs import call, compare

SEEDS = seeds("REPLAY_FUZZ_PROGRAMS", 40)

# Each step takes two 4 x 4 tensors, an int and a float, and gives a 4 x 4 tensor.
STEPS = [
    lambda a, b, n, f: a + b,
    lambda a, b, n, f: a * f,
    lambda a, b, n, f: a.add(b, alpha=n),
    lambda a, b, n, f: (a - n) / 3,
    lambda a, b, n, f: a.float() @ b.float(),
    lambda a, b, n, f: a.t(),
    lambda a, b, n, f: a.detach(),
    lambda a, b, n, f: a.data,
    lambda a, b, n, f: a.contiguous(),
    lambda a, b, n, f: a.reshape(2, 8).view(4, 4),
    lambda a, b, n, f: a.clone(),
    lambda a, b, n, f: a.double(),
    lambda a, b, n, f: a[n].expand(4, 4) + b,
    lambda a, b, n, f: torch.cat([a, b])[n : n + 4],
    lambda a, b, n, f: torch.stack([a, b], 2).unbind(2)[1],
    lambda a, b, n, f: a.sort(0)[0],
    lambda a, b, n, f: torch.where(a > f, a, b),
    lambda a, b, n, f: torch.zeros_like(a).copy_(b),
    lambda a, b, n, f: torch.rand_like(a),
    lambda a, b, n, f: a + b[b > 0].sum(),
    lambda a, b, n, f: a * b.abs().sum().item(),
    lambda a, b, n, f: a.mul_(0.5),
    lambda a, b, n, f: a.add_(b.clone()),
    lambda a, b, n, f: a.clamp_(max=f),
    lambda a, b, n, f: torch.add(b.clone(), 1, out=a),
    lambda a, b, n, f: (call("__setitem__", a, n, f), a)[1],
    lambda a, b, n, f: (a[1:, ::2].neg_(), b)[1],
]


def program(seed):
    def function(x, y, w, n, f):
        choice, values = random.Random(seed), [x, y, w]
        for step in choice.choices(STEPS, k=choice.randint(1, 10)):
            values.append(step(*choice.choices(values[-4:], k=2), n, f))
        return (*choice.choices(values, k=2), values[-1])

    return function


@pytest.mark.parametrize("first", [0, 1])
def test_random_graphs(rig, first):
    weight, replays = rig.randn(4, 4), 0
    for seed in SEEDS[first::2]:

        def inputs(turn, seed=seed):
            x, y = rig.randn(12, 4)[turn % 3 :], rig.randn(4, 4)
            pairs = [(x[:4], y), (y, y), (x[:4], x[2:6]), (y.t(), y), (x[4:8], x[:4])]
            pair = pairs[(seed + turn // 5) % len(pairs)]
            return *pair, weight.normal_() if seed % 3 else y * 2, turn // 4, turn / 7

        try:
            replays += compare(rig.backend, program(seed), inputs, calls=8)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert replays > len(SEEDS) // 2
