"""The harness compares eager with the code that a long job would run."""

import sys

import pytest
import torch
from torch import nn

import sot
from dy2st import to_static
from dy2st.testing import Arguments, assert_same_as_eager, test_legacy_and_pir_exe_and_pir_api
from sot.codegen import library


@pytest.fixture(autouse=True)
def every_graph():
    sot.OpcodeExecutorCache().clear()
    with sot.min_graph_size_guard(0):
        yield


def step(x, scale=1.0, *, log=None):
    if log is not None:
        log.append(x.sum())
    return (x * scale).tanh() + 1


def test_one_input_is_fused_on_an_empty_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "shared", library.Library())
    with sot.cache_dir_guard(tmp_path):
        stats = assert_same_as_eager(step, [torch.randn(4)])
    assert (stats.fused, stats.replays) == (1, 1) and list(tmp_path.glob("loops/*.so"))


def test_opting_down_makes_each_call_once():
    with sot.tiering_guard(True):
        stats = assert_same_as_eager(step, [torch.randn(4) for _ in range(4)], final_tier=False)
    assert sot.stats().hits == 3 and not stats.fused


def test_the_counters_of_tracing_leave_the_repeats_out():
    stats = assert_same_as_eager(step, [torch.randn(4) for _ in range(3)])
    assert (stats.translations, stats.hits, stats.replays) == (1, 2, 4)


def test_each_repeat_starts_from_the_given_state():
    stats = assert_same_as_eager(lambda items: items.pop() * 2, [[torch.ones(2)]], raises=())
    assert stats.replays


def test_an_input_that_is_known_by_its_identity_replays():
    def noisy(x, generator):
        return x + torch.rand(2, generator=generator)

    assert assert_same_as_eager(noisy, [(torch.ones(2), torch.Generator())]).replays


def test_a_fault_that_only_the_tracing_call_would_show_is_found():
    def clamping(graph, example_inputs):
        return lambda x: graph(x.clamp(min=0))

    inputs = [-torch.ones(2), torch.ones(2), torch.ones(2)]
    assert_same_as_eager(torch.sin, inputs, backend=clamping, final_tier=False)
    sot.OpcodeExecutorCache().clear()
    with pytest.raises(AssertionError, match="round 2, call 1 of 3: result differs"):
        assert_same_as_eager(torch.sin, inputs, backend=clamping)


@test_legacy_and_pir_exe_and_pir_api
def test_a_backward_pass_is_fused_too():
    stats = assert_same_as_eager(nn.Sequential(nn.Linear(3, 3), nn.Tanh()), [torch.ones(2, 3)])
    assert stats.fused >= 2


@pytest.mark.dy2st
def test_a_cell_is_fused_under_a_coverage_tool():
    def program(x):
        for _ in range(10):
            x = x + 1
        return x

    before = sys.gettrace()
    with sot.strict_mode_guard(False):
        sys.settrace(lambda *event: None)
        try:
            results = [to_static(program)(torch.zeros(1)).item() for _ in range(3)]
        finally:
            sys.settrace(before)
    assert results == [10, 10, 10] and sot.stats().fused


def test_keywords_are_passed_and_compared():
    def wrong(x, *, log):
        log.append(sot.flags.ENABLE_TO_STATIC.get())

    assert assert_same_as_eager(step, [Arguments(torch.ones(2), scale=2.0, log=[])]).fused
    assert assert_same_as_eager(lambda batch: batch["x"] + 1, [{"x": torch.ones(2)}]).fused
    with sot.strict_mode_guard(False), pytest.raises(AssertionError, match=r"keywords\['log'\]"):
        assert_same_as_eager(wrong, [Arguments(torch.ones(2), log=[])])


def test_the_gradient_of_a_keyword_is_compared():
    def steeper(graph, example_inputs):
        return lambda *inputs: [2 * y - y.detach() for y in graph(*inputs)]

    with pytest.raises(AssertionError, match=r"the gradient of keywords\['x'\]"):
        assert_same_as_eager(step, [Arguments(x=torch.ones(2).requires_grad_())], backend=steeper)
