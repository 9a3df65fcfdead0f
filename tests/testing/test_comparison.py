"""`assert_same_as_eager` passes what is equal, and names each kind of difference."""

import dataclasses
import random
from collections import OrderedDict, deque

import numpy
import pytest
import torch
from torch import nn

import sot
from dy2st import not_to_static
from dy2st.testing import Dy2StTestBase, ToStaticMode, set_to_static_mode, test_sot_only
from dy2st.testing.compare import Comparison
from sot.flags import ENABLE_TO_STATIC

INPUTS = [torch.arange(3.0) + step for step in range(3)]


@dataclasses.dataclass(slots=True)
class Box:
    value: object


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.zeros(3))

    def forward(self, x):
        return self.total.add_(x) * 2


@test_sot_only
class TestAgreement(Dy2StTestBase):
    def test_effects_and_errors(self):
        def noisy(x, log):
            log.append(x.add_(1).sum())
            print("called")
            if x.sum() > 10:
                raise ValueError("too large")
            return x + torch.rand(3) + random.random()

        self.assert_same_as_eager(noisy, inputs=[(x, []) for x in INPUTS])
        assert INPUTS[0].tolist() == [0, 1, 2]

    def test_module_is_copied(self):
        counter = Counter()
        stats = self.assert_same_as_eager(counter, inputs=INPUTS)
        assert stats.graphs == (1 if self.mode is ToStaticMode.SOT else 0)
        assert "forward" not in vars(counter) and not counter.total.any()

    def test_generators_are_left_as_they_were(self):
        before = torch.get_rng_state(), random.getstate()
        self.assert_same_as_eager(lambda x: x + torch.rand(3), inputs=INPUTS)
        assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


@set_to_static_mode(ToStaticMode.SOT)
class TestDisagreement(Dy2StTestBase):
    def check(self, fault, message):
        """Run `fault` on the static side only."""

        @not_to_static
        def faulty(x):
            return fault(x) if ENABLE_TO_STATIC.get() else None

        with pytest.raises(AssertionError, match=rf"\[sot_legacy_ir\] call 1 of 3: {message}"):
            self.assert_same_as_eager(lambda x: (x + 1, faulty(x))[0], inputs=INPUTS)
        self.assert_same_as_eager(torch.sin, inputs=INPUTS)

    def test_exception(self):
        self.check(lambda x: 1 / 0, "raised ZeroDivisionError.*but eager returned")

    def test_mutation(self):
        self.check(lambda x: x.zero_(), r"arguments\[0\] differs")

    def test_printing(self):
        self.check(lambda x: print("extra"), "printed text is 'extra")

    def test_random_numbers(self):
        self.check(lambda x: torch.rand(1), r"next random number\['torch'\]")

    def test_wrong_backend(self):
        def shifted(graph, example_inputs):
            return lambda *inputs: graph(*(x + 1 for x in inputs))

        with pytest.raises(AssertionError, match="call 2 of 3: result differs"):
            self.assert_same_as_eager(lambda x: x.sin(), inputs=INPUTS, backend=shifted)

    def test_wrong_gradient(self):
        def steeper(graph, example_inputs):
            return lambda *inputs: [2 * y - y.detach() for y in graph(*inputs)]

        layer, leaves = nn.Linear(3, 1), [x.clone().requires_grad_() for x in INPUTS]
        for target, inputs, source in (
            (torch.sin, leaves, r"arguments\[0\]"),
            (layer, INPUTS, r"target._parameters\['weight'\]"),
            (lambda x: layer(x), INPUTS, "a shared tensor of shape"),
        ):
            with pytest.raises(AssertionError, match=f"of 3: the gradient of {source}"):
                self.assert_same_as_eager(target, inputs, backend=steeper)
        assert layer.weight.grad is None

    def test_result_that_a_later_call_overwrites(self):
        def reusing(graph, example_inputs):
            buffer = torch.empty(3)
            return lambda *inputs: [buffer.copy_(y) for y in graph(*inputs)]

        with pytest.raises(AssertionError, match="after the last call: result 2 differs"):
            self.assert_same_as_eager(torch.sin, INPUTS, backend=reusing)

    def test_errors_must_be_expected(self):
        def program(x):
            raise KeyError(x + 1)

        self.assert_same_as_eager(program, INPUTS, raises=LookupError)
        for raises in (None, ValueError):
            with pytest.raises(AssertionError, match="eager raised KeyError"):
                self.assert_same_as_eager(program, INPUTS, raises=raises)
        with pytest.raises(AssertionError, match="no call raised"):
            self.assert_same_as_eager(torch.sin, INPUTS, raises=KeyError)

    def test_no_inputs(self):
        with pytest.raises(ValueError, match="needs inputs"):
            self.assert_same_as_eager(torch.sin, [])

    def test_switched_off(self):
        with sot.enable_to_static_guard(False):
            with pytest.raises(AssertionError, match="Nothing was traced"):
                self.assert_same_as_eager(torch.sin, INPUTS)

    def test_no_hit(self):
        self.assert_same_as_eager(torch.sin, INPUTS)
        with pytest.raises(AssertionError, match="no compiled code ran"):
            self.assert_same_as_eager(lambda x: x + 1, inputs=INPUTS[:1], final_tier=False)


def caused_by(cause):
    error = ValueError("outer")
    error.__cause__ = cause
    return error


def twice(value, again):
    return [value, again(value)]


def with_grad(value):
    leaf = torch.ones(1, requires_grad=True)
    leaf.grad = torch.tensor([value])
    return leaf


@pytest.mark.parametrize(
    ("make", "one", "other", "message"),
    [
        (lambda v: [v], 1, True, "it[0] is of type int"),
        (lambda v: {"k": deque([v])}, float("nan"), 1.0, "it['k'][0] is nan"),
        (lambda n: [0] * n, 1, 2, "it has length 1"),
        (OrderedDict.fromkeys, "ab", "ba", "it.keys()[0] is 'a'"),
        (lambda v: Box(torch.tensor(v)), 1.0, 1.1, "it.value differs"),
        (torch.tensor, 10**6, 10**6 + 1, "it differs"),
        (lambda v: torch.ones(1, requires_grad=v), True, False, "it has requires_grad True"),
        (with_grad, 1.0, 2.0, "it.grad differs"),
        (numpy.array, [1.0, 2.0], [1.0, 3.0], "it[1] is 2.0"),
        (lambda v: numpy.ones(1, v), "f4", "f8", "it has dtype"),
        (KeyError, "a", "b", "it says"),
        (caused_by, KeyError(), None, "it.__cause__ is of type KeyError"),
        (lambda f: twice([], f), list, lambda v: v, "it[1] is not the same object as it[0]"),
        (lambda f: twice([], f), lambda v: v, list, "it[1] is the same object as it[0]"),
        (lambda f: twice(torch.ones(1), f), torch.clone, torch.detach, "it[1] is not in the same"),
        (lambda v: ExceptionGroup("g", [v()]), KeyError, OSError, "it.exceptions[0] is of type"),
        (slice, 1, 2, "it.stop is 1"),
        (range, 1, 2, "it is range(0, 1)"),
    ],
)
def test_first_difference(make, one, other, message):
    assert Comparison(1e-4, 1e-5).difference(make(one), make(one), "it") is None
    assert Comparison(1e-4, 1e-5).difference(make(one), make(other), "it").startswith(message)


def test_cycles_end():
    one, other = Box(None), Box(None)
    one.value, other.value = [one, 1], [other, 2]
    assert Comparison(0, 0).difference(one, other, "it").startswith("it.value[1] is 1")
