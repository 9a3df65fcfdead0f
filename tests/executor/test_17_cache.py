"""The cache and its counters, and what each flag does to a call."""

import logging
import os

import pytest
import torch

import sot
from dy2st import to_static
from dy2st.testing import ToStaticMode, allow_uncompiled, set_to_static_mode

from .course import Lesson, each, signed, vectors

DTYPES = torch.float32, torch.float64, torch.int32, torch.int64


def chain(x, length):
    for _ in range(length):
        x = x + 1
    return x


def branching(x):
    return x + 1 if x.sum() > 0 else x - 1


def inspecting(x):
    y = x + 1
    return locals()["y"]


def codes(kind):
    return [record.code for record in sot.stats().records if record.kind == kind]


class Backend:
    """Notes the number of operations of each graph that it builds, and counts the runs."""

    def __init__(self):
        self.sizes, self.runs = [], 0

    def __call__(self, graph, example_inputs):
        self.sizes.append(sum(node.op.startswith("call") for node in graph.graph.nodes))

        def run(*inputs):
            self.runs += 1
            return graph(*inputs)

        return run


@set_to_static_mode(ToStaticMode.SOT)
class TestCache(Lesson):
    def test_counters(self):
        stats = self.assert_agrees(branching, signed())
        assert (stats.translations, stats.graphs, stats.breaks, stats.fallbacks) == (3, 3, 1, 0)
        assert stats.hits == 2 * len(signed()) - 3
        assert sot.OpcodeExecutorCache().translate_count == 3

    def test_clear_forgets_segments_and_counters(self):
        static, cache = to_static(branching), sot.OpcodeExecutorCache()
        assert cache is sot.OpcodeExecutorCache()
        static(torch.ones(4))
        snapshot = sot.stats()
        cache.clear()
        assert sot.stats() == type(snapshot)() != snapshot
        static(torch.ones(4)), static(torch.ones(4))
        assert cache.translate_count == 2

    def test_graph_is_built_once_on_its_first_hit(self):
        backend = Backend()
        static = to_static(chain, backend=backend)
        static(torch.ones(2), 3)
        assert backend.sizes == []
        assert [static(torch.ones(2), 3).tolist() for _ in range(3)] == [[4, 4]] * 3
        assert (backend.sizes, backend.runs) == ([3], 3)

    def test_variants_alternate_without_tracing_again(self):
        self.assert_whole(lambda x, dtype: x.to(dtype), each(*DTYPES) * 3, traces=4)

    def test_retrace_says_what_changed(self):
        stats = self.assert_whole(lambda x, config: x * config["k"], each({"k": 1}, {"k": 1.5}))
        [record] = stats.records
        assert record.kind == "retrace" and "config['k']" in record.reason

    def test_replay_is_counted(self):
        stats = self.assert_whole(lambda x: chain(x, 3), vectors(6), backend="hostgraph")
        assert stats.replays >= 3

    @sot.cache_size_guard(2)
    def test_full_cache_keeps_serving(self):
        backend = Backend()
        inputs = each(*DTYPES) + each(*DTYPES[:2])
        self.assert_falls_back(lambda x, dtype: x.to(dtype), "cache-full", inputs, backend=backend)
        assert backend.runs >= 6


@set_to_static_mode(ToStaticMode.SOT_MGS10)
class TestMinGraphSize(Lesson):
    def test_threshold(self):
        backend = Backend()
        self.assert_whole(lambda x: chain(x, 9), backend=backend)
        assert backend.sizes == [] and codes("small") == ["min-graph-size"]
        self.assert_whole(lambda x: chain(x, 10), backend=backend)
        assert (backend.sizes, backend.runs) == ([10], 2)

    def test_each_subgraph_is_judged_alone(self):
        def program(x):
            x = chain(x, 3)
            print(end="")
            return chain(x, 12)

        backend = Backend()
        assert self.assert_breaks(program, 1, backend=backend).graphs == 1
        assert (backend.sizes, backend.runs) == ([12], 2)

    def test_verdict_is_guarded(self):
        backend = Backend()
        self.assert_whole(lambda x, big: chain(x, 12 if big else 1), each(False, True, False, True),
                          backend=backend)  # fmt: skip
        assert backend.runs == 3

    def test_early_exit_does_not_end_tracing(self):
        backend = Backend()
        inputs = [-torch.ones(4)] * 3 + [torch.ones(4)] * 8
        self.assert_agrees(lambda x: chain(x, 12) if x.sum() > 0 else x, inputs, backend=backend)
        assert backend.runs >= 3

    def test_small_call_has_its_effects_once(self):
        def program(x, log):
            log.append(x.add_(1).sum().item())
            print(len(log))

        log = []
        self.assert_agrees(program, [(x, log) for x in vectors(12)])


@set_to_static_mode(ToStaticMode.SOT)
class TestFlags(Lesson):
    def test_code_made_under_another_value_is_not_served(self):
        backend = Backend()
        static = to_static(chain, backend=backend)
        for least, runs in ((0, 2), (10, 2), (3, 4), (0, 7)):
            with sot.min_graph_size_guard(least):
                for x in vectors():
                    assert torch.equal(static(x, 3), x + 1 + 1 + 1)
            assert backend.runs == runs

    def test_backend_flag(self):
        for name in ("eager", "hostgraph"):
            os.environ["SOT_BACKEND"] = name
            stats = self.assert_whole(lambda x: chain(x, 3), vectors(6))
            assert (stats.replays > 0) == (name == "hostgraph")

    def test_switch(self):
        static = to_static(branching)
        with sot.enable_to_static_guard(False):
            assert static(torch.ones(1)) == 2
        assert sot.stats().translations == 0

    @allow_uncompiled
    def test_strict_mode_raises_at_every_fallback(self):
        static = to_static(inspecting)
        for x in vectors():
            with pytest.raises(sot.StrictModeError, match="frame-inspection"):
                static(x)

    @allow_uncompiled
    def test_strict_mode_error_passes_the_users_handlers(self):
        def program(x):
            try:
                return inspecting(x)
            except RuntimeError:
                return None

        with pytest.raises(sot.StrictModeError):
            to_static(program)(torch.ones(1))

    @allow_uncompiled
    def test_backend_that_raises(self):
        def broken(graph, example_inputs):
            raise NotImplementedError("no")

        with pytest.raises(AssertionError, match="StrictModeError"):
            self.assert_whole(lambda x: x + 1, backend=broken)
        with sot.strict_mode_guard(False):
            self.assert_whole(lambda x: x + 1, backend=broken)
        assert set(codes("fault")) == {"backend"}

    def test_log_level(self):
        with self.assertLogs("sot", logging.DEBUG) as logs:
            with sot.log_level_guard("warning"):
                self.assert_agrees(lambda x: (x + 1).tolist())
            with sot.log_level_guard("info"):
                self.assert_agrees(branching)
        assert [record.getMessage().count("tensor-branch") for record in logs.records] == [1]
