import pytest

import sot


@pytest.fixture(autouse=True)
def every_graph_is_compiled():
    sot.OpcodeExecutorCache().clear()
    with sot.min_graph_size_guard(0):
        yield


@pytest.fixture
def is_traced():
    """Tells whether repeating a call reaches a cached segment."""

    def check(function, *args, **kwargs):
        before = sot.stats().hits
        for _ in range(3):
            function(*args, **kwargs)
        return sot.stats().hits > before

    return check


class CountingBackend:
    def __init__(self):
        self.runs = 0

    def __call__(self, graph, example_inputs):
        def run(*inputs):
            self.runs += 1
            return graph(*inputs)

        return run


@pytest.fixture
def counting_backend():
    return CountingBackend()
