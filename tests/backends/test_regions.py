"""When the layer records, what it keeps, and what it lets go."""

import gc
import itertools
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from hand_graphs import assert_identical, call, codes, compare, graph_of, layer, replays

from dy2st import to_static
from sot import backends, flags, native, report
from sot.backends import regions
from sot.drivers import budget
from sot.drivers.host import HostDriver, NativeReplay
from sot.record import keys
from sot.record.recorder import Recorder


@pytest.fixture
def auto(runtime):
    return backends.resolve("auto")


@pytest.fixture
def recordings(monkeypatch):
    made, run = [], Recorder.run
    monkeypatch.setattr(Recorder, "run", lambda self: made.append(None) or run(self))
    return made


def square(_):
    return torch.randn(4, 4), torch.randn(4, 4)


def test_auto_records_a_key_at_its_second_call(auto):
    assert compare(auto, layer, square) == 3


def test_auto_leaves_graphs_that_cannot_pay(auto):
    assert compare(auto, lambda x, w: x @ w, square) == 0
    assert compare(auto, lambda x, w: (x.t()[1:] + w[1:]).unsqueeze(0), square) == 0
    assert codes() == {"no-gain"}


def test_auto_runs_eagerly_without_the_runtime(no_runtime, recordings):
    assert compare(backends.resolve("auto"), layer, square) == 0
    assert not recordings


def test_a_forced_driver_reports_inputs_on_another_device(runtime):
    assert compare(backends.resolve("cudagraph"), layer, square) == 0
    assert codes() == {"device"}


@pytest.mark.usefixtures("exact_only")
def test_keys_that_never_recur_are_never_recorded(auto, recordings):
    run = auto(graph_of(lambda x: x.sin().cos() + 1), [])
    for length in range(5000):
        run(torch.empty(length))
    assert not recordings and len(run.__self__._cache._sightings) <= 2048


@pytest.mark.usefixtures("exact_only")
def test_ints_that_never_recur_are_recorded_once(auto, recordings):
    run, x = auto(graph_of(lambda x, n: x[:n].sin().cos() + 1), []), torch.ones(100)
    for length in range(100):
        run(x, length)
    assert len(recordings) == 1


@pytest.mark.usefixtures("exact_only")
def test_many_shapes_must_each_recur_more_often(auto, recordings):
    run = auto(graph_of(lambda x: x.sin().cos() + 1), [])
    inputs = [torch.ones(length) for length in range(1, 21)]
    for x in inputs * 2:
        run(x)
    assert len(recordings) <= 4
    for x in inputs * 2:
        run(x)
    assert len(recordings) == 20


def test_a_refused_key_is_not_recorded_again(auto, recordings):
    compare(auto, lambda x, w: (x.t()[1:] + w[1:]).unsqueeze(0), square, calls=40)
    assert len(recordings) == 1


def test_a_full_table_keeps_serving_and_then_follows_the_program(host, monkeypatch, recordings):
    monkeypatch.setattr(budget, "MOST_KEYS", 2)
    run = host(graph_of(lambda x: x.sin() + 1), [])
    for length in [1, 2, 3] * 40:
        run(torch.ones(length))
    assert len(recordings) == 2 and codes() == {"budget"}
    for _ in range(2 * budget.SIGHTINGS_TO_EVICT):
        run(torch.ones(4))
    assert len(recordings) == 3


def test_memory_stays_within_the_budget(double):
    gc.collect()
    run = double.backend(graph_of(lambda x: x.sin() + 1), [])
    with flags.replay_memory_guard(1):
        for length in range(50_000, 80_000, 5_000):
            before, x = replays(), torch.ones(length)
            for _ in range(20):
                run(x)
            assert replays() > before
            assert 8 * length < budget.in_use() <= 1 << 20 and len(double.graphs) <= 2


def test_a_budget_of_nothing_means_no_replays(host):
    with flags.replay_memory_guard(0):
        assert compare(host, layer, square) == 0
    assert codes() == {"budget"}


@pytest.mark.parametrize("dropped", ["function", "model"])
def test_replays_are_freed_without_the_collector(rig, dropped):
    gc.collect()
    before, x = budget.in_use(), rig.randn(4, 4)
    held = {"function": rig.backend(graph_of(layer), []), "model": torch.nn.Parameter(x + 1)}
    with torch.no_grad():
        for _ in range(3):
            held["function"](x, held["model"])
    assert budget.in_use() > before
    del held[dropped]
    if dropped == "function":
        gc.collect()  # An fx graph is a cycle.
    assert budget.in_use() == before


def test_a_plan_moves_to_the_runtime_when_it_arrives(runtime, no_runtime, recordings):
    graph, inputs = graph_of(layer), square(0)
    run = backends.resolve("hostgraph")(graph, [])
    for turn in range(4):
        if turn == 2:
            native.loader.module = runtime
        assert_identical(run(*inputs), graph(*inputs))
    (entry,) = run.__self__._cache.shelf.values()
    assert isinstance(entry.replay, NativeReplay) and len(recordings) == 1 and replays() == 3


def test_a_fault_of_ours_costs_no_result(host, monkeypatch):
    monkeypatch.setattr(HostDriver, "load", lambda *_: 1 / 0)
    with pytest.raises(report.StrictModeError):
        compare(host, layer, square)
    with flags.strict_mode_guard(False):
        assert compare(host, layer, square) == 0
    assert [record.kind for record in report.counters.records] == ["fault"]


