"""Tensor programs through `to_static`, on inputs whose aliases and sizes change between calls."""

import contextlib

import pytest
import torch

import sot
from dy2st import to_static
from sot.ir.modes import ambient


@pytest.fixture(autouse=True)
def every_graph(runtime):
    sot.OpcodeExecutorCache().clear()
    with sot.min_graph_size_guard(0):
        yield


@pytest.mark.parametrize("block", [torch.no_grad, lambda: torch.autocast("cpu")])
def test_a_failure_after_a_write_leaves_a_closed_block_closed(block):
    @to_static(backend="hostgraph")
    def program(x, at):
        with block():
            sot.psdb.breakgraph()
            x += 1
        return x[at] * 2 + 1

    before, x = ambient(), torch.zeros(3)
    for index in (0, 1, 2, 0, 1, 9):
        with pytest.raises(IndexError) if index == 9 else contextlib.nullcontext():
            program(x, torch.tensor([index]))
        assert ambient() == before
    assert x.tolist() == [6, 6, 6]
    assert sot.stats().replays


def test_a_failure_after_a_write_keeps_an_earlier_switch():
    @to_static(backend="hostgraph")
    def program(x, at):
        torch.set_grad_enabled(False)
        x += 1
        return x[at] * 2

    for index in (0, 1, 2, 0, 1, 9):
        with torch.enable_grad():
            with contextlib.suppress(IndexError):
                program(torch.zeros(3), torch.tensor([index]))
            assert not torch.is_grad_enabled()
    assert sot.stats().replays


def test_a_write_through_an_alias_spoils_a_saved_input():
    weight = torch.ones(3, requires_grad=True)

    @to_static(backend="hostgraph")
    def program(x, buffer):
        y = (x * weight).sum()
        buffer.add_(1)
        return y

    for _ in range(6):
        weight.grad, buffer = None, torch.ones(3)
        program(torch.ones(3), buffer).backward()
        assert weight.grad.tolist() == [1, 1, 1]
        y = program(buffer.view(3), buffer)
        with pytest.raises(RuntimeError, match="inplace operation"):
            y.backward()
    assert sot.stats().replays
