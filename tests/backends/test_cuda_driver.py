"""The CUDA driver's call order and failure paths, against a mock of `torch.cuda`."""

import gc
import inspect
import itertools
import threading
from contextlib import contextmanager

import pytest
import torch

from sot import private_torch
from sot.backends.replay import cuda
from sot.backends.replay.driver import Refused


class Stream:
    def __init__(self, mock, name):
        self.mock, self.name = mock, name

    def wait_stream(self, other):
        self.mock.log.append(f"{self.name} waits for {other.name}")


class Graph:
    def __init__(self, mock):
        self.mock, self.name = mock, f"graph{next(mock.graph_numbers)}"

    def register_generator_state(self, generator):
        self.mock.log.append("register")

    def capture_begin(self, pool=None, capture_error_mode="global"):
        mock = self.mock
        assert capture_error_mode == "thread_local" and not mock.capturing
        assert mock.current.name == "side" and mock.index == 1
        assert not gc.isenabled() and not torch.is_inference_mode_enabled()
        mock.capturing = True
        mock.log.append(f"begin {self.name} in {pool}")

    def capture_end(self):
        self.mock.capturing = False
        self.mock.log.append(f"end {self.name}")
        if self.name == self.mock.failing_end:
            raise RuntimeError("operation failed due to a previous error during capture")

    def replay(self):
        self.mock.log.append(f"replay {self.name} on {self.mock.current.name}")

    def reset(self):
        self.mock.log.append(f"reset {self.name}" + " during a capture" * self.mock.capturing)


class MockCuda:
    """Its public attributes replace those of `torch.cuda`."""

    def __init__(self):
        self.log, self.capturing, self.failing_end = [], False, None
        self.graph_numbers, self.pool_numbers = itertools.count(), itertools.count()
        self.index, self.current, self.sync_mode = 0, Stream(self, "user"), 0
        self.default_generators = (torch.Generator(), torch.Generator())

    def CUDAGraph(self):
        return Graph(self)

    def Stream(self):
        return Stream(self, "side")

    def graph_pool_handle(self):
        return f"pool{next(self.pool_numbers)}"

    def current_device(self):
        return self.index

    def current_stream(self):
        return self.current

    def is_current_stream_capturing(self):
        return self.capturing

    def get_sync_debug_mode(self):
        return self.sync_mode

    def set_sync_debug_mode(self, debug_mode):
        self.sync_mode = debug_mode

    def empty_cache(self):
        self.log.append("empty cache")

    def stream(self, stream):
        return self._setting("current", stream)

    def device(self, device):
        return self._setting("index", device)

    @contextmanager
    def _setting(self, name, value):
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)

    def assert_restored(self):
        assert (self.index, self.current.name, self.sync_mode) == (0, "user", 0)
        assert gc.isenabled() and not self.capturing


MOCKED = [n for n in dir(MockCuda()) if hasattr(torch.cuda, n) and not n.startswith("_")]


@pytest.fixture
def mock(monkeypatch):
    mock = MockCuda()
    for name in MOCKED:
        monkeypatch.setattr(torch.cuda, name, getattr(mock, name))
    monkeypatch.setattr(private_torch, "clear_cublas_workspaces", lambda: mock.log.append("clear"))
    monkeypatch.setattr(private_torch, "abandon_pool", lambda _, p: mock.log.append(f"abandon {p}"))
    yield mock
    mock.assert_restored()


@pytest.fixture
def device(mock):
    return cuda.CudaDevice(1)


def nothing():
    pass


def failing(error):
    def function():
        raise error

    return function


def test_the_mock_has_torchs_signatures():
    for name in ("capture_begin", "capture_end", "replay", "reset"):
        real, mocked = (inspect.signature(getattr(c, name)) for c in (torch.cuda.CUDAGraph, Graph))
        assert list(mocked.parameters) == list(real.parameters)[: len(mocked.parameters)]
    public = {name for name in vars(MockCuda) if not name.startswith("_")} - {"assert_restored"}
    assert public <= set(MOCKED)


