"""A condition on a tensor that goes one way cuts no step, and one that varies becomes a break."""

import math
import random
import warnings

import pytest
import torch
from torch import nn

import sot
from dy2st import to_static
from sot import native

USUAL, RARE = 1.0, -1.0


def unchanged(module, inputs):
    return module


BACKENDS = pytest.mark.parametrize("backend", ["auto", unchanged])


def compare(load, signs, **options):
    """Call with each sign and a new size, as in eager. Gives each call's hits and replays."""
    native.loader.settle()
    outcomes, counts = [], []
    for wrap in (lambda f: f, lambda f: to_static(f, **options)):
        torch.manual_seed(0)
        sot.OpcodeExecutorCache().clear()
        step, results, counts = load(wrap), [], []
        with sot.min_graph_size_guard(0), sot.tiering_guard(False):
            for turn, sign in enumerate(signs):
                before = sot.stats()
                try:
                    result = step((torch.rand(3 + turn % 5, 4) + 0.5) * sign)
                except (ValueError, IndexError) as error:
                    result = len(str(error))
                results.append((result, torch.rand(1)))
                counts.append(
                    (sot.stats().hits - before.hits, sot.stats().replays - before.replays)
                )
        outcomes.append(results)
    torch.testing.assert_close(*outcomes, equal_nan=True)
    assert "restart" not in {record.code for record in sot.stats().records}
    return counts


def branching(test):
    def step(x):
        y = nn.functional.dropout(x, 0.2) + x
        if test(y):
            return y.sin() * 2 + 1
        return y.cos().sum(0)

    return lambda wrap: wrap(step)


def mostly(count=28):
    return [USUAL] * count + [RARE] + [USUAL] * 3 + [RARE] + [USUAL] * 3


def is_positive(y):
    return bool((y > 0).all())


