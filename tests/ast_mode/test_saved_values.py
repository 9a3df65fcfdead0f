"""A saved program gives eager's result for each input that it accepts, in any process."""

import math

import pytest
import torch
from torch import nn

import dy2st
from dy2st import InputSpec, WholeGraphError

CONV = nn.Conv1d(4, 2, 3, stride=2, padding=1)


@pytest.fixture
def reloaded(tmp_path):
    def reloaded(function, shape=(None, 4), dtype=torch.float32):
        dy2st.save(function, tmp_path / "m.pt2", [InputSpec(shape, dtype)])
        return dy2st.load(tmp_path / "m.pt2")

    return reloaded


def averages_in_a_branch(x):
    rows = x[1:] if x.sum() > 0 else -x[:-1]
    return rows.sum(0) / max(len(x) - 1, 1)


@pytest.mark.parametrize(
    "function",
    [
        averages_in_a_branch,
        lambda x: x.sum(0) / max(len(x), 1),
        lambda x: (x.topk(min(len(x), 2), 0)[0], abs(len(x) - 2), len(x[:1])),
        lambda x: (x[1:] - x[:-1], x[:2], x[2:], x.t().contiguous().view(-1)),
        lambda x: (y := CONV(x.t()[None])) * y.shape[-1],
        lambda x: x[:, :1].squeeze().sigmoid(),
        lambda x: (x @ x.t()).expand(2, -1, -1) if x.sum() > 0 else x.new_ones(2, len(x), len(x)),
        lambda x: x * torch.arange(len(x))[:, None],
        lambda x: x + 1 if x.shape == (1, 4) else x - 1,
    ],
)
def test_small_sizes(function, reloaded):
    loaded = reloaded(function)
    for rows in (6, 3, 2, 1):
        torch.testing.assert_close(loaded(x := torch.randn(rows, 4)), function(x))
    try:
        found = loaded(empty := torch.randn(0, 4))
    except (RuntimeError, AssertionError):
        return
    torch.testing.assert_close(found, function(empty))


def flattens_carefully(x):
    if not x.is_contiguous():
        x = x.contiguous()
    return x.view(-1), x.as_strided([2, 2], x.stride())


def writes_to_a_dense_copy(x):
    return x.contiguous().add_(1).view(-1), x * 1


def writes_to_its_input(x):
    return x.mul_(2).contiguous().view(-1)


def asks_in_a_loop(x):
    total = x[0] * 0
    for row in x:
        total = total + (row if row.is_contiguous() else -row)
    return total


def layouts():
    base = torch.arange(60.0)
    yield from (base[:20].view(5, 4), base[:20].view(4, 5).t(), base[:40].view(5, 8)[:, ::2])
    yield from (base[4:24].view(5, 4), base[:4].view(1, 4))


@pytest.mark.parametrize("shape", [(None, 4), (5, 4)])
@pytest.mark.parametrize(
    "function",
    [
        flattens_carefully,
        writes_to_a_dense_copy,
        writes_to_its_input,
        asks_in_a_loop,
        lambda x: x + 1 if x.is_contiguous() else x - 1,
        lambda x: x.view(-1) if x.is_contiguous() else x.t().reshape(-1),
        lambda x: x + 1 if (x * 2).t().is_contiguous() else x - 1,
        lambda x: x + 1 if x.stride(-1) == 1 else x - 1,
        lambda x: (x.stride(), x.storage_offset(), x.as_strided([2, 2], [1, 1])),
    ],
)
def test_strided_inputs(function, shape, reloaded):
    loaded = reloaded(function, shape)
    for ours, theirs in zip(layouts(), layouts(), strict=True):
        if shape[0] in (None, len(ours)):
            torch.testing.assert_close((loaded(ours), ours), (function(theirs), theirs))


