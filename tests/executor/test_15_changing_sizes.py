"""Sizes and numbers that change from call to call settle after a few traces."""

import math
import types

import pytest
import torch
import torch.nn.functional as F

import sot
from dy2st import InputSpec, to_static
from dy2st.testing import ToStaticMode, set_to_static_mode

from .course import Lesson, agrees, along, attempt, sharing, sized, whole

LENGTHS = sized(4, 4, 5, 6, 9, 12, 7, 2)
EDGES = sized(3, 3, 4, 5, 1, 0, 2, 1, 0)
GRIDS = [
    torch.arange(float(r * c)).view(r, c)
    for r, c in ((2, 3), (4, 5), (2, 4), (3, 2), (1, 4), (5, 1))
]


def masks():
    """Vectors of one size, with different numbers of positive elements."""
    return [torch.arange(5.0) - shift for shift in (1.5, 1.5, 0.5, 2.5, 3.5, 9, -1, 1.5)]


class TestSizes(Lesson):
    @whole(LENGTHS, traces=2)
    def test_arithmetic(x):
        n = x.shape[0]
        return x / math.sqrt(n), x[: n // 2], -n // 4, (3 - n) % 5, int(n / -2), round(n, -1)

    @whole(LENGTHS, traces=2)
    def test_sizes_of_results(x):
        y = torch.cat([x, x[1:]])
        return y.view(1, y.size(0)) * len(y), y.shape, y.numel() + 1, f"{y.shape[0]} items"

    @whole(LENGTHS, traces=2)
    def test_power_of_a_size(x):
        y = x.add_(1) * 2
        return y * y.size(0) ** -0.5 / y.numel() ** 2

    @whole(LENGTHS)
    def test_type_that_depends_on_a_size(x):
        n = len(x + 1)
        return x.long() * max(n, 6.5), 2 ** (n - 7), (n - 3) ** 0.5

    @agrees(LENGTHS)
    def test_text_of_a_size_and_a_class(x):
        return x * 2, str((len(x + 1), int))

    @whole(LENGTHS, traces=2)
    def test_factories(x):
        n = len(x)
        mask = torch.ones(n, n, dtype=torch.bool).tril()
        return torch.arange(n) + x, mask, x.new_full((n, 2), n), torch.tensor(n), x.expand(n, -1)

    @whole(GRIDS, traces=2)
    def test_shape_as_a_whole(x):
        *batch, width = x.shape
        y = x.reshape(*batch, 1, width).flatten()
        return y.view(x.shape), torch.zeros(x.shape[::-1]), x.shape == (3, 2), x.shape.numel()

    @whole(LENGTHS, traces=3)
    def test_branch_on_an_argument(x):
        return F.pad(x, (0, 1)) if len(x) % 2 else x * 2

    @whole(LENGTHS, traces=3)
    def test_branch_on_a_result(x):
        y = x[::2] + torch.rand(1)
        return y.sum() if len(y) > 3 else -y

    @agrees(LENGTHS, traces=6)
    def test_branch_on_a_result_after_a_write(x):
        y = x.add_(1)[::2]
        return y.sum() if len(y) > 3 else -y

    @whole(EDGES)
    def test_zero_and_one(x):
        y = x[:, None] * x
        return y.squeeze(), y.squeeze().ndim, y.sum(0), bool(x.numel()), (x + torch.ones(1)).shape

    @whole([torch.eye(rows, 3) for rows in (2, 3, 4, 4, 1)])
    def test_rank_that_depends_on_a_size(x):
        return torch.cov(x).ndim

    @agrees(EDGES, restarts=True)
    def test_errors_of_empty_tensors(x):
        return attempt(torch.max, x + 1), attempt(lambda: 1 / len(x * 2)), attempt(lambda: x[1] * 2)

    @whole([*GRIDS, *[grid.T for grid in GRIDS]])
    def test_strides(x):
        y = x.T + 1
        return y.stride(), y.is_contiguous(), x.reshape(-1), x.contiguous(), y.contiguous()

    @agrees([*GRIDS, *[grid.T for grid in GRIDS]])
    def test_reshape_copies_or_not(x):
        x.reshape(-1).add_(1)
        return x.contiguous() is x

    @agrees(LENGTHS)
    def test_number_of_parts(x):
        return x.split(3), len(x.chunk(4)), [row * 2 for row in x], x.unbind()[-1]

    @agrees(sized(*range(2, 40)), traces=10)
    def test_loop_over_the_length(x):
        total = x.new_zeros(())
        for at in range(len(x)):
            total = total * 0.5 + x[at]
        return total

    @agrees(sized(*range(2, 40)), traces=12)
    def test_loop_over_the_rows(x):
        return torch.stack([row * 2 for row in x])

    @agrees(sized(*range(2, 40)), traces=11)
    def test_size_as_a_key_and_a_count(x):
        return x * {3: 2}.get(len(x), 1), [0] * len(x), list(range(len(x)))

    @whole(sharing(types.SimpleNamespace(keys=torch.zeros(0, 4)), count=12), traces=2)
    def test_growing_cache(x, cache):
        cache.keys = torch.cat([cache.keys, x[None]])
        position = cache.keys.shape[0] - 1
        return (cache.keys @ x + position).softmax(0) @ cache.keys

    @whole([([torch.ones(n), torch.ones(n + 2)],) for n in range(1, 9)], traces=2)
    def test_ragged_batch(rows):
        longest = max(len(row) for row in rows)
        return torch.stack([F.pad(row, (0, longest - len(row))) for row in rows])

    @whole(sharing([], count=12), traces=2)
    def test_growing_list(x, history):
        history.append(x * 2)
        return torch.stack(history).mean(0) / len(history)

    @whole([(sized(*range(1, n)),) for n in range(2, 10)], traces=2)
    def test_list_of_other_tensors_each_time(parts):
        return torch.cat(parts) + 1


class TestNumbers(Lesson):
    @whole(along(*range(-3, 9)), traces=2)
    def test_int(x, n):
        return x[:n] * n, x[-n:], x.roll(n), x.long() + n, torch.full((2,), n)

    @whole(along(*[0.5**n for n in range(9)]), traces=2)
    def test_float(x, rate):
        return x - rate * x, x.clamp(max=rate), torch.add(x, x, alpha=rate), x ** (rate * 0 + 2)

    @whole(along(1, 2, 3, 1.5, 2.5, 4, True))
    def test_int_and_float_are_kept_apart(x, n):
        return x.long() * n, torch.tensor(n), torch.tensor([n, 2])

    @whole(along(0, 1, -1, 0, -2, 1))
    def test_dimension(x, dim):
        y = x.view(1, 4)
        return y.sum(dim), y.unsqueeze(dim).shape, y.squeeze(dim).ndim, y.flatten(dim).ndim

    @whole(along(0.5, 1.0, 1.5, 2.0, 0.25))
    def test_float_decides_a_size(x, factor):
        y = F.interpolate(x[None, None], scale_factor=factor)
        return y, y.shape[-1], len(torch.arange(0, 2, factor)), x[: int(factor * 2)].shape

    @whole(along(*[[n, n + 1] for n in range(8)]), traces=2)
    def test_tensor_from_a_changing_list(x, numbers):
        return torch.tensor(numbers) + 1, x[[n % 4 for n in numbers]]

    @agrees(along(1, 2, 3, 2**40, 2**63, 2**70, 4), restarts=True)
    def test_overflow(x, n):
        return attempt(torch.add, x.long(), n), attempt(x.int().fill_, n)

    @agrees(along(0.5, 0.5, 0.25, 0.1, 0.0, 1.0, 0.3))
    def test_dropout_of_zero_returns_its_operand(x, rate):
        y = F.dropout(x, rate)
        return y is x, y.add_(1), x * 1

    @agrees(along(1.5, 1.5, 2.5, math.nan, math.inf, 1e308, -0.0), restarts=True)
    def test_float_reaches_its_edges(x, n):
        return x * n, attempt(int, n), attempt(pow, n, 2), max(n, 1.0), max(1.0, n), n in [n]

    @whole(along(3, 3, 4, 5, 6))
    def test_range(x, n):
        steps = range(1, n)
        return x + 1, steps, len(steps), steps[-1], 4 in steps, steps == range(1, 5)

    @agrees(along(*range(40)), traces=8)
    def test_step_counter_with_a_periodic_branch(x, step):
        if step % 10 == 0:
            print(f"step {step}")
        return x * min(1.0, step / 5) * 0.9**step

    @agrees([torch.arange(9.0).roll(n) for n in range(9)], traces=3)
    def test_item_as_an_index_and_a_size(x):
        at = x.argmax().item()
        return x[at] + x[:at].sum(), torch.ones(at + 1)


class TestSizesFromValues(Lesson):
    @whole(masks(), traces=1)
    def test_mask(x):
        kept = x[x > 0]
        return kept * len(kept), kept.shape, torch.ones(kept.shape[0] + 1), (x > 0).nonzero()

    @agrees(masks(), traces=4)
    def test_branch(x):
        kept = x[x > 0]
        return kept.max() if kept.numel() else x.min()

    @agrees(masks())
    def test_loop_and_rank(x):
        found = (x > 0).nonzero().squeeze()
        return found.ndim, [x[at] * 2 for at in torch.where(x > 0)[0]]

    @agrees(masks())
    def test_operations(x):
        counts = (x > 0).long()
        n = counts.sum()
        results = [
            x.clamp(min=0).unique(),
            x.masked_select(x > 0),
            x.repeat_interleave(counts),
            torch.repeat_interleave(counts),
            counts.cumsum(0).bincount(),
            F.one_hot(n),
            x.to_sparse().values(),
            torch.ops.aten.nonzero(counts),
        ]
        return results, [result.shape for result in results]

    @agrees(masks())
    def test_tensor_as_a_size(x):
        n = (x > 0).sum()
        results = [
            x[:n],
            x.narrow(0, 0, n),
            x.topk(n).values,
            x.repeat(n),
            x.new_ones(n),
            x[:1].expand(n),
            x.tensor_split(n[None])[0],
            F.pad(x, (0, n)),
            torch.arange(n),
            torch.arange(x.max() + 9),
            torch.zeros(2, n),
            torch.eye(n),
            torch.full(size=(n,), fill_value=1),
            torch.linspace(0, 1, n),
        ]
        return results, [result.shape for result in results]

    @agrees(along(*map(torch.tensor, (0, 0, 1, 0, 1))))
    def test_tensor_as_a_dimension_or_a_stride(x, dim):
        y = x.view(1, 4)
        results = [
            torch.cat([y, y], dim),
            y.index_select(dim, torch.tensor([0])),
            y.sum(dim),
            F.conv1d(y, torch.ones(1, 1, 1), stride=(dim + 1,)),
            y.squeeze(dim),
        ]
        return [(result.shape, result.ndim) for result in results]

    @agrees(masks())
    def test_packed_sequence(x):
        lengths = (x > 0).sum().clamp(min=1)[None]
        packed = torch.nn.utils.rnn.pack_padded_sequence(x.view(5, 1, 1), lengths)
        padded, _ = torch.nn.utils.rnn.pad_packed_sequence(packed)
        return padded * len(padded), len(packed.data)


def pool(x):
    return x.softmax(0).sum(0) / x.shape[0]


@set_to_static_mode(ToStaticMode.AST | ToStaticMode.SOT)
class TestSettings(Lesson):
    def test_a_thousand_lengths(self):
        static = to_static(pool)
        for length in range(1, 1001):
            assert static(torch.ones(length)).item() == pytest.approx(1 / length, rel=1e-4)
        assert sot.stats().translations == 2

    @sot.allow_dynamic_shape_guard(False)
    def test_each_size_is_traced_when_the_flag_is_off(self):
        assert self.assert_whole(pool, sized(2, 3, 4, 5, 2, 3)).translations == 4

    def test_declared_size_is_free_from_the_start(self):
        spec = [InputSpec([None], torch.float32)]
        self.assert_whole(pool, sized(2, 3, 4, 1), input_spec=spec, traces=1)