def test_an_error_while_recording_leaves_nothing_behind(host):
    graph, x = graph_of(lambda x, i: x.sin()[i]), torch.randn(3)
    run = host(graph, [])
    with pytest.raises(IndexError) as failure:
        run(x, torch.tensor([7]))
    assert backends.blame(failure.value, graph).name == "getitem"
    assert torch._C._len_torch_dispatch_stack() == 0 and torch.is_autocast_cache_enabled()
    for _ in range(3):
        run(x, torch.tensor([1]))
    assert replays() == 2


def test_recording_frees_intermediates_as_eager_does(host):
    seen = []

    def spy(x):
        assert all(ref() is None for ref in seen)
        seen.append(weakref.ref(x.untyped_storage()))
        return x + 1

    host(graph_of(lambda x: call(spy, call(spy, x.sin()).cos())), [])(torch.ones(3))


REFUSED = {
    "dynamic-shape": lambda x: x.nonzero(),
    "host-read": lambda x: x[: x.argmax()],
    "storage": lambda x: x.as_strided((2,), (1,), 1),
    "metadata-write": lambda x: x.unsqueeze_(0),
    "tensor-kind": lambda x: x.view(torch.int32),
    "host-effect": lambda x: (x.is_shared(), x)[1],
}


@pytest.mark.parametrize("code", REFUSED)
def test_a_refusal_names_the_line(host, code):
    def function(x):
        return REFUSED[code](x.sin()) + 1

    assert compare(host, function, lambda _: (torch.randn(8),)) >= 3
    record = next(record for record in report.counters.records if record.code == code)
    assert record.place.file == "model.py" and record.place.line > 1


def test_only_the_node_at_fault_is_reported(host):
    compare(host, lambda x: x[torch.where(x > 0)[1]], lambda _: (torch.randn(4, 4),))
    assert codes() == {"dynamic-shape"}


def test_a_kernel_that_uses_conjugate_views_inside(host):
    def inputs(_):
        return (torch.randn(3, 3, dtype=torch.complex64),)

    assert compare(host, lambda x: torch.linalg.pinv(x), inputs) == 4


def test_a_kernel_that_autocast_acts_inside(host):
    def inputs(_):
        return torch.randn(2, 4), torch.randn(3, 4, 4)

    with torch.autocast("cpu"):
        compare(host, lambda x, w: F.bilinear(x, x, w).sin(), inputs)
    assert codes() == {"autocast"}


def _key_makers():
    x, y = torch.ones(4, 4), torch.ones(4, 4)
    with torch.inference_mode():
        frozen = torch.ones(4, 4)
    calls = [
        *[(x, y), (x, x), (x, x.view(4, 4)), (x.t(), y), (x.double(), y), (frozen, y)],
        *[(x[:2], y[:2]), (x[:2], x[2:]), (x[2:], x[:2]), (x[:2], x[1:3]), (x, [y]), (x, (y,))],
        *[(x, value) for value in (1, 2, True, False, 1.0, "a", "b", None, torch.Generator())],
        *[(x.to("meta"), y), (x.to_sparse(), y), (x.clone().requires_grad_(), y)],
    ]
    modes = [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.autocast("cpu", torch.float16),
        lambda: torch.device("meta"),
        lambda: torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
    ]
    return [(torch.enable_grad, inputs) for inputs in calls] + [(m, (x, y)) for m in modes]


@pytest.mark.parametrize("language", ["python", "native"])
def test_keys_tell_calls_apart_and_ignore_addresses(runtime, language):
    describe = keys.describe if language == "python" else runtime.describe
    found = []
    for mode, inputs in _key_makers():
        with mode():
            found.append(describe(inputs, b"\1\1"))
    assert len(set(found)) == len(found)
    one, other = (torch.ones(8)[:4], 1, 0.5), (torch.zeros(8)[4:], 2, float("nan"))
    assert describe(one, bytes(3)) == describe(other, bytes(3))


def test_sizes_that_recur_by_chance_are_seldom_recorded(auto, recordings, monkeypatch):
    monkeypatch.setattr(regions, "perf_counter", lambda: 0.0)
    run, lengths = auto(graph_of(lambda x: x.sin().cos() + 1), []), random.Random(0)
    for _ in range(1500):
        run(torch.empty(1 + int(lengths.gammavariate(2, 40))))
    assert len(recordings) < 10  # of over a hundred sizes that have come four times


@pytest.mark.usefixtures("exact_only")
def test_a_cycle_over_fixed_sizes_is_recorded_whole(auto, recordings):
    run = auto(graph_of(lambda x: x.sin().cos() + 1), [])
    for turn in range(5 * 40):
        run(torch.empty(1 + turn % 40))
    assert len(recordings) == 40 <= replays()


@pytest.mark.usefixtures("exact_only")
def test_a_rare_size_is_recorded_once_it_has_lost_what_that_costs(auto, recordings, monkeypatch):
    monkeypatch.setattr(regions, "perf_counter", itertools.count().__next__)
    run = auto(graph_of(lambda x: x.sin().cos() + 1), [])
    for turn in range(1000):
        run(torch.empty(1 + turn if turn % 10 else 1))
    assert len(recordings) == 1 and replays() == 20


def test_an_error_reaches_the_program_without_our_mark(runtime):
    @to_static(backend="hostgraph")
    def pick(x, index):
        x.add_(1)
        return x.index_select(0, index)

    with flags.min_graph_size_guard(0):
        for _ in range(4):
            pick(torch.ones(3), torch.tensor([1]))
        with pytest.raises(IndexError) as failure:
            pick(torch.ones(3), torch.tensor([5]))
    assert replays() and vars(failure.value) == {}
