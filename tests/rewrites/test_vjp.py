"""Each rule against finite differences and against torch, and the registry's interface."""

import pytest
import torch
import torch.nn.functional as F
from lowering_harness import compare, leaf, same
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import sot
from dy2st import to_static
from sot.flags import IrMode
from sot.ir.prims import PRIMITIVES, register_vjp, vjp
from sot.ir.prims.registry import RULES
from sot.private_torch import Interceptor, arguments

aten = torch.ops.aten
_numbers = torch.Generator().manual_seed(0)


def t(*shape):
    return torch.rand(shape, dtype=torch.float64, generator=_numbers) + 0.5


def at(*values):
    return torch.tensor(values)


UNARY = "neg reciprocal abs sign sqrt rsqrt exp log sin cos tanh sigmoid erf clone alias max"
BINARY = "add.Tensor sub.Tensor mul.Tensor div.Tensor maximum minimum pow.Tensor_Tensor"
CALLS = [
    *[(name, t(2, 2)) for name in UNARY.split()],
    *[(name, t(2, 1, 2), t(3, 1)) for name in BINARY.split()],
    ("add.Tensor", t(2), t(), 3),
    ("sub.Tensor", t(2), t(2), 0.5),
    ("mul.Tensor", t(2), 3),
    ("pow.Tensor_Scalar", t(2), 2.5),
    ("pow.Tensor_Scalar", t(2), 0),
    ("pow.Scalar", 2.0, t(2)),
    ("where.self", at([True], [False]), t(2), t()),
    *[(name, t(2, 3, 2), [-1, 0]) for name in ("sum.dim_IntList", "mean.dim", "amax")],
    *[(name, t(2, 3), [1], True) for name in ("sum.dim_IntList", "mean.dim", "amax")],
    *[(name, t(), [0]) for name in ("sum.dim_IntList", "mean.dim", "amax")],
    ("mean.dim", t(2, 2), None),
    ("max.dim", t(2, 3), -1),
    ("mm", t(2, 3), t(3, 2)),
    ("mm", t(2, 3), t(2, 3).t()),
    ("addmm", t(2), t(1, 3), t(3, 2), 2, 0.5),
    ("bmm", t(2, 1, 2), t(2, 2, 3)),
    ("view", t(2, 3), [3, 2]),
    ("_unsafe_view", t(2, 3), [6]),
    ("squeeze.dims", t(1, 2), [0]),
    ("unsqueeze", t(2), -1),
    ("permute", t(1, 2, 3), [-1, 0, 1]),
    ("expand", t(2, 1), [2, 2, 3]),
    ("_to_copy", t(2)),
    ("slice.Tensor", t(5), 0, 1, None, 2),
    ("select.int", t(2, 3), 1, -1),
    ("split_with_sizes", t(2, 3), [1, 2], 1),
    ("cat", [t(2, 1), t(0), t(2, 2)], -1),
    ("gather", t(2, 2), 1, at([0, 0], [1, 0])),
    ("scatter_add", t(3), 0, at(1, 1), t(2)),
    ("index_select", t(3, 2), 0, at(2, 2, 0)),
    ("index_add", t(3), 0, at(2, 2), t(2), 2),
    ("index.Tensor", t(2, 3), [None, at(1, 1)]),
    ("index_put", t(3, 2), [at(0, 2)], t(2)),
    ("index_put", t(3), [at(1, 1)], t(2), True),
    ("slice_scatter", t(4), t(2), 0, 1, 3),
    ("select_scatter", t(2, 2), t(2), 0, 1),
]


