"""Inductor as a second tier. An interpreter stands in for it, unless `TEST_INDUCTOR=1`."""

import itertools
import os
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from cpu_double import CpuDouble

import sot
from dy2st import to_static
from sot.backends.regions import ReplayBackend
from sot.drivers import upgrade
from sot.drivers.graphs import GraphDriver
from sot.drivers.inductor import jobs, tiers, worker
from sot.ir.plan import View


def model(i, table, counts):
    y = F.layer_norm(F.embedding(i, table), [8]).tanh()
    counts[:, 1].add_(y.sum((1, 2)))
    a, b = y.transpose(0, 1).chunk(2, -1)
    noisy = F.dropout(a * b.sigmoid(), 0.5)
    return ((noisy @ table[:4]).relu() + 1).softmax(-1).mT, a


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    sot.OpcodeExecutorCache().clear()
    monkeypatch.setattr(upgrade, "HOT", 0)
    with sot.fusion_guard(False):
        yield


@pytest.fixture
def calls(monkeypatch):
    """Those of the stand-in for Inductor's code."""
    seen = []

    def function(stretch, *inputs):
        seen.append(stretch)
        return [tensor.clone() for tensor in worker.interpret(stretch, *inputs)]

    def compiled(job, folder):
        return [partial(function, stretch) for stretch in job._stretches]

    monkeypatch.setattr(jobs.Job, "_compile", compiled)
    return seen


def exercise(run, turns=20):
    table = torch.randn(9, 8)
    for turn in range(turns):
        outcomes = []
        for function in (model, run):
            torch.manual_seed(turn)
            counts = torch.zeros(3, 2)
            outcomes.append(
                (function(torch.randint(9, (3, 5)), table, counts), counts, torch.rand(1))
            )
        torch.testing.assert_close(*outcomes, check_stride=True)
        sot.settle()
    return {record.code for record in sot.stats().records}


def set_winner(monkeypatch, inductor):
    """Replace the clock. The race begins with Inductor, and reads the clock twice a call."""
    ticks = itertools.accumulate(itertools.cycle([0, 1 if inductor else 3, 0, 2]))
    monkeypatch.setattr(tiers.TieredReplay, "_now", lambda _: next(ticks))


@pytest.mark.parametrize("wins", [True, False])
def test_the_faster_of_the_two_serves_later_calls(calls, monkeypatch, wins):
    set_winner(monkeypatch, inductor=wins)
    run = to_static(model, backend="inductor")
    assert exercise(run) == (set() if wins else {"no-gain"})
    names = {name for stretch in calls for name, _, _ in stretch.calls}
    assert "_softmax.default" in names and not {"embedding.default", "bernoulli_.float"} & names
    calls.clear()
    exercise(run, 2)
    assert bool(calls) == wins
    with pytest.raises(IndexError, match="index out of range in self"):
        run(torch.full((3, 5), -1), torch.randn(9, 8), torch.zeros(3, 2))


def test_without_tiering_there_is_no_race(calls, monkeypatch):
    set_winner(monkeypatch, inductor=False)
    run = to_static(model, backend="inductor")
    with sot.tiering_guard(False):
        exercise(run, 2)
    for _ in range(12):
        calls.clear()
        assert not exercise(run, 1) and calls


def test_deterministic_algorithms_keep_the_replay(calls, monkeypatch):
    set_winner(monkeypatch, inductor=True)
    torch._C._set_deterministic_algorithms(True)  # the public switch imports Inductor
    try:
        assert exercise(to_static(model, backend="inductor")) == {"mode"}
    finally:
        torch._C._set_deterministic_algorithms(False)
    assert sot.stats().replays and not calls


def test_a_failed_compilation_leaves_the_replay(monkeypatch):
    monkeypatch.setattr(jobs, "_WORKER", "this.module.does.not.exist")
    assert exercise(to_static(model, backend="inductor"), 8) == {"compiler-failed"}
    assert sot.stats().replays == 5


def test_compiled_code_is_captured_into_a_device_graph(calls, monkeypatch):
    set_winner(monkeypatch, inductor=True)
    driver = tiers.TieredDriver(GraphDriver(CpuDouble(monkeypatch)))
    assert not exercise(to_static(model, backend=ReplayBackend(lambda _: driver, forced=True)))
    assert calls


def test_a_window_is_the_view_that_it_stands_for():
    flat = torch.arange(120)
    for seed in range(300):
        rng, tensor = (
            random.Random(seed),
            flat.view(random.Random(seed).choice([(4, 5, 6), (120,)])),
        )
        for _ in range(3):
            dim = rng.randrange(tensor.dim())
            first, step = rng.randrange(tensor.size(dim)), rng.choice([1, 1, 2])
            tensor = tensor.movedim(dim, 0)[first::step]
            tensor = tensor.expand(2, *tensor.shape) if rng.random() < 0.2 else tensor
        view = View(0, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
        assert torch.equal(worker.window(flat, view), tensor)


@pytest.mark.skipif(not os.environ.get("TEST_INDUCTOR"), reason="compiles for half a minute")
def test_the_real_inductor(monkeypatch):
    set_winner(monkeypatch, inductor=True)
    assert not exercise(to_static(model, backend="inductor"))
