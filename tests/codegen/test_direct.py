"""Products, gathers, scatters, and the kernels that are rebuilt from them."""

import math
import random
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from fused import Fused

from sot import native

aten = torch.ops.aten
CLOSE = {"rtol": 1e-5, "atol": 2e-5}


@pytest.fixture
def products(monkeypatch):
    """The limits are those of a processor without wide BLAS, whichever this one is."""
    if not native.runtime().can_multiply():
        pytest.skip("needs AVX2")
    monkeypatch.setattr(native.runtime(), "is_blas_wide", lambda: False)


def matrix(rng, *size):
    """Dense by rows or by columns, or a part of a larger one that holds NaN."""
    *batch, rows, columns = size
    flipped, margin = rng.random() < 0.5, rng.choice([0, 3])
    inner = (columns, rows) if flipped else (rows, columns)
    whole = torch.full((*batch, inner[0], inner[1] + margin), math.nan)
    view = whole[..., : inner[1]].normal_()
    return view.mT if flipped else view


@pytest.mark.parametrize("threads", [1, 3])
def test_products_of_any_layout(products, threads, use_threads):
    use_threads(threads)
    direct = 0
    for seed in range(60):
        rng = random.Random(seed)
        m, k = rng.choice([1, 2, 3, 4, 5, 7, 8, 13, 20]), rng.choice([1, 3, 8, 21, 130])
        n, batch = rng.choice([1, 3, 8, 13, 29, 77, 1030]), rng.choice([(), (), (3,)])
        bias = rng.choice([None, (n,), (*batch, m, n), (m, 1)])

        def make(seed=seed, sizes=((*batch, m, k), (*batch, k, n)), bias=bias):
            rng = random.Random(seed)
            return [matrix(rng, *size) for size in sizes] + ([torch.randn(bias)] if bias else [])

        def multiply(a, b, *bias):
            return (torch.addmm if a.dim() == 2 else torch.baddbmm)(*bias, a, b) if bias else a @ b

        direct += len(Fused(multiply, make).check(zeros=False, **CLOSE).products)
    assert direct > 35


@pytest.mark.parametrize(("rows", "kept"), [(2, 1), (16, 0)])
def test_wide_blas_gets_all_but_the_least_work(products, monkeypatch, rows, kept):
    def make():
        return torch.randn(rows, 64), torch.randn(256, 64)

    assert len(Fused(F.linear, make).check(**CLOSE).products) == 1
    monkeypatch.setattr(native.runtime(), "is_blas_wide", lambda: True)
    assert len(Fused(F.linear, make).check(**CLOSE).products) == kept


def scatter(x, i):
    x.scatter_(1, i[:2, None].expand(2, 1), x[:2].clone() + 1)
    x.index_copy_(0, i[:2], torch.zeros_like(x[:2]))
    x.scatter_add_(0, i.view(2, 2), x.clone())
    return x.index_add_(1, i, x[:, :4].clone())


MOVES = {
    "embedding": lambda x, i: (F.embedding(i.view(2, 2), x), F.embedding(i[0], x.t())),
    "index": lambda x, i: (x[i - 5], x[:, i.view(2, 2)], (x > 0)[i], x.double()[:, i]),
    "select": lambda x, i: (x.index_select(-1, i), x.t().gather(1, i.view(2, 2))),
    "scatter": scatter,
    "gradient": lambda x, i: aten.embedding_dense_backward(x[:4], i, 5, 2, False),
}


def table_and_indices():
    return torch.randn(5, 5), torch.tensor([3, 2, 3, 0])


@cache
def fused_moves():
    return {name: Fused(function, table_and_indices) for name, function in MOVES.items()}


@pytest.mark.parametrize("name", MOVES)
def test_a_move_gives_its_kernels_result(name):
    assert not fused_moves()[name].check().kernels


@pytest.mark.parametrize("name", ["embedding", "index", "select", "scatter"])
@pytest.mark.parametrize("bad", [10, -7])
def test_an_index_out_of_range_raises_eagers_error_after_eagers_writes(name, bad):
    outcomes = []
    for run in (MOVES[name], fused_moves()[name].load()):
        x, i = torch.arange(25.0).view(5, 5), torch.tensor([1, 0, bad, 2])
        with pytest.raises((IndexError, RuntimeError)) as error:
            run(x, i)
        outcomes.append((error.type, str(error.value), x.tolist()))
    assert outcomes[0] == outcomes[1]


def attend(q, k, v, mask):
    mask = mask.masked_fill(mask > 1, -math.inf)
    mask[1] = -math.inf
    flash = aten._scaled_dot_product_flash_attention_for_cpu
    return (
        flash(q, k, v, is_causal=True)[0],
        flash(q, k, v, attn_mask=mask, scale=0.3)[0],
        flash(q[:, :, :1], k, v)[0],
    )


def test_one_query_on_heads_that_share_their_keys(products):
    def function(q, k, v, mask):
        flash = aten._scaled_dot_product_flash_attention_for_cpu
        return flash(q, k, v)[0], flash(q, k, v, attn_mask=mask)[0]

    shapes = (2, 6, 1, 8), (2, 2, 7, 8), (2, 2, 7, 8), (2, 1, 1, 7)
    assert not Fused(function, lambda: list(map(torch.randn, shapes))).check().kernels


def test_causal_attention_with_a_negative_scale_stays_with_torch(products):
    def function(q):
        return aten._scaled_dot_product_flash_attention_for_cpu(q, q, q, 0, True, scale=-1.0)[0]

    assert Fused(function, lambda: torch.randn(1, 2, 5, 8)).check().kernels


def test_small_attention(products):
    def make():
        return *[torch.randn(2, n, 3, 12).transpose(1, 2) for n in (9, 11, 11)], torch.randn(9, 11)

    assert not Fused(attend, make).check(zeros=False).kernels


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_small_lstm(products):
    lstm = torch.nn.LSTM(5, 6, num_layers=2, bidirectional=True, batch_first=True)

    @torch.no_grad()
    def run(x, h, c, *weights):
        return torch.lstm(x, (h, c), weights, True, 2, 0.0, False, True, True)

    def make():
        states = torch.randn(2, 4, 3, 6)
        return torch.randn(3, 7, 5), *states, *[w.detach() for w in lstm.parameters()]

    assert not Fused(run, make).check().kernels


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_and_pooling(training):
    def block(x, weight, bias, mean, variance):
        y, *saved = aten.native_batch_norm(x, weight, bias, mean, variance, training, 0.1, 1e-5)
        y[0, 0, 0, :2] = math.nan
        return *saved, *aten.max_pool2d_with_indices(y.relu(), [2, 3], [2, 1])

    def make():
        return torch.randn(3, 4, 7, 9) + 5, *torch.randn(3, 4), torch.rand(4)

    assert not Fused(block, make).check(zeros=False).kernels
