"""Operators, tensor methods, numbers and text."""

import math
import operator

import torch
import torch.nn.functional as F

from .course import Lesson, agrees, along, attempt, each, vectors, whole

INTEGERS = [torch.tensor([1, -6, 12]) * step for step in (1, 2, 3)]


class TestTensorOperators(Lesson):
    @whole(traces=1)
    def test_arithmetic(x):
        return x + 1, x - x.flip(0), x * x, x / 3, x // 2, x % 3, x**2, -x, +x, abs(x), x @ x

    @whole
    def test_number_on_the_left(x):
        return 1 + x, 1 - x, 2 * x, 1 / (x + 9), 7 // (x + 9), 7 % (x + 9), 2**x, True + x, 1j * x

    @whole(INTEGERS)
    def test_bits(x):
        return x & 6, 6 | x, x ^ x.flip(0), ~x, x << 1, x >> 1, 1 << x.abs()

    @whole
    def test_comparisons(x):
        return x < 1, x <= 1, x == 1, x != 1, x > x.flip(0), 1 >= x, 0 < x

    @whole
    def test_comparison_with_other_types(x):
        return x + 1, x == None, x != "a", None == x  # noqa: E711

    @whole
    def test_in_place(x):
        y = alias = x.clone()
        y += 1
        y *= x
        y -= 2
        y /= 4
        y **= 2
        return y, alias, y is alias

    @agrees(each(None, "a", [1]))
    def test_in_place_with_another_type(x, other):
        return attempt(operator.iadd, x + 1, other), attempt(operator.imul, x + 1, other)

    @whole
    def test_in_place_on_a_number_makes_a_tensor(x):
        total = 1
        total += x
        total @= x
        return total

    @whole(INTEGERS)
    def test_type_promotion(x):
        return x * 1.5, x / 2, x + True, x * torch.tensor(2.0, dtype=torch.float64), (x > 0) + 1

    @whole
    def test_indexing(x):
        grid = x.view(2, 2)
        picks = torch.tensor([1, 0])
        return x[1], x[-1], x[1:], x[::2], grid[:, 0], grid[..., None], grid[picks], x[[0, 3]]

    @whole
    def test_unpacking_a_tensor(x):
        first, *middle, last = x
        return first + last, middle


class TestTensorCalls(Lesson):
    @whole
    def test_functions_methods_and_keywords(x):
        y = torch.add(input=x, other=x, alpha=2).clamp(min=0, max=None)
        return F.softmax(y, dim=-1), torch.Tensor.sum(y), torch.linalg.norm(y), x.norm(p=1)

    @whole
    def test_named_results(x):
        best, ordered = x.max(0), torch.sort(x, descending=True)
        values, indices = x.topk(2)
        return best, best.values, ordered.indices, ordered[0], values, indices, len(best)

    @whole
    def test_lists_of_tensors(x):
        parts = x.chunk(2)
        return torch.cat(parts[::-1]), torch.stack([*parts, parts[0]]), x.unbind(), x.split([1, 3])

    @whole
    def test_metadata(x):
        y = x.view(2, 2).T.double()
        sizes = y.shape, y.size(0), y.ndim, y.numel(), y.stride(), len(y), y.shape.numel()
        return y, sizes, y.dtype, y.device, y.device.type, y.is_contiguous(), y.requires_grad

    @whole
    def test_size_acts_as_a_tuple(x):
        shape = x.view(2, 2).shape
        return x.view(shape[:-1] + (1, -1)), (1,) + shape, shape == (2, 2), shape * 2, list(shape)

    @whole
    def test_dtype_questions(x):
        tiny, dtype = torch.finfo(x.dtype).eps, torch.promote_types(x.dtype, torch.int64)
        return x + tiny, dtype, x.dtype.is_floating_point, torch.is_tensor(x), torch.numel(x)

    @whole
    def test_conversions(x):
        return x.to(torch.int32), x.to("cpu"), x.type_as(x.long()), x.type(torch.float64), x.bool()

    @whole
    def test_method_kept_in_a_variable(x):
        scale, total = x.mul, torch.Tensor.sum
        return total(scale(2)), scale

    @whole
    def test_einsum_and_aten_operator(x):
        return torch.einsum("i,j->ij", x, x), torch.ops.aten.add.Tensor(x, x)

    @whole
    def test_unused_work_is_harmless(x):
        x.sin()
        _ = x + 1
        return x.cos()

    @agrees
    def test_type_name_and_result_type(x):
        return x + 1, x.type(), torch.result_type(x, 1), x.is_same_size(x)

    @agrees
    def test_sparse_round_trip(x):
        return ((x + 1).to_sparse() * 2).to_dense() + 1