SPELLINGS = {
    "direct": lambda y: (y > 0).all(),
    "bool": is_positive,
    "bool of a number": lambda y: bool(y.relu().sum()),
    "not": lambda y: not (y < 0).any(),
    "and, or": lambda y: y.isnan().any() or (y > 0).any() and not y.isinf().any(),
    "one element": lambda y: (y > 0)[:1, :1],
    "item": lambda y: (y > 0).all().item(),
    "count": lambda y: (y < 0).sum().item() == 0,
    "count of a size": lambda y: (y > 0).sum().item() == y.numel(),
    "stored": lambda y: [is_positive(y), y.sum()][0] is True,
    "all": lambda y: all((part > 0).all().is_nonzero() for part in (y, y * 2)),
    "in": lambda y: -1 not in y.sign(),
    "equal": lambda y: torch.equal(y, y.abs()) and not y.equal(y[:1]),
    "allclose": lambda y: y.allclose(y.abs(), atol=1e-3),
    "threshold": lambda y: y.min() > 0,
    "threshold of an item": lambda y: abs(y.mean().item() * 2 - 4) < 4.5,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_steady_condition_is_one_replay_before_and_after_a_rare_call(name):
    counts = compare(branching(SPELLINGS[name]), mostly())
    assert counts[27] == counts[29] == counts[-1] == (1, 1)
    assert sot.stats().translations <= 10


@pytest.mark.parametrize("name", ["direct", "bool", "count", "threshold"])
def test_another_backend_gets_one_graph(name):
    counts = compare(branching(SPELLINGS[name]), mostly(), backend=unchanged)
    assert counts[19] == counts[-1] == (1, 0)


def test_a_test_of_a_mask_never_breaks():
    compare(branching(SPELLINGS["direct"]), [USUAL] * 6)
    assert (sot.stats().breaks, sot.stats().translations) == (0, 2)


def test_an_item_is_compared_in_double_precision():
    def load(wrap):
        step = wrap(lambda x, y: x * 2 + 1 if y.sum().item() != 0.1 else x - 1)
        return lambda x: step(x, torch.tensor([0.1]))

    assert compare(load, [USUAL] * 8)[-1] == (1, 1)


def test_a_flag_in_a_buffer():
    def load(wrap):
        is_ready, shift = torch.tensor(False), torch.zeros(4)

        @wrap
        def step(x):
            if not is_ready:
                shift.copy_(x.mean(0))
                is_ready.fill_(True)
            return (x - shift).tanh() * 2

        return step

    assert compare(load, [USUAL] * 24)[-1] == (1, 1)


@pytest.mark.parametrize("backend", ["auto", "eager", unchanged])
@pytest.mark.parametrize("writes", [False, True])
def test_a_flag_is_tested_in_a_segment_without_operations(backend, writes):
    def load(wrap):
        is_ready = torch.tensor(False)

        @wrap
        def step(x):
            x = x.tanh() * 2
            sot.psdb.breakgraph()
            if is_ready:
                return x, 1
            if writes:
                is_ready.fill_(True)
            return x, 0

        def call(x):
            if x.sum() < 0:
                is_ready.logical_not_()
            return step(x)

        return call

    compare(load, [USUAL] * 6 + [RARE, USUAL, USUAL] * 3, backend=backend)


@BACKENDS
def test_a_condition_that_varies_settles_as_a_break(backend):
    signs = random.Random(0).choices([USUAL, RARE], k=80)
    counts = compare(branching(is_positive), signs, backend=backend)
    assert {hits for hits, _ in counts[30:]} == {2}
    assert sot.stats().translations <= 8


def test_a_varying_condition_wastes_no_graph():
    runs = []

    def counting(module, inputs):
        return lambda *args: runs.append(1) or module(*args)

    counts = compare(branching(is_positive), [USUAL, RARE] * 20, backend=counting)
    assert len(runs) - sum(hits for hits, _ in counts) <= 4


def test_many_varying_conditions_take_few_traces():
    lines = [f"    x = x + 1 if (torch.rand(()) < 0.5).all() else x - {n}" for n in range(12)]
    scope = {"torch": torch}
    exec("\n".join(["def step(x):", *lines, "    return x"]), scope)
    compare(lambda wrap: (step := wrap(scope["step"])) and (lambda x: step(x[0])), [USUAL] * 40)
    assert sot.stats().translations <= 60


def test_the_usual_way_may_change_for_good():
    counts = compare(branching(is_positive), [USUAL] * 20 + [RARE] * 30)
    assert counts[19] == counts[-1] == (1, 1)


@BACKENDS
def test_work_that_would_fail_on_the_other_way(backend):
    def step(x):
        rows = (x[:, 0].clamp(-9, 1) * 2).long() * 3 - 3
        if (rows >= -3).all():
            return torch.eye(4)[rows] + 12 // (rows + 4)[:, None]
        return x

    assert compare(lambda wrap: wrap(step), mostly(8), backend=backend)[-1][0] <= 2


@BACKENDS
def test_work_that_would_be_huge_on_the_other_way(backend):
    def step(x):
        count = torch.where(x[0, 0] > 0, 3, 1 << 50)
        if (count < 10).all():
            return x[0].repeat_interleave(count).sum()
        return x.sum()

    def watching(module, inputs):
        def run(*args):
            try:
                return module(*args)
            except RuntimeError:
                pytest.fail("the graph ran on the other way's data")

        return run

    compare(lambda wrap: wrap(step), mostly(8), backend=backend if backend == "auto" else watching)


@BACKENDS
@pytest.mark.parametrize(
    "is_bad", [lambda loss: loss.isnan(), lambda loss: loss.item() != loss.item()]
)
def test_a_training_step_skips_a_bad_batch(is_bad, backend):
    def load(wrap):
        model, log = nn.Linear(4, 2), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        @wrap
        def step(x):
            log.append(0)
            loss = model(x.log()).square().mean()
            if is_bad(loss):
                log.append(1)
                return
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        return lambda x: (step(x), list(log), [p.detach().clone() for p in model.parameters()])

    counts = compare(load, mostly(), backend=backend)
    assert counts[19] == counts[-1] == (1, 1) or backend is unchanged


def test_a_condition_after_a_write_is_a_break():
    def load(wrap):
        total = torch.zeros(4)

        @wrap
        def step(x):
            total.add_(x[0])
            return total * 2 if (x > 0).all() else total - 1

        return step

    assert compare(load, mostly())[-1][0] == 2


def test_hooks_on_saved_tensors_run_once():
    def load(wrap):
        weight, packed = torch.ones(4, requires_grad=True), []
        step = wrap(lambda x: y.exp() if ((y := (x * weight).sin()) > 0).any() else y)

        def run(x):
            with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(1) or t, id):
                return step(x).detach(), len(packed)

        return run

    compare(load, mostly(6))


def until_small(x):
    while (x.abs() > 0.05).any():
        x = x * torch.rand(())
    return x


def until_told(x):
    def is_small():
        return True if (x.abs() < 0.05).all() else False

    is_done = False
    while not is_done:
        x = x * torch.rand(())
        is_done = is_small()
    return x


@pytest.mark.parametrize("loop", [until_small, until_told])
def test_a_loop_on_a_tensor_is_not_unrolled(loop):
    compare(lambda wrap: wrap(loop), [USUAL] * 40)
    assert sot.stats().translations <= 9


def test_a_rare_turn_of_a_loop_leaves_the_others_traced():
    def load(wrap):
        @wrap
        def step(x):
            for turn in range(40):
                sot.psdb.breakgraph()
                y = x * (turn - 30)
                x = x.tanh() + 1 if y.any() else x * 2 + math.pi
            return x

        return step

    with sot.strict_mode_guard(False):
        assert compare(load, [USUAL] * 8)[-1][0] >= 42


class Signed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        warnings.warn("backward", stacklevel=1)
        return gradient * 3 if (ctx.saved_tensors[0] > 0).all() else gradient


@BACKENDS
@pytest.mark.parametrize("is_inside", [True, False])
def test_a_condition_and_a_warning_in_a_backward(is_inside, backend):
    def load(wrap):
        weight = torch.ones(4, requires_grad=True)

        @wrap
        def step(x):
            loss = Signed.apply(x * weight).sin().sum()
            return loss.backward() if is_inside else loss

        def run(x):
            with warnings.catch_warnings(record=True) as shown:
                warnings.simplefilter("always")
                weight.grad = None
                step(x) if is_inside else step(x).backward()
            return weight.grad, len(shown)

        return run

    compare(load, mostly(6), backend=backend)
