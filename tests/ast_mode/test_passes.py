"""On plain Python values, converted code does exactly what the original does."""

import contextlib
import functools
import itertools
import random
import types

import pytest
import torch
from fuzzing import seeds

import sot
from dy2st import WholeGraphError, to_static
from dy2st.ast_mode.convert import convert

from .random_programs import random_function

SEEDS = seeds("AST_PROGRAMS", 12)
counter = 0


def converted(function):
    code = convert(function.__code__).code
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(cells[name] for name in code.co_freevars)
    twin = types.FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def outcome(function, *args):
    log = []
    try:
        return function(*args, log), log
    except KeyError:
        return KeyError, log


def test_random_programs_on_plain_values():
    for seed in seeds("AST_PROGRAMS", 50):
        function, text = random_function(seed, with_exceptions=True)
        twin = converted(function)
        for args in itertools.product((0, 3, 5), (1, 2, 6), (0, 4), (1, 2)):
            assert outcome(twin, *args) == outcome(function, *args), text


@sot.tiering_guard(False)
@sot.min_graph_size_guard(0)
def test_random_programs_on_tensors():
    """Every test now depends on tensor values, and one graph must serve them all."""
    for seed in SEEDS:
        function, text = random_function(seed, with_exceptions=False)
        sot.OpcodeExecutorCache().clear()
        wrapped, numbers = to_static(function, full_graph=True), random.Random(seed)
        for _ in range(8):
            args = [*(torch.tensor(numbers.randrange(7)) for _ in "abc"), 2]
            assert outcome(wrapped, *args) == outcome(function, *args), text
        assert (sot.stats().fallbacks, sot.stats().breaks) == (0, 0), text
        assert sot.stats().hits >= 6, text


@sot.tiering_guard(False)
@sot.min_graph_size_guard(0)
def test_random_programs_that_raise_on_tensors():
    """Handling an exception that depends on a tensor is refused, but is never answered wrongly."""
    hits = 0
    for seed in SEEDS:
        function, text = random_function(seed, with_exceptions=True)
        sot.OpcodeExecutorCache().clear()
        wrapped = to_static(function, full_graph=True)
        numbers = random.Random(seed)
        with contextlib.suppress(WholeGraphError):
            for _ in range(8):
                args = [*(torch.tensor(numbers.randrange(7)) for _ in "abc"), 2]
                assert outcome(wrapped, *args) == outcome(function, *args), text
        hits += sot.stats().hits
    assert hits >= 3 * len(SEEDS)


def test_each_operand_is_evaluated_and_tested_once():
    class Loud:
        def __init__(self, log, name, value):
            self.log, self.name, self.value = log, name, value
            log.append(f"make {name}")

        def __bool__(self):
            self.log.append(f"test {self.name}")
            return self.value

        def __lt__(self, other):
            return Loud(self.log, f"{self.name}<{other.name}", self.value)

    def function(a, b, c, log):
        if Loud(log, "a", a) and not (Loud(log, "b", b) or Loud(log, "c", c)):
            log.append("taken")
        chain = Loud(log, "x", a) < Loud(log, "y", b) < Loud(log, "z", c)
        return chain.name, (Loud(log, "p", a) or Loud(log, "q", b)).name

    for args in itertools.product((False, True), repeat=3):
        assert outcome(converted(function), *args) == outcome(function, *args)


def test_closures_defaults_globals_and_nonlocals():
    calls = 0

    def function(x, step=2, *rest, scale=3, **more):
        global counter
        nonlocal calls
        if x < 0:
            return None
        calls, counter = calls + 1, counter + 1
        late = [lambda: x for _ in range(2)]
        x = x + step if x else 0
        return [make() * scale for make in late], rest, more

    before = counter
    assert converted(function)(1) == ([9, 9], (), {})
    assert converted(function)(1, 0, 5, scale=2, z=1) == ([2, 2], (5,), {"z": 1})
    assert (calls, counter - before) == (2, 2)


class Base:
    def size(self, x):
        return x + 1


class _Child(Base):
    __offset = 10

    @functools.cache  # noqa: B019
    def size(self, x):
        if x:
            return super().size(x) + self.__offset
        return super(_Child, self).size(x), [self.__offset for _ in "a"]  # noqa: UP008


def test_super_private_names_and_decorators():
    twin = converted(_Child.size.__wrapped__)
    assert (twin(_Child(), 1), twin(_Child(), 0)) == (12, (1, [10]))
    assert twin.__code__.co_qualname == "_Child.size"


def test_lambdas_on_one_line_are_told_apart():
    first, second = (lambda x: 1 if x else 2), (lambda x: 3 if x else 4)
    assert [converted(f)(x) for f in (first, second) for x in (1, 0)] == [1, 2, 3, 4]


def test_generators_and_jumps_in_finally():
    def numbers(limit):
        for n in range(9):
            if n == limit:
                return "cut"
            if n % 2:
                continue
            yield n

    def overrides():
        for n in range(3):
            try:
                return n
            finally:
                if n < 2:
                    continue  # noqa: B012

    assert list(converted(numbers)(5)) == [0, 2, 4]
    with pytest.raises(StopIteration, match="cut"):
        next(converted(numbers)(0))
    assert converted(overrides)() == 2


def test_dead_code_still_makes_names_local():
    def function(x):
        if x:
            return counter  # noqa: F823
        return 0
        counter = 1  # noqa: F841

    with pytest.raises(UnboundLocalError):
        converted(function)(True)


def test_a_path_that_ends_in_a_swallowed_exception_returns_none():
    def function(x):
        if x.sum() > 0:
            return x + 1, x
        with contextlib.suppress(KeyError):
            raise KeyError

    wrapped = to_static(function, full_graph=True)
    with sot.strict_mode_guard(False):
        for value in (1, -1, 2, -2):
            assert wrapped(torch.tensor(value)) == function(torch.tensor(value))
