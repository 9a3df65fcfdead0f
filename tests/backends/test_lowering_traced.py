"""The IR modes behind `to_static`."""

import re
from pathlib import Path

import pytest
import torch
from lowering_harness import LOWERED, Spy, same

import sot
from dy2st import to_static


@pytest.fixture(autouse=True)
def compile_everything():
    sot.OpcodeExecutorCache().clear()
    with sot.min_graph_size_guard(0):
        yield


def test_each_mode_gets_its_own_program():
    spy, x = Spy(), torch.randn(2, 3)
    wrapped = to_static(lambda x: x.softmax(-1), backend=spy)
    for mode in sot.IrMode:
        with sot.ir_mode_guard(mode):
            for _ in range(3):
                same(wrapped(x), x.softmax(-1))
    calls = [[n for n in graph.graph.nodes if n.op.startswith("call")] for graph in spy.graphs]
    assert [str(found[0].target) for found in calls] == [
        "softmax",
        "aten._softmax.default",
        "aten.amax.default",
    ]


@pytest.mark.parametrize("mode", LOWERED, ids=lambda mode: mode.name)
def test_a_whole_training_step(mode):
    def train(wrap):
        torch.manual_seed(0)
        layers = torch.nn.Linear(3, 4), torch.nn.GELU(), torch.nn.Dropout(), torch.nn.Linear(4, 1)
        model = torch.nn.Sequential(*layers)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        @wrap
        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return [step(torch.randn(5, 3)) for _ in range(6)], [p.data for p in model.parameters()]

    spy = Spy()
    with sot.ir_mode_guard(mode):
        same(train(lambda step: to_static(step, backend=spy)), train(lambda step: step))
    assert "mm" in spy.targets("backward")


def test_the_examples_in_the_docs(capsys):
    page = (Path(__file__).parents[2] / "docs" / "ir.md").read_text()
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, {})
    printed = capsys.readouterr().out
    assert "class Forward" in printed and "class Backward" in printed
