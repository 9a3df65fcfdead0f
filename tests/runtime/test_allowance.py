"""A function that breaks all over a library is traced only as time passes."""

import runpy

import pytest
import torch

import sot
from dy2st import to_static
from sot.runtime import allowance, ledger

SOURCE = "import sot\ndef work(x):\n" + "    x = x.sin()\n    sot.psdb.breakgraph()\n" * 20
SOURCE += "    return x\n"


@pytest.fixture
def clock(monkeypatch):
    now = [1.0]
    for module in allowance, ledger:
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    sot.OpcodeExecutorCache().clear()
    with sot.strict_mode_guard(False), sot.min_graph_size_guard(0), sot.tiering_guard(True):
        yield now


def work_in(folder):
    folder.mkdir()
    (folder / "module.py").write_text(SOURCE)
    return runpy.run_path(str(folder / "module.py"))["work"]


def traces_after_calls(static, work):
    for _ in range(3):
        assert torch.equal(static(x := torch.randn(3)), work(x))
    return sot.stats().translations


def test_a_library_is_traced_bit_by_bit(clock, tmp_path):
    static = to_static(work := work_in(tmp_path / "site-packages"))
    assert traces_after_calls(static, work) == 10 and not sot.stats().hits
    assert "many-breaks" in [record.code for record in sot.stats().records]
    for seconds, traces in (40, 10), (10, 18), (90, 18), (10, 22):
        clock[0] += seconds
        assert traces_after_calls(static, work) == traces


def test_the_users_own_code_is_traced_at_once(clock, tmp_path):
    work = work_in(tmp_path / "project")
    assert traces_after_calls(to_static(work), work) == 21


def test_cpython_can_finish_a_label_that_was_traced():
    def program(x):
        with torch.autograd.profiler.record_function("label"):
            x = x * 2
            sot.psdb.fallback()
            return x + 1

    with sot.strict_mode_guard(False), sot.min_graph_size_guard(0):
        static = to_static(program)
        assert [static(torch.ones(())) for _ in range(3)] == [3] * 3
