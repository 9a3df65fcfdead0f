"""A function that does not gain runs eagerly for a while. The clock here is the tests' own."""

import random
from types import SimpleNamespace

import pytest
import torch

import dy2st
import sot
from dy2st import to_static
from sot import psdb
from sot.runtime import ledger

X = torch.ones(3)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(ledger, "perf_counter", lambda: clock.now)
    with sot.strict_mode_guard(False), sot.min_graph_size_guard(0):
        yield clock


def ways(clock, seconds, calls, **options):
    """Whether each call was traced. `seconds` gives a call's time from that."""
    taken = []

    @to_static(**options)
    def step(x):
        y = x + 1
        spend(psdb.in_sot())
        return y * 2

    @dy2st.not_to_static
    def spend(is_traced):
        taken.append(is_traced)
        clock.now += seconds(is_traced)

    for _ in range(calls):
        assert step(X).tolist() == [4, 4, 4]
    return taken


def rested():
    return [record for record in sot.stats().records if record.code == "slower"]


def test_a_function_that_loses_rests_and_is_tried_again_ever_more_rarely(clock):
    taken = ways(clock, lambda is_traced: 0.02 if is_traced else 0.01, 3000)
    assert 0 < sum(taken[100:1000]) and sum(taken) < 150
    (record,) = rested()
    assert record.place.function.endswith("step")


def test_a_function_that_gains_spends_few_calls_on_knowing_it(clock):
    noise = random.Random(0)
    taken = ways(clock, lambda is_traced: noise.uniform(1, 1.5) * (1 if is_traced else 2), 3000)
    assert 0 < taken.count(False) < 40 and not rested()


def test_a_function_that_comes_to_gain_is_traced_again(clock):
    taken = ways(
        clock, lambda is_traced: 2 if is_traced and clock.now < 60 else 1 - is_traced / 2, 600
    )
    assert rested() and sum(taken[-300:]) > 280


def test_a_cheap_function_is_left_alone(clock):
    assert all(ways(clock, lambda is_traced: 2e-5 if is_traced else 1e-5, 1000))


@pytest.mark.parametrize("backend", ["hostgraph", "eager", lambda graph, inputs: graph])
def test_a_chosen_backend_is_never_second_guessed(clock, backend):
    assert all(ways(clock, lambda is_traced: 1 + is_traced, 100, backend=backend))


@pytest.mark.parametrize(
    "guard", [lambda: sot.tiering_guard(False), lambda: sot.strict_mode_guard(True)]
)
def test_flags_that_ask_for_tracing_get_it(clock, guard):
    with guard():
        assert all(ways(clock, lambda is_traced: 1 + is_traced, 100))


def test_a_short_loop_that_replays_is_not_timed_for_its_tail(clock, monkeypatch):
    def tick():
        clock.now += 1
        return clock.now

    @to_static
    def halve(x):
        for _ in range(4):
            x = (x * 0.5 + 1).sin().cos()
            psdb.breakgraph()
        return x

    with sot.tiering_guard(False):
        for _ in range(4):
            halve(X)
    monkeypatch.setattr(ledger, "perf_counter", tick)
    before = sot.stats()
    for _ in range(100):
        halve(X)
    assert (sot.stats().hits - before.hits, sot.stats().replays - before.replays) == (500, 400)


def test_a_long_loop_does_not_hide_the_breaks_around_it(clock):
    @dy2st.not_to_static
    def spend(is_traced):
        clock.now += 1 + is_traced

    @to_static
    def halve(x):
        for _ in range(60):
            x = (x * 0.5 + 1).sin().cos()
            psdb.breakgraph()
        for _ in range(3):
            spend(psdb.in_sot())
        return x

    with sot.tiering_guard(False):
        for _ in range(4):
            halve(X)
    before = sot.stats()
    halve(X)
    assert sot.stats().replays - before.replays == 60 and not rested()
    for _ in range(40):
        halve(X)
    assert rested()