def test_the_order_of_a_capture(mock, device):
    def kernels():
        mock.log.append(f"kernels, syncs: {mock.sync_mode}")
        return 7

    with torch.inference_mode():
        graph, result = device.capture(kernels, [torch.Generator(), mock.default_generators[1]])
    with device.turn():
        graph.replay()
    assert result == 7
    assert mock.log == [
        *("side waits for user", "clear", "begin graph0 in pool0", "end graph0", "register"),
        *("begin graph1 in pool0", "kernels, syncs: error", "end graph1", "clear"),
        *("user waits for side", "replay graph1 on user"),
    ]


def test_warm_up_runs_once_on_the_side_stream(mock, device):
    device.warm_up(lambda: mock.log.append(f"run on {mock.current.name} with {mock.index}"))
    assert mock.log == ["side waits for user", "run on side with 0", "user waits for side"]
    with pytest.raises(IndexError):
        device.warm_up(failing(IndexError()))
    assert mock.log[-1] == "user waits for side"


def test_the_pool_is_shared_and_goes_with_its_last_graph(mock, device):
    first, second = device.capture(nothing, []), device.capture(nothing, [])
    assert "begin graph2 in pool0" in mock.log
    mock.log.clear()
    del first, second
    assert mock.log == ["reset graph1", "reset graph2", "reset graph0"]
    device.capture(nothing, [])
    assert "begin graph4 in pool1" in mock.log


def test_a_training_forward_has_a_pool_of_its_own(mock, device):
    kept = [device.capture(nothing, [], own_pool) for own_pool in (False, True, True, False)]
    begun = [line.split()[-1] for line in mock.log if line.startswith("begin")]
    assert begun == ["pool0", "pool0", "pool1", "pool2", "pool0"]
    del kept[1]
    assert mock.log[-1] == "reset graph2"


def test_a_failure_ends_the_capture_and_retires_the_pool(mock, device):
    kept = device.capture(nothing, [])
    with pytest.raises(Refused, match="called a synchronizing"):
        device.capture(failing(RuntimeError("called a synchronizing CUDA operation")), [])
    assert mock.log[-3:] == ["end graph2", "clear", "user waits for side"]
    mock.assert_restored()
    device.capture(nothing, [])
    assert "begin graph4 in pool1" in mock.log and kept


def test_an_end_that_raises_is_repaired(mock, device):
    mock.failing_end = "graph1"
    with pytest.raises(Refused, match="previous error"):
        device.capture(nothing, [])
    start = mock.log.index("end graph1") + 1
    assert mock.log[start : start + 3] == ["abandon pool0", "begin graph2 in None", "end graph2"]
    assert device.capture(nothing, []) is not None


def test_an_interrupt_passes_through(mock, device):
    with pytest.raises(KeyboardInterrupt):
        device.capture(failing(KeyboardInterrupt()), [])
    assert "end graph1" in mock.log


@pytest.mark.parametrize("failures", [1, 2])
def test_out_of_memory_is_retried_once(mock, device, failures):
    attempts = []

    def kernels():
        attempts.append(None)
        if len(attempts) <= failures:
            raise torch.OutOfMemoryError

    try:
        succeeded = device.capture(kernels, []) is not None
    except Refused:
        succeeded = False
    assert succeeded == (failures == 1)
    assert len(attempts) == 2 and mock.log.count("empty cache") == 1


def test_no_graph_dies_during_a_capture(mock, device):
    held = [device.capture(nothing, [])]
    kept = device.capture(held.clear, [])
    assert mock.log[-2:] == ["user waits for side", "reset graph1"] and kept


def test_a_disabled_collector_stays_disabled(device):
    gc.disable()
    try:
        device.capture(nothing, [])
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_other_threads_do_not_wait_for_a_capture(mock, device):
    seen = []

    def meanwhile():
        before = len(mock.log)
        seen.extend([device.capture(nothing, []), device.warm_up(lambda: 1), mock.log[before:]])

    def kernels():
        (thread := threading.Thread(target=meanwhile)).start()
        thread.join()

    device.capture(kernels, [])
    assert seen == [None, 1, []]


def test_turns_exclude_each_other_and_order_streams(mock, device):
    with device.turn() as first, device.turn() as second:
        assert first and not second
    for stream in [Stream(mock, "other")] * 2:
        with mock.stream(stream), device.turn():
            pass
    assert mock.log == ["other waits for user"]


def test_a_device_owns_only_its_own_tensors(device):
    owned = [device.owns(torch.device(name)) for name in ("cuda:1", "cuda:0", "cpu")]
    assert owned == [True, False, False]
