"""What a fused replay does beside its values: to memory, versions, warnings and the process."""

import os
import signal
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from hot_calls import any_graph, heat, hot  # noqa: F401

import sot
from dy2st import to_static

pytestmark = pytest.mark.usefixtures("any_graph")


def windows(*starts):
    """Tensors on one memory, each with a storage of its own."""
    memory = bytearray(4 * 32)
    return [torch.frombuffer(memory, dtype=torch.float32, count=8, offset=4 * s) for s in starts]


def growth(a, b):
    before = (b * 2).sum()
    a.add_(1)
    return (b * 2).sum() - before


def test_a_write_is_seen_through_another_storage():
    run = hot(growth, *windows(0, 8))
    for starts, want in {(0, 0): 16, (0, 5): 6, (7, 0): 2}.items():
        assert run(*windows(*starts)) == want
    assert "aliased-inputs" in [record.code for record in sot.stats().records]
    before = sot.stats().replays
    assert run(*windows(8, 0)) == 0 and sot.stats().replays == before + 1


def test_inputs_that_are_only_read_may_overlap():
    def accumulate(total, a, b):
        return total.add_(a * b + 1)

    hot(accumulate, *windows(16, 0, 1))


@pytest.mark.parametrize("table_first", [True, False])
def test_a_failed_call_advances_only_the_versions_of_what_it_wrote(table_first):
    def accumulate(early, late, table, rows):
        early.add_(1)
        late.add_((table[rows] * 2 if table_first else (table * 2)[rows]).sum())

    early, late, table = torch.ones(3), torch.ones(3), torch.ones(5, 3)
    run = hot(accumulate, early, late, table, torch.tensor([1]))
    weight = torch.ones(3, requires_grad=True)
    spoilt, intact = (weight * early).sum(), (weight * late).sum()
    with pytest.raises(IndexError):
        run(early, late, table, torch.tensor([9]))
    intact.backward()
    assert torch.equal(weight.grad, late)
    with pytest.raises(RuntimeError, match="inplace"):
        spoilt.backward()


@pytest.mark.parametrize("noisy", [F.softmax, lambda x: x[:1].std(0)], ids=["python", "kernel"])
def test_a_warning_that_is_an_error_stops_the_call_in_its_place(noisy):
    def work(x, before, after):
        before.add_(1)
        y = noisy(x * 2)
        after.add_(1)
        return y

    x, before, after = torch.ones(2, 3), torch.zeros(()), torch.zeros(())
    with warnings.catch_warnings(action="ignore"):
        run = hot(work, x, before, after)
        warnings.simplefilter("error", DeprecationWarning)
        heat(lambda: run(x, before, after))
        warnings.simplefilter("error", UserWarning)
        for _ in range(4):
            with pytest.raises(UserWarning):
                run(x, before, after)
    assert before - after == 4


def test_long_rows_fit_a_small_stack():
    def rows(x):
        y = F.layer_norm((x * 2).softmax(-1) + x, (16384,))
        return y.log_softmax(-1) * 2 + x * 3 + 1 - x

    x, seen = torch.randn(2, 16384), []
    run, previous = hot(rows, x), threading.stack_size(128 << 10)
    try:
        (thread := threading.Thread(target=lambda: seen.append(run(x)))).start()
        thread.join()
    finally:
        threading.stack_size(previous)
    torch.testing.assert_close(seen, [rows(x)], rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("rows", [128, 512])
def test_a_forked_child_and_its_parent_go_on(use_threads, rows):
    use_threads(2)
    x = torch.ones(rows, 256)
    run = hot(lambda x: (x * 2 + 1).relu() * x, x)
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(10)
            os._exit(int(run(x)[-1, -1] != 3))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert (run(x) == 3).all() and torch.get_num_threads() == 2


@pytest.mark.parametrize("in_grad_mode", [True, False])
def test_a_view_that_eager_protects_refuses_a_differentiable_write(in_grad_mode):
    def parts(x):
        y = x * 2 + 1
        if in_grad_mode:
            return y.chunk(2)[0], y[1:]
        with torch.no_grad():
            protected = y[:2]
        return protected, y[1:]

    x, weight = torch.ones(4), torch.ones((), requires_grad=True)
    protected, plain = hot(parts, x)(x)
    with pytest.raises(RuntimeError, match="view"):
        protected.mul_(weight)
    assert plain.mul_(weight).requires_grad


def test_a_hot_backward_reads_the_weights_that_eager_would():
    """A view of a weight stays on the memory that the forward saw, and the weight itself moves."""
    layers = [torch.nn.Linear(4, 4) for _ in range(6)]
    gain, x = torch.randn(4, requires_grad=True), torch.randn(2, 4, requires_grad=True)

    def model(x):
        for layer in layers:
            x = layer(x).tanh() * gain
        return x

    def slope(forward):
        swapped = [layers[3].weight, gain]
        loss, real = forward(x).sum(), [weight.data for weight in swapped]
        for weight in swapped:
            weight.data = weight.data * 3
        (found,) = torch.autograd.grad(loss, x)
        for weight, data in zip(swapped, real, strict=True):
            weight.data = data
        return found

    run = to_static(model)
    heat(lambda: slope(run), fused="tanh_backward")
    torch.testing.assert_close(slope(run), slope(model))
