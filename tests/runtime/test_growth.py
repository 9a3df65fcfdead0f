"""Warm-up grows no faster than the program, and stops growing at the limits.

Work is counted as calls of Python and C functions, never as time.
"""

import gc
import sys

import pytest
import torch
from torch import nn

import sot
from dy2st import to_static
from sot import native
from sot.executor import base
from sot.executor.table import MOST_ITEMS


def work_of(function, calls=2):
    """Two calls trace, write the source, and build the graph."""
    sot.OpcodeExecutorCache().clear()
    wrapped, count = to_static(function, backend="eager"), 0

    def note(frame, event, arg):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        for _ in range(calls):
            wrapped()
    finally:
        sys.setprofile(None)
    return count


def tensors(count):
    return [torch.ones(2) for _ in range(count)]


def gradients(count):
    weights = [nn.Parameter(torch.ones(2)) for _ in range(count)]

    def step():
        torch.stack(weights).sum().backward()
        for weight in weights:
            weight.grad = None

    return step


def fused_writes(count):
    targets, others = tensors(count), tensors(count)
    return lambda: torch._foreach_add_(targets, torch._foreach_mul(others, 2))


def writes_with_a_log(count):
    targets, log = tensors(count), []

    def step():
        for target in targets:
            log.append("written")
            target.mul_(0.5)

    return step


def values_read_later(count):
    sources, log = tensors(count), []
    return lambda: log.extend([source.mul(2).add_(1).sum().item() for source in sources])


def written_dict(count):
    table = {str(key): value for key, value in enumerate(tensors(count))}
    keys = list(table)

    def step():
        for key in keys:
            table[key] = table[key] * 1
        return list(table)

    return step


def generators(count):
    sources = tensors(count)

    def doubled():
        for position, (one, other) in enumerate(zip(sources, sources, strict=True)):
            yield one * other + position

    return lambda: sum(doubled())


@pytest.mark.parametrize(
    "program",
    [gradients, fused_writes, writes_with_a_log, values_read_later, written_dict, generators],
)
def test_each_further_item_costs_the_same(program, monkeypatch):
    monkeypatch.setattr(native, "runtime", lambda: None)
    work_of(program(12))  # This fills the caches that all programs share.
    small, middle, large = (work_of(program(count)) for count in (20, 70, 120))
    assert sot.stats().compiled
    assert large - middle <= 1.02 * (middle - small)


def test_a_large_segment_compiles_neither_its_guards_nor_a_forward():
    native.loader.settle()
    if native.runtime() is None:
        pytest.skip("needs the native runtime")
    sot.OpcodeExecutorCache().clear()
    targets = tensors(400)
    wrapped = to_static(lambda: [target.add_(1) for target in targets], backend="eager")
    for _ in range(3):
        wrapped()
    [segment] = wrapped._segments()
    assert sot.stats().hits == 2 and "dtype" not in segment.source.text
    assert "forward" not in vars(type(segment.graph_module))
    assert segment.graph_module.code.count("add_(") == 400
    targets[7] = targets[7].double()
    assert all(target.tolist() == [5, 5] for target in wrapped())
    [retrace] = [record for record in sot.stats().records if record.kind == "retrace"]
    assert "[7].dtype was torch.float32, and is now torch.float64" in retrace.reason


def test_a_segment_keeps_few_objects_for_each_tensor():
    def objects_kept(count):
        targets = tensors(count)
        sot.OpcodeExecutorCache().clear()
        gc.collect()
        before = len(gc.get_objects())
        to_static(lambda: [target.add_(1) for target in targets], backend="eager")()
        gc.collect()
        return len(gc.get_objects()) - before

    objects_kept(20)
    assert objects_kept(220) - objects_kept(20) <= 200 * 20


def codes():
    return {record.code for record in sot.stats().records}


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (list, lambda items: [*items]),
        (list, sorted),
        (tuple, lambda items: max(*items)),
        (dict.fromkeys, lambda items: [*items.values()]),
        (set, lambda items: [*items]),
    ],
)
def test_a_container_over_the_limit_is_a_break_at_any_size(make, use):
    def work_at(size):
        items, x = make(range(size)), torch.ones(2)
        return work_of(lambda: (x + 1, use(items)), calls=1)

    work_at(MOST_ITEMS + 1)
    assert work_at(8 * MOST_ITEMS) <= 1.02 * work_at(MOST_ITEMS + 1) < MOST_ITEMS * 2
    assert "unsupported" in codes()


def test_a_loop_over_the_limit_is_not_unrolled_further(monkeypatch):
    def size_at(turns):
        def loop(x):
            for _ in range(turns):
                x = x + 1
            return x

        sot.OpcodeExecutorCache().clear()
        wrapped = to_static(loop, backend="eager")
        assert wrapped(torch.zeros(1)).item() == turns
        return sum(segment.size for segment in wrapped._segments())

    monkeypatch.setattr(base, "LARGEST_UNROLLED", 50)
    assert size_at(100) == size_at(1000) < 60
    assert "loop" in codes()
