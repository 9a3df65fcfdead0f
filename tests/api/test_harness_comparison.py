"""`assert_same_as_eager` passes what is equal, and names each kind of difference."""

import dataclasses
import random
from collections import OrderedDict, deque

import numpy
import pytest
import torch
from torch import nn

from dy2st import not_to_static
from dy2st.testing import Dy2StTestBase, ToStaticMode, set_to_static_mode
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

        with pytest.raises(AssertionError, match=rf"\[sot\] call 1 of 3: {message}"):
            self.assert_same_as_eager(lambda x: (x + 1, faulty(x))[0], inputs=INPUTS)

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

    def test_no_hit(self):
        with pytest.raises(AssertionError, match="no cached segment was hit"):
            self.assert_same_as_eager(lambda x: x + 1, inputs=INPUTS[:1])


def caused_by(cause):
    error = ValueError("outer")
    error.__cause__ = cause
    return error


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
