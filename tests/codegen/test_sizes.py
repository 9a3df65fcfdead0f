"""Fusion asks about sizes only through `sot.ir.sizes`, and a loaded program can be placed again."""

import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from fused import Fused, record
from test_direct import MOVES, attend, table_and_indices
from test_formulas import CASES

from sot.codegen import launches
from sot.codegen.loops import Memory
from sot.drivers import host_program
from sot.ir import sizes
from sot.ir.plan import View
from sot.trees import leaves, map_leaves

aten = torch.ops.aten


class Claim:
    def __init__(self, holds):
        self.holds = holds

    def __bool__(self):
        pytest.fail("sizes were ordered without `known`, `require` or `hint`")


class Watched(int):
    """A size whose order cannot be branched on. Views compare as wholes, so equality can."""

    def __bool__(self):
        pytest.fail("a size was tested for zero without `known` or `require`")


def watch(names, kind):
    for name in map("__{}__".format, names.split()):

        def method(self, *other, plain=getattr(int, name)):  # noqa: B008
            result = plain(self, *other)
            return result if result is NotImplemented else kind(result)

        setattr(Watched, name, method)


watch("add radd sub rsub mul rmul floordiv rfloordiv mod rmod abs", Watched)
watch("lt le gt ge", Claim)


@pytest.fixture
def questions(monkeypatch):
    def answer(claim):
        return claim.holds if isinstance(claim, Claim) else claim

    answers = {sizes.known: answer, sizes.require: answer, sizes.hint: int}
    for module in [module for name, module in sys.modules.items() if name.startswith("sot.")]:
        for function, stand_in in answers.items():
            if vars(module).get(function.__name__) is function:
                monkeypatch.setattr(module, function.__name__, stand_in)


def watched(leaf):
    if not isinstance(leaf, View):
        return leaf
    size, stride = (tuple(map(Watched, own)) for own in (leaf.size, leaf.stride))
    return View(leaf.buffer, size, stride, Watched(leaf.offset))


def image_block(x, *channels):
    y = aten.native_batch_norm(x, *channels, True, 0.1, 1e-5)[0]
    return aten.max_pool2d_with_indices(y, [2, 2])


def randn(*shapes):
    return lambda: [torch.randn(shape) for shape in shapes]


PROGRAMS = {
    **{n: (f, lambda m=make, d=d: m(d)) for n, (f, make, d) in CASES.items() if "64" not in n},
    **{name: (function, table_and_indices) for name, function in MOVES.items()},
    "attention": (attend, randn(*[(2, 3, 9, 12)] * 3, (9, 9))),
    "images": (image_block, randn((3, 4, 6, 6), 4, 4, 4, 4)),
    "products": (lambda x, w: (F.linear(x, w) @ w, x.t() @ x), randn((3, 8), (5, 8))),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_sizes_are_ordered_only_through_the_three_questions(questions, name):
    function, make = PROGRAMS[name]
    plan = record(function, leaves(make()))
    expected = launches.fuse(plan, Memory(plan, ()))
    plan.kernels = [
        replace(
            kernel,
            arguments={key: map_leaves(watched, v) for key, v in kernel.arguments.items()},
            results=map_leaves(watched, kernel.results),
            writes=map_leaves(watched, kernel.writes),
        )
        for kernel in plan.kernels
    ]
    work = launches.fuse(plan, memory := Memory(plan, ()))
    host_program.lower(plan, work, memory.buffers, memory.constants)
    assert [getattr(item, "code", type(item)) for item in work] == [
        getattr(item, "code", type(item)) for item in expected
    ]


def test_a_loaded_program_is_placed_again_for_other_sizes(runtime):
    def chain(x):
        return x.cumsum(0).cumsum(0).cumsum(0).cumsum(0)

    x = torch.randn(64)
    lowered = host_program.lower(Fused(chain, lambda: x).plan)
    program = runtime.load(lowered)
    # Two blocks serve the chain, until its buffers are too large for the arena.
    for nbytes, arena in [(1000, 2048), (1 << 20, 0), (256, 512)]:
        assert runtime.place(program, [nbytes] * len(lowered.buffers)) == arena
        (result,) = runtime.run(program, [x], ())
        assert torch.equal(result, chain(x)) and result.untyped_storage().nbytes() == nbytes
    with pytest.raises(ValueError, match="number of buffers"):
        runtime.place(program, [])
