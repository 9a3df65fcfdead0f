import copy

import pytest
import torch

import sot
from dy2st import to_static


@pytest.fixture(autouse=True)
def empty_cache():
    sot.OpcodeExecutorCache().clear()


@pytest.fixture
def same_as_eager():
    """Compares results and arguments over several calls, and checks that whole graphs ran them."""

    def check(function, inputs, traces=1, backend="eager"):
        wrapped = to_static(function, full_graph=True, backend=backend)
        for given in inputs:
            ours, theirs = (
                copy.deepcopy(given if type(given) is tuple else (given,)) for _ in "ab"
            )
            torch.manual_seed(0)
            want = function(*theirs)
            torch.manual_seed(0)
            assert_same((wrapped(*ours), ours), (want, theirs))
        stats = sot.stats()
        assert (stats.translations, stats.breaks, stats.fallbacks) == (traces, 0, 0)
        assert stats.hits == len(inputs) - traces
        assert stats.compiled == traces
        return wrapped

    return check


def assert_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, torch.Tensor | float):
        torch.testing.assert_close(got, want, equal_nan=True)
    elif isinstance(want, dict):
        assert list(got) == list(want)
        assert_same(list(got.values()), list(want.values()))
    elif isinstance(want, list | tuple):
        assert len(got) == len(want)
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif hasattr(want, "__dict__"):
        assert_same(vars(got), vars(want))
    else:
        assert got == want
