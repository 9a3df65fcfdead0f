"""Expressions mean what Python's arithmetic does, in Python and in the native runtime."""

import operator
import random

import pytest
import torch
from fuzzing import seeds

from sot import native
from sot.ir.domain import Domain, solutions
from sot.ir.expressions import Expr, apply, evaluate, variable
from sot.ir.sizes import Example, known, require

a, b, c = map(variable, range(3))


def test_equal_polynomials_are_one_object():
    assert (a + 1) * (b + 2) is a * b + 2 * a + b + 2
    assert (a + 1) * b * 4 // (a + 1) is 4 * b and (8 * a + 3) // 4 is 2 * a and 8 * a % 4 == 0


def test_what_the_least_sizes_settle_needs_no_condition():
    assert all(map(known, [a > 1, a * b > a, a * b >= a + b, 2 * a != 7, a % 3 >= 0, a < 2**63]))
    assert not any(map(known, [a > 2, a <= 2, a == b, a != b, a - b >= 0]))


def test_a_claim_cannot_be_branched_on_unasked():
    with pytest.raises(TypeError, match="known"):
        bool(a < 5)
    with Example([3, 4]) as example:
        assert require(a < 5) and not require(a == b)
    assert list(example.conditions) == [a < 5, a != b]


def test_floats_keep_their_grouping():
    assert (a * 0.1) * 3 is not a * (0.1 * 3) and a * 1.0 is not a and a + 0.0 is not a + -0.0


def test_equations_remove_variables():
    assert solutions([b == a + 1, c == 2 * b, a < 9]) == {b: a + 1, c: 2 * a + 2}


def random_formula(choose, depth):
    """A function that takes numbers and expressions alike."""
    if not depth:
        at, constant = choose.randrange(5), choose.choice([-3, 0, 1, 2, 8, 0.5, -1.25])
        return lambda *sizes: sizes[at] if at < 3 else constant
    left, right = (random_formula(choose, choose.randrange(depth)) for _ in range(2))
    op = choose.choice("add add sub mul mul floordiv mod truediv floor ceil trunc".split())
    if op in ("floordiv", "mod"):
        return lambda *sizes: apply(op, apply("trunc", left(*sizes)), apply("ceil", right(*sizes)))
    if op in ("floor", "ceil", "trunc"):
        return lambda *sizes: apply(op, left(*sizes))
    return lambda *sizes: getattr(operator, op)(left(*sizes), right(*sizes))


@pytest.mark.parametrize("seed", seeds("SIZES_FUZZ_PROGRAMS", 8))
def test_random_formulas(seed):
    native.loader.settle()
    choose, runtime = random.Random(seed), native.runtime()
    for _ in range(200):
        one, other = random_formula(choose, 4), random_formula(choose, 2)
        compare = choose.choice([operator.eq, operator.ne, operator.lt, operator.ge])
        sizes = [choose.randint(2, 9) for _ in range(3)]
        try:
            wanted = [one(*sizes), compare(one(*sizes), other(*sizes))]
        except ZeroDivisionError:
            continue
        formulas = [one(a, b, c), compare(one(a, b, c), other(a, b, c))]
        memo = dict(zip((a, b, c), sizes, strict=True))
        assert repr([evaluate(formula, memo) for formula in formulas]) == repr(wanted)
        if runtime and all(type(formula) is Expr for formula in formulas):
            domain = runtime.load_domain(Domain([0, 1, 2], [a, b, c], [], formulas))
            key = runtime.describe(sizes, b"\1\1\1")[1]
            assert runtime.solve(domain, key) == (*sizes, *wanted)


def test_a_value_that_does_not_exist_serves_no_call():
    native.loader.settle()
    if (runtime := native.runtime()) is None:
        pytest.skip("needs a C++ compiler")
    domain = runtime.load_domain(Domain([0], [a, 1], [], [12 // (a - 3), a * a * a * a]))
    keys = [runtime.describe([torch.empty(n)], b"\0")[1] for n in (5, 3, 1, 1 << 14)]
    assert [runtime.solve(domain, key) for key in keys] == [(5, 6, 625), None, None, None]