def operator_of(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def call(op, inputs):
    named = {arg.name: value for arg, value in zip(arguments(op), inputs, strict=False)}
    result = op(**named)
    return list(result) if isinstance(result, list | tuple) else [result]


def is_real(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def flat(values):
    return [item for value in values for item in (value if type(value) is list else [value])]


def by_rule(op, template):
    """A function of the floating tensors in `template`, whose backward is `vjp`."""

    def fill(tensors):
        rest = iter(tensors)

        def one(value):
            return next(rest) if is_real(value) else value

        return [list(map(one, v)) if type(v) is list else one(v) for v in template]

    class ByRule(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            outputs = [output.clone() for output in call(op, fill(tensors))]
            ctx.count = len(tensors)
            ctx.save_for_backward(*tensors, *outputs)
            ctx.mark_non_differentiable(*[output for output in outputs if not is_real(output)])
            ctx.set_materialize_grads(False)
            return tuple(outputs)

        @staticmethod
        def backward(ctx, *cotangents):
            inputs = fill(ctx.saved_tensors[: ctx.count])
            found = vjp(op, inputs, ctx.saved_tensors[ctx.count :], cotangents)
            pairs = [
                pair
                for pair in zip(inputs, found, strict=True)
                if any(map(is_real, flat(pair[:1])))
            ]
            return tuple(flat([gradient for _, gradient in pairs]))

    return ByRule.apply


class Calls(Interceptor):
    def __init__(self):
        self.seen = []

    def intercept(self, op, args, kwargs):
        self.seen.append(op)
        return op(*args, **kwargs)


def test_every_differentiable_primitive_is_checked():
    checked = {operator_of(name) for name, *_ in CALLS}
    constant = "eq ne lt le gt ge bitwise_and bitwise_or bitwise_not detach"
    makers = "full full_like scalar_tensor arange"
    without = {op.__name__.partition(".")[0] for op in PRIMITIVES - checked}
    assert without == {*constant.split(), *makers.split()}


@pytest.mark.parametrize("case", CALLS, ids=lambda case: case[0])
def test_rule_against_finite_differences(case):
    name, *inputs = case
    function = by_rule(operator_of(name), inputs)
    tensors = [value.detach().requires_grad_() for value in flat(inputs) if is_real(value)]
    assert gradcheck(function, tensors)
    assert gradgradcheck(function, tensors)


EDGES = torch.tensor([0.0, 0.0, 1.0, -1.0, 2.0, 2.0])
NAN = float("nan")


@pytest.mark.parametrize(
    "case",
    [
        ("abs", EDGES),
        ("sqrt", EDGES),
        ("max", EDGES),
        ("max", at(1.0, NAN, NAN)),
        ("amax", EDGES, [0]),
        ("maximum", EDGES, EDGES[:, None].clone()),
        ("minimum", at(NAN, 1.0), at(1.0, 1.0)),
        ("pow.Tensor_Tensor", EDGES, EDGES[:, None].clone()),
        ("pow.Scalar", 0.0, EDGES),
        ("mul.Tensor", EDGES.half(), EDGES.double()),
        ("mul.Tensor", EDGES * 1j, EDGES),
        ("cumsum", EDGES, 0),
    ],
    ids=lambda case: case[0],
)
def test_ties_zeros_and_dtypes_are_treated_as_by_torch(case):
    op = operator_of(case[0])
    inputs = [v.clone().requires_grad_() if torch.is_tensor(v) else v for v in case[1:]]
    outputs = call(op, inputs)
    cotangents = [torch.randn_like(outputs[0])]
    want = grad(outputs, [v for v in inputs if torch.is_tensor(v)], cotangents)
    with torch.no_grad():
        same(tuple(g for g in vjp(op, inputs, outputs, cotangents) if g is not None), want)


def test_a_stopped_gradient_calls_nothing():
    a, b, calls = t(2), t(2), Calls()
    outputs, cotangents = [a / b], [t(2)]
    with calls:
        nothing = vjp(aten.div.Tensor, [a, b], outputs, cotangents, [True, True])
        first = vjp(aten.div.Tensor, [a, b], outputs, cotangents, [False, True])
    assert nothing == [None, None] and first[1] is None
    assert [op for op in calls.seen if not op.is_view] == [aten.div.Tensor]
    parts = vjp(aten.cat.default, [[a, b]], [torch.cat([a, b])], [t(4)], [[True, False]])[0]
    assert parts[0] is None and parts[1].shape == (2,)


def test_an_operator_without_a_rule_keeps_torchs_derivative_and_is_not_run_again():
    x = t(50)
    y, mask = aten.native_dropout(x, 0.5, True)
    state = torch.get_rng_state()
    with torch.no_grad():
        found = vjp(aten.native_dropout.default, [x, 0.5, True], [y, mask], [x, None])
    same(found, [x * mask * 2, None, None])
    same(torch.get_rng_state(), state)
    function = by_rule(aten.logcumsumexp.default, [t(3), 0])
    assert gradgradcheck(function, [t(3).requires_grad_()])


def test_a_registered_rule_serves_tensors():
    x = leaf(3)
    with register_vjp(aten.relu.default, self=lambda c: c.grad * 7):
        same(vjp(aten.relu.default, [x], [x.relu()], [torch.ones(3)]), [torch.full((3,), 7.0)])
    assert not RULES


def with_backward(x, weight):
    F.linear(x, weight).relu().sum().backward()
    gradient, weight.grad = weight.grad, None
    return gradient


@pytest.mark.parametrize("backend", ["auto", "eager", "aot_eager"])
@pytest.mark.parametrize("mode", list(IrMode), ids=lambda mode: mode.name)
@pytest.mark.parametrize("is_whole_step", [False, True])
def test_a_registered_rule_applies_under_prim(backend, mode, is_whole_step):
    def forward(x, weight):
        return F.linear(x, weight).relu().sum()

    sot.OpcodeExecutorCache().clear()
    run = to_static(with_backward if is_whole_step else forward, backend=backend)
    weight, rule = leaf(2, 3), register_vjp(aten.mm.default, mat2=lambda c: c.self.t() @ c.grad * 7)
    with rule, sot.ir_mode_guard(mode), sot.min_graph_size_guard(0), sot.tiering_guard(False):
        for call in range(6):
            x = torch.randn(4, 3)
            (want,) = grad(forward(x, weight), weight)
            got = run(x, weight) if is_whole_step else grad(run(x, weight), weight)[0]
            same(got, want * 7 if call and mode is IrMode.PRIM else want)
    assert backend != "auto" or sot.stats().replays


def under_prim(function, scenario, backend="hostgraph"):
    """What `scenario` gives in eager, and in each of six wrapped calls."""
    sot.OpcodeExecutorCache().clear()
    run = to_static(function, backend=backend)
    with sot.ir_mode_guard("PRIM"), sot.min_graph_size_guard(0):
        return scenario(function), [scenario(run) for _ in range(6)]


def slope_of(run):
    x = torch.linspace(0, 1, 3, requires_grad=True)
    return grad(run(x).sum(), x)[0]


def test_a_rule_applies_to_a_method():
    with register_vjp(aten.expm1.default, self=lambda c: c.grad * 7):
        _, got = under_prim(lambda x: x.expm1(), slope_of)
    same(got[1:], [torch.full((3,), 7.0)] * 5)


def test_a_checkpoint_saves_the_same_in_its_traced_and_its_cached_run():
    def scenario(run):
        return slope_of(lambda x: checkpoint(run, x, use_reentrant=False))

    with register_vjp(aten.expm1.default, self=lambda c: c.grad * (c.result + 1)):
        want, got = under_prim(lambda x: torch.expm1(x * 2).sin(), scenario)
    same(got, [want] * 6)


def test_a_rule_changes_no_cast_inside_a_composite():
    def scenario(run):
        with torch.autocast("cpu"):
            return run(torch.ones(2, 2, requires_grad=True))

    with register_vjp(aten.expm1.default, self=lambda c: c.grad):
        want, got = under_prim(lambda x: torch.einsum("ij,jk", x, x), scenario)
    same(got, [want] * 6)


def test_an_operator_with_a_rule_makes_its_undeclared_writes():
    def scenario(run):
        mean = torch.zeros(2)
        run(torch.arange(6.0).view(3, 2).requires_grad_(), mean, torch.ones(2))
        return mean

    with register_vjp(aten.native_batch_norm.default, input=lambda c: c.grad):
        want, got = under_prim(lambda *given: F.batch_norm(*given, training=True), scenario)
    same(got, [want] * 6)


def test_a_rule_reads_what_the_program_has_changed_since():
    def scenario(run):
        x = leaf(3)
        given = x * 1
        (y,) = run(given)
        given.zero_()
        return grad(y.sum(), x)

    with register_vjp(aten.exp.default, self=lambda c: c.grad * c.self.exp()):
        compare(lambda x: (x.exp(),), scenario, IrMode.PRIM)


@torch.library.custom_op("dy2st_vjp::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, gradient: gradient * 3 * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def test_a_rule_brings_a_custom_operator_into_the_graph():
    op = torch.ops.dy2st_vjp.cube.default

    def scenario(run):
        x = leaf(3)
        (slope,) = grad(run(x), x, create_graph=True)
        return slope, grad(slope.sum(), x)

    with register_vjp(op, x=lambda c: c.grad * 3 * c.x**2):
        spy = compare(lambda x: (op(x.sin()).sum(),), scenario, IrMode.PRIM)
    assert "dy2st_vjp.cube" in spy.targets()


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: register_vjp(aten.add, self=abs), TypeError, "one overload"),
        (lambda: register_vjp(aten.add_.Tensor, self=abs), ValueError, "out-of-place"),
        (lambda: register_vjp(aten.add.Tensor, x=abs), ValueError, "self, other, not x"),
        (lambda: register_vjp(aten.add.Tensor, self=1), TypeError, "callable"),
        (lambda: vjp(aten.exp.default, [t()], [t()], []), ValueError, "cotangents"),
        (lambda: vjp(aten.exp.default, [t()], [t()], [t()], []), ValueError, "stop_gradients"),
        (lambda: vjp(aten.mm.default, [t()], [t()], [t()]), ValueError, "mat2"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
