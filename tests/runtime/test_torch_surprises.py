"""Calls in which torch does something that it did not do while the function was traced."""

import inspect
from unittest import mock

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import sot
from dy2st import to_static
from sot.executor.pytorch.patches import is_pristine
from sot.executor.pytorch.tensor_table import operation_of
from sot.trace.history import History
from sot.trace.trace import Trace

both_modes = pytest.mark.parametrize("full_graph", [False, True])


def frozen():
    with torch.inference_mode():
        return torch.ones(3)


def overlapping():
    memory = torch.ones(4)
    return memory[:3], memory[1:]


def filled(value):
    return lambda: (torch.full((3, 3), value),)


def vectors():
    return torch.ones(3), torch.ones(3)


WEIGHT = torch.ones(3, requires_grad=True)
FAILURES = {
    "inference tensor": (lambda a, b: a.add_(b), vectors, lambda: (frozen(), torch.ones(3))),
    "overlap": (lambda a, b: a[:].add_(b), vectors, overlapping),
    "saved for backward": (lambda a, b: a * WEIGHT, vectors, lambda: (frozen(), torch.ones(3))),
    "spectral norm": (lambda a: torch.linalg.norm(a, 2), filled(1.0), filled(torch.nan)),
    "nuclear norm": (lambda a: a.norm("nuc"), filled(1.0), filled(torch.nan)),
    "inverse": (lambda a: a.matrix_power(-1), lambda: (torch.eye(3),), filled(0.0)),
}


@both_modes
@pytest.mark.parametrize("kind", FAILURES)
def test_error_after_a_write_reaches_its_handler(kind, full_graph):
    operation, good, bad = FAILURES[kind]

    @to_static(full_graph=full_graph, backend="eager")
    def guarded(count, *operands):
        count.add_(1)
        try:
            operation(*operands)
        except RuntimeError:
            return "refused"
        return "done"

    count = torch.zeros(1)
    found = [guarded(count, *make()) for make in (good, good, good, bad, bad, good)]
    assert found == ["done"] * 3 + ["refused"] * 2 + ["done"] and count == 6


def test_writes_and_vector_norms_in_a_try_are_no_break():
    @to_static
    def update(a, b):
        try:
            a.add_(b)
            return b.mul_(torch.linalg.norm(a, 2))
        finally:
            pass

    for _ in range(3):
        update(*vectors())
    assert (sot.stats().breaks, sot.stats().hits) == (0, 2)


def test_refused_write_keeps_earlier_side_effects():
    @to_static(backend="eager")
    def update(log, count, target):
        log.append("start")
        count.add_(1)
        target.add_(1)

    log, count = [], torch.zeros(1)
    for _ in range(3):
        update(log, count, torch.ones(3))
    with pytest.raises(RuntimeError, match="inference"):
        update(log, count, frozen())
    assert len(log) == count == 4


@pytest.mark.parametrize(
    "make", [lambda w: torch.ones(3), lambda w: w * 2, lambda w: (w * 2).repeat(2)[1:4]]
)
def test_whole_graph_undoes_a_differentiable_write(make):
    def work(state, weight, rows, log):
        state.add_(weight.sqrt())
        log.append("written")
        try:
            return state[rows].sum()
        except IndexError:
            return state.sum() * 3

    def outcome(function, row):
        weight, log = torch.full((3,), 4.0, requires_grad=True), []
        state = make(weight)
        result = function(state, weight, torch.tensor([row]), log)
        result.backward()
        return result, state, weight.grad, len(log)

    wrapped = to_static(work, full_graph=True)
    for row in (1, 1, 9, 9, 2):
        assert_close(outcome(wrapped, row), outcome(work, row))


def test_whole_graph_undoes_the_write_of_an_operator():
    @to_static(full_graph=True)
    def work(state, rows):
        torch.ops.aten.add_.Scalar(state, 1)
        try:
            return state[rows].sum()
        except IndexError:
            return -state.sum()

    state = torch.zeros(2)
    assert [work(state, torch.tensor([row])).item() for row in (0, 0, 9)] == [1, 2, -6]


@both_modes
@pytest.mark.parametrize(
    "function, owner, name",
    [
        (F.relu, torch, "relu"),
        (lambda x: F.softmax(x, 0), torch.Tensor, "softmax"),
        (lambda x: F.layer_norm(x, (3,)), torch, "layer_norm"),
        (lambda x: F.normalize(x, dim=0), torch.Tensor, "clamp_min"),
    ],
)
def test_patch_under_a_functional(function, owner, name, full_graph):
    def replacement(x, *args, **kwargs):
        seen.append(name)
        return x + 5

    wrapped = to_static(lambda x: function(x), full_graph=full_graph)
    x, seen = torch.arange(3.0), []
    for _ in range(3):
        wrapped(x)
    with mock.patch.object(owner, name, replacement):
        assert_close([wrapped(x), wrapped(x)], [function(x)] * 2)
    assert_close(wrapped(x), function(x))
    assert len(seen) == 3 and sot.stats().translations == 2


def name_of(context):
    return type(context).__name__


@pytest.mark.parametrize("is_plain", [False, True])
def test_context_of_a_custom_function(is_plain):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.metadata["factor"] = context.factor = 2
            context.save_for_backward(x)
            return x * context.metadata["factor"]

    class Nosy(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * len(name_of(context) + context.name())

    function = Double if is_plain else Nosy
    wrapped = to_static(lambda x: function.apply(x))
    assert_close([wrapped(torch.ones(1)) for _ in range(3)], [function.apply(torch.ones(1))] * 3)
    assert sot.stats().breaks == (not is_plain)


def test_python_method_around_one_of_c():
    wrapped = to_static(lambda x: x.__pow__(2))
    assert [wrapped(torch.tensor(3.0)).item() for _ in range(2)] == [9, 9]


def test_torchs_own_functions_are_not_taken_for_patches():
    owners = torch.Tensor, F, torch.functional
    found = [f for owner in owners for f in vars(owner).values() if inspect.isfunction(f)]
    trace = Trace(History(), True, list)
    assert [f for f in found if operation_of(f) and not is_pristine(trace, f)] == []


@pytest.mark.parametrize("writes_first", [False, True])
def test_a_write_that_fails_in_a_handler_has_its_context(writes_first):
    def store(x, at):
        try:
            raise KeyError("first")
        except KeyError:
            if writes_first:
                x.add_(1)
            x[at] = x.sum()

    static = to_static(store)
    with sot.min_graph_size_guard(0), sot.tiering_guard(False):
        for _ in range(4):
            static(torch.ones(3), torch.tensor([0, 1]))
        with pytest.raises(IndexError) as raised:
            static(torch.ones(3), torch.tensor([0, 7]))
    assert repr(raised.value.__context__) == "KeyError('first')" and sot.stats().hits