class TestNumbers(Lesson):
    @whole(each(7, -7, 2.5, True))
    def test_arithmetic(x, n):
        return x * n, n // 2, n % 3, n**2, -n, abs(n), divmod(n, 2), round(n / 3, 2), int(n)

    @whole(along(2, 2, 3, -1, 0, -2, 5))
    def test_power_changes_type(x, n):
        return x.long() * 2**n, 2**n, pow(2, n)

    @whole(along(2.0, 2.0, 3.0, -4.0, 9.0))
    def test_root_of_a_negative_number_is_complex(x, n):
        return x + 1, n**0.5

    @whole(along(1, 1, 2, 3, 0, 7))
    def test_choice_changes_type(x, n):
        return x.long() * max(n, 2.5), min(n, 1.5), n or 0.5, n and "some"

    @whole(each(0.5, 2.5))
    def test_math(x, n):
        return x / math.sqrt(n) + math.pi, math.ceil(n), math.log(n, 2), math.isclose(n, 0.5)

    @whole(along(1, 1, 2, 3, 9, 4))
    def test_chained_comparison(x, n):
        return x + 1, 1 < n <= 3, not n == 2, (n > 2) + (n > 3), (n > 1) & (n < 4)

    @whole(each("a"))
    def test_error_names_the_in_place_operator(x, text):
        return x + 1, attempt(operator.isub, 1, text), attempt(operator.ipow, text, 2)

    @whole(each(2**70, -(2**70)))
    def test_huge_integers(x, n):
        return x + n % 7, n * n, n.bit_length(), n >> 65

    @whole
    def test_sum_of_floats_is_as_exact_as_eager(x):
        return x + 1, repr(sum([0.1] * 10)), repr(sum(0.1 for _ in range(10))), sum([], 0.5)


class TestText(Lesson):
    @whole(each("ab", "Straße"))
    def test_methods(x, text):
        words = f"{text} and {text}".split()
        return x * len(text), words, "-".join(words), text.upper(), text[::-1], "a" in text

    @whole(along(1, 1, 22, 333, 4444), traces=2)
    def test_formatting(x, n):
        old = "%03d of %s" % (n, x.dtype)  # noqa: UP031
        return x + n, f"{n:>{n % 5}}|{n!r}|{n / 3:.2f}|{n=}|{x.shape}", old, str(n)

    @whole(each([1, "a", None], {"k": (1.5,)}))
    def test_containers_in_text(x, data):
        return x + 1, f"{data}", repr(data), "{0} {data}".format(data, data=data)  # noqa: UP032

    @whole(along("a", "a", "bb", "ccc", "dddd", "eeeee"), traces=2)
    def test_changing_text_is_not_pinned(x, text):
        return x * len(text), text + "!", text.startswith("b"), f"<{text}>"

    @whole(each(b"ab", b"xyz"))
    def test_bytes(x, data):
        return x * data[0], data.decode(), data + b"!", "é".encode(), len(data)

    @agrees(vectors())
    def test_tensor_in_text(x):
        return f"{x.sum():.2f} {x}", str(x + 1), repr([x])
