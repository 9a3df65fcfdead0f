"""What each IR mode hands to a backend, and that a lowered forward does what eager does."""

import gc
import operator
import subprocess
import sys
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from lowering_harness import LOWERED, Spy, compare, graph_of, leaf, node, refusals, same

from sot import report
from sot.backends import blame, build, resolve
from sot.drivers import budget
from sot.flags import IrMode, strict_mode_guard
from sot.ir.checks import CheckFailed, check
from sot.private_torch import set_grad_enabled

each_mode = pytest.mark.parametrize("mode", LOWERED, ids=lambda mode: mode.name)


def classify(x, weight, bias):
    return (F.linear(x, weight, bias).softmax(-1),)


def train_classifier(run):
    inputs = torch.randn(3, 4), leaf(2, 4), leaf(2)
    (y,) = run(*inputs)
    return y, torch.autograd.grad(y, inputs[1:], torch.randn(3, 2))


def test_torch_mode_is_the_backend_itself():
    module, made = graph_of(classify), object()
    assert build(module, [], IrMode.TORCH, lambda given, _: given is module and made) is made


def test_importing_is_light():
    script = "import sys, sot; assert not {'sympy', 'torch._dynamo'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_aten_holds_aten_operators_and_torchs_backward():
    spy = compare(classify, train_classifier, IrMode.ATEN)
    assert spy.targets("forward") == ["t", "addmm", "_softmax"]
    assert "_softmax_backward_data" in spy.targets("backward")
    assert '"f32[3, 2]" = torch.ops.aten.addmm' in spy.graphs[0].print_readable(print_output=False)


def test_prim_holds_primitives_and_whole_kernels():
    spy = compare(classify, train_classifier, IrMode.PRIM)
    expected = "permute addmm amax sub.Tensor exp sum.dim_IntList div.Tensor"
    assert spy.targets("forward") == expected.split()
    assert "mm" in spy.targets("backward")
    assert not [name for name in spy.targets("backward") if "backward" in name]


@each_mode
@pytest.mark.parametrize("backend", ["hostgraph", "aot_eager"])
def test_other_backends_take_both_graphs(mode, backend):
    def scenario(run):
        return [train_classifier(run) for _ in range(4)]

    compare(classify, scenario, mode, backend=resolve(backend))
    assert not report.stats().records
    assert backend != "hostgraph" or report.stats().replays >= 4


@each_mode
def test_building_and_lowering_have_no_effects(mode):
    def noisy(x, generator):
        x.add_(F.dropout(x, 0.5))
        return (x + node(x, torch.randn, 5, generator=generator),)

    def scenario(run):
        x, generator = torch.ones(5), torch.Generator().manual_seed(1)
        return [run(x, generator) for _ in range(2)], x, generator.get_state()

    compare(noisy, scenario, mode)


@each_mode
def test_private_writes_become_values_and_visible_ones_stay(mode):
    def function(x, cache):
        y = x * 2
        y.add_(1)
        z = y + 1
        row = z[0]
        z.mul_(3)
        cache[1].copy_(row)
        return (y, row)

    def scenario(run):
        cache = torch.zeros(2, 3)
        return run(torch.randn(2, 3), cache), cache, cache._version

    names = compare(function, scenario, mode).targets()
    assert [name for name in names if name.partition(".")[0].endswith("_")] == ["copy_"]


@each_mode
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_outputs_alias_as_in_eager(mode, needs_gradient):
    def function(x):
        y = x + 1
        return (x.contiguous(), x.t(), x.detach(), y, y[0], y.view(-1), y.softmax(0), y @ x[0])

    def scenario(run):
        x = torch.randn(2, 3, requires_grad=needs_gradient)
        outputs = run(x)
        tensors = [x, *outputs]
        bases = [[t._base is other for other in tensors] for t in outputs]
        memory = [[t.data_ptr() == other.data_ptr() for other in tensors] for t in outputs]
        outputs[4].mul_(2)
        gradient = torch.autograd.grad(outputs[5].sum(), x) if needs_gradient else None
        return outputs, outputs[0] is x, bases, memory, [t.stride() for t in outputs], gradient

    compare(function, scenario, mode, refused=1)  # `detach` gives no view


@each_mode
def test_inputs_may_alias_differently_in_each_call(mode):
    def function(a, b):
        before = b + 0
        a.add_(1)
        return (before, b * 2)

    def scenario(run):
        x = torch.randn(6)
        return run(x[:3], torch.randn(3)), run(x[:3], x[:3]), run(x[1:4], x[2:5]), x

    compare(function, scenario, mode)


@each_mode
def test_each_layout_gets_its_own_graph(mode):
    def function(x):
        flat = x.reshape(-1)
        flat.zero_()
        return (flat,)

    def scenario(run):
        inputs = [torch.ones(2, 3), torch.ones(3, 2).t(), torch.ones(2, 3)]
        return [run(x) for x in inputs], inputs

    graphs = compare(function, scenario, mode).graphs
    assert [graph.meta["ir_mode"] for graph in graphs].count(mode) == 2


