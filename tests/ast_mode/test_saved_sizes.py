"""A saved program works at sizes 1 and 2 wherever eager does, and is not wrong at 0."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import dy2st
from dy2st import InputSpec

BATCH = [InputSpec([None, 4], torch.float32)]
SCALE = torch.arange(4.0)


@pytest.fixture
def saved(tmp_path):
    def saved(target, specs=BATCH):
        dy2st.save(target, path := tmp_path / "m.pt2", specs)
        return dy2st.load(path), torch.export.load(path).module()

    return saved


def assert_like_eager(modules, function, *args):
    """Both raise, or both give one result."""
    try:
        expected = function(*args)
    except (RuntimeError, IndexError, ValueError, UnboundLocalError):
        for module in modules:
            with pytest.raises((RuntimeError, AssertionError, IndexError)):
                module(*args)
    else:
        for module in modules:
            torch.testing.assert_close(module(*args), expected)


def attends(x):
    x = x[None]
    return scaled_dot_product_attention(x, x, x, is_causal=x.shape[1] > 1)


def sums_the_rest(x):
    total = 0
    for row in x[1:]:
        total = total + row
    return total + x[0]


def has_tensors_of_its_own(x):
    if len(x) == 1:
        return x[0] * SCALE + torch.tensor([4.0, 3, 2, 1])
    return x + torch.tensor([1.0, 2, 3, 4])


def branches_after_a_squeeze(x):
    y = x.squeeze(0)
    return y * y.dim() if y.sum() > 0 else -y


@pytest.mark.parametrize(
    "function",
    [
        attends,
        lambda x: x.argsort(dim=0, descending=len(x) > 4),
        lambda x: x.sum(0, keepdim=len(x) > 1),
        lambda x: x * x.squeeze().dim(),
        lambda x: (x * x.squeeze(0).shape[0], len(x), x.squeeze().dim(), None),
        lambda x: (x, x.squeeze().dim() > 1, x.squeeze().dim() / 2),
        lambda x: x * (len(x) > 1),
        lambda x: x.view(-1, 2, 2).squeeze(0)[..., 0, :],
        lambda x: torch.cat(x.chunk(2)[::-1]),
        lambda x: torch.cat([part.cumsum(0) for part in x.chunk(3)]),
        lambda x: x.chunk(2)[1],
        sums_the_rest,
        has_tensors_of_its_own,
        branches_after_a_squeeze,
        nn.BatchNorm1d(4),
    ],
)
def test_one_and_two(function, saved):
    modules = saved(function)
    for rows, sign in product((6, 3, 2, 1), (1, -1)):
        assert_like_eager(modules, function, sign * torch.rand(rows, 4))
    with contextlib.suppress(RuntimeError, AssertionError, IndexError):
        found = modules[0](empty := torch.ones(0, 4))
        assert_like_eager([lambda x: found], function, empty)


def test_another_number_of_parts_raises_at_other_sizes(saved):
    def function(x):
        return torch.stack([part.sum() for part in x.split(2)])

    modules = saved(function)
    for rows in (1, 2, 3, 4):
        assert_like_eager(modules, function, torch.randn(rows, 4))
    for module, rows in product(modules, (0, 5)):
        with pytest.raises(AssertionError, match="size"):
            module(torch.randn(rows, 4))


def test_another_structure_of_results_raises(saved):
    for module in saved(lambda x: x.chunk(2)):
        assert len(module(torch.ones(2, 4))) == 2
        with pytest.raises(AssertionError, match="size"):
            module(torch.ones(1, 4))


def test_a_write_to_the_input_and_no_result(saved):
    def function(x):
        x.mul_(x.squeeze().dim() + 1)

    for module, (rows, factor) in product(saved(function), [(1, 2), (3, 3)]):
        assert module(x := torch.ones(rows, 4)) is None and x.eq(factor).all()


def test_a_test_of_a_size_is_returned(saved):
    loaded, _ = saved(lambda x: len(x) > 1)
    assert [bool(loaded(torch.ones(rows, 4))) for rows in (1, 2)] == [False, True]


def test_several_small_sizes(saved):
    def function(given, y):
        x = torch.cat(given["x"][0].chunk(2, 1)[::-1], 1)
        return (x + y[:, None]).squeeze(), x.squeeze(0).dim()

    specs = [{"x": [InputSpec([None, None], "float32"), None]}, InputSpec([None], "float32")]
    modules = saved(function, specs)
    for rows, columns in product((1, 2, 4), repeat=2):
        given = {"x": [torch.randn(rows, columns), None]}
        assert_like_eager(modules, function, given, torch.randn(rows))


def test_each_size_trains_the_same_weights(saved):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 4)
            self.register_buffer("seen", torch.zeros(()))

        def forward(self, x):
            self.seen.add_(len(x))
            y = nn.functional.dropout(self.linear(x)).squeeze(0)
            return y * y.shape[0]

    model = Model()
    loaded, _ = saved(model)
    for x, each in product((torch.randn(1, 4), torch.randn(5, 4)), (model, loaded)):
        torch.manual_seed(0)
        each(x).sum().backward()
    torch.testing.assert_close(dict(loaded.state_dict()), dict(model.state_dict()))
    torch.testing.assert_close(loaded.linear.weight.grad, model.linear.weight.grad)


def test_torchs_backward_pass_raises_and_names_the_way_out(saved):
    _, plain = saved(lambda x: nn.functional.dropout(x) * x.squeeze().dim())
    for rows in (1, 5):
        with pytest.raises(RuntimeError, match="dy2st.load"):
            plain(torch.randn(rows, 4, requires_grad=True)).sum().backward()


def test_bert(saved):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    model = transformers.BertModel(config).eval()
    modules = saved(model, [InputSpec([None, None], torch.int64)])
    for shape in product((1, 2, 4), repeat=2):
        assert_like_eager(modules, lambda ids: dict(model(ids)), torch.randint(20, shape))


def stacks(x):
    rows = []
    for row in x:
        rows.append(row * 2)
    return torch.stack(rows)


def reads_the_variable(x):
    for row in x:
        row.sum()
    return row


def skips_rows(x):
    for row in x:
        if row.sum() < 0:
            continue
        last = row * 2
    return last


def skips_a_turn(x):
    for _ in range(1):
        if len(x) == 0 or x.sum() < 0:
            continue
        count = x.sum().item()
    return count


@pytest.mark.parametrize("function", [stacks, reads_the_variable, skips_rows, skips_a_turn])
def test_a_loop_that_leaves_nothing_raises(function, saved):
    modules = saved(function)
    for rows, sign in product((0, 1, 3), (1, -1)):
        assert_like_eager(modules, function, sign * torch.rand(rows, 4))
    assert_like_eager(modules, function, torch.tensor([[-1.0], [3], [-1]]).repeat(1, 4))


class Tagger(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        output, state = self.layer(x)
        return output.flatten(0, 1) / len(x), output.is_contiguous(), state


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 6, batch_first=True),
        lambda: nn.LSTM(4, 6, 2, bidirectional=True, proj_size=3),
        lambda: nn.GRU(4, 6, 2, bias=False, bidirectional=True, batch_first=True),
        lambda: nn.RNN(4, 6),
        lambda: nn.RNN(4, 6, nonlinearity="relu"),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_recurrent_layer_takes_any_length(saved, make):
    model = Tagger(make()).eval()
    modules = saved(model, [InputSpec([None, None, 4])])
    for shape in (1, 1), (1, 7), (9, 1), (2, 2), (4, 11):
        x = torch.randn(*shape, 4, requires_grad=True)
        output, is_dense, state = modules[0](x)
        torch.testing.assert_close((output, bool(is_dense), state), expected := model(x))
        gradients = [torch.autograd.grad(y.square().sum(), x) for y in (output, expected[0])]
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("layer", [nn.LSTM(4, 4), nn.GRU(4, 4, batch_first=True)])
def test_a_recurrent_layer_in_a_branch_and_a_loop(saved, layer):
    def repeats(x):
        if x.sum() > 0:
            x = layer(x)[0]
        while x.abs().max() > 0.05:
            x = layer(x)[0] * x / 2
        return x

    modules = saved(repeats, [InputSpec([None, None, 4])])
    for shape, sign in product([(1, 1, 4), (2, 6, 4), (7, 1, 4)], (1, -1)):
        with torch.no_grad():
            assert_like_eager(modules, repeats, sign * torch.rand(shape))


def test_threads_that_save_at_once_leave_torch_as_it_was(tmp_path):
    def save(index):
        dy2st.save(models[index], path := tmp_path / f"{index}.pt2", [InputSpec([None, 2, 4])])
        return path

    kernels = dict(torch.ops.aten.gru.input.py_kernels)
    models, x = [Tagger(nn.GRU(4, 3, layers)).eval() for layers in (1, 2, 3)], torch.randn(6, 2, 4)
    with ThreadPoolExecutor(len(models)) as pool:
        paths = list(pool.map(save, range(len(models))))
    assert kernels.items() <= torch.ops.aten.gru.input.py_kernels.items()
    for path, model in zip(paths, models, strict=True):
        torch.testing.assert_close(dy2st.load(path)(x)[0], model(x)[0])
