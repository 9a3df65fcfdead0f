import pytest

import sot


@pytest.fixture(autouse=True)
def everything_is_traced():
    sot.OpcodeExecutorCache().clear()
    with sot.min_graph_size_guard(0), sot.strict_mode_guard(True):
        yield
