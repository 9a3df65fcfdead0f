"""What only a real GPU can show. `test_same_as_eager.py` runs on one too."""

import gc
import random

import pytest
import torch
import torch.nn.functional as F
from hand_graphs import assert_identical, call, codes, compare, graph_of, layer, replays

from sot import backends, flags
from sot.backends.replay import cuda, native
from sot.backends.replay.driver import Refused

pytestmark = pytest.mark.gpu


@pytest.fixture
def backend():
    native.loader.settle()
    return backends.resolve("cudagraph")


def randn(*size, device="cuda"):
    return torch.randn(size, device=device)


def hot(backend, function, *inputs):
    run = backend(graph_of(function), [])
    for _ in range(3):
        run(*inputs)
    return run


def test_convolution_with_autotuning(backend):
    weight = randn(16, 8, 3, 3)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, deterministic=True):
        count = compare(
            backend, lambda x, w: F.conv2d(x, w), lambda _: (randn(4, 8, 32, 32), weight)
        )
    assert count == 4


def test_eager_draws_between_replays(backend):
    graph, x = graph_of(lambda x: F.dropout(x, 0.5)), randn(1000)

    def draws(run):
        torch.manual_seed(0)
        return [(run(x), randn(8)) for _ in range(6)], torch.cuda.get_rng_state()

    assert_identical(draws(backend(graph, [])), draws(graph))
    assert replays() == 5


def test_tf32_may_be_toggled(backend):
    x, weight = randn(256, 256), randn(256, 256)
    run, before = hot(backend, layer, x, weight), torch.get_float32_matmul_precision()
    try:
        for precision in ["high", "highest"] * 4:
            torch.set_float32_matmul_precision(precision)
            assert torch.equal(run(x, weight)[0], layer(x, weight))
    finally:
        torch.set_float32_matmul_precision(before)


SPLIT = {
    "a host scalar": lambda x, host: x * host,
    "a copy to the host": lambda x, host: x.cpu().cuda(),
    "Python data": lambda x, host: x + call(torch.tensor, [1.0]).cuda(),
    "a list as index": lambda x, host: x[[0, 2]],
    "one element": lambda x, host: (call("__setitem__", x, (0, 0), 1.0), x)[1],
    "a mask": lambda x, host: (call("__setitem__", x, x > 0, x[0, 0] * 2), x)[1],
    "one_hot": lambda x, host: F.one_hot(x.argmax(0)).sum() + x,
    "inv": lambda x, host: torch.linalg.inv(x),
    "multinomial": lambda x, host: x.abs().multinomial(1),
}


@pytest.mark.parametrize("name", SPLIT)
def test_uncapturable_operators_split_the_graph(backend, name):
    def function(x, host):
        return SPLIT[name](x.sin(), host).cos()

    assert compare(backend, function, lambda _: (randn(4, 4), torch.rand(()))) > 0
    assert "capture-failed" not in codes()


def test_graphs_replay_in_any_order_amid_allocations_and_streams(backend):
    weight, got, want = randn(64, 64), [], []
    run, streams = backend(graph_of(layer), []), [torch.cuda.Stream(), torch.cuda.Stream()]
    inputs = [randn(rows, 64) for rows in random.Random(0).choices([8, 64, 512], k=60)]
    torch.cuda.synchronize()
    for turn, x in enumerate(inputs):
        with torch.cuda.stream(streams[turn % 2]):
            got.append(run(x, weight))
            want.append((layer(x, weight),))
    torch.cuda.synchronize()
    assert_identical(got, want)
    assert replays() > 50


def test_a_failed_capture_leaves_the_process_usable(backend):
    x = randn(4, 4)
    with pytest.raises(Refused):
        cuda.device(x.device.index).capture(lambda: torch.rand_like(x).sum().item(), [])
    torch.cuda.empty_cache()
    assert compare(backend, lambda x: x + torch.rand_like(x), lambda _: (randn(4),)) == 4


def test_a_graph_survives_the_end_of_another(backend):
    x, weight = randn(1024, 1024), randn(1024, 1024)
    run = hot(backend, layer, x, weight)
    hot(backend, layer, x, weight)
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.equal(run(x, weight)[0], layer(x, weight))


def test_inside_the_users_own_graph(backend):
    x, weight = randn(4, 4), randn(4, 4)
    run, theirs = hot(backend, layer, x, weight), torch.cuda.CUDAGraph()
    with torch.cuda.graph(theirs):
        (y,) = run(x, weight)
    x.add_(1)
    theirs.replay()
    assert torch.equal(y, layer(x, weight)) and replays() == 2


def test_capture_beside_a_pinning_data_loader(backend):
    data = torch.utils.data.DataLoader(torch.randn(400, 4), 4, num_workers=1, pin_memory=True)
    run, weight = backend(graph_of(layer), []), randn(4, 4)
    for turn, batch in enumerate(data):
        x = batch[: 1 + turn % 4].cuda()
        assert torch.equal(run(x, weight)[0], layer(x, weight))
    assert replays() > 0 and not codes()


def test_inputs_on_a_device_that_is_not_current(backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    weight = randn(4, 4, device="cuda:1")
    assert compare(backend, layer, lambda _: (randn(4, 4, device="cuda:1"), weight)) == 4


def test_memory_levels_off_and_returns(backend):
    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    run, before = backend(graph_of(lambda x: x.sin().cos()), []), reserved()
    with flags.replay_memory_guard(64):
        for length in range(1 << 20, (1 << 20) + 200):
            for _ in range(20):
                run(randn(length))
    assert reserved() - before <= 3 * (64 << 20)
    del run
    assert reserved() <= before
