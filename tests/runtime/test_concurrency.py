"""What other threads and signal handlers do while a graph runs. A backend plays their part."""

import signal
import types
from collections import Counter, defaultdict
from unittest import mock

import pytest
import torch

import sot
from dy2st import to_static
from sot.whole import witnesses

X = torch.ones(3)
calls = 0


def with_meanwhile(action):
    """A backend that calls `action` after each run of a graph, as native code lets a signal in."""

    def backend(module, inputs):
        def run(*inputs):
            outputs = module.forward(*inputs)
            action()
            return outputs

        return run

    return backend


@pytest.fixture
def alarm():
    """Gives a function that makes a signal handler raise, once `armed` has an exception."""
    armed = []

    def handler(*_):
        if armed:
            raise armed.pop()

    previous = signal.signal(signal.SIGUSR1, handler)
    yield armed, with_meanwhile(lambda: signal.raise_signal(signal.SIGUSR1))
    signal.signal(signal.SIGUSR1, previous)


def test_no_count_is_lost():
    class Owner:
        __slots__ = ("slot",)
        shared = 0

    state, owner = types.SimpleNamespace(total=0.0), Owner()
    tables, cell, owner.slot = [{"n": 0}, defaultdict(int, n=0), Counter(n=0)], 0, 0
    start, runs = calls, []

    def count():
        global calls
        nonlocal cell
        calls += 1
        cell = cell + 1
        state.total -= 1.0
        owner.slot += 1
        Owner.shared += 1
        for table in tables:
            table["n"] += 1

    @to_static(backend=with_meanwhile(lambda: runs.append(count())))
    def serve(x):
        count()
        return x + 1

    for _ in range(6):
        serve(X)
    counts = [calls - start, cell, -state.total, owner.slot, Owner.shared]
    assert runs and {*counts, *[table["n"] for table in tables]} == {6 + len(runs)}


def until_stopped(x, state):
    for _ in range(200):
        if state.stop:
            return "stopped"
        x = x + 1
    return "finished"


def while_running(x, state):
    turns = 0
    while state.stop is not True:
        x, turns = x + 1, turns + 1
        if turns == 200:
            return "finished"
    return "stopped"


@pytest.mark.parametrize("work", [until_stopped, while_running])
def test_hot_loop_sees_its_stop_flag(work):
    state = types.SimpleNamespace(stop=False, will_stop=False)
    wrapped = to_static(
        work, backend=with_meanwhile(lambda: setattr(state, "stop", state.will_stop))
    )
    assert [wrapped(X, state) for _ in range(2)] == ["finished"] * 2
    state.will_stop = True
    assert wrapped(X, state) == "stopped"


def test_loop_that_waits_for_no_flag_is_one_graph():
    def work(x, state):
        for turn in range(100):
            assert state.ready
            if not state.ready:
                raise ValueError("not ready")
            if turn >= state.limit:
                break
            if state.ready:
                x = x + 1
        return x

    assert to_static(work)(X, types.SimpleNamespace(ready=True, limit=80))[0] == 81
    assert sot.stats().breaks == 0


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop, torch.optim.SGD])
def test_optimizer_of_many_parameters_is_one_graph(kind):
    weights = [torch.nn.Parameter(torch.ones(2)) for _ in range(40)]
    for weight in weights:
        weight.grad = torch.ones(2)
    optimizer = kind(weights, lr=0.1)
    optimizer.step()
    to_static(lambda: optimizer.step())()
    assert (sot.stats().graphs, sot.stats().breaks) == (1, 0)


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_interrupt_leaves_counter_and_tensor_in_step(alarm, error):
    (armed, backend), state, count = alarm, types.SimpleNamespace(steps=0), torch.zeros(())

    @to_static(backend=backend)
    def step(x):
        with torch.no_grad():
            count.add_(1)
            state.steps += 1
            state.last = x.sin()

    for _ in range(4):
        step(X)
    armed.append(error)
    with pytest.raises(error):
        step(X)
    assert state.steps == count.item() == 5


def test_interrupt_does_not_skip_clean_up(alarm):
    (armed, backend), state = alarm, types.SimpleNamespace(busy=False)

    @to_static(backend=backend)
    def step(x):
        state.busy = True
        try:
            return x.add_(1).sin()
        finally:
            state.busy = False

    for _ in range(3):
        step(X.clone())
    armed.append(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        step(X.clone())
    assert not state.busy


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_interrupt_reaches_the_functions_handler(alarm, error):
    armed, backend = alarm

    @to_static(backend=backend)
    def work(x):
        try:
            return x.sin()
        except (KeyboardInterrupt, TimeoutError):
            return "gave up"

    for _ in range(3):
        work(X)
    armed.append(error)
    assert work(X) == "gave up"


def test_rehearsal_keeps_the_counts_of_others():
    state = types.SimpleNamespace(calls=0)

    @to_static(full_graph=True, backend="eager")
    def serve(x):
        state.calls += 1
        return x + 1

    def operate(*args, real=witnesses.operate):
        state.calls += 100
        return real(*args)

    with mock.patch.object(witnesses, "operate", operate):
        serve(X)
    assert state.calls == 101
