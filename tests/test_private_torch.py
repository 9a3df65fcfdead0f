"""The private torch APIs do on this release what the backends take them to do."""

import pytest
import torch
from torch.overrides import BaseTorchFunctionMode

from sot import private_torch

aten = torch.ops.aten


class Listing(private_torch.Interceptor):
    def __init__(self):
        self.ops = []

    def intercept(self, op, args, kwargs):
        self.ops.append(op)
        return op(*args, **kwargs)


def ops_of(function, *args):
    listing = Listing()
    with listing:
        function(*args)
    return listing.ops


def test_schemas():
    op = aten.add_.Tensor
    assert private_torch.arguments(op) == [
        ("self", "Tensor", True, False),
        ("other", "Tensor", False, False),
        ("alpha", "number", False, True),
    ]
    assert private_torch.qualified_name(op) == ("aten::add_", "Tensor")
    assert private_torch.packet_name(aten.add_) == "aten::add_"
    assert private_torch.returns_one_tensor(op)
    assert not private_torch.returns_one_tensor(aten.max.dim)
    assert private_torch.entry_point(op)(torch.ones(()), 1) == 2


def test_facts_of_tensors_and_generators():
    x = torch.ones(2)
    assert private_torch.base_of(x[0]) is private_torch.base_of(x) is x
    private_torch.foreach_copy([x], [torch.zeros(2)])
    assert private_torch.version(x) == 1 and not x.any()
    assert not private_torch.is_wrapper(x)
    torch.vmap(lambda row: x.fill_(private_torch.is_wrapper(row)))(torch.ones(1))
    assert x.all()
    one, other = torch.Generator(), torch.Generator()
    assert private_torch.generator_identity(one) != private_torch.generator_identity(other)


@pytest.mark.parametrize(
    "mode", [BaseTorchFunctionMode, Listing, torch.autograd.forward_ad.dual_level]
)
def test_modes_are_noticed(mode):
    with mode():
        assert private_torch.interposed_mode()
    assert private_torch.interposed_mode() is None


def test_a_default_device_is_no_foreign_mode():
    with torch.device("meta"):
        assert private_torch.interposed_mode() is None
        assert private_torch.default_devices() == (torch.device("meta"),)


def test_composites_expand_or_stay_whole_on_request():
    x = torch.ones(2, 2)
    with private_torch.composites_whole():
        assert ops_of(torch.matmul, x, x) == [aten.matmul.default]
    with torch.inference_mode():
        y = x + 1
        with private_torch.composites_expanded():
            assert ops_of(torch.matmul, y, y) == [aten.mm.default]


def test_kernels_only():
    x = torch.ones(2, 2, requires_grad=True)
    with torch.autocast("cpu"), private_torch.kernels_only():
        y = x.add_(1) @ x
    assert y.dtype is torch.float32 and not y.requires_grad and private_torch.version(x) == 0


def test_what_a_backward_pass_tells_its_nodes():
    seen = []

    class Spy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, y: x + y)

        @staticmethod
        def backward(ctx, gradient):
            reached = [private_torch.backward_reaches(node) for node, _ in ctx.next_functions]
            facts = private_torch.backward_reaches_all(), private_torch.backward_keeps_graph()
            assert private_torch.running_sequence_number() == number
            seen.append((private_torch.current_backward(), *facts, reached))
            return gradient, gradient

    x, y = (torch.ones((), requires_grad=True) for _ in range(2))
    number = private_torch.next_sequence_number()
    total = private_torch.bare_apply(Spy)(x, y)
    torch.autograd.grad(total, x, retain_graph=True)
    total.backward()
    assert [row[1:] for row in seen] == [(False, True, [True, False]), (True, False, [True, True])]
    assert seen[0][0] != seen[1][0]


def test_facts_of_autograd():
    x = torch.ones(2, requires_grad=True) * 1
    assert private_torch.forbids_writes(x.unbind()[0]) and not private_torch.forbids_writes(x[0])
    assert private_torch.versions([x, x.add_(1)], [1]) == [1]
    for observer in (
        torch.autograd.graph.save_on_cpu,
        lambda: torch.autograd.set_detect_anomaly(True),
    ):
        with observer():
            assert private_torch.autograd_observer()
    assert private_torch.autograd_observer() is None
