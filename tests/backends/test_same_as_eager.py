"""What every driver owes the caller. Each test runs on all of them, a real GPU included."""

import gc
import operator
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hand_graphs import assert_identical, call, codes, compare, graph_of, layer, replays
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from sot import private_torch
from sot.backends import blame
from sot.ir.checks import CheckFailed, check


def attention(x, w):
    q, k, v = (
        F.linear(F.layer_norm(x, (8,)), w).view(2, 5, 3, 2, 4).permute(2, 0, 3, 1, 4)[i]
        for i in range(3)
    )
    return x + F.gelu(
        F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
    )


def convolution(x, w):
    y = F.conv2d(x.contiguous(memory_format=torch.channels_last), w, padding=1)
    return F.max_pool2d(F.relu(y, inplace=True), 2).mean((2, 3))


MODELS = {
    "layer": (layer, (4, 4), (4, 4)),
    "attention": (attention, (2, 5, 8), (24, 8)),
    "convolution": (convolution, (2, 3, 6, 6), (4, 3, 3, 3)),
    "several results": (lambda x, w: (x @ w).max(1), (4, 4), (4, 4)),
    "lookup": (lambda x, w: w[x.argmax(0)] + F.embedding(x.argmin(0), w), (4, 4), (4, 4)),
    "dropout": (lambda x, w: F.dropout(x @ w, 0.5) + torch.rand_like(x), (4, 4), (4, 4)),
    "empty": (layer, (0, 4), (4, 4)),
    "large": (layer, (200, 128), (128, 128)),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", MODELS)
def test_models_replay_bit_for_bit(rig, name, mode):
    function, x, w = MODELS[name]
    weight = torch.nn.Parameter(rig.randn(*w))
    with mode():
        assert compare(rig.backend, function, lambda _: (rig.randn(*x), weight)) == 4
    assert not codes()


OUTPUTS = {
    "an input": lambda x: (x, x + 1),
    "views of an input": lambda x: (x.t(), x[1:, ::2], x + 1),
    "only a view": lambda x: x[1],
    "one tensor twice": lambda x: (y := x + 1, y),
    "views of one result": lambda x: ((y := x + 1)[0], y.t(), y),
    "a view without its base": lambda x: (x + 1)[1:, 1],
    "an expanded result": lambda x: x.sum(0).expand(3, 4),
    "a detached result": lambda x: (x + 1)[1:].detach(),
    "Python values": lambda x: (x.size(0), None, "text", x.shape, x + 1),
    "a tuple": lambda x: (x + 1).split(2),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_outputs_alias_as_in_eager(rig, name):
    def inputs(turn):
        return (rig.randn(9, 4)[turn : turn + 4],)

    assert compare(rig.backend, OUTPUTS[name], inputs) == 4


def test_outputs_that_share_memory_but_not_their_history(rig):
    def function(x):
        return (y := x + 1), y.detach()[0], y.data

    assert compare(rig.backend, function, lambda _: (rig.randn(4, 4),), calls=8) > 0
    assert codes() == {"detached-output"}


LAYOUTS = {
    "transposed": lambda x: x[:4, :4].t(),
    "gapped": lambda x: x[::2, ::2],
    "expanded": lambda x: x[:1, :4].expand(4, 4),
    "offset": lambda x: x[4:, 4:],
}


def test_each_input_layout_has_its_own_replay(rig, exact_only):
    weight, layouts = rig.randn(4, 4), list(LAYOUTS.values())

    def inputs(turn):
        return layouts[turn % 4](rig.randn(8, 8)), weight

    assert compare(rig.backend, layer, inputs, calls=12) == (5 if rig.waits else 8)


def test_writes_reach_the_caller(rig):
    def update(x, w):
        x[1:].mul_(2)
        call("__setitem__", w, 0, x[1])
        return x.add_(w), x.sum()

    state = rig.randn(4, 4)
    assert compare(rig.backend, update, lambda _: (rig.randn(4, 4), state.fill_(1))) == 4


def test_running_statistics_are_updated(rig):
    def norm(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True)

    def inputs(_):
        return rig.randn(4, 3), rig.randn(3), rig.randn(3).abs()

    assert compare(rig.backend, norm, inputs) == 4


def test_a_write_is_seen_by_autograd(rig):
    run, x = rig.backend(graph_of(lambda x: x.add_(1) * 2), []), rig.randn(4)
    run(x)
    loss = (x * rig.randn(4).requires_grad_()).sum()
    run(x)
    assert replays() == 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inputs_that_begin_to_alias(rig):
    def inputs(turn):
        x, y = rig.randn(12), rig.randn(8)
        return [(x[:8], y), (y, y), (x[:8], x[4:]), (x[4:], x[:8])][turn % 4]

    assert compare(rig.backend, lambda x, y: (x.mul_(2) + y, y + 1), inputs, calls=16) >= 3


def test_weights_may_be_updated_replaced_and_moved(rig):
    graph, x = graph_of(layer), rig.randn(4, 4)
    run, weight = rig.backend(graph, []), rig.randn(4, 4)
    for turn in range(12):
        if turn % 4 == 1:
            weight.mul_(2)
        elif turn % 4 == 2:
            weight.data = rig.randn(4, 4)
        elif turn % 4 == 3:
            weight = rig.randn(4, 4)
        assert_identical(run(x, weight), graph(x, weight))
    assert replays() >= 6


def test_a_generator_of_the_callers(rig):
    generator = torch.Generator(rig.device)

    def noisy(x, g):
        return x + call(torch.randn, 4, generator=g, device=rig.device)

    assert compare(rig.backend, noisy, lambda n: (rig.randn(4), generator.manual_seed(n))) == 4


def test_a_constant_tensor_is_fresh_on_each_call(rig):
    def count(x):
        return call(torch.tensor, [1.0, 2.0], device=rig.device).add_(x)

    assert compare(rig.backend, count, lambda _: (rig.randn(2),)) == 4


def test_a_list_of_tensors(rig):
    def inputs(_):
        return [rig.randn(4), rig.randn(4)], rig.randn(4)

    def join(items, x):
        return call(torch.stack, call(operator.add, items, [x * 2])).sum(0)

    assert compare(rig.backend, join, inputs) == 4


@pytest.mark.parametrize("numbers", [[0.1, -0.0, 1e-3, float("inf"), 7.5], [3, 1, 0, -9, 2**40]])
def test_changing_numbers_share_one_replay(rig, numbers):
    def step(x, n):
        return x * (n + 1) - n, n * 2

    assert compare(rig.backend, step, lambda turn: (rig.randn(4), numbers[turn])) == 4


def test_numbers_that_a_kernel_cannot_take_run_eagerly(rig):
    numbers = [1, 2, 2**63 + 5, 3, 1e300]
    assert compare(rig.backend, lambda x, n: x * n, lambda turn: (rig.randn(4), numbers[turn])) >= 2


def test_a_float_that_shapes_the_kernels_is_not_frozen(rig):
    def drop(x, p):
        return F.dropout(x.sin(), p).cos()

    assert compare(rig.backend, drop, lambda turn: (rig.randn(8), turn / 5)) > 0
    assert codes() == {"changing-float"}


def test_an_int_that_is_a_size_joins_the_key(rig, exact_only):
    def head(x, n):
        return x[:n] * n + call(torch.full, (n,), n, device=rig.device)

    assert compare(rig.backend, head, lambda turn: (rig.randn(8), 2 + turn % 2), calls=10) == (
        6 if rig.waits else 7
    )


def test_checks_fail_as_in_eager(rig):
    def guarded(x, n):
        call(check, x.size(0) > n, True)
        return x + 1

    run, x = rig.backend(graph := graph_of(guarded), []), rig.randn(4)
    for n in (1, 2, 3):
        run(x, n)
    assert replays() == 2
    with pytest.raises(CheckFailed) as failure:
        run(x, 4)
    assert blame(failure.value, graph).target is check


def test_modes_may_alternate(rig):
    graph, x, weight = graph_of(layer), rig.randn(4, 4), torch.nn.Parameter(rig.randn(4, 4))
    run = rig.backend(graph, [])
    for mode in [torch.inference_mode, torch.no_grad, torch.enable_grad] * 4:
        with mode():
            assert_identical(run(x, weight), graph(x, weight))
    assert replays() == (7 if rig.waits else 9)
    run(x, weight)[0].sum().backward()
    assert weight.grad is not None


def test_autocast_with_its_weight_cache_filled(rig):
    graph, x, weight = graph_of(layer), rig.randn(4, 4), torch.nn.Parameter(rig.randn(4, 4))
    run = rig.backend(graph, [])
    for dtype in [torch.bfloat16, torch.float16, None] * 3:
        with torch.no_grad(), torch.autocast(rig.device, dtype, enabled=dtype is not None):
            want = graph(x, weight.mul_(2))
            assert_identical(run(x, weight), want)
            assert torch.is_autocast_cache_enabled()
    assert replays() == (4 if rig.waits else 6)


def test_mode_switches_take_effect_even_when_unbalanced(rig):
    def frozen(x, w):
        y = x @ w
        call(private_torch.set_grad_enabled, False)
        return y, layer(y, w)

    graph, x, weight = graph_of(frozen), rig.randn(4, 4), torch.nn.Parameter(rig.randn(4, 4))
    run = rig.backend(graph, [])
    for _ in range(3):
        with torch.enable_grad():
            tracked, untracked = run(x, weight)
            assert not torch.is_grad_enabled()
        assert tracked.requires_grad and not untracked.requires_grad
        assert_identical(untracked, layer(x @ weight, weight).detach())
    assert replays() == 2


class Counting(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls += function is torch.Tensor.tanh
        return function(*args, **(kwargs or {}))


class Marked(torch.Tensor):
    pass


def test_what_a_replay_would_bypass_runs_eagerly(rig):
    run, x, weight = rig.backend(graph_of(layer), []), rig.randn(4, 4), rig.randn(4, 4)
    for _ in range(2):
        run(x, weight)
    assert replays() == 1
    for _ in range(3):
        with Counting() as mode:
            run(x, weight)
        assert mode.calls == 1
        assert type(run(x.as_subclass(Marked), weight)[0]) is Marked
        assert torch.equal(run(torch._neg_view(x), weight)[0], layer(-x, weight))
        torch.testing.assert_close(torch.vmap(lambda r: run(r, weight))(x)[0], layer(x, weight))
        with forward_ad.dual_level():
            (dual,) = run(forward_ad.make_dual(x, x), weight)
            assert forward_ad.unpack_dual(dual).tangent is not None
    assert replays() == 1
    assert codes() == {"mode", "tensor-kind"}


def test_values_read_on_the_host_split_the_graph(rig):
    def select(x):
        y = x.sin() * 2
        return (y[y > 0].sum() + y.cos()) * y.max().item()

    assert compare(rig.backend, select, lambda _: (rig.randn(8),), calls=8) > 8
    assert codes() >= {"dynamic-shape", "host-read"}


def test_an_unknown_function_runs_on_every_call(rig):
    log = []

    def spy(x):
        log.append(x.sum().item())
        return x

    assert compare(rig.backend, lambda x: call(spy, x + 1) * 2, lambda _: (rig.randn(4),)) == 6
    assert log[:5] == log[5:]


def test_no_tensor_of_the_callers_is_kept(rig):
    run, weight, gone = rig.backend(graph_of(layer), []), rig.randn(4, 4), []
    gc.disable()
    try:
        for _ in range(3):
            (y,) = run(x := rig.randn(4, 4), weight)
            gone += [weakref.ref(t.untyped_storage()) for t in (x, y, weight)]
        del x, y, weight
        assert replays() == 2 and not any(ref() is not None for ref in gone)
    finally:
        gc.enable()


def test_threads_share_a_graph(rig):
    run, weight = rig.backend(graph_of(layer), []), rig.randn(16, 16)
    inputs = [rig.randn(4 + turn % 2, 16) for turn in range(120)]
    with ThreadPoolExecutor(8) as pool:
        for _ in range(3):  # Recording may take a whole round.
            got = list(pool.map(lambda x: run(x, weight), inputs))
            assert_identical(got, [(layer(x, weight),) for x in inputs])
    assert replays() > 0