@each_mode
def test_mode_switches_need_not_balance(mode):
    def function(x):
        y = x * 2
        node(x, set_grad_enabled, False)
        return (y, y * 3)

    def scenario(run):
        with torch.enable_grad():
            return run(leaf(2)), torch.is_grad_enabled()

    compare(function, scenario, mode)


@each_mode
@pytest.mark.parametrize(
    "context",
    [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")],
    ids=["no_grad", "inference", "autocast"],
)
def test_modes_are_part_of_the_key(mode, context):
    def scenario(run):
        inputs = torch.randn(3, 4), leaf(2, 4), leaf(2)
        with context():
            (inside,) = run(*inputs)
        gradient = torch.autograd.grad(inside[0, 0], inputs[1]) if inside.requires_grad else None
        return run(*inputs), inside, inside.is_inference(), gradient

    compare(classify, scenario, mode, rtol=2e-2, atol=2e-2)


@each_mode
def test_python_data_is_made_anew(mode):
    def function(x):
        made = node(x, torch.tensor, [1.0, float("inf")])
        made.add_(x)
        return (made,)

    compare(function, lambda run: [run(torch.ones(2)) for _ in range(2)], mode)


@each_mode
def test_default_device(mode):
    def scenario(run):
        x = torch.ones(2)
        with torch.device("meta"):
            inside = run(x)[0].device
        return inside, run(x)

    compare(lambda x: (node(x, torch.ones, 2),), scenario, mode)


@each_mode
def test_strides_are_those_of_the_real_kernels(mode):
    def function(x):
        y = F.pad(x, (1,) * 6, mode="reflect")
        return (y.contiguous(), y.flatten(1))

    def scenario(run):
        outputs = run(torch.randn(1, 2, 2, 2, 3).movedim(-1, 1))
        return outputs, [output.stride() for output in outputs]

    compare(function, scenario, mode)


@each_mode
def test_sizes_lists_and_python_outputs(mode):
    def function(parts, last, count):
        joined = node(last, torch.stack, node(last, operator.add, parts, [last]))
        top = joined.max(0)
        return (joined[:count], joined.size(0) * count, joined.size(), top[1], None)

    def scenario(run):
        return [run([torch.randn(2)] * n, torch.randn(2), 2) for n in (1, 3, 3, 1)]

    spy = compare(graph_of(function, dynamic=True), scenario, mode)
    assert [graph.meta["ir_mode"] for graph in spy.graphs] == [IrMode.TORCH, mode, mode]


@each_mode
def test_the_number_of_graphs_is_bounded(mode, monkeypatch):
    monkeypatch.setattr(budget, "MOST_KEYS", 2)
    spy = compare(
        lambda x: (x + 1,), lambda run: [run(torch.ones(n)) for n in range(1, 6)], mode, refused=1
    )
    assert len(spy.graphs) == 3


@each_mode
def test_a_changing_float_lowers_nothing_again(mode):
    def function(x, rate):
        return ((x.exp() * (1 - rate)).tanh(),)

    def scenario(run):
        return [run(torch.ones(2), step / 10) for step in range(5)]

    spy = compare(graph_of(function, dynamic=True), scenario, mode, refused=1)
    assert spy.targets() == ["exp", "tanh"]


def test_nearby_uses_of_a_changing_float_share_a_stage():
    def function(x, rate):
        for _ in range(5):
            x = x.sin() * rate
        return (x,)

    spy = compare(function, lambda run: run(torch.ones(2), 0.5), IrMode.ATEN, refused=1)
    assert [graph.meta["ir_mode"] for graph in spy.graphs] == [IrMode.ATEN, IrMode.TORCH]


@each_mode
def test_failed_check_propagates_after_earlier_effects(mode):
    def function(x):
        x.add_(1)
        node(x, check, x.size(0), 2)
        return (x * 2,)

    run = build(graph_of(function, dynamic=True), [], mode, Spy())
    same(run(torch.zeros(2)), (torch.full((2,), 2.0),))
    x = torch.zeros(3)
    for _ in range(3):
        with pytest.raises(CheckFailed):
            run(x)
    same(x, torch.full((3,), 3.0))


@each_mode
@pytest.mark.parametrize("bad", [torch.tensor([7]), torch.tensor([[0]])], ids=["value", "shape"])
def test_errors_are_eagers_and_name_the_tracers_node(mode, bad):
    def function(x, index):
        x.add_(1)
        return (x.exp().index_select(0, index) * 2,)

    module, x = graph_of(function), torch.zeros(3)
    with pytest.raises(IndexError) as expected:
        module(torch.zeros(3), bad)
    with pytest.raises(IndexError) as raised:
        build(module, [], mode, Spy())(x, bad)
    assert str(raised.value) == str(expected.value)
    assert blame(raised.value, module).target == "index_select"
    same(x, torch.ones(3))


@torch.library.custom_op("dy2st_lowering::count", mutates_args=())
def count(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand(())


def shifted(x):
    return x + torch.rand(()).item()


UNLOWERABLE = {
    "data-dependent size": lambda x: x[x > 0],
    "host read": lambda x: x[x.argmax()],
    "custom operator": lambda x: torch.ops.dy2st_lowering.count(x),
    "unknown function": lambda x: node(x, shifted, x),
    "tensors as data": lambda x: node(x, torch.tensor, [x[0], x[1]]),
    "storage": lambda x: x[1:].as_strided((2,), (1,), 0),
    "skipped check": lambda x: F.one_hot(x.long().abs(), 9).float(),
}


@each_mode
@pytest.mark.parametrize("name", UNLOWERABLE)
def test_one_call_stays_at_torch_level(mode, name):
    def function(x):
        return (UNLOWERABLE[name](x.sin()).cos(),)

    spy = compare(function, lambda run: [run(torch.randn(4)) for _ in range(2)], mode, refused=1)
    assert {"sin", "cos"} <= set(spy.targets())


@each_mode
def test_a_gradient_for_no_input_stays_at_torch_level(mode):
    def function(x):
        return ((x.sin() * node(x, torch.ones, 4, requires_grad=True)).cos(),)

    compare(function, lambda run: run(torch.randn(4)), mode, refused=1)


def test_many_refusals_need_no_deep_stack():
    def function(x):
        for _ in range(400):
            x = x[x > -1] + 1
        return (x,)

    compare(function, lambda run: run(torch.zeros(1)), IrMode.ATEN, refused=1)


@each_mode
def test_unusual_calls_run_at_torch_level(mode):
    def scenario(run):
        batched = torch.vmap(run)(torch.ones(3, 2))
        lazy = [run(x) for x in (torch.ones(2) * 1j, (torch.ones(2) * 1j).conj())]
        return run(torch.eye(2).to_sparse()), batched, lazy

    compare(lambda x: (x * 2,), scenario, mode, refused=2)
    assert "torch.func" in refusals()[0]


def test_a_backend_that_raises_is_reported():
    def broken(module, inputs):
        raise ValueError("no compiler")

    with strict_mode_guard(False):
        compare(classify, train_classifier, IrMode.ATEN, backend=broken)
    assert [record.code for record in report.stats().records] == ["backend"]
    with pytest.raises(report.StrictModeError, match="no compiler"):
        train_classifier(build(graph_of(classify), [], IrMode.ATEN, broken))


@each_mode
def test_no_tensor_is_kept(mode):
    run = build(graph_of(classify), [], mode, Spy())
    gc.disable()
    try:
        inputs = torch.randn(3, 4), leaf(2, 4), leaf(2)
        (y,) = run(*inputs)
        (slope,) = torch.autograd.grad(y[0, 0], inputs[1], create_graph=True)
        references = [weakref.ref(t.untyped_storage()) for t in (*inputs, y, slope)]
        del inputs, y, slope
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


@each_mode
def test_threads_share_one_program(mode):
    module, failures = graph_of(lambda x: ((x[x > 0] * 2).tanh().sum() + x.exp(),)), []
    run = build(module, [], mode, Spy())

    def work(size):
        try:
            for _ in range(5):
                x = leaf(size)
                got, want = run(x)[0], module(x)[0]
                same(torch.autograd.grad(got.sum(), x), torch.autograd.grad(want.sum(), x))
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=work, args=(size,)) for size in (2, 2, 3, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures


@each_mode
def test_a_power_in_place_keeps_its_operands_apart(mode):
    def scenario(run):
        x = leaf(4)
        (y,) = run(x)
        return y, torch.autograd.grad(y, x)

    compare(lambda x: ((x * 2).pow_(2).norm(3),), scenario, mode)


@each_mode
def test_a_write_through_data_leaves_a_pending_backward_alone(mode):
    def scenario(run):
        weight = leaf(3)
        loss = weight.square().sum()
        run(weight, torch.ones(3))
        return weight, torch.autograd.grad(loss, weight)

    compare(lambda weight, step: (weight.data.add_(step).sum(),), scenario, mode)


def test_a_backend_compiles_without_the_callers_autocast():
    seen = []

    def backend(module, inputs):
        seen.append(torch.is_autocast_enabled("cpu"))
        return module.forward

    with torch.autocast("cpu"):
        compare(
            lambda x: (x @ x,), lambda run: run(torch.randn(2, 2)), IrMode.ATEN, backend=backend
        )
    assert seen == [False]
