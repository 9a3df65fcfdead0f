"""Tensor programs through `to_static`, on inputs whose aliases and sizes change between calls."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F
from fuzzing import seeds

import sot
from dy2st import to_static
from sot.ir.modes import ambient

SEEDS = seeds("REPLAY_FUZZ_PROGRAMS", 30)
TABLE, WEIGHT = torch.arange(3.0), torch.ones(4, requires_grad=True)
STATEMENTS = """\
x = a
x = a.t()
x = a[:n]
x = x * k + 1
x = x.contiguous()
y = x.reshape(-1)
y = x.detach()
y = x.view(n, -1)
y = a[i]
y = x**n
y = torch.where(a > 0, b, k)
y = torch.randperm(n)
y = F.dropout(x)
y = torch.rand_like(x)
y = (x + 1).requires_grad_()
x, y = a.chunk(2)
a.add_(1)
a[i] = k
a[:n] = b[:n] * 2
b.copy_(a * 0.5)
x.mul_(2)
y.fill_(n)
y.unsqueeze_(0)
x.data = x + 1
torch.mul(a, 2, out=b)
cache[:, n] = a[0]
y = (a @ cache[:, : n + 1]).softmax(-1)
with torch.no_grad(): y = a @ w
with torch.no_grad(): w.mul_(0.9)
with torch.no_grad(): sot.psdb.breakgraph(); a.add_(1)
with torch.autocast("cpu"): b.add_(1); y = a @ b.t()
with torch.inference_mode(): y = x + 1
if a.sum() > 0: x = x + 1
out.append((y.shape, y.stride(), y.dtype))
out.append(x is a)
out.append(b * 1)
out.append(y)
out.append(kept.get("x")); kept["x"] = x
""".splitlines()
ARGUMENTS = [
    lambda z: (z[:4].clone(), z[4:].clone()),
    lambda z: (z[:4].clone().t(), z[4:].clone()),
    lambda z: (z, z),
    lambda z: (z, z.detach()),
    lambda z: (z[:4], z[2:6]),
    lambda z: (z[4:], z[:4]),
    lambda z: (z[::2], z[1::2]),
    lambda z: (z[:1].clone(), z[:1].clone()),
    lambda z: (z[:0].clone(), z[:0].clone()),
]


@pytest.fixture(autouse=True)
def every_graph(runtime):
    sot.OpcodeExecutorCache().clear()
    with sot.min_graph_size_guard(0):
        yield


class Elements:
    """Equal bit for bit, or within rounding where fusion is on."""

    def __init__(self, tensor):
        self.values = tensor.flatten().tolist()

    def __repr__(self):
        return repr(self.values)

    def __eq__(self, other):
        if sot.flags.SOT_FUSION.get():
            return self.values == pytest.approx(other.values, rel=1e-5, abs=1e-5, nan_ok=True)
        return repr(self) == repr(other)


def described(value, names):
    """Values, layouts and flags, with a number for each tensor and each storage."""
    if isinstance(value, list | tuple):
        return [described(item, names) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    aliases = [names.setdefault(key, len(names)) for key in (id(value), value.untyped_storage())]
    layout = value.shape, value.stride(), value.storage_offset(), value.dtype
    return Elements(value), layout, aliases, value.requires_grad, value.is_inference()


def observe(lines, wrap, seed):
    """Three kinds of arguments come in turn, and two calls have an index out of range."""
    torch.manual_seed(seed)
    rng, w, cache = random.Random(seed), torch.randn(4, 4, requires_grad=True), torch.randn(4, 6)
    scope = {"torch": torch, "F": F, "sot": sot, "w": w, "cache": cache, "kept": {}}
    body = ["out, x, y = [], a * 2, b + 1", *lines, "return out, x, y"]
    exec("def program(a, b, i, n, k):" + "".join(f"\n    {line}" for line in body), scope)
    program, seen, results = wrap(scope["program"]), [], []
    kinds = [(make, rng.randrange(5)) for make in (ARGUMENTS[0], *rng.choices(ARGUMENTS, k=2))]
    for turn, (make, n) in enumerate([kind for kind in kinds for _ in range(5)] + kinds):
        a, b = make(torch.randn(8, 4))
        try:
            results.append(program(a, b, torch.tensor([9 * (turn in (4, 14))]), n, turn / 4))
        except (IndexError, RuntimeError, ValueError) as error:
            results.append(str(error))
        seen.append(described([results[-2:], a, b, w, cache, torch.rand(()), ambient()], {}))
    return seen


@pytest.mark.parametrize("tier", ["runtime", "fused"])
def test_random_programs(request, tier):
    request.getfixturevalue(tier)
    replays = 0
    for seed in SEEDS:
        sot.OpcodeExecutorCache().clear()
        lines = random.Random(seed).choices(STATEMENTS, k=6)
        got = observe(lines, to_static(backend="hostgraph"), seed)
        assert got == observe(lines, lambda program: program, seed), (seed, lines)
        replays += sot.stats().replays
    assert replays > 5 * len(SEEDS)


@pytest.mark.parametrize("block", [torch.no_grad, lambda: torch.autocast("cpu")])
def test_a_failure_after_a_write_leaves_a_closed_block_closed(block):
    @to_static(backend="hostgraph")
    def program(x, at):
        with block():
            sot.psdb.breakgraph()
            x += 1
        return x[at] * 2 + 1

    before, x = ambient(), torch.zeros(3)
    for index in (0, 1, 2, 0, 1, 9):
        with pytest.raises(IndexError) if index == 9 else contextlib.nullcontext():
            program(x, torch.tensor([index]))
        assert ambient() == before
    assert x.tolist() == [6, 6, 6]
    assert sot.stats().replays


def test_an_unforeseen_failure_leaves_a_closed_block_closed():
    @to_static
    def program(a, b, c):
        with torch.no_grad():
            sot.psdb.breakgraph()
            a.add_(1)
        b.add_(c)

    a, z = torch.zeros(4), torch.zeros(5)
    for _ in range(3):
        program(a, torch.ones(4), torch.ones(4))
    with torch.enable_grad():
        with pytest.raises(RuntimeError, match="memory location"):
            program(a, z[:4], z[1:])
        assert torch.is_grad_enabled()
    assert a.tolist() == [4, 4, 4, 4] and sot.stats().hits


def _inference_ones():
    with torch.inference_mode():
        return torch.ones(4)


@pytest.mark.parametrize(
    ("last", "refused"),
    [
        (lambda b, c: torch.mul(b, 2, out=c), lambda z: (z[:4], z[1:])),
        (lambda b, c: c.add_(b), lambda z: (z[:4], z[1:])),
        (lambda b, c: c.add_(1), lambda z: (z[:4], _inference_ones())),
        (lambda b, c: c * WEIGHT, lambda z: (z[:4], _inference_ones())),
    ],
)
def test_an_unforeseen_failure_keeps_an_earlier_store_of_a_result(last, refused):
    @to_static(backend="hostgraph")
    def program(a, kept, b, c):
        a.add_(1)
        kept["result"] = a * 2
        return last(b, c)

    a, kept = torch.zeros(1), {"result": None}
    for _ in range(5):
        program(a, kept, torch.ones(4), torch.ones(4))
    assert sot.stats().replays
    with pytest.raises(RuntimeError, match="memory location|[Ii]nference"):
        program(a, kept, *refused(torch.zeros(5)))
    assert (a.item(), kept["result"].item()) == (6, 12)


def test_an_interrupt_closes_a_block_that_an_earlier_segment_opened():
    def backend(module, inputs):
        def graph(*inputs):
            if inputs[0].sum() < 0:
                raise KeyboardInterrupt
            return module(*inputs)

        return graph

    @to_static(backend=backend)
    def program(x):
        with torch.no_grad():
            sot.psdb.breakgraph()
            return x * 2

    for _ in range(3):
        program(torch.ones(2))
    with torch.enable_grad():
        with pytest.raises(KeyboardInterrupt):
            program(-torch.ones(2))
        assert torch.is_grad_enabled()


def test_a_failure_after_a_write_keeps_an_earlier_switch():
    @to_static(backend="hostgraph")
    def program(x, at):
        torch.set_grad_enabled(False)
        x += 1
        return x[at] * 2

    for index in (0, 1, 2, 0, 1, 9):
        with torch.enable_grad():
            with contextlib.suppress(IndexError):
                program(torch.zeros(3), torch.tensor([index]))
            assert not torch.is_grad_enabled()
    assert sot.stats().replays


def test_a_write_through_an_alias_spoils_a_saved_input():
    weight = torch.ones(3, requires_grad=True)

    @to_static(backend="hostgraph")
    def program(x, buffer):
        y = (x * weight).sum()
        buffer.add_(1)
        return y

    for _ in range(6):
        weight.grad, buffer = None, torch.ones(3)
        program(torch.ones(3), buffer).backward()
        assert weight.grad.tolist() == [1, 1, 1]
        y = program(buffer.view(3), buffer)
        with pytest.raises(RuntimeError, match="inplace operation"):
            y.backward()
    assert sot.stats().replays


@pytest.mark.parametrize(
    "draw",
    [
        lambda x, g: torch.randperm(len(x) + 1),
        lambda x, g: torch.rand(x.shape, generator=g),
        lambda x, g: F.dropout(x),
        lambda x, g: torch.poisson(x.sum()),
    ],
)
def test_a_restart_rewinds_a_generator_that_the_trace_did_not_advance(draw):
    def program(x, at, g):
        return draw(x, g), TABLE[at] * 2

    def observe(function):
        g = torch.Generator().manual_seed(torch.manual_seed(0).initial_seed())
        for size, index in [(0, 0), (0, 0), (0, 0), (0, 0), (0, 0), (4, 0), (4, 9)]:
            with contextlib.suppress(IndexError):
                function(torch.ones(size), torch.tensor([index]), g)
        return torch.rand(()).item(), torch.rand((), generator=g).item()

    wrapped = to_static(program, backend="hostgraph")
    wrapped(torch.ones(2), torch.tensor([0]), torch.Generator())
    assert observe(wrapped) == observe(program)
    assert "restart" in {record.code for record in sot.stats().records}
    assert sot.stats().replays


def test_a_changing_number_decides_the_rank_of_combinations():
    program = to_static(lambda x, r: torch.combinations(x, r).shape)
    shapes = [program(TABLE, r) for r in (1, 2, 3, 2, 0)]
    assert shapes == [(3, 1), (3, 2), (1, 3), (3, 2), (0,)]
    assert sot.stats().hits


def test_a_changing_size_decides_the_rank_of_a_squeezed_copy():
    program = to_static(lambda x: torch.squeeze_copy(x).ndim)
    assert [program(torch.ones(size, 2)) for size in (2, 3, 4, 1)] == [2, 2, 2, 1]
    assert sot.stats().hits


@pytest.mark.parametrize("dtype, large", [(torch.float16, -1e9), (torch.int8, 300.0)])
def test_a_number_that_overflows_after_a_write_reaches_its_handler(dtype, large):
    @to_static(backend="hostgraph")
    def program(x, number):
        x += 1
        try:
            return x.masked_fill(x > 0, number).tolist()
        except RuntimeError:
            return None

    x = torch.zeros(1, dtype=dtype)
    results = [program(x, number) for number in (1.0, 2.0, 3.0, 4.0, 5.0, large)]
    assert results == [[1], [2], [3], [4], [5], None]
    assert x.item() == 6
    assert sot.stats().replays


def test_a_number_that_is_refused_after_a_write_reaches_its_handler():
    @to_static
    def program(x, groups):
        x += 1
        try:
            return F.group_norm(x, groups).shape
        except RuntimeError:
            return None

    x = torch.zeros(2, 6, 2)
    assert [program(x, groups) for groups in (1, 2, 3, 6, 4)] == [*[x.shape] * 4, None]
    assert x.unique().tolist() == [5]
    assert sot.stats().hits


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "make_leaf",
    [
        lambda y: y.requires_grad_(),
        lambda y: y.requires_grad_()[1:],
        lambda y: torch.zeros_like(y, requires_grad=True),
    ],
)
def test_a_leaf_that_is_made_without_grad_mode_requires_grad(mode, make_leaf):
    def program(x):
        return make_leaf(x * 2 + 1)

    wrapped = to_static(program, backend="hostgraph")
    with mode():
        for _ in range(6):
            got, want = wrapped(TABLE), program(TABLE)
            assert (got.requires_grad, got.tolist()) == (want.requires_grad, want.tolist())
    assert sot.stats().replays


def test_a_view_that_autograd_cannot_rebase_is_read_without_grad_mode():
    program = to_static(torch.no_grad()(lambda x: x * 2 + 1), backend="hostgraph")
    for _ in range(5):
        whole = torch.ones(4, requires_grad=True) * 1
        half, _ = whole.chunk(2)
        whole += 1
        assert program(half).tolist() == [5, 5]
    assert sot.stats().replays


def test_a_view_that_is_made_after_a_no_grad_block_takes_a_differentiable_write(rig):
    @to_static(backend=rig.backend)
    def program(x):
        with torch.no_grad():
            sot.psdb.breakgraph()
            y = x * 2
        return (y + 1)[1:], x[1:]

    for _ in range(6):
        weight = rig.randn(2).requires_grad_()
        views = program(rig.randn(3))
        sum(view.add_(weight).sum() for view in views).backward()
        assert weight.grad.tolist() == [2, 2]
    assert sot.stats().replays


def test_autocast_lasts_across_a_break_in_inference_mode():
    @to_static(backend="hostgraph")
    def program(x):
        with torch.autocast("cpu"):
            y = x @ x
            sot.psdb.breakgraph()
            z = x @ x
        return y.dtype, z.dtype, (x @ x).dtype

    with torch.inference_mode():
        for _ in range(6):
            assert program(torch.eye(2)) == (torch.bfloat16, torch.bfloat16, torch.float32)
            assert not torch.is_autocast_enabled("cpu")
    assert sot.stats().replays


@pytest.mark.parametrize("is_inference_tensor", [False, True])
def test_inference_tracks_no_gradient_in_grad_mode(is_inference_tensor):
    with torch.inference_mode(is_inference_tensor):
        weight = torch.ones(2, requires_grad=True)

    @to_static(backend="hostgraph")
    def program(x):
        with torch.enable_grad():
            y = weight.neg()
        return y, x * 2

    with torch.inference_mode(not is_inference_tensor):
        for _ in range(6):
            y, _ = program(TABLE)
            assert (y.requires_grad, y.tolist()) == (False, [-1, -1])
    assert sot.stats().replays
    assert "fault" not in {record.code for record in sot.stats().records}
