"""Writes to inputs, on each driver and under a named compiler."""

import pytest
import torch

import sot
from dy2st import to_static


@pytest.fixture(autouse=True)
def any_graph():
    sot.OpcodeExecutorCache().clear()
    with sot.min_graph_size_guard(0), sot.ir_mode_guard("TORCH"):
        yield


@pytest.mark.parametrize("tier", ["runtime", "no_runtime"])
def test_a_failed_replay_advances_only_the_versions_of_what_it_wrote(request, tier):
    request.getfixturevalue(tier)

    @to_static(backend="hostgraph")
    def accumulate(early, late, rows):
        early.add_(1)
        late.add_(early[rows])

    early, late, weight = torch.ones(3), torch.ones(3), torch.ones(3, requires_grad=True)
    for _ in range(4):
        accumulate(early, late, torch.tensor([1]))
    assert sot.stats().replays
    spoilt, intact = (weight * early).sum(), (weight * late).sum()
    with pytest.raises(IndexError):
        accumulate(early, late, torch.tensor([9]))
    intact.backward()
    with pytest.raises(RuntimeError, match="inplace"):
        spoilt.backward()


def columns(step):
    table = torch.arange(14.0).view(2, 7)
    return [step(table[:, i + 1], table[:, i]) for i in range(6)], table


def two_storages(step):
    memory = bytearray(8)
    return [step(*[torch.frombuffer(memory, dtype=torch.float32) for _ in "ab"]) for _ in range(6)]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("program", [columns, two_storages])
def test_a_named_compiler_sees_writes_through_aliases(program, mode):
    def step(total, earlier):
        return total.add_(earlier + 1) * earlier

    with mode():
        torch.testing.assert_close(program(to_static(step, backend="aot_eager")), program(step))
    assert [r.code for r in sot.stats().records if r.kind == "refusal"] == ["aliased-inputs"]


@pytest.mark.parametrize(
    "step",
    [
        lambda a, b: (a[1:], b.unsqueeze(0), a * b),
        lambda a, b: (a.as_strided((2,), (1,), 1) * b, b.as_strided((1,), (1,))),
    ],
    ids=["views", "as_strided"],
)
def test_a_named_compiler_reads_aliases_wherever_they_lie(step):
    torch.testing.assert_close(columns(to_static(step, backend="aot_eager")), columns(step))
    assert sot.stats().compiled and not [r for r in sot.stats().records if r.kind == "refusal"]


def test_a_named_compiler_writes_under_a_window_on_the_storage():
    def step(column):
        window = column.as_strided((2,), (1,), 1)
        column.add_(1)
        return window * 2

    def program(run):
        return columns(lambda column, _: run(column))

    torch.testing.assert_close(program(to_static(step, backend="aot_eager")), program(step))
    assert sot.stats().compiled
