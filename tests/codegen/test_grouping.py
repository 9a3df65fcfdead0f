"""What runs as one loop, what must not, and how loops are shared and divided among threads."""

import pytest
import torch
import torch.nn.functional as F
from fused import Fused


def randn(*sizes):
    return lambda: [torch.randn(size) for size in sizes]


def rms_norm(x, w):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * w


def adam(p, g, m, v):
    p.mul_(0.99)
    m.lerp_(g, 0.1)
    v.abs_().mul_(0.999).addcmul_(g, g, value=0.001)
    return p.addcdiv_(m, (v.sqrt() / 0.03).add_(1e-8), value=-1e-3)


def test_a_chain_with_a_row_reduction_is_one_loop_with_one_store():
    (loop,) = Fused(rms_norm, randn((2, 5, 24), 24)).check().work
    assert len(loop.written) == 1


def test_an_optimizer_step_is_one_loop():
    assert len(Fused(adam, randn(*[(9, 7)] * 4)).check().work) == 1


def test_a_reshape_does_not_divide_a_loop():
    case = Fused(lambda x, b: ((x + b).view(2, 3, 8) * 2).flatten().relu(), randn((6, 8), 8))
    assert len(case.work) == 1


def test_a_sum_over_a_broadcast_dimension_counts_every_repeat():
    assert Fused(lambda x: x.expand(3, 2, 5).sum(0), randn(5)).check().loops


def test_one_function_serves_every_size_and_number():
    def scaled(factor, rows, width):
        return (
            Fused(lambda x, w: rms_norm(x * factor, w), randn((rows, width), width)).loops[0].code
        )

    assert scaled(2.0, 3, 16) == scaled(1e-6, 50, 33)


def test_no_write_to_an_input_passes_a_kernel_that_can_fail():
    def function(x, y, i):
        x.add_(1)
        picked = y.take(i)
        x.add_(1)
        return picked

    run = Fused(function, lambda: (torch.ones(3), torch.ones(3), torch.tensor([0]))).load()
    x = torch.zeros(3)
    with pytest.raises(IndexError):
        run(x, torch.ones(3), torch.tensor([5]))
    assert x.tolist() == [1, 1, 1]


def test_random_numbers_are_eagers():
    def function(x):
        torch.rand(5)
        return F.dropout(x * 2, 0.5) + torch.randn(8) - torch.randn(8)

    assert Fused(function, randn(8)).check().loops


def test_large_loops_on_several_threads(use_threads):
    use_threads(3)

    def function(flat, x, w):
        return flat.tanh() * 2, rms_norm(x, w), x[:, 1:] + w, x.sum(0)

    assert len(Fused(function, randn(100_003, (7, 101, 130), 130)).check().loops) == 3
