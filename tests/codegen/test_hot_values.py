"""Values that a fused replay could get wrong, although random inputs would not show it."""

import pytest
import torch
import torch.nn.functional as F
from hot_calls import any_graph, assert_replays_as_eager, heat, hot  # noqa: F401
from torch import nn

from dy2st import to_static

pytestmark = pytest.mark.usefixtures("any_graph")


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 1e4), (torch.float64, 1e14)])
def test_layer_norm_of_equal_values_is_zero(dtype, scale):
    def normalise(x):
        return F.layer_norm(x * 1, (24,)) * 1

    run = hot(normalise, torch.randn(10, 24, dtype=dtype), fused="native_layer_norm")
    assert not run((torch.rand(10, 1, dtype=dtype) * scale).repeat(1, 24)).any()


def test_batch_norm_of_equal_values_is_zero():
    def normalise(x):
        return F.batch_norm(x * 1, None, None, training=True) * 1

    run = hot(normalise, torch.randn(3, 40, 7), fused="native_batch_norm")
    assert not run((torch.rand(1, 40, 1) * 1e4).repeat(3, 1, 7)).any()


def test_any_byte_but_zero_is_true():
    def use(x, mask):
        same = mask == (x > 0)
        return x * mask, mask.sum(1), mask.float(), mask & (x > 0), same, ~mask, mask.all(1)

    x, bytes_ = torch.randn(3, 20), torch.tensor([0, 1, 2, 255], dtype=torch.uint8).repeat(3, 5)
    assert_replays_as_eager(hot(use, x, x > 1), use, x, bytes_.view(torch.bool))


@pytest.mark.parametrize("keys", [16, 512, 520])
@pytest.mark.parametrize("spoilt", ["key", "value"])
def test_nan_at_a_masked_position_spreads_as_in_eager(keys, spoilt):
    def attend(query, key, value):
        return F.scaled_dot_product_attention(query * 2, key, value, is_causal=True) * 2

    query, cache = torch.randn(1, 2, 4, 8), torch.randn(2, 1, 2, keys, 8)
    run = hot(attend, query, *cache)
    cache[int(spoilt == "value"), :, :, -1] = torch.nan
    assert_replays_as_eager(run, attend, query, *cache)


@pytest.mark.parametrize("is_used", [True, False])
@pytest.mark.parametrize(
    ("dtype", "fits", "overflows"), [(torch.uint8, 9, 400), (torch.float32, 9.0, 1e300)]
)
def test_a_fill_value_that_overflows_raises(is_used, dtype, fits, overflows):
    def paint(image, level):
        painted = (image + 1).masked_fill(image > 0, level * 1)
        return painted if is_used else image * 2

    image = torch.arange(3).to(dtype)
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    run = hot(paint, image, torch.tensor(fits, dtype=wide))
    with pytest.raises(RuntimeError, match="overflow"):
        run(image, torch.tensor(overflows, dtype=wide))


@pytest.mark.parametrize("grad_modes", [(False, True), (True, False), (True, True)])
def test_a_repeated_recurrent_layer_keeps_its_gradients(grad_modes):
    layer, inputs = nn.LSTM(4, 6), (torch.randn(5, 2, 4), *torch.randn(2, 1, 2, 6))

    def step(x, h, c):
        with torch.set_grad_enabled(grad_modes[0]):
            first = layer(x, (h, c))[0]
        with torch.set_grad_enabled(grad_modes[1]):
            second = layer(x, (h, c))[0]
        return torch.autograd.grad((first * second.exp()).sum(), layer.weight_hh_l0)

    assert_replays_as_eager(hot(step, *inputs, fused="exp"), step, *inputs)


def test_a_folded_constant_follows_flush_denormal():
    def scaled(x):
        return x * (torch.full((4,), 1e-30) * 1e-10 != 0)

    run, x = to_static(scaled), torch.ones(4)
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor keeps subnormals")
    try:
        heat(lambda: run(x))
        assert not run(x).any()
    finally:
        torch.set_flush_denormal(False)
    heat(lambda: run(x))
    assert run(x).all()