@pytest.mark.parametrize("shape", [(None, 4), (5, 4)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.stride(0),
        lambda x: x * x.is_contiguous(),
        lambda x: x * x.t().contiguous().stride(1) * x.stride(0),
        lambda x: (x + 1).as_strided([1, 2], (x + 1).stride()),
        lambda x: x[0] if x.is_contiguous() else x,
    ],
)
def test_other_strides_that_would_be_wrong_raise(function, shape, reloaded):
    loaded = reloaded(function, shape)
    for rows in [5] if shape[0] else [5, 2, 1]:
        torch.testing.assert_close(loaded(x := torch.randn(rows, 4)), function(x))
    with pytest.raises(RuntimeError, match="reads strides"):
        loaded(torch.randn(4, 5).t())


def writes_and_asks_in_a_branch(x):
    if x.sum() > 0:
        x *= x.stride(0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x if x.sum() > 0 else -x).stride(),
        lambda x: (x if x.sum() > 0 else -x).as_strided([2], [1]),
        writes_and_asks_in_a_branch,
    ],
)
def test_the_strides_of_what_a_branch_copies_are_refused(function, reloaded):
    with pytest.raises(WholeGraphError, match="relies on.* strides"):
        reloaded(function)


def test_a_conjugate_input_is_seen_as_one(reloaded):
    def function(x):
        return x * 2, int(x.is_conj()), int(torch.is_conj(x))

    loaded, x = reloaded(function, dtype=torch.complex64), torch.randn(3, 4, dtype=torch.complex64)
    torch.testing.assert_close([loaded(x), loaded(x.conj())], [function(x), function(x.conj())])


def test_conjugates(reloaded):
    class Rotation(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(4, dtype=torch.complex64).conj())
            self.register_buffer("negated", torch.randn(4, dtype=torch.complex64).conj().imag)

        def forward(self, x):
            return x * self.weight * mirrored * phase.abs() + self.negated

    def writes(x):
        return x * phase.mul_(2) * mirrored

    phase = torch.randn(4, dtype=torch.complex64)
    model, mirrored, x = Rotation(), phase.conj(), torch.randn(3, 4)
    torch.testing.assert_close(reloaded(model)(x), model(x))
    with pytest.raises(WholeGraphError, match="conjugate view"):
        reloaded(writes)


@pytest.mark.parametrize("saved_with", [torch.float32, torch.float64])
def test_the_default_dtype_is_that_of_the_save(saved_with, reloaded):
    def function(n):
        chosen = n * 0.1 if n.sum() > 0 else torch.zeros(len(n), 4) + 0.3
        return chosen, n / 7, n.sin(), n * 1j, torch.where(n > 0, 0.1, n), torch.linspace(0, 1, 4)

    inputs = [torch.full((2, 4), value) for value in (3, -3)]
    try:
        torch.set_default_dtype(saved_with)
        loaded, expected = reloaded(function, dtype=torch.int64), list(map(function, inputs))
        torch.set_default_dtype(torch.float64 if saved_with is torch.float32 else torch.float32)
        torch.testing.assert_close(list(map(loaded, inputs)), expected, rtol=0, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


def takes_the_third_turn(x):
    turns = []
    while x > 0:
        x = x - 1
        turns.append(x)
    return turns[2]


@pytest.mark.parametrize(
    ("function", "bad", "words"),
    [
        (lambda x: x * (1 / (x.item() - 1)), 1.0, "ZeroDivisionError"),
        (lambda x: x * math.sqrt(x.item() + 1), -2.0, "domain"),
        (lambda x: x * math.exp(x.item()), 1000.0, "range"),
        (lambda x: x * int(x), math.nan, "OverflowError"),
        (lambda x: x * (int(x) * int(x) % 7), 2.0**40, "64 bits"),
        (takes_the_third_turn, 2.0, "IndexError"),
    ],
)
def test_python_numbers_raise_and_do_not_go_wrong(function, bad, words, reloaded):
    loaded = reloaded(function, ())
    torch.testing.assert_close(loaded(torch.tensor(4.0)), function(torch.tensor(4.0)))
    with pytest.raises(RuntimeError, match=words):
        loaded(torch.tensor(bad))
