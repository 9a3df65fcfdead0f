"""The native table gives the verdict of the segment's source, down to the guard that failed."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

import sot
from dy2st import to_static
from sot.backends.replay import native
from sot.runtime.native_guards import table_of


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


@pytest.mark.parametrize("change", CHANGES)
def test_both_name_the_same_guard(change):
    native.loader.settle()
    if native.runtime() is None:
        pytest.skip("needs the native runtime")
    sot.OpcodeExecutorCache().clear()
    model = to_static(nn.Sequential(*[nn.Linear(4, 4) for _ in range(10)]), backend="eager")
    state = model.forward.dygraph_function, torch.ones(4)
    for _ in range(2):
        model(state[1])
    [segment] = model.forward._segments()
    table = native.runtime().load_guards(table_of(segment.source, len(state)))
    assert type(table(*state)) is tuple
    CHANGES[change](model[3])
    line = segment.run(*state)  # It is not hot yet, so this is its source.
    assert type(line) is int and table(*state) == line > 0
