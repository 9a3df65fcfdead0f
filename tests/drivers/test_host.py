"""The host driver: its programs, its errors, and its life among threads and forks."""

import os
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hand_graphs import call, compare, graph_of, layer, replays

from sot import backends
from sot.drivers import host_program
from sot.drivers.host import HostDriver
from sot.ir.subgraph import Subgraph
from sot.record.recorder import Recorder


@pytest.fixture(params=["runtime", "no_runtime"])
def either(request):
    request.getfixturevalue(request.param)
    return backends.resolve("hostgraph")


def program_of(function, *inputs):
    recorder = Recorder(Subgraph.whole(graph_of(function)), inputs, set(), HostDriver(), {})
    recorder.run()
    return host_program.lower(recorder.plan)


def test_views_are_gone_and_kernels_fill_given_buffers():
    program = program_of(lambda x: x.t()[1:].unsqueeze(0).sin().view(-1, 4) + 1, torch.ones(4, 4))
    assert [(s.boxed.name, s.boxed.overload) for s in program.steps] == [
        ("aten::sin", "out"),
        ("aten::add", "out"),
    ]


def test_a_chain_of_any_length_needs_two_buffers(runtime):
    def chain(x):
        for _ in range(20):
            x = x.sin()
        return x

    program = program_of(chain, torch.ones(64))
    assert runtime.arena_bytes(runtime.load(program)) == 2 * 64 * 4


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int32, torch.complex64])
def test_python_numbers_promote_as_in_eager(either, dtype):
    def scale(x):
        return (x * 0.1 + 3) / 7, x * 2**60, x * 1j if dtype.itemsize > 2 else x, x[0] * 1e-3

    assert compare(either, scale, lambda _: ((torch.randn(40) * 9).to(dtype),)) == 4


def test_a_kernel_that_overwrites_its_list_of_indices(either):
    def pick(x, i):
        return call(torch._unsafe_masked_index, x, i < 4, [i], 0.0)

    assert compare(either, pick, lambda _: (torch.randn(4), torch.randint(8, (16,)))) == 4


FAILING = {
    "embedding": (lambda x, i: F.embedding(i, x.sin()), 9),
    "gather": (lambda x, i: x.sin()[0].gather(0, i), 9),
    "floordiv": (lambda x, i: x.long() // i, 0),
    "linalg_inv": (lambda x, i: torch.linalg.inv(x * i), 0),
}


@pytest.mark.parametrize("name", FAILING)
def test_errors_are_eagers_and_name_their_node(either, name):
    function, bad = FAILING[name]
    graph, x, good = graph_of(function), torch.eye(3), torch.tensor([1])
    run = either(graph, [])
    run(x, good)
    with pytest.raises(Exception) as want:
        graph(x, torch.tensor([bad]))
    with pytest.raises(type(want.value)) as got:
        run(x, torch.tensor([bad]))
    assert type(got.value) is type(want.value) and str(got.value) == str(want.value)
    assert backends.blame(got.value, graph).name == name
    assert torch.equal(run(x, good)[0], graph(x, good)[0]) and replays() == 1


def test_a_kernels_warning_comes_on_every_call(host):
    run = host(graph_of(lambda x: x.sin().var()), [])
    for _ in range(3):
        with pytest.warns(UserWarning, match="degrees of freedom"):
            run(torch.ones(1))
    assert replays() == 2


def test_an_output_can_be_resized_and_used_by_autograd(either):
    run = either(graph_of(layer), [])
    for _ in range(2):
        (y,) = run(torch.ones(2, 2), torch.ones(2, 2))
    y.resize_(100).fill_(1).requires_grad_().square().sum().backward()
    assert replays() == 1 and y.grad.sum() == 200


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_replays(host):
    run, x = host(graph_of(lambda x: x.neg() * 2), []), torch.ones(3)
    run(x)
    with warnings.catch_warnings(action="ignore"):  # about other tests' threads
        child = os.fork()
    if not child:
        try:
            # A key holds process settings such as the thread count, so the child may record anew.
            results = [run(x)[0].tolist() for _ in range(4)]
            os._exit(3 if results != [[-2] * 3] * 4 else 0 if replays() else 4)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_replaying_imports_no_compiler(runtime):
    script = """
        import sys, torch
        from hand_graphs import compare, graph_of, layer
        from sot.backends import resolve
        for name in ("auto", "hostgraph", "eager"):
            replayed = compare(resolve(name), layer, lambda _: (torch.ones(2, 2), torch.ones(2, 2)))
            assert bool(replayed) == (name != "eager")
        weight = torch.ones(2, 2, requires_grad=True)
        run = resolve("hostgraph")(graph_of(layer), [])
        for _ in range(4):
            run(torch.ones(2, 2), weight)[0].sum().backward()
        assert not {"sympy", "torch._dynamo"} & sys.modules.keys()
    """
    tests = Path(__file__).parents[1]
    path = os.pathsep.join(map(str, [tests, tests.parent]))
    environment = {**os.environ, "PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], env=environment, check=True)
