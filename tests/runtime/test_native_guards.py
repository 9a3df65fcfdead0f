"""The native table gives the verdict of the segment's source, down to the guard that failed."""

import re
from collections import OrderedDict
from pathlib import Path
from types import FunctionType

import pytest
import torch
from torch import nn

import sot
from dy2st import to_static
from sot import native
from sot.runtime.native_guards import table_of
from sot.trace.forms import NativeStep


def weight(make):
    return lambda layer: setattr(layer, "weight", nn.Parameter(make(layer.weight.detach())))


CHANGES = {
    "forward hook": lambda layer: layer.register_forward_hook(lambda *given: -given[2]),
    "pre-hook": lambda layer: layer.register_forward_pre_hook(lambda *given: None),
    "backward hook": lambda layer: layer.register_full_backward_hook(lambda *given: None),
    "hooks of another type": lambda layer: vars(layer).update(_forward_hooks={}),
    "hooks of a subclass": lambda layer: vars(layer).update(
        _forward_hooks=type("Hooks", (OrderedDict,), {})()
    ),
    "no hooks attribute": lambda layer: vars(layer).pop("_forward_hooks"),
    "own forward": lambda layer: vars(layer).update(forward=torch.sin),
    "dtype": weight(torch.Tensor.double),
    "layout": weight(torch.Tensor.to_sparse),
    "device": weight(lambda old: old.to("meta")),
    "frozen": lambda layer: layer.weight.requires_grad_(False),
    "sizes": weight(lambda old: old[:3]),
    "rank": weight(lambda old: old[0]),
    "strides": weight(torch.Tensor.t),
}


@pytest.fixture
def runtime():
    native.loader.settle()
    if native.runtime() is None:
        pytest.skip("needs the native runtime")
    sot.OpcodeExecutorCache().clear()
    return native.runtime()


def assert_both_fail(runtime, wrapped, state, change):
    """After `change`, source and table of the only segment of `wrapped` name one line."""
    [segment] = wrapped._segments()
    table = runtime.load_guards(table_of(segment.source))
    assert type(table(*state)) is tuple
    change()
    line = segment.run(*state)  # It is not hot yet, so this is its source.
    assert type(line) is int and table(*state) == line > 0


@pytest.mark.parametrize("change", CHANGES)
def test_both_name_the_same_guard(runtime, change):
    model = to_static(nn.Sequential(*[nn.Linear(4, 4) for _ in range(10)]), backend="eager")
    state = model.forward.dygraph_function, torch.ones(4)
    for _ in range(2):
        model(state[1])
    assert_both_fail(runtime, model.forward, state, lambda: CHANGES[change](model[3]))


@pytest.mark.parametrize("change", ["code", "globals", "bases"])
def test_both_notice_a_changed_function_or_class(runtime, change):
    class Base:
        def scale(self, x):
            return torch.mul(x, 2)

    class Scaler(Base):
        pass

    scaler = Scaler()
    code = Base.scale.__code__
    changes = {
        "code": lambda: setattr(Base.scale, "__code__", code.replace(co_name="other")),
        "globals": lambda: setattr(Base, "scale", FunctionType(code, dict(globals()))),
        "bases": lambda: setattr(Scaler, "__bases__", (type("Other", (), {"scale": None}),)),
    }
    wrapped = to_static(lambda x: scaler.scale(x), backend="eager")
    with sot.min_graph_size_guard(0):
        for _ in range(2):
            wrapped(torch.ones(4))
        assert_both_fail(
            runtime, wrapped, (wrapped.dygraph_function, torch.ones(4)), changes[change]
        )


def test_a_number_in_the_state_is_tested_first():
    def step(x, layer, count):
        x = layer(x)
        return x.sin() if count > 3 else x.cos()

    class Loud(int):
        def __gt__(self, other):
            asked.append(other)
            return int(self) > other

    asked, layer, x = [], nn.Linear(4, 4), torch.randn(4)
    wrapped = to_static(step, backend="eager")
    with sot.min_graph_size_guard(0):
        for _ in range(2):
            assert wrapped(x, layer, 5).equal(layer(x).sin())
        [segment] = wrapped._segments()
        guards = [line for line in segment.source.text.splitlines() if "if not" in line]
        assert all("s3" in line for line in guards[:2]), guards[:2]
        assert wrapped(x, layer, 2).equal(layer(x).cos())
        assert wrapped(x, layer, Loud(5)).equal(layer(x).sin())
    assert asked == [3]


@pytest.mark.parametrize("sizes", [[4], [4, 5]], ids=["fixed", "free"])
@pytest.mark.parametrize("other", [{"device": "cpu"}, {"dtype": torch.int8}, {"layout": None}])
def test_both_describe_a_tensor_that_is_not_on_the_cpu(runtime, sizes, other):
    wrapped = to_static(lambda x: x + x, backend="eager")
    with sot.min_graph_size_guard(0):
        for size in sizes * 2:
            x = torch.ones(size, device="meta")
            wrapped(x)
    segment, function = wrapped._segments()[-1], wrapped.dygraph_function
    table = runtime.load_guards(table_of(segment.source))
    assert type(table(function, x)) is tuple
    changed = torch.ones(size).to_sparse() if "layout" in other else torch.ones_like(x, **other)
    assert table(function, changed) == segment.run(function, changed) > 0


def test_the_steps_are_numbered_alike_in_python_and_in_c():
    header = (Path(native.__file__).parent / "csrc" / "guards.h").read_text()
    names = re.findall(r"\bk(\w+)", header.partition("enum Code {")[2].partition("}")[0])
    assert [name.upper() for name in names[:-1]] == [s.name.replace("_", "") for s in NativeStep]
